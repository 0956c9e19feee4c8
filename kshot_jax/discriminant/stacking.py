"""The weights of the sources' scores: a log-normal prior and a leave-one-out likelihood."""

from typing import NamedTuple

from kshot_jax.array_ops import Array, Scalar, get_namespace, invert_positive_definite, iterate, log_softmax, softmax

_MAX_NEWTON_STEPS = 12
# NumPy stops once no log weight moves by more than this.
_STOP_TOLERANCE = 2e-3
# A fit whose last step is larger than this is reported as unconverged.
_CONVERGENCE_TOLERANCE = 0.1


class StackingObjective(NamedTuple):
    """The log joint of the sources' log weights."""

    scores: Array  # [sources, rows, classes]
    offsets: Scalar  # broadcast to [rows, classes]
    targets: Array  # [rows, classes]: one-hot, times each row's weight
    prior_mean: Array  # [sources]
    prior_precision: Array  # [sources]

    def log_prob(self, log_weights: Array) -> Array:
        """Return the unnormalised log posterior density of `log_weights[sources]`."""
        xp = self.scores.__array_namespace__()
        logits = (xp.exp(log_weights)[:, None, None] * self.scores).sum(axis=0) + self.offsets
        log_prior = -0.5 * self.prior_precision @ (log_weights - self.prior_mean) ** 2
        return (self.targets * log_softmax(logits)).sum() + log_prior


class NewtonState(NamedTuple):
    """The state of the search for the mode."""

    log_weights: Array
    last_step: Array
    step_count: int

    @property
    def converged(self) -> Array:
        """Whether the last step was small."""
        return get_namespace(self.last_step).abs(self.last_step).max() < _CONVERGENCE_TOLERANCE


def find_mode(objective: StackingObjective) -> NewtonState:
    """Maximise `objective` by damped Newton steps."""
    xp = objective.scores.__array_namespace__()
    precision = objective.prior_precision
    row_weights = objective.targets.sum(axis=1, keepdims=True)
    identity = xp.eye(len(precision), dtype=objective.scores.dtype)

    def take_newton_step(state: NewtonState) -> NewtonState:
        terms = xp.exp(state.log_weights)[:, None, None] * objective.scores
        probabilities = softmax(terms.sum(axis=0) + objective.offsets)
        centred = (terms - (probabilities * terms).sum(axis=2, keepdims=True)).reshape(len(terms), -1)
        gradient = centred @ objective.targets.reshape(-1)
        fisher = (centred * (row_weights * probabilities).reshape(-1)) @ centred.T
        # The exact negative Hessian, with its diagonal term bounded below to keep it positive definite.
        curvature = fisher + identity * xp.maximum(precision - gradient, precision / 4)
        gradient = gradient - precision * (state.log_weights - objective.prior_mean)
        step = xp.tanh(invert_positive_definite(curvature) @ gradient)
        return NewtonState(state.log_weights + step, step, state.step_count + 1)

    start = NewtonState(objective.prior_mean, 0 * objective.prior_mean, 0)
    return iterate(take_newton_step, start, _MAX_NEWTON_STEPS, lambda s: xp.abs(s.last_step).max() < _STOP_TOLERANCE)
