"""Newton-CG for the MAP of a linear head under a Gaussian prior, in the span of the support set.

With whitened features F[n, d], the optimum is `a @ F` for some a[classes, n]. If n <= d, the iteration runs on `a` and
uses only the Gram matrix; otherwise it runs on the rows. Both are the same iteration under different inner products.
It accepts JAX arrays for batches of tasks, and NumPy arrays for a single task, which takes less time to solve than to
compile.
"""

from collections.abc import Callable
from typing import NamedTuple

import chex
import jax
import numpy as np

from kshot_jax.array_ops import TINY, Array, get_namespace, softmax
from kshot_jax.inference import Map
from kshot_jax.inference.lbfgs import OptimizeResult
from kshot_jax.inference.target import any_in_batch
from kshot_jax.priors.gaussian import Gaussian
from kshot_jax.priors.reparameterization import unwhiten
from kshot_jax.softmax.heads import append_ones

_CG_MAX_STEPS = 100
_MIN_STEP_SIZE = 1e-6
# Beyond this, the prior's unit curvature vanishes in float32 beside the Gram matrix, and the iteration can diverge.
_MAX_FLOAT32_FEATURE = 100.0


class _Vector(NamedTuple):
    """Coefficients together with their logits `[classes, n]`, so that each matrix product is computed once."""

    coefficients: Array
    logits: Array

    def add_scaled(self, factor: Array, other: "_Vector") -> "_Vector":
        return _Vector(self.coefficients + factor * other.coefficients, self.logits + factor * other.logits)


class _NewtonState(NamedTuple):
    position: _Vector
    probabilities: Array
    gradient: _Vector  # of the log joint
    squared_gradient_norm: Array
    squared_tolerance: Array
    steps: Array


class _ConjugateGradientState(NamedTuple):
    solution: _Vector
    residual: _Vector
    direction: _Vector
    squared_residual_norm: Array
    steps: Array


class _LineSearchState(NamedTuple):
    is_rejected: Array
    step_size: Array
    probabilities: Array
    residuals: Array


def solve_softmax_map(features: Array, targets: Array, method: Map, offset: Array | None = None) -> OptimizeResult:
    """Find the rows `[classes, d]` that maximize eq. 3.5 for `features[n, d]`, under a standard normal prior.

    `targets[classes, n]` is one-hot times each example's weight. `offset` is added to the logits.
    """
    chex.assert_shape(features, (targets.shape[1], None))
    xp = get_namespace(features)
    use_gram = features.shape[0] <= features.shape[1]
    to_logits = features @ features.T if use_gram else features.T
    one_hot = (targets > 0).astype(targets.dtype)
    weights = targets.sum(axis=0)
    off_target_weights = weights - targets
    zero_steps = xp.zeros((), int)

    def while_loop[State](is_active: Callable[[State], Array], step: Callable[[State], State], state: State) -> State:
        """Under `vmap`, all tasks step until the last one ends, so `step` must leave an inactive state unchanged."""
        if xp is not np:
            return jax.lax.while_loop(lambda state: any_in_batch(is_active(state)), step, state)
        while is_active(state):
            state = step(state)
        return state

    def create_vector(coefficients: Array) -> _Vector:
        return _Vector(coefficients, coefficients @ to_logits)

    def pull_back(logit_gradient: Array) -> Array:
        return logit_gradient if use_gram else logit_gradient @ features

    def inner(a: _Vector, b: _Vector) -> Array:
        return xp.vdot(a.coefficients, b.logits if use_gram else b.coefficients)

    def compute_residuals(z: _Vector) -> tuple[Array, Array]:
        """Return the probabilities, and the log-likelihood's gradient with respect to the logits."""
        probabilities = softmax((z.logits if offset is None else z.logits + offset).T).T
        # 1 - p is summed from the other classes: under a weak prior it is below float32's resolution at 1.
        off_target_mass = off_target_weights * probabilities
        return probabilities, one_hot * off_target_mass.sum(axis=0) - off_target_mass

    def solve_newton_system(newton: _NewtonState, squared_tolerance: Array) -> _ConjugateGradientState:
        weighted_probabilities = weights * newton.probabilities

        def is_active(state: _ConjugateGradientState) -> Array:
            return (state.squared_residual_norm > squared_tolerance) & (state.steps < _CG_MAX_STEPS)

        def step(state: _ConjugateGradientState) -> _ConjugateGradientState:
            solution, residual, direction, squared_norm, steps = state
            change = direction.logits - (one_hot * direction.logits).sum(axis=0)
            logit_product = weighted_probabilities * (change - (newton.probabilities * change).sum(axis=0))
            hessian_product = create_vector(direction.coefficients + pull_back(logit_product))
            curvature = inner(direction, hessian_product)
            active = is_active(state) & (curvature > 0)
            step_size = active * squared_norm / (xp.abs(curvature) + TINY)
            residual = residual.add_scaled(-step_size, hessian_product)
            new_squared_norm = active * inner(residual, residual)
            new_direction = residual.add_scaled(new_squared_norm / (xp.abs(squared_norm) + TINY), direction)
            solution = solution.add_scaled(step_size, direction)
            return _ConjugateGradientState(solution, residual, new_direction, new_squared_norm, steps + active)

        gradient = newton.gradient
        state = _ConjugateGradientState(origin, gradient, gradient, newton.squared_gradient_norm, zero_steps)
        return while_loop(is_active, step, state)

    def create_state(z: _Vector, probabilities: Array, residuals: Array, steps: Array) -> _NewtonState:
        gradient = create_vector(pull_back(residuals) - z.coefficients)
        squared_tolerance = method.tolerance**2 * (inner(z, z) + TINY)
        return _NewtonState(z, probabilities, gradient, inner(gradient, gradient), squared_tolerance, steps)

    def is_active(state: _NewtonState) -> Array:
        return (state.squared_gradient_norm > state.squared_tolerance) & (state.steps < method.max_steps)

    def step(state: _NewtonState) -> _NewtonState:
        z = state.position
        active = is_active(state)
        forcing_term = xp.maximum(0.03 * state.squared_gradient_norm, 0.25 * state.squared_tolerance)
        direction, *_, cg_steps = solve_newton_system(state, xp.where(active, forcing_term, xp.inf))
        prior_slope = inner(z, direction)
        prior_curvature = inner(direction, direction)
        initial_slope = inner(state.gradient, direction)

        def evaluate_step(step_size: Array) -> _LineSearchState:
            probabilities, residuals = compute_residuals(z.add_scaled(step_size, direction))
            # The loss is convex along the line, so the test uses its slope, which float32 resolves better.
            loss_slope = prior_slope + step_size * prior_curvature - xp.vdot(residuals, direction.logits)
            is_rejected = active & (loss_slope > 0.2 * initial_slope) & (step_size > _MIN_STEP_SIZE)
            return _LineSearchState(is_rejected, step_size, probabilities, residuals)

        _, step_size, probabilities, residuals = while_loop(
            lambda search: search.is_rejected,
            lambda search: evaluate_step(xp.where(search.is_rejected, search.step_size / 2, search.step_size)),
            evaluate_step(xp.ones((), features.dtype)),
        )
        steps = state.steps + cg_steps + active
        return create_state(z.add_scaled(step_size, direction), probabilities, residuals, steps)

    origin = _Vector(xp.zeros((len(targets), len(to_logits)), features.dtype), xp.zeros(targets.shape, features.dtype))
    state = while_loop(is_active, step, create_state(origin, *compute_residuals(origin), zero_steps))
    rows = state.position.coefficients @ features if use_gram else state.position.coefficients
    return OptimizeResult(rows, state.squared_gradient_norm <= state.squared_tolerance, state.steps)


def solve_gaussian_map(prior: Gaussian, x: Array, targets: Array, method: Map) -> OptimizeResult:
    """Find the MAP rows `[classes, d + 1]` for the support set `x[n, d]` and one-hot `targets[n, classes]`."""
    # The prior's mean shifts all of an example's logits equally, which leaves the softmax unchanged.
    features = unwhiten(prior.root.T, append_ones(x))
    if isinstance(features, np.ndarray) and np.abs(features).max(initial=0) > _MAX_FLOAT32_FEATURE:
        features = features.astype(float)
    result = solve_softmax_map(features, targets.T.astype(features.dtype), method)
    return result._replace(position=prior.mean + unwhiten(prior.root, result.position))
