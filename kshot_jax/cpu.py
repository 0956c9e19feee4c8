"""The CPU count, in a module that does not import JAX."""

import os


def count_usable_cores() -> int:
    """Return the number of cores that this process may run on. `os.process_cpu_count` needs Python 3.13."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
