"""`kshot export`."""

import argparse

from kshot_jax.cli.arguments import FORCE_HELP, MOVED_BACKBONE_HELP, Commands, print_text, require_extension


def register(commands: Commands) -> None:
    add_argument = commands.add(
        "export", "write a model as one ONNX file", run_export, backbone=MOVED_BACKBONE_HELP, takes_model=True
    )
    add_argument("-o", "--output", type=require_extension(".onnx"), required=True, help="the .onnx file to write")
    add_argument("--force", action="store_true", help=FORCE_HELP)


def run_export(arguments: argparse.Namespace) -> int:
    from kshot_jax.io.formats.overwrite import guard_overwrite
    from kshot_jax.photos.model_store import load_photo_model
    from kshot_jax.photos.onnx_export import export_model, is_export

    model = load_photo_model(arguments.model, arguments.backbone)
    with guard_overwrite(arguments.output, is_export, arguments.force):
        export_model(model, arguments.output, arguments.backbone)
    megabytes = arguments.output.stat().st_size / 1e6
    print_text(f"Wrote {arguments.output}: {len(model.classes)} classes, {megabytes:,.0f} MB.")
    return 0
