"""The manual's Python examples and `kshot` commands, run as they are printed."""

import csv
import dataclasses
import functools
import glob
import json
import shlex
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy import stats

import kshot_jax as ks
from kshot_jax.cli.main import main
from kshot_jax.priors.family import Rows
from kshot_jax.priors.selection import compute_held_out_log_prob

BACKBONE = str(Path(__file__).parents[1] / "fixtures/checkpoints/siglip")
CLASSES = ["coffee", "milk", "tea"]


def run_blocks(blocks):
    variables = {"__name__": __name__}
    for block in blocks:
        exec(block, variables)
    return variables


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_rows(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def fill_in_labels(path):
    """Label each photo of a table with the name of its directory."""
    rows = [row | {"label": Path(row["path"]).parent.name} for row in read_rows(path)]
    with open(path, "w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)


@pytest.fixture
def run_commands(read_blocks):
    """Run a page's `kshot` commands with a tiny backbone, and fill in the tables that their comments ask for."""

    def run(page):
        for line in "".join(read_blocks(page, "")).splitlines():
            if line.startswith("kshot "):
                words = shlex.split(line, comments=True)[1:]
                arguments = [item for word in words for item in (sorted(glob.glob(word)) if "*" in word else [word])]
                options = ["--backbone", BACKBONE] if arguments[0] in ("suggest", "fit", "embed", "search") else []
                assert main([*arguments, *options]) == 0, line
                if "fill in" in line:
                    fill_in_labels(arguments[arguments.index("-o") + 1])

    return run


def test_readme_example_classifies(read_blocks):
    assert run_blocks(read_blocks("README.md", "python"))["accuracy"] > 0.9


def test_collection_commands_end_in_audited_directories(run_commands, write_photos):
    for name, count in zip(CLASSES, (120, 70, 20), strict=True):
        write_photos(Path("photos"), [name], count)
    run_commands("docs/collections.md")
    accepted = [path for name in CLASSES for path in Path("sorted", name).iterdir()]
    assert len(accepted) > 190
    originals = {path.read_bytes(): path.parent.name for path in Path("photos").glob("*/*")}
    assert np.mean([originals[path.read_bytes()] == path.parent.name for path in accepted]) > 0.95

    run_commands("docs/audits.md")
    assert len(Path("larger.csv").read_text(encoding="utf-8").splitlines()) == 151
    run_commands("docs/sorting.md")
    assert not list(Path("sorted").rglob("*.png"))


def test_shard_commands_predict_from_stored_embeddings(run_commands, write_photos):
    write_photos(Path("photos"), CLASSES, 10)
    run_commands("docs/large-collections.md")
    rows = read_rows("labels.csv")
    assert len(rows) == 30
    assert [row["label"] for row in rows] == [Path(row["path"]).parent.name for row in rows]


def test_region_commands_learn_from_boxes_and_a_crop(run_commands, write_photos):
    paths = sorted(write_photos(Path("frames"), CLASSES, 2).glob("*/*"))
    lines = [f"{path},{path.parent.name},4,4,44,36" for path in paths[::2]]
    Path("boxes.csv").write_text("\n".join(["path,label,xmin,ymin,xmax,ymax", *lines]))
    detections = [{"category": "1", "conf": 0.9, "bbox": [0.1, 0.1, 0.8, 0.8]}]
    images = [{"file": str(path), "detections": detections} for path in paths[1::2]]
    Path("megadetector.json").write_text(json.dumps({"images": images, "detection_categories": {"1": "animal"}}))
    run_commands("docs/regions.md")
    assert [(row["label"], row["ymax"]) for row in read_rows("species.csv")] == [(name, "36") for name in CLASSES]
    assert list(ks.load_model("valve.kshot").classes) == CLASSES


def test_collection_example_accepts_correct_labels(read_blocks):
    variables = run_blocks(read_blocks("docs/collections.md", "python"))
    is_accepted = variables["report"].accepted
    assert is_accepted.sum() > 300
    assert np.mean(variables["accepted_predictions"] == variables["true_classes"][is_accepted]) > 0.95


@pytest.fixture
def photo_directories(write_photos):
    for seed, directory in enumerate(["examples", "new", "test"]):
        write_photos(Path(directory), CLASSES, 3, seed)
    write_photos(Path("more"), ["milk"], 2, seed=3)


def test_photo_commands_create_edit_and_evaluate_a_model(run_commands, photo_directories):
    run_commands("docs/photos.md")
    assert list(ks.load_model("shop.kshot").classes) == ["coffee", "green tea", "milk"]
    assert list(ks.load_model("pets.kshot").classes) == ["cat", "dog"]
    assert Path("report.html").exists()


def test_photo_example_predicts(read_blocks, photo_directories, monkeypatch):
    monkeypatch.setattr(ks, "fit_photos", functools.partial(ks.fit_photos, backbone=BACKBONE))
    labels = run_blocks(read_blocks("docs/photos.md", "python"))["labels"]
    assert labels == np.repeat(["coffee", "milk", "green tea"], 3).tolist()


def test_exported_model_example_predicts(read_blocks, run_commands, photo_directories):
    pytest.importorskip("onnxruntime")
    ks.save_model(ks.fit_photos("examples", backbone=BACKBONE), "shop.kshot")
    run_commands("docs/service.md")
    Image.open(next(Path("new/tea").iterdir())).save("photo.jpg", quality=95)
    assert run_blocks(read_blocks("docs/service.md", "python")[1:])["label"] == "tea"


def test_embedding_examples_classify_and_differentiate(read_blocks):
    variables = run_blocks(read_blocks("docs/python.md", "python"))
    assert variables["rows"].shape == (45, 33)
    assert np.mean(variables["predicted"] == np.repeat(np.arange(40, 45), 17)) > 0.4
    compute_loss = functools.partial(variables["compute_loss"], episode=variables["episode"])
    gradient = np.asarray(variables["gradient"])
    step = 0.01 * gradient / np.linalg.norm(gradient)
    difference = compute_loss(variables["projection"] + step) - compute_loss(variables["projection"] - step)
    assert difference == pytest.approx(2 * np.sum(step * gradient), rel=0.1)


@pytest.fixture(scope="module")
def prior_variables(read_blocks):
    return run_blocks(read_blocks("docs/priors.md", "python"))


def test_prior_examples_produce_the_documented_shapes_and_values(prior_variables):
    import arviz

    assert prior_variables["sampled_rows"].shape == (1000, 25)
    assert prior_variables["simulated"]["layer"].shape == (10, 3, 25)
    assert prior_variables["chains"].shape == (4, 500, 3, 25)
    assert arviz.rhat(prior_variables["draws"], var_names="intercept")["intercept"].max() < 1.02
    np.testing.assert_array_equal(prior_variables["draws"].posterior["coef"], prior_variables["chains"][..., :-1])
    assert np.abs(prior_variables["feature_gradient"]).min() > 0
    assert np.isfinite(prior_variables["prior_gradient"].root).all()


def test_example_family_matches_scipy(read_blocks):
    family = run_blocks(block for block in read_blocks("docs/priors.md", "python") if "FAMILIES" in block)["FAMILIES"]
    rows = np.random.default_rng(0).normal(size=(9, 4))
    (score,) = compute_held_out_log_prob(
        dataclasses.replace(family["cauchy"], candidates=[{"width": 1}]), Rows(rows), Rows(rows)
    )
    assert score == pytest.approx(stats.cauchy(0, rows[:, :3].std()).logpdf(rows[:, :3]).sum() / 9)


def test_to_arviz_exports_the_default_models_draws_and_rejects_a_point_estimate(blobs):
    task = (None, *blobs(3, 2))
    draws = ks.to_arviz(ks.fit_posterior(*task, inference=ks.Nuts(50, 60, chains=3)))
    assert draws.posterior["log_weight"].shape[:2] == (3, 20)
    with pytest.raises(ks.InputError, match="point estimate"):
        ks.to_arviz(ks.fit_posterior(*task))
