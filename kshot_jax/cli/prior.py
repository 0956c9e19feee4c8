"""`kshot prior`."""

from argparse import Namespace
from pathlib import Path

from kshot_jax.cli.arguments import BACKBONE_HELP, FORCE_HELP, LABELLED_PHOTOS_HELP, Commands, print_text
from kshot_jax.cli.table_options import add_crop_option, add_table_options, get_table_options


def _run(arguments: Namespace) -> int:
    from kshot_jax.backbones.registry import DEFAULT_BACKBONE
    from kshot_jax.io.formats.overwrite import check_output, guard_overwrite
    from kshot_jax.io.formats.priors import save_prior
    from kshot_jax.photos.fitting import photo_prior

    check_output(arguments.output, "prior", arguments.force)
    prior = photo_prior(
        arguments.photos,
        arguments.validation,
        arguments.backbone or DEFAULT_BACKBONE,
        crop=arguments.crop,
        **get_table_options(arguments)._asdict(),
    )
    with guard_overwrite(arguments.output, "prior", arguments.force):
        save_prior(prior, arguments.output)
    print_text(
        f"Wrote {arguments.output}: a '{prior.summary['family']}' prior from {prior.summary['classes']} classes."
    )
    return 0


def register(commands: Commands) -> None:
    """Declare the command."""
    summary = "learn a prior from many classes, for `kshot fit --prior`"
    add = commands.add("prior", summary, _run, BACKBONE_HELP)
    add("photos", type=Path, help=LABELLED_PHOTOS_HELP)
    add("-o", "--output", type=Path, required=True, help="the prior file to write, such as shop.prior")
    add("--validation", type=Path, help="labelled photos of further classes to select on, instead of cross-validating")
    add_crop_option(add)
    add_table_options(add)
    add("--force", action="store_true", help=FORCE_HELP)
