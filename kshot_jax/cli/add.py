"""`kshot add`."""

from argparse import Namespace
from pathlib import Path

from kshot_jax.cli.arguments import FORCE_HELP, MOVED_BACKBONE_HELP, Commands, print_text
from kshot_jax.cli.fit import add_evidence_options, check_names_argument
from kshot_jax.cli.table_options import add_table_options, get_table_options
from kshot_jax.errors import InputError

_EDIT_OPTIONS = ("names", "describe", "no_names", "unlabelled", "rename", "remove", "move", "drop")


def _run(arguments: Namespace) -> int:
    has_edit_option = any(getattr(arguments, name) for name in _EDIT_OPTIONS)
    if not arguments.photos and (arguments.label is not None or not has_edit_option):
        raise InputError("Give photos to add, or an edit such as --names, --rename, --remove, --move or --drop.")
    from kshot_jax.cli.model_summary import print_saved_model
    from kshot_jax.io.formats.models import PhotoModel
    from kshot_jax.io.formats.overwrite import check_output, guard_overwrite
    from kshot_jax.photos.changes import format_change
    from kshot_jax.photos.fitting import UpdateRequest, apply_update
    from kshot_jax.photos.lost_work import check_no_lost_work
    from kshot_jax.photos.model import EditResult
    from kshot_jax.photos.model_store import compute_trust, get_revision, read_photo_model, write_photo_model
    from kshot_jax.progress import Notify, log_message

    check_names_argument(arguments)
    request = UpdateRequest(
        photos=arguments.photos,
        label=arguments.label,
        names=arguments.names,
        descriptions=dict(arguments.describe),
        use_names=False if arguments.no_names else None,
        unlabelled=arguments.unlabelled,
        embeddings=arguments.embeddings,
        rename=dict(arguments.rename),
        remove=arguments.remove,
        move=dict(arguments.move),
        drop=arguments.drop,
        backbone=arguments.backbone,
        table_options=get_table_options(arguments),
    )

    def update_stored_model(notify: Notify) -> tuple[PhotoModel, EditResult]:
        model = read_photo_model(arguments.model, arguments.backbone)
        if model is None:
            raise InputError(f"There is no model {arguments.model}; `kshot fit` creates one.")
        return model, apply_update(model, request, notify)

    output = arguments.output or arguments.model
    is_in_place = output.resolve() == arguments.model.resolve()
    check_output(output, "model", arguments.force)
    # Embedding and fitting precede the lock, which would block the labelling page. If another writer got in between,
    # the update is repeated under the lock, from cached embeddings.
    revision = get_revision(arguments.model)
    original, result = update_stored_model(log_message)
    compute_trust(result.model)
    with guard_overwrite(output, "model", arguments.force):
        if get_revision(arguments.model) != revision:
            original, result = update_stored_model(lambda _: None)
        if not (is_in_place or arguments.force):
            check_no_lost_work(output, [result.model, original])
        write_photo_model(result.model, output)
    for line in list(map(format_change, result.changes)) or ["Nothing changed: the model held all this already."]:
        print_text(line)
    print_saved_model(result.model, output)
    return 0


def register(commands: Commands) -> None:
    """Declare the command."""
    summary = "add photos or classes to a model, or correct, rename or remove them"
    add = commands.add("add", summary, _run, MOVED_BACKBONE_HELP, takes_model=True, paths="photos")
    add(
        "photos",
        type=Path,
        nargs="*",
        help="directories of class directories, label tables or, with --label, any images",
    )
    add("--label", metavar="CLASS", help="the class of all these images; a photo that the model holds is corrected")
    add_evidence_options(add)
    add("--rename", nargs=2, action="append", default=[], metavar=("OLD", "NEW"), help="rename or merge a class")
    add("--remove", action="append", default=[], metavar="CLASS", help="remove a class and its photos")
    add("--move", nargs=2, action="append", default=[], metavar=("PHOTO", "CLASS"), help="correct a photo's class")
    add("--drop", action="append", default=[], metavar="PHOTO", help="remove a photo, by its file, name or hash")
    add_table_options(add)
    add("-o", "--output", type=Path, help="write here, and leave the model unchanged")
    add("--force", action="store_true", help=FORCE_HELP)
