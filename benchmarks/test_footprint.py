"""Memory usage and maximum call latency with 1,000,000 keys."""

import gc
import time
import tracemalloc

import pytest

from tests.support.helpers import LIMITER_CLASSES
from ttlimit import ManualClock

from .report import Table, format_duration
from .traffic import generate_user_keys
from .workloads import SECONDS_PER_DAY

pytestmark = pytest.mark.parametrize("limiter_class", LIMITER_CLASSES)


def test_max_call_latency(report, select_size, limiter_class):
    clock = ManualClock()
    limiter, max_latency_seconds = limiter_class(100, clock=clock), 0
    gc.collect()
    for _ in range(2):  # the second pass inserts keys while those of the first expire
        for key in generate_user_keys(select_size(1_000_000, 1000)):
            start = time.perf_counter()
            assert limiter.try_acquire(key)
            max_latency_seconds = max(max_latency_seconds, time.perf_counter() - start)
        clock.advance(2)
    report.add_cell(
        Table.FOOTPRINT,
        "maximum call latency",
        format_duration(max_latency_seconds),
        limiter_class.__name__,
    )


def test_memory_per_key(report, select_size, limiter_class):
    limiter, keys = (
        limiter_class(100, SECONDS_PER_DAY, clock=ManualClock()),
        list(generate_user_keys(select_size(1_000_000, 1000))),
    )
    tracemalloc.start()
    try:
        assert all(map(limiter.try_acquire, keys))
        allocated_bytes, _peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    row = "memory per key, excluding the key string"
    report.add_cell(
        Table.FOOTPRINT, row, f"{allocated_bytes / len(keys):.0f} B", limiter_class.__name__
    )
