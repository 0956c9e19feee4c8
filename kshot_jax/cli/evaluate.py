"""`kshot evaluate`."""

from argparse import Namespace
from pathlib import Path

from kshot_jax.cli.arguments import (
    FORCE_HELP,
    LABELLED_PHOTOS_HELP,
    MOVED_BACKBONE_HELP,
    Commands,
    print_text,
    require_extension,
)
from kshot_jax.cli.table_options import add_table_options, get_table_options


def _run(arguments: Namespace) -> int:
    from kshot_jax.io.formats.overwrite import check_output, guard_overwrite
    from kshot_jax.photos.evaluation import evaluate_photos
    from kshot_jax.photos.evaluation_report import format_evaluation, is_unedited_evaluation, save_evaluation
    from kshot_jax.photos.model_store import load_photo_model

    if arguments.output:
        check_output(arguments.output, is_unedited_evaluation, arguments.force)
    model = load_photo_model(arguments.model, arguments.backbone)
    result = evaluate_photos(
        model,
        arguments.photos,
        arguments.coverage,
        arguments.backbone,
        group_by=arguments.group_by,
        **get_table_options(arguments)._asdict(),
    )
    closing_line = "Add -o report.html for the accuracy of each class and thumbnails of the mistakes."
    if arguments.output:
        with guard_overwrite(arguments.output, is_unedited_evaluation, arguments.force):
            save_evaluation(result, arguments.output, model.crop)
        closing_line = f"Wrote {arguments.output}"
    print(format_evaluation(result), end="\n\n")
    print_text(closing_line)
    return 0


def register(commands: Commands) -> None:
    """Declare the command."""
    summary = "measure a model on labelled photos that are not among its examples"
    add = commands.add("evaluate", summary, _run, MOVED_BACKBONE_HELP, takes_model=True)
    add("photos", type=Path, help=LABELLED_PHOTOS_HELP)
    add("-o", "--output", type=require_extension(".html", ".json"), help="a .html report or a .json file to write")
    add("--coverage", type=float, default=0.9, help="the coverage of the candidate lists (default 0.9)")
    add("--group-by", choices=["directory"], help="treat each directory, such as one camera's, as a correlated group")
    add_table_options(add)
    add("--force", action="store_true", help=FORCE_HELP)
