"""Describes a run's data and findings in sentences computed from its records."""

from collections.abc import Iterator

from kshot_jax.progress import format_count
from kshot_jax.report.claims import check_claims, format_claim
from kshot_jax.report.records import Record, get_estimate, group_records, select_complete_records, split_by_variant
from kshot_jax.report.tables import Number

SMOKE_WARNING = "This is a smoke run: it shows only that the pipeline works, and its figures mean nothing."


def _format_shots(record: Record) -> str:
    return f"At {format_count(record['shots'], 'shot')}"


def _describe_difference(comparison: Record, titles: dict[str, str]) -> str:
    """Describe a paired difference in accuracy."""
    difference = get_estimate(comparison, "accuracy_difference", "+.1f", 100)
    other = titles[comparison["method"]]
    if difference.half_width is None or abs(difference.value) <= difference.half_width:
        return f"does not differ significantly from '{other}' ({difference} points)"
    size = Number(abs(difference.value), ".1f", difference.half_width)
    return f"is {size} points {'ahead of' if difference.value > 0 else 'behind'} '{other}'"


def _describe_best_method(records: list[Record], titles: dict[str, str]) -> str:
    best = max(records, key=lambda record: record["accuracy"])
    predicate = "is the most accurate, with" if len(records) > 1 else "has an accuracy of"
    text = f"{_format_shots(best)}, '{best['title']}' {predicate} {best['accuracy']:.1%}"
    if "versus" in best:
        text += f", and {_describe_difference(best['versus'], titles)}"
    if len(records) > 1:
        lowest = min(records, key=lambda record: record["nll"])
        text += f". {'It also' if lowest is best else repr(lowest['title'])} has the lowest NLL, {lowest['nll']:.3f}"
    return f"{text}."


def _describe_custom_method(record: Record, titles: dict[str, str]) -> str:
    comparisons = {record[key]["method"]: record[key] for key in ("versus", "versus_best") if key in record}
    differences = " and ".join(_describe_difference(comparison, titles) for comparison in comparisons.values())
    text = (
        f"{_format_shots(record)}, your '{record['title']}' has an accuracy of {record['accuracy']:.1%} and an NLL of "
        f"{record['nll']:.3f}."
    )
    return f"{text} In accuracy it {differences}." if differences else text


def _describe_calibration(records: list[Record]) -> Iterator[str]:
    """Describe the built-in prior with the lowest NLL."""
    priors = {r["method"]: r for r in records if r["kind"] in ("prior", "scaled prior") and not r["own"]}
    if not priors:
        return
    best = min(priors.values(), key=lambda record: record["nll"])
    text = (
        f"{_format_shots(best)}, the papers' prior with the lowest NLL ({best['nll']:.3f}) is '{best['title']}': it is "
        f"{best['confidence']:.0%} confident and {best['accuracy']:.0%} accurate, with an ECE of {best['ece']:.1%}."
    )
    if "scale" in best:
        fitted = priors[best["method"].removesuffix("/scaled")]
        text += (
            f" At the fitted scale, {1 / best['scale']:.2g} of the tuned one, it is {fitted['confidence']:.0%} "
            f"confident, with an ECE of {fitted['ece']:.1%}."
        )
    yield text


def _describe_held_out_scores(records: list[Record]) -> Iterator[str]:
    for layer, group in group_records(records, "layer").items():
        if len(group) > 1:
            best = max(group, key=lambda record: record["log_prob"])
            gain = f", by {get_estimate(best, 'log_prob_lead')} nats per row over '{group[0]['title']}'"
            yield f"'{best['title']}' predicts held-out {layer} weights best{'' if best is group[0] else gain}."


def _describe_convergence(records: list[Record]) -> Iterator[str]:
    if failure_count := sum(record["unconverged"] for record in records):
        worst = max(records, key=lambda record: record["unconverged"] / record["episodes"])
        yield (
            f"{failure_count:,} of {sum(record['episodes'] for record in records):,} fits did not converge, most often "
            f"under '{worst['title']}' ({worst['unconverged']} of {worst['episodes']} {worst['shots']}-shot episodes)."
        )


def _describe_variant(part: Record, is_brief: bool) -> Iterator[str]:
    titles = {record["method"]: record["title"] for record in part["kshot"]}
    by_shots = list(group_records(select_complete_records(part["kshot"]), "shots").values())
    yield from (_describe_custom_method(record, titles) for group in by_shots for record in group if record["own"])
    yield from (_describe_best_method(group, titles) for group in by_shots[: 1 if is_brief else None])
    if by_shots and not is_brief:
        yield from _describe_calibration(by_shots[0])
    if not (by_shots and is_brief):
        yield from _describe_held_out_scores(part["concept"])
    yield from _describe_convergence(part["kshot"])


def list_findings(results: Record) -> list[str]:
    """Return the verdicts on the thesis's claims, then each variant's findings, which are brief if there are many."""
    sentences = [SMOKE_WARNING] if results["config"]["smoke"] else []
    sentences += map(format_claim, check_claims(results))
    for part in split_by_variant(results):
        label = part["data"]["variant"]
        findings = list(_describe_variant(part, is_brief=len(results["data"]) > 2))
        sentences += [f"{label}. {' '.join(findings)}"] if label and findings else findings
    return sentences


def describe_data(data: Record) -> str:
    """Describe a variant's features, class split and base weights."""
    parts = [part for part in ("base", "validation", "new") if data[f"{part}_classes"]]
    counts = ", ".join(f"{len(data[f'{part}_classes'])} {part}" for part in parts)
    text = f"The {data['features']} features are {data['description']}. "
    if not data["source_has_split"]:
        text += f"The split '{data['split']}' has {counts} classes."
    elif data["split"] == "default":
        text += f"The source's own class split is used: {counts} classes."
    else:
        text += f"The source's own class split is overridden by the split '{data['split']}': {counts} classes."
    if "network_accuracy" in data:
        text += f" The network has {data['network_accuracy']:.1%} on the test images of its training classes."
    weights = data.get("weights", {})
    if "variance" in weights:
        text += (
            f" The base weights come from {format_count(weights['sets'], 'set')} of {weights['set_size']} classes, "
            f"trained under a weight decay of variance {weights['variance']:.3g}; their own variance is "
            f"{weights['row_variance']:.3g}."
        )
    if weights.get("unconverged"):
        text += f" {weights['unconverged']} of those fits did not converge."
    if data["skipped_priors"]:
        text += f" Skipped because the data has no superclasses: {', '.join(data['skipped_priors'])}."
    return text
