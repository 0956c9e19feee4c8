import importlib
import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.kernel_ridge import KernelRidge
from sklearn.preprocessing import normalize

import kshot_jax as ks

ROOT = Path(__file__).parents[1]
SIGLIP = ROOT / "tests/fixtures/checkpoints/siglip"
CLASSES = ["coffee", "milk", "tea"]
TARGETS = np.eye(3)[np.arange(9) % 3]
SUPPORT, QUERIES, NAMES = np.split(normalize(np.random.default_rng(0).normal(size=(17, 20))), [9, 14])


@pytest.fixture
def domains(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("domains")


@pytest.fixture
def run_benchmark(domains, capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("KSHOT_BENCHMARK_RESULTS", str(tmp_path / "results"))

    def run(*arguments):
        domains.run_command(list(map(str, arguments)))
        return capsys.readouterr().out

    return run


def test_fetch_photos_reads_recorded_commit(run_benchmark, tmp_path, write_photos):
    repository = write_photos(tmp_path / "host/owner/drinks", CLASSES, 1)
    Image.open(repository / "tea/0-0.png").resize((900, 600)).save(repository / "tea/0-0.png")

    def run_git(*arguments):
        return subprocess.check_output(["git", "-C", repository, "-c", "user.name=a", "-c", "user.email=a", *arguments])

    run_git("init", "-q")
    run_git("config", "uploadpack.allowFilter", "1")
    run_git("add", ".")
    run_git("commit", "-qm", "Add photos")
    files = {f"train/{name}/0.jpg": f"{name}/0-0.png" for name in CLASSES}
    source = {"repository": "owner/drinks", "commit": run_git("rev-parse", "HEAD").decode().strip(), "files": files}
    run_git("rm", "-rq", "milk")
    run_git("commit", "-qm", "Remove a class")
    (tmp_path / "data/drinks").mkdir(parents=True)
    (tmp_path / "data/drinks/SOURCE.json").write_text(json.dumps(source))
    command = ("fetch", tmp_path / "data", "--host", (tmp_path / "host").as_uri())
    assert "drinks: 3 photos" in run_benchmark(*command)
    assert "drinks: 0 photos" in run_benchmark(*command)
    assert Image.open(tmp_path / "data/drinks/train/tea/0.jpg").size == (384, 256)


def test_fetch_photos_rejects_path_outside_directory(domains, tmp_path):
    source = {"repository": "owner/drinks", "commit": "a" * 40, "files": {"../a.jpg": "a.png"}}
    with pytest.raises(ks.InputError, match="inside its directory"):
        domains.sources.fetch_photos(source, tmp_path, tmp_path.as_uri())


def test_measure_methods_scores_what_predict_photos_returns(domains, run_benchmark, tmp_path, write_photos):
    for name in ("first", "second"):
        write_photos(tmp_path / name / "train", CLASSES, 5)
        write_photos(tmp_path / name / "test", CLASSES, 2, seed=1)
    run_benchmark("embed", tmp_path, tmp_path / "features.npz", "--backbone", SIGLIP)
    run_benchmark("table", tmp_path / "features.npz", "--draws=1")
    tables = importlib.import_module("results").load_tables("domains")
    rows = [tables[f"shots-{shots}"].table.rows[0] for shots in (0, 1, 5)]
    assert [len(row) for row in rows] == [3, 7, 7]
    assert rows[2][1].value == 1
    domain = domains.features.read_domains(tmp_path / "features.npz", None)["first"]
    scored = domains.scoring.fit_classifier(domain, np.arange(15), range(3)).predict_open_set(domain.test)
    predictions = ks.predict_photos(ks.fit_photos(tmp_path / "first/train", backbone=SIGLIP), tmp_path / "first/test")
    np.testing.assert_allclose(predictions.open_set.log_probs, scored.log_probs, atol=0.02)


def test_score_proker_matches_kernel_ridge(domains):
    # For unit vectors, exp(-beta (1 - cosine)) is the RBF kernel with gamma = beta / 2.
    ridge = KernelRidge(alpha=0.003, kernel="rbf", gamma=0.125 / 2).fit(SUPPORT, TARGETS - SUPPORT @ NAMES.T)
    scores = next(domains.BASELINES["ProKeR"](SUPPORT, TARGETS, QUERIES, NAMES))
    np.testing.assert_allclose(scores, QUERIES @ NAMES.T + ridge.predict(QUERIES), atol=1e-8)


def test_score_gda_matches_linear_discriminant_analysis(domains):
    class ShrunkCovariance:
        def fit(self, x):
            self.covariance_ = np.cov(x.T, bias=True) * 9 / 0.03 + np.eye(20)

    reference = LinearDiscriminantAnalysis("lsqr", covariance_estimator=ShrunkCovariance())
    reference.fit(SUPPORT, TARGETS.argmax(axis=1))
    scores = next(domains.BASELINES["GDA"](SUPPORT, TARGETS, QUERIES, np.zeros_like(NAMES)))
    np.testing.assert_allclose(scores / 4, reference.decision_function(QUERIES) + np.log(3), atol=1e-8)


def test_read_sources_lists_ten_credited_domains_without_repeated_photos(domains, tmp_path):
    sources = domains.sources.read_sources(tmp_path)
    assert len(sources) == 10
    for source in sources.values():
        assert len(set(source["files"].values())) == len(source["files"]) > 80
        assert source["makers"]
