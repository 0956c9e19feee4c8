"""Runs every paper preset, and regenerates docs/reproduction.md and its plots from the results.

    python launch/reproduce.py [PRESET ...] [--jobs=N] [--workdir=runs/reproduce] [--render-only]

Each finished preset replaces its file in docs/results. Stages are cached in the workdir, so the same command resumes
an interrupted run. --render-only runs no experiment.
"""

import argparse
import functools
import json
import os
import platform
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
from reproduction_page import RESULTS_DIRECTORY, ROOT, write_page

from kshot_jax.io.atomic import write_text
from kshot_jax.parallel import count_usable_cores
from kshot_jax.progress import format_count
from kshot_jax.report.results import format_results_json

# The config and the overrides of each file in docs/results, with the slowest first.
PRESETS = {
    "resnet12": ("resnet12.py",),
    "bottleneck-separate": ("bottleneck.py:separate",),
    "bottleneck-separate-small": (
        "bottleneck.py:separate",
        *("data.image_size=16", "network.recipe=fast", "network.weight_decay=0.1"),
        *("network.epochs=6", "network.shift=1"),
    ),
    "nonlinear-paper": ("nonlinear.py:paper",),
    "multiset-thesis": ("multiset.py:thesis",),
    "oneshot-paper": ("oneshot.py:paper",),
    "general-thesis": ("general.py:thesis",),
    "general-thesis-unaugmented": (
        "general.py:thesis",
        *("network.epochs=60", "network.learning_rate=0.0005"),
        *("network.flip=False", "network.shift=0", "sampling.episodes=0"),
    ),
    "bottleneck-paper": ("bottleneck.py:paper",),
    "finetune": ("finetune.py",),
    "calibration": ("calibration.py",),
    "multiset": ("multiset.py",),
}


def run_preset(name, workdir):
    """Run a preset in its own process, store its results with their provenance, and return whether it succeeded."""
    config, *overrides = PRESETS[name]
    workdir = workdir / name
    workdir.mkdir(parents=True, exist_ok=True)
    command = [sys.executable, "-m", "kshot_jax.main", f"--config={ROOT / 'configs' / config}", f"--workdir={workdir}"]
    command += [f"--config.{override}" for override in overrides]
    start_time = time.monotonic()
    with (workdir / "log.txt").open("w") as log:
        status = subprocess.run(command, stdout=log, stderr=log).returncode
    minutes = (time.monotonic() - start_time) / 60
    print(f"{name}: exit status {status} after {minutes:.1f} min; see {workdir / 'log.txt'}", flush=True)
    if status == 0:
        results = json.loads((workdir / "results.json").read_text())
        device = jax.devices()[0]
        results["hardware"] = format_count(count_usable_cores(), f"{platform.machine()} core")
        if device.platform != "cpu":
            results["hardware"] = device.device_kind
        write_text(RESULTS_DIRECTORY / f"{name}.json", format_results_json(results))
    return status == 0


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("presets", nargs="*", help=f"any of {', '.join(PRESETS)} (default: all)")
    parser.add_argument("--jobs", type=int, default=1, help="the number of presets to run concurrently")
    parser.add_argument("--workdir", type=Path, default=Path("runs/reproduce"))
    parser.add_argument("--render-only", action="store_true")
    arguments = parser.parse_args()
    if unknown := set(arguments.presets) - set(PRESETS):
        parser.error(f"presets must be among {', '.join(PRESETS)}; got {', '.join(sorted(unknown))}")
    if arguments.jobs < 1:
        parser.error(f"--jobs must be >= 1, got {arguments.jobs}")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The processes share the GPU.
    names = [] if arguments.render_only else arguments.presets or list(PRESETS)
    with ThreadPoolExecutor(arguments.jobs) as pool:
        succeeded = list(pool.map(functools.partial(run_preset, workdir=arguments.workdir), names))
    write_page()
    sys.exit(0 if all(succeeded) else 1)


if __name__ == "__main__":
    main()
