"""NUTS under the other priors and with a hidden layer, and ADVI, against NumPyro on one episode at a time."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from common import draw_episode_arrays, time_call
from numpyro import distributions
from numpyro.infer import SVI, Trace_ELBO, autoguide

import kshot_jax as ks
from jobs.measure import build_prior, choose_variance, measure_job, print_result
from jobs.nuts import build_normal_layer, compare_nuts, softmax_model
from kshot_jax.priors.family import Rows
from kshot_jax.priors.selection import find_family
from kshot_jax.softmax.retraining.multiset import draw_sets


def compare_advi(base, arrays, full_rank):
    """Run both implementations for 1,000 steps, and score each by its difference from NUTS's predictions."""
    support, labels, queries, _ = arrays
    method = ks.Advi(full_rank)
    variance = choose_variance(base)
    prior = build_prior(base)
    episodes = range(2 if full_rank else 8)
    measurement = measure_job(functools.partial(ks.predict_episodes, support, labels, queries, prior, method))
    expected = np.exp(ks.predict_episodes(support[:8], labels[:8], queries[:8], prior, "nuts"))[episodes]

    @jax.jit
    def predict_with_numpyro(learning_rate, x, y, query):
        model = functools.partial(softmax_model, [build_normal_layer(variance, (5, x.shape[1] + 1))])
        guide_type = autoguide.AutoMultivariateNormal if full_rank else autoguide.AutoDiagonalNormal
        guide = guide_type(model, init_loc_fn=autoguide.init_to_median, init_scale=variance**0.5 / 2)
        svi = SVI(model, guide, optax.adam(optax.cosine_decay_schedule(learning_rate, method.steps)), Trace_ELBO())
        state = svi.init(jax.random.key(0), x, y)
        state, _ = jax.lax.scan(lambda state, _: svi.update(state, x, y), state, length=method.steps)
        rows = guide.get_posterior(svi.get_params(state)).sample(jax.random.key(1), (method.draws,))
        rows = rows.reshape(method.draws, 5, -1)
        return jax.nn.softmax(query @ rows[..., :-1].mT + rows[:, None, :, -1]).mean(axis=0)

    def compute_baseline_error(learning_rate):
        probabilities = [predict_with_numpyro(learning_rate, support[i], labels[i], queries[i]) for i in episodes]
        return np.abs(np.stack(probabilities) - expected).mean()

    learning_rate = min((0.003, 0.01, 0.03), key=compute_baseline_error)
    seconds, baseline_error = time_call(functools.partial(compute_baseline_error, learning_rate))
    error = np.abs(np.exp(measurement.result[episodes]) - expected).mean()
    print_result(
        f"{'Full-rank' if full_rank else 'Mean-field'} ADVI, per episode",
        f"NumPyro SVI, learning rate {learning_rate} (1)",
        seconds / len(episodes),
        measurement.per(len(support)),
        f"{error:.3f} from NUTS; baseline {baseline_error:.3f}",
    )
    assert error < baseline_error + 0.005


def run(base, new):
    width = base.x.shape[1] + 1
    sets = draw_sets(np.random.default_rng(2), np.arange(len(base.class_names)), 200, 5)
    rows = Rows(ks.retrain_sets(base.x, base.y, sets, build_prior(base)).reshape(-1, width).astype(float))
    mixture = find_family("gmm3_full").fit(rows, ridge=1.0)
    laplace = find_family("laplace_diag").fit(rows)

    def build_mixture_layers():
        weights = distributions.Categorical(logits=mixture.log_weights)
        components = distributions.MultivariateNormal(jnp.asarray(mixture.means), scale_tril=mixture.roots)
        return [distributions.MixtureSameFamily(weights, components).expand([5])]

    def build_laplace_layers():
        return [distributions.Laplace(laplace.location, laplace.scale).expand([5, width])]

    def build_two_layers():
        return [build_normal_layer(choose_variance(base), (5, width)), build_normal_layer(1.0, (5, 6))]

    arrays = draw_episode_arrays(new, 5, 5, 16, seed=2)
    for name, priors, build_distributions, hidden in (
        ("mixture of 3", [mixture], build_mixture_layers, ()),
        ("Laplace", [laplace], build_laplace_layers, ()),
        ("hidden layer", [build_prior(base), ks.isotropic_prior(1.0)], build_two_layers, (5,)),
    ):
        title = f"NUTS, 1,000 effective draws, 5-shot, {name}"
        compare_nuts(title, arrays, priors, build_distributions, hidden, baseline_episode_count=2)
    compare_advi(base, draw_episode_arrays(new, 5, 5, 64, seed=2), full_rank=False)
    compare_advi(base, arrays, full_rank=True)
