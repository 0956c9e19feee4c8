"""Renders docs/configs.md from the docstrings of configs/*.py and the comment above each field's default."""

import ast
import inspect
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from kshot_jax.evaluation.baselines import BASELINES
from kshot_jax.experiment.analyses.catalogue import ANALYSES
from kshot_jax.experiment.config.defaults import default_config
from kshot_jax.experiment.config.settings import CLASSIFIER_METHODS
from kshot_jax.priors.selection import list_families
from tools.manual.markdown import format_code, format_header, format_table, join_blocks

CONFIG_DIRECTORY = Path(__file__).parents[2] / "configs"
INTRODUCTION = """\
A config file lists its differences from the defaults of the [fields](#fields), and `--config.FIELD=VALUE` overrides
both. [Experiments](experiments.md) is the guide."""


def read_field_comments() -> dict[str, str]:
    """Return the comment above each field of `default_config`, by the field's dotted name."""
    source = inspect.getsource(default_config)
    lines = [line.strip() for line in source.splitlines()]

    def visit_fields(node: ast.Dict, prefix: str) -> Iterator[tuple[str, str]]:
        for key, value in zip(node.keys, node.values, strict=True):
            assert isinstance(key, ast.Constant)
            if isinstance(value, ast.Dict):
                yield from visit_fields(value, f"{prefix}{key.value!s}.")
            else:
                comments = itertools.takewhile(lambda line: line.startswith("#"), reversed(lines[: key.lineno - 1]))
                yield f"{prefix}{key.value!s}", " ".join(line.lstrip("# ") for line in reversed(list(comments)))

    return dict(visit_fields(next(node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Dict)), ""))


def _format_default(value: object) -> str:
    items = value if isinstance(value, tuple) else () if value in (None, "") else (value,)
    return ", ".join(f"`{item}`" for item in items)


def _format_config(path: Path) -> str:
    docstring = ast.get_docstring(ast.parse(path.read_text(encoding="utf-8"))) or ""
    docstring = re.sub(r"docs/(\w+\.md)", r"[\1](\1)", docstring)
    blocks = [format_code(text) if text.startswith("python ") else text for text in docstring.split("\n\n")]
    return join_blocks([f"### {path.stem}", *blocks])


def render_page() -> str:
    """Return the text of docs/configs.md."""
    config = default_config()
    fields = [[f"`{name}`", _format_default(config[name]), text] for name, text in read_field_comments().items()]
    # The mixtures differ only in their number of components.
    families = {name: family for name, family in list_families().items() if not re.match(r"gmm(?!3_)\d", name)}
    titles = [[f"`{name}`", item.title] for name, item in (families | CLASSIFIER_METHODS | BASELINES).items()]
    blocks = [
        format_header("Config reference", "configs/*.py and kshot_jax/experiment/config/defaults.py"),
        INTRODUCTION,
        "## Configs",
        *map(_format_config, sorted(CONFIG_DIRECTORY.glob("[!_]*.py"))),
        "## Fields",
        format_table(["Field", "Default", "Meaning"], fields),
        "## Keys",
        f"The analyses are {_format_default(tuple(ANALYSES))}. The priors and methods have these titles in reports.",
        format_table(["Key", "Title"], titles),
    ]
    return join_blocks(blocks) + "\n"
