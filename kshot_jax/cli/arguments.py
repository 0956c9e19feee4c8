"""Declaration of `kshot` commands. Like the command modules, this one imports no numerical library."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from kshot_jax.cli.table_options import add_table_options, get_table_options
from kshot_jax.errors import escape_control_characters

if TYPE_CHECKING:
    from kshot_jax.io.formats.models import PhotoModel
    from kshot_jax.photos.collection_parser import Collection

type AddArgument = Callable[..., object]

BACKBONE_HELP = "a Hugging Face name such as facebook/dinov2-small (small and fast), cifar100-cnn, or a path"
MOVED_BACKBONE_HELP = "the location of the model's backbone, if it has moved"
FORCE_HELP = "replace the output even if it is read-only, is another kind of file, or holds work that would be lost"
PHOTO_COLLECTION_HELP = (
    "images, directories, a list of paths, a table or MegaDetector file, or files from `kshot embed`"
)
COLLECTION_HELP = f"{PHOTO_COLLECTION_HELP}; or .npy or .npz embeddings without photos"
EXACT_HELP = "embed every photo with the whole backbone, not only the doubtful ones"
LABELLED_PHOTOS_HELP = "a directory with a subdirectory of photos for each class, or a table of paths and labels"


def print_text(text: str) -> None:
    """Print one line that may contain users' text."""
    print(escape_control_characters(text))


def require_extension(*extensions: str) -> Callable[[str], Path]:
    """Return an argparse type for a path with one of `extensions`."""

    def parse_path(text: str) -> Path:
        if Path(text).suffix.lower() not in extensions:
            raise argparse.ArgumentTypeError(f"the name must end in {' or '.join(extensions)}, got {text!r}")
        return Path(text)

    return parse_path


def read_collection(
    arguments: argparse.Namespace, notify: Callable[[str], None], model: "PhotoModel | None" = None
) -> "Collection":
    """Parse the collection of a command that was declared with `takes_collection`, to be labelled by `model`."""
    from kshot_jax.photos.collection_parser import parse_collection
    from kshot_jax.photos.examples import report_whole_photos

    crop = getattr(arguments, "crop", None)
    collection = parse_collection(arguments.collection, notify, crop=crop, table_options=get_table_options(arguments))
    if model and collection.images:
        report_whole_photos(model, collection.images, notify)
    return collection


class Commands:
    """The subcommands of a parser."""

    def __init__(self, parser: argparse.ArgumentParser) -> None:
        self._subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add(
        self,
        name: str,
        summary: str,
        run: Callable[[argparse.Namespace], int],
        backbone: str | None = None,
        takes_model: bool = False,
        paths: str | None = None,
        takes_collection: bool = False,
        takes_item_table: bool = False,
    ) -> AddArgument:
        """Declare a command and return its `add_argument`. `run` returns the exit status.

        `backbone` is the help text of `--backbone`. `paths` names a list of paths that may continue after an option.
        `takes_collection` declares the argument `collection`, and `takes_item_table` only the options for its tables.
        """
        parser = self._subparsers.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        parser.set_defaults(run=run, path_list="collection" if takes_collection else paths)
        if takes_model:
            parser.add_argument("model", type=Path, help="a file from `kshot fit` or `kshot label`")
        if takes_collection:
            parser.add_argument("collection", type=Path, nargs="+", help=COLLECTION_HELP)
        if takes_collection or takes_item_table:
            add_table_options(parser.add_argument_group("options for a table").add_argument, takes_labels=False)
        if backbone:
            parser.add_argument("--backbone", metavar="NAME", help=backbone)
        return parser.add_argument
