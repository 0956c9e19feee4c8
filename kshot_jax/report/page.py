"""Renders a self-contained HTML page."""

from collections.abc import Iterable, Mapping

import jinja2

from kshot_jax.io.atomic import write_text
from kshot_jax.io.paths import PathLike
from kshot_jax.report.tables import Table


def write_page(path: PathLike, title: str, blocks: Iterable[Table | Mapping[str, object]]) -> None:
    """Write tables and blocks with a `heading`, `paragraph`, `details`, `cards` or `image` key; text is escaped."""
    loader = jinja2.PackageLoader("kshot_jax.report")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    write_text(path, environment.get_template("page.html").render(title=title, blocks=blocks))
