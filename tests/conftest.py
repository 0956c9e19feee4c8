import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from PIL import Image

ROOT = Path(__file__).parent.parent
settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


def pytest_configure(config):
    """Isolate the tests from the user's caches, and share compiled programs with their subprocesses."""
    if not hasattr(config, "workerinput"):
        directory = tempfile.TemporaryDirectory()
        config.add_cleanup(directory.cleanup)
        os.environ["KSHOT_CACHE_DIR"] = directory.name
        os.environ["KSHOT_DATA_DIR"] = f"{directory.name}/data"
        os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", f"{directory.name}/compiled")
        os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.1"
        # Compilation is most of the suite's time. The first-use checks in .ci/ run at the default level.
        os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
        os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"


@pytest.fixture(scope="session")
def blobs():
    """Classes that differ in the first few features, under strong noise in the last few."""

    def draw(classes, examples, d=12, seed=0):
        rng = np.random.default_rng(seed)
        means = rng.normal(size=(classes, d)) * np.where(np.arange(d) < d // 2, 1.2, 0.1)
        y = np.repeat(np.arange(classes), examples)
        return means[y] + rng.normal(size=(len(y), d)) * np.where(np.arange(d) < d // 2, 0.7, 2.0), y

    return draw


@pytest.fixture(scope="session")
def learned(blobs):
    import kshot_jax as ks

    return ks.learn_prior(*blobs(40, 25))


@pytest.fixture(scope="session")
def write_photos():
    """Each class is stripes of its own color and direction, which its name determines."""

    def write(root, classes, count, seed=0):
        rows, columns = np.mgrid[:40, :48]
        for name in classes:
            style = np.random.default_rng(list(name.encode()))
            color, angle = style.uniform(0, 255, 3), style.uniform(0, np.pi)
            (root / name).mkdir(parents=True, exist_ok=True)
            for index in range(count):
                rng = np.random.default_rng([seed, index, *name.encode()])
                wave = np.sin(0.7 * (rows * np.cos(angle) + columns * np.sin(angle)) + rng.uniform(0, 6))
                pixels = color + 50 * wave[..., None] + rng.normal(0, 6, (40, 48, 3))
                Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(root / name / f"{seed}-{index}.png")
        return root

    return write


@pytest.fixture(scope="session")
def python():
    def run(*arguments, cwd=ROOT, **environment):
        command = [sys.executable, *map(str, arguments)]
        return subprocess.run(
            command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True, timeout=600
        )

    return run
