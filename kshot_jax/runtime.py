"""Process-wide settings. The commands apply them; importing the library does not."""

import contextlib
import ctypes
import os
import platform
import re
import sys
import warnings
from pathlib import Path
from typing import TextIO

from kshot_jax.cpu import count_usable_cores
from kshot_jax.errors import InputError
from kshot_jax.io.paths import get_cache_directory

_MAX_CPU_DEVICES = 8
_MAX_COMPILATION_CACHE_BYTES = 256 * 2**20
_CACHE_READ_WARNING = "Error reading persistent compilation cache entry for '([^']+)'"
# Parameters of glibc's mallopt, from malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
_M_ARENA_MAX = -8
_default_showwarning = warnings.showwarning


def _get_jax_option(name: str) -> str | None:
    return getattr(sys.modules["jax"].config, name) if "jax" in sys.modules else os.environ.get(name.upper())


def _set_jax_default(name: str, value: str | int) -> None:
    """Set a JAX option unless the environment does. JAX reads the environment once, when it is imported."""
    if name.upper() in os.environ:
        return
    if "jax" not in sys.modules:
        os.environ[name.upper()] = str(value)
        return
    with contextlib.suppress(RuntimeError):  # The device count is fixed once a backend is initialized.
        sys.modules["jax"].config.update(name, value)


def _handle_warning(
    message: Warning | str,
    category: type[Warning],
    filename: str,
    lineno: int,
    file: TextIO | None = None,
    line: str | None = None,
) -> None:
    """Delete the cache entries of a program that JAX failed to read, and show any other warning.

    JAX then compiles the program and stores it. It never overwrites an entry, and reports only the program's name.
    """
    match = re.match(_CACHE_READ_WARNING, str(message))
    directory = _get_jax_option("jax_compilation_cache_dir")
    if not (match and directory):
        _default_showwarning(message, category, filename, lineno, file, line)
        return
    with contextlib.suppress(OSError):
        for path in Path(directory).glob(f"{match[1]}-*"):
            path.unlink(missing_ok=True)


def configure_process() -> None:
    """Enable a bounded compilation cache, create a CPU device per core and allocate GPU memory on demand.

    This does not import JAX, so commands that do not need it start quickly.
    """
    if not _get_jax_option("jax_compilation_cache_dir"):
        _set_jax_default("jax_compilation_cache_dir", str(get_cache_directory("compiled")))
        _set_jax_default("jax_compilation_cache_max_size", _MAX_COMPILATION_CACHE_BYTES)
        _set_jax_default("jax_persistent_cache_min_compile_time_secs", 0)
    warnings.filterwarnings("ignore", "Error writing persistent compilation cache|Cache value for key")
    warnings.filterwarnings("always", _CACHE_READ_WARNING)
    warnings.showwarning = _handle_warning
    # A power of two divides the training batch size.
    _set_jax_default("jax_num_cpu_devices", min(1 << (count_usable_cores().bit_length() - 1), _MAX_CPU_DEVICES))
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if platform.libc_ver()[0] == "glibc":
        # XLA frees its scratch memory after every call. Keeping it in the heap makes CNN training 1.3 times as fast.
        # Only the main arena can hold a buffer of any size without a separate mapping.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TRIM_THRESHOLD, 2**28)
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_ARENA_MAX, 1)


def initialize_distributed() -> bool:
    """Join the other processes of a job, and return True in the one that writes the results.

    JAX detects Slurm and TPU slices. Elsewhere, set KSHOT_COORDINATOR (host:port), KSHOT_PROCESSES and
    KSHOT_PROCESS_ID; the coordinator then binds only that address.
    """
    import jax

    # The service handles SIGTERM by waiting for a synchronization point, which this program never reaches.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        if address := os.environ.get("KSHOT_COORDINATOR"):
            jax.distributed.initialize(
                address,
                num_processes=int(os.environ["KSHOT_PROCESSES"]),
                process_id=int(os.environ["KSHOT_PROCESS_ID"]),
                cluster_detection_method="deactivate",
                coordinator_bind_address=address,
            )
        else:
            jax.distributed.initialize()
    except (KeyError, ValueError) as error:
        raise InputError(
            "--distributed needs Slurm, a TPU slice, or KSHOT_COORDINATOR, KSHOT_PROCESSES and KSHOT_PROCESS_ID."
        ) from error
    is_writer = jax.process_index() == 0  # A TPU slice numbers its processes by chip, not by worker.
    if is_writer:
        print(f"Process 0 of {jax.process_count()}, on {platform.node()}, will write the results.", file=sys.stderr)
    return is_writer
