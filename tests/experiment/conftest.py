import numpy as np
import pytest

from kshot_jax.experiment import pipeline
from kshot_jax.experiment.cache import StageCache
from kshot_jax.experiment.config.flags import parse_flags
from kshot_jax.experiment.context import Context
from kshot_jax.experiment.stages.sources import SourceLoader


@pytest.fixture(scope="session")
def parse_config():
    def parse(name, *overrides):
        return parse_flags([f"--config={name}", *(f"--config.{override}" for override in overrides)]).config

    return parse


@pytest.fixture(scope="session")
def synthetic_source(tmp_path_factory, blobs):
    """Overrides that select 30 synthetic classes of 24 examples, and no sampler."""
    x, y = blobs(30, 24)
    path = tmp_path_factory.mktemp("data") / "<e>.npz"
    np.savez(path, train_x=x, train_y=y)
    return f"data.source={path}", "sampling.episodes=0"


@pytest.fixture(scope="session")
def make_context():
    return lambda config, directory: Context(config, *SourceLoader().load(config), StageCache(directory))


@pytest.fixture
def skip_report(monkeypatch):
    """Skip the figures, which take most of a small run's time."""
    monkeypatch.setattr(pipeline, "write_results", lambda *_: None)
