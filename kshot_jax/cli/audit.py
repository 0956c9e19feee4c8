"""`kshot audit`, and the audit options that it shares with `kshot sort`."""

from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from kshot_jax.cli.arguments import (
    FORCE_HELP,
    MOVED_BACKBONE_HELP,
    Commands,
    print_text,
    read_collection,
    require_extension,
)
from kshot_jax.errors import InputError

if TYPE_CHECKING:
    from kshot_jax.io.formats.models import PhotoModel
    from kshot_jax.photos.audit import PhotoAudit
    from kshot_jax.photos.collection_parser import Collection

AUDIT_HELP = "the filled-in table of `kshot audit`"


def add_audit_options(add: Callable[..., object]) -> None:
    """Declare the options that act on a filled-in audit."""
    add("--audit", type=Path, metavar="TABLE", help=AUDIT_HELP)
    add("--max-error", type=float, metavar="RATE", help="the error rate to allow among accepted labels (default 0.05)")
    add("--positive", metavar="CLASS", help="print the miss and false-alarm rates of this class")
    add("--keep-threshold", action="store_true", help="store a threshold for that rate in the model, for later photos")


def check_audit_options(arguments: Namespace) -> None:
    """Raise InputError for an option that needs `--audit` and lacks it."""
    if not arguments.audit and (arguments.max_error is not None or arguments.positive or arguments.keep_threshold):
        raise InputError("--max-error, --positive and --keep-threshold need --audit, a table from `kshot audit`.")


def read_audit_option(arguments: Namespace, model: "PhotoModel") -> "PhotoAudit":
    """Score the table of `--audit` at the rate of `--max-error`, and check the class of `--positive`."""
    from kshot_jax.collection.audit import DEFAULT_MAX_ERROR_RATE
    from kshot_jax.photos.audit import read_audit
    from kshot_jax.progress import log_message

    max_error_rate = DEFAULT_MAX_ERROR_RATE if arguments.max_error is None else arguments.max_error
    audit = read_audit(arguments.audit, model, max_error_rate, log_message, arguments.model)
    if arguments.positive:
        audit.report.estimate_detection_rates(arguments.positive, thresholds=())
    return audit


def print_audit(audit: "PhotoAudit", positive_class: str | None) -> None:
    """Print the audited accuracy, and the detection rates of `positive_class`."""
    from kshot_jax.collection.accuracy_estimate import format_interval
    from kshot_jax.progress import format_count
    from kshot_jax.report.tables import Table

    report = audit.report
    checks = format_count(len(report.audit.rows), "check")
    print_text(f"Accuracy of all predictions, from {checks}: {format_interval(report.accuracy, '95%')}.")
    if positive_class:
        rows = [
            [f"{threshold:g}", *(f"{rate.estimate:.0%} ({rate.lower:.0%} to {rate.upper:.0%})" for rate in rates)]
            for threshold, *rates in report.estimate_detection_rates(positive_class)
        ]
        title = f"Flagging '{positive_class}' from each probability up, with 95% intervals"
        print(Table(title, "", ["Probability", "Miss rate", "False-alarm rate"], rows).text())


def keep_threshold(arguments: Namespace, model: "PhotoModel", audit: "PhotoAudit", collection: "Collection") -> None:
    """Calibrate a threshold for later photos on the audited `collection`, and store it in the model file."""
    import dataclasses

    from kshot_jax.io.atomic import lock_file
    from kshot_jax.photos.audit import check_audited_model, fit_acceptance_threshold
    from kshot_jax.photos.model_store import load_photo_model, write_photo_model

    threshold = fit_acceptance_threshold(model, audit, collection, arguments.backbone)
    with lock_file(arguments.model):
        model = load_photo_model(arguments.model, arguments.backbone)
        check_audited_model(model, audit)
        write_photo_model(dataclasses.replace(model, acceptance_threshold=threshold), arguments.model)
    print_text(
        f"Kept a probability threshold of {threshold.min_probability:.3f} in {arguments.model}, for later photos from "
        "the same source. Changing the model removes it."
    )


def _run_audit(arguments: Namespace) -> int:
    """Draw an audit, enlarge one or report on one, and return the exit status."""
    if not (arguments.output or arguments.audit):
        raise InputError("Give -o TABLE to draw an audit, or --audit TABLE to score one that is filled in.")
    check_audit_options(arguments)
    from kshot_jax.collection.audit import check_sample_arguments
    from kshot_jax.io.formats.audit import AUDIT_SUFFIX
    from kshot_jax.io.formats.overwrite import check_output, guard_overwrite
    from kshot_jax.photos import audit as audits
    from kshot_jax.photos.collection_fit import fit_parsed_collection
    from kshot_jax.photos.examples import report_unreadable
    from kshot_jax.photos.model_store import load_photo_model
    from kshot_jax.progress import format_count, log_message

    output = arguments.output
    if output:
        check_sample_arguments(arguments.sample_size, arguments.seed)
        check_output(output, audits.is_unfilled_audit, arguments.force)
    model = load_photo_model(arguments.model, arguments.backbone)
    collection = audits.order_originals_first(read_collection(arguments, log_message, model))
    if arguments.audit:
        audit = read_audit_option(arguments, model)
        index = audits.match_audited_collection(audit, collection, model)
        stored = audits.enlarge_audit(audit.stored, arguments.sample_size) if output else audit.stored
        answers = audit.report.answers
        print_audit(audit, arguments.positive)
        print_text(audit.report.format_guarantee())
        if arguments.keep_threshold:
            keep_threshold(arguments, model, audit, collection)
    else:
        index, posterior = fit_parsed_collection(collection, model, arguments.backbone)
        stored = audits.create_audit(model, posterior, index.hashes, arguments.sample_size, arguments.seed)
        answers = {}
    report_unreadable(index.unreadable, log_message)
    if output:
        with guard_overwrite(output, audits.is_unfilled_audit, arguments.force):
            audits.write_audit(output, stored, index.row_items, answers)
        print_text(
            f"Wrote {output}: {format_count(len(stored.audit.rows) - len(answers), 'random photo')} to check. Fill in "
            f"every label, keep {output.with_suffix(AUDIT_SUFFIX).name} beside it, and give it as --audit to "
            "`kshot sort` or `kshot count`."
        )
    return 0


def register(commands: Commands) -> None:
    """Declare `kshot audit`."""
    summary = "draw a random sample of predictions to check, or score a checked one"
    add = commands.add("audit", summary, _run_audit, MOVED_BACKBONE_HELP, takes_model=True, takes_collection=True)
    add("-n", "--sample-size", type=int, default=100, metavar="N", help="the number of photos to check (default 100)")
    add("-o", "--output", type=require_extension(".csv"), help="the table to write; with --audit, that one enlarged")
    add("--seed", type=int, default=0, help="the seed of the sample (default 0)")
    add_audit_options(add)
    add("--force", action="store_true", help=FORCE_HELP)
