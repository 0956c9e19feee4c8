import numpy as np
import pytest

from kshot_jax.evaluation.tuning import fit_inverse_temperature, minimize_on_grid


@pytest.mark.parametrize("minimum", [-5, -3, 0, 2, 3, 9])
def test_minimize_on_grid_finds_the_minimum_within_its_limit(minimum):
    assert minimize_on_grid(lambda step: abs(step - minimum), 3) == np.clip(minimum, -3, 3)


def test_fit_inverse_temperature_recovers_the_temperature():
    rng = np.random.default_rng(0)
    logits = 2 * rng.normal(size=(20000, 4))
    labels = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    assert fit_inverse_temperature(logits / 300, labels) == pytest.approx(300, rel=0.03)
