import shutil
from pathlib import Path

import pytest

import kshot_jax as ks
from kshot_jax.collection.audit import score_audit
from kshot_jax.io.formats.audit import load_audit
from kshot_jax.photos.model import Edit, apply_edits
from kshot_jax.photos.model_store import load_photo_model


@pytest.fixture
def sample(app):
    """The sample of an audit of a model that predicts every photo correctly."""
    app.label_first(red=2, green=2, blue=2)
    return app.start_audit(20)


def test_start_audit_waits_for_the_whole_collection(workspace):
    workspace.pause_embedding()
    app = workspace.start()
    app.label_first(red=1, green=1)
    app.submit_edit("start-audit", 409, sample_size=10)


def test_start_audit_refuses_to_replace_an_audit_that_was_not_seen(app):
    app.label_first(red=1, green=1)
    version = app.snapshot.version
    app.start_audit(10)
    app.submit_edit("start-audit", 409, sample_size=10, version=version)


def test_start_audit_freezes_the_current_predictions(app):
    app.label_first(red=2, green=2)
    early_sample = app.start_audit(32)
    app.label_first(blue=2)
    assert "blue" not in app.snapshot.audit.get_sample_predictions().values()
    assert app.start_audit(20) != early_sample[:20]
    assert "blue" in app.snapshot.audit.get_sample_predictions().values()


def test_update_answers_gives_no_result_until_every_photo_is_answered(app, sample):
    app.label_correctly(sample[1:])
    assert app.get_summary()["audit"]["accuracy"] is None


def test_update_answers_matches_score_audit_and_counts_a_skip_as_wrong(app, sample):
    app.label_correctly(sample[1:])
    app.submit_edit("skip", ids=sample[:1])
    stored = load_audit(app.session.worker.store.audit_path)
    answers = {stored.hashes.index(key): app.get_true_class(key) for key in sample[1:]}
    report = score_audit(stored.audit, answers, 0.2)
    summary = app.get_summary()["audit"]
    assert summary["correct_count"] == 19
    assert summary["accuracy"] == report.accuracy._asdict()
    assert summary["options"][-1]["accepted_count"] == report.accepted.sum()


def test_update_answers_counts_a_deleted_photo_as_wrong(app, sample):
    app.label_correctly(sample[1:])
    app.snapshot.collection.path_by_hash[sample[0]].unlink()
    app.wait_until(lambda: app.get_summary()["audit"]["accuracy"])
    assert app.get_summary()["audit"]["correct_count"] == 19


def test_audit_survives_a_restart(app, sample):
    app.label_correctly(sample[:5])
    app.restart()
    assert [card["id"] for card in app.get_state("audit")["cards"]] == sample
    assert app.get_summary()["audit"]["answered_count"] == 5


def test_audit_survives_undo(app, sample):
    app.label_correctly(sample[:5])
    app.submit_edit("undo")
    app.submit_edit("undo")
    assert list(app.snapshot.audit.get_sample_predictions()) == sample
    assert app.get_summary()["audit"]["answered_count"] == 0


def test_audit_is_hidden_for_another_collection(app, sample):
    app.stop()
    shutil.rmtree("photos")
    app.write_photos(red=3, green=3)
    assert app.start().get_summary()["audit"] is None


def test_audit_reports_a_damaged_file_until_it_is_restarted(app, sample):
    app.stop()
    Path(app.session.worker.store.audit_path).write_text("damaged")
    assert "cannot be read" in app.start().get_summary()["errors"][0]
    app.start_audit(10)
    assert app.get_summary()["errors"] == []


def test_rename_classes_follows_a_merge_and_its_undo(app, sample):
    app.label_correctly(sample)
    app.rename_class("red", "green", allows_merge=True)
    assert app.get_summary()["audit"]["correct_count"] == 20
    app.submit_edit("undo")
    assert app.restart().get_summary()["audit"]["correct_count"] == 20


def test_follow_renamed_classes_follows_another_command(app, sample):
    app.label_correctly(sample)
    app.stop()
    renamed = apply_edits(load_photo_model(app.model_path), Edit(rename={"red": "crimson"}), app.backbone).model
    ks.save_model(renamed, app.model_path)
    assert app.start().get_summary()["audit"]["correct_count"] == 20
