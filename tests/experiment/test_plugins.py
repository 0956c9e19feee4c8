import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.linear_model import LogisticRegression

import kshot_jax as ks
from kshot_jax.experiment.pipeline import run_experiment

DOCS = Path(__file__).parents[2] / "docs"
PAGES = "".join((DOCS / name).read_text(encoding="utf-8") for name in ("experiments.md", "priors.md"))
EXAMPLE_METHODS, EXAMPLE_LOOP, *PRIOR_EXAMPLES = re.findall(r"```python\n(.*?)```", PAGES, re.S)
EXAMPLE_PLUGIN = EXAMPLE_METHODS + next(block for block in PRIOR_EXAMPLES if "FAMILIES" in block)


@pytest.fixture
def run_plugin(tmp_path, parse_config, synthetic_source):
    def run(source, *overrides):
        (tmp_path / "mine.py").write_text(source)
        fields = [*synthetic_source, f"include={tmp_path / 'mine.py'}", "sampling.priors=()"]
        fields += ["kshot.methods=cosine_nn", "kshot.reference=class_mean", "concept.priors=()", *overrides]
        return run_experiment(parse_config("general:smoke", *fields), tmp_path / "run")

    return run


def test_documented_plugin_runs_on_the_same_episodes_with_paired_intervals(tmp_path, run_plugin, blobs, skip_report):
    results = run_plugin(EXAMPLE_PLUGIN, "multiset.variance=1", "kshot.tune_scale=()")
    rows = {row["method"]: row for row in results["kshot"]}
    assert {name for name in rows if rows[name]["own"]} == {"cosine_mean", "whitened_mean", "logistic", "cauchy/map"}
    assert rows["whitened_mean"]["accuracy"] > rows["class_mean"]["accuracy"]
    assert results["concept"][0]["log_prob"] < 0
    assert "your 'whitened_mean'" in " ".join(results["findings"])

    saved = pd.read_csv(tmp_path / "run/episodes.csv").pivot(index="episode", columns="method", values="accuracy")
    low, high = stats.ttest_rel(saved["logistic"], saved["class_mean"]).confidence_interval()
    assert rows["logistic"]["versus"]["accuracy_difference_ci95"] == pytest.approx((high - low) / 2, abs=1e-5)

    x, y = blobs(30, 24)
    is_new = np.isin(y.astype(str), results["data"][0]["new_classes"])
    x = np.float32(x[is_new])
    episodes = ks.sample_episodes(y[is_new], queries=0, episodes=20)
    fits = (LogisticRegression().fit(x[support], episodes.support_labels) for support in episodes.support)
    log_probs = [model.predict_log_proba(x[query]) for model, query in zip(fits, episodes.query, strict=True)]
    scores = ks.score_episodes(log_probs, episodes.query_labels)
    np.testing.assert_allclose(scores.accuracy, saved["logistic"], atol=1e-6)


def test_documented_loop_scores_and_compares_episodes():
    names = {}
    exec(EXAMPLE_LOOP, names)
    assert names["summary"]["accuracy"] > 0.5
    assert names["paired"]["accuracy_difference_ci95"] > 0


def test_run_experiment_never_caches_a_custom_method(tmp_path, run_plugin, skip_report):
    source = f"""
import numpy as np
METHODS = dict(mine=lambda x, y, q: np.load({str(tmp_path / "sign.npy")!r}) * q @ x.T)
"""
    accuracies = []
    for sign in (1, -1):
        np.save(tmp_path / "sign.npy", sign)
        accuracies.append(run_plugin(source)["kshot"][-1]["accuracy"])
    assert accuracies[0] > 0.2 > accuracies[1]


def test_write_results_deletes_only_its_own_stale_tables(tmp_path, run_plugin):
    source = "METHODS = dict(mine=lambda x, y, q: q @ x.T)"
    run_plugin(source)
    (tmp_path / "run/tables/notes.csv").write_text("mine")
    run_plugin(source, "kshot.episodes=7")
    listed = json.loads((tmp_path / "run/results.json").read_text())["files"]
    filenames = {f"tables/{path.name}" for path in (tmp_path / "run/tables").iterdir()}
    assert filenames - set(listed) == {"tables/notes.csv"}
    assert "tables/5-way-classification-7-episodes.tex" in filenames


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("x = (", "mine.py, line 1: SyntaxError"),
        ("import numpy\nimport not_installed", "mine.py, line 2: ModuleNotFoundError"),
        ("methods = {}", "neither METHODS nor FAMILIES"),
        ("METHODS = [len]", "must be a dictionary"),
        ("METHODS = dict(a=3)", "must be a function"),
        ("FAMILIES = dict(a=len)", "must be a Family"),
        ("METHODS = dict(learned=len)", "built-in"),
        ("def f(x, y, q):\n    return z\nMETHODS = dict(a=f)", "mine.py, line 2: NameError"),
        ("METHODS = dict(a=lambda x, y: x)", "The method 'a' failed: TypeError"),
        ("METHODS = dict(a=lambda x, y, q: y)", r"must return \[115 queries, 5 classes\], got \[5\]"),
        ("METHODS = dict(a=lambda x, y, q: 0 * q @ x.T + 0.2)", "returned probabilities"),
        ("METHODS = dict(a=lambda x, y, q: float('nan') * q @ x.T)", "returned NaN"),
    ],
)
def test_plugin_errors_are_reported_in_one_line(run_plugin, source, message):
    with pytest.raises(ks.InputError, match=message) as raised:
        run_plugin(source)
    assert "\n" not in str(raised.value)
