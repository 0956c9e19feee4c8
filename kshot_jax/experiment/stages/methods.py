"""Builds the methods that a config asks for: priors, the default classifier, baselines and user-defined methods."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from kshot_jax.api import fit_posterior, predict_log_probs, predict_tasks
from kshot_jax.array_ops import l2_normalize
from kshot_jax.discriminant.learned_prior import LearnedPrior
from kshot_jax.discriminant.prior_fitting import learn_prior
from kshot_jax.errors import InputError
from kshot_jax.evaluation.baselines import (
    BASELINES,
    PRIOR_SCALES,
    Baseline,
    TunedValues,
    predict_baseline,
    tune_baseline,
)
from kshot_jax.evaluation.benchmark import Predictions, as_tasks, with_trivial_diagnostics
from kshot_jax.evaluation.custom_methods import EpisodeFunction, Learner, as_function, is_method, validate_log_probs
from kshot_jax.experiment.cache import name_by_index
from kshot_jax.experiment.config.plugins import load_plugins, wrap_plugin_errors
from kshot_jax.experiment.config.settings import CLASSIFIER_METHODS, SCALED_SUFFIX, resolve_inference_method
from kshot_jax.experiment.context import Context
from kshot_jax.experiment.stages.kshot import EpisodeStage, MethodSpec
from kshot_jax.experiment.stages.prior_fitting import PriorFittingStage
from kshot_jax.inference import Nuts
from kshot_jax.priors.base import Prior
from kshot_jax.priors.bias import express_as_student_t
from kshot_jax.softmax.batched import Tasks, solve_tasks

_TUNING_EPISODES = 200
_MAX_TUNING_SUPPORT_EXAMPLES = 20_000  # Summed over the tuning episodes.
# A Gaussian prior samples about a third more slowly in the Student-t's program, but saves compiling one of its own.
_MAX_SHARED_PROGRAM_EPISODES = 200
_INFERENCE_TITLES = {"map": "MAP", "adam": "Adam", "nuts": "NUTS", "advi": "ADVI", "advi-fullrank": "full-rank ADVI"}


def learn_base_prior(context: Context) -> LearnedPrior:
    """Learn the default classifier's prior, validated on the validation classes if there are any."""
    tuning = context.tuning
    if len(context.split.validation):
        base = context.data.select_classes(context.split.base)
        return learn_prior(base.x, base.y, (tuning.x, tuning.y), seed=context.config.seed)
    return learn_prior(tuning.x, tuning.y, seed=context.config.seed)


class MethodFactory:
    """Creates each `MethodSpec` of a variant. Fitting and tuning are deferred until a method first predicts."""

    def __init__(self, episodes: EpisodeStage, priors: PriorFittingStage) -> None:
        self.episodes = episodes
        self.priors = priors
        self.context = episodes.context
        self.config = episodes.config
        self._get_learned_prior = functools.cache(lambda: learn_base_prior(self.context))
        self._get_priors = functools.cache(priors.fit_priors)

    def _make_spec(
        self, key: str, title: str, kind: str, predict: Callable[..., Predictions], inference: str = ""
    ) -> MethodSpec:
        spec = MethodSpec(key, title, kind, predict, self.config.kshot.episodes, self.config.kshot.reference)
        if not inference:
            return spec
        method = resolve_inference_method(self.config, inference)
        return spec._replace(
            key=f"{key}/{inference}",
            title=f"{title}, {_INFERENCE_TITLES[inference]}",
            cache_inputs=dataclasses.astuple(method),
            is_sampled=method.total_draws > 1,
        )

    def _add_tuning(self, spec: MethodSpec, baseline: Baseline) -> MethodSpec:
        """Make `spec` predict with the values that have the lowest NLL on episodes of the tuning classes."""

        def transform(x: np.ndarray) -> np.ndarray:
            return l2_normalize(x - self.context.base.x.mean(axis=0)) if baseline.normalizes_features else x

        @functools.cache
        def tune(ways: int, shots: int) -> TunedValues:
            count = min(_TUNING_EPISODES, max(_MAX_TUNING_SUPPORT_EXAMPLES // (ways * shots), 10))
            if spec.is_sampled or self.config.smoke:
                count = min(count, spec.episode_count, _TUNING_EPISODES // 4)

            def search() -> TunedValues:
                episodes = self.episodes.get_tuning_episodes(ways, shots, count)
                tasks = as_tasks(episodes, transform(self.episodes.get_table(self.context.tuning)))
                return tune_baseline(baseline, tasks, episodes.query_labels)

            plan = self.episodes.plans[0]._replace(shots=shots)
            inputs = [self.context.cache_key, spec.key, spec.cache_inputs, plan, self.config.kshot.classes, count]
            arrays = self.context.cache.get_or_compute(
                "tuning", inputs, lambda: name_by_index(*search()), f"{spec.key}, tuning", not spec.is_custom
            )
            return TunedValues(*map(float, arrays.values()))

        def predict(tasks: Tasks) -> Predictions:
            assert tasks.table is not None
            tuned = tune(tasks.ways, tasks.labels.shape[1] // tasks.ways)
            return predict_baseline(baseline, tuned, tasks._replace(table=transform(tasks.table)))

        return spec._replace(predict=predict, tune=tune)

    def _make_classifier(self, key: str, inference: str) -> MethodSpec:
        method = resolve_inference_method(self.config, inference) if inference else None
        inputs = CLASSIFIER_METHODS[key]
        pool = self.episodes.pool

        def predict(tasks: Tasks) -> Predictions:
            assert tasks.query is not None
            options: dict[str, Any] = {"unlabelled": tasks.query} if inputs.pool else {}
            if inputs.names and pool.class_vectors is not None:
                classes = pool.y[tasks.support.reshape(len(tasks.support), tasks.ways, -1)[..., 0]]
                options["class_vectors"] = pool.class_vectors[classes]
            if inputs.examples:
                prior = self._get_learned_prior() if inputs.prior else None
                return predict_tasks(tasks, prior, method, self.config.seed, **options)
            log_probs = [
                predict_log_probs(
                    fit_posterior(None, pool.x[:0], pool.y[:0], tasks.ways, class_vectors=v), pool.x[query]
                )
                for v, query in zip(options["class_vectors"], tasks.query, strict=True)
            ]
            return with_trivial_diagnostics(np.stack(log_probs))

        return self._make_spec(key, inputs.title, "classifier", predict, inference)

    def _make_custom_method(self, key: str, definition: object) -> MethodSpec:
        @functools.cache
        def get_function() -> EpisodeFunction:
            method = definition
            if isinstance(method, Learner):
                method = method.learn(self.context.base, self.context.tuning)
            if not is_method(method):
                raise InputError(f"The Learner '{key}' must return a function, or a classifier with predict_proba.")
            return as_function(method)

        def predict(tasks: Tasks) -> Predictions:
            assert tasks.query is not None
            x = self.episodes.pool.x
            episodes = zip(tasks.support, tasks.labels, tasks.query, strict=True)
            with wrap_plugin_errors(self.config, f"The method '{key}' failed"):
                outputs = [get_function()(x[support], labels.copy(), x[query]) for support, labels, query in episodes]
            return with_trivial_diagnostics(validate_log_probs(key, outputs, tasks.query.shape[1], tasks.ways))

        return self._make_spec(key, key, "baseline", predict)._replace(is_custom=True)

    def make_prior_method(
        self, key: str, title: str, inference: str, cache_inputs: object, get_priors: Callable[[], Sequence[Prior]]
    ) -> MethodSpec:
        """Build a softmax method with one prior per layer, which `cache_inputs` must determine."""
        method = resolve_inference_method(self.config, inference)
        hidden = (self.config.multiset.hidden,) if self.config.multiset.hidden else ()
        sampling = self.config.sampling
        shares_program = (
            isinstance(method, Nuts)
            and "student_t" in sampling.priors
            and 0 < sampling.episodes <= _MAX_SHARED_PROGRAM_EPISODES
            and inference not in self.config.kshot.inference
        )

        def predict(tasks: Tasks, scale: float = 1.0) -> Predictions:
            priors = [prior.scaled(scale) for prior in get_priors()]
            if shares_program:
                priors = [express_as_student_t(prior) for prior in priors]
            return solve_tasks(tasks, priors, method, hidden, self.config.seed)

        spec = self._make_spec(key, title, "prior", predict, inference)
        return spec._replace(cache_inputs=[spec.cache_inputs, self.priors.cache_key, cache_inputs, shares_program])

    def _make_method(self, key: str, inference: str) -> MethodSpec:
        custom_methods = load_plugins(self.config).methods
        if key in custom_methods:
            return self._make_custom_method(key, custom_methods[key])
        if key in CLASSIFIER_METHODS:
            return self._make_classifier(key, inference)
        if key in BASELINES:
            baseline = BASELINES[key]
            return self._add_tuning(self._make_spec(key, baseline.title, "baseline", baseline.compute_logits), baseline)
        hyperparameters = [self.priors.select_hyperparameters(key, layer) for layer in self.priors.list_layers(key)]
        title = self.priors.get_title(key)
        spec = self.make_prior_method(key, title, inference, hyperparameters, lambda: self._get_priors(key))
        return spec._replace(is_custom=key in self.priors.custom_names)

    def _expand_scales(self, spec: MethodSpec) -> Iterator[MethodSpec]:
        """Yield `spec`, and for a prior that `kshot.tune_scale` matches, a copy whose scale is tuned."""
        yield spec._replace(title=f"{spec.title}, fitted scale") if spec.kind == "prior" else spec
        if spec.kind == "prior" and any(fnmatchcase(spec.key, pattern) for pattern in self.config.kshot.tune_scale):
            scaled = spec._replace(
                key=spec.key + SCALED_SUFFIX, title=f"{spec.title}, tuned scale", kind="scaled prior"
            )
            yield self._add_tuning(scaled, Baseline("", spec.predict, PRIOR_SCALES))

    def list_prior_free_methods(self) -> list[MethodSpec]:
        """Return the built-in methods that do not depend on the base weights."""
        methods = (self._make_method(key, "") for key in self.config.kshot.methods if key not in self.priors.names)
        return [method for method in methods if not method.is_custom]

    def list_methods(self) -> Iterator[MethodSpec]:
        """Yield the methods that run on all episodes, and then the samplers, which run on the first ones."""
        kshot = self.config.kshot
        sampling = self.config.sampling
        sampled = [key for key in sampling.priors if key not in self.priors.skipped_names and sampling.episodes]
        prior_keys = (*(kshot.priors or self.config.concept.priors), *sampled)
        pairs = [(key, inference) for key in prior_keys if key in self.priors.names for inference in kshot.inference]
        pairs += [(key, "") for key in (*kshot.methods, *(key for key in sampled if key in CLASSIFIER_METHODS))]
        specs = {pair: self._make_method(*pair) for pair in pairs}
        for spec in specs.values():
            yield from self._expand_scales(spec)
        for key, inference in itertools.product(sampled, sampling.inference):
            if (key, inference) not in specs:
                point_estimate = next((spec.key for pair, spec in specs.items() if pair[0] == key), kshot.reference)
                sampler = self._make_method(key, inference)
                for spec in self._expand_scales(sampler._replace(episode_count=min(sampling.episodes, kshot.episodes))):
                    yield spec._replace(reference=kshot.reference if spec.tune else point_estimate)
