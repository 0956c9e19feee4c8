"""Loads user-defined methods and priors from the Python files in the config's `include` field."""

import functools
import re
import sys
import traceback
import types
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from kshot_jax.errors import InputError
from kshot_jax.evaluation.custom_methods import Learner, is_method
from kshot_jax.io.paths import compute_hash
from kshot_jax.priors.family import Family


class Plugins(NamedTuple):
    """The `METHODS` and `FAMILIES` of the included files."""

    methods: dict[str, object]
    families: dict[str, Family]


def _list_plugin_paths(config: ConfigDict) -> list[Path]:
    return [Path(name).expanduser().resolve() for name in config.include]


@contextmanager
def wrap_plugin_errors(config: ConfigDict, default_prefix: str = "") -> Iterator[None]:
    """Convert an exception from an included file to a one-line `InputError` with its file and line.

    Other exceptions propagate unchanged, unless `default_prefix` is given to stand for their location.
    """
    try:
        yield
    except Exception as error:
        frames = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
        if isinstance(error, SyntaxError):
            frames.append((error.filename or "", error.lineno))
        paths = _list_plugin_paths(config)
        locations = [f"{Path(filename).name}, line {line}" for filename, line in frames if Path(filename) in paths]
        if not locations and (isinstance(error, InputError) or not default_prefix):
            raise
        prefix = locations[-1] if locations else default_prefix
        cause = str(error).partition("\n")[0]
        raise InputError(f"{prefix}: {type(error).__name__}: {cause}") from error


def _get_registry(module: types.ModuleType, name: str, path: Path) -> dict[str, Any]:
    registry = getattr(module, name, {})
    if not isinstance(registry, Mapping) or not all(re.fullmatch(r"\w[\w.+-]*", str(key)) for key in registry):
        raise InputError(f"{name} in {path.name} must be a dictionary whose keys are names such as 'my_method'.")
    return {str(key): value for key, value in registry.items()}


@functools.cache
def _execute_plugin(path: Path, source: bytes) -> Plugins:
    module = types.ModuleType(f"kshot_included_{compute_hash(str(path))}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    sys.path.append(str(path.parent))  # Like a script, the file can import modules from its own directory.
    exec(compile(source, path, "exec"), module.__dict__)
    plugins = Plugins(_get_registry(module, "METHODS", path), _get_registry(module, "FAMILIES", path))
    if not any(plugins):
        raise InputError(f"{path.name} defines neither METHODS nor FAMILIES; docs/experiments.md has an example.")
    for key, method in plugins.methods.items():
        if not (isinstance(method, Learner) or is_method(method)):
            raise InputError(
                f"METHODS['{key}'] must be a function, a Learner or a classifier with predict_proba, "
                f"got {type(method).__name__}."
            )
    for key, family in plugins.families.items():
        if not isinstance(family, Family):
            raise InputError(f"FAMILIES['{key}'] must be a Family, got {type(family).__name__}.")
    return plugins


def load_plugins(config: ConfigDict) -> Plugins:
    """Return the methods and families of all included files. A file runs again only if its content changes."""
    merged = Plugins({}, {})
    for path in _list_plugin_paths(config):
        if not path.is_file():
            raise InputError(f"include names {path}, which is not a file.")
        with wrap_plugin_errors(config):
            plugins = _execute_plugin(path, path.read_bytes())
        names = [*merged.methods, *merged.families, *plugins.methods, *plugins.families]
        if duplicates := [name for name in names if names.count(name) > 1]:
            raise InputError(f"The included files define '{duplicates[0]}' twice.")
        merged = Plugins(merged.methods | plugins.methods, merged.families | plugins.families)
    return merged
