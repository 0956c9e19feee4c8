import json
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock

import kshot_jax as ks
from kshot_jax.data.episodes import EpisodePlan, draw_episodes
from kshot_jax.experiment import pipeline
from kshot_jax.experiment.analyses.catalogue import ANALYSES
from kshot_jax.experiment.pipeline import run_experiment
from kshot_jax.experiment.stages import weights
from kshot_jax.experiment.stages.methods import learn_base_prior
from kshot_jax.experiment.stages.prior_fitting import PriorFittingStage
from kshot_jax.report.findings import describe_data

NO_PRIORS = ("concept.priors=()", "sampling.priors=()")


def index_records(results):
    return {record["method"]: record for record in results["kshot"]}


def test_main_writes_the_report_in_an_empty_directory(tmp_path, python):
    process = python("-m", "kshot_jax.main", "--config=configs/multiset.py:smoke", cwd=tmp_path)
    assert process.returncode == 0, process.stderr
    assert process.stdout.startswith("Findings\n- This is a smoke run")
    assert "Gauss (iso), NUTS" in process.stdout
    workdir = tmp_path / "runs/multiset-smoke"
    results = json.loads((workdir / "results.json").read_text())
    records = index_records(results)
    assert records["gauss_iso/nuts"]["ess_min"] > 30
    assert records["gauss_iso/nuts"]["versus"]["method"] == "gauss_iso/map"
    fitted = records["gauss_iso/map"]
    tuned = records["gauss_iso/map/scaled"]
    assert 0.6 < fitted["accuracy"] < 0.8
    assert tuned["scale"] > 3
    assert tuned["ece"] < fitted["ece"] / 3
    assert tuned["nll"] < fitted["nll"] - 0.2
    page = (workdir / "report.html").read_text(encoding="utf-8")
    assert "figures mean nothing" in page
    assert page.count('<img src="data:') == page.count("<img") == 2
    assert {Path(name).suffix for name in results["files"] if (workdir / name).is_file()} == {".csv", ".tex", ".pdf"}


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("general", ()),
        ("cifar_fs", ()),
        # Under the preset's weight decay, which suits the CNN's features, a hidden layer's MAP on this data is zero.
        ("nonlinear", ("multiset.set_size=3", "multiset.variance=3")),
        ("oneshot", ("kshot.tune_scale=*/map",)),
        ("bottleneck", ()),
    ],
)
def test_smoke_presets_beat_chance_significantly(
    tmp_path, write_photos, parse_config, synthetic_source, skip_report, name, overrides
):
    source = synthetic_source[0]
    if name in ("oneshot", "bottleneck"):
        source = f"data.source={write_photos(tmp_path / 'photos', [f'c{index}' for index in range(15)], 8)}"
    common = ("kshot.ways=3", "data.image_size=16", "data.split=alphabetical", "sampling.episodes=0")
    config = parse_config(f"{name}:smoke", source, *common, "kshot.tune_scale=()", *overrides)
    results = run_experiment(config, tmp_path / "run")
    for record in results["kshot"]:
        assert record["accuracy"] - 2 * record["accuracy_ci95"] > 1 / 3, record["method"]
    # Predictions that ignore the support cannot have a lower NLL than a uniform distribution.
    assert index_records(results)["learned"]["nll"] < 0.85 * np.log(3)
    assert np.isfinite([record["log_prob"] for record in results["concept"]]).all()
    if name == "bottleneck":
        assert [data["features"] for data in results["data"]] == [20, 256]


def test_run_experiment_reports_every_analysis(tmp_path, parse_config):
    overrides = ["concept.priors=gauss_informed", "data.per_class=12", "sampling.priors=()", "kshot.methods=()"]
    names = [name for name in ANALYSES if name != "hidden_sizes"]
    results = run_experiment(parse_config("multiset:smoke", *overrides, f"analyses={','.join(names)}"), tmp_path)
    analyses = {analysis["name"]: analysis for analysis in results["analyses"]}
    assert list(analyses) == names
    assert (tmp_path / "report.html").read_text(encoding="utf-8").count("<img") == 8
    cosines = [cosine for _, cosine in analyses["class_means"]["rows"]]
    assert cosines[1] > 0.7
    assert abs(cosines[-1]) < 0.2
    fractions = [row[-1] for row in analyses["contexts"]["rows"]]
    assert fractions == sorted(fractions, reverse=True)


def test_run_experiment_reuses_stages_only_for_the_same_inputs(tmp_path, parse_config, synthetic_source, monkeypatch):
    def run(*overrides, workdir="a"):
        results = run_experiment(parse_config("multiset:smoke", *synthetic_source, *overrides), tmp_path / workdir)
        return {key: results[key] for key in ("data", "concept", "kshot")}

    first = run()
    assert "<e>" not in (tmp_path / "a/report.html").read_text(encoding="utf-8")
    monkeypatch.setattr(pipeline, "write_results", lambda *_: None)
    assert run(workdir="b") == first
    with monkeypatch.context() as patch:
        patch.setattr(weights, "fit_heads", None)
        extended = run("kshot.shots=1,2")
    assert extended["concept"] == first["concept"]
    assert extended["kshot"][: len(first["kshot"])] == first["kshot"]
    for override in ("multiset.variance=0.5", "seed=-1", "data.split_seed=-1", "data.per_class=20"):
        assert run(override) == run(override, workdir="c") != first
    for path in (tmp_path / "a/cache").iterdir():
        path.write_bytes(path.read_bytes()[:200])
    assert run() == first


def test_run_experiment_agrees_with_the_estimator(tmp_path, parse_config, synthetic_source, make_context, skip_report):
    config = parse_config("multiset:smoke", *synthetic_source, *NO_PRIORS, "kshot.methods=learned")
    (record,) = run_experiment(config, tmp_path)["kshot"]
    context = make_context(config, tmp_path)
    pool = context.data.select_classes(context.split.new)
    model = ks.KShotClassifier(learn_base_prior(context))
    episodes = draw_episodes(pool, EpisodePlan(5, 1), 0, 20)
    accuracies = [
        model.fit(pool.x[support], episodes.support_labels).score(pool.x[query], episodes.query_labels)
        for support, query in zip(episodes.support, episodes.query, strict=True)
    ]
    assert record["accuracy"] == pytest.approx(np.mean(accuracies))


@pytest.mark.parametrize(("split_count", "pool_size"), [(1, 32), (50, 1312)])
def test_partition_without_leak_ignores_held_out_classes(
    tmp_path, parse_config, synthetic_source, make_context, split_count, pool_size
):
    config = parse_config("multiset:smoke", *synthetic_source, f"concept.splits={split_count}")

    def compute_training_rows(shift):
        context = make_context(config, tmp_path / str(shift))
        context.base.x[context.base.y == 20] += shift
        stage = PriorFittingStage(weights.BaseWeights(context))
        assert len(stage.pool[0]) == pool_size
        return [
            partition(np.arange(18), np.arange(18, 24), np.random.default_rng(0))["softmax"][0].weights
            for partition in (stage.partition_without_leak, stage.partition_by_class)
        ]

    clean, leaky = compute_training_rows(0)
    shifted_clean, shifted_leaky = compute_training_rows(3)
    assert len(clean) == 24 * 5
    assert np.abs(clean - shifted_clean).max() < 2e-3
    assert np.abs(leaky - shifted_leaky).max() > 0.02


def test_context_never_tunes_on_new_classes(tmp_path, parse_config, synthetic_source, make_context):
    context = make_context(parse_config("multiset:smoke", *synthetic_source), tmp_path)
    assert not set(context.tuning.class_names) & {context.data.class_names[index] for index in context.split.new}


def test_run_experiment_rejects_a_locked_workdir(tmp_path, parse_config, synthetic_source):
    with FileLock(tmp_path / ".lock-0"), pytest.raises(ks.InputError, match="Another run"):
        run_experiment(parse_config("multiset:smoke", *synthetic_source), tmp_path)


def test_run_experiment_uses_and_reports_the_split_of_its_source(tmp_path, parse_config, blobs, skip_report):
    x, y = blobs(20, 8)
    parts = {"train": y >= 10, "val": (y >= 5) & (y < 10), "test": y < 5}
    arrays = {f"{part}_{name}": array[mask] for part, mask in parts.items() for name, array in (("x", x), ("y", y))}
    np.savez(tmp_path / "split.npz", **arrays)
    overrides = (f"data.source={tmp_path / 'split.npz'}", *NO_PRIORS, "kshot.methods=cosine_nn", "kshot.ways=3")
    (data,) = run_experiment(parse_config("general:smoke", *overrides), tmp_path)["data"]
    assert data["new_classes"] == list("01234")
    assert data["validation_classes"] == list("56789")
    assert "own class split is used: 10 base, 5 validation, 5 new classes" in describe_data(data)
    (data,) = run_experiment(parse_config("general:smoke", *overrides, "data.split=random"), tmp_path)["data"]
    assert "overridden by the split 'random': 16 base, 4 new classes" in describe_data(data)


def test_run_experiment_passes_names_and_the_pool(tmp_path, parse_config, blobs, synthetic_source, skip_report):
    x, y = blobs(30, 24)
    vectors = np.stack([x[y == label].mean(axis=0) for label in range(30)])
    vectors[:, 6:] = 0
    np.savez(tmp_path / "named.npz", train_x=x, train_y=y, class_vectors=vectors)
    overrides = [*NO_PRIORS, "kshot.methods=no_prior,names_only,names,pool"]
    config = parse_config("general:smoke", f"data.source={tmp_path / 'named.npz'}", *overrides)
    results = run_experiment(config, tmp_path)
    records = index_records(results)
    baseline = records["no_prior"]
    assert records["names_only"]["accuracy"] > baseline["accuracy"] + 0.1
    assert records["names"]["accuracy"] > baseline["accuracy"] + 0.1
    is_new = np.isin(y.astype(str), results["data"][0]["new_classes"])
    x = np.float32(x[is_new])
    episodes = ks.sample_episodes(y[is_new], queries=0, episodes=20)
    model = ks.KShotClassifier()
    log_probs = [
        model.fit(x[support], episodes.support_labels, unlabelled=x[query]).predict_log_proba(x[query])
        for support, query in zip(episodes.support, episodes.query, strict=True)
    ]
    expected_nll = ks.score_episodes(log_probs, episodes.query_labels).nll.mean()
    assert records["pool"]["nll"] == pytest.approx(expected_nll, abs=1e-3)
    assert baseline["nll"] != pytest.approx(expected_nll, abs=5e-3)
    with pytest.raises(ks.InputError, match="need class_vectors"):
        run_experiment(parse_config("general:smoke", *synthetic_source, *overrides), tmp_path)
