"""The tables of an experiment's report and terminal summary."""

import math
from collections.abc import Callable, Iterator

from kshot_jax.report.records import Record, get_estimate, group_records
from kshot_jax.report.tables import Cell, Number, Table

type _Columns = dict[str, Callable[[Record], Cell]]

_SCORE_COLUMNS: _Columns = {
    "accuracy (%)": lambda record: get_estimate(record, "accuracy", factor=100),
    "NLL": lambda record: Number(record["nll"], ".3f"),
    "ECE (%)": lambda record: Number(100 * record["ece"]),
}
_SAMPLER_COLUMNS: _Columns = {
    "Maximum R-hat": lambda record: Number(record["r_hat_max"] or math.inf, ".3f"),
    "Median ESS": lambda record: Number(record["ess_median"], ".0f"),
    "Minimum ESS": lambda record: Number(record["ess_min"], ".0f"),
    "Divergences": lambda record: record["divergences"],
    "Draws per episode at the maximum tree depth": lambda r: Number(r["saturated"] / r["episodes"], ".0f"),
}


def _make_difference_columns(key: str) -> _Columns:
    return {
        "accuracy difference (points)": lambda record: get_estimate(record[key], "accuracy_difference", "+.1f", 100),
        "NLL difference": lambda record: get_estimate(record[key], "nll_difference", "+.3f"),
    }


def _pivot_by_shots(records: list[Record], columns: _Columns) -> tuple[list[str], list[list[Cell]]]:
    """Return the headers and rows of a table with a row per method, and `columns` for each number of shots."""
    headers = ["Method", *(f"{shots}-shot {name}" for shots in group_records(records, "shots") for name in columns)]
    rows = [
        [runs[0]["title"], *(get_cell(record) for record in runs for get_cell in columns.values())]
        for runs in group_records(records, "method").values()
    ]
    return headers, rows


def build_prior_tables(records: list[Record]) -> Iterator[Table]:
    """Yield a table of held-out log-probabilities for each layer."""
    for layer, group in group_records(records, "layer").items():
        reference = group[0]["title"]
        columns = {
            "log_prob": "Log-probability",
            "log_prob_lead": f"Gain over {reference}",
            "log_prob_tuned_lead": "Gain if tuned on the scored splits",
        }
        caption = (
            f"In nats; higher is better. Means over {group[0]['splits']} splits of the base classes, with 95% "
            f"intervals. A gain is the paired difference from {reference}. Hyperparameters are selected on other "
            "classes than the scored ones, unless a column says otherwise."
        )
        if group[0]["thesis_leaks"]:
            columns["log_prob_thesis"] = "Log-probability by the thesis's protocol"
            columns["log_prob_thesis_lead"] = "Gain by the thesis's protocol"
            caption += (
                " The thesis's protocol also tunes on the scored splits, and it leaks: its training rows come from "
                "sets that contain the scored classes."
            )
        rows = [
            [
                record["title"],
                *(get_estimate(record, key, "+.1f" if key.endswith("lead") else ".1f") for key in columns),
            ]
            for record in group
        ]
        bold_cells = frozenset(
            (max(range(len(group)), key=lambda row: group[row][key]), column)
            for column, key in enumerate(columns, 1)
            if not key.endswith("lead")
        )
        subject = "a whole head" if layer == "joint" else f"a row of the {layer} layer"
        yield Table(f"Held-out log-probability of {subject}", caption, ["Prior", *columns.values()], rows, bold_cells)


def build_score_tables(records: list[Record]) -> Iterator[Table]:
    """Yield a table for each number of episodes, since only methods on the same episodes are comparable."""
    titles = {record["method"]: record["title"] for record in records}
    for episode_count, group in group_records(records, "episodes").items():
        # A sampler's table also shows the methods that it is compared with, on the sampler's episodes.
        listed = group_records(group, "method")
        references = [r | r["versus"] for r in group if "versus" in r and r["versus"]["method"] not in listed]
        group += {(r["method"], r["shots"]): r | {"title": titles[r["method"]]} for r in references}.values()
        methods = list(group_records(group, "method").values())
        bold_cells = frozenset(
            (min(range(len(methods)), key=lambda row: sign * methods[row][index][key]), 3 * index + column)
            for index in range(len(methods[0]))
            for column, key, sign in ((1, "accuracy", -1), (2, "nll", 1))
        )
        caption = (
            "All rows use the same episodes, and intervals are 95%. NLL is the negative log-likelihood of a query, in "
            "nats. ECE is the expected calibration error: the mean gap between confidence and accuracy in 15 bins."
        )
        if any(record["kind"] == "scaled prior" for record in group):
            caption += (
                " A fitted scale is that of the base classes' weights, as in the papers. A tuned scale is selected on "
                "episodes of the validation or base classes, like the baselines' hyperparameters."
            )
        title = f"{group[0]['ways']}-way classification, {episode_count} episodes"
        yield Table(title, caption, *_pivot_by_shots(group, _SCORE_COLUMNS), bold_cells)


def build_comparison_tables(records: list[Record], custom_only: bool = False) -> Iterator[Table]:
    """Yield the table of paired differences, if any method has them."""
    titles = {record["method"]: record["title"] for record in records}
    if compared := [record for record in records if "versus" in record and (record["own"] or not custom_only)]:
        headers, rows = _pivot_by_shots(compared, _make_difference_columns("versus"))
        references = [titles[runs[0]["versus"]["method"]] for runs in group_records(compared, "method").values()]
        yield Table(
            "Paired differences",
            "Each method minus another on the same episodes, with 95% intervals. A lower NLL is better.",
            [headers[0], "Compared with", *headers[1:]],
            [[row[0], reference, *row[1:]] for row, reference in zip(rows, references, strict=True)],
        )


def build_scale_tables(records: list[Record]) -> Iterator[Table]:
    """Yield the table of tuned prior scales, if any were tuned."""
    if scaled := [record for record in records if "scale" in record]:
        caption = "The factor that multiplies the fitted prior's mean and standard deviation."
        yield Table("Tuned scales", caption, *_pivot_by_shots(scaled, {"scale": lambda r: Number(r["scale"], ".3g")}))


def build_variant_tables(records: list[Record]) -> Iterator[Table]:
    """Yield the table of paired differences between variants, if any share their episodes."""
    if paired := [record for record in records if "versus_variant" in record]:
        columns = _make_difference_columns("versus_variant")
        yield Table(
            "Differences between variants",
            "A method in one variant minus the same method in another, on the same episodes, with 95% intervals.",
            ["Method", "Shots", "Variant", "Compared with", *(name[0].upper() + name[1:] for name in columns)],
            [
                [record["title"], record["shots"], record["variant"], record["versus_variant"]["variant"]]
                + [get_cell(record) for get_cell in columns.values()]
                for runs in group_records(paired, "method").values()
                for record in sorted(runs, key=lambda record: record["shots"])
            ],
        )


def build_key_tables(records: list[Record]) -> Iterator[Table]:
    """Yield the table that maps each method's title to its key."""
    if rows := [[runs[0]["title"], key] for key, runs in group_records(records, "method").items()]:
        yield Table("Keys", "Each method's key in configs, results.json and episodes.csv.", ["Method", "Key"], rows)


def build_diagnostic_tables(records: list[Record]) -> Iterator[Table]:
    """Yield the convergence table, if a sampler ran or a fit did not converge."""
    if listed := [record for record in records if record["unconverged"] or "r_hat_max" in record]:
        caption = "Unconverged fits are included in the scores. Methods that are not listed always converged."
        columns = _SAMPLER_COLUMNS if any("r_hat_max" in record for record in listed) else {}
        if columns:
            caption += (
                " A sampler's chains have converged when R-hat is at most 1.05. ESS is the effective sample size of "
                "an episode's chains together."
            )
        rows = [
            [record[key] for key in ("title", "shots", "episodes", "unconverged")]
            + [get_cell(record) if "r_hat_max" in record else "" for get_cell in columns.values()]
            for record in listed
        ]
        yield Table("Convergence", caption, ["Method", "Shots", "Episodes", "Unconverged fits", *columns], rows)


def build_analysis_table(analysis: Record) -> Table:
    """Convert an analysis record, whose cells are strings, numbers or `{"value", "value_ci95"}` objects."""

    def convert_cell(cell: str | float | Record) -> Cell:
        if isinstance(cell, dict):
            return get_estimate(cell, "value")
        return cell if isinstance(cell, str | int) else Number(cell, ".3g")

    rows = [list(map(convert_cell, row)) for row in analysis["rows"]]
    return Table(analysis["title"], analysis["caption"], analysis["columns"], rows)
