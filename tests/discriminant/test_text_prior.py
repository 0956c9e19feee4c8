import numpy as np

import kshot_jax as ks

from .synthetic import average_over_tasks, compute_accuracy, fit_and_predict


def draw_class_vectors(means, noise):
    return means + noise * np.random.default_rng(99).normal(size=means.shape)


def test_fit_text_prior_uses_good_names_and_discards_shuffled_ones():
    def measure(means, draw):
        x, y = draw(1)
        queries, labels = draw(30)
        vectors = draw_class_vectors(means, 0.6)
        posteriors = [
            ks.fit_posterior(None, x, y, class_vectors=v) for v in (None, vectors, np.roll(vectors, 1, axis=0))
        ]
        accuracies = [compute_accuracy(ks.predict_log_probs(posterior, queries), labels) for posterior in posteriors]
        return [*accuracies, posteriors[1].name_trust, posteriors[2].name_trust]

    unnamed, named, shuffled, trust, shuffled_trust = average_over_tasks(measure)
    assert named > unnamed + 0.1
    assert shuffled > unnamed - 0.01
    assert trust > 0.9
    assert shuffled_trust < 0.2


def test_compute_name_scores_balances_classes_with_and_without_examples():
    def measure(means, draw):
        x, y = draw([0, 0, 1, 1, 5, 5])
        queries, labels = draw(30)
        vectors = draw_class_vectors(means, 1.0)
        zero_shot = fit_and_predict(x[:0], y[:0], queries, class_vectors=vectors)
        is_correct = fit_and_predict(x, y, queries, class_vectors=vectors).argmax(axis=1) == labels
        return [compute_accuracy(zero_shot, labels), *is_correct.reshape(3, -1).mean(axis=1)]

    zero_shot, *recalls = average_over_tasks(measure)
    assert zero_shot > 0.5
    assert min(recalls) > zero_shot - 0.15
    assert np.mean(recalls) > zero_shot
