"""Renders docs/commands.md from the parsers of the `kshot` command. argparse has no public way to list arguments."""

import argparse

from kshot_jax.cli.main import build_parser
from tools.manual.markdown import format_code, format_header, format_table, join_blocks

INTRODUCTION = """\
`kshot COMMAND --help` prints the same text. The exit status is 0 on success and 2 on an error. It is 1 if a command
finished but skipped unreadable images, or if an undo left files behind. [Input files](input-files.md) describes the
collections and label tables that the commands read."""


def list_parsers() -> dict[str, argparse.ArgumentParser]:
    """Return each subcommand's parser by name."""
    return next(action for action in build_parser()._actions if isinstance(action, argparse._SubParsersAction)).choices


def _format_argument(action: argparse.Action, flags: list[str]) -> str:
    metavar = action.metavar or ("|".join(action.choices) if action.choices else action.dest.upper())
    values = " ".join(metavar) if isinstance(metavar, tuple) else metavar
    patterns: dict[object, str] = {0: "", "?": "[{}]", "*": "[{}...]", "+": "{}..."}
    return f"{', '.join(flags)} {patterns.get(action.nargs, '{}').format(values)}".strip()


def _format_command(name: str, parser: argparse.ArgumentParser) -> str:
    actions = [action for action in parser._actions if action.dest != "help" and action.help != argparse.SUPPRESS]
    actions.sort(key=lambda action: bool(action.option_strings))
    usage = [
        _format_argument(action, list(action.option_strings[:1]))
        for action in actions
        if action.required or not action.option_strings
    ]
    rows = [
        [f"`{_format_argument(action, list(action.option_strings))}`", (action.help or "") % vars(action)]
        for action in actions
    ]
    synopsis = format_code(" ".join(["kshot", name, *usage, "[OPTIONS]"]))
    table = format_table(["Argument", "Meaning"], rows)
    return join_blocks([f"## {name}", parser.description or "", synopsis, table, parser.epilog or ""])


def render_page() -> str:
    """Return the text of docs/commands.md."""
    parsers = list_parsers()
    index = format_table(["Command", "Purpose"], [[f"[`{n}`](#{n})", p.description] for n, p in parsers.items()])
    header = format_header("Command reference", "the parsers in kshot_jax/cli")
    return join_blocks([header, INTRODUCTION, index, *map(_format_command, parsers, parsers.values())]) + "\n"
