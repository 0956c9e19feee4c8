"""Stores each stage's result under a hash of its inputs and of the code."""

import contextlib
import functools
import importlib.metadata
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

import kshot_jax
from kshot_jax.errors import InputError
from kshot_jax.io.archive import load_arrays, save_arrays
from kshot_jax.io.paths import compute_hash
from kshot_jax.parallel import all_processes_agree

type Arrays = dict[str, np.ndarray]

_UNHASHED_PACKAGES = ("configs", "cli", "collection", "photos", "report", "web")  # No stage depends on these.


def get_versions() -> dict[str, str]:
    """Return the versions of the package and of its numerical dependencies."""
    names = ("jax", "flax", "optax", "numpyro", "numpy", "scipy", "scikit-learn")
    return {"kshot_jax": kshot_jax.__version__} | {name: importlib.metadata.version(name) for name in names}


@functools.cache
def compute_code_hash() -> str:
    """Hash the source and the model's hyperparameters, so that editing either invalidates the cache."""
    root = Path(kshot_jax.__file__).parent
    paths = [path for path in root.rglob("*.py") if path.relative_to(root).parts[0] not in _UNHASHED_PACKAGES]
    paths += root.glob("assets/*.json")
    return compute_hash(get_versions(), [path.read_text(encoding="utf-8") for path in sorted(paths)])


def name_by_index(*arrays: ArrayLike) -> dict[str, ArrayLike]:
    """Key arrays by their position, for a stage whose result is read back in order."""
    return {str(index): array for index, array in enumerate(arrays)}


class StageCache:
    """A directory with one file per stage and set of inputs."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._durations: dict[str, tuple[str, float]] = {}
        self._locks: dict[str, threading.Lock] = {}

    def get_or_compute(
        self,
        stage: str,
        inputs: object,
        compute: Callable[[], Mapping[str, ArrayLike]],
        label: str = "",
        persist: bool = True,
    ) -> Arrays:
        """Return the result for the JSON value `inputs`, computing it if its file is missing or corrupt.

        Pass `persist=False` for user-defined code, whose dependencies are unknown.
        """
        key = compute_hash(compute_code_hash(), stage, inputs)
        path = self._directory / f"{stage}-{key}.npz"
        arrays: Arrays = {}
        header: dict[str, Any] = {}
        with self._locks.setdefault(key, threading.Lock()):  # A second thread waits for the first one's file.
            with contextlib.suppress(InputError):
                arrays, header = load_arrays(path)
            if not all_processes_agree(header.get("key") == key and header.get("arrays") == list(arrays)):
                start_time = time.perf_counter()
                arrays = {name: np.asarray(value) for name, value in compute().items()}
                header = {"key": key, "arrays": list(arrays), "seconds": time.perf_counter() - start_time}
                if persist and jax.process_index() == 0:
                    save_arrays(path, arrays, header)
        self._durations[key] = (label or stage, header["seconds"])
        return arrays

    def get_durations(self) -> dict[str, float]:
        """Return the seconds that each stage took when it was computed, including compilation."""
        totals: dict[str, float] = defaultdict(float)
        for label, seconds in self._durations.values():
            totals[label] += seconds
        return {label: round(seconds, 2) for label, seconds in totals.items()}
