import dataclasses
import json
import re
from pathlib import Path

import jax
import numpy as np
import pytest
from scipy.special import expit

import kshot_jax as ks
from kshot_jax.discriminant.hyperparameters import (
    COEFFICIENT_NAMES,
    PACKAGED_HYPERPARAMETERS,
    build_hyperparameters,
    load_hyperparameters,
)


@pytest.fixture
def coefficients():
    return json.loads(PACKAGED_HYPERPARAMETERS.read_bytes())


def test_build_hyperparameters_rejects_a_misspelt_quantity(coefficients):
    coefficients["rigde"] = coefficients.pop("ridge")
    with pytest.raises(ks.InputError, match=r"unknown \['rigde'\], missing \['ridge'\]"):
        build_hyperparameters(coefficients)


def test_build_hyperparameters_rejects_an_unknown_covariate(coefficients):
    coefficients["ridge"]["width"] = 1.0
    with pytest.raises(ks.InputError, match=r"ridge: unknown \['width'\]"):
        build_hyperparameters(coefficients)


def test_build_hyperparameters_rejects_a_missing_covariate(coefficients):
    del coefficients["ridge"]["prior.trust"]
    with pytest.raises(ks.InputError, match=r"missing \['prior.trust'\]"):
        build_hyperparameters(coefficients)


def test_quantity_applies_its_link(coefficients):
    slopes = coefficients["prior_trust"]
    values = dict(zip(COEFFICIENT_NAMES["prior_trust"][1:], [1.0, 2.0, 0.5, 0.25], strict=True))
    expected = expit(slopes["intercept"] + sum(slopes[name] * value for name, value in values.items()))
    assert load_hyperparameters().prior_trust(**values) == pytest.approx(expected)
    assert load_hyperparameters().cosine_floor() == pytest.approx(np.exp(coefficients["cosine_floor"]["intercept"]))


def test_kernel_exponent_is_rounded_and_keeps_its_gradient():
    def compute_exponent(intercept):
        return dataclasses.replace(load_hyperparameters().kernel_exponent, intercept=intercept)()

    assert compute_exponent(np.log(6.7)) == 7
    assert jax.value_and_grad(compute_exponent)(np.log(6.7)) == pytest.approx((7, 6.7))


def test_quantity_raises_without_a_covariate():
    with pytest.raises(AttributeError, match="separation_loss"):
        load_hyperparameters().prior_trust(distance_shift=0, direction_shift=0, variance_shift=0)


def test_hyperparameters_are_immutable():
    with pytest.raises(dataclasses.FrozenInstanceError):
        load_hyperparameters().ridge.intercept = 0.0


def test_method_page_defines_every_quantity():
    page = (Path(__file__).parents[2] / "docs/method.md").read_text(encoding="utf-8")
    assert set(COEFFICIENT_NAMES) - set(re.findall(r"`(\w+)`", page)) == set()
