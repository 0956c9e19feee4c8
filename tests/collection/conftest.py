import numpy as np
import pytest


@pytest.fixture(scope="session")
def make_collection():
    """Return a function that draws Gaussian classes of the given sizes, with their means as class vectors."""

    def draw(sizes, feature_count=32, noise=0.6, seed=0):
        rng = np.random.default_rng(seed)
        y = np.repeat(np.arange(len(sizes)), sizes)
        means = rng.normal(size=(len(sizes), feature_count))
        return means[y] + noise * rng.normal(size=(len(y), feature_count)), y, means

    return draw
