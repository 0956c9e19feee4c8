"""Sort and Save CSV. Both use the same decisions: the audit's once it is complete, and otherwise the model's."""

from kshot_jax.photos.item_tables import format_decision_table
from kshot_jax.photos.sort_plan import Decision, SortPlan, plan_by_audit, plan_by_confidence
from kshot_jax.photos.sorting import format_sort_summary, sort_predictions
from kshot_jax.progress import format_count
from kshot_jax.web.edits import ConflictError
from kshot_jax.web.session import Session
from kshot_jax.web.snapshot import Snapshot


def _get_latest_snapshot(session: Session, allows_partial: bool) -> tuple[Snapshot, int]:
    """Return the snapshot, and the number of files that it lacks, even those that the scanner has yet to notice."""
    files = set(session.scanner.list_files())
    snapshot = session.worker.reload_model()
    missing_count = len(files.difference(snapshot.collection.hash_by_path, snapshot.progress.unreadable))
    if missing_count and not allows_partial:
        count = len(files) - missing_count
        raise ConflictError(f"Only {count:,} of {len(files):,} photos are embedded so far. Try again in a moment.")
    return snapshot, missing_count


def _create_sort_plan(snapshot: Snapshot) -> SortPlan:
    hashes = snapshot.collection.hashes
    if snapshot.posterior is None or not len(snapshot.posterior.classes):
        return SortPlan([], dict.fromkeys(hashes, Decision("", "unknown", 0.0)))
    plan = plan_by_confidence(snapshot.posterior, hashes)
    if snapshot.audit is None or not snapshot.audit.reports:
        return plan
    report = snapshot.audit.reports[snapshot.review.max_error_rate]
    audited_plan = plan_by_audit(report, snapshot.audit.stored.hashes, plan.decisions)

    def revise_decision(key: str) -> Decision:
        """Drop a frozen decision whose class or label the person has removed since."""
        decision = audited_plan.decisions[key]
        if decision.label in plan.classes and (decision.status != "person" or key in snapshot.labels):
            return decision
        current = plan.decisions[key]
        return current._replace(status="doubtful") if current.status == "model" else current

    return audited_plan._replace(classes=plan.classes, decisions={key: revise_decision(key) for key in hashes})


def format_csv(session: Session, allows_partial: bool) -> str:
    """Format a label table in which only a person's labels are confirmed.

    Its paths are absolute, because the browser may save it anywhere.
    """
    snapshot, _ = _get_latest_snapshot(session, allows_partial)
    decisions = _create_sort_plan(snapshot).decisions
    return format_decision_table({item: decisions[key] for item, key in snapshot.collection.hash_by_path.items()})


def sort_collection(session: Session, allows_partial: bool) -> str:
    """Copy the photos into the output directory. Return a summary, with a line for each kind of omission."""
    snapshot, missing_count = _get_latest_snapshot(session, allows_partial)
    if len(snapshot.model.classes) < 2:
        raise ConflictError("Sorting needs at least two classes.")
    files = snapshot.collection.hash_by_path
    roots = [source for source in session.sources if source.is_dir()]
    result = sort_predictions(_create_sort_plan(snapshot), files, session.output_directory, roots=roots)
    lines = [format_sort_summary(result, session.output_directory)]
    if failures := dict([*snapshot.progress.unreadable.items(), *result.failures.items()]):
        path, cause = next(iter(failures.items()))
        lines.append(f"{format_count(len(failures), 'file')} could not be sorted, such as {path}: {cause}")
    if missing_count:
        lines.append(f"Not embedded yet: {format_count(missing_count, 'photo')}. Sort again when they are.")
    return "\n".join(lines)
