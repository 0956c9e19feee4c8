import json

import numpy as np

from .make_golden import GOLDEN_PATH, compute_predictions


def test_fit_posterior_matches_golden_predictions():
    expected = json.loads(GOLDEN_PATH.read_bytes())
    actual = compute_predictions()
    assert actual.keys() == expected.keys()
    for name, values in actual.items():
        np.testing.assert_allclose(values, expected[name], atol=1e-5, err_msg=name)
