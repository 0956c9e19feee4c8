import numpy as np

import kshot_jax as ks


def test_grid_keeps_integers_and_converts_numpy_scalars():
    candidates = ks.grid(rank=(5, np.int64(20)), ridge=np.array([1.0]))
    assert repr(candidates) == "({'rank': 5, 'ridge': 1.0}, {'rank': 20, 'ridge': 1.0})"
