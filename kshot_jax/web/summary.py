"""The totals that the page shows around the cards, as a pure function of a snapshot."""

from collections import Counter
from typing import cast

import numpy as np

from kshot_jax.web.responses import AcceptanceOption, AuditSummary, ClassSummary, Interval, NextStep, Summary
from kshot_jax.web.session import Session
from kshot_jax.web.snapshot import Snapshot
from kshot_jax.web.views import get_suspects, get_unknown_groups

# An audit is recommended once the accuracy's lower bound reaches this, since it would then accept most predictions.
AUDIT_MIN_ACCURACY = 0.9


def _summarize_audit(snapshot: Snapshot) -> AuditSummary | None:
    state = snapshot.audit
    if state is None:
        return None
    audit = state.stored.audit
    predictions = state.get_sample_predictions()
    unchecked_rows = np.flatnonzero(audit.is_unchecked).tolist()
    report = state.reports.get(snapshot.review.max_error_rate)
    return AuditSummary(
        sample_size=len(predictions),
        answered_count=len(state.answers),
        correct_count=sum(snapshot.labels.get(key) == name for key, name in predictions.items()),
        later_label_count=sum(state.stored.hashes[row] in snapshot.labels for row in unchecked_rows),
        unchecked_count=len(unchecked_rows),
        accuracy=cast(Interval, report.accuracy._asdict()) if report else None,
        options=[
            AcceptanceOption(
                max_error_rate=rate, accepted_count=int(report.accepted.sum()), explanation=report.format_guarantee()
            )
            for rate, report in state.reports.items()
        ],
    )


def recommend_next_step(snapshot: Snapshot) -> NextStep:
    """Recommend the action that removes the most errors, or that measures them once few are left."""
    posterior = snapshot.posterior
    if posterior is None or snapshot.accuracy is None or len(posterior.classes) < 2:
        return "label"
    is_complete = snapshot.progress.is_complete
    is_unlabelled = posterior.label_indices < 0
    if is_complete and not is_unlabelled.any():
        return "sort"
    if snapshot.audit:
        report = snapshot.audit.reports.get(snapshot.review.max_error_rate)
        if report is None:
            return "audit"
        if report.accepted.any():
            return "sort"
    if is_complete and snapshot.accuracy["lower"] >= AUDIT_MIN_ACCURACY:
        return "audit"
    expected_error_count = np.sum(1 - posterior.confidence[is_unlabelled])
    is_mostly_unknown = 2 * posterior.unknown_probability[is_unlabelled].sum() > expected_error_count
    return "unknown" if is_mostly_unknown and get_unknown_groups(snapshot) else "label"


def summarize_snapshot(session: Session, snapshot: Snapshot, client: str) -> Summary:
    posterior = snapshot.posterior
    progress = snapshot.progress
    classes = snapshot.model.descriptions
    label_counts = Counter(snapshot.labels.values())
    labelled_count = len(snapshot.collection.find_rows(snapshot.labels))
    prediction_counts = Counter[str]()
    if posterior and len(posterior.classes):
        indices = posterior.predicted_indices[(posterior.label_indices < 0) & ~posterior.is_unknown]
        counts = np.bincount(indices, minlength=len(posterior.classes)).tolist()
        prediction_counts.update(dict(zip(posterior.classes.tolist(), counts, strict=True)))
    duplicate_classes = [pair for pair in snapshot.analysis.duplicate_classes if classes.keys() >= set(pair)]
    undo_stack = snapshot.undo_stacks.get(client)
    return Summary(
        version=snapshot.version,
        collection_name=session.collection_name,
        model_name=session.worker.store.model_path.name,
        model_id=session.worker.store.model_id,
        output_directory=str(session.output_directory),
        file_count=progress.file_count,
        read_count=progress.read_count,
        unreadable_count=len(progress.unreadable),
        approximate_count=len(snapshot.collection.approximate_hashes),
        is_embedding=not progress.is_complete,
        is_analyzed=snapshot.analysis.fit_version == snapshot.fit_version,
        uses_names=snapshot.model.uses_names,
        has_text_search=session.worker.store.backbone.embed_names is not None,
        classes=[
            ClassSummary(name=name, labelled_count=label_counts[name], predicted_count=prediction_counts[name])
            for name in sorted(classes, key=str.casefold)
        ],
        labelled_count=labelled_count,
        predicted_count=prediction_counts.total(),
        unknown_count=len(snapshot.collection.hashes) - labelled_count - prediction_counts.total(),
        suspect_count=len(get_suspects(snapshot)) + len(duplicate_classes),
        duplicate_classes=duplicate_classes,
        accuracy=snapshot.accuracy,
        accuracy_history=list(snapshot.review.accuracy_history),
        next_step=recommend_next_step(snapshot),
        audit=_summarize_audit(snapshot),
        max_error_rate=snapshot.review.max_error_rate,
        undo_description=undo_stack[-1].description if undo_stack else None,
        errors=[f"{failure}: {cause}" for failure, cause in snapshot.errors.items()],
    )
