"""Time and memory measurement, table rows, and the settings of the scikit-learn baseline."""

import ctypes
import functools
import itertools
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
from common import print_table_row, time_call

import kshot_jax as ks
from kshot_jax.report.tables import Number

TOLERANCE = 1e-3
COLUMNS = (
    "Job",
    "Baseline (cores)",
    "Baseline (s)",
    "Warm (s)",
    "Speedup",
    "Cold (s)",
    "Cold speedup",
    "Memory (MB)",
    "Agreement",
)
RESULT_ROWS = []  # The rows of this process's job, which `speed.py` stores when the job succeeds.


class Measurement(NamedTuple):
    cold: float  # seconds, including compilation
    warm: float  # seconds
    megabytes: float  # peak resident memory, above that at the start
    result: object

    def per(self, unit_count):
        """Divide the times by `unit_count`."""
        return self._replace(cold=self.cold / unit_count, warm=self.warm / unit_count)


def _read_memory_megabytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure_job(job, repeats=1):
    """Time the first call of `job`, and the fastest of `repeats` further calls."""
    ctypes.CDLL(None).malloc_trim(0)  # Reuse of memory that an earlier job freed would not raise the peak.
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    initial_megabytes = _read_memory_megabytes("VmRSS")
    cold, result = time_call(job)
    megabytes = _read_memory_megabytes("VmHWM") - initial_megabytes
    return Measurement(cold, time_call(job, repeats)[0] if repeats else cold, megabytes, result)


def print_result(job, baseline, baseline_seconds, measurement, agreement):
    """Print one row, with speedups if there is a baseline, and append it to `RESULT_ROWS`."""
    cold = measurement.cold if measurement.cold != measurement.warm else None

    def format_seconds(seconds):
        return Number(seconds, ".3g" if seconds < 100 else ",.0f") if seconds else ""

    def format_speedup(seconds):
        return Number(baseline_seconds / seconds) if baseline_seconds and seconds else ""

    row = [job, baseline, format_seconds(baseline_seconds)]
    row += [format_seconds(measurement.warm), format_speedup(measurement.warm)]
    row += [format_seconds(cold), format_speedup(cold), Number(measurement.megabytes, ".0f"), agreement]
    RESULT_ROWS.append(row)
    print_table_row(*row)


def choose_variance(data):
    """Approximate the prior variance that the pipeline tunes, at any scale of the features."""
    return float(f"{14 / np.mean(np.sum(data.x[:5000] ** 2, axis=1)):.1g}")


def build_prior(data):
    return ks.isotropic_prior(choose_variance(data))


def build_scikit_learn_settings(data, solver="newton-cg", tol=1e-9):
    return {"solver": solver, "tol": tol, "C": choose_variance(data), "fit_intercept": False, "max_iter": 2000}


def time_fastest_scikit_learn(data, run, compute_error, thread_counts=(1,)):
    """Return the best (seconds, error, name) over solvers and dtypes, each at its loosest sufficient tolerance."""
    results = []
    for dtype, solver, thread_count in itertools.product(("float32", "float64"), ("lbfgs", "newton-cg"), thread_counts):
        for tol in (1e-3, 3e-4, 1e-4, 3e-5, 1e-5, 3e-6, 1e-6, 1e-7):
            settings = build_scikit_learn_settings(data, solver, tol)
            seconds, result = time_call(functools.partial(run, dtype, settings, thread_count))
            error = compute_error(result)
            if error <= TOLERANCE:
                results.append((seconds, error, f"scikit-learn {solver}, tol {tol:g}, {dtype} ({thread_count})"))
                break
    return min(results)
