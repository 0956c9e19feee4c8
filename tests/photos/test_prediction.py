"""`kshot predict` and `predict_photos`."""

import csv
import dataclasses
import json
import runpy
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import entropy

import kshot_jax as ks
from kshot_jax.collection.accuracy_estimate import format_interval
from kshot_jax.data.sources import compute_content_hash
from kshot_jax.discriminant.prediction_sets import compute_prediction_sets
from kshot_jax.io.formats.models import AcceptanceThreshold, Example
from kshot_jax.photos.collection import fit_photo_collection
from kshot_jax.photos.prediction import predict_features


def read_csv(path):
    return list(csv.DictReader(Path(path).read_text(encoding="utf-8-sig").splitlines()))


def test_predict_photos_matches_golden_predictions():
    script = runpy.run_path(str(Path(__file__).with_name("make_golden.py")))
    expected = json.loads(script["GOLDEN_PATH"].read_text())
    for name, actual in script["compute_predictions"]().items():
        # Convolutions round differently on different processors.
        np.testing.assert_allclose(actual, expected[name], atol=1e-4)


def test_predict_writes_python_records_in_every_format(kshot, model_path):
    for name in ("out.json", "out.csv", "out.html"):
        kshot("predict", model_path, "new", "-o", name)
    records = json.loads(Path("out.json").read_text())
    assert records == list(ks.predict_photos(ks.load_model(model_path), "new"))
    assert [record["label"] for record in records] == [Path(record["path"]).parent.name for record in records]
    rows = read_csv("out.csv")
    assert {row["label"] for row in rows} == {"'=1+1", "<b>tea", "crème"}
    assert float(rows[0]["p(crème)"]) == pytest.approx(records[0]["probabilities"]["crème"], abs=1e-6)
    page = Path("out.html").read_text(encoding="utf-8")
    assert "<b>tea" not in page
    assert "&lt;b&gt;tea" in page
    assert page.count("data:image/jpeg") == 6


def test_predict_photos_record_is_independent_of_other_photos(model_path):
    model = ks.load_model(model_path)
    record = ks.predict_photos(model, "new")[-1]
    assert ks.predict_photos(model, record["path"])[0]["probabilities"] == pytest.approx(
        record["probabilities"], abs=1e-5
    )


def test_predict_reports_unreadable_image_and_sorts_the_rest(kshot, model_path):
    Path("new/bad\x1b[2J.jpg").write_text("no")
    assert "bad\\x1b[2J.jpg" in kshot("predict", model_path, "new", "-o", "out.json", "--sort", "uncertainty", status=1)
    entropies = [entropy(list(row["probabilities"].values())) for row in json.loads(Path("out.json").read_text())]
    assert len(entropies) == 6
    assert entropies == sorted(entropies, reverse=True)


def test_predict_ends_with_collection_counts_and_interval(kshot, model_path, write_photos):
    write_photos(Path("new"), ["jam"], 3)
    lines = kshot("predict", model_path, "new", "-o", "out.csv").splitlines()
    paths = sorted(Path("new").rglob("*.png"), key=compute_content_hash)
    hashes = list(map(compute_content_hash, paths))
    posterior = fit_photo_collection(ks.load_model(model_path), ks.embed(paths, "cifar100-cnn"), hashes)
    expected = Counter(np.where(posterior.is_unknown, "(unknown)", posterior.classes[posterior.predicted_indices]))
    assert {name: int(count) for name, count in map(str.split, lines[-1 - len(expected) : -1])} == expected
    interval = format_interval(posterior.estimate_accuracy(), "90%")
    assert lines[-1] == f"Estimated accuracy on the 9 unlabelled photos: {interval}."


def test_expected_errors_sums_error_probabilities(model_path):
    predictions = ks.predict_photos(ks.load_model(model_path), "new")
    expected = sum(1 - record["probability"] for record in predictions if not record["unknown"])
    assert predictions.expected_errors == pytest.approx(expected)


def test_predict_applies_acceptance_threshold(kshot, model_path):
    model = ks.load_model(model_path)
    predictions = ks.predict_photos(model, "new")
    assert "accepted" not in predictions[0]
    threshold = AcceptanceThreshold(np.median(predictions.confidence), 0.05, 100)
    ks.save_model(dataclasses.replace(model, acceptance_threshold=threshold), model_path)
    expected = [record["probability"] >= threshold.min_probability and not record["unknown"] for record in predictions]
    assert [record["accepted"] for record in ks.predict_photos(ks.load_model(model_path), "new")] == expected
    for _ in range(2):
        assert "5% errors: 3 of 6" in kshot("predict", model_path, "new", "-o", "out.csv")
    assert [row["accepted"] == "true" for row in read_csv("out.csv")] == expected
    assert "Acceptance threshold" in kshot("info", model_path)
    assert "Cleared the acceptance threshold" in kshot("add", model_path, "new")


def test_predict_features_marks_unrelated_rows_unknown():
    rng = np.random.default_rng(0)
    means = rng.normal(size=(8, 200)) + rng.normal(size=200)
    features = np.repeat(means[:6], 3, axis=0)[:, None] + 0.5 * rng.normal(size=(18, 2, 200))
    model = ks.PhotoModel({}, tuple(Example(str(index // 3), "", "") for index in range(18)), features)
    queries = np.vstack([means + 0.5 * rng.normal(size=(8, 200)), rng.normal(size=(4, 200))])
    prediction = predict_features(model, queries)
    assert not prediction.unknown[:6].any()
    assert prediction.unknown[8:].all()
    assert prediction.familiarity[:6].min() > prediction.familiarity[6:].max()


@pytest.mark.parametrize("coverage", [0.5, 0.9])
def test_compute_prediction_sets_reaches_coverage_under_true_probabilities(coverage):
    probabilities = np.random.default_rng(0).dirichlet(np.full(30, 0.2), 2000)
    covered = np.sum(probabilities * compute_prediction_sets(probabilities, coverage), axis=1)
    assert covered.mean() == pytest.approx(coverage, abs=0.02)


def test_compute_prediction_sets_reaches_at_least_the_coverage():
    probabilities = np.array([[0.86, 0.14]])
    assert compute_prediction_sets(probabilities, 0.9).sum() == 1
    assert compute_prediction_sets(probabilities, 0.9, at_least=True).sum() == 2


def test_compute_prediction_sets_is_never_empty():
    assert compute_prediction_sets(np.array([[0.1, 0.9]]), 0.01).tolist() == [[False, True]]
