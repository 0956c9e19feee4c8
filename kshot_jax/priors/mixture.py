"""The density of a mixture of Gaussians, and the Gibbs proposal that moves a row between its components."""

import math
from collections.abc import Callable
from typing import override

import jax
import jax.numpy as jnp
import numpy as np

from kshot_jax.array_ops import Array
from kshot_jax.parallel import sequential_vmap
from kshot_jax.priors.base import Prior, pytree, scale_fields
from kshot_jax.priors.gaussian import Gaussian
from kshot_jax.priors.reparameterization import ComponentProposal, Reparameterization, unwhiten, whiten
from kshot_jax.priors.subspace import compute_span


def _invert_roots(roots: Array) -> tuple[Array, jax.Array]:
    """Return the diagonals `[k, d]` or matrices `[k, d, d]` that whiten a row from the right, and log det(roots)."""
    if roots.ndim == 2:
        return 1 / roots, jnp.sum(jnp.log(roots), axis=-1)
    return jax.vmap(sequential_vmap(lambda root: whiten(root, jnp.eye(len(root)))))(jnp.asarray(roots))


def _build_stacked_product(matrices: Array) -> Callable[[Array], Array]:
    """Return a function that multiplies rows `[..., d]` by k matrices or diagonals in one product: `[..., k, d]`."""
    if matrices.ndim == 2:
        return lambda rows: rows[..., None, :] * matrices
    stacked = jnp.moveaxis(matrices, 0, 1).reshape(matrices.shape[-1], -1)
    return lambda rows: (rows @ stacked).reshape(*rows.shape[:-1], *matrices.shape[:2])


def _multiply_componentwise(vectors: Array, matrices: Array) -> jax.Array:
    """Multiply each of `vectors[k, d]` by its component's diagonal `[k, d]` or matrix `[k, d, d]`."""
    return jnp.einsum("kd,kde->ke" if matrices.ndim == 3 else "kd,kd->kd", vectors, matrices)


class _PrecisionMixture:
    """A mixture in terms of precision matrices, which are computed once, outside the inference loop."""

    def __init__(self, mixture: "Mixture") -> None:
        inverse_roots, log_dets = _invert_roots(mixture.roots)
        self.means = jnp.asarray(mixture.means)
        self.precisions = inverse_roots @ inverse_roots.mT if inverse_roots.ndim == 3 else inverse_roots**2
        self._log_normalizers = mixture.log_weights - log_dets
        self._multiply_by_precisions = _build_stacked_product(self.precisions)
        self._natural_means = _multiply_componentwise(self.means, self.precisions)

    def score_components(self, z: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return each component's unnormalized log(weight * density) `[..., k]` and its gradient `[..., k, d]`."""
        gradients = self._natural_means - self._multiply_by_precisions(z)
        return 0.5 * jnp.sum(gradients * (z[..., None, :] - self.means), axis=-1) + self._log_normalizers, gradients

    def log_prob(self, z: jax.Array) -> jax.Array:
        scores, gradients = self.score_components(jax.lax.stop_gradient(z))
        # The forward pass already has the gradient; the zero-valued linear term hands it to the backward pass.
        gradient = jnp.sum(jax.nn.softmax(scores)[..., None] * gradients, axis=-2)
        return jax.nn.logsumexp(scores, axis=-1) + jnp.sum(gradient * (z - jax.lax.stop_gradient(z)), axis=-1)

    def build_proposal(self, curvature: jax.Array) -> ComponentProposal:
        """Build the proposal of a Gibbs step that resamples a row's component and transports the row with it.

        In high dimensions the components do not overlap, so neither HMC nor resampling the component at a fixed row
        can change it. The step draws an auxiliary observation of the row with the precision `curvature`. Given that,
        each component has a Gaussian posterior, and the row keeps its standardized coordinates in that posterior. It
        therefore moves little in the directions that the likelihood constrains, and freely in the others.
        """
        precision_roots = jax.vmap(sequential_vmap(jnp.linalg.cholesky))(self.precisions + jnp.diag(curvature))
        inverse_roots, log_dets = _invert_roots(precision_roots)
        transposed_inverse_roots = inverse_roots.mT

        def propose(key: jax.Array, z: jax.Array) -> tuple[jax.Array, jax.Array]:
            component_key, noise_key = jax.random.split(key)
            scores, gradients = self.score_components(z)
            observation = jnp.sqrt(curvature) * jax.random.normal(noise_key, z.shape)
            centers = jnp.einsum("ckd,kde->cke", gradients + observation[:, None], inverse_roots)
            current_centers = centers[jnp.arange(len(z)), jax.random.categorical(component_key, scores)]
            moves = jnp.einsum("ckd,kde->cke", centers - current_centers[:, None], transposed_inverse_roots)
            return moves, scores + 0.5 * jnp.sum(centers**2, axis=-1) - log_dets

        return propose


@pytree
class Mixture(Prior):
    """A mixture of k Gaussians, N(means[i], roots[i] @ roots[i].T)."""

    log_weights: Array  # [k]
    means: Array  # [k, d]
    roots: Array  # diagonals [k, d], or lower triangular [k, d, d]

    @override
    def log_prob(self, rows: Array) -> jax.Array:
        inverse_roots, log_dets = _invert_roots(self.roots)
        whitened_means = _multiply_componentwise(self.means, inverse_roots)
        squared_distances = jnp.sum((_build_stacked_product(inverse_roots)(rows) - whitened_means) ** 2, axis=-1)
        log_normalizers = self.log_weights - log_dets - 0.5 * self.means.shape[-1] * math.log(2 * math.pi)
        return jax.nn.logsumexp(log_normalizers - 0.5 * squared_distances, axis=-1)

    @override
    def location_and_root(self) -> tuple[Array, Array]:
        weights = jnp.exp(self.log_weights)
        variances = jnp.sum(self.roots**2, axis=-1) if self.roots.ndim == 3 else self.roots**2
        return weights @ self.means, jnp.sqrt(weights @ variances.mean(axis=-1))

    @override
    def covariance(self, width: int) -> np.ndarray:
        weights = np.exp(self.log_weights)
        centered_means = np.asarray(self.means - weights @ self.means)
        within_covariance = sum(
            weight * Gaussian(mean, root).covariance(width)
            for weight, mean, root in zip(weights, self.means, self.roots, strict=True)
        )
        return within_covariance + (centered_means.T * weights) @ centered_means

    def _standardize(self) -> "Mixture":
        location, root = self.location_and_root()
        return Mixture(self.log_weights, (self.means - location) / root, self.roots / root)

    def _draw_from_components(
        self, key: jax.Array, components: jax.Array, transform: Callable[[jax.Array, jax.Array], jax.Array]
    ) -> jax.Array:
        """Draw `transform(component, row)` per entry of `components`, without gathering a d x d root for each."""
        noise = jax.random.normal(key, (*components.shape, self.means.shape[-1]))

        def fill_component(rows: jax.Array, item: tuple) -> tuple[jax.Array, None]:
            component, mean, root = item
            component_rows = transform(component, mean + unwhiten(root, noise))
            return jnp.where((components == component)[..., None], component_rows, rows), None

        items = (jnp.arange(len(self.means)), self.means, self.roots)
        return jax.lax.scan(fill_component, jnp.zeros_like(noise), items)[0]

    @override
    def draw(self, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        component_key, noise_key = jax.random.split(key)
        components = jax.random.categorical(component_key, self.log_weights, shape=shape[:-1])
        return self._draw_from_components(noise_key, components, lambda component, rows: rows)

    @override
    def scaled(self, factor: float | Array) -> "Mixture":
        return Mixture(self.log_weights, *scale_fields(factor, self.means, self.roots))

    @override
    def reparameterize(self, x: Array) -> Reparameterization:
        standardized = _PrecisionMixture(self._standardize())
        return super().reparameterize(x)._replace(log_prob=standardized.log_prob, modes=standardized.means)

    @override
    def reduce_to_span(self, x: Array, sampling: bool) -> Reparameterization:
        whitened = self.reparameterize(x)
        # The marginal on the span is a mixture too, but its mode is not the projection of the weights' mode.
        if not sampling:
            return whitened
        standardized = self._standardize()
        features, basis = compute_span(whitened.features)
        roots = standardized.roots if self.roots.ndim == 3 else jax.vmap(jnp.diag)(standardized.roots)
        cross_covariances = basis @ roots @ roots.mT  # [k, r, d]
        # Coordinates beyond the rank of the features are standard normal in every component.
        null_covariance = jnp.eye(len(basis)) - basis @ basis.T
        span_roots = jax.vmap(sequential_vmap(jnp.linalg.cholesky))(cross_covariances @ basis.T + null_covariance)
        marginal = _PrecisionMixture(Mixture(self.log_weights, standardized.means @ basis.T, span_roots))
        gains = marginal.precisions @ cross_covariances

        def to_rows(key: jax.Array, z: jax.Array) -> jax.Array:
            component_key, noise_key = jax.random.split(key)
            components = jax.random.categorical(component_key, marginal.score_components(z)[0])
            # Matheron's rule conditions a prior draw on its projection being z.
            rows = standardized._draw_from_components(
                noise_key, components, lambda component, draw: draw + (z - draw @ basis.T) @ gains[component]
            )
            return whitened.to_rows(key, rows)

        return Reparameterization(
            features,
            whitened.offset,
            marginal.log_prob,
            to_rows,
            marginal.means,
            build_proposal=marginal.build_proposal,
        )
