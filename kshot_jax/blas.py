"""Keeps NumPy's linear algebra on the calling thread.

BLAS's own threads spin while they wait for each other. When the cores are busy, each product then waits for the
scheduler, and a fit of milliseconds takes seconds.
"""

import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import scipy.linalg  # noqa: F401  SciPy's own BLAS must be loaded for threadpoolctl to find it.
from threadpoolctl import ThreadpoolController

_limit_lock = threading.RLock()
_get_controller = functools.cache(ThreadpoolController)


@contextmanager
def limit_blas_threads(wait: bool = False) -> Iterator[None]:
    """Limit BLAS to one thread inside the block.

    The limit is process-wide, so one thread at a time sets and restores it. Without `wait`, a block that finds the lock
    taken runs under the other thread's limit, which may end first.
    """
    if not _limit_lock.acquire(blocking=wait):
        yield
        return
    try:
        with _get_controller().limit(limits=1, user_api="blas"):
            yield
    finally:
        _limit_lock.release()
