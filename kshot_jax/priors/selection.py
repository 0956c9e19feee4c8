"""The registry of prior families, and model selection on held-out rows."""

import functools
import importlib
import pkgutil
import re
from pathlib import Path

import jax
import numpy as np

from kshot_jax.errors import InputError
from kshot_jax.parallel import check_not_forked, pad_rows, round_to_bucket
from kshot_jax.priors.base import Prior
from kshot_jax.priors.bias import with_bias
from kshot_jax.priors.family import Family, Hyperparameters, Rows
from kshot_jax.priors.gaussian import fit_isotropic


@functools.cache
def list_families() -> dict[str, Family]:
    """Merge the `FAMILIES` of every module in this package."""
    module_names = [module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)])]
    module_names.remove("distribution")  # It has no families, and it imports NumPyro.
    modules = [importlib.import_module(f"{__package__}.{name}") for name in module_names]
    return {name: family for module in modules for name, family in getattr(module, "FAMILIES", {}).items()}


def find_family(name: str) -> Family:
    """Return the registered family `name`, or raise InputError."""
    if not isinstance(name, str) or name not in list_families():
        names = ", ".join(known for known in list_families() if not re.match(r"gmm\d", known))
        raise InputError(f"Unknown prior {name!r}; choose from {names} or gmm<1-70>_<iso|diag|full>.")
    return list_families()[name]


def select_modeled_columns(family: Family, rows: Rows) -> Rows:
    """Convert `rows` to float64, and drop the bias column unless `family` models it."""
    weights = np.asarray(rows.weights, np.float64)
    return rows._replace(weights=weights if family.includes_bias else weights[:, :-1])


@jax.jit
def _compute_log_prob(prior: Prior, rows: jax.Array) -> jax.Array:
    with jax.default_matmul_precision("highest"):
        return prior.log_prob(rows)


def compute_held_out_log_prob(family: Family, train: Rows, held_out: Rows) -> np.ndarray:
    """Compute the mean log-density of `held_out` under each candidate fitted to `train` (section 3.2.2)."""
    train = select_modeled_columns(family, train)
    weights = select_modeled_columns(family, held_out).weights
    if family.sweep:
        return family.sweep(train, weights, family.candidates)
    check_not_forked()
    padded = pad_rows(weights.astype(np.float32), round_to_bucket(len(weights)))
    log_probs = [_compute_log_prob(family.fit(train, **candidate), padded) for candidate in family.candidates]
    return np.array(log_probs, np.float64)[:, : len(weights)].mean(axis=1)


def fit_row_prior(family: Family, rows: Rows, hyperparameters: Hyperparameters) -> Prior:
    """Fit a prior over complete rows, adding a Gaussian for the bias if `family` does not model it."""
    prior = family.fit(select_modeled_columns(family, rows), **hyperparameters)
    if family.includes_bias:
        return prior
    return with_bias(prior, fit_isotropic(Rows(rows.weights[:, -1:])), rows.weights.shape[1] - 1)
