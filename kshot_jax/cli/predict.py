"""`kshot predict`."""

from argparse import Namespace
from pathlib import Path

from kshot_jax.cli.arguments import (
    FORCE_HELP,
    MOVED_BACKBONE_HELP,
    Commands,
    print_text,
    read_collection,
    require_extension,
)
from kshot_jax.io.formats.image_folder import METADATA_NAME, has_metadata_header


def _run(arguments: Namespace) -> int:
    from kshot_jax.io.formats.container import get_frame_crop
    from kshot_jax.io.formats.overwrite import check_output, guard_overwrite
    from kshot_jax.photos import outputs, training_metadata
    from kshot_jax.photos.collection_features import embed_collection
    from kshot_jax.photos.examples import report_unreadable
    from kshot_jax.photos.model_store import load_photo_model
    from kshot_jax.photos.prediction import check_coverage, predict_collection
    from kshot_jax.photos.sort_plan import decide_predictions
    from kshot_jax.progress import format_count, log_message

    output: Path | None = arguments.output
    is_metadata = output is not None and output.name == METADATA_NAME
    is_own_output = has_metadata_header if is_metadata else outputs.is_unedited_predictions
    if output:
        check_output(output, is_own_output, arguments.force)
    model = load_photo_model(arguments.model, arguments.backbone)
    check_coverage(arguments.coverage)
    collection = read_collection(arguments, log_message, model)
    if output and is_metadata:
        collection.check_photos(METADATA_NAME)
        collection = collection.select_images(list(dict.fromkeys(collection.items)))  # No label may be stale.
        for item in collection.images:  # Fails before the embedding.
            training_metadata.format_file_name(item, output.parent)  # type: ignore[arg-type]
    embedded = embed_collection(collection, model, arguments.backbone)
    report_unreadable(embedded.index.unreadable, log_message)
    if not len(embedded.features):
        return 1
    summary = outputs.format_collection_summary(model, embedded)  # Its memory is free again for the predictions.
    predictions = predict_collection(model, embedded, arguments.coverage)
    if arguments.sort == "uncertainty":
        predictions = predictions.sort_by_uncertainty()
    if output is None:
        for line in outputs.format_prediction_lines(predictions):
            print(line)
    elif is_metadata:
        decisions = dict(zip(predictions.paths, decide_predictions(model, predictions), strict=True))
        with guard_overwrite(output, is_own_output, arguments.force):
            count = training_metadata.write_metadata(decisions, output, log_message)
        omitted = len(decisions) - count
        print_text(f"Wrote {output}: {format_count(count, 'photo')}; {omitted:,} unknown or not accepted are left out.")
    else:
        with guard_overwrite(output, is_own_output, arguments.force):
            outputs.save_predictions(predictions, output, get_frame_crop(model.backbone))
        print_text(
            f"Wrote {output}: {format_count(len(predictions), 'photo')}, {predictions.is_unknown.sum()} unknown."
        )
    print(f"\n{summary}\n{outputs.format_acceptance(predictions)}", end="")
    return 1 if predictions.unreadable else 0


def register(commands: Commands) -> None:
    """Declare the command."""
    add = commands.add("predict", "label photos", _run, MOVED_BACKBONE_HELP, takes_model=True, takes_collection=True)
    output_help = f"a .csv, .json or .html file; {METADATA_NAME}, above the photos, is a Hugging Face ImageFolder's"
    add("-o", "--output", type=require_extension(".csv", ".json", ".html"), help=output_help)
    add("--coverage", type=float, default=0.9, help="the probability that the candidates hold the class (default 0.9)")
    add("--sort", choices=("input", "uncertainty"), default="input", help="uncertainty: the least confident first")
    add("--force", action="store_true", help=FORCE_HELP)
