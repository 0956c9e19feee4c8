"""Class counts of a photo collection with intervals, overall or by group, as a table and a plot."""

import functools
import os
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from kshot_jax.collection.accuracy_estimate import Interval
from kshot_jax.collection.audit import AuditReport
from kshot_jax.collection.class_counts import summarize_count_draws
from kshot_jax.collection.posterior import CollectionPosterior
from kshot_jax.data.label_tables import write_table
from kshot_jax.data.regions import FileItem, get_path
from kshot_jax.errors import escape_control_characters
from kshot_jax.io.atomic import atomic_write
from kshot_jax.photos.capture_dates import list_capture_dates
from kshot_jax.photos.collection_index import CollectionIndex
from kshot_jax.photos.collection_parser import Collection
from kshot_jax.photos.sort_plan import UNKNOWN
from kshot_jax.report.figures import style_axes

type Grouping = Literal["directory", "date"]

_PLOT_TITLE = "Class counts"
_COLUMNS = ["class", "estimate", "lower", "upper", "source"]
_MAX_PLOT_CLASSES = 40
_MAX_PLOT_PANELS = 12
_MAX_TICK_LABELS = 30


class ClassCount(NamedTuple):
    """The number of photos of one class in one group, with a 95% interval."""

    group: str
    label: str
    interval: Interval


class CountTable(NamedTuple):
    """The counts of every class in every group."""

    counts: list[ClassCount]
    grouping: Grouping | None
    source: Literal["audit", "posterior"]


def assign_directories(items: Sequence[FileItem]) -> list[str]:
    """Return each photo's directory below the common one."""
    get_absolute = functools.cache(lambda directory: Path(os.path.abspath(directory)))
    directories = [get_absolute(get_path(item).parent) for item in items]
    common_directory = Path(os.path.commonpath(set(directories)))
    names = {directory: directory.relative_to(common_directory).as_posix() for directory in set(directories)}
    return [names[directory] if len(names) > 1 else directory.name for directory in directories]


def assign_groups(collection: Collection, index: CollectionIndex, grouping: Grouping | None) -> list[str]:
    """Return each row's capture date, its directory below the common one, or "" without `grouping`."""
    if grouping is None:
        return [""] * len(index.hashes)
    return list_capture_dates(index, collection.stored) if grouping == "date" else assign_directories(index.row_items)


def count_photos(
    evidence: AuditReport | CollectionPosterior, row_groups: Sequence[str], grouping: Grouping | None
) -> CountTable:
    """Count each class in each of the groups `row_groups[n]`, from an audit or from the posterior."""
    groups, group_indices = np.unique(row_groups, return_inverse=True)
    if isinstance(evidence, AuditReport):
        group_counts = [evidence.count_classes(np.flatnonzero(group_indices == index)) for index in range(len(groups))]
    else:
        classes = [*evidence.classes.tolist(), UNKNOWN]
        draws = evidence.sample_class_counts(group_indices).swapaxes(0, 1)
        group_counts = [dict(zip(classes, summarize_count_draws(group_draws), strict=True)) for group_draws in draws]
    counts = [
        ClassCount(group, str(label), interval)
        for group, intervals in zip(groups.tolist(), group_counts, strict=True)
        for label, interval in intervals.items()
    ]
    return CountTable(counts, grouping, "audit" if isinstance(evidence, AuditReport) else "posterior")


def write_counts(table: CountTable, path: Path) -> None:
    """Write a CSV row for each count. The first column is the grouping, if there is one."""
    start = 0 if table.grouping else 1
    rows: list[list[str | float]] = [
        [count.group, count.label, *(round(value, 1) for value in count.interval), table.source]
        for count in table.counts
    ]
    write_table(path, [table.grouping or "", *_COLUMNS][start:], (row[start:] for row in rows))


def is_count_table(path: Path) -> bool:
    """Return True if the file has the header of `write_counts`."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return re.findall(r"\w+", file.readline(200))[-len(_COLUMNS) :] == _COLUMNS


def is_count_plot(path: Path) -> bool:
    """Return True if the file has the title that `plot_counts` stores in its metadata."""
    with path.open("rb") as file:
        return _PLOT_TITLE.encode() in file.read(1000)


def _format_label(text: str) -> str:
    """Shorten a user's text for a plot, and keep Matplotlib from reading it as mathematics."""
    text = escape_control_characters(text)
    return (text if len(text) <= 32 else f"…{text[-31:]}").replace("$", r"\$")


def plot_counts(table: CountTable, path: Path) -> None:
    """Write a PNG or SVG of the largest classes: one panel without groups, and a panel for each class with them."""
    groups = list(dict.fromkeys(count.group for count in table.counts))
    labels = list(dict.fromkeys(count.label for count in table.counts))
    intervals = np.array([count.interval for count in table.counts]).reshape(len(groups), len(labels), 3)
    order = np.argsort(-intervals[..., 0].sum(axis=0), kind="stable")
    order = order[: _MAX_PLOT_PANELS if table.grouping else _MAX_PLOT_CLASSES]
    if table.grouping:
        panels = [(labels[index], intervals[:, index]) for index in order]
        ticks = groups
    else:
        panels = [("", intervals[0, order])]
        ticks = [labels[index] for index in order]
    figure = Figure(figsize=(9, 3 + 1.3 * len(panels)), layout="constrained")
    positions = np.arange(len(ticks))
    all_axes = figure.subplots(len(panels), sharex=True, squeeze=False)[:, 0]
    for axes, (title, bounds) in zip(all_axes, panels, strict=True):
        axes.vlines(positions, bounds[:, 1], bounds[:, 2], alpha=0.4, linewidth=min(6, 200 / len(ticks)))
        axes.plot(positions, bounds[:, 0], "o", markersize=4, clip_on=False)
        axes.set(ylabel="Photos", ylim=(0, None), xlim=(-0.5, len(ticks) - 0.5))
        axes.set_title(_format_label(title), loc="left", fontsize=10)
        style_axes(axes)
    step = -(-len(ticks) // _MAX_TICK_LABELS) if table.grouping else 1
    all_axes[-1].set_xticks(positions[::step], list(map(_format_label, ticks[::step])), rotation=45, ha="right")
    origin = "corrected by an audit" if table.source == "audit" else "from the model alone, not audited"
    shown = f" (the {len(order)} largest of {len(labels):,} classes)" if len(order) < len(labels) else ""
    figure.suptitle(f"{_PLOT_TITLE} with 95% intervals, {origin}{shown}")
    with atomic_write(path) as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # The bundled font lacks some scripts; the CSV has every name.
        figure.savefig(file, format=path.suffix[1:], dpi=120, metadata={"Title": _PLOT_TITLE})
