"""Compares this machine's accelerator with its CPU, and times five jobs beside PyTorch or NumPyro on that device.

    python launch/gpu_check.py [--small] [--output=figures.json] [--jobs NAME ...]

It downloads nothing. The baselines and the embedding job need the `peers` extra, and are skipped without it.
--small shrinks every job, to test the script itself. The exit status is 1 if the two devices disagree.
"""

import argparse
import contextlib
import dataclasses
import functools
import importlib.util
import io
import json
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from PIL import Image

import kshot_jax as ks
from kshot_jax.backbones.cnn import ARCHITECTURES
from kshot_jax.backbones.network import PACKAGED_NETWORK, load_network
from kshot_jax.backbones.recipes import RECIPES
from kshot_jax.backbones.training import train_network
from kshot_jax.data.dataset import Dataset
from kshot_jax.data.embeddings import PACKAGED_FEATURES, load_embeddings
from kshot_jax.data.episodes import EpisodePlan, draw_episodes
from kshot_jax.data.splits import split_classes
from kshot_jax.evaluation.benchmark import as_tasks
from kshot_jax.parallel import count_usable_cores
from kshot_jax.priors.student import StudentT
from kshot_jax.softmax.batched import solve_tasks
from kshot_jax.softmax.retraining.multiset import draw_sets

VARIANCE = 0.04
PRIOR = ks.isotropic_prior(VARIANCE)
HAS_PEERS = all(map(importlib.util.find_spec, ("torch", "transformers")))
if HAS_PEERS:
    import gpu_baselines


class Job(NamedTuple):
    """A computation whose first items do not depend on the number of items."""

    run: Callable[[], np.ndarray | None]
    make_baseline: Callable[[np.ndarray], Callable[[], object]] | None = None  # Takes the result of `run`.


@functools.cache
def load_features(part):
    data = load_embeddings(PACKAGED_FEATURES)
    split = split_classes("default", data.class_names)
    return data.select_classes(split.base, "train") if part == "base" else data.select_classes(split.new)


def match_accuracy(fit, expected, tolerance):
    """Return `fit` with the fewest L-BFGS steps, on a grid, at which it is within `tolerance` of `expected`."""
    for step_count in np.geomspace(8, 512, 13).round().astype(int).tolist():
        if np.abs(fit(step_count) - expected).max() <= tolerance:
            break
    return functools.partial(fit, step_count)


def make_retraining_job(count):
    base = load_features("base")
    sets = draw_sets(np.random.default_rng(0), np.arange(80), count, 5)
    support = np.argsort(base.y, kind="stable").reshape(80, -1)[sets].reshape(count, -1)

    def make_baseline(expected):
        labels = np.repeat(np.arange(5), 500)
        fit = functools.partial(gpu_baselines.fit_softmax, base.x, support, labels, None, VARIANCE)
        return match_accuracy(fit, expected, JOBS["retraining"].tolerance)

    return Job(lambda: ks.retrain_sets(base.x, base.y, sets, PRIOR), make_baseline)


def draw_new_episodes(count):
    new = load_features("new")
    return new.x, draw_episodes(new, EpisodePlan(5, 5, 15), 0, count)


def make_inference_job(prior, method, count):
    x, episodes = draw_new_episodes(count)

    def make_baseline(expected):
        if isinstance(method, ks.Nuts):
            sample = gpu_baselines.make_sampler(episodes.support_labels, VARIANCE, method)
            return functools.partial(sample, x[episodes.support], x[episodes.query])
        arrays = (x, episodes.support, episodes.support_labels, episodes.query)
        fit = functools.partial(gpu_baselines.fit_softmax, *arrays, VARIANCE)
        return match_accuracy(fit, expected, JOBS["map"].tolerance)

    def run():
        return np.exp(solve_tasks(as_tasks(episodes, x), [prior], method)[0])

    return Job(run, make_baseline if prior is PRIOR else None)


def make_default_classifier_job(count):
    x, episodes = draw_new_episodes(count)
    arrays = (x[episodes.support], np.tile(episodes.support_labels, (count, 1)), x[episodes.query])
    return Job(lambda: np.exp(ks.predict_episodes(*arrays)))


def draw_pixels(count):
    return np.random.default_rng(0).integers(0, 256, (count, 32, 32, 3), np.uint8)


def make_network_job(count):
    return Job(functools.partial(load_network(PACKAGED_NETWORK).embed, draw_pixels(count)))


def make_training_job(count):
    data = Dataset(draw_pixels(count), np.arange(count) % 80, np.zeros(count, bool), tuple(map(str, range(80))), "")
    arguments = (data, ARCHITECTURES["thesis"], dataclasses.replace(RECIPES["fast"], epochs=1, optimizer="adam"))

    def run():
        train_network(*arguments, seed=0)

    return Job(run, lambda _: functools.partial(gpu_baselines.train_network, *arguments))


def make_embedding_job(count):
    """Embed 3-megapixel JPEG files. Each call writes to an empty cache, so that no embedding is reused."""
    directory = Path(tempfile.mkdtemp(dir="."))
    texture = np.random.default_rng(0).integers(0, 256, (96, 128, 3), np.uint8)
    buffer = io.BytesIO()
    Image.fromarray(texture).resize((2048, 1536), Image.Resampling.BICUBIC).save(buffer, "JPEG", quality=85)
    paths = [directory / f"{index}.jpg" for index in range(count)]
    for index, path in enumerate(paths):
        path.write_bytes(buffer.getvalue() + str(index).encode())  # The suffix gives each file its own content hash.

    def run():
        os.environ["KSHOT_CACHE_DIR"] = tempfile.mkdtemp(dir=Path.cwd())
        return ks.embed(paths)

    return Job(run, lambda _: functools.partial(gpu_baselines.make_embedder(count_usable_cores()), paths))


class JobSpec(NamedTuple):
    make_job: Callable[[int], Job]
    count: int
    small_count: int  # The size under --small, and the number of items that the CPU computes.
    tolerance: float | None  # Of the largest absolute difference from the CPU.


STUDENT_T = StudentT(np.float32(0), np.float32(0.2), np.float32(100))
JOBS = {
    "retraining": JobSpec(make_retraining_job, 1000, 16, 2e-3),
    "map": JobSpec(functools.partial(make_inference_job, PRIOR, ks.Map()), 10_000, 16, 1e-3),
    "student-t": JobSpec(functools.partial(make_inference_job, STUDENT_T, ks.Map()), 10_000, 16, 1e-3),
    "nuts": JobSpec(functools.partial(make_inference_job, PRIOR, ks.Nuts()), 100, 2, 0.06),
    "default": JobSpec(make_default_classifier_job, 1000, 16, 2e-3),
    "network": JobSpec(make_network_job, 10_240, 8, 1e-3),
    "training": JobSpec(make_training_job, 128_000, 128, None),
    "embedding": JobSpec(make_embedding_job, 4096, 2, 0.02),
}


def compute_cpu_results(names):
    """Run in a new process, before JAX has chosen a backend."""
    jax.config.update("jax_platforms", "cpu")
    os.environ["KSHOT_PRECISION"] = "float32"
    return {name: JOBS[name].make_job(JOBS[name].small_count).run() for name in names if JOBS[name].tolerance}


def measure_seconds(function):
    """Return the shorter time of two calls, or the time of one that takes over 5 seconds."""
    durations = []
    while len(durations) < 2 and sum(durations) < 5:
        start_time = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start_time)
    return min(durations)


def run_checks(names, small):
    counts = {name: JOBS[name].small_count if small else JOBS[name].count for name in names}
    jobs = {name: JOBS[name].make_job(counts[name]) for name in names}

    def warm_up(job):
        result = job.run()
        baseline = job.make_baseline(result) if HAS_PEERS and job.make_baseline else None
        return result, baseline

    # Everything compiles concurrently; the timings then run one at a time.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as cpu, ThreadPoolExecutor(len(jobs)) as threads:
        cpu_future = cpu.submit(compute_cpu_results, names)
        warmed = dict(zip(names, threads.map(warm_up, jobs.values()), strict=True))
        cpu_results = cpu_future.result()
    records = {}
    for name, (result, baseline) in warmed.items():
        record = {"count": counts[name], "seconds": measure_seconds(jobs[name].run)}
        if name in cpu_results:
            record["difference"] = float(np.abs(result[: len(cpu_results[name])] - cpu_results[name]).max())
            record["tolerance"] = JOBS[name].tolerance
        if baseline:
            baseline_result = baseline()
            record["baseline_seconds"] = measure_seconds(baseline)
            if np.shape(baseline_result) == np.shape(result) != ():
                record["baseline_difference"] = float(np.abs(baseline_result - result).max())
        print(name, record, file=sys.stderr)
        records[name] = record
    return records


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--output", type=Path)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    arguments = parser.parse_args()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the device.
    if jax.default_backend() == "cpu" and not arguments.small:
        sys.exit("JAX sees no accelerator. Install '.[cuda]', '.[cuda12]' or '.[tpu]' with pip, or pass --small.")
    names = [name for name in arguments.jobs if HAS_PEERS or name != "embedding"]
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        if "embedding" in names:
            gpu_baselines.write_checkpoints(arguments.small)
        records = run_checks(names, arguments.small)
    devices = [device.device_kind for device in jax.devices()]
    text = json.dumps({"devices": devices, "cores": count_usable_cores(), "jax": jax.__version__, "jobs": records})
    print(text)
    if arguments.output:
        arguments.output.write_text(f"{text}\n")
    sys.exit(0 if all(record.get("difference", 0) <= record.get("tolerance", 0) for record in records.values()) else 1)


if __name__ == "__main__":
    main()
