"""Parses the command line, and reports every mistake as a one-line error."""

import importlib.resources
import re
import runpy
from collections.abc import Sequence
from pathlib import Path

from absl import flags
from ml_collections import ConfigDict, config_flags

from kshot_jax.errors import InputError
from kshot_jax.experiment.config.defaults import PACKAGED_SOURCE
from kshot_jax.experiment.config.settings import check_field_name

USAGE = "python -m kshot_jax.main --config=configs/NAME.py[:paper|:smoke] [--workdir=DIR] [--config.FIELD=VALUE ...]"


def _resolve_config_path(name: str) -> Path:
    """Resolve a path, or the name of a packaged config."""
    path = Path(name)
    if path.is_file():
        return path
    directory = Path(str(importlib.resources.files("kshot_jax.configs")))
    packaged_path = directory / f"{path.stem}.py"
    if path.parent not in (Path(), Path("configs")) or not packaged_path.is_file():
        names = ", ".join(sorted(file.stem for file in directory.glob("[a-z]*.py")))
        raise InputError(f"--config must be a file or one of {names}, got '{name}'.")
    return packaged_path


def _load_config(value: str) -> ConfigDict:
    """Call `get_config` of `NAME[:preset]`. `DEFINE_config_file` needs a loader method that Python 3.15 removed."""
    name, *preset = re.split(r":([\w-]+)$", value)[:2]
    return runpy.run_path(str(_resolve_config_path(name)), run_name="kshot_config")["get_config"](*preset)


def _parse_with_absl(config_name: str, arguments: Sequence[str]) -> tuple[flags.FlagValues, list[str]]:
    """Return the flags and the positional arguments."""
    values = flags.FlagValues()
    flags.DEFINE_string("workdir", None, "The directory for results and cached stages.", flag_values=values)
    flags.DEFINE_boolean("dry_run", False, "Validate the config and print it.", flag_values=values)
    flags.DEFINE_boolean("distributed", False, "Join the other processes of a job.", flag_values=values)
    try:
        config_flags.DEFINE_config_dict(
            "config", _load_config(config_name), flag_values=values, sys_argv=list(arguments)
        )
        return values, values(["main", *arguments])[1:]
    except InputError:
        raise
    except Exception as error:  # A config is the user's Python code, and may raise anything.
        cause = next((e for e in (error.__cause__, error.__context__) if isinstance(e, InputError)), error)
        raise InputError(" ".join(str(cause).split())) from error


def parse_flags(arguments: Sequence[str]) -> flags.FlagValues:
    """Return the flags `config`, `workdir`, `dry_run` and `distributed`."""
    # `--flag value` is normalized to `--flag=value`.
    normalized: list[str] = []
    for argument in arguments:
        if normalized and re.fullmatch(r"--(config[\w.]*|workdir)", normalized[-1]) and not argument.startswith("--"):
            normalized[-1] += f"={argument}"
        else:
            normalized.append(argument)
    names = [argument.removeprefix("--config=") for argument in normalized if argument.startswith("--config=")]
    if len(names) != 1:
        raise InputError(f"Expected one --config, got {len(names)}. Usage: {USAGE}")
    original: ConfigDict = _parse_with_absl(names[0], [])[0].config
    other_arguments = [argument for argument in normalized if not argument.startswith("--config=")]
    for argument in other_arguments:
        if override := re.match(r"--(?:no)?config\.([^=]*)", argument):
            check_field_name(original, override[1])
    values, positional = _parse_with_absl(names[0], other_arguments)
    if positional:
        raise InputError(f"Unexpected argument '{positional[0]}'; an override looks like --config.kshot.episodes=100.")
    source = values.config.data.source
    for section in ("network", "top", "finetune"):
        if (source == PACKAGED_SOURCE or Path(source).is_file()) and values.config[section] != original[section]:
            raise InputError(
                f"{source} holds features, so {section}.* cannot apply; add --config.data.source=cifar100."
            )
    return values
