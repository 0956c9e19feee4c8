"""`kshot embed`."""

import re
from argparse import ArgumentTypeError, Namespace
from pathlib import Path

from kshot_jax.cli.arguments import BACKBONE_HELP, FORCE_HELP, Commands, print_text, read_collection, require_extension
from kshot_jax.cli.table_options import add_crop_option


def _parse_shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*(\d{1,6})\s*/\s*(\d{1,6})\s*", text)
    if not (match and 1 <= int(match[1]) <= int(match[2])):
        raise ArgumentTypeError(f"expected I/N with I from 1 to N, such as 3/16, got {text!r}")
    return int(match[1]), int(match[2])


def _run(arguments: Namespace) -> int:
    from kshot_jax.io.formats.embeddings import Shard
    from kshot_jax.io.formats.overwrite import check_output
    from kshot_jax.photos.embedding_files import is_unedited_embedding_file, load_labels, write_embeddings
    from kshot_jax.photos.examples import report_unreadable
    from kshot_jax.photos.model_store import load_photo_model
    from kshot_jax.progress import format_count, log_message

    output = arguments.output
    check_output(output, is_unedited_embedding_file, arguments.force)
    model = load_photo_model(arguments.model, arguments.backbone) if arguments.model else None
    shard = Shard(*arguments.shard)
    first, *others = arguments.collection
    may_have_labels = shard.total == 1 and not others and first.is_dir()
    messages: list[str] = []
    collection = read_collection(arguments, messages.append if may_have_labels else log_message)
    dataset = load_labels(first, len(collection.images), messages, log_message) if may_have_labels else None
    result = write_embeddings(
        collection, output, shard, model, arguments.backbone, log_message, dataset=dataset, force=arguments.force
    )
    report_unreadable(result.unreadable, log_message)
    photos = format_count(result.photo_count, "photo") + (f" of shard {shard}" if shard.total > 1 else "")
    if result.is_skipped:
        print_text(f"{output} is up to date: {photos}.")
    elif result.array_names:
        print_text(f"Wrote {output}: {photos}, as {', '.join(result.array_names)}.")
    return 1 if result.unreadable else 0


def register(commands: Commands) -> None:
    """Declare the command."""
    summary = "write the features of photos, for the other commands, Python or the experiments"
    add = commands.add("embed", summary, _run, BACKBONE_HELP, takes_collection=True)
    add("-o", "--output", type=require_extension(".npz"), required=True, help="the .npz file to write")
    shard_help = (
        "embed only part I, from 1, of N equal parts; without it, a directory of class directories gives labels"
    )
    add("--shard", type=_parse_shard, default=(1, 1), metavar="I/N", help=shard_help)
    add("--model", type=Path, help="use this model's backbone, intensity range and crop")
    add_crop_option(add)
    add("--force", action="store_true", help=FORCE_HELP)
