import jax
import numpy as np
from sklearn.metrics import roc_auc_score

import kshot_jax as ks

from .synthetic import make_synthetic_task


def test_familiarity_ranks_known_above_novel_above_unrelated():
    _, draw = make_synthetic_task(8, spread=0.6)
    x, y = draw(5)
    queries, labels = draw(40)
    model = ks.KShotClassifier().fit(x[y < 6] + 1, y[y < 6])
    familiarity = model.familiarity(queries + 1)
    assert roc_auc_score(labels < 6, familiarity) > 0.9
    assert model.familiarity(queries - 1).max() < np.median(familiarity[labels >= 6]) < 0.5


def test_familiarity_equals_that_of_the_full_prediction(blobs, learned):
    x, y = blobs(4, 8, seed=1)
    model = ks.KShotClassifier(learned, class_vectors=dict(enumerate(x[::8]))).fit(x[1::2], y[1::2])
    np.testing.assert_allclose(model.familiarity(x), model.posterior_.predict_open_set(x).familiarity, atol=1e-6)


def test_predict_open_set_is_the_same_under_jit():
    means, draw = make_synthetic_task()
    x, y = draw(2)
    queries = np.float32(np.vstack([draw(1)[0] + 1, draw(1)[0] - 1]))
    posterior = ks.fit_posterior(None, np.float32(x + 1), y, class_vectors=means + 1)
    expected = posterior.predict_open_set(queries)
    actual = jax.jit(posterior.predict_open_set)(queries)
    np.testing.assert_allclose(actual.familiarity, expected.familiarity, atol=1e-4)
    assert actual.unknown.tolist() == expected.unknown.tolist() == [False] * 6 + [True] * 6
