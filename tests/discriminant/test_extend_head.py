import numpy as np
import pytest
from scipy.stats import hmean
from sklearn.linear_model import LogisticRegression

import kshot_jax as ks


@pytest.mark.parametrize(("shots", "min_accuracy"), [(1, 0.501), (5, 0.7)])
def test_extend_head_keeps_the_old_rows_and_beats_imprinting(blobs, shots, min_accuracy):
    x, y = blobs(23, 60, 24)
    is_old = y < 20
    rank = np.arange(len(y)) % 60
    old = LogisticRegression(alpha=1 / 0.3).fit(x[is_old & (rank < 30)], y[is_old & (rank < 30)])
    rows = np.column_stack([old.coef_, old.intercept_])
    is_support = ~is_old & (rank < shots)
    arguments = (x[is_support], y[is_support], x[is_old & (rank >= 30) & (rank < 40)])
    extended = ks.extend_head(rows, *arguments)
    np.testing.assert_array_equal(extended[:20], rows)
    np.testing.assert_allclose(ks.extend_head(rows + 3, *arguments), extended + 3, atol=1e-4)

    def compute_accuracies(layer):
        is_correct = (x @ layer[:, :-1].T + layer[:, -1]).argmax(axis=1) == y
        return [is_correct[group & (rank >= 40)].mean() for group in (is_old, ~is_old)]

    means = x[is_support].reshape(3, shots, -1).mean(axis=1)
    means *= np.linalg.norm(old.coef_, axis=1).mean() / np.linalg.norm(means, axis=1, keepdims=True)
    imprinted = np.vstack([rows, np.column_stack([means, np.zeros(3)])])
    assert min(compute_accuracies(extended)) >= min_accuracy
    assert hmean(compute_accuracies(extended)) > hmean(compute_accuracies(imprinted))
