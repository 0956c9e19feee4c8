import numpy as np
from scipy.special import expit

import kshot_jax as ks
from benchmarks.simulation import Collection
from kshot_jax.collection.calibration import calibrate
from kshot_jax.collection.graph import build_graph
from tools.fit_collection_hyperparameters import START, State, fit_calibration, observe_states


def make_state(blobs, label_step):
    x, y = blobs(4, 300)
    labels = {row: y[row] for row in range(0, 900, label_step)}
    return State("blobs", Collection(x, y, None), build_graph(x, None, START.graph), labels, {})


def test_observe_states_matches_fit_collection(blobs):
    state = make_state(blobs, 50)
    ((inputs, targets, _),) = observe_states([state], START)
    posterior = ks.fit_collection(state.graph, state.labels, hyperparameters=START)
    predictions = calibrate(START.calibration, inputs)
    probabilities = predictions.class_probabilities * expit(predictions.known_logits)[:, None]
    np.testing.assert_allclose(probabilities, posterior.probabilities[posterior.label_indices < 0], atol=1e-6)
    assert np.sum(targets < 0) == 300


def test_fit_calibration_learns_the_unknown_fraction(blobs):
    states = [make_state(blobs, label_step) for label_step in (20, 30, 50, 70)]
    fitted = fit_calibration(states, None, START)
    posterior = ks.fit_collection(states[0].graph, states[0].labels, hyperparameters=fitted)
    assert 0.15 < posterior.unknown_probability.mean() < 0.4
