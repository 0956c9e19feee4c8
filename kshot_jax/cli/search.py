"""`kshot search`."""

import functools
from argparse import Namespace
from pathlib import Path

from kshot_jax.cli.arguments import (
    BACKBONE_HELP,
    FORCE_HELP,
    PHOTO_COLLECTION_HELP,
    Commands,
    print_text,
    read_collection,
    require_extension,
)
from kshot_jax.cli.table_options import add_crop_option
from kshot_jax.errors import InputError, check_positive_integer


def _run_search(arguments: Namespace) -> int:
    if arguments.text is None and not arguments.image:
        raise InputError("Give --text, --image or both.")
    check_positive_integer(arguments.count, "count")

    from kshot_jax.io.formats.overwrite import check_output, guard_overwrite
    from kshot_jax.photos.collection_backbone import load_collection_backbone
    from kshot_jax.photos.item_tables import is_unfilled_table, write_item_table
    from kshot_jax.photos.search import search_photos
    from kshot_jax.photos.search_sheet import is_search_sheet, write_search_sheet
    from kshot_jax.progress import format_count, log_message

    output = arguments.output
    writes_table = bool(output) and output.suffix.lower() == ".csv"
    is_own_output = functools.partial(is_unfilled_table, own_columns=["score"]) if writes_table else is_search_sheet
    if output:
        check_output(output, is_own_output, arguments.force)
    collection = read_collection(arguments, log_message)
    collection.check_photos("kshot search")
    backbone = load_collection_backbone(collection, None, arguments.backbone)
    hits = search_photos(collection, arguments.text, arguments.image, arguments.count, backbone=backbone)
    if not output:
        for hit in hits:
            print_text(str(hit.path))
        return 0

    def write_sheet(path: Path, force: bool) -> None:
        with guard_overwrite(path, is_search_sheet, force):
            write_search_sheet(path, hits, arguments.text, arguments.image or [], backbone.preprocessing.frame_crop)
        print_text(f"Wrote {path}: a contact sheet.")

    if not writes_table:
        write_sheet(output, arguments.force)
        return 0
    with guard_overwrite(output, is_own_output, arguments.force):
        write_item_table(output, [hit.path for hit in hits], {"score": [hit.score for hit in hits]})
    advice = "Fill in its labels and pass it to `kshot fit` or `kshot add`."
    print_text(f"Wrote {output}: {format_count(len(hits), 'photo')}. {advice}")
    sheet_path = output.with_suffix(".html")
    try:
        write_sheet(sheet_path, force=False)  # --force applies only to the file that was named.
    except InputError:
        log_message(f"No contact sheet was written, because {sheet_path} cannot be replaced.")
    return 0


def register(commands: Commands) -> None:
    """Declare the command."""
    summary = "find the photos of a collection that match a text, example photos or both"
    add = commands.add("search", summary, _run_search, BACKBONE_HELP, paths="collection", takes_item_table=True)
    add("collection", type=Path, nargs="+", help=PHOTO_COLLECTION_HELP)
    add("--text", help='what the photos show, such as "a red van"')
    add("--image", type=Path, nargs="+", action="extend", metavar="FILE", help="up to 500 example photos")
    add("-n", "--count", type=int, default=20, metavar="N", help="the number of photos (default 20)")
    add(
        "-o",
        "--output",
        type=require_extension(".csv", ".html"),
        help="a .csv file to fill in, with a contact sheet beside it, or only the .html sheet; by default, print paths",
    )
    add_crop_option(add)
    add("--force", action="store_true", help=FORCE_HELP)
