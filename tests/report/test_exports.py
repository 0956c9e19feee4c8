import io

import pandas as pd
import pytest

from kshot_jax.report.exports import format_csv, format_latex
from kshot_jax.report.tables import Number, Table

ROWS = [["=1+1", Number(1.523456789, "+.1f", 0.2123456789)], [r"[a] & \b", -2], ["007", Number(1e-9)]]
TABLE = Table("A_b", "95% of λ", ["Method", "Gain"], ROWS, frozenset({(0, 1)}))


def test_format_csv_writes_unrounded_numbers_and_keeps_text():
    table = pd.read_csv(io.StringIO(format_csv(TABLE)))
    assert table["Gain"].tolist() == pytest.approx([1.523456789, -2, 1e-9], rel=1e-12)
    assert table["Gain, half of its 95% interval"][0] == pytest.approx(0.2123456789, rel=1e-12)
    assert table["Method"].tolist() == ["'=1+1", r"[a] & \b", "007"]


def test_format_latex_escapes_text_and_sets_numbers_in_math_mode():
    text = format_latex(TABLE)
    assert text.isascii()
    assert r"\caption{A\_b. 95\% of $\lambda$}" in text
    assert r"{[}a] \& \textbackslash{}b & $-2$ \\" in text
    assert r"\boldmath $+1.5 \pm 0.2$" in text


def test_tables_module_imports_no_numerical_library(python):
    code = "import sys, kshot_jax.report.tables; print({'jax', 'matplotlib', 'scipy'} & set(sys.modules))"
    assert python("-c", code).stdout.strip() == "set()"
