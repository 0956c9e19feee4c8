"""Phases 3 and 4: evaluates every method on the same episodes."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from ml_collections import ConfigDict
from numpy.typing import ArrayLike

from kshot_jax.data.dataset import Dataset
from kshot_jax.data.episodes import (
    EpisodePlan,
    Episodes,
    count_queries_per_class,
    draw_episode_classes,
    draw_episodes,
    make_feasible_plan,
)
from kshot_jax.data.splits import ClassSplit
from kshot_jax.evaluation.baselines import TunedValues
from kshot_jax.evaluation.benchmark import Outcomes, Predictions, as_tasks, build_comparison, build_record
from kshot_jax.evaluation.metrics import compute_scores
from kshot_jax.experiment.cache import name_by_index
from kshot_jax.experiment.concurrency import ProgressCallback, run_concurrently
from kshot_jax.experiment.config.settings import SCALED_SUFFIX
from kshot_jax.experiment.context import Context
from kshot_jax.io.paths import compute_hash
from kshot_jax.parallel import is_cpu_backend
from kshot_jax.progress import create_progress_bar
from kshot_jax.report.records import Record


class MethodSpec(NamedTuple):
    """A method to evaluate at every number of shots."""

    key: str
    title: str
    kind: str  # prior, scaled prior, classifier or baseline
    predict: Callable[..., Predictions]  # Takes tasks and, for a prior, an optional scale.
    episode_count: int
    reference: str  # The key of the method that it is compared with.
    cache_inputs: object = None  # JSON that, with the episodes, determines the predictions.
    is_sampled: bool = False
    is_custom: bool = False  # Defined in an included file.
    tune: Callable[[int, int], TunedValues] | None = None  # Takes the numbers of ways and shots.


class MethodResult(NamedTuple):
    """The results of one method at one number of shots."""

    record: Record
    outcomes: Outcomes
    episode_classes: list[str]
    episodes_key: str  # Equal for results on the same episodes.
    restarts: int


def plan_episodes(config: ConfigDict, data: Dataset, split: ClassSplit) -> tuple[Dataset, list[EpisodePlan]]:
    """Return the examples that episodes are drawn from, and a plan for each number of shots."""
    settings = config.kshot
    pool = data.select_classes(split.new if settings.classes == "new" else split.base)
    from_test = settings.from_test and bool(pool.is_test.any())
    return pool, [
        EpisodePlan(settings.ways, shots, settings.queries, settings.restarts, from_test) for shots in settings.shots
    ]


class EpisodeStage:
    """Draws a variant's test and tuning episodes, and evaluates methods on them."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.config = context.config
        self.pool, self.plans = plan_episodes(context.config, context.data, context.split)
        self._draw_episodes = functools.lru_cache(8)(functools.partial(draw_episodes, self.pool))
        self.get_tuning_episodes = functools.cache(self._draw_tuning_episodes)
        # Tuning and testing share compiled programs if their tables and query counts have the same size.
        row_count = max(len(self.pool.y), len(context.tuning.y))
        self.get_table = functools.cache(lambda data: np.resize(data.x, (row_count, data.x.shape[1])))

    def _draw_tuning_episodes(self, ways: int, shots: int, count: int) -> Episodes:
        plan = make_feasible_plan(self.context.tuning, ways, shots, 15)._replace(queries=0)
        episodes = draw_episodes(self.context.tuning, plan, self.config.seed + 1, count)
        query_indices = np.arange(count_queries_per_class(self.pool, self.plans[0]._replace(shots=shots)))
        query = episodes.query.reshape(count, plan.ways, -1).take(query_indices, axis=2, mode="wrap")
        return episodes._replace(query=query.reshape(count, -1))

    def compute_outcomes(
        self, method: MethodSpec, plan: EpisodePlan, on_progress: ProgressCallback = lambda _: None
    ) -> Outcomes:
        """Run a method on its episodes, which are cached in chunks so that an interrupted run loses little."""

        def run_chunk(start: int, stop: int) -> dict[str, ArrayLike]:
            episodes = self._draw_episodes(plan, self.config.seed, stop, start)
            log_probs, diagnostics = method.predict(as_tasks(episodes, self.get_table(self.pool)))
            return name_by_index(*compute_scores(log_probs, episodes.query_labels), *diagnostics)

        chunk_size = (50 if method.is_sampled else 1000) * (1 if is_cpu_backend() else 20)
        tuned = method.tune(plan.ways, plan.shots) if method.tune else None
        inputs = [self.context.cache_key, self.config.kshot.classes, plan, method.key, method.cache_inputs, tuned]
        chunks = []
        for start in range(0, method.episode_count, chunk_size):
            stop = min(start + chunk_size, method.episode_count)
            compute = functools.partial(run_chunk, start, stop)
            persist = not method.is_custom
            arrays = self.context.cache.get_or_compute("kshot", [inputs, start, stop], compute, method.key, persist)
            chunks.append(arrays.values())
            on_progress(stop - start)
        return Outcomes.from_arrays([np.concatenate(parts) for parts in zip(*chunks, strict=True)])

    def _compute_all_outcomes(self, methods: list[MethodSpec]) -> dict[EpisodePlan, dict[str, Outcomes]]:
        outcomes: dict[EpisodePlan, dict[str, Outcomes]] = {plan: {} for plan in self.plans}

        def run_group(group: list[tuple[MethodSpec, EpisodePlan]], on_progress: ProgressCallback) -> None:
            for method, plan in group:
                outcomes[plan][method.key] = self.compute_outcomes(method, plan, on_progress)

        # Runs that share a compiled program or a learned prior use one thread, and the slowest start first.
        groups: dict[object, list[tuple[MethodSpec, EpisodePlan]]] = {}
        built_in = [method for method in methods if not method.is_custom]
        built_in.sort(key=lambda method: (not method.is_sampled, method.kind != "classifier"))
        for method, plan in itertools.product(built_in, sorted(self.plans, key=lambda plan: -plan.shots)):
            is_prior = "prior" in method.kind
            point_estimate_key = method.key.removesuffix(SCALED_SUFFIX) if is_prior else method.kind
            groups.setdefault(plan if is_prior and method.is_sampled else point_estimate_key, []).append((method, plan))
        total = len(self.plans) * sum(method.episode_count for method in methods)
        with create_progress_bar("Episodes", total, "episode") as bar:
            # User-defined methods run first, to fail early, and alone, since they may not be thread-safe.
            run_group([(method, plan) for method in methods if method.is_custom for plan in self.plans], bar.update)
            run_concurrently(run_group, list(groups.values()), bar.update)
        return outcomes

    def _build_records(
        self, plan: EpisodePlan, methods: list[MethodSpec], outcomes: dict[str, Outcomes]
    ) -> Iterator[Record]:
        built_in = [m.key for m in methods if not m.is_custom and m.episode_count == self.config.kshot.episodes]
        best = max(built_in, key=lambda key: outcomes[key].scores.accuracy.mean(), default="")
        for method in methods:
            record = {"method": method.key, "title": method.title, "kind": method.kind, "own": method.is_custom}
            record |= {"ways": plan.ways, "shots": plan.shots, **build_record(outcomes[method.key], plan.restarts)}
            if method.kind == "scaled prior" and method.tune:
                record["scale"] = method.tune(plan.ways, plan.shots).hyperparameter
            scores = outcomes[method.key].scores
            for field, other in (("versus", method.reference), ("versus_best", best if method.is_custom else "")):
                if other in outcomes and other != method.key:
                    record[field] = build_comparison(scores, outcomes[other].scores, other, plan.restarts)
            yield record

    def evaluate(self, methods: list[MethodSpec]) -> list[MethodResult]:
        """Evaluate each method at each number of shots."""
        names = self.pool.class_names
        results = []
        for plan, outcomes in self._compute_all_outcomes(methods).items():
            episode_classes = [
                " | ".join(names[label] for label in draw_episode_classes(len(names), plan, self.config.seed, index))
                for index in range(self.config.kshot.episodes)
            ]
            episodes_key = compute_hash(self.pool.y, self.pool.is_test, names, plan, self.config.seed)
            results += [
                MethodResult(record, outcomes[record["method"]], episode_classes, episodes_key, plan.restarts)
                for record in self._build_records(plan, methods, outcomes)
            ]
        return results
