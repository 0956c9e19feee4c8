"""NUTS, per 1,000 effective draws.

Ours samples a batch in the span of the support set; jitted NumPyro samples 4 episodes in weight space, one at a time.
The times are derived: each is divided by the median effective sample size of the predicted probabilities.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from common import draw_episode_arrays, time_call
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import MCMC, NUTS

import kshot_jax as ks
from jobs.measure import build_prior, choose_variance, measure_job, print_result
from kshot_jax.softmax.batched import Tasks, solve_tasks
from kshot_jax.softmax.heads import compute_logits


def softmax_model(layer_distributions, x, y):
    layers = [numpyro.sample(f"layer{index}", distribution) for index, distribution in enumerate(layer_distributions)]
    for rows in layers[:-1]:
        x = jax.nn.elu(x @ rows[:, :-1].T + rows[:, -1])
    numpyro.sample("y", numpyro.distributions.Categorical(logits=x @ layers[-1][:, :-1].T + layers[-1][:, -1]), obs=y)


def compute_probabilities(layers, queries):
    """Return the probabilities `[draws, queries, classes]` under draws of `layers`."""
    return np.asarray(jax.vmap(lambda head: jax.nn.softmax(compute_logits(head, queries)))(tuple(layers)), float)


def compute_median_ess(probabilities, chain_count):
    subset = probabilities[:, ::5]
    return np.median(effective_sample_size(subset.reshape(chain_count, -1, *subset.shape[1:])))


def compare_nuts(title, arrays, priors, build_distributions, hidden=(), baseline_episode_count=4):
    """`build_distributions()` returns the densities of `priors` as NumPyro distributions over whole layers."""
    support, labels, queries, _ = arrays
    method = ks.Nuts()
    measurement = measure_job(
        functools.partial(solve_tasks, Tasks(support, labels, queries, 5), priors, method, hidden)
    )
    episodes = range(baseline_episode_count)
    # The whole batch is sampled again, because a smaller one might be padded, and so have another ESS.
    layers, _ = solve_tasks(Tasks(support, labels, None, 5), priors, method, hidden)
    probabilities = [compute_probabilities([rows[index] for rows in layers], queries[index]) for index in episodes]
    ess = np.mean([compute_median_ess(draws, method.chains) for draws in probabilities])

    @jax.jit
    def sample_with_numpyro(x, y):
        # One chain is NumPyro's fastest setting: it warms up once, and no chain waits for another's tree.
        kernel = NUTS(functools.partial(softmax_model, build_distributions()))
        mcmc = MCMC(kernel, num_warmup=method.warmup, num_samples=method.draws, progress_bar=False)
        mcmc.run(jax.random.key(0), x, y)
        return list(mcmc.get_samples().values())

    compiled = sample_with_numpyro.lower(support[0], labels[0]).compile()
    seconds, baseline_layers = time_call(lambda: [jax.device_get(compiled(support[i], labels[i])) for i in episodes])
    baseline_probabilities = [compute_probabilities(baseline_layers[index], queries[index]) for index in episodes]
    baseline_seconds = 1000 * seconds / sum(compute_median_ess(draws, 1) for draws in baseline_probabilities)
    log_probs, diagnostics = measurement.result
    difference = np.abs(np.mean(baseline_probabilities, axis=1) - np.exp(log_probs[episodes])).mean()
    agreement = f"mean difference {difference:.3f}; largest R-hat {diagnostics.r_hat.max():.3f}"
    print_result(title, "NumPyro, 1 chain (1)", baseline_seconds, measurement.per(len(support) * ess / 1000), agreement)
    assert difference < 0.02


def build_normal_layer(variance, shape):
    return numpyro.distributions.Normal(jnp.zeros(shape), variance**0.5)


def run(base, new):
    def build_distributions():
        return [build_normal_layer(choose_variance(base), (5, base.x.shape[1] + 1))]

    for shots in (1, 5):
        arrays = draw_episode_arrays(new, 5, shots, 64, seed=2)
        title = f"NUTS, 1,000 effective draws, {shots}-shot, 64 episodes"
        compare_nuts(title, arrays, [build_prior(base)], build_distributions)
