import pytest


def test_label_joins_a_class_with_the_same_spelling(app):
    app.label_first(red=1)
    app.set_labels({app.list_ids("red")[1]: " RED"})
    assert app.count_labels() == {"red": 2}


def test_label_rejects_bad_input_and_changes_nothing(app):
    key = app.list_ids("red")[0]
    for label in (" ", 7, "a\0", "a" * 201, "_unknown"):
        assert app.set_labels({key: label}, 400)["error"]
    app.set_labels({key: "red", "missing": "red"}, 409)
    for labels in (None, [key], {key: "red"}):
        app.submit_edit("label", 400, labels=labels)
    app.submit_edit("explode", 400)
    assert app.count_labels() == {}
    assert not app.session.worker.store.pending_path.exists()


def test_label_refuses_to_overwrite_a_label_that_was_not_seen(app):
    key = app.list_ids("red")[0]
    app.set_labels({key: "red"}, client="b")
    assert "“red”" in app.set_labels({key: "green"}, 409, seen_labels={})["error"]
    assert app.snapshot.labels == {key: "red"}


def test_label_refuses_to_restore_a_renamed_class(app):
    app.label_first(red=1)
    app.rename_class("red", "crimson", client="b")
    app.set_labels({app.list_ids("red")[1]: "red"}, 409, creates_class=False)
    assert app.count_labels() == {"crimson": 1}


def test_submit_edit_applies_a_repeated_request_once(app):
    app.label_first(red=1)
    app.label_first(green=1)
    app.submit_edit("undo", id="same")
    app.submit_edit("undo", id="same")
    assert app.count_labels() == {"red": 1}


def test_rename_class_asks_before_merging_by_spelling(app):
    app.label_first(red=1, green=1)
    assert app.rename_class("red", "GREEN", 409)["merge_target"] == "green"
    assert app.count_labels() == {"green": 1, "red": 1}


def test_remove_class_refuses_a_stale_version(app):
    app.label_first(red=1)
    version = app.snapshot.version
    app.set_labels({app.list_ids("red")[1]: "red"}, client="b")
    app.submit_edit("remove-class", 409, name="red", version=version)
    assert app.count_labels() == {"red": 2}


@pytest.mark.parametrize("uses_names", [False, True])
def test_undo_reverts_class_edits_in_order(workspace, uses_names):
    if uses_names:
        workspace.enable_names()
    app = workspace.start()
    app.label_first(red=3, green=1)
    steps = [
        (lambda: app.rename_class("red", "Red"), {"Red": 3, "green": 1}),
        (lambda: app.submit_edit("add-class", name="blue"), {"Red": 3, "green": 1, "blue": 0}),
        (lambda: app.rename_class("green", "red", allows_merge=True), {"Red": 4, "blue": 0}),
        (lambda: app.submit_edit("remove-class", name="Red"), {"blue": 0}),
    ]
    history = []
    for submit, expected_counts in steps:
        history.append(app.count_labels())
        submit()
        assert app.count_labels() == expected_counts
    for expected_counts in reversed(history):
        app.submit_edit("undo")
        assert app.count_labels() == expected_counts
    assert app.restart().count_labels() == {"green": 1, "red": 3}


def test_undo_reverts_only_the_clients_own_edit(app):
    first, second = app.list_ids("red")[:2]
    app.set_labels({first: "red"})
    app.set_labels({second: "red"}, client="b")
    app.submit_edit("undo")
    assert app.snapshot.labels == {second: "red"}


def test_undo_refuses_to_discard_a_newer_label(app):
    key = app.list_ids("red")[0]
    app.set_labels({key: "green"})
    app.set_labels({key: "red"}, client="b")
    app.submit_edit("undo", 409)
    assert app.snapshot.labels == {key: "red"}


def test_undo_refuses_to_restore_a_class_that_another_client_renamed(app):
    app.label_first(red=2)
    app.set_labels({app.list_ids("red")[0]: "green"})
    app.rename_class("red", "crimson", client="b")
    app.submit_edit("undo", 409)
    assert app.count_labels() == {"crimson": 1, "green": 1}


def test_undo_refuses_to_split_a_renamed_class(app):
    app.label_first(red=1)
    app.rename_class("red", "crimson")
    app.set_labels({app.list_ids("red")[1]: "crimson"}, client="b")
    app.submit_edit("undo", 409)
    assert app.count_labels() == {"crimson": 2}


def test_undo_reverts_a_skip(app):
    key = app.list_ids("red")[0]
    app.submit_edit("skip", ids=[key])
    assert app.submit_edit("undo")["ids"] == [key]
    assert not app.snapshot.review.skipped
