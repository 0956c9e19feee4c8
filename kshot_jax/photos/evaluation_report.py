"""An evaluation as text, JSON and HTML."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path

from kshot_jax.data.regions import FrameCrop
from kshot_jax.io.atomic import write_text
from kshot_jax.io.paths import PathLike
from kshot_jax.photos.evaluation import Evaluation, Mistake, SubsetAccuracy
from kshot_jax.photos.outputs import MAX_CARDS
from kshot_jax.photos.thumbnails import encode_thumbnail_uri
from kshot_jax.progress import format_count, format_list
from kshot_jax.report.tables import Table

_SHOWN_ROW_COUNT = 10
_PAGE_TITLE = "Evaluation"


def _format_summary_lines(result: Evaluation) -> list[str]:
    lower, upper = result["accuracy_interval"]
    grouping = f" in {format_count(len(result['groups']), 'group')}" if "groups" in result else ""
    lines = [
        f"Accuracy {result['accuracy']:.1%} on {result['photos']} photos{grouping} "
        f"(95% interval {lower:.1%} to {upper:.1%}).",
        f"Mean confidence {result['confidence']:.1%}; calibration error {result['ece']:.1%}; NLL {result['nll']:.3f}.",
        f"{result['coverage']:.0%} candidate lists hold the true class for {result['covered']:.1%}, "
        f"with {result['list_length']:.1f} classes on average.",
        f"Wrongly marked unknown: {result['wrongly_unknown']:.1%}.",
    ]
    if result["untaught_photos"]:
        lines.append(
            f"Of {result['untaught_photos']} photos of other classes, {result['untaught_unknown']} are unknown."
        )
    if result.get("shared_groups"):
        unseen = [group for name, group in result["groups"].items() if name not in result["shared_groups"]]
        if photo_count := sum(group["photos"] for group in unseen):
            accuracy = sum(group["photos"] * group["accuracy"] for group in unseen) / photo_count
            lines.append(f"Accuracy {accuracy:.1%} on the {photo_count} photos of groups without training photos.")
    return lines


def _create_confidence_table(result: Evaluation) -> Table:
    rows = [
        [f"{row['confidence']:.0%}", f"{row['photos']:,}", f"{row['kept']:.1%}", f"{row['accuracy']:.1%}"]
        for row in result["by_confidence"]
    ]
    caption = "A higher minimum probability keeps fewer predictions, which are more accurate."
    return Table("Accuracy by confidence", caption, ["Minimum probability", "Photos", "Kept", "Accuracy"], rows)


def _create_subset_table(noun: str, subsets: Mapping[str, SubsetAccuracy], limit: int | None = None) -> Table:
    ranked = sorted(subsets.items(), key=lambda item: item[1]["accuracy"])[:limit]
    rows = [[name, str(subset["photos"]), f"{subset['accuracy']:.0%}"] for name, subset in ranked]
    suffix = f" (the {len(rows)} worst of {len(subsets):,})" if len(rows) < len(subsets) else ""
    return Table(f"Accuracy by {noun}{suffix}", "Worst first.", [noun.capitalize(), "Photos", "Accuracy"], rows)


def format_evaluation(result: Evaluation) -> str:
    """Return the summary, the accuracy by confidence and by group, and the most confident mistakes."""
    sections = ["\n".join(_format_summary_lines(result)), _create_confidence_table(result).text(0)]
    if "groups" in result:
        sections.append(_create_subset_table("group", result["groups"], _SHOWN_ROW_COUNT).text())
    if mistakes := result["mistakes"]:
        rows = [
            [mistake["path"], mistake["label"], mistake["predicted"], f"{mistake['probability']:.0%}"]
            for mistake in mistakes[:_SHOWN_ROW_COUNT]
        ]
        suffix = f" (the {len(rows)} most confident of {len(mistakes):,})" if len(rows) < len(mistakes) else ""
        sections.append(Table(f"Mistakes{suffix}", "", ["Photo", "Class", "Predicted", "Probability"], rows).text(3))
    return "\n\n".join(sections)


def _create_page_blocks(result: Evaluation, crop: FrameCrop | None) -> Iterator[Table | Mapping[str, object]]:
    from kshot_jax.report.figures import plot_calibration, to_data_uri

    yield from ({"paragraph": line} for line in _format_summary_lines(result))
    if result.get("shared_groups"):
        yield {"paragraph": f"Groups that also hold training photos: {format_list(result['shared_groups'])}."}
    figure = plot_calibration([{**result, "shots": 0, "title": "This model", "method": "learned"}])
    yield {"title": "Calibration", "caption": "Above the diagonal is underconfident.", "image": to_data_uri(figure)}
    yield _create_confidence_table(result)
    confusions = [[row["label"], row["predicted"], str(row["photos"])] for row in result["confusions"]]
    yield Table("Confusions", "Most frequent first.", ["Class", "Predicted", "Photos"], confusions)
    yield _create_subset_table("class", result["classes"])
    if "groups" in result:
        yield _create_subset_table("group", result["groups"])
    if not result["mistakes"]:
        return
    yield {"heading": "Mistakes"}
    yield {"paragraph": "The most confident come first; they are often mislabelled photos."}
    if len(result["mistakes"]) > MAX_CARDS:
        yield {"paragraph": f"The first {MAX_CARDS:,} of {len(result['mistakes']):,}. JSON holds them all."}
    yield {
        "cards": [
            {
                "image": encode_thumbnail_uri(mistake["path"], crop),
                "title": f"{mistake['predicted']} ({mistake['probability']:.0%})",
                "lines": [f"Labelled {mistake['label']}", mistake["path"]],
            }
            for mistake in result["mistakes"][:MAX_CARDS]
        ]
    }


def save_evaluation(result: Evaluation, path: PathLike, crop: FrameCrop | None = None) -> None:
    """Write JSON or an HTML report, according to the extension of `path`. Thumbnails show the model's `crop`."""
    if Path(path).suffix.lower() == ".json":
        write_text(path, json.dumps(result, indent=1))
        return
    from kshot_jax.report.page import write_page

    write_page(path, _PAGE_TITLE, _create_page_blocks(result, crop))


def is_unedited_evaluation(path: Path) -> bool:
    """Return True if `path` has the structure that `save_evaluation` writes."""
    try:
        with path.open(encoding="utf-8") as file:
            if path.suffix.lower() != ".json":
                return f"<title>{_PAGE_TITLE}</title>" in file.read(2000)
            result = json.load(file)
        has_own_keys = Evaluation.__required_keys__ <= result.keys() <= Evaluation.__annotations__.keys()
        return has_own_keys and all(mistake.keys() == Mistake.__required_keys__ for mistake in result["mistakes"])
    except (TypeError, ValueError, AttributeError):
        return False
