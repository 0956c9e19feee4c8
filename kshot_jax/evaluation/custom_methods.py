"""Adapts user-defined methods to episodes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from kshot_jax.array_ops import log_softmax
from kshot_jax.data.dataset import Dataset
from kshot_jax.errors import InputError

type EpisodeFunction = Callable[[np.ndarray, np.ndarray, np.ndarray], ArrayLike]  # support_x, support_y, query_x
_MIN_PROBABILITY = float(np.finfo(np.float32).tiny)


class Learner(NamedTuple):
    """A user-defined method that learns from the base classes before the episodes run.

    Parameters
    ----------
    learn : callable
        Called once as `learn(base, tuning)`. Both arguments have features `.x` of shape (n, d) and labels `.y` of
        shape (n,); `base` holds the base classes' training examples, and `tuning` those that the baselines are tuned
        on. It returns a scikit-learn classifier, or a function `(support_x, support_y, query_x)` that returns logits
        of shape (queries, ways).
    """

    learn: Callable[[Dataset, Dataset], object]


def is_method(method: object) -> bool:
    """Return whether `method` is a function or a probabilistic scikit-learn classifier."""
    return callable(method) or (hasattr(method, "fit") and hasattr(method, "predict_proba"))


def as_function(method: Any) -> EpisodeFunction:
    """Wrap a scikit-learn classifier so that a clone is fitted to each episode; return a function unchanged."""
    if not hasattr(method, "fit"):
        return method
    from sklearn.base import clone

    def predict(support_x: np.ndarray, support_y: np.ndarray, query_x: np.ndarray) -> np.ndarray:
        model = clone(method, safe=False)
        model.fit(support_x, support_y)
        return np.log(np.maximum(model.predict_proba(query_x), _MIN_PROBABILITY))

    return predict


def validate_log_probs(name: str, outputs: list[ArrayLike], query_count: int, ways: int) -> np.ndarray:
    """Check a method's output for each episode, and return log-probabilities `[episodes, queries, ways]`."""
    for shape in map(np.shape, outputs):
        if shape != (query_count, ways):
            raise InputError(
                f"The method '{name}' must return [{query_count} queries, {ways} classes], got {list(shape)}."
            )
    logits = np.array(outputs, float)
    if not np.isfinite(logits.max(axis=-1)).all():
        raise InputError(f"The method '{name}' returned NaN or infinity.")
    if logits.min() >= 0 and np.allclose(logits.sum(axis=-1), 1, atol=1e-3):
        raise InputError(f"The method '{name}' returned probabilities; return log-probabilities or logits.")
    return np.maximum(log_softmax(logits), np.log(_MIN_PROBABILITY))
