import json
import os
import shlex
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from kshot_jax.backbones.recipes import RECIPES

LAUNCH = Path(__file__).parents[1] / "launch"


@pytest.fixture(scope="module")
def start_pipeline(tmp_path_factory, write_photos):
    """Start the whole pipeline from pixels, with counts that no device count divides."""
    photos = write_photos(tmp_path_factory.mktemp("photos"), [f"c{index}" for index in range(15)], 7)
    overrides = [
        *(f"data.source={photos}", "data.image_size=16", "network.architecture=quick", "network.epochs=3"),
        *("multiset.num_sets=11", "multiset.set_size=3", "concept.priors=gauss_iso", "kshot.methods=()"),
        *("kshot.ways=3", "kshot.episodes=7", "sampling.episodes=5", "kshot.tune_scale=()"),
    ]

    def start(directory, device_count=1, *flags, **environment):
        command = [
            sys.executable,
            "-m",
            "kshot_jax.main",
            "--config=multiset:smoke",
            f"--workdir={directory}/run",
            *flags,
        ]
        environment |= {"JAX_NUM_CPU_DEVICES": str(device_count), "KSHOT_CACHE_DIR": f"{directory}/cache"}
        command += [f"--config.{override}" for override in overrides]
        return subprocess.Popen(
            command, env=os.environ | environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )

    return start


def collect_scores(directory, *processes):
    try:
        outputs = [process.communicate(timeout=400)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert not any(process.returncode for process in processes), outputs
    assert sum("Wrote" in output for output in outputs) == 1
    results = json.loads((directory / "run/results.json").read_text())
    return [results["concept"][0]["log_prob"], *(row["nll"] for row in results["kshot"])]


@pytest.fixture(scope="module")
def expected_scores(tmp_path_factory, start_pipeline):
    directory = tmp_path_factory.mktemp("one")
    return collect_scores(directory, start_pipeline(directory))


def assert_scores_close(scores, expected):
    np.testing.assert_allclose(scores[:2], expected[:2], rtol=3e-3)
    assert scores[2] == pytest.approx(expected[2], abs=0.03)  # NUTS amplifies rounding to Monte Carlo error.


@pytest.mark.parametrize("device_count", [3, 4])
def test_main_agrees_across_device_counts(tmp_path, start_pipeline, expected_scores, device_count):
    assert_scores_close(collect_scores(tmp_path, start_pipeline(tmp_path, device_count)), expected_scores)


def test_main_agrees_across_process_counts(tmp_path, start_pipeline, expected_scores):
    with socket.create_server(("127.0.0.1", 0)) as server:
        job = {"KSHOT_COORDINATOR": f"127.0.0.1:{server.getsockname()[1]}", "KSHOT_PROCESSES": "2"}
    processes = [start_pipeline(tmp_path, 1, "--distributed", KSHOT_PROCESS_ID=str(index), **job) for index in range(2)]
    assert_scores_close(collect_scores(tmp_path, *processes), expected_scores)


def test_main_resumes_to_the_same_result_after_a_kill_in_each_stage(tmp_path, start_pipeline, expected_scores):
    # Each pattern appears as one stage ends and the next begins.
    stages = ("features", "weights", "concept", "kshot")
    for pattern in ("cache/networks/*.lock", "cache/networks/*.npz", *(f"run/cache/{stage}-*" for stage in stages)):
        process = start_pipeline(tmp_path)
        while process.poll() is None and not any(tmp_path.glob(pattern)):
            time.sleep(0.002)
        process.kill()
        process.communicate()
        assert any(tmp_path.glob(pattern))
        assert not (tmp_path / "run/results.json").exists()
    assert collect_scores(tmp_path, start_pipeline(tmp_path)) == expected_scores


@pytest.mark.parametrize(
    ("script", "expected"), [("gpu.sh", "cuda"), ("slurm.sh", "srun"), ("tpu.sh pod zone-a", "--worker=all")]
)
def test_launcher_dry_run_prints_a_command_that_main_accepts(python, script, expected):
    name, *arguments = script.split()
    command = [LAUNCH / name, *arguments, "--config=multiset", "--config.kshot.shots=1,5"]
    printed = subprocess.run(
        command, env=os.environ | {"DRY_RUN": "1"}, capture_output=True, text=True, check=True
    ).stdout
    assert expected in printed
    words = shlex.split(printed)
    process = python(*words[words.index("python") + 1 :], "--dry_run")
    assert json.loads(process.stdout)["kshot"]["shots"] == [1, 5]


def test_sweep_writes_one_report(tmp_path, python):
    flags = ["--config=general:smoke", f"--workdir={tmp_path}", "--config.kshot.methods=cosine_nn"]
    flags += ["--config.concept.priors=()", "--config.sampling.priors=()"]
    sweep = [LAUNCH / "sweep.py", "seed=[0, 1]", "kshot.ways=[2, 10]", *flags]
    assert len(json.loads(python(*sweep, "--dry_run").stdout)["variants"]) == 4
    assert not any(tmp_path.iterdir())
    assert python(*sweep).returncode == 0
    rows = json.loads((tmp_path / "results.json").read_text())["kshot"]
    assert [row["ways"] for row in rows] == [2, 10, 2, 10]
    assert rows[0]["accuracy"] != rows[2]["accuracy"]
    assert "seed=1, kshot.ways=10" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_gpu_check_runs_small_on_a_cpu(python):
    # The NUTS job shares its code with the MAP job, and would compile twice.
    process = python(LAUNCH / "gpu_check.py", "--small", "--jobs", "retraining", "map", "default", "network")
    assert process.returncode == 0, process.stderr
    assert json.loads(process.stdout)["jobs"]["map"]["difference"] < 1e-3


def test_reproduction_page_equals_the_rendering_of_the_committed_results(monkeypatch):
    monkeypatch.syspath_prepend(LAUNCH)
    from reproduction_page import render_page

    assert render_page() == (LAUNCH.parent / "docs/reproduction.md").read_text(encoding="utf-8")


def test_search_recipes_compares_augmentations_at_the_best_rate(monkeypatch):
    monkeypatch.syspath_prepend(LAUNCH)
    from select_recipe import LEARNING_RATES, search_recipes

    def score_all(candidates):
        return [candidate | {"accuracy": -abs(candidate["learning_rate"] - 6e-4)} for candidate in candidates]

    records = search_recipes(score_all, 12, [0, 2])
    assert [record["learning_rate"] for record in records] == [*LEARNING_RATES, 5e-4, 5e-4, 2.5e-4]
    assert [(record["flip"], record["shift"], record["epochs"]) for record in records[-4:]] == [
        (True, 2, 2),
        (False, 0, 12),
        (True, 2, 12),
        (True, 2, 12),
    ]


def test_thesis_recipe_is_the_best_candidate_on_held_out_images():
    records = json.loads((LAUNCH.parent / "docs/results/recipe-selection.json").read_text())["records"]
    best = max(records, key=lambda record: record.pop("accuracy"))
    assert {field: getattr(RECIPES["thesis"], field) for field in best} == best


def test_run_preset_stores_results_only_after_a_success(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(LAUNCH)
    import reproduce

    preset = ("general.py:smoke", "concept.priors=()", "sampling.priors=()", "kshot.methods=cosine_nn")
    monkeypatch.setattr(reproduce, "PRESETS", {"valid": preset, "invalid": (*preset, "kshot.ways=0")})
    monkeypatch.setattr(reproduce, "RESULTS_DIRECTORY", tmp_path)
    assert not reproduce.run_preset("invalid", tmp_path / "runs")
    assert reproduce.run_preset("valid", tmp_path / "runs")
    (path,) = tmp_path.glob("*.json")
    assert json.loads(path.read_text())["kshot"][0]["accuracy"] > 0.5
