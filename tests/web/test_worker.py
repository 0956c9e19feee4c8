import dataclasses
import shutil
from pathlib import Path

import numpy as np
import pytest

import kshot_jax as ks
from kshot_jax.io.atomic import lock_file
from kshot_jax.photos.model import Edit, apply_edits
from kshot_jax.photos.model_store import load_photo_model, open_photo_model, write_photo_model
from kshot_jax.web import worker as worker_module
from kshot_jax.web.session import open_session


def edit_model_file(app, edit):
    """Change the model as `kshot add` does."""
    with lock_file(app.model_path):
        model = open_photo_model(app.model_path, app.backbone)
        write_photo_model(apply_edits(model, edit, app.backbone).model, app.model_path, store_trust=False)


def list_suggestions(app, count=10, passed_ids=()):
    return [card["id"] for card in app.post("suggestions", count=count, passed_ids=list(passed_ids)).json["cards"]]


def test_submit_edit_writes_the_label_before_it_responds(app):
    app.label_first(red=1)
    assert [example.label for example in open_photo_model(app.model_path, app.backbone).examples] == ["red"]


def test_submit_edit_changes_nothing_on_a_full_disk(app, fill_disk):
    fill_disk()
    assert "No space left" in app.set_labels({app.list_ids("red")[0]: "red"}, 503)["error"]
    assert app.count_labels() == {}


def test_submit_edit_keeps_the_label_when_the_fit_fails(app, monkeypatch):
    def raise_error(*arguments):
        raise MemoryError("out of memory")

    monkeypatch.setattr(worker_module, "fit_photo_collection", raise_error)
    app.label_first(red=1)
    assert app.count_labels() == {"red": 1}
    assert app.get_summary()["errors"] == ["The predictions cannot be computed: out of memory"]


def test_submit_edit_overrides_an_older_command_and_keeps_its_other_changes(app):
    app.label_first(red=2, green=1)
    key = app.list_ids("red")[0]
    edit_model_file(app, Edit(rename={"green": "lime"}, labels={key: "rose"}))
    app.set_labels({key: "ruby"}, seen_labels={key: "rose"})
    app.stop()
    assert load_photo_model(app.model_path).classes == ["lime", "red", "ruby"]


def test_reload_model_shows_another_commands_edit(app):
    app.label_first(red=1, green=1)
    edit_model_file(app, Edit(rename={"green": "lime"}))
    app.wait_until(lambda: app.count_labels() == {"lime": 1, "red": 1})


def test_reload_model_restores_a_deleted_model_file(app):
    app.label_first(red=1, green=1)
    app.wait_until(lambda: not app.session.worker.store.pending_path.exists())
    app.model_path.unlink()
    app.wait_until(app.model_path.exists)
    assert len(load_photo_model(app.model_path).examples) == 2


def test_suggest_photos_covers_the_classes_first(app):
    assert {app.get_true_class(key) for key in list_suggestions(app, 3)} == {"red", "green", "blue"}


def test_suggest_photos_shows_every_photo_before_it_repeats_one(app):
    app.label_first(red=1, green=1)
    shown = []
    batch = []
    while len(shown) < 34:
        batch = list_suggestions(app, passed_ids=batch)
        assert batch
        shown += batch
    assert len(set(shown)) == 34
    assert list_suggestions(app, passed_ids=batch)


def test_save_model_keeps_the_models_unlabelled_photos(app):
    app.label_first(red=1, green=1)
    app.stop()
    unlabelled = np.random.default_rng(0).normal(size=(90, app.snapshot.collection.features.shape[1])).astype("f4")
    ks.save_model(dataclasses.replace(load_photo_model(app.model_path), unlabelled=unlabelled), app.model_path)
    app.start().label_first(blue=1)
    app.stop()
    np.testing.assert_array_equal(load_photo_model(app.model_path).unlabelled, unlabelled)


def test_save_model_gives_a_new_model_the_collections_unlabelled_photos(app):
    app.label_first(red=1, green=1)
    app.stop()
    assert len(load_photo_model(app.model_path).unlabelled) == 34


def test_save_model_embeds_every_view(app):
    app.label_first(red=1, green=1)
    app.stop()
    features = load_photo_model(app.model_path).features
    assert not np.allclose(features[:, 0], features[:, 1])


def test_open_session_keeps_labels_whose_photos_were_deleted(app):
    app.label_first(red=2)
    app.stop()
    assert not app.model_path.exists()
    shutil.rmtree("photos/red")
    app.start().label_first(green=1)
    app.stop()
    assert [example.label for example in load_photo_model(app.model_path).examples] == ["green", "red", "red"]


def test_submit_edit_reuses_the_graph_of_a_model_with_outside_photos(app):
    app.label_first(red=2, green=2)
    app.stop()
    shutil.rmtree("photos/red")
    graph = app.start().snapshot.posterior.graph
    app.label_first(blue=1)
    assert app.snapshot.posterior.graph is graph


def test_open_session_keeps_skips_and_the_accuracy_history(app):
    app.label_first(red=1, green=1)
    app.label_first(blue=1)
    app.submit_edit("skip", ids=app.list_ids("red")[-1:])
    app.restart()
    assert app.snapshot.review.skipped == set(app.list_ids("red")[-1:])
    assert [point["label_count"] for point in app.get_summary()["accuracy_history"]] == [2, 3]


def test_open_session_refuses_a_second_page(app):
    with pytest.raises(ks.InputError, match="Another"), open_session([app.collection_path], app.model_path):
        pass


def test_open_session_refuses_another_kind_of_file(workspace):
    with pytest.raises(ks.InputError), open_session([workspace.collection_path], Path("photos/red/0.png")):
        pass
