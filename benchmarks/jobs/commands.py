"""Times whole experiments: cold with every cache empty, and warm with only the compilation cache filled."""

import os
import sys
import tempfile

from common import measure_peak_megabytes, time_call

from jobs.measure import Measurement, print_result


def measure_command(*arguments):
    with tempfile.TemporaryDirectory() as cache_directory:

        def run_once():
            with tempfile.TemporaryDirectory() as workdir:
                return measure_peak_megabytes(
                    arguments, cwd=workdir, env=os.environ | {"KSHOT_CACHE_DIR": cache_directory}
                )

        cold, megabytes = time_call(run_once)
        return Measurement(cold, time_call(run_once)[0], megabytes, None)


def run(base, new):
    for config in ("general", "nonlinear"):
        measurement = measure_command(sys.executable, "-m", "kshot_jax.main", f"--config={config}")
        print_result(f"`configs/{config}.py`", "", None, measurement, "")
