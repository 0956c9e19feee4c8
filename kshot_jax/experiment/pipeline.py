"""The pipeline of every experiment: images, features, base weights, priors, episodes, records."""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np
from filelock import FileLock, Timeout
from ml_collections import ConfigDict

from kshot_jax.data.dataset import Dataset
from kshot_jax.data.embeddings import save_embeddings
from kshot_jax.data.episodes import count_queries_per_class
from kshot_jax.data.label_tables import write_table
from kshot_jax.data.splits import ClassSplit
from kshot_jax.errors import InputError
from kshot_jax.evaluation.benchmark import build_comparison
from kshot_jax.evaluation.metrics import compute_head_accuracy
from kshot_jax.experiment.analyses.catalogue import ANALYSES
from kshot_jax.experiment.cache import StageCache, get_versions
from kshot_jax.experiment.concurrency import ProgressCallback, prefetch
from kshot_jax.experiment.config.plugins import wrap_plugin_errors
from kshot_jax.experiment.config.settings import list_prior_names, validate_runs
from kshot_jax.experiment.context import Context
from kshot_jax.experiment.stages.features import extract_features
from kshot_jax.experiment.stages.kshot import EpisodeStage, MethodResult, plan_episodes
from kshot_jax.experiment.stages.methods import MethodFactory
from kshot_jax.experiment.stages.networks import describe_training
from kshot_jax.experiment.stages.prior_fitting import PriorFittingStage, count_held_out_classes
from kshot_jax.experiment.stages.sources import SourceLoader
from kshot_jax.experiment.stages.weights import BaseWeights
from kshot_jax.progress import log_message
from kshot_jax.report.exports import slugify
from kshot_jax.report.findings import list_findings
from kshot_jax.report.records import Record
from kshot_jax.report.results import write_results

_EPISODE_COLUMNS = ("variant", "method", "shots", "episode", "accuracy", "nll", "confidence", "converged", "classes")


def _validate_against_data(config: ConfigDict, data: Dataset, split: ClassSplit) -> None:
    pool, plans = plan_episodes(config, data, split)
    if plans and config.kshot.ways > len(pool.class_names):
        raise InputError(
            f"kshot.ways must be <= {len(pool.class_names)}, got {config.kshot.ways}: the split '{config.data.split}' "
            f"has {len(pool.class_names)} {config.kshot.classes} classes, of {len(data.class_names)} in the data."
        )
    for plan in plans:
        count_queries_per_class(pool, plan)
    if list_prior_names(config) and config.multiset.retrain:
        count_held_out_classes(config, len(split.base))


def _build_data_record(context: Context) -> Record:
    data = context.data
    record = {
        "source": context.config.data.source,
        "description": data.description,
        "split": context.config.data.split,
        "source_has_split": bool(data.test_classes),
        "features": data.x.shape[1],
        "base_classes": [data.class_names[index] for index in context.split.base],
        "validation_classes": [data.class_names[index] for index in context.split.validation],
        "new_classes": [data.class_names[index] for index in context.split.new],
    }
    has_known_classes = set(data.trained_classes) <= set(data.class_names)
    if data.head is not None and len(data.head) == len(data.trained_classes) and has_known_classes:
        test = data.select_classes(np.array([data.class_names.index(name) for name in data.trained_classes]), "test")
        if len(test.y) and not context.config.network.use_test_images:
            record["network_accuracy"] = compute_head_accuracy(data.head, test.x, test.y)
    return record


def _run_variant(context: Context) -> tuple[dict[str, list[Record]], list[MethodResult]]:
    """Return the variant's records under their keys in `results.json`, and each method's per-episode results."""
    weights = BaseWeights(context)
    priors = PriorFittingStage(weights)
    episodes = EpisodeStage(context)
    data_record = _build_data_record(context) | {"skipped_priors": priors.skipped_names}
    factory = MethodFactory(episodes, priors)

    def evaluate_prior_free_methods(on_progress: ProgressCallback) -> None:
        for method, plan in itertools.product(factory.list_prior_free_methods(), episodes.plans):
            episodes.compute_outcomes(method, plan, on_progress)

    # These methods mostly hold the GIL, which retraining does not need, whereas tracing the later programs does.
    with prefetch(evaluate_prior_free_methods if priors.names else lambda _: None) as stop_prefetching:
        if priors.names:
            data_record["weights"] = weights.build_record()
        prior_records = priors.build_records() if priors.names else []
        stop_prefetching()
        results = episodes.evaluate(list(factory.list_methods())) if episodes.plans else []
    analyses = {name: ANALYSES[name](priors, episodes) for name in context.config.analyses}
    return {
        "data": [data_record],
        "concept": prior_records,
        "kshot": [result.record for result in results],
        "analyses": [{"name": name, **analysis} for name, analysis in analyses.items() if analysis],
    }, results


def _add_variant_comparisons(results: list[MethodResult]) -> None:
    """Compare each result with the same method's in the first variant that ran it on the same episodes."""
    references: dict[tuple[str, str], MethodResult] = {}
    for result in results:
        method = result.record["method"]
        reference = references.setdefault((method, result.episodes_key), result)
        if reference is not result:
            comparison = build_comparison(result.outcomes.scores, reference.outcomes.scores, method, result.restarts)
            result.record["versus_variant"] = comparison | {"variant": reference.record["variant"]}


def _list_episode_rows(results: list[MethodResult]) -> Iterator[tuple[str | float, ...]]:
    for result in results:
        scores, diagnostics = result.outcomes
        query_count, confidence_sum, _ = scores.bins.sum(axis=2).T
        columns = (scores.accuracy, scores.nll, confidence_sum / query_count, diagnostics.converged.astype(int))
        prefix = [result.record[key] for key in ("variant", "method", "shots")]
        for index, values in enumerate(zip(*(column.tolist() for column in columns), strict=True)):
            yield *prefix, index, *values, result.episode_classes[index]


def run_experiment(config: ConfigDict, workdir: Path) -> Record:
    """Validate every variant, then run them, write the report to `workdir` and return the results."""
    loader = SourceLoader()
    runs = {label: (variant, *loader.load(variant)) for label, variant in validate_runs(config, ANALYSES).items()}
    for run in runs.values():
        _validate_against_data(*run)
    for message in dict.fromkeys(filter(None, (describe_training(*run) for run in runs.values()))):
        log_message(message)
    results: Record = {"config": json.loads(config.to_json()), "versions": get_versions()}
    results |= {"data": [], "concept": [], "kshot": [], "analyses": [], "seconds": {}}
    try:
        workdir.mkdir(parents=True, exist_ok=True)
        lock = FileLock(workdir / f".lock-{jax.process_index()}").acquire(timeout=0)
    except Timeout as error:
        raise InputError(f"Another run is using {workdir}; wait for it, or choose another --workdir.") from error
    except OSError as error:
        raise InputError(f"Cannot use {workdir} as the workdir: {error.strerror}.") from error
    method_results: list[MethodResult] = []
    with lock:
        for label, (variant, data, split) in runs.items():
            if label:
                log_message(f"Running '{label}'")
            cache = StageCache(workdir / "cache")
            context = Context(variant, extract_features(variant, data, split, cache), split, cache)
            if variant.data.save_features and jax.process_index() == 0:
                save_embeddings(workdir / f"{slugify('features', label)}.npz", context.data)
            with wrap_plugin_errors(variant):
                records_by_key, variant_results = _run_variant(context)
            for key, records in records_by_key.items():
                for record in records:
                    record["variant"] = label
                results[key] += records
            method_results += variant_results
            results["seconds"][label] = cache.get_durations()
        _add_variant_comparisons(method_results)
        results["findings"] = list_findings(results)
        if jax.process_index() == 0:
            write_table(workdir / "episodes.csv", _EPISODE_COLUMNS, _list_episode_rows(method_results), decimals=None)
            write_results(results, workdir)
    return results
