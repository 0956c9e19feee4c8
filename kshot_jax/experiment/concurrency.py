"""Runs independent jobs in threads, so that one job's compilation or NumPy work uses the cores another leaves idle."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, CancelledError, ThreadPoolExecutor, wait

import jax

from kshot_jax.blas import limit_blas_threads
from kshot_jax.parallel import count_usable_cores

_MAX_THREADS = 4
type ProgressCallback = Callable[[int], object]


def _count_threads() -> int:
    """Count one thread per core, and a spare one that runs while another waits for the GIL or a device."""
    # The processes of a distributed run must launch their computations in the same order.
    if jax.process_count() > 1 or count_usable_cores() == 1:
        return 1
    return min(count_usable_cores() + 1, _MAX_THREADS)


def run_concurrently[T, R](
    job: Callable[[T, ProgressCallback], R], items: Sequence[T], on_progress: ProgressCallback
) -> list[R]:
    """Return `job(item, on_progress)` for each item. After an error, the other jobs stop at their next callback."""
    is_cancelled = threading.Event()
    lock = threading.Lock()

    def report_progress(amount: int) -> None:
        if is_cancelled.is_set():
            raise CancelledError
        with lock:
            on_progress(amount)

    with limit_blas_threads(wait=True), ThreadPoolExecutor(_count_threads()) as pool:
        futures = [pool.submit(job, item, report_progress) for item in items]
        try:
            for future in wait(futures, return_when=FIRST_EXCEPTION).done:
                future.result()
            return [future.result() for future in futures]
        finally:
            is_cancelled.set()
            pool.shutdown(cancel_futures=True)


@contextlib.contextmanager
def prefetch(job: Callable[[ProgressCallback], object]) -> Iterator[Callable[[], None]]:
    """Fill caches by running `job` in a background thread, if threads are available.

    The job stops at its first callback after the block ends or calls the yielded function. Its result and its errors
    are discarded, since the caller repeats the computation and finds the completed parts in the caches.
    """
    is_cancelled = threading.Event()

    def check_cancelled(_: int) -> None:
        if is_cancelled.is_set():
            raise CancelledError

    with limit_blas_threads(wait=True), ThreadPoolExecutor(1) as pool:
        try:
            if _count_threads() > 1:
                pool.submit(job, check_cancelled)
            yield is_cancelled.set
        finally:
            is_cancelled.set()
