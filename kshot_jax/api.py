"""The functional API, and the one dispatch between the default model and the papers' softmax."""

import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

import jax
import numpy as np
from numpy.typing import ArrayLike

from kshot_jax.array_ops import Array, get_namespace
from kshot_jax.data.task_data import TaskData, build_task_data
from kshot_jax.data.validation import as_features, encode_labels
from kshot_jax.discriminant.hyperparameters import Hyperparameters, load_hyperparameters
from kshot_jax.discriminant.learned_prior import LearnedPrior
from kshot_jax.discriminant.model import DiscriminantModel
from kshot_jax.discriminant.open_set import OpenSetPrediction
from kshot_jax.errors import InputError
from kshot_jax.inference import Map, Method, find_method
from kshot_jax.inference.diagnostics import Diagnostics, compute_diagnostics
from kshot_jax.inference.target import InferenceResult
from kshot_jax.priors.base import Prior
from kshot_jax.softmax.batched import Tasks
from kshot_jax.softmax.model import SoftmaxModel

if TYPE_CHECKING:
    import xarray


class Posterior(Protocol):
    """What `fit_posterior` returns under either model: a pytree with these members."""

    @property
    def run(self) -> InferenceResult | Diagnostics:
        """The optimiser's or sampler's record, which `diagnostics_of` summarises."""

    @property
    def prior_trust(self) -> float | None:
        """The probability that the task is of the prior's domain; None without a prior."""

    @property
    def name_trust(self) -> float | None:
        """The probability that the class vectors are informative; None without them."""

    def predict_log_probs(self, queries: Array) -> Array:
        """Return the log-probabilities `[queries, classes]` of `queries[queries, d]`."""

    def predict_open_set(self, queries: Array) -> OpenSetPrediction:
        """Return the log-probabilities, familiarity and unknown flag of `queries[queries, d]`."""

    def summarize_draws(
        self, summarize: Callable[[np.ndarray], np.ndarray], x: np.ndarray, draw_count: int, seed: int, joint: bool
    ) -> np.ndarray:
        """Map drawn logits `[draws, chunk, classes]` to a row per query; only `joint` draws correlate queries."""

    def get_draws(self, classes: Array | None) -> tuple[dict[str, tuple[tuple[str, ...], Array]], dict[str, object]]:
        """Return the sampled variables, each with its axes' names, and the coordinates of the named axes."""


class Model(Protocol):
    """A model with its prior."""

    def fit(self, data: TaskData, class_count: int, method: Method, seed: Array | np.integer) -> Posterior:
        """Fit one task."""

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


def select_model(prior: Prior | None, hyperparameters: Hyperparameters | None = None) -> Model:
    """Return the default model for a learned prior or None, and the papers' softmax for any other prior."""
    if prior is None or isinstance(prior, LearnedPrior):
        return DiscriminantModel(hyperparameters or load_hyperparameters(), prior)
    if not isinstance(prior, Prior):
        raise InputError(f"prior must be None or come from learn_prior or isotropic_prior, got {type(prior).__name__}.")
    return SoftmaxModel(prior)


def _select_method(inference: str | Method | None) -> Method:
    return Map() if inference is None or inference == "auto" else find_method(inference)


def fit_posterior(
    prior: Prior | None,
    x: ArrayLike,
    y: ArrayLike,
    num_classes: int | None = None,
    class_vectors: ArrayLike | None = None,
    sample_weight: ArrayLike | None = None,
    unlabelled: ArrayLike | None = None,
    class_frequencies: ArrayLike | None = None,
    *,
    inference: str | Method | None = None,
    seed: int | jax.Array = 0,
    hyperparameters: Hyperparameters | None = None,
) -> Posterior:
    """Fit the posterior of one task.

    The function is pure: `jit`, `vmap` and `grad` work, with `num_classes` and `inference` static. Given NumPy arrays
    it runs in NumPy, and the default inference compiles nothing.

    Parameters
    ----------
    prior : Prior or None
        None or a result of `learn_prior` selects the default model; any other prior selects the papers' softmax.
    x : array-like of shape (n, d) or (n, views, d)
        The examples. Queries correspond to the first view.
    y : array-like of shape (n,)
        Their class indices.
    num_classes : int, optional
        The number of classes. JAX arrays need it, unless `class_vectors` is provided.
    class_vectors : array-like of shape (classes, d), optional
        Embeddings of the classes' names, with zeros for a class without one. Default model only.
    sample_weight : array-like of shape (n,), optional
        Non-negative weights of the examples.
    unlabelled : array-like of shape (m, d), optional
        Unlabelled examples; a row of zeros is ignored. Default model only.
    class_frequencies : array-like of shape (classes,), optional
        The classes' relative frequencies among the queries.
    inference : str or Method, optional
        "map" (the default), "adam", "nuts", "advi", "advi-fullrank", or an object such as `Nuts(draws=500)`.
    seed : int or PRNG key
        The sampler's seed.
    hyperparameters : Hyperparameters, optional
        A replacement for the default model's packaged hyperparameters.

    Returns
    -------
    Posterior
        A pytree for `predict_log_probs`, `diagnostics_of` and `to_arviz`.

    Raises
    ------
    InputError
        If an argument has the wrong shape, is not finite, or is not supported by the selected model.
    """
    model = select_model(prior, hyperparameters)
    evidence = (class_vectors, sample_weight, unlabelled, class_frequencies)
    xp = get_namespace(prior, x, y, evidence, seed, hyperparameters)
    data, class_count = build_task_data(xp, x, y, num_classes, *evidence)
    array_seed = seed if isinstance(seed, jax.Array) else np.uint32(int(seed) % 2**32)
    return model.fit(data, class_count, _select_method(inference), array_seed)


def predict_log_probs(posterior: Posterior, queries: Array) -> Array:
    """Compute the log posterior predictive probabilities of queries.

    Parameters
    ----------
    posterior : Posterior
        A result of `fit_posterior`.
    queries : array-like of shape (queries, d)
        The examples to classify.

    Returns
    -------
    array of shape (queries, classes)
        A JAX array if either argument holds one, and otherwise a NumPy array.

    Raises
    ------
    InputError
        If `queries` has the wrong shape or is not finite.
    """
    return posterior.predict_log_probs(queries)


def predict_open_set(posterior: Posterior, queries: Array) -> OpenSetPrediction:
    """Return the log-probabilities, familiarity and unknown flag of NumPy or traced `queries[queries, d]`."""
    return posterior.predict_open_set(queries)


def diagnostics_of(posterior: Posterior) -> Diagnostics:
    """Summarise the convergence of a fit. This runs on the host, so it cannot be traced.

    Parameters
    ----------
    posterior : Posterior
        A result of `fit_posterior` for one task.

    Returns
    -------
    Diagnostics
        `converged` and `steps` and, under NUTS, `r_hat`, `ess`, `divergences` and `saturated`.
    """
    run = posterior.run
    if isinstance(run, Diagnostics):
        return run
    if not run.positions.size:
        return Diagnostics._make((bool(run.converged), int(run.steps), 0, 0, np.nan, np.nan))
    batched = compute_diagnostics(jax.tree.map(lambda leaf: np.asarray(leaf)[None], run))
    return Diagnostics(*(values[0].item() for values in batched))


def predict_tasks(
    tasks: Tasks,
    prior: Prior | None,
    method: Method | None,
    seed: int = 0,
    description: str | None = None,
    class_vectors: np.ndarray | None = None,
    unlabelled: np.ndarray | None = None,
) -> tuple[np.ndarray, Diagnostics]:
    """Return the log-probabilities `[tasks, queries, ways]` of validated tasks, and each task's diagnostics.

    `class_vectors` is `[tasks, ways, d]`. `unlabelled` holds features or indices, as `tasks.query` does.
    """
    return select_model(prior).predict_tasks(tasks, method or Map(), seed, description, class_vectors, unlabelled)


def _check_episode_array(
    values: ArrayLike | None, name: str, support: np.ndarray, row_count: int | None = None
) -> np.ndarray | None:
    """Return `values` as `[episodes, row_count, d]`, with the other sizes and the dtype of `support`."""
    if values is None:
        return None
    array = as_features(values, name, ("episodes", "rows", "features"), keep_double=True)
    if array.shape[::2] != support.shape[::2] or row_count not in (None, array.shape[1]):
        expected = f"[{len(support)}, {row_count or 'rows'}, {support.shape[2]}]"
        raise InputError(f"{name} must have the shape {expected} to match support_x, got {list(array.shape)}.")
    return array.astype(support.dtype, copy=False)


def predict_episodes(
    support_x: ArrayLike,
    support_y: ArrayLike,
    query_x: ArrayLike,
    prior: Prior | None = None,
    inference: str | Method | None = None,
    *,
    class_vectors: ArrayLike | None = None,
    unlabelled: ArrayLike | None = None,
    seed: int = 0,
    return_diagnostics: bool = False,
) -> Any:
    """Fit and predict a batch of episodes of the same shape.

    Parameters
    ----------
    support_x : array-like of shape (episodes, n, d)
        Each episode's examples.
    support_y : array-like of shape (episodes, n)
        Their labels. Every episode must contain the same labels, such as 0 to classes - 1.
    query_x : array-like of shape (episodes, queries, d)
        The examples to classify.
    prior, inference, seed
        As in `fit_posterior`; `seed` is an integer.
    class_vectors : array-like of shape (episodes, classes, d), optional
        Embeddings of the classes' names.
    unlabelled : array-like of shape (episodes, m, d), optional
        Unlabelled examples.
    return_diagnostics : bool
        Whether to return each episode's diagnostics instead of a RuntimeWarning about unconverged fits.

    Returns
    -------
    log_probs : ndarray of shape (episodes, queries, classes)
        The columns follow the sorted labels.
    diagnostics : Diagnostics
        Arrays of shape (episodes,). Returned only if `return_diagnostics` is true.

    Raises
    ------
    InputError
        If the shapes disagree, a value is not finite, or an episode lacks a class.
    """
    support = as_features(support_x, "support_x", ("episodes", "examples", "features"), keep_double=True)
    classes, labels = encode_labels(support_y, "support_y", support.shape[:2])
    is_present = np.zeros((len(labels), len(classes)), bool)
    np.put_along_axis(is_present, labels, True, axis=1)
    if not is_present.all():
        episode, index = np.argwhere(~is_present)[0]
        raise InputError(
            f"Episode {episode} has no example of the class {classes[index]}; support_y must hold the same labels in "
            "every episode."
        )
    tasks = Tasks(support, labels, _check_episode_array(query_x, "query_x", support), len(classes))
    vectors = _check_episode_array(class_vectors, "class_vectors", support, len(classes))
    pool = _check_episode_array(unlabelled, "unlabelled", support)
    log_probs, diagnostics = predict_tasks(tasks, prior, _select_method(inference), seed, "Episodes", vectors, pool)
    if return_diagnostics:
        return log_probs, diagnostics
    if failure_count := int(np.sum(~diagnostics.converged)):
        message = f"{failure_count} of {len(labels)} episodes did not converge; return_diagnostics=True says which."
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return log_probs


def to_arviz(fitted: object) -> "xarray.DataTree":
    """Convert a sampler's draws to the structure that ArviZ reads.

    Parameters
    ----------
    fitted : KShotClassifier or Posterior
        A fitted classifier, or the result of `fit_posterior` for one task.

    Returns
    -------
    xarray.DataTree
        Its `posterior` group has `coef` (chain, draw, class, feature) and `intercept` (chain, draw, class) under a
        softmax prior, and `log_weight` (chain, draw, source) under the default model.

    Raises
    ------
    InputError
        If ArviZ is not installed, or `fitted` is a point estimate, a batch of tasks or not fitted.
    """
    try:
        import xarray
    except ImportError as error:
        raise InputError("to_arviz needs ArviZ; install it with pip install arviz.") from error
    posterior: Any = getattr(fitted, "posterior_", fitted)
    if not hasattr(posterior, "get_draws"):
        raise InputError(f"fitted must be a fitted KShotClassifier or a posterior, got {type(fitted).__name__}.")
    variables, coordinates = posterior.get_draws(getattr(fitted, "classes_", None))
    if any(len(axes) != values.ndim for axes, values in variables.values()):
        raise InputError("fitted must be the posterior of one task, got a batch of tasks.")
    draws = xarray.Dataset(
        {name: (axes, np.asarray(values)) for name, (axes, values) in variables.items()}, coordinates
    )
    if draws.sizes["draw"] == 1:
        raise InputError("A point estimate has no draws; fit with inference='nuts' or 'advi'.")
    indices = {axis: np.arange(size) for axis, size in draws.sizes.items() if axis not in coordinates}
    return xarray.DataTree.from_dict({"posterior": draws.assign_coords(indices)})
