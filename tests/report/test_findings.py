import json
from pathlib import Path

import pytest

from kshot_jax.report.claims import check_claims
from kshot_jax.report.findings import list_findings
from kshot_jax.report.results import format_terminal_summary, write_results


def make_record(method, accuracy, nll, difference=None, **fields):
    record = {"variant": "", "method": method, "title": method, "kind": "baseline", "own": False, "ways": 5, "shots": 1}
    record |= {"episodes": 10, "unconverged": 0, "accuracy": accuracy, "nll": nll, "confidence": 0.5}
    if difference is not None:
        record["versus"] = {"method": "b", "accuracy_difference": difference, "accuracy_difference_ci95": 0.01}
    return record | fields


def join_findings(*records):
    data = {"variant": "", "source": "mine.npz"}
    results = {"config": {"smoke": False, "name": "multiset"}, "data": [data], "concept": [], "analyses": []}
    return " ".join(list_findings(results | {"kshot": records}))


@pytest.fixture
def main_results():
    return json.loads((Path(__file__).parents[2] / "docs/results/multiset.json").read_text())


@pytest.mark.parametrize(
    ("difference", "expected"),
    [(0.05, "is 5.0 ± 1.0 points ahead of 'b'"), (-0.05, "is 5.0 ± 1.0 points behind"), (0.005, "does not differ")],
)
def test_list_findings_follows_the_paired_interval(difference, expected):
    custom = make_record("a", 0.6 + difference, 1, difference, own=True)
    assert expected in join_findings(custom, make_record("b", 0.6, 0.9))


def test_list_findings_names_the_best_methods_and_the_failures():
    text = join_findings(make_record("a", 0.7, 1, 0.1, unconverged=3), make_record("b", 0.6, 0.9))
    assert "'a' is the most accurate, with 70.0%" in text
    assert "'b' has the lowest NLL" in text
    assert "3 of 20 fits did not converge" in text
    assert "Thesis" not in text


def test_check_claims_derives_each_verdict_from_the_records(main_results):
    verdicts = [claim.verdict for claim in check_claims(main_results)]
    assert verdicts == ["reached", "reproduced", "not reproduced", "reproduced", "reproduced only with the leak"]
    for record in main_results["kshot"]:
        record |= {"accuracy": 0.5, "confidence": 0.5, "ece": 0.01}
    for record in main_results["concept"]:
        record["log_prob_lead"] = 50 if record["prior"] == "gmm3_full" else 0
    verdicts = [claim.verdict for claim in check_claims(main_results)]
    assert verdicts == ["not reached", "not reproduced", "reproduced", "not reproduced", "reproduced"]


def test_summary_and_report_open_with_the_claims(tmp_path, main_results):
    main_results["findings"] = list_findings(main_results)
    opening = " ".join(format_terminal_summary(main_results).splitlines()[:3])
    assert "Thesis: 53% and 67%. This run:" in opening
    assert "Verdict: reached" in " ".join(opening.split())
    write_results(main_results | {"analyses": []}, tmp_path)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert page.index("<th>Verdict</th>") < page.index("<p>")
