"""The scikit-learn estimator."""

import numbers
import warnings
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from kshot_jax.api import diagnostics_of, fit_posterior
from kshot_jax.array_ops import softmax
from kshot_jax.blas import limit_blas_threads
from kshot_jax.data.task_data import check_weights
from kshot_jax.data.validation import as_features, check_label_types, encode_labels, stack_vector_column
from kshot_jax.discriminant.posterior import DiscriminantPosterior
from kshot_jax.discriminant.predictive_samples import compute_mutual_information
from kshot_jax.errors import InputError, check_positive_integer
from kshot_jax.inference import Method
from kshot_jax.priors.base import Prior

_FLOAT_DTYPES = (np.float64, np.float32)


class TrainingSet(NamedTuple):
    """Everything that a fit depends on, besides the estimator's parameters."""

    x: np.ndarray  # [n, d]
    labels: np.ndarray  # [n]
    weights: np.ndarray  # [n]
    declared: np.ndarray  # the `classes` passed to `partial_fit`, with or without examples
    unlabelled: np.ndarray | None


def _is_float_matrix(x: object) -> bool:
    return type(x) is np.ndarray and x.ndim == 2 and x.dtype in _FLOAT_DTYPES and x.size > 0


def _is_empty(values: Any) -> bool:
    return values is None or not len(values)


def _concatenate_labels(*labels: np.ndarray) -> np.ndarray:
    """Concatenate `labels`, without letting NumPy convert numbers to strings."""
    parts = [part for part in labels if len(part)] or [labels[0]]
    if len({isinstance(part[0], str) for part in parts if len(part)}) > 1:
        raise InputError("The classes must be all text or all numbers, in y, classes and class_vectors alike.")
    return np.concatenate(parts)


def _as_class_dict(mapping: Any, name: str) -> dict[Hashable, Any]:
    """Convert None, a mapping or a pandas Series to a dictionary."""
    if mapping is not None and not hasattr(mapping, "items"):
        raise InputError(f"{name} must be a dictionary with the classes as its keys, got {type(mapping).__name__}.")
    result = {} if mapping is None else dict(mapping.items())
    check_label_types(list(result), name)
    return result


class KShotClassifier(ClassifierMixin, BaseEstimator):
    """Classify embeddings from a few examples per class, with calibrated probabilities and nothing to tune.

    Parameters
    ----------
    prior : Prior, optional
        None or a result of `learn_prior` selects the default model. Any other prior, such as `isotropic_prior(v)`,
        selects the papers' softmax.
    inference : str or Method
        "auto" (MAP), "map", "adam", "nuts", "advi", "advi-fullrank", or an object such as `Nuts(draws=500)`.
    random_state : int, RandomState or None
        The seed of the samplers and of `sample_proba`.
    class_vectors : mapping from class to array of shape (d,), optional
        Embeddings of the classes' names. A named class needs no example.
    class_frequencies : mapping from class to float, optional
        The classes' relative frequencies among the queries.

    Attributes
    ----------
    classes_ : ndarray of shape (classes,)
        The sorted labels, in the order of `predict_proba`'s columns.
    posterior_ : Posterior
        The result of `fit_posterior`.
    diagnostics_ : Diagnostics
        Convergence and steps and, under NUTS, divergences, R-hat and effective sample size.
    training_set_ : TrainingSet
        A copy of the examples, for `partial_fit` and `save_model`.

    Examples
    --------
    >>> KShotClassifier().fit([[0, 1], [5, 5]], ["cat", "dog"]).predict([[4, 6]]).tolist()
    ['dog']
    """

    def __init__(
        self,
        prior: Prior | None = None,
        inference: str | Method = "auto",
        random_state: int | np.random.RandomState | None = 0,
        *,
        class_vectors: Mapping[Any, ArrayLike] | None = None,
        class_frequencies: Mapping[Any, float] | None = None,
    ) -> None:
        """Store the parameters; `fit` validates them."""
        self.prior = prior
        self.inference = inference
        self.random_state = random_state
        self.class_vectors = class_vectors
        self.class_frequencies = class_frequencies

    def fit(
        self,
        X: ArrayLike | None = None,
        y: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        unlabelled: ArrayLike | None = None,
    ) -> Self:
        """Fit the posterior to labelled examples.

        Parameters
        ----------
        X : array-like of shape (n, d), optional
            The examples, or a column with a vector in each cell. With `class_vectors`, `X` and `y` may be omitted.
        y : array-like of shape (n,), optional
            Their labels.
        sample_weight : array-like of shape (n,), optional
            Non-negative weights. Under the default model a weight above 1 adds no evidence, as duplicates do not.
        unlabelled : array-like of shape (m, d), optional
            Unlabelled examples from the queries' distribution.

        Returns
        -------
        KShotClassifier
            This estimator.

        Raises
        ------
        InputError
            If an array has the wrong shape or is not finite, or there are fewer than two classes.
        """
        return self.fit_training_set(self._build_training_set(X, y, sample_weight, None, unlabelled, reset=True))

    def partial_fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        classes: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        unlabelled: ArrayLike | None = None,
    ) -> Self:
        """Add examples of known or new classes. The result equals one fit on all examples so far.

        Parameters
        ----------
        X, y, sample_weight, unlabelled
            As in `fit`.
        classes : array-like of shape (k,), optional
            Classes to include even if they have no example yet.

        Returns
        -------
        KShotClassifier
            This estimator.

        Raises
        ------
        InputError
            As in `fit`, or if the number of features differs from that of the earlier examples.
        """
        old = getattr(self, "training_set_", None)
        new = self._build_training_set(X, y, sample_weight, classes, unlabelled, reset=old is None)
        if old is None:
            return self.fit_training_set(new)
        pools = [pool for pool in (old.unlabelled, new.unlabelled) if pool is not None]
        merged = TrainingSet(
            np.concatenate([old.x, new.x]),
            _concatenate_labels(old.labels, new.labels),
            np.append(old.weights, new.weights),
            np.unique(_concatenate_labels(old.declared, new.declared)),
            np.concatenate(pools) if pools else None,
        )
        return self.fit_training_set(merged)

    def _validate(self, X: Any, *y: Any, reset: bool) -> Any:
        """Run scikit-learn's validation, and raise its ValueErrors as InputErrors."""
        try:
            result = validate_data(self, stack_vector_column(X), *y, dtype=_FLOAT_DTYPES, reset=reset)
            if y:  # scikit-learn warns about one example per class, which is normal here.
                with warnings.catch_warnings(category=UserWarning, action="ignore"):
                    check_classification_targets(result[1])
        except ValueError as error:
            raise InputError(str(error)) from error
        return result

    def _build_training_set(
        self, x: Any, y: Any, weights: Any, classes: Any, unlabelled: Any, reset: bool
    ) -> TrainingSet:
        is_zero_shot = self.class_vectors is not None and _is_empty(x) and _is_empty(y)
        if is_zero_shot:
            vectors = _as_class_dict(self.class_vectors, "class_vectors")
            x = np.zeros((0, np.size(next(iter(vectors.values()), ()))), np.float32)
            y = np.zeros(0)
        # scikit-learn's validation takes as long as a small fit, so plain arrays skip it.
        is_plain = reset and _is_float_matrix(x) and type(y) is np.ndarray and y.ndim == 1 and y.dtype.kind in "iuU"
        if not (is_zero_shot or is_plain):
            check_label_types(y, "y")
            x, y = self._validate(x, y, reset=reset)
        elif reset:
            self.__dict__.pop("feature_names_in_", None)
            self.n_features_in_ = x.shape[1]
        if y.shape != x.shape[:1]:
            raise InputError(f"y must have the shape {[len(x)]}, one label per example, got {list(y.shape)}.")
        weights = np.ones(len(x)) if weights is None else check_weights(np, weights, "sample_weight", len(x), float)
        pool = None if _is_empty(unlabelled) else self._check_rows(unlabelled, "unlabelled").copy()
        declared = y[:0] if classes is None else np.asarray(classes)
        is_kept = weights > 0  # Boolean indexing also copies, so the caller may go on to modify its arrays.
        return TrainingSet(x[is_kept], y[is_kept], weights[is_kept], declared, pool)

    def fit_training_set(self, training_set: TrainingSet, seed: int | None = None) -> Self:
        """Fit validated examples, such as those of a stored classifier.

        Parameters
        ----------
        training_set : TrainingSet
            Another classifier's `training_set_`.
        seed : int, optional
            The seed, in place of one from `random_state`.

        Returns
        -------
        KShotClassifier
            This estimator.

        Raises
        ------
        InputError
            If `class_vectors` or `class_frequencies` does not match the examples.
        """
        x, example_labels, weights, declared, unlabelled = training_set
        named = _as_class_dict(self.class_vectors, "class_vectors")
        labels = _concatenate_labels(example_labels, declared, np.array(list(named)))
        classes, indices = encode_labels(labels, "y", labels.shape)
        for name, vector in named.items():
            if np.shape(vector) != x.shape[1:]:
                raise InputError(f"The class vector of {name!r} must hold {x.shape[1]} numbers, got {np.size(vector)}.")
        vectors = [named.get(name, np.zeros(x.shape[1])) for name in classes.tolist()] if named else None
        frequencies = None
        if self.class_frequencies is not None:
            provided = _as_class_dict(self.class_frequencies, "class_frequencies")
            if missing := [name for name in classes.tolist() if name not in provided]:
                raise InputError(f"class_frequencies has no entry for the class {missing[0]!r}.")
            frequencies = [provided[name] for name in classes.tolist()]
        if seed is None:
            state = self.random_state
            seed = int(state if isinstance(state, numbers.Integral) else check_random_state(state).randint(2**31))
        task = (x, indices[: len(x)], len(classes), vectors, weights, unlabelled, frequencies)
        with limit_blas_threads():
            self.posterior_ = fit_posterior(self.prior, *task, inference=self.inference, seed=seed)
        self.classes_ = classes
        self.training_set_ = training_set
        self.seed_ = seed
        self.diagnostics_ = diagnostics_of(self.posterior_)
        if not self.diagnostics_.converged:
            warnings.warn(f"The fit did not converge: {self.diagnostics_}", ConvergenceWarning, stacklevel=3)
        return self

    def __sklearn_is_fitted__(self) -> bool:
        """Return whether `fit` has succeeded."""
        return hasattr(self, "classes_")

    def _check_rows(self, x: Any, name: str) -> np.ndarray:
        if hasattr(self, "feature_names_in_") or not (_is_float_matrix(x) and x.shape[1] == self.n_features_in_):
            x = self._validate(x, reset=False)
        return as_features(x, name, keep_double=True)

    def _check_queries(self, x: ArrayLike) -> np.ndarray:
        if not self.__sklearn_is_fitted__():  # `check_is_fitted` is slow, so it only raises the error.
            check_is_fitted(self)
        return self._check_rows(x, "X")

    def predict_log_proba(self, X: ArrayLike) -> np.ndarray:
        """Compute the log posterior predictive probabilities.

        Parameters
        ----------
        X : array-like of shape (queries, d)
            The examples to classify.

        Returns
        -------
        ndarray of shape (queries, classes)
            The columns follow `classes_`.

        Raises
        ------
        InputError
            If `X` has the wrong number of features or is not finite.
        """
        x = self._check_queries(X)
        with limit_blas_threads():
            return np.asarray(self.posterior_.predict_log_probs(x), np.float64, order="C")

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """Compute the posterior predictive probabilities.

        Parameters
        ----------
        X : array-like of shape (queries, d)
            The examples to classify.

        Returns
        -------
        ndarray of shape (queries, classes)
            The columns follow `classes_`.

        Raises
        ------
        InputError
            If `X` has the wrong number of features or is not finite.
        """
        probabilities = np.exp(self.predict_log_proba(X))
        return probabilities / probabilities.sum(axis=1, keepdims=True)

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Predict each query's most probable class.

        Parameters
        ----------
        X : array-like of shape (queries, d)
            The examples to classify.

        Returns
        -------
        ndarray of shape (queries,)
            Elements of `classes_`.

        Raises
        ------
        InputError
            If `X` has the wrong number of features or is not finite.
        """
        x = self._check_queries(X)
        with limit_blas_threads():
            indices = np.asarray(self.posterior_.predict_log_probs(x)).argmax(axis=1)
        return self.classes_[indices]

    def familiarity(self, X: ArrayLike) -> np.ndarray:
        """Compute the probability that each query is of one of `classes_`.

        Parameters
        ----------
        X : array-like of shape (queries, d)
            The examples to score.

        Returns
        -------
        ndarray of shape (queries,)
            Probabilities; they are low for novel classes and unrelated inputs.

        Raises
        ------
        InputError
            If `X` has the wrong number of features or is not finite, or the model is the papers' softmax.
        """
        x = self._check_queries(X)
        with limit_blas_threads():
            if isinstance(self.posterior_, DiscriminantPosterior):
                return np.asarray(self.posterior_.predict_familiarity(x), np.float64)
            return np.asarray(self.posterior_.predict_open_set(x).familiarity, np.float64)

    def _summarize_draws(
        self, summarize: Callable[[np.ndarray], np.ndarray], X: ArrayLike, n_samples: int, joint: bool
    ) -> np.ndarray:
        x = self._check_queries(X)
        check_positive_integer(n_samples, "n_samples")
        return self.posterior_.summarize_draws(summarize, x, int(n_samples), self.seed_ % 2**32, joint)

    def sample_proba(self, X: ArrayLike, n_samples: int = 100) -> np.ndarray:
        """Draw class probabilities from the posterior. The draws average to `predict_proba`.

        Parameters
        ----------
        X : array-like of shape (queries, d)
            The examples to classify.
        n_samples : int
            The number of draws.

        Returns
        -------
        ndarray of shape (n_samples, queries, classes)
            Within a draw, similar queries are correlated.

        Raises
        ------
        InputError
            If `X` or `n_samples` is invalid, or the fit is a point estimate of the papers' softmax.
        """
        by_query = self._summarize_draws(lambda logits: softmax(logits).swapaxes(0, 1), X, n_samples, joint=True)
        return by_query.swapaxes(0, 1).astype(np.float64, order="C")

    def predict_epistemic(self, X: ArrayLike, n_samples: int = 500) -> np.ndarray:
        """Estimate the part of each prediction's entropy that more examples would remove.

        Parameters
        ----------
        X : array-like of shape (queries, d)
            The examples to score.
        n_samples : int
            The number of posterior draws.

        Returns
        -------
        ndarray of shape (queries,)
            The mutual information between the label and the draw, in nats.

        Raises
        ------
        InputError
            If `X` or `n_samples` is invalid, or the fit is a point estimate of the papers' softmax.
        """
        return self._summarize_draws(compute_mutual_information, X, n_samples, joint=False)

    @property
    def prior_trust_(self) -> float | None:
        """The probability that the examples are of the prior's domain; None without a prior."""
        return self.posterior_.prior_trust

    @property
    def name_trust_(self) -> float | None:
        """The probability that `class_vectors` are informative; None without them."""
        return self.posterior_.name_trust

    @property
    def prior_used_(self) -> bool:
        """Whether there is a prior and `prior_trust_` is above 0.5."""
        return (self.prior_trust_ or 0) > 0.5

    def _get_weight_draws(self) -> np.ndarray:
        if not hasattr(self.posterior_, "rows"):
            raise AttributeError("Only a softmax prior, such as isotropic_prior(v), gives weights on the raw features.")
        return self.posterior_.rows

    @property
    def coef_draws_(self) -> np.ndarray:
        """Under a softmax prior, the weights' draws, of shape (draws, classes, d)."""
        return self._get_weight_draws()[..., :-1]

    @property
    def intercept_draws_(self) -> np.ndarray:
        """Under a softmax prior, the biases' draws, of shape (draws, classes)."""
        return self._get_weight_draws()[..., -1]

    @property
    def coef_(self) -> np.ndarray:
        """Under a softmax prior, the weights' posterior mean, of shape (classes, d)."""
        return self.coef_draws_.mean(axis=0)

    @property
    def intercept_(self) -> np.ndarray:
        """Under a softmax prior, the biases' posterior mean, of shape (classes,)."""
        return self.intercept_draws_.mean(axis=0)
