"""Summaries of prior and estimator files, which are read without JAX or scikit-learn."""

from typing import NamedTuple

from kshot_jax.io.formats.container import ESTIMATOR_FORMAT, PRIOR_FORMAT, has_other_hyperparameters, open_container
from kshot_jax.io.paths import PathLike


class PriorSummary(NamedTuple):
    """What a prior was learned on, and what was selected."""

    feature_count: int
    backbone_name: str | None
    settings: dict[str, object]
    has_other_hyperparameters: bool


class EstimatorSummary(NamedTuple):
    """The size of an estimator's training set."""

    feature_count: int
    class_count: int
    example_count: int
    has_other_hyperparameters: bool


def read_prior_summary(path: PathLike) -> PriorSummary:
    """Summarize a prior's file."""
    with open_container(path, PRIOR_FORMAT) as (arrays, header):
        backbone = header["prior"]["backbone"]
        return PriorSummary(
            feature_count=len(arrays["prior/centre"]),
            backbone_name=str(backbone["name"]) if backbone else None,
            settings=dict(header["prior"]["summary"]),
            has_other_hyperparameters=has_other_hyperparameters(header),
        )


def read_estimator_summary(path: PathLike) -> EstimatorSummary:
    """Summarize an estimator's file. A softmax prior does not use the default model's hyperparameters."""
    with open_container(path, ESTIMATOR_FORMAT) as (arrays, header):
        example_count, feature_count = arrays["x"].shape
        classes = {label for key in ("labels", "declared", "class_vectors/classes") for label in arrays.get(key, ())}
        is_stale = "density" not in header and has_other_hyperparameters(header)
        return EstimatorSummary(feature_count, len(classes), example_count, is_stale)
