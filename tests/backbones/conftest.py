import shutil
from pathlib import Path

import numpy as np
import pytest


@pytest.fixture(scope="session")
def checkpoints():
    """The directory of tiny checkpoints that tests/make_tiny_checkpoints.py wrote."""
    return Path(__file__).parents[1] / "fixtures/checkpoints"


@pytest.fixture
def copy_checkpoint(checkpoints, tmp_path):
    return lambda model_type: shutil.copytree(checkpoints / model_type, tmp_path / model_type)


@pytest.fixture(scope="session")
def pixels():
    return np.random.default_rng(0).integers(0, 256, (4, 32, 32, 3), np.uint8)
