"""The `kshot` command. No numerical library is imported until the arguments are valid."""

import argparse
import importlib
from collections.abc import Sequence
from pathlib import Path

from kshot_jax import __version__
from kshot_jax.cli.arguments import Commands
from kshot_jax.errors import exit_on_error

# Each module has a function `register(commands)`. The help lists the commands in this order.
_COMMAND_MODULES = [
    "label",
    "suggest",
    "search",
    "fit",
    "add",
    "check",
    "predict",
    "sort",
    "audit",
    "count",
    "evaluate",
    "prior",
    "embed",
    "export",
    "info",
]


def build_parser() -> argparse.ArgumentParser:
    """Return the parser of all commands."""
    parser = argparse.ArgumentParser("kshot", description="Learn classes from a few photos each, and label new photos.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = Commands(parser)
    for module in _COMMAND_MODULES:
        importlib.import_module(f"kshot_jax.cli.{module}").register(commands)
    return parser


def parse_arguments(arguments: Sequence[str] | None) -> argparse.Namespace:
    """Parse `arguments`, or else the process's."""
    parser = build_parser()
    parsed, remaining = parser.parse_known_args(arguments)
    # argparse ends a list of paths at the first option, as in `kshot add shop.kshot --label tea a.jpg`.
    if remaining and (parsed.path_list is None or any(item.startswith("-") for item in remaining)):
        parser.error(f"unrecognized arguments: {' '.join(remaining)}")
    if remaining:
        getattr(parsed, parsed.path_list).extend(map(Path, remaining))
    return parsed


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status."""
    parsed = parse_arguments(arguments)
    with exit_on_error():
        from kshot_jax.runtime import configure_process

        configure_process()
        return parsed.run(parsed)
