"""`kshot count`."""

from argparse import Namespace
from pathlib import Path

from kshot_jax.cli.arguments import (
    FORCE_HELP,
    MOVED_BACKBONE_HELP,
    Commands,
    print_text,
    read_collection,
    require_extension,
)
from kshot_jax.cli.audit import AUDIT_HELP

_MAX_PRINTED_ROWS = 60


def _choose_plot_path(output: Path, collection: list[Path]) -> Path:
    """Name the plot after the table. Inside the collection it is an SVG, since a PNG would count as a photo."""
    is_inside = any(output.resolve().is_relative_to(path.resolve()) for path in collection)
    return output.with_suffix(".svg" if is_inside else ".png")


def _run_count(arguments: Namespace) -> int:
    """Count the classes of a collection, and return the exit status."""
    from kshot_jax.collection.audit import DEFAULT_MAX_ERROR_RATE
    from kshot_jax.io.formats.overwrite import check_output, guard_overwrite
    from kshot_jax.photos import audit as audits
    from kshot_jax.photos import counting
    from kshot_jax.photos.collection_fit import fit_parsed_collection
    from kshot_jax.photos.examples import report_unreadable
    from kshot_jax.photos.model_store import load_photo_model
    from kshot_jax.progress import format_count, log_message
    from kshot_jax.report.tables import Table

    outputs = []
    if arguments.output:
        plot_path = _choose_plot_path(arguments.output, arguments.collection)
        outputs.append((arguments.output, counting.is_count_table, counting.write_counts))
        outputs.append((plot_path, counting.is_count_plot, counting.plot_counts))
    for path, is_own_output, _ in outputs:
        check_output(path, is_own_output, arguments.force)
    model = load_photo_model(arguments.model, arguments.backbone)
    collection = audits.order_originals_first(read_collection(arguments, log_message, model))
    if arguments.by:
        collection.check_photos("--by")
    if arguments.audit:
        audit = audits.read_audit(arguments.audit, model, DEFAULT_MAX_ERROR_RATE, log_message, arguments.model)
        index = audits.match_audited_collection(audit, collection, model)
    else:
        index, posterior = fit_parsed_collection(collection, model, arguments.backbone)
    groups = counting.assign_groups(collection, index, arguments.by)
    table = counting.count_photos(audit.report if arguments.audit else posterior, groups, arguments.by)
    report_unreadable(index.unreadable, log_message)
    if copy_count := len(index.rows) - len(index.hashes):
        log_message(f"Identical copies of a photo, which are not counted again: {copy_count:,}")
    for path, is_own_output, write in outputs:
        with guard_overwrite(path, is_own_output, arguments.force):
            write(table, path)

    if len(table.counts) <= _MAX_PRINTED_ROWS or not outputs:
        columns = [str(arguments.by).capitalize(), "Class", "Photos", "95% interval"]
        rows = [
            [group, label, f"{interval.estimate:,.0f}", f"{interval.lower:,.0f} to {interval.upper:,.0f}"]
            for group, label, interval in table.counts
        ]
        start = 0 if arguments.by else 1
        print(Table("", "", columns[start:], [row[start:] for row in rows]).text(2 - start))
    photos = format_count(len(index.hashes), "photo")
    if arguments.audit:
        print_text(f"The counts of {photos} are corrected by the audit {arguments.audit}.")
    else:
        print_text(f"The counts of {photos} come from the model's posterior, not audited; `kshot audit` checks them.")
    if outputs:
        print_text(f"Wrote {arguments.output} and {plot_path}.")
    return 1 if index.unreadable else 0


def register(commands: Commands) -> None:
    """Declare `kshot count`."""
    summary = "count the photos of each class, with intervals"
    add = commands.add("count", summary, _run_count, MOVED_BACKBONE_HELP, takes_model=True, takes_collection=True)
    add("--by", choices=("directory", "date"), help="count each directory, or each capture date, separately")
    add("--audit", type=Path, metavar="TABLE", help=f"{AUDIT_HELP}, to correct the counts")
    add("-o", "--output", type=require_extension(".csv"), help="the .csv file to write, with a plot beside it")
    add("--force", action="store_true", help=FORCE_HELP)
