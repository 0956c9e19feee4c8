"""Derivatives of a fit: by the implicit function theorem for MAP, and an error for every other method."""

from collections.abc import Callable, Sequence
from typing import NoReturn

import jax
import jax.numpy as jnp
from jax.scipy.sparse.linalg import cg

from kshot_jax.errors import InputError
from kshot_jax.priors.base import Prior
from kshot_jax.priors.reparameterization import Reparameterization
from kshot_jax.softmax.heads import Layers, compute_logits, log_likelihood

_CG_TOLERANCE = 1e-5
_CG_MAX_STEPS = 1000


def _solve_linear_system(matvec: Callable[[Layers], Layers], vector: Layers) -> Layers:
    return cg(matvec, vector, tol=_CG_TOLERANCE, maxiter=_CG_MAX_STEPS)[0]


@jax.custom_jvp
def attach_implicit_derivative(layers: Layers, priors: Sequence[Prior], x: jax.Array, targets: jax.Array) -> Layers:
    """Return the MAP `layers`, with the derivatives under which the log joint's gradient stays zero."""
    return layers


@attach_implicit_derivative.defjvp
def _compute_implicit_jvp(primals: tuple, tangents: tuple) -> tuple[Layers, Layers]:
    layers = attach_implicit_derivative(*primals)
    task = primals[1:]
    origin = jax.tree.map(jnp.zeros_like, layers)

    def reparameterize(priors: Sequence[Prior]) -> list[Reparameterization]:
        return [prior.reparameterize(rows[:0]) for prior, rows in zip(priors, layers, strict=True)]

    def to_layers(z: tuple[jax.Array, ...], priors: Sequence[Prior]) -> Layers:
        pairs = zip(reparameterize(priors), z, strict=True)
        return tuple(layer.to_rows(jax.random.key(0), rows) for layer, rows in pairs)

    locations = to_layers(origin, task[0])
    # A weight at which an L1 term is active stays equal to the prior's location, and so moves with it.
    is_free = tuple(
        True if layer.l1 is None else (layer.l1 == 0) | (rows != location)
        for layer, rows, location in zip(reparameterize(task[0]), layers, locations, strict=True)
    )

    def displace_layers(displacement: Layers, priors: Sequence[Prior]) -> Layers:
        """Add a displacement in whitened coordinates, in which conjugate gradients need few iterations."""
        displaced = to_layers(jax.tree.map(jnp.multiply, displacement, is_free), priors)
        return jax.tree.map(lambda rows, new, location: rows + (new - location), layers, displaced, locations)

    @jax.grad
    def compute_gradient(displacement: Layers, priors: Sequence[Prior], x: jax.Array, targets: jax.Array) -> jax.Array:
        displaced = displace_layers(displacement, priors)
        log_prior = sum(prior.log_prob(rows).sum() for prior, rows in zip(priors, displaced, strict=True))
        return -log_likelihood(compute_logits(displaced, x), targets) - log_prior

    with jax.default_matmul_precision("highest"):
        _, gradient_tangent = jax.jvp(lambda *task: compute_gradient(origin, *task), task, tangents[1:])
        _, hessian_product = jax.linearize(lambda displacement: compute_gradient(displacement, *task), origin)
        displacement = jax.lax.custom_linear_solve(
            hessian_product, jax.tree.map(jnp.negative, gradient_tangent), _solve_linear_system, symmetric=True
        )
        return layers, jax.jvp(displace_layers, (origin, task[0]), (displacement, tangents[1]))[1]


@jax.custom_jvp
def forbid_derivative[Tree](tree: Tree) -> Tree:
    """Return `tree`, and raise InputError when differentiated, where `stop_gradient` would silently give zero."""
    return tree


@forbid_derivative.defjvp
def _raise_not_differentiable(primals: tuple, tangents: tuple) -> NoReturn:
    raise InputError(
        "Only a MAP fit can be differentiated with respect to its examples, their weights or its prior. "
        "Use inference='map', or pass them through jax.lax.stop_gradient to treat the draws as constants."
    )
