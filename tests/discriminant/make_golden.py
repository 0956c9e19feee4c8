"""Record the default model's golden predictions: python tests/discriminant/make_golden.py"""

import json
from pathlib import Path

import numpy as np

import kshot_jax as ks

GOLDEN_PATH = Path(__file__).with_name("golden-predictions.json")


def compute_predictions():
    """Return the probabilities and familiarity under each kind of evidence."""
    rng = np.random.default_rng(0)
    means = 0.5 + 0.6 * rng.normal(size=(36, 70))

    def draw(y):
        return means[y] + rng.normal(size=(len(y), 70))

    base_y = np.repeat(np.arange(6, 36), 15)
    prior = ks.learn_prior(draw(base_y), base_y, candidates=["class_statistics"])
    y = np.repeat(np.arange(4), [1, 2, 3, 5])
    x = draw(y)
    views = np.stack([x, x + 0.4 * rng.normal(size=x.shape)], axis=1)
    names = {"class_vectors": means[:4] + 0.5 * rng.normal(size=(4, 70))}
    pool = {"unlabelled": draw(np.arange(40) % 4)}
    weights = {"sample_weight": np.linspace(0.4, 1, len(y)), "class_frequencies": [1, 2, 3, 4]}
    many_y = np.arange(300) % 4
    posteriors = {
        "examples": ks.fit_posterior(None, x, y),
        "many examples": ks.fit_posterior(None, draw(many_y), many_y),
        "views": ks.fit_posterior(None, views, y),
        "names": ks.fit_posterior(None, x, y, **names),
        "names alone": ks.fit_posterior(None, x[:0], y[:0], **names),
        "unlabelled": ks.fit_posterior(None, x, y, **pool),
        "learned prior": ks.fit_posterior(prior, x, y),
        "everything": ks.fit_posterior(prior, views, y, **names, **pool, **weights),
    }
    queries = draw(np.arange(6))
    predictions = {name: posterior.predict_open_set(queries) for name, posterior in posteriors.items()}
    return {name: np.column_stack([np.exp(p.log_probs), p.familiarity]) for name, p in predictions.items()}


if __name__ == "__main__":
    lines = (f" {json.dumps(name)}: {values.round(7).tolist()}" for name, values in compute_predictions().items())
    GOLDEN_PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n")
