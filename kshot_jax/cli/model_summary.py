"""The summary of a model that `fit`, `add` and `info` print."""

from collections import Counter
from pathlib import Path

from kshot_jax.cli.arguments import print_text
from kshot_jax.data.regions import get_frame_key
from kshot_jax.io.formats.models import PhotoModel, Trust
from kshot_jax.progress import format_count


def _format_example_count(model: PhotoModel) -> str:
    frames = [get_frame_key(example.sha256) for example in model.examples if example.box]
    photos = format_count(len(model.examples) - len(frames), "photo")
    if not frames:
        return photos
    regions = f"{format_count(len(frames), 'region')} of {format_count(len(set(frames)), 'photo')}"
    return regions if len(frames) == len(model.examples) else f"{photos} and {regions}"


def format_contents(model: PhotoModel) -> str:
    """Return the numbers of classes and photos, the crop and the backbone's name."""
    counts = Counter(example.label for example in model.examples)
    parts = [format_count(len(model.classes), "class")]
    if counts:
        sizes = [counts[label] for label in model.classes]
        size_range = f"{min(sizes)} to {max(sizes)}" if min(sizes) < max(sizes) else min(sizes)
        parts.append(f"{_format_example_count(model)} ({size_range} per class)")
    elif model.names:
        parts.append("known by name alone")
    if model.unlabelled is not None:
        parts.append(format_count(len(model.unlabelled), "unlabelled photo"))
    if model.crop:
        parts.append(f"crop {model.crop}")
    return f"{', '.join(parts)}, backbone {model.backbone['name']}."


def print_trust(trust: Trust) -> None:
    """Print how much the classifier relies on the class names and the prior."""
    if trust.names is not None:
        print_text(f"Trust in the classes' names: {trust.names:.0%}, by how well they fit the photos.")
    if trust.prior is not None:
        print_text(
            "The prior is in use." if trust.prior > 0.5 else "The prior does not suit these photos; it is unused."
        )


def print_saved_model(model: PhotoModel, path: Path) -> None:
    """Print the summary of a model that was just written, and any warning about its labels."""
    from kshot_jax.photos.label_noise import format_label_warnings
    from kshot_jax.photos.model_store import compute_trust

    print_text(f"Wrote {path}: {format_contents(model)}")
    print_trust(compute_trust(model))
    for warning in format_label_warnings(model):
        print_text(warning)
