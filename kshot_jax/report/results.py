"""Writes an experiment's results as JSON, a page, table and figure files, and a terminal summary."""

import contextlib
import itertools
import json
import textwrap
from collections.abc import Iterator
from pathlib import Path

from kshot_jax.errors import escape_control_characters
from kshot_jax.io.atomic import atomic_write, write_text
from kshot_jax.report import figures, result_tables
from kshot_jax.report.claims import check_claims
from kshot_jax.report.exports import format_csv, format_latex, slugify
from kshot_jax.report.findings import SMOKE_WARNING, describe_data
from kshot_jax.report.page import write_page
from kshot_jax.report.records import Record, group_records, select_complete_records, split_by_variant
from kshot_jax.report.tables import Table

_MAX_PLOTTED_METHODS = 10
_TERMINAL_WIDTH = 120


def _select_plotted_records(records: list[Record]) -> list[Record]:
    """Select the user's methods, then the references, then the methods of each kind in order of NLL."""
    complete = select_complete_records(records)
    by_method = group_records(complete, "method")
    ranked = [runs[0] for runs in sorted(by_method.values(), key=lambda runs: sum(run["nll"] for run in runs))]
    order = [record["method"] for record in ranked if record["own"]]
    order += [record["versus"]["method"] for record in ranked if "versus" in record]
    by_rank = itertools.zip_longest(*group_records(ranked, "kind").values())
    order += [record["method"] for group in by_rank for record in group if record]
    plotted = list(dict.fromkeys(order))[:_MAX_PLOTTED_METHODS]
    return [record for record in complete if record["method"] in plotted]


def _build_variant_blocks(part: Record) -> Iterator[Table | Record]:
    yield {"heading": part["data"]["variant"] or "Results", "variant": part["data"]["variant"]}
    yield {"paragraph": describe_data(part["data"])}
    yield from result_tables.build_score_tables(part["kshot"])
    if plotted := _select_plotted_records(part["kshot"]):
        yield {
            "title": "Accuracy and log-likelihood against shots",
            "caption": "Bars are 95% intervals; the right axis ends slightly below a uniform prediction.",
            "figure": figures.plot_scores(plotted),
        }
        yield {
            "title": "Calibration",
            "caption": "Above the diagonal is underconfident. Bins with under 0.5% of the queries are omitted.",
            "figure": figures.plot_calibration(plotted),
        }
    yield from result_tables.build_comparison_tables(part["kshot"])
    yield from result_tables.build_scale_tables(part["kshot"])
    yield from result_tables.build_prior_tables(part["concept"])
    yield from result_tables.build_diagnostic_tables(part["kshot"])
    for analysis in part["analyses"]:
        if "rows" in analysis:
            yield result_tables.build_analysis_table(analysis)
        if "plot" in analysis:
            figure = figures.plot_analysis(analysis["plot"])
            yield {"title": analysis["title"], "caption": analysis["caption"], "figure": figure}


def _build_blocks(results: Record) -> Iterator[Table | Record]:
    yield {"heading": "Findings", "variant": ""}
    if claims := check_claims(results):
        caption = "A gain is reproduced if its 95% interval is above zero. Calibrated means an ECE of at most 5%."
        yield Table("The thesis and this run", caption, ["Claim", "Thesis", "This run", "Verdict"], claims)
    # The findings start with the same claims, as sentences.
    yield from ({"paragraph": sentence} for sentence in results["findings"][len(claims) :])
    if by_factor := figures.group_by_factor(results["kshot"]):
        yield {
            "title": "Confidence minus accuracy",
            "caption": "Each panel varies one factor. Zero is calibrated on average, and negative is underconfident.",
            "figure": figures.plot_factors(by_factor),
        }
    yield from result_tables.build_variant_tables(results["kshot"])
    for part in split_by_variant(results):
        yield from _build_variant_blocks(part)
    yield {"heading": "The run", "variant": ""}
    yield from result_tables.build_key_tables(results["kshot"])
    for title, key in (("Config", "config"), ("Versions", "versions"), ("Seconds per stage", "seconds")):
        yield {"title": title, "details": json.dumps(results[key], indent=2)}


def _export_blocks(blocks: list[Table | Record], workdir: Path, warning: str) -> list[str]:
    """Write each table and figure to files and return their names. Each figure block gains its `image`."""
    filenames: list[str] = []
    variant = ""

    def allocate_path(directory: str, title: str, extension: str) -> Path:
        stem = f"{directory}/{slugify(variant, title)}"
        suffixes = ("", *(f"-{number}" for number in range(2, len(filenames) + 2)))
        candidates = (f"{stem}{suffix}.{extension}" for suffix in suffixes)
        filenames.append(next(name for name in candidates if name not in filenames))
        return workdir / filenames[-1]

    for block in blocks:
        if isinstance(block, Table):
            write_text(allocate_path("tables", block.title, "csv"), format_csv(block))
            latex = format_latex(block._replace(caption=f"{warning} {block.caption}".strip()))
            write_text(allocate_path("tables", block.title, "tex"), latex)
        elif "figure" in block:
            if warning:
                block["figure"].suptitle(warning, fontsize=9)
            block["image"] = figures.to_data_uri(block["figure"])
            block["figure"].set_layout_engine("none")  # The PDF reuses the layout that the SVG computed.
            with atomic_write(allocate_path("figures", block["title"], "pdf")) as file:
                figures.write_pdf(block.pop("figure"), file)
        else:
            variant = block.get("variant", variant)
    return filenames


def _list_previous_exports(workdir: Path) -> list[Path]:
    """Return the table and figure files that the previous run in `workdir` wrote."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        filenames = json.loads((workdir / "results.json").read_bytes())["files"]
        paths = (*workdir.glob("tables/*"), *workdir.glob("figures/*"))
        return [path for path in paths if path.relative_to(workdir).as_posix() in filenames]
    return []


def format_results_json(results: Record) -> str:
    """Format results as strict JSON with one record per line. An infinite R-hat becomes null."""
    strict = json.loads(json.dumps(results), parse_constant=lambda _: None)
    lines = [
        f' "{key}": [\n' + ",\n".join(f"  {json.dumps(record)}" for record in value) + "\n ]"
        if isinstance(value, list)
        else f' "{key}": {json.dumps(value)}'
        for key, value in strict.items()
    ]
    return "{\n" + ",\n".join(lines) + "\n}\n"


def write_results(results: Record, workdir: Path) -> None:
    """Write `report.html`, `results.json`, `tables/` and `figures/`, and delete the previous run's stale exports."""
    config = results["config"]
    blocks = list(_build_blocks(results))
    filenames = _export_blocks(blocks, workdir, SMOKE_WARNING if config["smoke"] else "")
    write_page(workdir / "report.html", config["title"] or config["name"], blocks)
    for path in set(_list_previous_exports(workdir)) - {workdir / name for name in filenames}:
        path.unlink()
    write_text(workdir / "results.json", format_results_json(results | {"files": filenames}))


def _wrap_paragraph(text: str, bullet: str = "") -> str:
    text = escape_control_characters(text)
    return textwrap.fill(text, _TERMINAL_WIDTH, initial_indent=bullet, subsequent_indent=" " * len(bullet))


def format_terminal_summary(results: Record) -> str:
    """Format the findings and the main tables as text."""
    sections = ["\n".join(["Findings", *(_wrap_paragraph(sentence, "- ") for sentence in results["findings"])])]
    for part in split_by_variant(results):
        label = part["data"]["variant"]
        sections.append(_wrap_paragraph((f"== {label} == " if label else "") + describe_data(part["data"])))
        tables = [
            *result_tables.build_score_tables(part["kshot"]),
            *result_tables.build_comparison_tables(part["kshot"], custom_only=True),
            *result_tables.build_prior_tables(part["concept"]),
            *result_tables.build_diagnostic_tables(part["kshot"]),
            *(result_tables.build_analysis_table(analysis) for analysis in part["analyses"] if "rows" in analysis),
        ]
        sections += [f"{t._replace(columns=t.wrap_headers()).text()}\n{_wrap_paragraph(t.caption)}" for t in tables]
    if results["config"]["smoke"]:
        sections.append(SMOKE_WARNING)
    return "\n\n".join(sections)
