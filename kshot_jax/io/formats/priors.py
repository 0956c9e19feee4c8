"""A learned prior, in its own file or inside a model's."""

import dataclasses

import numpy as np

from kshot_jax.discriminant.learned_prior import DomainStatistics, LearnedPrior, build_prior
from kshot_jax.errors import InputError
from kshot_jax.io.archive import Arrays, Header, get_finite_array
from kshot_jax.io.formats.container import (
    PRIOR_FORMAT,
    open_container,
    parse_backbone_identity,
    save_container,
    serialize_backbone_identity,
)
from kshot_jax.io.formats.migrations import migrate_version_1_prior
from kshot_jax.io.paths import PathLike


def serialize_prior(prior: LearnedPrior) -> tuple[Arrays, Header]:
    """Return the arrays of `prior` and the header's `prior` object."""
    arrays = {
        "prior/centre": prior.centre,
        "prior/metric": prior.metric,
        "prior/base_means": prior.base_means,
        "prior/adjustment": prior.adjustment,
        "prior/whitening": prior.domain.whitening,
        "prior/mean": prior.domain.mean,
        "prior/deviation": prior.domain.deviation,
        "prior/unvalidated": prior.domain.unvalidated,
    }
    backbone = serialize_backbone_identity(prior.backbone) if prior.backbone else None
    return {key: np.asarray(array) for key, array in arrays.items()}, {"backbone": backbone, "summary": prior.summary}


def deserialize_prior(arrays: Arrays, header: Header) -> LearnedPrior:
    """Invert `serialize_prior`, for any format version."""
    feature_count = len(arrays["prior/centre"])
    class_count = float(header["summary"]["classes"])
    domain = DomainStatistics(
        get_finite_array(arrays, "prior/whitening", feature_count, feature_count),
        get_finite_array(arrays, "prior/mean", 3),
        get_finite_array(arrays, "prior/deviation", 3),
        class_count,
        0.0,
    )
    if not (domain.deviation.min() > 0 and 0 < class_count < np.inf):
        raise ValueError("the prior's deviations and class count must be positive")
    if "head" in header:
        prior = migrate_version_1_prior(arrays, domain, class_count)
    else:
        prior = build_prior(
            get_finite_array(arrays, "prior/centre", feature_count),
            get_finite_array(arrays, "prior/metric", feature_count, feature_count),
            domain._replace(unvalidated=float(get_finite_array(arrays, "prior/unvalidated"))),
            get_finite_array(arrays, "prior/base_means", len(arrays["prior/base_means"]), feature_count),
            get_finite_array(arrays, "prior/adjustment", 2, 2),
        )
    backbone = parse_backbone_identity(header["backbone"]) if header["backbone"] else None
    return dataclasses.replace(prior, backbone=backbone, summary=dict(header["summary"]))


def save_prior(prior: LearnedPrior, path: PathLike) -> None:
    """Write a learned prior atomically.

    Parameters
    ----------
    prior : LearnedPrior
        The result of `learn_prior` or `photo_prior`.
    path : str or PathLike
        The file to write. An existing file is replaced.

    Raises
    ------
    InputError
        If `prior` is of another type, or `path` cannot be written.
    """
    if not isinstance(prior, LearnedPrior):
        raise InputError(f"prior must come from learn_prior or photo_prior, got a {type(prior).__name__}.")
    arrays, header = serialize_prior(prior)
    save_container(path, PRIOR_FORMAT, arrays, {"prior": header})


def load_prior(path: PathLike) -> LearnedPrior:
    """Read a learned prior.

    Parameters
    ----------
    path : str or PathLike
        A file that `save_prior` or `kshot prior` wrote, in any release.

    Returns
    -------
    LearnedPrior
        A prior for `KShotClassifier`, `fit_posterior`, `fit_collection` or `fit_photos`.

    Raises
    ------
    InputError
        If the file is missing, damaged, of another format or of a newer version.
    """
    with open_container(path, PRIOR_FORMAT) as (arrays, header):
        return deserialize_prior(arrays, header["prior"])
