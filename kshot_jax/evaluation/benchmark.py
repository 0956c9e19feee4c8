"""Converts a method's predictions on episodes to a record of `results.json`."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from kshot_jax.data.episodes import Episodes
from kshot_jax.evaluation.metrics import Scores, compare_episodes, summarize_scores
from kshot_jax.inference.diagnostics import Diagnostics
from kshot_jax.softmax.batched import Tasks

type Predictions = tuple[np.ndarray, Diagnostics]  # Log-probabilities or logits [episodes, queries, ways].


class Outcomes(NamedTuple):
    """A method's results, with one entry per episode in every array."""

    scores: Scores
    diagnostics: Diagnostics

    @classmethod
    def from_arrays(cls, arrays: Sequence[np.ndarray]) -> Self:
        """Rebuild an instance from `(*scores, *diagnostics)`."""
        return cls(Scores(*arrays[: len(Scores._fields)]), Diagnostics(*arrays[len(Scores._fields) :]))


def with_trivial_diagnostics(log_probs: np.ndarray) -> Predictions:
    """Pair the predictions of a non-iterative method with diagnostics that report convergence."""
    count = len(log_probs)
    return log_probs, Diagnostics(np.ones(count, bool), *np.zeros((3, count), int), *np.full((2, count), np.nan))


def as_tasks(episodes: Episodes, features: np.ndarray) -> Tasks:
    """Convert episodes to tasks that index `features`."""
    labels = np.broadcast_to(episodes.support_labels.astype(np.int32), episodes.support.shape)
    return Tasks(episodes.support, labels, episodes.query, episodes.ways, features, episodes.first)


def build_record(outcomes: Outcomes, restarts: int) -> dict[str, Any]:
    """Summarize the outcomes. An unconverged fit is included in the scores, and counted."""
    scores, diagnostics = outcomes
    record = {"episodes": len(scores.nll), **summarize_scores(scores, restarts)}
    record["unconverged"] = int(np.sum(~diagnostics.converged))
    if not np.isnan(diagnostics.r_hat).all():
        record |= {
            "r_hat_median": float(np.median(diagnostics.r_hat)),
            "r_hat_max": float(diagnostics.r_hat.max()),
            "ess_median": float(np.median(diagnostics.ess)),
            "ess_min": float(diagnostics.ess.min()),
            "divergences": int(diagnostics.divergences.sum()),
            "saturated": int(diagnostics.saturated.sum()),
        }
    return record


def build_comparison(scores: Scores, other: Scores, other_name: str, restarts: int) -> dict[str, Any]:
    """Return another method's scores and the paired differences from it, on the episodes that both ran."""
    count = min(len(scores.nll), len(other.nll))
    scores, other = (Scores(*(array[:count] for array in side)) for side in (scores, other))
    summary = summarize_scores(other, restarts)
    record = {"method": other_name} | {key: summary[key] for key in ("accuracy", "accuracy_ci95", "nll", "ece")}
    return record | compare_episodes(scores, other, restarts)
