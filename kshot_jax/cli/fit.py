"""`kshot fit`."""

from argparse import Namespace
from pathlib import Path

from kshot_jax.cli.arguments import BACKBONE_HELP, FORCE_HELP, LABELLED_PHOTOS_HELP, AddArgument, Commands
from kshot_jax.cli.table_options import add_crop_option, add_table_options, get_table_options
from kshot_jax.errors import InputError


def add_evidence_options(add: AddArgument) -> None:
    """Declare the options for class names and unlabelled photos, which `kshot add` shares."""
    add("--names", nargs="+", action="extend", default=[], metavar="NAME", help="classes that need no photo")
    add("--describe", nargs=2, action="append", default=[], metavar=("CLASS", "TEXT"), help="describe a class's look")
    add("--no-names", action="store_true", help="learn from the photos alone, and not from the class names")
    add("--unlabelled", type=Path, action="append", metavar="PHOTOS", help="photos like those that you will predict")
    embeddings_help = "files from `kshot embed`, or .npy or .npz embeddings, that hold the rows of the table"
    add("--embeddings", type=Path, nargs="+", metavar="FILE", help=embeddings_help)


def check_names_argument(arguments: Namespace) -> None:
    """Raise InputError if `--names` consumed the argument that holds the labelled photos."""
    from kshot_jax.data.label_tables import is_table

    if arguments.names and not arguments.photos:
        path = Path(arguments.names[-1])
        if (is_table(path) and path.exists()) or (path.is_dir() and any(entry.is_dir() for entry in path.iterdir())):
            raise InputError(f"--names would take {path} for a class name; put the photos before --names.")


def _run(arguments: Namespace) -> int:
    if arguments.base and arguments.prior:
        raise InputError("Give --base or --prior, not both.")
    if not arguments.photos and not arguments.names:
        raise InputError("Give a directory of class directories, a label table, or --names.")
    from kshot_jax.backbones.registry import DEFAULT_BACKBONE
    from kshot_jax.cli.model_summary import print_saved_model
    from kshot_jax.io.formats.overwrite import check_output, guard_overwrite
    from kshot_jax.io.formats.priors import load_prior
    from kshot_jax.photos.fitting import fit_photos, photo_prior
    from kshot_jax.photos.lost_work import check_no_lost_work
    from kshot_jax.photos.model_store import compute_trust, write_photo_model

    check_names_argument(arguments)
    check_output(arguments.output, "model", arguments.force)
    table_options = get_table_options(arguments)._asdict()
    prior = load_prior(arguments.prior) if arguments.prior else None
    if arguments.base:
        prior = photo_prior(
            arguments.base, backbone=arguments.backbone or DEFAULT_BACKBONE, crop=arguments.crop, **table_options
        )
    model = fit_photos(
        arguments.photos,
        prior,
        arguments.backbone,
        names=arguments.names,
        descriptions=dict(arguments.describe),
        use_names=not arguments.no_names,
        unlabelled=arguments.unlabelled,
        embeddings=arguments.embeddings,
        crop=arguments.crop,
        **table_options,
    )
    compute_trust(model)  # Fits and caches the classifier before the lock is taken.
    with guard_overwrite(arguments.output, "model", arguments.force):
        if not arguments.force:
            check_no_lost_work(arguments.output, [model])
        write_photo_model(model, arguments.output)
    print_saved_model(model, arguments.output)
    return 0


def register(commands: Commands) -> None:
    """Declare the command."""
    summary = "create a model from labelled photos, or from class names alone"
    add = commands.add("fit", summary, _run, BACKBONE_HELP)
    add("photos", type=Path, nargs="?", help=LABELLED_PHOTOS_HELP)
    add("-o", "--output", type=Path, required=True, help="the model file to write, such as shop.kshot")
    add_evidence_options(add)
    add_crop_option(add)
    add_table_options(add)
    add("--base", type=Path, help="labelled photos of other classes in the same domain, to learn a prior from")
    add("--prior", type=Path, help="a file from `kshot prior`")
    add("--force", action="store_true", help=FORCE_HELP)
