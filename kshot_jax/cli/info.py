"""`kshot info`. It imports JAX only for a model whose stored trust is missing or out of date."""

from argparse import Namespace
from collections import Counter
from pathlib import Path

from kshot_jax.cli.arguments import Commands, print_text

_STALE_NOTE = "It was saved under hyperparameters that differ from this release's, so its predictions may have changed."


def _print_table(columns: list[str], rows: list[list[str]], left_column_count: int) -> None:
    from kshot_jax.report.tables import Table

    print(Table("", "", columns, rows).text(left_column_count))


def _print_prior(path: Path) -> bool:
    from kshot_jax.io.formats.summaries import read_prior_summary

    summary = read_prior_summary(path)
    print_text(f"A prior on {summary.feature_count} features of {summary.backbone_name or 'an unnamed backbone'}.")
    _print_table(["Setting", "Value"], [[name, str(value)] for name, value in summary.settings.items()], 2)
    return summary.has_other_hyperparameters


def _print_estimator(path: Path) -> bool:
    from kshot_jax.io.formats.summaries import read_estimator_summary
    from kshot_jax.progress import format_count

    summary = read_estimator_summary(path)
    sizes = f"{format_count(summary.class_count, 'class')}, {format_count(summary.example_count, 'example')}"
    print_text(f"A KShotClassifier on {summary.feature_count} features, for use from Python: {sizes}.")
    return summary.has_other_hyperparameters


def _print_model(path: Path, lists_photos: bool) -> bool:
    from kshot_jax.cli.model_summary import format_contents, print_trust
    from kshot_jax.io.formats.models import read_model_file
    from kshot_jax.io.formats.pending_labels import get_pending_path
    from kshot_jax.photos.model_store import compute_trust, read_photo_model

    has_pending = get_pending_path(path).exists()
    stored = None if has_pending and not path.exists() else read_model_file(path, with_prior=False)
    if stored and stored.trust and not has_pending:
        model = stored.model
        trust = stored.trust
    else:
        model = read_photo_model(path) or read_model_file(path).model
        trust = compute_trust(model)
    print_text(f"A model of {format_contents(model)}")
    if has_pending:
        print_text(f"This includes the labelling page's edits in {get_pending_path(path)}.")
    print_trust(trust)
    if not model.uses_names:
        print_text("Class names are not used.")
    if threshold := model.acceptance_threshold:
        print_text(
            f"Acceptance threshold: a probability of at least {threshold.min_probability:.1%}, for at most "
            f"{100 * threshold.max_error_rate:g}% errors, from an audit of {threshold.sample_size:,} photos."
        )
    counts = Counter(example.label for example in model.examples)
    descriptions = model.descriptions
    if lists_photos:
        rows = [[example.label, example.name, example.sha256[:12]] for example in model.examples]
        _print_table(["Class", "Photo", "Hash"], rows, 2)
    elif any(descriptions.values()):
        rows = [[label, text, str(counts[label])] for label, text in descriptions.items()]
        _print_table(["Class", "Description", "Photos"], rows, 2)
    else:
        _print_table(["Class", "Photos"], [[label, str(counts[label])] for label in descriptions], 1)
    return stored is not None and stored.has_other_hyperparameters


def _run(arguments: Namespace) -> int:
    from kshot_jax.io.archive import load_header
    from kshot_jax.io.formats.container import ESTIMATOR_FORMAT, PRIOR_FORMAT

    path = arguments.file
    file_format = load_header(path).get("format") if path.exists() else None
    if file_format == PRIOR_FORMAT:
        has_other_hyperparameters = _print_prior(path)
    elif file_format == ESTIMATOR_FORMAT:
        has_other_hyperparameters = _print_estimator(path)
    else:
        has_other_hyperparameters = _print_model(path, arguments.photos)
    if has_other_hyperparameters:
        print_text(_STALE_NOTE)
    return 0


def register(commands: Commands) -> None:
    """Declare the command."""
    add = commands.add("info", "describe a model or a prior", _run)
    add("file", type=Path, help="a model's or a prior's file")
    add("--photos", action="store_true", help="list every labelled photo of a model")
