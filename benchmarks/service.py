"""Measures the latency of `predict_photos` relative to the backbone's forward pass, and a fit under CPU contention.

python benchmarks/service.py [--backbone NAME] [--photos 250 20000]

The models hold random features, since the values do not affect the time.
"""

import argparse
import copy
import functools
import io
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
from common import time_call
from PIL import Image
from results import save_table

import kshot_jax as ks
from kshot_jax.backbones.registry import DEFAULT_BACKBONE, load_backbone
from kshot_jax.data.images import read_image
from kshot_jax.io.formats.models import Example
from kshot_jax.photos.backbone_identity import get_backbone_identity
from kshot_jax.photos.prediction import get_classifier
from kshot_jax.report.tables import Number, Table

CLASS_COUNT = 50
THREAD_COUNT = 4


def make_random_model(backbone, example_count, feature_count):
    rng = np.random.default_rng(0)
    labels = np.sort(np.arange(example_count) % CLASS_COUNT)
    features = rng.normal(size=(CLASS_COUNT, feature_count))[labels] + rng.normal(size=(example_count, feature_count))
    views = features[:, None] + 0.3 * rng.normal(size=(example_count, len(backbone.views), feature_count))
    examples = tuple(Example(f"class {label:02}", str(index), "") for index, label in enumerate(labels))
    return ks.PhotoModel(get_backbone_identity(backbone), examples, views.astype(np.float32))


@contextmanager
def saturate_cores():
    processes = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(os.cpu_count())]
    try:
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()


def run_in_threads(job):
    with ThreadPoolExecutor(THREAD_COUNT) as pool:
        return list(pool.map(lambda _: job(), range(2 * THREAD_COUNT)))


def measure_median_times(jobs, round_count):
    """Interleave the jobs, so that a drift in the machine's speed affects them equally."""
    return np.median([[time_call(job)[0] for job in jobs] for _ in range(round_count)], axis=0)


def measure_model(backbone, example_count, jpeg):
    pixels = read_image(jpeg, backbone.preprocessing)[None]
    model = make_random_model(backbone, example_count, backbone.features(pixels).shape[1])
    ks.predict_photos(model, jpeg)
    jobs = [lambda: backbone.features(pixels), lambda: ks.predict_photos(model, jpeg)[0]]
    forward_time, predict_time = measure_median_times(jobs, 21)
    threaded_times = measure_median_times([functools.partial(run_in_threads, job) for job in jobs], 5)
    fit_jobs = [lambda: get_classifier(copy.copy(model))]
    round_count = 5 if example_count < 1000 else 1
    (idle_fit_time,) = measure_median_times(fit_jobs, round_count)
    with saturate_cores():
        (contended_fit_time,) = measure_median_times(fit_jobs, round_count)
    latencies = Number(1000 * forward_time, ".0f"), Number(1000 * predict_time, ".0f")
    ratios = predict_time / forward_time, threaded_times[1] / threaded_times[0]
    return [
        example_count,
        *latencies,
        *(Number(value, ".2f") for value in (*ratios, idle_fit_time, contended_fit_time)),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backbone", default=DEFAULT_BACKBONE)
    parser.add_argument("--photos", type=int, nargs="+", default=[250, 20_000])
    arguments = parser.parse_args()
    jpeg = io.BytesIO()
    pixels = np.random.default_rng(0).integers(256, size=(60, 80, 3), dtype=np.uint8)
    Image.fromarray(pixels).resize((640, 480)).save(jpeg, "JPEG", quality=85)
    columns = (
        "Labelled photos",
        "Forward pass (ms)",
        "`predict_photos` (ms)",
        "Ratio",
        f"Ratio in {THREAD_COUNT} threads",
        "Fit (s)",
        "Fit, cores busy (s)",
    )
    rows = [measure_model(load_backbone(arguments.backbone), count, jpeg.getvalue()) for count in arguments.photos]
    caption = (
        f"One 640 x 480 JPEG is predicted with the backbone `{arguments.backbone}` and {CLASS_COUNT} classes. The "
        "ratio is the median time of the whole call over that of the forward pass. For the last column, a "
        "busy loop runs on each core."
    )
    save_table("service", "latency", Table("One image in a service", caption, columns, rows))


if __name__ == "__main__":
    main()
