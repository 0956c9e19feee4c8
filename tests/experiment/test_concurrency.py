import itertools
import threading
import time

import pytest

from kshot_jax.experiment import concurrency
from kshot_jax.experiment.cache import StageCache
from kshot_jax.experiment.concurrency import prefetch, run_concurrently


def test_run_concurrently_keeps_the_order_and_reports_progress():
    amounts = []

    def negate(item, on_progress):
        on_progress(item)
        return -item

    assert run_concurrently(negate, range(9), amounts.append) == [*range(0, -9, -1)]
    assert sum(amounts) == 36


def test_run_concurrently_cancels_the_other_jobs_after_an_error():
    def run_forever(item, on_progress):
        for _ in itertools.repeat(1 / item):
            on_progress(1)

    with pytest.raises(ZeroDivisionError):
        run_concurrently(run_forever, [0, 1, 2], lambda _: None)


def test_prefetch_shares_a_running_stage_and_stops_with_the_block(tmp_path, monkeypatch):
    monkeypatch.setattr(concurrency, "count_usable_cores", lambda: 2)
    cache = StageCache(tmp_path)
    has_started = threading.Event()

    def compute_slowly():
        has_started.set()
        time.sleep(0.1)
        return {"x": 1}

    def fill_cache(on_progress):
        cache.get_or_compute("stage", 0, compute_slowly)
        while True:
            on_progress(1)

    with prefetch(fill_cache):
        assert has_started.wait(60)
        assert cache.get_or_compute("stage", 0, lambda: {"x": 2})["x"] == 1
