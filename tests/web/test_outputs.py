import csv
import io
import threading
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import kshot_jax as ks
from kshot_jax.backbones.registry import load_backbone
from kshot_jax.cli.main import main
from kshot_jax.photos.counting import count_photos


def fetch_rows(app, allows_partial=False):
    return list(csv.DictReader(io.StringIO(app.post("csv", allows_partial=allows_partial).data.decode("utf-8-sig"))))


def count_sorted_files(directory):
    return Counter(path.parent.relative_to(directory).as_posix() for path in Path(directory).rglob("*.png"))


@pytest.mark.parametrize("route", ["csv", "sort"])
def test_outputs_refuse_a_partial_result_unless_it_is_allowed(workspace, route):
    workspace.pause_embedding()
    app = workspace.start()
    app.label_first(red=1, green=1)
    assert "16 of 36" in app.post(route, 409, allows_partial=False).json["error"]
    app.post(route, allows_partial=True)


def test_outputs_refuse_to_omit_a_file_that_the_scanner_has_not_noticed(app, monkeypatch):
    monkeypatch.setattr(app.session.scanner, "scan", lambda _: ())
    app.embedding_permits = threading.Semaphore(0)
    app.write_photos(red=1)
    assert "36 of 37" in app.post("csv", 409, allows_partial=False).json["error"]


def test_format_csv_works_without_a_class(app):
    assert {row["status"] for row in fetch_rows(app)} == {"unknown"}


def test_sort_collection_names_the_files_that_it_leaves_out(workspace):
    Path("photos/red/broken.png").write_text("not an image")
    app = workspace.start()
    app.label_first(red=1, green=1)
    assert "broken.png" in app.post("sort", allows_partial=False).json["message"]


@pytest.mark.parametrize(("max_error_rate", "accepted_count"), [(0.01, 0), (0.1, 10)])
def test_outputs_accept_what_the_audit_accepts(app, max_error_rate, accepted_count):
    app.label_first(red=2, green=2, blue=2)
    app.label_correctly(app.start_audit(20))
    app.submit_edit("set-error-rate", max_error_rate=max_error_rate)
    app.post("sort", allows_partial=False)
    sorted_counts = count_sorted_files("m-sorted")
    assert Counter(row["status"] for row in fetch_rows(app))["audit"] == accepted_count
    assert sum(sorted_counts[name] for name in ("red", "green", "blue")) == 26 + accepted_count


def test_outputs_drop_audited_predictions_of_a_removed_class(app):
    app.label_first(red=2, green=2, blue=2)
    app.label_correctly(app.start_audit(10))
    app.submit_edit("set-error-rate", max_error_rate=0.2)
    blue_ids = [key for key, label in app.snapshot.labels.items() if label == "blue"]
    app.submit_edit("remove-class", name="blue")
    app.submit_edit("skip", ids=blue_ids)
    assert "blue" not in {row["label"] for row in fetch_rows(app)}


@pytest.fixture
def cnn_app(workspace):
    """A session on the packaged network, whose model the commands can use."""
    workspace.backbone = load_backbone("cifar100-cnn")
    workspace.start().label_first(red=3, green=2)
    return workspace


def test_format_csv_refits_the_same_examples(cnn_app):
    Path("labels.csv").write_bytes(cnn_app.post("csv", allows_partial=False).data)
    cnn_app.stop()
    model = ks.load_model(cnn_app.model_path)
    refitted = ks.fit_photos("labels.csv", backbone="cifar100-cnn")
    assert model.examples == refitted.examples
    np.testing.assert_allclose(model.features, refitted.features, atol=1e-5)


def test_page_agrees_with_suggest_sort_and_count(cnn_app):
    app = cnn_app
    suggested_paths = [card["path"] for card in app.post("suggestions", count=6, passed_ids=[]).json["cards"]]
    app.post("sort", allows_partial=False)
    posterior = app.snapshot.posterior
    app.stop()
    model = ks.load_model(app.model_path)

    assert [str(suggestion.path) for suggestion in ks.suggest_photos("photos", 6, model)] == suggested_paths

    ks.sort_photos(model, "photos", "command-sorted")
    assert count_sorted_files("command-sorted") == count_sorted_files("m-sorted")

    main(["count", "m.kshot", "photos", "-o", "counts.csv"])
    with open("counts.csv", encoding="utf-8-sig") as file:
        counts = {row["class"]: float(row["estimate"]) for row in csv.DictReader(file)}
    table = count_photos(posterior, [""] * len(posterior.label_indices), None)
    assert counts == {count.label: round(count.interval.estimate, 1) for count in table.counts}
