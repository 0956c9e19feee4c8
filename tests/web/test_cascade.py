"""The page while the costly member of the backbone has embedded only some photos."""

import csv
import io

import numpy as np
import pytest

import kshot_jax as ks
from kshot_jax.backbones.embedding import embed_files
from kshot_jax.io.formats.pending_labels import read_pending_labels


@pytest.fixture
def app(workspace):
    workspace.enable_cascade()
    return workspace.start()


def embed_exactly(app, hashes):
    return embed_files([app.snapshot.collection.path_by_hash[key] for key in hashes], app.backbone).features


def test_scan_shows_every_photo_at_once_and_ends_with_exact_features(app):
    assert (app.get_summary()["is_embedding"], app.get_summary()["approximate_count"]) == (False, 36)
    assert len(app.post("suggestions", count=10, passed_ids=[]).json["cards"]) == 10
    app.refine_photos()
    collection = app.snapshot.collection
    np.testing.assert_array_equal(collection.features, embed_exactly(app, collection.hashes))


def test_scan_with_exact_never_publishes_approximate_features(workspace):
    workspace.enable_cascade()
    assert workspace.start(exact=True).get_summary()["approximate_count"] == 0


def test_scan_refines_the_prioritized_photos_first(app):
    hashes = app.list_ids("blue")[:8]
    app.post("priority", ids=["not a hash", *hashes])
    app.refine_photos(1)
    assert set(app.snapshot.collection.hashes) - app.snapshot.collection.approximate_hashes == set(hashes)


def test_scan_follows_a_deletion_during_refinement(app):
    app.snapshot.collection.path_by_hash[app.list_ids("red")[0]].unlink()
    app.refine_photos()
    assert len(app.snapshot.collection.hashes) == 35


def test_label_stores_exact_features(app):
    key = app.list_ids("red")[0]
    app.set_labels({key: "red"})
    stored = read_pending_labels(app.model_path).delta.photos[key].features
    np.testing.assert_array_equal(stored[:1], embed_exactly(app, [key]))


def test_label_is_refused_for_an_approximate_photo_that_has_changed(app):
    key, other_key = app.list_ids("red")[:2]
    paths = app.snapshot.collection.path_by_hash
    paths[other_key].replace(paths[key])
    assert "has changed" in app.set_labels({key: "red"}, 409)["error"]


def test_save_model_stores_no_approximate_unlabelled_photos(app):
    app.label_first(red=2, green=2)
    app.wait_until(app.model_path.exists)
    assert ks.load_model(app.model_path).unlabelled is None
    app.refine_photos()
    app.stop()
    assert len(ks.load_model(app.model_path).unlabelled) == 32


def test_text_search_marks_the_matches_that_are_estimated(app):
    app.refine_photos(2)
    cards = app.get_state("search", text="blue")["cards"]
    assert {app.get_true_class(card["id"]) for card in cards[:12]} == {"blue"}
    assert sum(card["is_approximate"] for card in cards) == 20


def test_audit_keeps_its_frozen_predictions_through_refinement(app):
    app.label_first(red=2, green=2, blue=2)
    sample = app.start_audit(10)
    frozen = app.snapshot.audit.stored.audit
    app.refine_photos()
    app.label_correctly(sample)
    app.submit_edit("set-error-rate", max_error_rate=0.2)
    rows = list(csv.DictReader(io.StringIO(app.post("csv", allows_partial=False).data.decode("utf-8-sig"))))
    accepted = app.snapshot.audit.reports[0.2].accepted
    assert accepted.any()
    probabilities = sorted(float(row["probability"]) for row in rows if row["status"] == "audit")
    np.testing.assert_allclose(probabilities, np.sort(frozen.confidence[accepted]), atol=1e-6)
