"""Fits the hyperparameters of `fit_collection` on simulated labelling of collections with known labels.

    python -m tools.fit_collection_hyperparameters collections.npz --domains domains.npz --left-out runs/left-out

The packaged file is fitted on everything. `--left-out` gets one file for each collection, fitted without it, for
`benchmarks/labelling.py`. The graph's and the classifier's numbers take one Newton step each from their starting
values on the predictive log loss, the regressions maximize the likelihood, and the kernel's sharpness minimizes the
errors during labelling.
"""

import argparse
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, logit, logsumexp
from scipy.stats import binom, norm

from benchmarks.simulation import Collection, mark_correct, read_collections, read_domains, simulate_labelling
from kshot_jax.array_ops import MASKED_LOGIT, TINY
from kshot_jax.collection.calibration import CalibrationInputs, calibrate
from kshot_jax.collection.graph import CollectionGraph, build_graph
from kshot_jax.collection.hyperparameters import (
    PACKAGED_PATH,
    CalibrationHyperparameters,
    ClassifierHyperparameters,
    CollectionHyperparameters,
    GraphHyperparameters,
    format_collection_hyperparameters,
    load_collection_hyperparameters,
)
from kshot_jax.collection.row_scores import score_rows
from kshot_jax.collection.task import encode_task
from kshot_jax.io.atomic import write_text

START = CollectionHyperparameters(
    GraphHyperparameters(whitening=20, neighbor_rate=0.4, similarity_exponent=3, diffusion_length=3.5),
    ClassifierHyperparameters(
        weight_variance=30,
        intercept_variance=0.15,
        smoothed_odds=1.2,
        block_prior_count=8,
        name_weight_mean=1,
        name_weight_scale=0.6,
        name_centering=0.5,
        coverage_noise=0.3,
    ),
    CalibrationHyperparameters((2.0, *[0.0] * 11), (0.0,) * 6, 0.0, 0.0, (0.0,) * 4),
    kernel_sharpness=6,
)
STEP_FACTOR = 1.5
ROWS_PER_STATE = 32
MAX_ACTIVE_STEPS = 13
# Shots per known class, and whether the classes have names.
EXAMPLE_SETTINGS = ((0, True), (0, True), (1, True), (2, True), (2, True), (2, False), (5, True))
EFFECTS = np.linspace(-8, 8, 81)


class State(NamedTuple):
    """A moment of a simulated session."""

    source: str
    collection: Collection
    graph: CollectionGraph  # under the starting hyperparameters
    labels: dict[int, int]
    class_vectors: dict[int, np.ndarray]


class Observation(NamedTuple):
    """The calibration's inputs for a state's unlabelled rows, and their true class indices, or -1 if unknown."""

    inputs: CalibrationInputs
    targets: np.ndarray
    effect_features: np.ndarray | None = None


def draw_states(source: str, collection: Collection, seed: int) -> Iterator[State]:
    """Yield the states of active labelling, of random labelling, and of a few examples of some of the classes."""
    rng = np.random.default_rng(seed)
    graph = build_graph(collection.x, None, START.graph)
    active = collection if seed % 4 != 3 else collection._replace(class_vectors=None)
    for labels, posterior in itertools.islice(simulate_labelling(active, START), MAX_ACTIVE_STEPS):
        if 2 * len(labels) < len(collection.y):
            yield State(source, collection, graph, labels, active.get_names(posterior.classes.tolist()))
    for count in (5, 15, len(collection.y) // 8):
        labels = {row: collection.y[row] for row in rng.permutation(len(collection.y))[:count]}
        yield State(source, collection, graph, labels, collection.get_names(sorted(set(labels.values()))))
    class_count = len(np.unique(collection.y))
    settings = [(count, *setting) for setting in EXAMPLE_SETTINGS for count in (class_count, class_count // 2)]
    for count, shots, has_names in [
        *settings,
        (1, 0, True),
        (2, 0, True),
        (1, 2, True),
        (1, 5, False),
        (2, 3, True),
        (2, 5, False),
    ]:
        classes, labels = collection.draw_examples(count, shots, rng)
        names = collection.get_names(classes if has_names else [])
        if (labels or names) and len(labels) < len(collection.y):
            yield State(source, collection, graph, labels, names)


def observe_states(states: Sequence[State], hyperparameters: CollectionHyperparameters) -> list[Observation]:
    observations = []
    for _, group in itertools.groupby(states, key=lambda state: id(state.graph)):
        graph = None
        for state in group:
            if hyperparameters.graph == START.graph:
                graph = state.graph
            graph = graph or build_graph(state.collection.x, None, hyperparameters.graph)
            classes, task = encode_task(graph.features.shape, 0, state.labels, (), state.class_vectors, None)
            scores = score_rows(hyperparameters.classifier, graph, task)
            batches = [scores.get_calibration_inputs(batch) for batch in graph.batches]
            batches = [
                b._replace(frequency_logits=np.broadcast_to(b.frequency_logits, b.logits.shape)) for b in batches
            ]
            positions = np.argsort(np.concatenate([batch.rows for batch in graph.batches]))
            rows = np.setdiff1d(np.arange(graph.row_count), task.rows)
            y = state.collection.y[rows]
            targets = np.where(np.isin(y, classes), np.searchsorted(classes, y), -1)
            inputs = CalibrationInputs(
                *(np.concatenate(parts)[positions[rows]] for parts in zip(*batches, strict=True))
            )
            observations.append(Observation(inputs, targets, scores.collection_statistics.effect_features))
    return observations


def stack_observations(observations: Sequence[Observation]) -> Observation:
    """Join equally many random rows of each observation, padding the classes."""
    rng = np.random.default_rng(0)
    width = max(observation.inputs.logits.shape[1] for observation in observations)
    parts = []
    for (logits, *class_terms, known, temperature), targets, _ in observations:
        rows = rng.choice(len(targets), ROWS_PER_STATE)
        padding = ((0, 0), (0, width - logits.shape[1]))
        logits = np.pad(logits[rows], padding, constant_values=MASKED_LOGIT)
        class_terms = [np.pad(term[rows], padding) for term in class_terms]
        parts.append((logits, *class_terms, known[rows], temperature[rows], targets[rows]))
    *per_row, targets = map(np.concatenate, zip(*parts, strict=True))
    return jax.device_put(Observation(CalibrationInputs(*per_row), targets))


def unflatten_calibration(values: Sequence[float]) -> CalibrationHyperparameters:
    return jax.tree.unflatten(jax.tree.structure(START.calibration), list(values))


@jax.jit
@jax.value_and_grad
def compute_log_loss(values: jax.Array, data: Observation, weights: jax.Array) -> jax.Array:
    predictions = calibrate(unflatten_calibration(values), data.inputs)
    own = jnp.take_along_axis(predictions.class_probabilities, jnp.maximum(data.targets, 0)[:, None], axis=1)[:, 0]
    known_loss = jax.nn.softplus(-predictions.known_logits) - jnp.log(own + 1e-12)
    return weights @ jnp.where(data.targets >= 0, known_loss, jax.nn.softplus(predictions.known_logits)) / weights.sum()


def fit_regressions(
    data: Observation, is_training: np.ndarray, start: CalibrationHyperparameters
) -> tuple[CalibrationHyperparameters, float]:
    """Return the regressions with the least log loss on the states that `is_training` marks, and that loss."""
    weights = np.repeat(is_training, ROWS_PER_STATE).astype(np.float32)

    def evaluate(values: np.ndarray) -> tuple[float, np.ndarray]:
        loss, gradient = compute_log_loss(values.astype(np.float32), data, weights)
        return float(loss), np.asarray(gradient, float)

    options = {"maxcor": 30, "ftol": 1e-7}
    result = minimize(evaluate, np.array(jax.tree.leaves(start)), jac=True, method="L-BFGS-B", options=options)
    return unflatten_calibration(result.x.tolist()), result.fun


def fit_effect_scale(observations: Sequence[Observation], calibration: CalibrationHyperparameters) -> tuple[float, ...]:
    """Maximize the likelihood of each state's number of correct predictions, with the random effect integrated out."""
    log_likelihoods = []
    for inputs, targets, _ in observations:
        predictions = calibrate(calibration, inputs)
        confidence = predictions.class_probabilities.max(axis=1) * expit(predictions.known_logits)
        accuracies = expit(logit(confidence) + EFFECTS[:, None]).mean(axis=1)
        correct_count = np.sum(predictions.class_probabilities.argmax(axis=1) == targets)
        log_likelihoods.append(np.log(binom.pmf(correct_count, len(targets), accuracies) + TINY))
    features = np.stack([observation.effect_features for observation in observations])

    def compute_loss(coefficients: np.ndarray) -> float:
        log_prior = norm.logpdf(EFFECTS, scale=np.exp(features @ coefficients)[:, None])
        return np.mean(logsumexp(log_prior, axis=1) - logsumexp(log_prior + log_likelihoods, axis=1))

    return tuple(minimize(compute_loss, np.zeros(features.shape[1])).x.tolist())


def scale_value(
    hyperparameters: CollectionHyperparameters, group: str, name: str, exponent: float
) -> CollectionHyperparameters:
    values = getattr(hyperparameters, group)
    return hyperparameters._replace(**{group: values._replace(**{name: getattr(values, name) * STEP_FACTOR**exponent})})


def find_minimum(lower: float, middle: float, upper: float) -> float:
    """Return the minimum in [-1, 1] of the parabola through losses at -1, 0 and 1."""
    grid = np.linspace(-1, 1, 21)
    return float(grid[np.argmin((upper - lower) * grid + (upper + lower - 2 * middle) * grid**2)])


def compute_labelling_loss(collection: Collection, hyperparameters: CollectionHyperparameters) -> float:
    """Return the mean log number of errors over the first batches of active labelling."""
    steps = itertools.islice(simulate_labelling(collection, hyperparameters), MAX_ACTIVE_STEPS)
    return np.mean([np.log1p(np.sum(~mark_correct(posterior, collection.y))) for _, posterior in steps])


def search_priors(
    states: Sequence[State], sources: Sequence[str | None]
) -> dict[str | None, CollectionHyperparameters]:
    """Fit the graph's and the classifier's numbers, once without each of `sources`."""
    is_training = {source: np.array([state.source != source for state in states]) for source in sources}
    data = stack_observations(observe_states(states, START))
    base = {source: fit_regressions(data, is_training[source], START.calibration) for source in sources}
    fitted = dict.fromkeys(sources, START)
    for group in ("graph", "classifier"):
        for name in getattr(START, group)._fields:
            sides = [stack_observations(observe_states(states, scale_value(START, group, name, e))) for e in (-1, 1)]
            for source, (calibration, loss) in base.items():
                lower, upper = (fit_regressions(side, is_training[source], calibration)[1] for side in sides)
                fitted[source] = scale_value(fitted[source], group, name, find_minimum(lower, loss, upper))
            print(name, [round(getattr(getattr(values, group), name), 3) for values in fitted.values()], flush=True)
    return fitted


def fit_calibration(
    states: Sequence[State], source: str | None, hyperparameters: CollectionHyperparameters
) -> CollectionHyperparameters:
    """Fit the three regressions without the states of `source`."""
    observations = observe_states([state for state in states if state.source != source], hyperparameters)
    calibration, _ = fit_regressions(stack_observations(observations), np.ones(len(observations)), START.calibration)
    calibration = calibration._replace(log_effect_scale=fit_effect_scale(observations, calibration))
    return hyperparameters._replace(calibration=calibration)


def fit_sharpness(
    samples: Sequence[Collection], hyperparameters: CollectionHyperparameters
) -> CollectionHyperparameters:
    """Fit the sharpness of the selection's kernel to the errors of active labelling on `samples`."""
    candidates = [
        hyperparameters._replace(kernel_sharpness=START.kernel_sharpness * STEP_FACTOR**e) for e in (-1, 0, 1)
    ]
    losses = [np.mean([compute_labelling_loss(sample, candidate) for sample in samples]) for candidate in candidates]
    return hyperparameters._replace(kernel_sharpness=START.kernel_sharpness * STEP_FACTOR ** find_minimum(*losses))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("collections", type=Path, help="a file from `benchmarks/labelling.py embed`")
    parser.add_argument("--domains", type=Path, help="a file from `benchmarks/domains.py embed`, as further data")
    parser.add_argument("--output", type=Path, default=PACKAGED_PATH)
    parser.add_argument("--left-out", type=Path, help="a directory for the fits that leave out one collection each")
    parser.add_argument("--seeds", type=int, default=3, help="subsamples of each collection")
    parser.add_argument(
        "--calibration-only", action="store_true", help="refit only the regressions of the existing files"
    )
    arguments = parser.parse_args()

    collections = read_collections(arguments.collections)
    samples = [(name, value.subsample(seed)) for name, value in collections.items() for seed in range(arguments.seeds)]
    samples += [(name, value.make_dominated(seed=0)) for name, value in collections.items()]
    samples += [(name, value.make_weak(seed=0)) for name, value in collections.items()]
    if arguments.domains:
        samples += read_domains(arguments.domains).items()
    paths = {None: arguments.output}
    if arguments.left_out:
        paths |= {name: arguments.left_out / f"{name}.json" for name in collections}
    states = [state for seed, sample in enumerate(samples) for state in draw_states(*sample, seed)]
    if arguments.calibration_only:
        priors = {source: load_collection_hyperparameters(path) for source, path in paths.items()}
    else:
        priors = search_priors(states, list(paths))
    for source, path in paths.items():
        fitted = fit_calibration(states, source, priors[source])
        if not arguments.calibration_only:
            fitted = fit_sharpness([sample for name, sample in samples[::2] if name != source], fitted)
        write_text(path, format_collection_hyperparameters(jax.tree.map(lambda value: round(value, 4), fitted)) + "\n")
        print(f"Wrote {path}", flush=True)


if __name__ == "__main__":
    main()
