"""Decides for each photo whether its label is accepted, doubtful or unknown, and names the directory for that."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np
from pathvalidate import sanitize_filename

from kshot_jax.collection.accuracy_estimate import Interval, format_interval
from kshot_jax.collection.audit import AuditReport
from kshot_jax.collection.posterior import CollectionPosterior
from kshot_jax.progress import format_count

if TYPE_CHECKING:
    from kshot_jax.io.formats.models import PhotoModel
    from kshot_jax.photos.prediction import Predictions

DOUBTFUL = "_doubtful"
UNKNOWN = "_unknown"
DEFAULT_CONFIDENCE = 0.8
_MAX_DIRECTORY_NAME_BYTES = 200


class Decision(NamedTuple):
    """A photo's label, and who vouches for it: a person, an audit, the model or nobody."""

    label: str
    status: Literal["person", "audit", "model", "doubtful", "unknown"]
    confidence: float = 1.0


class SortPlan(NamedTuple):
    """The decisions for a collection, by content hash."""

    classes: list[str]
    decisions: dict[str, Decision]
    accuracy: Interval | None = None  # the posterior's 90% interval for the accepted predictions
    assurance: str = ""  # what is known about the accepted labels, in a sentence


def decide_rows(
    labels: Sequence[str],
    confidence: np.ndarray,
    is_unknown: np.ndarray,
    is_accepted: np.ndarray,
    status: Literal["audit", "model"],
) -> list[Decision]:
    """Return the decision for each row's predicted label. Accepted rows get `status`."""
    rejected_statuses = np.where(is_unknown, "unknown", "doubtful")
    statuses = np.where(is_accepted, status, rejected_statuses)
    return list(map(Decision, labels, statuses.tolist(), confidence.tolist()))


def get_label_decisions(model: "PhotoModel") -> dict[str, Decision]:
    """Return a person's decision for each photo that `model` holds, by content hash."""
    return {example.sha256: Decision(example.label, "person") for example in model.examples}


def decide_predictions(model: "PhotoModel", predictions: "Predictions") -> list[Decision]:
    """Accept the per-photo predictions that pass the model's kept threshold or, without one, are not unknown."""
    labels = [predictions.classes[index] for index in predictions.predicted_indices]
    is_accepted = ~predictions.is_unknown if predictions.accepted is None else predictions.accepted
    decisions = decide_rows(labels, predictions.confidence, predictions.is_unknown, is_accepted, "model")
    return list(map(get_label_decisions(model).get, predictions.hashes, decisions))


def merge_decisions(decisions: Sequence[Decision]) -> Decision:
    """Return the decision for a photo from those for its boxes.

    It is accepted if one box is accepted and every box has that class. Any other class, even an unknown one, makes it
    doubtful, since a class directory would hide that box.
    """
    known = [decision for decision in decisions if decision.status != "unknown"]
    best = max(known or decisions, key=lambda d: (d.status == "person", d.status != "doubtful", d.confidence))
    is_unanimous = len(known) in (0, len(decisions)) and all(decision.label == best.label for decision in known)
    return best if is_unanimous else best._replace(status="doubtful")


def plan_by_confidence(
    posterior: CollectionPosterior, hashes: Sequence[str], confidence: float = DEFAULT_CONFIDENCE
) -> SortPlan:
    """Accept the predictions with a probability of at least `confidence`. `hashes[n]` identify the posterior's rows."""
    is_labelled = posterior.label_indices >= 0
    is_accepted = (posterior.confidence >= confidence) & ~posterior.is_unknown & ~is_labelled
    labels = posterior.classes[posterior.predicted_indices].tolist()
    decisions = decide_rows(labels, posterior.confidence, posterior.is_unknown, is_accepted, "model")
    for row in np.flatnonzero(is_labelled):
        decisions[row] = Decision(labels[row], "person")
    plan = SortPlan(posterior.classes.tolist(), dict(zip(hashes, decisions, strict=True)))
    if not is_accepted.any():
        return plan
    accuracy = posterior.estimate_accuracy(is_accepted)
    assurance = (
        f"The model estimates the accuracy of the {format_count(is_accepted.sum(), 'accepted prediction')} at "
        f"{format_interval(accuracy, '90%')}; an audit measures it."
    )
    return plan._replace(accuracy=accuracy, assurance=assurance)


def plan_by_audit(report: AuditReport, audited_hashes: Sequence[str], current: Mapping[str, Decision]) -> SortPlan:
    """Accept the frozen predictions that `report` accepts, and give each checked photo its answer.

    A person's label in `current` overrides the audit. Other photos of `current` that were not audited are doubtful.
    """
    audit = report.audit
    labels = audit.classes[audit.predicted_indices].tolist()
    frozen = decide_rows(labels, audit.confidence, audit.is_unknown, report.accepted, "audit")
    for row in np.flatnonzero(audit.label_indices >= 0).tolist():
        frozen[row] = Decision(labels[row], "person")
    for row, answer in report.answers.items():
        frozen[row] = Decision(labels[row], "unknown") if answer == UNKNOWN else Decision(str(answer), "person")
    decisions = dict(zip(audited_hashes, frozen, strict=True))
    for sha256, decision in current.items():
        if decision.status == "person":
            decisions[sha256] = decision
        else:
            decisions.setdefault(
                sha256, decision._replace(status="doubtful") if decision.status == "model" else decision
            )
    classes = sorted({*audit.classes.tolist(), *(decision.label for decision in decisions.values())})
    return SortPlan(classes, decisions, assurance=report.format_guarantee())


def _sanitize_name(name: str) -> str:
    """Return a visible directory name that is valid on every platform."""
    safe_name = sanitize_filename(name, replacement_text="_", platform="universal", max_len=_MAX_DIRECTORY_NAME_BYTES)
    safe_name = safe_name.rstrip(". ")
    return f"_{safe_name}" if not safe_name or safe_name.startswith(".") else safe_name


def assign_class_directories(classes: Iterable[str]) -> dict[str, Path]:
    """Return a distinct relative directory for each class. `fruit/apple` is nested, as `fit` reads it."""
    preferred = {name: "/".join(map(_sanitize_name, name.split("/"))) for name in classes}
    directories = {}
    used = set()
    for name in sorted(preferred, key=lambda name: (preferred[name] != name, name)):
        is_reserved = preferred[name].split("/")[0].casefold() in (DOUBTFUL, UNKNOWN)
        base = f"_{preferred[name]}" if is_reserved else preferred[name]
        candidates = itertools.chain([base], (f"{base} ({number})" for number in itertools.count(2)))
        directory = next(candidate for candidate in candidates if candidate.casefold() not in used)
        used.add(directory.casefold())
        directories[name] = Path(directory)
    return directories


def get_subdirectory(decision: Decision, class_directories: Mapping[str, Path]) -> Path:
    """Return the directory for `decision`, relative to the output directory."""
    if decision.status == "unknown":
        return Path(UNKNOWN)
    directory = class_directories[decision.label]
    return DOUBTFUL / directory if decision.status == "doubtful" else directory


def infer_decision(subdirectory: Path, class_directories: Mapping[str, Path]) -> Decision:
    """Return the decision that a person expressed by moving a photo to `subdirectory`."""
    if subdirectory.parts[:1] in ((), (UNKNOWN,)):
        return Decision("", "unknown")
    if subdirectory.parts[0] == DOUBTFUL:
        return Decision("", "doubtful")
    classes = {directory: name for name, directory in class_directories.items()}
    known = (classes[directory] for directory in (subdirectory, *subdirectory.parents) if directory in classes)
    return Decision(next(known, subdirectory.as_posix()), "person")
