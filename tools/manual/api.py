"""Renders docs/api.md from the NumPy-style docstrings of the public names."""

import functools
import inspect
import pkgutil
import re
import sys
import textwrap
from collections.abc import Iterator
from typing import Any

import kshot_jax as ks
from tools.manual.markdown import format_code, format_header, format_table, join_blocks

# A public name belongs to the first section that lists a prefix of its module's path.
SECTIONS = {
    "Collections": ("collection",),
    "Photos and stored files": ("photos", "backbones", "io"),
    "Embeddings": ("estimator", "api", "discriminant"),
    "Priors and inference": ("priors", "inference", "softmax"),
    "Episodes": ("data", "evaluation"),
    "Errors and other names": ("",),
}
DOCUMENTED_PATHS = ("kshot_jax.priors.base.float32", "kshot_jax.priors.family.Rows")
# Types that only other result types mention.
NESTED_RESULT_TYPES = ("kshot_jax.photos.prediction.PredictionRecord", "kshot_jax.photos.label_noise.Suspect")
INTRODUCTION = """\
The names below are those of `import kshot_jax as ks`, which changes no JAX setting. Bad input raises
`ks.InputError`, a `ValueError`. In shapes, `n` is the number of examples and `d` the number of features.
The guides have examples: [collections](collections.md#in-python),
[photos](photos.md#in-python), [embeddings](python.md) and [priors](priors.md)."""
_FIELD_SECTIONS = ("Parameters", "Attributes", "Returns", "Yields", "Raises", "Warns")


def split_docstring(target: Any) -> dict[str, str]:
    """Return the docstring's sections by title. The summary and the description have the empty title."""
    parts = ["", *re.split(r"^(\w[\w ]*)\n-{3,}\n", inspect.getdoc(target) or "", flags=re.M)]
    return {title: text.strip() for title, text in zip(parts[::2], parts[1::2], strict=True)}


def _format_fields(text: str) -> str:
    items = []
    for header, description in re.findall(r"^(\S.*)((?:\n(?: .*)?$)*)", text, re.M):
        name, _, kind = header.partition(" : ")
        label = f"`{name}`" + (f" ({kind})" if kind else "")
        items.append(f"- {label}: {' '.join(description.split())}" if description.strip() else f"- {label}")
    return "\n".join(items)


def format_docstring(target: Any) -> str:
    """Convert the docstring of `target` to Markdown."""
    blocks = []
    for title, text in split_docstring(target).items():
        blocks.append(title and f"**{title}**")
        if title in _FIELD_SECTIONS:
            blocks.append(_format_fields(text))
        else:
            blocks.append(format_code(text, "pycon") if title == "Examples" else text)
    return join_blocks(blocks)


class _Source(str):
    """A default value that a signature shows without quotes."""

    __repr__ = str.__str__


def format_signature(name: str, target: Any) -> str:
    """Format a call signature without annotations, whose text differs between Python versions."""
    parameters = []
    for parameter in inspect.signature(target).parameters.values():
        default = parameter.default
        if inspect.isfunction(default):
            default = _Source(default.__name__)
        if parameter.name != "self":
            parameters.append(parameter.replace(annotation=parameter.empty, default=default))
    return format_code(textwrap.fill(f"{name}{inspect.Signature(parameters)}", 100, subsequent_indent="    "))


def _format_members(cls: type) -> Iterator[str]:
    members = {name: member for name, member in vars(cls).items() if not name.startswith("_")}
    properties = [
        f"- `{name}`: {' '.join(split_docstring(member)[''].split())}"
        for name, member in members.items()
        if isinstance(member, property | functools.cached_property) and member.__doc__
    ]
    if properties:
        yield join_blocks(["**Properties**", "\n".join(properties)])
    for name, member in members.items():
        if inspect.isfunction(member) and member.__doc__:
            yield join_blocks([f"#### {cls.__name__}.{name}", format_signature(name, member), format_docstring(member)])


def _format_entry(qualified_name: str, target: Any) -> str:
    blocks = [f"### {qualified_name.rpartition('.')[2]}"]
    if not inspect.isclass(target) or "Parameters" in split_docstring(target):
        blocks.append(format_signature(qualified_name, target))
    blocks.append(format_docstring(target))
    return join_blocks([*blocks, *(_format_members(target) if inspect.isclass(target) else ())])


def _find_section(target: Any) -> str:
    module = target.__module__.removeprefix("kshot_jax.")
    return next(title for title, prefixes in SECTIONS.items() if module.startswith(prefixes))


def _find_result_types(public: dict[str, Any]) -> dict[str, type]:
    """Return the package's classes that a public function's Returns section names, and that are not public."""
    candidates = list(map(pkgutil.resolve_name, NESTED_RESULT_TYPES))
    for target in public.values():
        names = re.findall(r"\w+", split_docstring(target).get("Returns", "").partition("\n")[0])
        candidates += [getattr(sys.modules[target.__module__], name, None) for name in names]
    return {
        cls.__name__: cls
        for cls in candidates
        if inspect.isclass(cls) and cls.__module__.startswith("kshot_jax.") and cls.__name__ not in public
    }


def render_page() -> str:
    """Return the text of docs/api.md."""
    public = {name: getattr(ks, name) for name in sorted(ks.__all__, key=str.lower)}
    sections: dict[str, dict[str, Any]] = {title: {} for title in SECTIONS}
    for name, target in public.items():
        sections[_find_section(target)][f"ks.{name}"] = target
    sections["Errors and other names"] |= {path: pkgutil.resolve_name(path) for path in DOCUMENTED_PATHS}
    sections["Result types"] = dict(sorted(_find_result_types(public).items()))
    index = [
        [title, ", ".join(f"[`{name}`](#{name.rpartition('.')[2].lower()})" for name in entries)]
        for title, entries in sections.items()
    ]
    blocks = [format_header("API reference", "the docstrings"), INTRODUCTION, format_table(["Topic", "Names"], index)]
    for title, entries in sections.items():
        blocks += [f"## {title}", *(_format_entry(name, target) for name, target in entries.items())]
    return join_blocks(blocks) + "\n"
