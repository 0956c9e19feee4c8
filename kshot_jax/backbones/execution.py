"""The precision and the batch sizes in which pretrained networks run on the available devices."""

import functools
import os
import re
from collections.abc import Callable, Hashable
from pathlib import Path

import jax
import numpy as np

from kshot_jax.backbones.architecture import Params
from kshot_jax.errors import InputError
from kshot_jax.parallel import create_sharding, is_cpu_backend, map_chunks, pad_rows, to_devices

_CPU_BATCH_SIZE = 4  # Per core. The activations of a larger batch overflow the processor's cache.
_ACCELERATOR_BATCH_SIZES = (1, 16, 128)


@functools.cache
def _read_cpu_flags() -> frozenset[str]:
    cpu_info = Path("/proc/cpuinfo")
    return frozenset(cpu_info.read_text().split() if cpu_info.exists() else ())


def is_convolution_faster() -> bool:
    """Return True where XLA's convolution is known to beat its float32 dot: by a tenth, with AVX2 but no AVX-512."""
    return is_cpu_backend() and _read_cpu_flags() & {"avx2", "avx512f"} == {"avx2"}


def _has_native_bfloat16() -> bool:
    if is_cpu_backend():
        return "avx512_bf16" in _read_cpu_flags()
    # NVIDIA GPUs below compute capability 8, such as the V100 and the T4, emulate it.
    return not any(re.match(r"[0-7]\.", getattr(device, "compute_capability", "")) for device in jax.local_devices())


def select_precision() -> str:
    """Return KSHOT_PRECISION if it is set, and otherwise bfloat16 where the hardware multiplies it natively."""
    precision = os.environ.get("KSHOT_PRECISION") or ("bfloat16" if _has_native_bfloat16() else "float32")
    if precision not in ("float32", "bfloat16"):
        raise InputError(f"KSHOT_PRECISION must be float32 or bfloat16, got {precision!r}.")
    return precision


class BatchRunner:
    """Applies `function(static_argument, params, batch)` to any number of items, compiling few batch sizes."""

    def __init__[T: Hashable](
        self, function: Callable[[T, Params, jax.Array], jax.Array], static_argument: T, params: Params
    ) -> None:
        self._map_chunks = functools.partial(map_chunks, function, static_argument)
        self._replicated_params = to_devices(params, create_sharding(False))
        # With replicated parameters, every device would repeat the computation of a single item.
        self._local_params = jax.tree.map(lambda leaf: leaf.addressable_data(0), self._replicated_params)

    def __call__(self, items: np.ndarray) -> np.ndarray:
        if len(items) == 1:
            return self._map_chunks(self._local_params, items, 1)
        if is_cpu_backend():
            return self._map_chunks(self._replicated_params, items, _CPU_BATCH_SIZE)
        device_count = jax.device_count()
        sufficient_sizes = (size for size in _ACCELERATOR_BATCH_SIZES if size * device_count >= len(items))
        batch_size = next(sufficient_sizes, _ACCELERATOR_BATCH_SIZES[-1])
        padded = pad_rows(items, len(items) + -len(items) % (batch_size * device_count))
        return self._map_chunks(self._replicated_params, padded, batch_size)[: len(items)]
