"""The manual's links and commands, its generators, and the stored results."""

import re
import shlex
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

import kshot_jax as ks
from kshot_jax.cli.main import parse_arguments
from kshot_jax.experiment.config.defaults import default_config
from kshot_jax.experiment.config.settings import list_field_names
from kshot_jax.report.tables import Number, Table

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", "CHANGELOG.md", *sorted(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md"))]
GENERATED_PAGES = ["docs/api.md", "docs/commands.md", "docs/configs.md", "docs/benchmarks.md", "README.md"]


def read_page(page):
    return (ROOT / page).read_text(encoding="utf-8")


@pytest.mark.parametrize("page", GENERATED_PAGES)
def test_generated_page_is_current(page):
    expected = import_module("tools.manual.__main__").RENDERERS[page]()
    assert read_page(page) == expected, "Run `python -m tools.manual`."


@pytest.mark.parametrize("page", PAGES)
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", read_page(page)):
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", read_page(target), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_readme_links_to_every_page():
    assert [page for page in PAGES[1:] if f"({page})" not in read_page("README.md")] == []


def test_documented_commands_parse(read_blocks):
    blocks = [block for page in PAGES if page != "docs/commands.md" for block in read_blocks(page, "")]
    commands = [shlex.split(line, comments=True)[1:] for line in re.findall(r"^kshot .*", "".join(blocks), re.M)]
    assert len(commands) > 20
    for arguments in commands:
        assert parse_arguments(arguments).command == arguments[0]


def test_every_config_field_has_a_comment():
    comments = import_module("tools.manual.configs").read_field_comments()
    assert [name for name in list_field_names(default_config()) if not comments.get(name)] == []


def test_api_page_has_every_public_name():
    headings = re.findall(r"^### (\w+)", import_module("tools.manual.api").render_page(), re.M)
    assert set(ks.__all__) <= set(headings)


def test_format_docstring_converts_fields_and_examples():
    def add(x):
        """Add one.

        Parameters
        ----------
        x : int
            A number
            on two lines.
        y

        Examples
        --------
        >>> add(1)
        """

    blocks = import_module("tools.manual.api").format_docstring(add).split("\n\n")
    fields = "- `x` (int): A number on two lines.\n- `y`"
    assert blocks == ["Add one.", "**Parameters**", fields, "**Examples**", "```pycon\n>>> add(1)\n```"]


@pytest.fixture
def results(monkeypatch, tmp_path):
    monkeypatch.setenv("KSHOT_BENCHMARK_RESULTS", str(tmp_path))
    return import_module("benchmarks.results")


def test_save_table_keeps_other_tables_and_unrounded_values(results, tmp_path):
    results.save_table("new", "first", Table("First", "A caption.", ["a|b"], [[Number(1 / 3, ".1%", 0.01)]]))
    for value in (1, 2):
        results.save_table("new", "second", Table("Second", "", ["n"], [[np.int64(value)]]), command="run it")
    tables = results.load_tables("new")
    assert [stored.table.rows for stored in tables.values()] == [[[Number(1 / 3, ".1%", 0.01)]], [[2]]]
    page = import_module("tools.manual.benchmarks").render_page(tmp_path)
    assert page.count("### First\n\nA caption.\n\n| a\\|b |\n|---|\n| 33.3% ± 1.0% |") == 1
    assert f"`run it` on {results.describe_hardware()}, version {ks.__version__}." in page


def test_save_table_merges_rows_only_of_one_version(results):
    def save_row(row, version):
        results.save_table("new", "key", Table("", "", ["name", "n"], [row]), version=version, merge_rows=True)
        return results.load_tables("new")["key"].table.rows

    save_row(["a", 1], "1")
    assert save_row(["b", 2], "1") == [["a", 1], ["b", 2]]
    assert save_row(["a", 3], "1") == [["a", 3], ["b", 2]]
    assert save_row(["a", 4], "2") == [["a", 4]]


def test_describe_command_omits_directories_outside_the_repository(results, monkeypatch):
    monkeypatch.setattr("sys.orig_argv", ["python3", str(ROOT / "benchmarks/a.py"), "/data/x.npz", "--plot=/a/b.png"])
    assert results.describe_command() == "python benchmarks/a.py x.npz --plot=b.png"
