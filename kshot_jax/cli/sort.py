"""`kshot sort`."""

from argparse import Namespace
from pathlib import Path

from kshot_jax.cli.arguments import EXACT_HELP, MOVED_BACKBONE_HELP, PHOTO_COLLECTION_HELP, Commands, print_text
from kshot_jax.cli.audit import add_audit_options, check_audit_options, keep_threshold, print_audit, read_audit_option
from kshot_jax.cli.table_options import get_table_options
from kshot_jax.errors import InputError


def _run_undo(output_directory: Path, collection: Path | None) -> int:
    """Undo the sort into `output_directory`, and return the exit status."""
    from kshot_jax.photos.sort_undo import undo_sort
    from kshot_jax.progress import format_list, log_message

    result = undo_sort(output_directory, collection)
    for problem in result.problems:
        log_message(problem)
    destination = f", into {format_list(result.collections)}" if result.collections else ""
    print_text(f"Photos taken back out of {output_directory}{destination}: {result.photo_count:,}.")
    return 1 if result.problems else 0


def _run_sort(arguments: Namespace) -> int:
    """Sort a collection or undo a sort, and return the exit status."""
    if arguments.undo and not (arguments.model or arguments.output):
        return _run_undo(arguments.undo, arguments.to)
    if arguments.undo or arguments.to or not (arguments.collection and arguments.output):
        raise InputError("Use `kshot sort MODEL COLLECTION -o DIR`, or `kshot sort --undo DIR [--to COLLECTION]`.")
    if arguments.move and arguments.link:
        raise InputError("Give --link or --move, not both.")
    check_audit_options(arguments)
    from kshot_jax.photos.model_store import load_photo_model
    from kshot_jax.photos.sorting import find_collection_files, format_sort_summary, sort_photos
    from kshot_jax.progress import log_message
    from kshot_jax.report.tables import Table

    model = load_photo_model(arguments.model, arguments.backbone)
    audit = read_audit_option(arguments, model) if arguments.audit else None
    table_options = get_table_options(arguments)
    result = sort_photos(
        model,
        arguments.collection,
        arguments.output,
        "move" if arguments.move else "link" if arguments.link else "copy",
        arguments.confidence,
        arguments.backbone,
        audit=audit,
        keep_paths=arguments.keep_paths,
        metadata=arguments.metadata,
        exact=arguments.exact,
        table_options=table_options,
    )
    for path, cause in result.failures.items():
        log_message(f"Cannot sort {path}: {cause}")
    print(Table("", "", ["Class", "Photos"], [[name, f"{count:,}"] for name, count in result.counts.items()]).text())
    if audit:
        print_audit(audit, arguments.positive)
    print_text(format_sort_summary(result, arguments.output))
    if arguments.move:
        print_text("To move them back, run `kshot sort --undo` with that directory.")
    if audit and arguments.keep_threshold:
        files = find_collection_files(arguments.collection, arguments.output, "copy", lambda _: None, table_options)
        keep_threshold(arguments, model, audit, files.collection)
    return 1 if result.failures else 0


def register(commands: Commands) -> None:
    """Declare `kshot sort`."""
    summary = "copy photos into a directory for each class"
    add = commands.add("sort", summary, _run_sort, MOVED_BACKBONE_HELP, paths="collection", takes_item_table=True)
    add("model", type=Path, nargs="?", help="a file from `kshot fit` or `kshot label`")
    add("collection", type=Path, nargs="*", help=PHOTO_COLLECTION_HELP)
    add("-o", "--output", type=Path, metavar="DIR", help="the directory to sort into")
    add("--confidence", type=float, help="the lowest probability to accept (default: a kept threshold, or 0.8)")
    add("--link", action="store_true", help="make symbolic links, not copies")
    add("--move", action="store_true", help="move the photos")
    add("--keep-paths", action="store_true", help="repeat each photo's subdirectories below its class")
    add("--metadata", action="store_true", help="write metadata.csv for Hugging Face's ImageFolder, with label sources")
    add("--exact", action="store_true", help=EXACT_HELP)
    add_audit_options(add)
    add("--undo", type=Path, metavar="DIR", help="undo the sort into this directory")
    add("--to", type=Path, metavar="COLLECTION", help="with --undo: the collection's directory, if it has moved")
