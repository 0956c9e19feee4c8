import dataclasses
import itertools

import numpy as np
import pytest
from scipy import stats

from kshot_jax.collection.audit import Audit, draw_sample, plan_audit, score_audit, select_threshold
from kshot_jax.collection.class_counts import estimate_unchecked_counts, fit_count_correction, sum_strata
from kshot_jax.collection.posterior import fit_collection
from kshot_jax.errors import InputError

CLASS_SIZES = [300, 150, 80, 40, 18, 12]


def make_audit(kind, seed=0):
    """Return an audit of a long-tailed collection, and its true classes. The model lacks the last class."""
    rng = np.random.default_rng(0)
    y = rng.permutation(np.repeat(np.arange(6), CLASS_SIZES))
    embedding = np.eye(6)[y] + rng.normal(0, 0.3, (len(y), 6))
    logits = 8 * embedding[:, :5]
    if kind == "bad":  # Overconfident, noisy, and surest of class 0 on the two rarest classes.
        logits += rng.normal(0, 2, logits.shape) + 15 * np.outer(y >= 4, np.eye(5)[0])
        embedding = rng.normal(size=embedding.shape)
    probabilities = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
    confidence = probabilities.max(axis=1)
    if kind == "tied":
        confidence = confidence.round(1)
    label_indices = np.full(len(y), -1)
    rows = draw_sample(label_indices, 100, seed)
    predicted = probabilities.argmax(axis=1)
    return Audit(rows, np.arange(5), probabilities, label_indices, predicted, confidence, y < 0, embedding, seed), y


def get_answers(audit, y):
    return {row: y[row] for row in audit.rows}


@pytest.fixture(scope="module")
def posterior(blobs):
    x, y = blobs(3, 40)
    return fit_collection(x, {row: "abc"[y[row]] for row in range(0, 120, 8)})


def test_plan_audit_draws_unlabelled_rows_uniformly(posterior):
    counts = sum(np.bincount(draw_sample(posterior.label_indices, 20, seed), minlength=120) for seed in range(300))
    assert not counts[::8].any()
    assert stats.chisquare(counts[posterior.label_indices < 0]).pvalue > 0.01


def test_plan_audit_nests_samples_of_one_seed(posterior):
    rows = plan_audit(posterior, 1000, seed=3).rows
    assert sorted(rows) == np.flatnonzero(posterior.label_indices < 0).tolist()
    np.testing.assert_array_equal(plan_audit(posterior, 10, seed=3).rows, rows[:10])


@pytest.mark.parametrize("arguments", [{"sample_size": 0}, {"sample_size": 2.5}, {"seed": -1}, {"posterior": [1]}])
def test_plan_audit_rejects_invalid_arguments(posterior, arguments):
    with pytest.raises(InputError, match=next(iter(arguments))):
        plan_audit(**{"posterior": posterior} | arguments)


@pytest.mark.parametrize(("labels", "message"), [({}, "no class"), ({0: "a", 1: "b", 2: "b"}, "is labelled")])
def test_plan_audit_rejects_a_posterior_without_predictions(labels, message):
    with pytest.raises(InputError, match=message):
        plan_audit(fit_collection(np.eye(3), labels))


def test_score_audit_accepts_only_unlabelled_unchecked_rows(posterior):
    audit = plan_audit(posterior, 30)
    report = score_audit(audit, {row: posterior.classes[posterior.predicted_indices[row]] for row in audit.rows})
    assert set(np.flatnonzero(~report.accepted)) == {*audit.rows, *range(0, 120, 8)}
    assert sum(interval.estimate for interval in report.class_counts.values()) == pytest.approx(120)


def test_score_audit_is_exact_for_a_census(posterior):
    audit = plan_audit(posterior, 1000)
    report = score_audit(audit, {row: "abc"[row // 40] for row in audit.rows})
    assert report.class_counts == dict.fromkeys("abc", (40, 40, 40))
    assert report.accuracy.lower == report.accuracy.upper


def test_select_threshold_matches_benjamini_hochberg():
    rng = np.random.default_rng(0)
    for rate in (0.05, 0.1, 0.3):
        errors = rng.beta(1, 4, 12).round(2)
        scores = rng.random(200).round(2)
        p_values = (1 + (errors >= scores[:, None]).sum(axis=1)) / 61
        threshold, _ = select_threshold(errors, 60, scores, rate)
        np.testing.assert_array_equal(scores >= threshold, stats.false_discovery_control(p_values) <= rate)


def test_select_threshold_bounds_the_error_rate_over_all_samples():
    rng = np.random.default_rng(0)
    samples = [np.isin(np.arange(10), rows) for rows in itertools.combinations(range(10), 4)]
    ratios = []
    for rate in np.repeat([0.2, 0.3, 0.4, 0.6], 6):
        scores = rng.integers(0, 6, 10)  # With ties, as duplicates give.
        is_wrong = rng.random(10) < 0.5
        fractions = []
        for is_sampled in samples:
            threshold, _ = select_threshold(scores[is_sampled & is_wrong], 4, scores[~is_sampled], rate)
            is_accepted = ~is_sampled & (scores >= threshold)
            fractions.append(is_wrong[is_accepted].sum() / max(is_accepted.sum(), 1))
        ratios.append(np.mean(fractions) / rate)
    assert 0.5 < max(ratios) <= 1


@pytest.mark.parametrize("kind", ["good", "bad", "tied"])
def test_score_audit_keeps_its_guarantees_over_repeated_samples(kind):
    frozen, y = make_audit(kind)
    is_wrong = frozen.predicted_indices != y
    wrong_fractions = []
    covered = []
    for seed in range(120):
        audit = dataclasses.replace(frozen, rows=draw_sample(frozen.label_indices, 100, seed))
        # With ties, the person also skips every fifteenth row of the collection.
        answers = {row: y[row] for row in audit.rows if kind != "tied" or row % 15}
        report = score_audit(audit, answers, 0.1)
        wrong_fractions.append(is_wrong[report.accepted].sum() / max(report.accepted.sum(), 1))
        intervals = [report.accuracy, *(report.class_counts[label] for label in range(5))]
        truths = [1 - is_wrong.mean(), *CLASS_SIZES]
        covered.append([lower <= truth <= upper for (_, lower, upper), truth in zip(intervals, truths, strict=False)])
    assert 0.01 < np.mean(wrong_fractions) <= 0.1
    assert np.mean(covered) >= 0.95
    assert np.mean(covered, axis=0).min() >= 0.9  # 95% less 2.5 standard errors of this simulation.


def test_score_audit_gives_the_exact_accuracy_interval():
    audit, y = make_audit("bad")
    accuracy = score_audit(audit, get_answers(audit, y)).accuracy
    correct_count = np.sum(audit.predicted_indices[audit.rows] == y[audit.rows])
    distribution = stats.hypergeom(600, np.arange(601), 100)
    totals = np.flatnonzero(np.minimum(distribution.sf(correct_count - 1), distribution.cdf(correct_count)) > 0.025)
    assert accuracy == pytest.approx((correct_count / 100, totals[0] / 600, totals[-1] / 600))


@pytest.mark.parametrize("missing", [None, "", " ", np.nan])
def test_score_audit_gains_nothing_from_unanswered_errors(missing):
    audit, y = make_audit("good")
    complete = score_audit(audit, get_answers(audit, y))
    partial = score_audit(audit, {r: y[r] if y[r] == audit.predicted_indices[r] else missing for r in audit.rows})
    assert partial.accuracy[:2] == complete.accuracy[:2]
    np.testing.assert_array_equal(partial.accepted, complete.accepted)


def test_score_audit_claims_nothing_without_answers():
    report = score_audit(make_audit("good")[0], {})
    assert report.accuracy == (0, 0, 1)
    assert "100 unanswered rows" in report.format_guarantee()
    assert all(upper - lower > 590 for _, lower, upper in report.class_counts.values())


def test_score_audit_counts_the_further_checks_for_a_small_sample():
    frozen, _ = make_audit("good")
    reports = {}
    for size in (30, 48, 49):
        audit = dataclasses.replace(frozen, rows=frozen.rows[:size])
        reports[size] = score_audit(audit, get_answers(audit, audit.predicted_indices), 0.02)
    assert [report.additional_check_count for report in reports.values()] == [19, 1, 0]
    assert "19 more checks" in reports[30].format_guarantee()
    assert reports[49].accepted.sum() == 551


@pytest.mark.parametrize("rate", [0, 1, 5, np.nan, "0.05"])
def test_score_audit_rejects_an_invalid_rate(rate):
    with pytest.raises(InputError, match="max_error_rate"):
        score_audit(make_audit("good")[0], {}, rate)


def test_score_audit_rejects_invalid_answers():
    audit, _ = make_audit("good")
    for answers in ({audit.is_unchecked.argmax(): 0}, {audit.rows[0]: "1"}, {audit.rows[0]: [0, 1]}, [0] * 100):
        with pytest.raises(InputError, match="answers"):
            score_audit(audit, answers)


def test_class_counts_are_narrower_than_the_sample_alone_for_known_and_new_classes():
    audit, y = make_audit("good")
    audit = dataclasses.replace(audit, classes=np.arange(1), probabilities=audit.probabilities[:, :1])
    audit = dataclasses.replace(audit, predicted_indices=0 * y)
    counts = score_audit(audit, get_answers(audit, y)).class_counts
    for label in (0, 1):
        exact = stats.binomtest(np.sum(y[audit.rows] == label), 100).proportion_ci()
        assert counts[label].upper - counts[label].lower < 0.5 * 600 * (exact.high - exact.low)


def test_count_classes_bounds_a_group_without_checked_rows_by_its_size():
    audit, y = make_audit("good")
    counts = score_audit(audit, get_answers(audit, y)).count_classes(np.flatnonzero(audit.is_unchecked)[:20])
    assert {interval[1:] for interval in counts.values()} == {(0, 20)}


@pytest.mark.parametrize("count", [0, 2, 30])
def test_estimate_unchecked_counts_matches_the_mid_p_hypergeometric_interval(count):
    answers = (np.arange(100) >= count).astype(int)
    _, lower, upper = estimate_unchecked_counts(np.zeros((100, 2)), answers, sum_strata(np.zeros((400, 2))))[:, 0]
    distribution = stats.hypergeom(500, np.arange(count, count + 401), 100)
    mid_p = distribution.cdf(count) - distribution.pmf(count) / 2
    expected = np.flatnonzero((mid_p > 0.025) & (mid_p < 0.975))[[0, -1]]
    np.testing.assert_allclose([lower, upper], expected, atol=3)


def test_fit_count_correction_ignores_a_rows_own_answer():
    rng = np.random.default_rng(0)
    answers = rng.integers(0, 2, 40)
    correction = fit_count_correction(np.full((40, 2), 0.5), rng.normal(size=(40, 64)), answers)
    assert np.mean(correction.loo_probabilities.argmax(axis=1) == answers) < 0.7


def test_estimate_detection_rates_matches_scipy():
    audit, y = make_audit("bad")
    (rates,) = score_audit(audit, get_answers(audit, y)).estimate_detection_rates(1, [0.5])
    is_flagged = audit.probabilities[audit.rows, 1] >= 0.5
    is_positive = y[audit.rows] == 1
    for interval, errors in [(rates.miss_rate, ~is_flagged[is_positive]), (rates[2], is_flagged[~is_positive])]:
        test = stats.binomtest(errors.sum(), len(errors))
        assert interval == pytest.approx((test.statistic, *test.proportion_ci()))


def test_estimate_detection_rates_gains_nothing_from_unanswered_rows():
    audit, y = make_audit("bad")
    answers = get_answers(audit, y)
    correct_answers = {row: label for row, label in answers.items() if label == audit.predicted_indices[row]}
    complete, partial = (score_audit(audit, a).estimate_detection_rates(1) for a in (answers, correct_answers))
    assert np.all(np.array([r[1:] for r in partial])[..., ::2] >= np.array([r[1:] for r in complete])[..., ::2])
