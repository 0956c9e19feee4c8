import pytest

from .synthetic import average_over_tasks, compute_accuracy, fit_and_predict


@pytest.mark.parametrize(
    ("pool_counts", "min_gain"), [(20, 0.08), ([40, 25, 16, 10, 6, 4], 0.03), ([0, 0, 0, 40, 40, 40], 0)]
)
def test_refine_means_helps_at_any_class_frequencies(pool_counts, min_gain):
    def measure(_, draw):
        x, y = draw(1)
        queries, labels = draw(30)
        pools = (None, draw(pool_counts)[0])
        return [compute_accuracy(fit_and_predict(x, y, queries, unlabelled=pool), labels) for pool in pools]

    supervised, semi_supervised = average_over_tasks(measure)
    assert semi_supervised > supervised + min_gain
