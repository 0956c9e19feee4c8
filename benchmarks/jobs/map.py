"""MAP on 1,000 episodes.

The episodes are 5-way, on the packaged CIFAR-100 features. The scikit-learn loop fits 100 of them, and its time is
scaled up. The error is the largest difference in a probability from a converged float64 fit.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from common import draw_episode_arrays, run_scikit_learn_loop, time_call

import kshot_jax as ks
from jobs.measure import (
    TOLERANCE,
    build_prior,
    build_scikit_learn_settings,
    choose_variance,
    measure_job,
    print_result,
    time_fastest_scikit_learn,
)
from kshot_jax.softmax.heads import append_ones

EPISODE_COUNT = 1000
BASELINE_EPISODE_COUNT = 100


@jax.jit
def predict_with_optax(variance, tolerance, *episodes):
    def solve_episode(x, y, queries):
        def loss(rows):
            cross_entropy = optax.softmax_cross_entropy_with_integer_labels(x @ rows.T, y).sum()
            return cross_entropy + jnp.sum(rows**2) / (2 * variance)

        optimizer = optax.lbfgs(memory_size=5)

        def step(carry):
            rows, state, _ = carry
            value, gradient = optax.value_and_grad_from_state(loss)(rows, state=state)
            update, state = optimizer.update(gradient, state, rows, value=value, grad=gradient, value_fn=loss)
            return rows + update, state, jnp.linalg.norm(optax.tree.get(state, "grad"))

        start = jnp.zeros((5, x.shape[1]))
        rows, *_ = jax.lax.while_loop(
            lambda carry: (carry[2] > tolerance) & (carry[1][0].count < 100),
            step,
            (start, optimizer.init(start), jnp.inf),
        )
        return jax.nn.log_softmax(queries @ rows.T)

    return jax.lax.map(lambda episode: solve_episode(*episode), episodes, batch_size=50)


def compare_map(base, new, shots):
    support, labels, queries, _ = draw_episode_arrays(new, 5, shots, EPISODE_COUNT, seed=2)
    job = functools.partial(ks.predict_episodes, support, labels, queries, build_prior(base), "map")
    measurement = measure_job(job, repeats=10)
    support = append_ones(support)
    queries = append_ones(queries)
    subset = slice(BASELINE_EPISODE_COUNT)

    def predict_with_scikit_learn(dtype, settings, thread_count):
        return run_scikit_learn_loop(support[subset].astype(dtype), labels[subset], queries[subset], **settings)

    expected = np.exp(predict_with_scikit_learn(float, build_scikit_learn_settings(base), 1))

    def compute_error(log_probs):
        return np.abs(np.exp(log_probs[subset]) - expected).max()

    title = f"MAP, {EPISODE_COUNT:,} episodes, {shots}-shot"
    error = compute_error(measurement.result)
    seconds, baseline_error, baseline = time_fastest_scikit_learn(base, predict_with_scikit_learn, compute_error)
    seconds *= EPISODE_COUNT / BASELINE_EPISODE_COUNT
    print_result(title, baseline, seconds, measurement, f"error {error:.0e}; baseline {baseline_error:.0e}")
    for tolerance in (0.1, 0.03, 0.01, 0.003):
        optax_job = functools.partial(predict_with_optax, choose_variance(base), tolerance, support, labels, queries)
        baseline_error = compute_error(optax_job())
        if baseline_error <= TOLERANCE:
            break
    seconds, _ = time_call(lambda: optax_job().block_until_ready(), 2)
    baseline = f"vmapped `optax.lbfgs`, tol {tolerance} (2)"
    warm_only = measurement._replace(cold=measurement.warm)
    print_result(title, baseline, seconds, warm_only, f"baseline {baseline_error:.0e}")
    assert error <= TOLERANCE


def run(base, new):
    for shots in (1, 5, 10):
        compare_map(base, new, shots)
