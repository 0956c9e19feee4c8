import numpy as np


def list_suspects(app):
    app.wait_until_analyzed()
    return [card["id"] for card in app.get_state("suspects")["cards"]]


def test_list_page_orders_a_class_by_confidence_and_then_lists_its_labels(app):
    app.label_first(red=3, green=3, blue=3)
    cards = app.get_state("class", name="red")["cards"]
    probabilities = [card["predictions"][0]["probability"] for card in cards[:-3]]
    assert {card["id"] for card in cards} == set(app.list_ids("red"))
    assert probabilities == sorted(probabilities)


def test_list_page_finds_photos_from_a_name_alone(workspace):
    workspace.enable_names()
    app = workspace.start()
    for name in ("red", "green"):
        app.submit_edit("add-class", name=name)
        cards = app.get_state("class", name=name, order="descending")["cards"]
        assert {app.get_true_class(card["id"]) for card in cards[:6]} == {name}


def test_list_page_groups_the_photos_of_an_unnamed_class(app):
    app.label_first(red=4, green=4)
    app.wait_until_analyzed()
    group = app.get_state("unknown")["groups"][0]
    assert {app.get_true_class(key) for key in group["ids"]} == {"blue"}


def test_get_suspects_lists_a_wrong_relabel(app):
    app.label_first(red=6, green=5)
    key = app.list_ids("red")[0]
    app.set_labels({key: "green"})
    assert list_suspects(app) == [key]


def test_get_suspects_keeps_a_label_that_was_confirmed_in_bulk(app):
    app.label_first(red=5, green=5)
    key = app.list_ids("red")[5]
    app.set_labels({key: "green"})
    app.set_labels(dict.fromkeys([key, *app.list_ids("green")], "green"))
    assert list_suspects(app) == [key]


def test_get_suspects_drops_a_kept_label_until_it_changes(app):
    app.label_first(red=5, green=5, blue=5)
    key = app.list_ids("red")[5]
    app.set_labels({key: "green"})
    app.submit_edit("keep", ids=list_suspects(app))
    assert list_suspects(app) == []
    app.set_labels({key: "blue"})
    assert list_suspects(app) == [key]


def test_find_nearest_labelled_returns_the_photos_own_class(app):
    app.label_first(red=3, green=3)
    cards = app.get(f"api/nearest-labelled/{app.list_ids('green')[5]}").json["cards"]
    assert [card["label"] for card in cards] == ["green"] * 3


def test_create_cards_shows_no_high_probability_for_an_unknown_photo(app):
    app.label_first(red=4, green=4)
    cards = app.get_state("unknown")["cards"]
    assert np.max([card["predictions"][0]["probability"] for card in cards]) < 0.5


def list_search_results(app, **query):
    return [card["id"] for card in app.get_state("search", **query)["cards"]]


def test_list_page_searches_the_open_photos_by_text(workspace):
    workspace.enable_names()
    app = workspace.start(use_names=False)
    labelled, skipped, *others = app.list_ids("green")
    app.set_labels({labelled: "red"})
    app.submit_edit("skip", ids=[skipped])
    results = list_search_results(app, text="a green van")
    assert set(results[:10]) == set(others)
    assert len(results) == 34


def test_list_page_lists_the_examples_and_then_photos_like_them(app):
    app.label_first(blue=1)
    examples = app.list_ids("blue")[:2]
    results = list_search_results(app, examples=".".join(examples))
    assert results[:2] == examples
    assert set(results[:12]) == set(app.list_ids("blue"))


def test_list_page_continues_a_search_after_the_shown_photos(app):
    example = app.list_ids("blue")[0]
    first_page = list_search_results(app, examples=example, count=5)
    assert list_search_results(app, examples=example, shown=".".join(first_page)) == list_search_results(
        app, examples=example
    )


def test_list_page_searches_by_a_labelled_photo_that_was_deleted(app):
    app.label_first(blue=1)
    key, *others = app.list_ids("blue")
    app.snapshot.collection.path_by_hash[key].unlink()
    app.wait_until(lambda: key not in app.snapshot.collection.row_by_hash)
    assert set(list_search_results(app, examples=key)[:11]) == set(others)
    assert list_search_results(app, examples="0" * 64) == []


def test_get_state_refuses_a_text_search_without_a_text_encoder(app):
    assert not app.get_summary()["has_text_search"]
    assert "no text encoder" in app.get_state("search", text="red")["error"]
