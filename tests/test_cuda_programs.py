"""Lowers the main programs for CUDA, which needs no GPU, with the batch sizes that an accelerator would get."""

import functools
import math
import re
import sys

import jax
import numpy as np
import pytest

import kshot_jax as ks
from kshot_jax import parallel
from kshot_jax.api import predict_tasks
from kshot_jax.backbones import execution, pretrained, siglip, transformer
from kshot_jax.priors.base import float32
from kshot_jax.priors.mixture import Mixture
from kshot_jax.priors.student import StudentT
from kshot_jax.softmax.batched import Tasks
from kshot_jax.softmax.retraining.multiset import draw_sets, retrain_heads

MAX_BUFFER_BYTES = 2**30
FEATURE_COUNT = 768
FEATURES = np.random.default_rng(0).random((4000, FEATURE_COUNT), np.float32)
IDENTITY = np.eye(FEATURE_COUNT + 1, dtype=np.float32)
STUDENT = StudentT(*float32(IDENTITY[0], IDENTITY, 50))
MIXTURE = Mixture(*float32(np.full(3, -np.log(3)), IDENTITY[:3], np.tile(IDENTITY, (3, 1, 1))))


class ProgramLowered(Exception):
    pass


@pytest.fixture
def lower_job(monkeypatch):
    """A function that returns the StableHLO text of the first program that a job would run."""

    def create_lowering_function(function, settings, *_):
        def lower(shared, items):
            traced = jax.jit(functools.partial(function, settings)).trace(shared, items)
            raise ProgramLowered(traced.lower(lowering_platforms=("cuda",)).as_text())

        return lower

    def lower_job(job):
        with pytest.raises(ProgramLowered) as exception_info:
            job()
        return str(exception_info.value)

    for name, module in list(sys.modules.items()):
        if name.startswith("kshot_jax.") and hasattr(module, "is_cpu_backend"):
            monkeypatch.setattr(module, "is_cpu_backend", lambda: False)
    monkeypatch.setattr(parallel, "_jit_chunk_function", create_lowering_function)
    return lower_job


def get_max_buffer_bytes(program):
    shapes = set(re.findall(r"tensor<((?:\d+x)+)[a-z]+(\d+)>", program))
    return max(math.prod(map(int, sizes.split("x")[:-1])) * int(bits) // 8 for sizes, bits in shapes)


def predict_episodes(prior, method, episode_count):
    support = np.zeros((episode_count, 25), np.int32)
    query = np.zeros((episode_count, 75), np.int32)
    predict_tasks(Tasks(support, support + np.arange(25) % 5, query, 5, FEATURES), prior, method)


def retrain_sets():
    sets = draw_sets(np.random.default_rng(0), np.arange(20), 2000, 5)
    retrain_heads(FEATURES, np.arange(4000) % 20, sets, [ks.isotropic_prior(1.0)])


def embed_images():
    config = transformer.TransformerConfig(
        FEATURE_COUNT, 1, 12, 4 * FEATURE_COUNT, 1e-6, "gelu_pytorch_tanh", "bfloat16"
    )
    tower = siglip.ImageTower(config, 16, 14)
    shapes = jax.eval_shape(tower.init, jax.random.key(0), np.zeros((1, 224, 224, 3), np.float32))["params"]
    params = transformer.cast_kernels(jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes), "bfloat16")
    encoder = pretrained.ImageEncoder(tower, (0.5, 0.5, 0.5), (0.5, 0.5, 0.5))
    execution.BatchRunner(pretrained.ImageEncoder.apply, encoder, params)(np.zeros((256, 224, 224, 3), np.uint8))


JOBS = {
    "gaussian_map": functools.partial(predict_episodes, ks.isotropic_prior(1.0), ks.Map(), 10_000),
    "student_map": functools.partial(predict_episodes, STUDENT, ks.Map(), 10_000),
    "student_nuts": functools.partial(predict_episodes, STUDENT, ks.Nuts(), 1000),
    "mixture_nuts": functools.partial(predict_episodes, MIXTURE, ks.Nuts(), 1000),
    "default": functools.partial(predict_episodes, None, None, 10_000),
    "retraining": retrain_sets,
    "embedding": embed_images,
}


@pytest.mark.parametrize("name", JOBS)
def test_lowered_program_uses_a_large_batch_within_the_memory_budget(lower_job, name):
    assert 2**24 < get_max_buffer_bytes(lower_job(JOBS[name])) <= MAX_BUFFER_BYTES


def test_compute_span_lowers_to_batched_eigendecompositions_of_the_gram_matrix(lower_job):
    """An SVD, a loop over episodes or a d x d factorization would each be much slower on a GPU."""
    calls = re.findall(r"custom_call @(cu\w+).* : \(tensor<([\dx]+)xf32>", lower_job(JOBS["student_map"]))
    assert calls
    for routine, operand_shape in calls:
        assert "syev" in routine
        assert re.fullmatch(r"\d{2,}x25x25", operand_shape)
