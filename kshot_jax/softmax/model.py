"""The papers' softmax behind the interface that it shares with the default model."""

import functools
from collections.abc import Callable
from typing import NamedTuple, NoReturn

import jax
import numpy as np

from kshot_jax.array_ops import TINY, Array, apply_in_chunks, as_key, get_namespace, log_softmax
from kshot_jax.data.task_data import TaskData, check_queries
from kshot_jax.errors import InputError
from kshot_jax.inference import Map, Method
from kshot_jax.inference.diagnostics import Diagnostics
from kshot_jax.inference.target import InferenceResult
from kshot_jax.parallel import check_not_forked, map_chunks, round_to_bucket
from kshot_jax.priors.base import Prior, check_prior, float32
from kshot_jax.priors.gaussian import Gaussian
from kshot_jax.softmax.batched import Tasks, solve_tasks
from kshot_jax.softmax.newton_cg import solve_gaussian_map
from kshot_jax.softmax.posterior import compute_predictive_log_probs, fit_layers

_QUERY_CHUNK_SIZE = 512
_DRAW_CHUNK_SIZE = 2**17
_UNSUPPORTED_EVIDENCE = "Class vectors, views and unlabelled examples need a prior from learn_prior, or prior=None."


class SoftmaxPosterior(NamedTuple):
    """Draws of a softmax layer, a pytree. Its methods are those of `api.Posterior`."""

    chains: Array  # [chains, draws, classes, d + 1]
    run: InferenceResult | Diagnostics

    @property
    def rows(self) -> Array:
        """The draws `[draws, classes, d + 1]`, with the chains concatenated."""
        return self.chains.reshape(*self.chains.shape[:-4], -1, *self.chains.shape[-2:])

    @property
    def prior_trust(self) -> float:
        """One, since the prior is always applied in full."""
        return 1.0

    @property
    def name_trust(self) -> None:
        """None, since this model takes no class vectors."""

    def predict_log_probs(self, queries: Array) -> Array:
        """Return the log-probabilities `[queries, classes]` of `queries[queries, d]`."""
        rows = self.rows
        xp = get_namespace(rows, queries)
        x = check_queries(xp, queries, rows.shape[-1] - 1, rows.dtype)
        if xp is not np:
            return _predict_from_draws(None, rows, x)
        if len(rows) == 1:
            return log_softmax(x @ rows[0, :, :-1].T + rows[0, :, -1])
        padded = np.resize(x.astype(np.float32), (round_to_bucket(len(x)), x.shape[1]))
        return map_chunks(_predict_from_draws, None, rows, padded, _QUERY_CHUNK_SIZE)[: len(x)]

    def predict_open_set(self, queries: Array) -> NoReturn:
        """Raise InputError, since a softmax has no model of other classes."""
        raise InputError("Familiarity needs a prior from learn_prior, or prior=None; got a softmax prior.")

    def summarize_draws(
        self, summarize: Callable[[np.ndarray], np.ndarray], x: np.ndarray, draw_count: int, seed: int, joint: bool
    ) -> np.ndarray:
        """Apply `summarize` to drawn logits `[draws, chunk, classes]`, which are always joint."""
        if len(self.rows) == 1:
            raise InputError("A point estimate has no draws; fit with inference='nuts' or 'advi'.")
        rows = self.rows[np.resize(np.random.default_rng(seed).permutation(len(self.rows)), draw_count)]
        chunk_size = _DRAW_CHUNK_SIZE // (draw_count * rows.shape[1]) + 1
        return apply_in_chunks(lambda chunk: summarize(chunk @ rows[..., :-1].mT + rows[:, None, :, -1]), x, chunk_size)

    def get_draws(self, classes: Array | None) -> tuple[dict[str, tuple[tuple[str, ...], Array]], dict[str, object]]:
        """Return the sampled variables, each with its axes' names, and the coordinates of the named axes."""
        variables = {
            "coef": (("chain", "draw", "class", "feature"), self.chains[..., :-1]),
            "intercept": (("chain", "draw", "class"), self.chains[..., -1]),
        }
        return variables, {} if classes is None else {"class": classes}


def _predict_from_draws(_: None, rows: Array, queries: Array) -> jax.Array:
    return compute_predictive_log_probs((rows,), queries)


@functools.partial(jax.jit, static_argnums=0)
def _fit_traced(method: Method, seed: jax.Array, prior: Prior, x: jax.Array, targets: jax.Array) -> SoftmaxPosterior:
    # The key of task 0 in `solve_tasks`.
    (rows,), run = fit_layers(jax.random.fold_in(as_key(seed), 0), [prior], (), method, x, targets)
    return SoftmaxPosterior(method.by_chain(rows), run)


class SoftmaxModel(NamedTuple):
    """A Bayesian softmax on the raw features. Its methods are those of `api.Model`."""

    prior: Prior

    def fit(self, data: TaskData, class_count: int, method: Method, seed: Array | np.integer) -> SoftmaxPosterior:
        """Fit one task, by the fastest route for its prior, method and array library."""
        if data.class_vectors is not None or data.unlabelled is not None or data.x.shape[1] > 1:
            raise InputError(_UNSUPPORTED_EVIDENCE)
        xp = data.x.__array_namespace__()
        prior = self.prior
        x = data.x[:, 0]
        check_prior(prior, x.shape[1])
        targets = (data.y[:, None] == xp.arange(class_count)) * data.weights[:, None]
        if xp is np and isinstance(prior, Gaussian) and isinstance(method, Map) and not method.weight_space:
            mode = solve_gaussian_map(Gaussian(*float32(prior.mean, prior.root)), x, targets, method)
            run = InferenceResult(xp.zeros(0), mode.converged, mode.steps)
            posterior = SoftmaxPosterior(mode.position[None, None], run)
        elif xp is np and (data.weights == 1).all():
            # Padding, labelled -1, lets supports of similar sizes share a compiled program.
            padding = (0, round_to_bucket(len(x), smallest=4) - len(x))
            padded_x = np.pad(x.astype(np.float32), (padding, (0, 0)))
            tasks = Tasks(padded_x[None], np.pad(data.y, padding, constant_values=-1)[None], None, class_count)
            (rows,), diagnostics = solve_tasks(tasks, [prior], method, seed=int(seed))
            posterior = SoftmaxPosterior(method.by_chain(rows[0]), Diagnostics(*(v[0].item() for v in diagnostics)))
        else:
            check_not_forked()
            posterior = _fit_traced(method, seed, prior, x, targets)
            posterior = jax.device_get(posterior) if xp is np else posterior
        if data.class_frequencies is None:
            return posterior
        # The biases have learned the support's class frequencies, which the provided ones replace.
        shift = xp.log(data.class_frequencies + TINY) - xp.log(xp.maximum(targets.sum(axis=0), 1))
        return posterior._replace(chains=posterior.chains + shift[:, None] * (xp.arange(x.shape[1] + 1) == x.shape[1]))

    def predict_tasks(
        self,
        tasks: Tasks,
        method: Method,
        seed: int,
        description: str | None,
        class_vectors: np.ndarray | None,
        unlabelled: np.ndarray | None,
    ) -> tuple[np.ndarray, Diagnostics]:
        """Return the log-probabilities `[tasks, queries, ways]` and each task's diagnostics."""
        if class_vectors is not None or unlabelled is not None:
            raise InputError(_UNSUPPORTED_EVIDENCE)
        if tasks.table is None:
            check_prior(self.prior, tasks.support.shape[-1])
            assert tasks.query is not None
            support, query = float32(tasks.support, tasks.query)
            tasks = tasks._replace(support=support, query=query)
        return solve_tasks(tasks, [self.prior], method, seed=seed, description=description)
