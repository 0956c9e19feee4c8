import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kshot_jax.parallel import map_chunks

SCRIPT = """
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import jax
import numpy as np

import kshot_jax as ks

x = np.eye(3)
y = np.arange(3)
prior = ks.isotropic_prior(1.0)


def predict_with_numpy():
    return ks.KShotClassifier(prior).fit(x, y).predict(x)


def predict_with_jax():
    return ks.predict_episodes(x[None], y[None], x[None], prior, "map")[0].argmax(axis=1)


def run_in_child(job):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        future = pool.submit(job)
        print(future.exception() or future.result())


run_in_child(predict_with_jax)
jax.numpy.ones(1).block_until_ready()
run_in_child(predict_with_jax)
run_in_child(predict_with_numpy)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_check_not_forked_raises_only_for_jax_in_a_child_of_an_initialized_parent(python):
    before, after, without_jax = python("-c", SCRIPT).stdout.splitlines()
    assert before == "[0 1 2]"
    assert "'spawn'" in after
    assert without_jax == "[0 1 2]"


def scale_and_shift(factor, shift, items):
    return factor * items + shift


@given(item_count=st.integers(1, 20), chunk_size=st.integers(0, 3))
def test_map_chunks_returns_every_item_in_order(item_count, chunk_size):
    items = np.arange(item_count)
    np.testing.assert_array_equal(map_chunks(scale_and_shift, 2, 1, items, chunk_size), 2 * items + 1)
