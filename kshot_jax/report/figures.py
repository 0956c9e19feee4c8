"""The report's plots, drawn from the records of `results.json`."""

import base64
import io
import textwrap
from typing import IO, Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from kshot_jax.report.records import Record, group_records

_COLORS = [matplotlib.colormaps["tab20"](index) for index in (*range(0, 20, 2), *range(1, 20, 2))]
_MARKERS = "osD^v"


def style_axes(axes: Axes) -> None:
    """Apply the project's plot style."""
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25, linewidth=0.6)


def _create_panels(count: int, height: float = 3.6) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(11 if count > 1 else 8, height), layout="constrained")
    panels = list(figure.subplots(1, count, squeeze=False)[0])
    for panel in panels:
        style_axes(panel)
    return figure, panels


def _get_line_style(index: int, kind: str | None = None) -> dict[str, Any]:
    return {
        "color": _COLORS[index % len(_COLORS)],
        "marker": _MARKERS[index % len(_MARKERS)],
        "markersize": 3.5,
        "linestyle": {"baseline": ":", "prior": "--"}.get(kind or "", "-"),
        "linewidth": 1.3,
    }


def _add_legend(figure: Figure, *panels: Axes) -> None:
    """Add a legend below the panels, in as many columns as fit, and enlarge the figure by its height."""
    lines = {label: line for panel in panels for line, label in zip(*panel.get_legend_handles_labels(), strict=True)}
    labels = [textwrap.fill(label, 60) for label in lines]
    for column_count in (4, 3, 2, 1):
        legend = figure.legend(
            lines.values(), labels, loc="outside lower center", ncols=column_count, frameon=False, fontsize=8
        )
        for text in legend.get_texts():
            text.set_parse_math(False)
        extent = legend.get_window_extent()
        if extent.width <= 0.95 * figure.bbox.width or column_count == 1:
            break
        legend.remove()
    figure.set_figheight(figure.get_figheight() + extent.height / figure.dpi)


def to_data_uri(figure: Figure) -> str:
    """Encode a figure as an SVG data URI."""
    buffer = io.BytesIO()
    with matplotlib.rc_context({"svg.hashsalt": "kshot"}):
        figure.savefig(buffer, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()


def write_pdf(figure: Figure, file: IO[bytes]) -> None:
    """Write a figure as PDF with TrueType fonts, since many journals reject Type 3 fonts."""
    with matplotlib.rc_context({"pdf.fonttype": 42}):
        figure.savefig(file, format="pdf", metadata={"CreationDate": None})


def plot_scores(records: list[Record]) -> Figure:
    """Plot each method's accuracy and log-likelihood against the number of shots."""
    figure, (accuracy_panel, likelihood_panel) = _create_panels(2, 4.2)
    for index, runs in enumerate(group_records(records, "method").values()):
        style = _get_line_style(index, runs[0]["kind"])
        for panel, key, factor in ((accuracy_panel, "accuracy", 100), (likelihood_panel, "nll", -1)):
            x, y, errors = np.array([(run["shots"], run[key], run[f"{key}_ci95"] or 0) for run in runs]).T
            panel.errorbar(x, factor * y, abs(factor) * errors, elinewidth=0.6, label=runs[0]["title"], **style)
    shots = sorted(group_records(records, "shots"))
    for panel, label in ((accuracy_panel, "Accuracy (%)"), (likelihood_panel, "Log-likelihood of a query")):
        panel.set(xscale="log" if shots[-1] > 20 else "linear", xlabel="Shots", ylabel=label)
        panel.set_xticks(shots, map(str, shots))
        panel.minorticks_off()
    # A method far worse than chance would compress all the other lines.
    likelihood_panel.set_ylim(bottom=max(likelihood_panel.get_ylim()[0], -1.15 * np.log(records[0]["ways"])))
    _add_legend(figure, accuracy_panel)
    return figure


def plot_calibration(records: list[Record]) -> Figure:
    """Plot reliability diagrams for up to three numbers of shots."""
    by_shots = list(group_records(records, "shots").items())
    if len(by_shots) > 3:
        by_shots = [by_shots[0], by_shots[len(by_shots) // 2], by_shots[-1]]
    figure, panels = _create_panels(len(by_shots))
    for panel, (shots, runs) in zip(panels, by_shots, strict=True):
        panel.plot([0, 1], [0, 1], color="black", linewidth=0.8)
        for index, run in enumerate(runs):
            count, confidence, accuracy = (np.array(run["calibration"][k]) for k in ("count", "confidence", "accuracy"))
            mask = count >= 0.005 * count.sum()
            panel.plot(confidence[mask], accuracy[mask], label=run["title"], **_get_line_style(index, run.get("kind")))
        title = f"{shots}-shot" if shots else ""
        panel.set(xlim=(0, 1), ylim=(0, 1), xlabel="Confidence", ylabel="Accuracy", title=title)
    _add_legend(figure, panels[0])
    return figure


def group_by_factor(records: list[Record]) -> dict[str, list[Record]]:
    """Group the records of variants labelled "Factor: level" by factor, for factors with at least two levels."""
    labelled = [r | dict(zip(("factor", "level"), r["variant"].split(": ", 1), strict=False)) for r in records]
    by_factor = group_records((record for record in labelled if "level" in record), "factor")
    return {factor: group for factor, group in by_factor.items() if len(group_records(group, "level")) > 1}


def plot_factors(by_factor: dict[str, list[Record]]) -> Figure:
    """Plot confidence minus accuracy, with a column for each factor and a row for each number of shots."""
    records = [record for group in by_factor.values() for record in group]
    all_shots = sorted(group_records(records, "shots"))
    methods = list(group_records(records, "method"))
    all_levels = [list(group_records(group, "level")) for group in by_factor.values()]
    figure = Figure(figsize=(11, 0.6 + 2.3 * len(all_shots)), layout="constrained")
    widths = [len(levels) + 1 for levels in all_levels]
    grid = figure.subplots(len(all_shots), len(widths), sharex="col", sharey=True, squeeze=False, width_ratios=widths)
    for panels, shots in zip(grid, all_shots, strict=True):
        panels[0].set_ylabel(f"{shots}-shot confidence\nminus accuracy (points)")
        for panel, group, levels in zip(panels, by_factor.values(), all_levels, strict=True):
            style_axes(panel)
            panel.axhline(0, color="black", linewidth=0.8)
            for method, runs in group_records((r for r in group if r["shots"] == shots), "method").items():
                x = [levels.index(run["level"]) for run in runs]
                y = [100 * (run["confidence"] - run["accuracy"]) for run in runs]
                panel.plot(x, y, label=runs[0]["title"], **_get_line_style(methods.index(method), runs[0]["kind"]))
    for panel, factor, levels in zip(grid[-1], by_factor, all_levels, strict=True):
        panel.set_xticks(range(len(levels)), [textwrap.fill(level, 10) for level in levels], parse_math=False)
        panel.set_xlim(-0.5, len(levels) - 0.5)
        panel.set_xlabel(textwrap.fill(factor, 22), parse_math=False)
    _add_legend(figure, *grid.flat)
    return figure


def plot_analysis(plot: Record) -> Figure:
    """Draw an analysis's `images`, or its `series`, which are lines unless `scatter` is set."""
    if "images" in plot:
        figure, panels = _create_panels(len(plot["images"]))
        limit = max(np.abs(image["values"]).max() for image in plot["images"])
        for panel, image in zip(panels, plot["images"], strict=True):
            heatmap = panel.imshow(image["values"], cmap="RdBu_r", vmin=-limit, vmax=limit, aspect="auto")
            panel.set(xlabel=plot["x"], ylabel=plot["y"])
            panel.set_title(image["label"], parse_math=False)
            panel.grid(False)
        figure.colorbar(heatmap)
        return figure
    figure, (panel,) = _create_panels(1, 4.4)
    for index, series in enumerate(plot["series"]):
        style = _get_line_style(index)
        if plot.get("scatter"):
            style |= {"linestyle": "", "markersize": 5 if len(series["x"]) < 20 else 2.5}
        panel.plot(series["x"], series["y"], label=series["label"], **style)
    panel.set(xlabel=plot["x"], ylabel=plot["y"], xscale="log" if plot.get("log_x") else "linear")
    panel.set_ylim(bottom=plot.get("lowest"))
    _add_legend(figure, panel)
    return figure
