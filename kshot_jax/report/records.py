"""Queries over the records of `results.json`."""

from collections.abc import Iterable, Iterator
from typing import Any

from kshot_jax.report.tables import Number

type Record = dict[str, Any]  # A JSON object.


def get_estimate(record: Record, key: str, format_spec: str = ".1f", factor: float = 1) -> Number:
    """Return `factor * record[key]`, with the interval under `KEY_ci95` if there is one."""
    half_width = record.get(f"{key}_ci95")
    return Number(factor * record[key], format_spec, None if half_width is None else factor * half_width)


def group_records(records: Iterable[Record], key: str) -> dict[Any, list[Record]]:
    """Group records by their value of `key`, in order of first appearance."""
    groups: dict[Any, list[Record]] = {}
    for record in records:
        groups.setdefault(record[key], []).append(record)
    return groups


def select_complete_records(records: list[Record]) -> list[Record]:
    """Return the records of the methods that ran on all episodes."""
    episode_count = max((record["episodes"] for record in records), default=0)
    return [record for record in records if record["episodes"] == episode_count]


def split_by_variant(results: Record) -> Iterator[Record]:
    """Yield each variant's `data` record with its `concept`, `kshot` and `analyses` records."""
    for data in results["data"]:
        keys = ("concept", "kshot", "analyses")
        yield {"data": data} | {key: group_records(results[key], "variant").get(data["variant"], []) for key in keys}
