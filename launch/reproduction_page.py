"""Renders docs/reproduction.md and its plots from launch/reproduction.md.jinja and docs/results."""

import json
from pathlib import Path

import jinja2

from kshot_jax.io.atomic import write_text
from kshot_jax.report import claims, figures
from kshot_jax.report.records import get_estimate, split_by_variant
from kshot_jax.report.result_tables import build_analysis_table
from kshot_jax.report.tables import Number

ROOT = Path(__file__).resolve().parents[1]
RESULTS_DIRECTORY = ROOT / "docs/results"
PLOTTED_METHODS = ("learned", "gauss_iso/map/scaled", "gauss_iso/map", "student_t/map", "gmm3_full/map", "logreg_tuned")


def load_results(name):
    """Return the content of docs/results/NAME.json, or None if that preset has not been run."""
    path = RESULTS_DIRECTORY / f"{name}.json"
    return json.loads(path.read_text()) if path.exists() else None


class Variant:
    """The template's view of one variant's records. Accuracies and calibration errors are in percent."""

    def __init__(self, name, label=None):
        parts = split_by_variant(load_results(name))
        part = next(part for part in parts if label in (None, part["data"]["variant"]))
        self.data = part["data"]
        self.scores = {(record["method"], record["shots"]): record for record in part["kshot"]}
        self.priors = {(record["prior"], record["layer"]): record for record in part["concept"]}
        self.analyses = {record["name"]: record for record in part["analyses"]}

    def get_network_accuracy(self):
        return Number(100 * self.data["network_accuracy"])

    def get_percent(self, key, method, shots):
        return Number(100 * self.scores[method, shots][key])

    def get_nll(self, method, shots):
        return Number(self.scores[method, shots]["nll"], ".3f")

    def get_difference(self, method, shots, other=None, key="accuracy", field="versus"):
        """Return `method` minus its reference, or minus `other`, which must have the same reference."""
        format_spec, factor = ("+.1f", 100) if key == "accuracy" else ("+.3f", 1)
        estimate = get_estimate(self.scores[method, shots][field], f"{key}_difference", format_spec, factor)
        return claims.subtract_estimates(estimate, self.get_difference(other, shots, key=key)) if other else estimate

    def get_gain(self, prior, other=None, leaky=False, layer="softmax"):
        """Return the held-out log-probability of `prior` minus that of `other`, or of the isotropic Gaussian."""
        gain = get_estimate(self.priors[prior, layer], "log_prob_thesis_lead" if leaky else "log_prob_lead", "+.1f")
        return claims.subtract_estimates(gain, self.get_gain(other, None, leaky, layer)) if other else gain

    def get_rows(self, analysis):
        return build_analysis_table(self.analyses[analysis]).rows


def render_page():
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(ROOT / "launch"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    return environment.get_template("reproduction.md.jinja").render(
        Variant=Variant,
        Number=Number,
        load_results=load_results,
        check_claims=claims.check_claims,
        verdict=lambda is_reproduced: claims.format_verdict(is_reproduced).capitalize(),
        is_positive=claims.is_positive,
        is_negative=lambda estimate: estimate.value < -(estimate.half_width or 0),
        is_calibrated=lambda ece: ece.value <= 100 * claims.MAX_CALIBRATED_ECE,
    )


def write_page():
    write_text(ROOT / "docs/reproduction.md", render_page())
    records = [
        record for key in PLOTTED_METHODS for record in load_results("multiset")["kshot"] if record["method"] == key
    ]
    plots = {
        "multiset-shots": figures.plot_scores(records),
        "multiset-calibration": figures.plot_calibration(records),
        "calibration-factors": figures.plot_factors(figures.group_by_factor(load_results("calibration")["kshot"])),
    }
    for name, figure in plots.items():
        figure.savefig(ROOT / f"docs/figures/{name}.png", dpi=90)
