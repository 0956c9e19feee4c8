"""Runs a config under every combination of some fields' values, into one results.json and one report.

    python launch/sweep.py 'seed=[0, 1, 2]' 'multiset.set_size=[5, 10]' --config=configs/multiset.py [--dry_run]

Stages that the combinations share are computed once. Other flags are passed to kshot_jax.main.
"""

import ast
import itertools
import sys

from kshot_jax.errors import InputError, exit_on_error
from kshot_jax.main import run_command
from kshot_jax.runtime import configure_process


def parse_axis(argument: str) -> list[tuple[str, object]]:
    """Parse `FIELD=[VALUE, ...]` to (field, value) pairs."""
    name, _, text = argument.partition("=")
    try:
        return [(name, value) for value in ast.literal_eval(text)]
    except (SyntaxError, ValueError, TypeError):
        raise InputError(f"An axis must be FIELD=[VALUE, ...] with Python literals, got {argument!r}.") from None


if __name__ == "__main__":
    with exit_on_error():
        axes = [parse_axis(argument) for argument in sys.argv[1:] if not argument.startswith("-")]
        points = itertools.product(*axes)
        variants = tuple((", ".join(f"{name}={value}" for name, value in point), dict(point)) for point in points)
        configure_process()
        run_command([argument for argument in sys.argv[1:] if argument.startswith("-")], variants)
