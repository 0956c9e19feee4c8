"""Times the main job or multi-set retraining in several checkouts of this project, one after the other.

git worktree add ../0.2.0 e1a7763
python benchmarks/releases.py main . ../0.2.0 [--workdir DIRECTORY]
python benchmarks/releases.py retraining . ../0.2.0
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from common import time_call
from jobs.measure import build_scikit_learn_settings, choose_variance
from results import save_table
from sklearn.linear_model import LogisticRegression

import kshot_jax as ks
from kshot_jax.data.embeddings import PACKAGED_FEATURES, load_embeddings
from kshot_jax.data.splits import split_classes
from kshot_jax.report.tables import Number, Table
from kshot_jax.softmax.heads import append_ones
from kshot_jax.softmax.retraining.multiset import draw_sets, retrain_heads

REFERENCE_SET_COUNT = 10
ROUND_COUNT = 3
# This uses only the public names, which all releases share.
RETRAINING_PROGRAM = """
import sys, timeit, numpy as np, kshot_jax as ks
x, y, sets, variance = np.load(sys.argv[1]).values()
results = []
prior = ks.isotropic_prior(float(variance))
seconds = timeit.repeat(lambda: results.append(ks.retrain_sets(x, y, sets, prior)), number=1, repeat=4)
np.savez(sys.argv[2], seconds, results[0])
"""


def read_version(checkout):
    return re.search(r'__version__ = "(.*)"', (checkout / "kshot_jax/__init__.py").read_text(encoding="utf-8"))[1]


def run_python(checkout, cache_directory, *arguments):
    """Run Python on a checkout's code with empty caches, and return the process's resource usage."""
    environment = {name: value for name, value in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
    environment |= {"PYTHONPATH": str(checkout), "KSHOT_CACHE_DIR": str(cache_directory)}
    process = subprocess.Popen([sys.executable, *arguments], cwd=checkout, env=environment, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, arguments
    return usage


def measure_main_job(checkout, workdir):
    with tempfile.TemporaryDirectory() as directory:
        arguments = ("-m", "kshot_jax.main", "--config=configs/multiset.py", f"--workdir={workdir or directory}")
        seconds, usage = time_call(lambda: run_python(checkout, directory, *arguments))
        program_count = len(list(Path(directory, "compiled").glob("*-cache")))
    times = (Number(seconds, ".0f"), Number(usage.ru_utime + usage.ru_stime, ".0f"))
    return [read_version(checkout), *times, program_count, usage.ru_maxrss // 1024]


def compare_main_job(checkouts, workdir):
    rows = [measure_main_job(checkout, None if index else workdir) for index, checkout in enumerate(checkouts)]
    caption = (
        "Each release runs `python -m kshot_jax.main --config=configs/multiset.py` once, with empty stage and "
        "compilation caches. The programs are counted in the compilation cache."
    )
    columns = ("Release", "Wall time (s)", "CPU time (s)", "Compiled programs", "Peak memory (MB)")
    save_table("releases", "main", Table("The main job, by release", caption, columns, rows), merge_rows=True)


def measure_pass(base, sets):
    """Compare the rate of one L-BFGS step over all sets with that of a large matrix product."""

    def time_steps(step_count):
        arguments = (base.x, base.y, sets, [ks.isotropic_prior(choose_variance(base))], (), ks.Map(1e-9, step_count))
        return time_call(lambda: retrain_heads(*arguments), 3)[0]

    seconds = (time_steps(22) - time_steps(10)) / 12
    # A pass is two products of each set's examples with the differences of its rows.
    flop_count = 4 * np.bincount(base.y)[sets].sum() * (sets.shape[1] - 1) * (base.x.shape[1] + 1)
    matrix = np.ones((2048, 2048), np.float32)
    peak_rate = 2 * len(matrix) ** 3 / time_call(lambda: matrix @ matrix, 5)[0]
    caption = (
        "One full-data step of 1,000 sets of 5, with its softmax, preconditioner and L-BFGS update. Its time is "
        "derived from the difference between runs of 10 and 22 steps. The peak is NumPy's float32 product of "
        "2,048 x 2,048 matrices on all cores."
    )
    rate = flop_count / seconds
    row = [1000 * seconds, Number(rate / 1e9, ".0f"), Number(peak_rate / 1e9, ".0f"), Number(rate / peak_rate, ".0%")]
    columns = ("Time (ms)", "GFLOPS", "Peak GFLOPS", "Fraction of the peak")
    save_table("releases", "pass", Table("One pass of retraining", caption, columns, [row]))


def compare_retraining(checkouts):
    data = load_embeddings(PACKAGED_FEATURES)
    base = data.select_classes(split_classes("default", data.class_names, 0, data.trained_classes).base, "train")
    sets = np.sort(draw_sets(np.random.default_rng(2), np.arange(len(base.class_names)), 1000, 5))
    masks = [np.isin(base.y, classes) for classes in sets[:REFERENCE_SET_COUNT]]
    model = LogisticRegression(**build_scikit_learn_settings(base))
    expected = np.stack([model.fit(append_ones(base.x[mask].astype(float)), base.y[mask]).coef_ for mask in masks])
    measurements = {checkout: [] for checkout in checkouts}
    with tempfile.TemporaryDirectory() as directory:
        paths = (f"{directory}/input.npz", f"{directory}/output.npz")
        np.savez(paths[0], base.x, base.y, sets, choose_variance(base))
        # The releases alternate, so that a drift in the machine's speed affects all of them.
        for checkout in checkouts * ROUND_COUNT:
            run_python(checkout, directory, "-c", RETRAINING_PROGRAM, *paths)
            with np.load(paths[1]) as arrays:
                (cold, *warm), layers = arrays.values()
            error = np.linalg.norm(layers[:REFERENCE_SET_COUNT] - expected) / np.linalg.norm(expected)
            measurements[checkout].append((min(warm), cold, error))
    rows = []
    for checkout in checkouts:
        warm, cold, error = np.median(measurements[checkout], axis=0).tolist()
        rows.append([read_version(checkout), warm, cold, Number(error, ".1e")])
    caption = (
        f"`retrain_sets` on 1,000 sets of 5 CIFAR-100 classes, as the median of {ROUND_COUNT} alternating processes "
        "per release. Warm is the fastest of three calls after the first. The "
        f"relative error is that of {REFERENCE_SET_COUNT} sets' weights, against scikit-learn in float64."
    )
    columns = ("Release", "Warm (s)", "Cold (s)", "Relative error")
    save_table("releases", "retraining", Table("Retraining, by release", caption, columns, rows))
    measure_pass(base, sets)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("job", choices=("main", "retraining"))
    parser.add_argument("checkouts", nargs="+", type=lambda path: Path(path).resolve())
    parser.add_argument("--workdir", type=os.path.abspath, help="a new directory for the first checkout's main job")
    options = parser.parse_args()
    if options.job == "main":
        compare_main_job(options.checkouts, options.workdir)
    else:
        compare_retraining(options.checkouts)
