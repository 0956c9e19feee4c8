import numpy as np
import pytest
from scipy.sparse import csr_array
from sklearn.linear_model import LogisticRegression

import kshot_jax as ks

from .synthetic import draw_episodes, score_episodes


@pytest.mark.parametrize(("shots", "ways"), [(1, 5), (5, 5), (2, 15)])
def test_learn_prior_beats_logistic_regression_and_is_calibrated(blobs, learned, shots, ways):
    support, labels, queries = draw_episodes(blobs, shots, ways=ways)
    baseline = [
        LogisticRegression().fit(x, labels[0]).predict_log_proba(q) for x, q in zip(support, queries, strict=True)
    ]
    accuracy, confidence = score_episodes(ks.predict_episodes(support, labels, queries, learned))
    assert accuracy > score_episodes(np.array(baseline))[0] + 0.04
    assert abs(accuracy - confidence) < 0.05


@pytest.mark.parametrize(("class_count", "example_count", "feature_count"), [(4, 2, 6), (5, 30, 200), (1500, 3, 12)])
def test_learn_prior_handles_few_and_many_classes(blobs, class_count, example_count, feature_count):
    x, y = blobs(class_count, example_count, feature_count)
    x[:, 1] = 7
    model = ks.KShotClassifier(ks.learn_prior(x, y)).fit(x[y < 3], y[y < 3])
    assert np.isfinite(model.predict_log_proba(x[:50])).all()
    assert model.score(x[y < 3], y[y < 3]) > 0.6


def test_learn_prior_accepts_validation_classes_and_prior_families(blobs):
    names = ["base_weights", "student_t", "gmm3_diag", "laplace_diag", "gauss_informed"]
    prior = ks.learn_prior(*blobs(30, 20), validation=blobs(10, 20, seed=5), candidates=["isotropic", *names])
    nll = prior.summary["nll"]
    assert max(nll[name] for name in names) < nll["isotropic"] - 0.05
    assert prior.summary["classes"] == 40


def test_learn_prior_rejects_invalid_input(blobs):
    x, y = blobs(8, 5)
    for arguments, options, message in [
        ((x * np.inf, y), {}, "infinity"),
        ((x[:0], y[:0]), {}, "no examples"),
        ((csr_array(x), y), {}, "sparse matrix"),
        ((x, y * 0), {}, "one class"),
        ((x, y % 3), {}, "at least 4 classes"),
        ((x, y), {"validation": (x[:, :3], y)}, "3 features"),
        ((x, y), {"candidates": ["gaus"]}, "class_statistics"),
        ((x, y), {"candidates": []}, "at least one"),
    ]:
        with pytest.raises(ks.InputError, match=message):
            ks.learn_prior(*arguments, **options)
