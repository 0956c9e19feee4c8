"""`kshot suggest`."""

import functools
import shlex
from argparse import Namespace
from pathlib import Path

from kshot_jax.cli.arguments import (
    BACKBONE_HELP,
    EXACT_HELP,
    FORCE_HELP,
    Commands,
    print_text,
    read_collection,
    require_extension,
)
from kshot_jax.cli.table_options import add_crop_option
from kshot_jax.data.regions import FileItem, get_path


def _run_suggest(arguments: Namespace) -> int:
    from kshot_jax.io.formats.overwrite import check_output, guard_overwrite
    from kshot_jax.photos.item_tables import is_unfilled_table, write_item_table
    from kshot_jax.photos.model_store import load_photo_model
    from kshot_jax.photos.suggestion import suggest_photos
    from kshot_jax.progress import log_message

    output = arguments.output
    is_own_output = functools.partial(is_unfilled_table, own_columns=["guess"])
    if output:
        check_output(output, is_own_output, arguments.force)
    model = load_photo_model(arguments.model, arguments.backbone) if arguments.model else None
    collection = read_collection(arguments, log_message, model)
    suggestions = suggest_photos(collection, arguments.count, model, arguments.backbone, exact=arguments.exact)
    if not suggestions:
        print_text("The model holds every photo of this collection, so there is nothing to suggest.")
    elif output:
        items = [item for item, _ in suggestions]
        columns = {"guess": [guess or "" for _, guess in suggestions]} if model else {}
        with guard_overwrite(output, is_own_output, arguments.force):
            write_item_table(output, items, columns)
        command = f"`kshot {'add' if model else 'fit'}`"
        if collection.stored and any(not (isinstance(item, FileItem) and get_path(item).exists()) for item in items):
            command += f" with --embeddings {shlex.join(map(str, arguments.collection))}"
        print_text(f"Wrote {output}: {len(suggestions):,} photos. Fill in its labels and pass it to {command}.")
    else:
        for suggestion in suggestions:
            print_text(str(suggestion.path))
    return 0


def register(commands: Commands) -> None:
    """Declare the command."""
    summary = "select the photos of a collection that are most worth labelling"
    add = commands.add("suggest", summary, _run_suggest, BACKBONE_HELP, takes_collection=True)
    add("-n", "--count", type=int, default=20, metavar="N", help="the number of photos (default 20)")
    add("--model", type=Path, help="a model of the labels so far")
    add("-o", "--output", type=require_extension(".csv"), help="a .csv file to fill in; by default, print the paths")
    add("--exact", action="store_true", help=EXACT_HELP)
    add_crop_option(add)
    add("--force", action="store_true", help=FORCE_HELP)
