"""Messages, and progress bars that stay silent for short jobs."""

import sys
from collections.abc import Callable, Iterable
from typing import Never

from tqdm import tqdm

from kshot_jax.errors import escape_control_characters

type Notify = Callable[[str], None]


def log_message(message: str) -> None:
    """Print `message` to standard error, above any progress bar."""
    tqdm.write(escape_control_characters(message), file=sys.stderr)


def format_list(items: Iterable[object], limit: int = 10) -> str:
    """Join the first `limit` items with commas, and count the rest."""
    names = list(map(str, items))
    return ", ".join(names[:limit]) + (f" and {len(names) - limit:,} more" if len(names) > limit else "")


def format_count(number: int, noun: str) -> str:
    """Return `number` followed by `noun` in the singular or the plural."""
    return f"{number:,} {noun}" + ("" if number == 1 else "es" if noun.endswith("s") else "s")


def create_progress_bar(description: str | None, total: int, unit: str, initial: int = 0) -> "tqdm[Never]":
    """Create a bar that appears on a terminal's standard error after two seconds, if it has a `description`."""
    return tqdm(
        desc=description,
        total=total,
        unit=unit,
        initial=initial,
        delay=2,
        mininterval=1,
        leave=False,
        disable=description is None or not (sys.stderr and sys.stderr.isatty()),
    )
