"""Compares a run on CIFAR-100 with the thesis's findings: its figure, this run's figure and a verdict."""

from collections.abc import Iterator
from typing import NamedTuple

from kshot_jax.report.records import Record, get_estimate, group_records, select_complete_records, split_by_variant
from kshot_jax.report.tables import Number

# The thesis judges calibration from plots. Here a method is calibrated if its ECE is at most this value.
MAX_CALIBRATED_ECE = 0.05
_THESIS_ACCURACY = {1: 0.53, 5: 0.67}  # Section 1.5, with 128 features.
_THESIS_GAUSSIAN_GAINS = {3: 24.7, 4: 81.4}  # By chapter: Gauss (integr. prior) over Gauss (iso), Tables 3.2 and 4.1.
_THESIS_MIXTURE_GAINS = {"gmm3_full": 112.5, "gmm10_full": 132.8}  # Table 4.1.


class Claim(NamedTuple):
    """One finding of the thesis, checked against a run."""

    statement: str
    published: str
    measured: str
    verdict: str


def subtract_estimates(first: Number, second: Number) -> Number:
    """Subtract two paired differences from one reference. The summed half-widths bound the true half-width."""
    half_width = (first.half_width or 0) + (second.half_width or 0)
    return Number(first.value - second.value, first.format_spec, half_width or None)


def is_positive(estimate: Number) -> bool:
    """Return whether the whole 95% interval lies above zero."""
    return estimate.value > (estimate.half_width or 0)


def format_verdict(is_reproduced: bool) -> str:
    """Return the verdict on a claim."""
    return "reproduced" if is_reproduced else "not reproduced"


def _check_held_out_claims(records: list[Record], chapter: int) -> Iterator[Claim]:
    priors = {record["prior"]: record for record in records}
    if "student_t" not in priors or records[0]["prior"] != "gauss_iso":
        return
    gain = get_estimate(priors["student_t"], "log_prob_lead", "+.1f")
    yield Claim(
        "A full covariance predicts held-out weights better than one variance",
        f"{_THESIS_GAUSSIAN_GAINS[chapter]:+.1f} nats",
        f"{gain} nats",
        format_verdict(is_positive(gain)),
    )
    mixtures = [name for name in _THESIS_MIXTURE_GAINS if name in priors]
    if chapter == 4 and mixtures:
        name = mixtures[-1]
        leak_free, leaky = (
            subtract_estimates(get_estimate(priors[name], key, "+.1f"), get_estimate(priors["student_t"], key))
            for key in ("log_prob_lead", "log_prob_thesis_lead")
        )
        needs_leak = is_positive(leaky) and not is_positive(leak_free)
        yield Claim(
            f"A mixture, {priors[name]['title']}, predicts them better than one Gaussian",
            f"{_THESIS_MIXTURE_GAINS[name] - _THESIS_GAUSSIAN_GAINS[4]:+.1f} nats",
            f"{leaky} nats by the thesis's protocol, which leaks held-out classes, and {leak_free} without the leak",
            "reproduced only with the leak" if needs_leak else format_verdict(is_positive(leak_free)),
        )


def _format_ece_range(records: list[Record]) -> str:
    errors = sorted(record["ece"] for record in records)
    return " to ".join(dict.fromkeys(f"{error:.0%}" for error in (errors[0], errors[-1])))


def _check_calibration_claim(
    statement: str, records: list[Record], prefixes: tuple[str, ...], expects_calibrated: bool
) -> Iterator[Claim]:
    by_kind = group_records((record for record in records if record["method"].startswith(prefixes)), "kind")
    if fitted := by_kind.get("prior"):
        is_calibrated = max(record["ece"] for record in fitted) <= MAX_CALIBRATED_ECE
        is_underconfident = all(r["accuracy"] - r["confidence"] > MAX_CALIBRATED_ECE for r in fitted)
        measured = f"a calibration error of {_format_ece_range(fitted)} as fitted"
        if tuned := by_kind.get("scaled prior"):
            measured += f", and of {_format_ece_range(tuned)} once the prior's scale is tuned"
        verdict = format_verdict(is_calibrated if expects_calibrated else is_underconfident)
        yield Claim(statement, "shown in a plot, with no number", measured, verdict)


def _check_episode_claims(records: list[Record], chapter: int) -> Iterator[Claim]:
    records = [r for r in select_complete_records(records) if r["shots"] in _THESIS_ACCURACY and not r["own"]]
    if fitted := group_records(group_records(records, "kind").get("prior", []), "shots"):
        best = {shots: max(group, key=lambda record: record["accuracy"]) for shots, group in fitted.items()}
        yield Claim(
            f"The best prior's {' and '.join(f'{shots}-shot' for shots in best)} accuracy on 5 new classes",
            " and ".join(f"{_THESIS_ACCURACY[shots]:.0%}" for shots in best),
            " and ".join(f"{record['accuracy']:.1%}" for record in best.values()) + ", with another network and split",
            "reached" if all(r["accuracy"] >= _THESIS_ACCURACY[shots] for shots, r in best.items()) else "not reached",
        )
    if chapter == 3:
        yield from _check_calibration_claim(
            "The Gaussian priors are calibrated", records, ("gauss_map", "student_t"), True
        )
    else:
        yield from _check_calibration_claim(
            "The Gaussian priors are underconfident", records, ("gauss_", "student_t"), False
        )
        yield from _check_calibration_claim("The mixtures are calibrated", records, ("gmm",), True)


def check_claims(results: Record) -> list[Claim]:
    """Check the first variant of the configs `general` and `multiset`, unless they ran on other data or tasks."""
    config = results["config"]
    part = next(split_by_variant(results))
    chapter = {"general": 3, "multiset": 4}.get(config["name"].partition("-")[0])
    is_cifar = part["data"]["source"] in ("cifar100", "cifar100-features")
    if not chapter or not is_cifar or config["multiset"]["hidden"] or config["smoke"]:
        return []
    is_same_task = config["kshot"]["ways"] == 5 and config["kshot"]["classes"] == "new"
    episode_claims = _check_episode_claims(part["kshot"] if is_same_task else [], chapter)
    return [*episode_claims, *_check_held_out_claims(part["concept"], chapter)]


def format_claim(claim: Claim) -> str:
    """Format a claim as sentences."""
    return f"{claim.statement}. Thesis: {claim.published}. This run: {claim.measured}. Verdict: {claim.verdict}."
