import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.base import clone
from sklearn.linear_model import LogisticRegressionCV
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import kshot_jax as ks

QUERY_METHODS = ("predict", "predict_proba", "familiarity", "sample_proba", "predict_epistemic")


@parametrize_with_checks([ks.KShotClassifier(), ks.KShotClassifier(ks.isotropic_prior(1.0))])
def test_estimator_passes_scikit_learn_checks(estimator, check):
    check(estimator)


def test_estimator_supports_grid_search_and_pipelines(blobs, learned):
    x, y = blobs(4, 9, seed=1)
    grid = {"prior": [ks.isotropic_prior(1e-6), learned]}
    assert GridSearchCV(ks.KShotClassifier(), grid, cv=3, scoring="neg_log_loss").fit(x, y).best_index_ == 1
    assert clone(make_pipeline(StandardScaler(), ks.KShotClassifier())).fit(x, y).score(x, y) > 0.8


def test_fit_accepts_arrays_lists_and_data_frames(blobs, learned):
    x, y = blobs(3, 4, seed=1)
    x = x.astype(np.float16)[1:]
    names = np.array(["pear", "apple", "fig"])[y[1:]]
    expected = ks.KShotClassifier(learned).fit(x.astype(float), y[1:]).predict_proba(x)[:, [1, 2, 0]]
    frame = pd.DataFrame(x).add_prefix("f")
    for features, labels in [(x, names), (x.tolist(), names.tolist()), (frame, pd.Series(names, dtype="category"))]:
        model = ks.KShotClassifier(learned).fit(features, labels)
        assert model.classes_.tolist() == ["apple", "fig", "pear"]
        np.testing.assert_allclose(model.predict_proba(features), expected, atol=1e-5)


def test_fit_accepts_a_column_of_vectors(blobs):
    x, y = blobs(8, 4)
    table = pd.DataFrame({"embedding": list(x), "lists": x.tolist(), "label": y}, index=np.arange(32)[::-1])
    expected = ks.KShotClassifier(ks.learn_prior(x, y)).fit(x, y).predict_proba(x)
    for column in (table.embedding, table[["lists"]]):
        model = ks.KShotClassifier(ks.learn_prior(column, table[["label"]])).fit(column, table.label)
        np.testing.assert_allclose(model.predict_proba(column), expected)
    with pytest.raises(ks.InputError, match="row 1 is missing"):
        ks.KShotClassifier().fit(pd.Series([x[0], None]), [0, 1])


@pytest.mark.parametrize("fit", [ks.KShotClassifier().fit, ks.learn_prior])
def test_fit_rejects_a_missing_label(fit):
    with pytest.raises(ks.InputError, match="missing labels"):
        fit(np.eye(3), ["a", np.nan, "b"])


def test_fit_rejects_invalid_input(blobs, learned):
    x, y = blobs(3, 2)
    for features, labels, message in [
        (x * np.nan, y, "NaN"),
        (x[:, :5], y, "12 features"),
        (x, 0 * y, "one class"),
        (x[:0], y[:0], "0 sample"),
        (x.tolist(), y[1:], "inconsistent numbers"),
        (x, y + 0.5, "continuous"),
    ]:
        with pytest.raises(ks.InputError, match=message):
            ks.KShotClassifier(learned).fit(features, labels)


@pytest.mark.parametrize("method", QUERY_METHODS)
def test_query_methods_reject_a_wrong_width(blobs, method):
    x, y = blobs(3, 2)
    with pytest.raises(ks.InputError, match="5 features, but KShotClassifier is expecting 12"):
        getattr(ks.KShotClassifier().fit(x, y), method)(x[:, :5])


def test_fit_and_partial_fit_reject_a_wrong_width(blobs):
    x, y = blobs(3, 2)
    with pytest.raises(ks.InputError, match="5 features"):
        ks.KShotClassifier().fit(x, y, unlabelled=x[:, :5])
    with pytest.raises(ks.InputError, match="5 features"):
        ks.KShotClassifier().fit(x, y).partial_fit(x[:, :5], y)


@pytest.mark.parametrize("method", QUERY_METHODS)
def test_query_methods_do_not_mutate_the_estimator(blobs, method):
    x, y = blobs(3, 2)
    model = ks.KShotClassifier().fit(x, y)
    before = {name: id(value) for name, value in vars(model).items()}
    getattr(model, method)(x)
    assert {name: id(value) for name, value in vars(model).items()} == before


@given(
    counts=st.lists(st.integers(1, 12), min_size=2, max_size=6),
    feature_count=st.sampled_from([1, 2, 7, 300]),
    exponent=st.integers(-6, 6),
    offset=st.sampled_from([0, -3, 1e4]),
    seed=st.integers(0, 100),
)
def test_fit_is_invariant_to_scale_offset_order_and_labels(counts, feature_count, exponent, offset, seed):
    rng = np.random.default_rng(seed)
    y = np.repeat(np.arange(len(counts)), counts)
    x = rng.normal(size=(len(counts), feature_count))[y] + rng.normal(size=(len(y), feature_count))
    queries = rng.normal(size=(5, feature_count))
    expected = ks.KShotClassifier().fit(x, y).predict_proba(queries)
    np.testing.assert_allclose(expected.sum(axis=1), 1)
    order = rng.permutation(len(y))
    labels = rng.permutation(len(counts))
    model = ks.KShotClassifier().fit((x[order] + offset) * 10.0**exponent, labels[y[order]])
    np.testing.assert_allclose(model.predict_proba((queries + offset) * 10.0**exponent)[:, labels], expected, atol=1e-3)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("x", [np.full((6, 3), 0.1), np.tile(np.eye(3), (2, 1))])
def test_fit_predicts_chance_for_identical_classes(x):
    np.testing.assert_allclose(ks.KShotClassifier().fit(x, [0, 0, 0, 1, 1, 1]).predict_proba(x), 0.5, atol=0.1)


@pytest.mark.filterwarnings("error")
def test_fit_separates_classes_without_variance():
    x = np.repeat(np.eye(2), 3, axis=0)
    assert ks.KShotClassifier().fit(x, [0, 0, 0, 1, 1, 1]).predict_proba(x)[0, 0] > 0.8


@pytest.mark.filterwarnings("ignore")
def test_fit_matches_tuned_logistic_regression_on_hundreds_of_examples(blobs):
    x, y = blobs(5, 800)
    is_train = np.arange(len(y)) % 800 < 300
    model = ks.KShotClassifier().fit(x[is_train], y[is_train])
    baseline = LogisticRegressionCV(scoring="neg_log_loss").fit(x[is_train], y[is_train])
    queries = x[~is_train]
    labels = y[~is_train]
    assert model.score(queries, labels) > np.mean(baseline.predict(queries) == labels) - 0.01
    assert log_loss(labels, model.predict_proba(queries)) < log_loss(labels, baseline.predict_proba(queries)) + 0.03


def test_sample_proba_averages_to_the_prediction_and_narrows_with_shots(blobs, learned):
    x, y = blobs(4, 40, seed=1)
    queries = x[35::40]
    information = []
    for shots in (1, 30):
        is_support = np.arange(len(y)) % 40 < shots
        model = ks.KShotClassifier(learned).fit(x[is_support], y[is_support])
        np.testing.assert_allclose(model.sample_proba(queries, 5000).mean(0), model.predict_proba(queries), atol=0.02)
        information.append(model.predict_epistemic(x).mean())
    assert information[0] > 5 * information[1] > 0


@pytest.mark.parametrize("method", ["sample_proba", "predict_epistemic"])
@pytest.mark.parametrize("n_samples", [0, -1, 2.5])
def test_sampling_methods_reject_an_invalid_n_samples(blobs, method, n_samples):
    with pytest.raises(ks.InputError, match="n_samples"):
        getattr(ks.KShotClassifier().fit(*blobs(2, 2)), method)(np.ones((1, 12)), n_samples)


def test_fit_with_nuts_exposes_the_softmax_draws(blobs):
    x, y = blobs(3, 2)
    model = ks.KShotClassifier(ks.isotropic_prior(0.5), "nuts").fit(x, y)
    assert model.coef_draws_.shape == (2000, 3, 12)
    assert model.diagnostics_.r_hat < 1.05
    np.testing.assert_allclose(model.sample_proba(x, 2000).mean(axis=0), model.predict_proba(x), atol=1e-4)
    # The softmax is invariant to the mean of the rows, so that mean follows the prior.
    assert model.coef_draws_.mean(axis=1).var() == pytest.approx(0.5 / 3, rel=0.05)


@pytest.mark.parametrize(("method", "message"), [("predict_epistemic", "nuts"), ("familiarity", "learn_prior")])
def test_softmax_point_estimate_rejects_unsupported_methods(blobs, method, message):
    x, y = blobs(3, 2)
    with pytest.raises(ks.InputError, match=message):
        getattr(ks.KShotClassifier(ks.isotropic_prior(0.5)).fit(x, y), method)(x)


def test_fit_with_nuts_draws_the_source_weights(blobs):
    x, y = blobs(4, 4)
    mode = ks.KShotClassifier().fit(x, y).posterior_.log_weights[0]
    model = ks.KShotClassifier(inference=ks.Nuts(warmup=150, draws=400)).fit(x, y)
    draws = model.posterior_.log_weights
    assert ks.to_arviz(model)["posterior"]["log_weight"].shape == (4, 100, 2)
    assert draws.std(axis=0).min() > 0.1
    assert model.diagnostics_.r_hat < 1.05
    np.testing.assert_allclose(draws.mean(axis=0), mode, atol=0.25)
    np.testing.assert_allclose(model.sample_proba(x + 1, 4000).mean(axis=0), model.predict_proba(x + 1), atol=0.02)


def test_fit_compiles_nothing(blobs, learned, caplog):
    with jax.log_compiles():
        for ways, shots in [(2, 1), (3, 7), (11, 2)]:
            x, y = blobs(ways, shots)
            for prior in (None, learned, ks.isotropic_prior(1.0)):
                ks.KShotClassifier(prior).fit(x, y).predict_proba(x[:shots])
    assert "ompil" not in caplog.text


def test_fit_accepts_a_named_class_without_examples(blobs):
    x, y = blobs(3, 20, 40)
    labels = np.array(["tea", "coffee", "milk"])[y]
    vectors = {name: x[labels == name][10:].mean(axis=0) for name in ("tea", "milk")}
    model = ks.KShotClassifier(class_vectors=vectors).fit(x[[0, 1, 20, 21]], labels[[0, 1, 20, 21]])
    assert model.classes_.tolist() == ["coffee", "milk", "tea"]
    assert np.mean(model.predict(x[40:50]) == "milk") > 0.7
    assert ks.KShotClassifier(class_vectors=vectors).fit().score(x[y != 1], labels[y != 1]) > 0.9
    with pytest.raises(ks.InputError, match="all text or all numbers"):
        model.fit(x, y)
    with pytest.raises(ks.InputError, match="'tea' must hold 5 numbers"):
        model.fit(x[:, :5], labels)


def test_partial_fit_equals_one_fit(blobs):
    x, y = blobs(4, 5)
    pool, _ = blobs(4, 3)
    weights = np.linspace(0.5, 1, 20)
    model = ks.KShotClassifier()
    model.partial_fit(x[:3], y[:3], classes=[0, 1], sample_weight=weights[:3], unlabelled=pool[:5])
    model.partial_fit(x[3:], y[3:], sample_weight=weights[3:], unlabelled=pool[5:])
    np.testing.assert_array_equal(model.predict_proba(pool), clone(model).fit(x, y, weights, pool).predict_proba(pool))


def test_fit_discounts_a_wrong_label_with_a_small_weight(blobs):
    x, y = blobs(3, 3, 40)
    expected = ks.KShotClassifier().fit(x[1:], y[1:]).predict_proba(x + 0.5)
    y[0] = 1
    models = (ks.KShotClassifier().fit(x, y, np.append(weight, np.ones(8))) for weight in (1, 0.05))
    full_error, discounted_error = (np.abs(model.predict_proba(x + 0.5) - expected)[1:].mean() for model in models)
    assert discounted_error < full_error / 4


def test_fit_copies_its_input(blobs):
    x, y = blobs(3, 3)
    queries = x + 1
    model = ks.KShotClassifier().fit(x, y, unlabelled=x)
    expected = model.predict_proba(queries)
    x *= 100
    np.testing.assert_array_equal(model.predict_proba(queries), expected)


@pytest.mark.parametrize("kind", ["everything", "names alone", "softmax"])
def test_save_model_round_trips_the_estimator(tmp_path, blobs, learned, kind):
    x, y = blobs(3, 3, seed=1)
    frame = pd.DataFrame(x).add_prefix("f")
    vectors = {"b": x[3], "d": -x[0]}
    if kind == "everything":
        model = ks.KShotClassifier(learned, class_vectors=vectors, class_frequencies={"é": 90, "b": 5, "=c": 4, "d": 1})
        model.fit(frame, pd.Series(np.array(["é", "b", "=c"])[y]), np.linspace(0.3, 1, 9), frame + 1)
    elif kind == "names alone":
        model = ks.KShotClassifier(class_vectors=vectors).fit()
        frame = x
    else:
        model = ks.KShotClassifier(ks.isotropic_prior(0.2), ks.Map(max_steps=77)).fit(frame, y)
    ks.save_model(model, tmp_path / "model.kshot")
    loaded = ks.load_model(tmp_path / "model.kshot")
    assert loaded.classes_.tolist() == model.classes_.tolist()
    assert loaded.inference == model.inference
    np.testing.assert_array_equal(loaded.predict_proba(frame), model.predict_proba(frame))
