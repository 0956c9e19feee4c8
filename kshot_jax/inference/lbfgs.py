"""Batched L-BFGS.

Each iteration evaluates every problem exactly once, so no problem waits for another's line search, as it would under a
vmapped `optax.lbfgs`. An L1 term is handled orthant-wise (OWL-QN; Andrew and Gao, 2007).
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from kshot_jax.array_ops import Array
from kshot_jax.inference.target import any_in_batch

_MIN_STEP_SIZE = 1e-8
_VALUE_RESOLUTION = 2e-6  # relative rounding error of a float32 objective


class OptimizeResult(NamedTuple):
    """The result of a solver, per problem."""

    position: Array
    converged: Array
    steps: Array  # gradient evaluations


class _State(NamedTuple):
    """The loop state. Per-problem scalars have a trailing axis of size one."""

    iteration: jax.Array
    position: jax.Array
    value: jax.Array
    gradient: jax.Array  # of the smooth term
    preconditioned_gradient: jax.Array
    s_history: jax.Array  # [history, ..., p]: position differences
    y_history: jax.Array  # [history, ..., p]: gradient differences
    rho_history: jax.Array  # 1 / (s . y); zero marks an empty slot
    hessian_scale: jax.Array  # of the initial inverse Hessian
    step_size: jax.Array
    converged: jax.Array
    steps: jax.Array


def _dot(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.sum(a * b, axis=-1, keepdims=True)


def _compute_direction(state: _State, gradient: jax.Array, precondition: Callable[[jax.Array], jax.Array]) -> jax.Array:
    """Apply the two-loop recursion over the ring buffer to `-gradient`."""

    def first_loop(direction: jax.Array, slot: jax.Array) -> tuple[jax.Array, jax.Array]:
        alpha = state.rho_history[slot] * _dot(state.s_history[slot], direction)
        return direction - alpha * state.y_history[slot], alpha

    def second_loop(direction: jax.Array, item: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        slot, alpha = item
        beta = state.rho_history[slot] * _dot(state.y_history[slot], direction)
        return direction + (alpha - beta) * state.s_history[slot], None

    history_size = len(state.s_history)
    slots = (state.iteration - 1 - jnp.arange(history_size)) % history_size  # newest first
    direction, alphas = jax.lax.scan(first_loop, -gradient, slots)
    return jax.lax.scan(second_loop, state.hessian_scale * precondition(direction), (slots, alphas), reverse=True)[0]


def minimize(
    value_and_grad: Callable[[jax.Array, jax.Array], tuple[jax.Array, jax.Array]],
    start: Array,
    tolerance: float,
    max_steps: jax.Array | int,
    l1: jax.Array | None = None,
    precondition: Callable[[jax.Array], jax.Array] = lambda vector: vector,
    is_converged: Array | bool = False,
    history_size: int = 8,
) -> OptimizeResult:
    """Minimize `value(z) + l1 . |z|` over the last axis of `start[..., p]`, until |gradient| <= tolerance * |z|.

    `value_and_grad(z, is_active)` may return arbitrary values for inactive problems. `precondition` multiplies by an
    approximate inverse Hessian, which also defines the gradient's norm. Problems with `is_converged` stay at `start`.
    """

    def compute_pseudo_gradient(z: jax.Array, gradient: jax.Array) -> jax.Array:
        if l1 is None:
            return gradient
        return jnp.where(z == 0, gradient - jnp.clip(gradient, -l1, l1), gradient + l1 * jnp.sign(z))

    def get_active_mask(state: _State) -> jax.Array:
        can_progress = (state.step_size > _MIN_STEP_SIZE) & jnp.isfinite(state.value)
        return ~state.converged & ((state.iteration == 0) | can_progress)

    def step(state: _State) -> _State:
        # The first iteration has step size zero and only evaluates `start`, so the objective is compiled once.
        is_first = state.iteration == 0
        is_active = get_active_mask(state)
        z = state.position
        pseudo_gradient = compute_pseudo_gradient(z, state.gradient)
        trial = z + state.step_size * _compute_direction(state, pseudo_gradient, precondition)
        if l1 is not None:
            orthant = jnp.where(z == 0, -jnp.sign(pseudo_gradient), jnp.sign(z))
            trial = jnp.where((l1 > 0) & (trial * orthant <= 0), 0, trial)
        value, gradient = value_and_grad(trial, is_active[..., 0])
        value = value[..., None]
        preconditioned_gradient = precondition(gradient)
        s = trial - z
        y = gradient - state.gradient
        if l1 is None:
            squared_gradient_norm = _dot(gradient, preconditioned_gradient)
        else:
            value += _dot(jnp.abs(trial), l1)
            trial_pseudo_gradient = compute_pseudo_gradient(trial, gradient)
            squared_gradient_norm = _dot(trial_pseudo_gradient, precondition(trial_pseudo_gradient))
            y = jnp.where(s == 0, 0, y)  # Curvature is estimated on the free coordinates only.
        slope = _dot(pseudo_gradient, s)
        curvature = _dot(s, y)
        meets_armijo = value <= state.value + 1e-4 * slope
        # Near the minimum, float32 resolves gradients but not the decrease in value (Hager and Zhang, 2005).
        is_within_rounding = value <= state.value + _VALUE_RESOLUTION * jnp.abs(state.value)
        meets_approximate_wolfe = is_within_rounding & (curvature < -1.8 * slope)
        is_accepted = is_active & (is_first | ((meets_armijo | meets_approximate_wolfe) & (slope < 0)))
        # A rejected step still yields a valid curvature pair.
        has_curvature = curvature > 1e-6 * jnp.sqrt(_dot(s, s) * _dot(y, y))
        scale = curvature / _dot(y, preconditioned_gradient - state.preconditioned_gradient)
        scale = jnp.where(has_curvature & (scale > 0), scale, state.hessian_scale * jnp.where(is_accepted, 2, 1))
        initial_scale = jax.lax.rsqrt(jnp.maximum(_dot(preconditioned_gradient, preconditioned_gradient), 1))
        # Rounding can make the preconditioner indefinite, and a negative squared norm does not indicate convergence.
        meets_tolerance = jnp.abs(squared_gradient_norm) <= tolerance**2 * (_dot(trial, trial) + 1e-6)
        slot = state.iteration % history_size
        return _State(
            iteration=state.iteration + 1,
            position=jnp.where(is_accepted, trial, z),
            value=jnp.where(is_accepted, value, state.value),
            gradient=jnp.where(is_accepted, gradient, state.gradient),
            preconditioned_gradient=jnp.where(is_accepted, preconditioned_gradient, state.preconditioned_gradient),
            s_history=state.s_history.at[slot].set(jnp.where(has_curvature, s, 0)),
            y_history=state.y_history.at[slot].set(jnp.where(has_curvature, y, 0)),
            rho_history=state.rho_history.at[slot].set(jnp.where(has_curvature, 1 / curvature, 0)),
            hessian_scale=jnp.where(is_first, initial_scale, scale),
            step_size=jnp.where(is_accepted, 1.0, jnp.where(is_active, state.step_size / 2, state.step_size)),
            converged=state.converged | (is_accepted & meets_tolerance),
            steps=state.steps + is_active,
        )

    zero_history = jnp.zeros((history_size, *start.shape))
    zeros = jnp.zeros((*start.shape[:-1], 1))
    state = _State(
        iteration=jnp.zeros((), int),
        position=jnp.asarray(start),
        value=zeros,
        gradient=zero_history[0],
        preconditioned_gradient=zero_history[0],
        s_history=zero_history,
        y_history=zero_history,
        rho_history=zero_history[..., :1],
        hessian_scale=zeros,
        step_size=zeros,
        converged=jnp.broadcast_to(is_converged, start.shape[:-1])[..., None],
        steps=zeros.astype(int),
    )
    state = jax.lax.while_loop(
        lambda state: any_in_batch(get_active_mask(state)) & (state.iteration <= max_steps), step, state
    )
    return OptimizeResult(state.position, (state.converged & jnp.isfinite(state.value))[..., 0], state.steps[..., 0])
