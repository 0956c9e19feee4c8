"""Active learning with logistic regression, as baselines. Needs scikit-activeml, from the extra `peers`."""

import numpy as np
from simulation import LABEL_TOTALS
from skactiveml.pool import MaxHerding, ProbCover
from sklearn.linear_model import LogisticRegression

from kshot_jax.array_ops import l2_normalize

COVERAGE_LABELS = 20


def compute_margins(probabilities):
    top_two = np.sort(np.pad(probabilities, ((0, 0), (1, 0))), axis=1)[:, -2:]
    return top_two[:, 1] - top_two[:, 0]


def select_randomly(x, y, probabilities, count):
    return np.flatnonzero(np.isnan(y))[:count]  # The collection is shuffled.


def select_by_margin(x, y, probabilities, count):
    if np.isfinite(y).sum() < COVERAGE_LABELS:
        return MaxHerding(metric_dict={"gamma": 1.0}, random_state=0).query(x, y, batch_size=count)
    return np.argsort(np.where(np.isnan(y), compute_margins(probabilities), np.inf), kind="stable")[:count]


def select_by_uherding(x, y, probabilities, count):
    """Select by margin-weighted coverage, with the least distance between labelled rows as the kernel's radius.

    scikit-activeml 1.0.1 has no UHerding, so this is our own version of it, without temperature scaling.
    """
    labelled = np.flatnonzero(np.isfinite(y)).tolist()
    squared_distances = np.maximum(2 - 2 * x @ x.T, 1e-6)
    between = squared_distances[np.ix_(labelled, labelled)][np.triu_indices(len(labelled), 1)]
    kernel = np.exp(-squared_distances / between.min(initial=2))
    uncertainty = 1 - compute_margins(probabilities) if probabilities.shape[1] > 1 else np.ones(len(x))
    coverage = kernel[labelled].max(axis=0, initial=0)
    for _ in range(count):
        gains = np.maximum(kernel - coverage, 0) @ uncertainty.astype(kernel.dtype)
        gains[labelled] = -1
        labelled.append(gains.argmax())
        coverage = np.maximum(coverage, kernel[labelled[-1]])
    return labelled[-count:]


def make_probcover(class_count):
    strategy = ProbCover(n_classes=class_count, cluster_algo_dict={"random_state": 0}, random_state=0)
    return lambda x, y, probabilities, count: strategy.query(x, y, batch_size=count)


def simulate_baseline(collection, select, use_names=False):
    """Yield the accuracy, labelled rows included, the number of classes met and the estimate's error after each batch.

    The estimate of the unlabelled rows' accuracy is their mean confidence. With `use_names`, each known class's
    centered name vector is one more training example.
    """
    center = collection.x.mean(axis=0)
    x = l2_normalize(collection.x - center)
    y = np.full(len(x), np.nan)
    probabilities = np.ones((len(x), 1))
    for total in (total for total in LABEL_TOTALS if total < len(x)):
        rows = select(x, y, probabilities, total - int(np.isfinite(y).sum()))
        y[rows] = collection.y[rows]
        is_labelled = np.isfinite(y)
        examples = x[is_labelled]
        labels = collection.y[is_labelled]
        classes = np.unique(labels)
        if len(classes) > 1:
            if use_names:
                names = collection.class_vectors[classes].astype(np.float32)
                examples = np.concatenate([examples, l2_normalize(names - names.mean(axis=0))])
                labels = np.append(labels, classes)
            probabilities = LogisticRegression(alpha=1 / 30, max_iter=500).fit(examples, labels).predict_proba(x)
        is_correct = classes[probabilities.argmax(axis=1)] == collection.y
        estimate_error = abs(np.mean((probabilities.max(axis=1) - is_correct)[~is_labelled]))
        yield np.mean(is_labelled | is_correct), len(classes), estimate_error
