"""Memory use is bounded, and expired state is freed."""

import gc
import os
import sys
import threading
import tracemalloc
from fnmatch import fnmatch

import pytest

from tests.support.helpers import (
    ROOT,
    SCALE,
    count_allowed,
    force_thread_switches,
    run_concurrently,
)
from ttlimit import RollingLimiter, TTLLimiter


@pytest.fixture
def get_allocated_bytes():
    """Count what ttlimit, cachetools and these tests allocate, and not what pytest does."""
    patterns = [f"{ROOT}/ttlimit/*", "*/cachetools/*", __file__]

    def get_allocated_bytes():
        gc.collect()
        statistics = tracemalloc.take_snapshot().statistics("filename")
        return sum(
            each.size
            for each in statistics
            if any(fnmatch(each.traceback[0].filename, pattern) for pattern in patterns)
        )

    tracemalloc.start()
    yield get_allocated_bytes
    tracemalloc.stop()


@pytest.mark.parametrize("rate", ["2/s", "2/s; 2/500ms"])
def test_new_keys_beyond_max_keys_are_rejected_with_one_warning(
    make_memory_limiter, clock, caplog, rate
):
    limiter = make_memory_limiter(rate, max_keys=3)
    assert [count_allowed(limiter, 40, key) for key in "abcde"] == [2, 2, 2, 0, 0]
    assert not limiter.peek("d") and 0 < limiter.decide("d").retry_after <= 1
    assert ["max_keys=3" in line for line in caplog.messages] == [True]
    limiter.reset("a")
    assert limiter.try_acquire("d") and not limiter.try_acquire("a")
    clock.advance(1)
    assert [count_allowed(limiter, 40, key) for key in "vwxy"] == [2, 2, 2, 0]


def test_active_keys_keep_counts_while_others_expire(make_memory_limiter, clock):
    limiter, keys = make_memory_limiter("1/s"), [str(key) for key in range(40_000)]
    for _ in range(2):
        assert sum(map(limiter.try_acquire, keys)) == 40_000
        assert sum(map(limiter.try_acquire, keys)) == 0
        clock.advance(1)
        keys.reverse()


def test_expired_keys_are_evicted_incrementally(make_memory_limiter, clock, get_allocated_bytes):
    limiter, baseline_bytes = make_memory_limiter("5/s"), get_allocated_bytes()
    for key in range(40_000):
        limiter.try_acquire(str(key))
    peak_bytes = get_allocated_bytes() - baseline_bytes
    clock.advance(2)
    limiter.try_acquire("busy")
    assert get_allocated_bytes() - baseline_bytes > peak_bytes / 2
    count_allowed(limiter, 1000, "busy")
    assert get_allocated_bytes() - baseline_bytes < peak_bytes / 50


@pytest.mark.parametrize(("limiter_class", "max_bytes"), [(TTLLimiter, 120), (RollingLimiter, 250)])
def test_memory_per_key_is_bounded(limiter_class, max_bytes, clock, get_allocated_bytes):
    limiter, keys = limiter_class("1000000/h", clock=clock), [str(key) for key in range(50_000)]
    before = get_allocated_bytes()
    assert all(map(limiter.try_acquire, keys))
    assert (get_allocated_bytes() - before) / len(keys) <= max_bytes


def test_resets_and_pauses_do_not_leak_memory(make_memory_limiter, clock, get_allocated_bytes):
    limiter, before = make_memory_limiter("5/d"), get_allocated_bytes()
    for index in range(5000):
        limiter.try_acquire("a")
        limiter.reset("a")
        limiter.pause(1, str(index))
        clock.advance(0.1)
    assert get_allocated_bytes() - before < 50_000


def test_reset_keys_use_no_memory(make_memory_limiter, get_allocated_bytes):
    limiter, before = make_memory_limiter("5/d", max_keys=100), get_allocated_bytes()
    for key in map(str, range(5000)):
        assert limiter.try_acquire(key)
        limiter.reset(key)
    assert get_allocated_bytes() - before < 50_000


def test_pauses_beyond_max_keys_apply_without_using_memory(
    make_memory_limiter, clock, get_allocated_bytes
):
    limiter, before = make_memory_limiter("5/d", max_keys=100), get_allocated_bytes()
    for key in range(5000):
        limiter.pause(60, str(key))
    assert get_allocated_bytes() - before < 100_000
    assert not limiter.try_acquire("0") and not limiter.try_acquire("4999")
    clock.advance(60)
    assert limiter.try_acquire("0") and limiter.try_acquire("4999")


def test_long_keys_use_constant_memory_and_stay_distinct(make_memory_limiter, get_allocated_bytes):
    def measure_bytes(length):
        limiter, before = make_memory_limiter("1/d"), get_allocated_bytes()
        for expected in (1000, 0):
            assert sum(limiter.try_acquire(f"{key:0{length}}") for key in range(1000)) == expected
        return get_allocated_bytes() - before

    measure_bytes(200)  # trigger lazy imports
    assert measure_bytes(4096) < 1.5 * measure_bytes(16)


@pytest.mark.parametrize("key", [None, "a"])
def test_pausing_one_key_keeps_fast_path_for_others(make_memory_limiter, key):
    limiter = make_memory_limiter("100/d")

    def trace_called_functions():
        count_allowed(limiter, 3, key)
        code_objects, before = [], sys.getprofile()
        sys.setprofile(
            lambda frame, event, _: event == "call" and code_objects.append(frame.f_code)
        )
        try:
            assert limiter.try_acquire(key)
        finally:
            sys.setprofile(before)
        return code_objects

    expected_functions = trace_called_functions()
    limiter.pause(60, "other")
    assert trace_called_functions() == expected_functions


def test_soak_with_changing_keys_uses_constant_resources(make_limiter, store, clock, tmp_path):
    """At a scale of 100, the cases make over 20,000,000 calls."""
    limiter = make_limiter("20/s")
    calls = (40_000 if store == "memory://" else 6_000) * SCALE

    def measure_resources_after(indexes):
        for index in indexes:
            limiter.try_acquire(str(index // 30 if index % 2 else -index))
            clock.advance(0.005)
        gc.collect()
        file_bytes = sum(path.stat().st_size for path in tmp_path.glob("*.db"))
        return (
            sys.getallocatedblocks(),
            file_bytes,
            len(os.listdir("/dev/fd")),
            threading.active_count(),
        )

    early = measure_resources_after(range(calls // 2))
    late = measure_resources_after(range(calls // 2, calls))
    assert late[0] - early[0] < 2000 and late[1] - early[1] < 50_000
    assert late[2] <= early[2] and late[3] <= early[3]


def test_large_key_table_supports_every_operation(clock):
    limiter = TTLLimiter("5/s", clock=clock, max_keys=20_004)
    assert all(limiter.try_acquire(str(key)) for key in range(20_000))
    assert [count_allowed(limiter, 99, key) for key in ("0", "19999", "new")] == [4, 4, 5]
    with limiter.limit("refunded", 4) as permit:
        permit.cost = 0
    assert count_allowed(limiter, 99, "refunded") == 5
    keys = [str(key) for key in range(19_000, 19_500)]
    with force_thread_switches():
        assert sum(run_concurrently(lambda _: sum(map(limiter.try_acquire, keys)))) == 2000
    with pytest.raises(ValueError, match=r"4,?096"):
        limiter.try_acquire("x" * 4097)
    assert [limiter.try_acquire(key) for key in "abc"] == [True, True, False]
    limiter.reset("a")
    limiter.pause(0.5, "19998")
    assert not limiter.try_acquire("19998")
    clock.advance(1)
    assert count_allowed(limiter, 99, "19997") == 5
