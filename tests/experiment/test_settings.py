from pathlib import Path

import numpy as np
import pytest

import kshot_jax as ks
from kshot_jax.data.cifar100_classes import CLASS_NAMES
from kshot_jax.data.dataset import Dataset
from kshot_jax.data.splits import split_classes
from kshot_jax.experiment.analyses.catalogue import ANALYSES
from kshot_jax.experiment.config.flags import parse_flags
from kshot_jax.experiment.config.settings import validate_runs
from kshot_jax.experiment.pipeline import run_experiment
from kshot_jax.experiment.stages.networks import describe_training

CONFIG_PATHS = sorted((Path(__file__).parents[2] / "configs").glob("[a-z]*.py"))


@pytest.mark.parametrize("preset", ["", ":paper", ":smoke"])
@pytest.mark.parametrize("path", CONFIG_PATHS, ids=lambda path: path.stem)
def test_validate_runs_accepts_every_config(parse_config, path, preset):
    first, *_ = validate_runs(parse_config(f"{path}{preset}"), ANALYSES).values()
    assert first.kshot.reference.partition("/")[0] in (*first.kshot.methods, *first.concept.priors)


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--config.kshot.shot=1", "Did you mean 'kshot.shots'"),
        ("--config.num_sets=1", "multiset.num_sets"),
        ("config.seed=1", "Unexpected argument"),
        ("--config.seed=one", "seed"),
        ("--config.kshot.shots=0", "kshot.shots must be >= 1, got 0"),
        ("--config.kshot.shots=1.5", "must list integers"),
        ("--config.kshot.shots=501", "500 training examples"),
        ("--config.kshot.ways=21", "kshot.ways must be <= 20, got 21"),
        ("--config.multiset.set_size=81", "too few"),
        ("--config.multiset.num_sets=3", "must be >= 16"),
        ("--config.concept.priors=gauss_iso,gaus", "'gaus'"),
        ("--config.sampling.inference=hmc", "sampling.inference must be one of"),
        ("--config.sampling.draws=5", "draws"),
        ("--config.data.split=fc100", "was trained on"),
        ("--config.data.source=nowhere", "data.source must be"),
        ("--config.network.epochs=3", "holds features"),
        ("--config.top.dense=8,4", "holds features"),
        ("--config.kshot.reference=logreg", "kshot.reference must be"),
        ("--config.include=nowhere.py", "is not a file"),
        ("--workdr=x", "workdr"),
    ],
)
def test_run_experiment_rejects_an_invalid_override_before_any_work(tmp_path, argument, message):
    with pytest.raises(ks.InputError, match=message) as raised:
        run_experiment(parse_flags(["--config=multiset", argument]).config, tmp_path / "run")
    assert "\n" not in str(raised.value)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("name", "message"), [("multiset:fast", ":paper"), ("configs/multi.py", "multiset")])
def test_main_reports_an_unknown_config_in_one_line(python, name, message):
    process = python("-m", "kshot_jax.main", f"--config={name}")
    assert process.returncode == 2
    (line,) = process.stderr.splitlines()
    assert message in line


@pytest.mark.parametrize(
    ("arguments", "needs_training"),
    [
        (("general", "data.source=cifar100"), False),
        (("general:thesis",), False),
        (("general:thesis", "network.dense=(256,128)"), False),
        (("general:thesis", "network.epochs=25"), True),
        (("general:thesis", "data.split=alphabetical"), True),
    ],
)
def test_describe_training_recognizes_the_packaged_networks(parse_config, arguments, needs_training):
    config = parse_config(*arguments)
    data = Dataset(np.zeros((100, 32, 32, 3), np.uint8), np.arange(100), np.zeros(100, bool), CLASS_NAMES, "")
    assert bool(describe_training(config, data, split_classes(config.data.split, CLASS_NAMES))) == needs_training
