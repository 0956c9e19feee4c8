"""The per-photo classifier of a model: a photo's prediction does not depend on the other queries."""

import numpy as np

from kshot_jax.api import OpenSetPrediction, fit_posterior, predict_open_set
from kshot_jax.array_ops import Array
from kshot_jax.discriminant.hyperparameters import Hyperparameters
from kshot_jax.discriminant.posterior import DiscriminantPosterior
from kshot_jax.discriminant.prediction_sets import SetPrediction, predict_sets
from kshot_jax.io.formats.models import PhotoModel


class PhotoClassifier:
    """The posterior given a model's examples, names, prior and unlabelled photos."""

    def __init__(self, model: PhotoModel, hyperparameters: Hyperparameters | None = None) -> None:
        posterior = fit_posterior(
            model.prior,
            model.features.astype(np.float32, copy=False),
            model.label_indices,
            len(model.classes),
            model.class_vectors,
            None,
            model.unlabelled,
            hyperparameters=hyperparameters,
        )
        assert isinstance(posterior, DiscriminantPosterior)
        self.posterior = posterior  # A reference to `model` would keep it alive in the weak cache of classifiers.
        self.name_trust = posterior.name_trust
        self.prior_trust = posterior.prior_trust

    def predict_open_set(self, features: Array) -> OpenSetPrediction:
        """Predict NumPy or traced `features[n, d]`."""
        return predict_open_set(self.posterior, features)

    def predict_sets(self, features: np.ndarray, coverage: float) -> SetPrediction:
        """Predict NumPy `features[n, d]`, with prediction sets of the requested `coverage`."""
        return predict_sets(self.posterior, features, coverage)
