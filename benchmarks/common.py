"""Episodes, timing and table output for the benchmarks."""

import os
import subprocess
import time
import warnings

import numpy as np
from sklearn.linear_model import LogisticRegression
from threadpoolctl import threadpool_limits

from kshot_jax.data.episodes import EpisodePlan, draw_episodes

warnings.filterwarnings("ignore", module="sklearn")


def draw_episode_arrays(data, ways, shots, count, queries=15, seed=0):
    """Return support features and labels, query features, and the query labels that all episodes share."""
    episodes = draw_episodes(data, EpisodePlan(ways, shots, queries), seed, count)
    labels = np.tile(episodes.support_labels, (count, 1))
    return data.x[episodes.support], labels, data.x[episodes.query], episodes.query_labels


def run_scikit_learn_loop(support, labels, queries, **settings):
    # On problems this small a second BLAS thread only slows it down.
    with threadpool_limits(1), np.errstate(divide="ignore"):
        fits = (LogisticRegression(**settings).fit(x, y) for x, y in zip(support, labels, strict=True))
        return np.stack([model.predict_log_proba(q) for model, q in zip(fits, queries, strict=True)])


def time_call(job, repeats=1):
    """Return the best of `repeats` wall times, and the result."""
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        result = job()
        times.append(time.perf_counter() - started)
    return min(times), result


def measure_peak_megabytes(command, **options):
    """Run a command quietly, and return its peak memory."""
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, **options)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, command
    return usage.ru_maxrss / 1024


def print_table_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_table_header(*columns):
    print(f"\n({os.cpu_count()} cores)")
    print_table_row(*columns)
    print_table_row(*["---"] * len(columns))
