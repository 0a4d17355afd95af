"""The loading cache, the atomic counter, and TTLLimiter's use of them."""

import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from cachetools import TTLCache

from tests.support import internals
from tests.support.helpers import (
    START_SECONDS,
    count_allowed,
    force_thread_switches,
    run_concurrently,
)
from tests.support.servers import wait_until
from ttlimit import AtomicCounter, LoadingCache, TTLLimiter


def test_missing_key_is_loaded_once_by_concurrent_threads():
    loads = []
    cache = LoadingCache(lambda key: loads.append(key) or object(), ttl=3600)
    with force_thread_switches():
        results = run_concurrently(lambda _: [cache.get(key) for key in range(100)])
    assert sorted(loads) == list(range(100)) and all(item == results[0] for item in results)


def test_slow_load_does_not_block_other_keys():
    started_event, finish_event = threading.Event(), threading.Event()
    cache = LoadingCache(lambda key: key == "fast" or started_event.set() or finish_event.wait(20))
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(cache.get, "slow")
        started_event.wait()
        assert cache.get("fast") and not slow.done()
        finish_event.set()


def test_entries_expire_after_write_not_after_read(clock):
    cache = LoadingCache(lambda key: clock(), ttl=2, maxsize=5, clock=clock)
    load_times = []
    for _ in range(4):
        load_times.append(cache.get("a") - START_SECONDS)
        clock.advance(1)
    assert load_times == [0, 0, 2, 2] and len(cache) == 0


def test_failed_load_is_not_cached():
    divisors = [1, 0]
    cache = LoadingCache(lambda key: key / divisors.pop())
    with pytest.raises(ZeroDivisionError):
        cache.get(4)
    assert cache.get(4) == 4


def test_waiters_of_failed_load_receive_same_error():
    thread_ids, loads = set(), []

    class Key:
        """All instances are equal. A thread that compares two has found the pending load."""

        def __hash__(self):
            return 0

        def __eq__(self, other):
            thread_ids.add(threading.get_ident())
            return True

    def loader(key):
        loads.append(OSError("no value"))
        wait_until(lambda: len(thread_ids) >= 9)
        raise loads[-1]

    def get_error(_):
        with pytest.raises(OSError, match="no value") as raised:
            cache.get(Key())
        return raised.value

    cache = LoadingCache(loader)
    assert run_concurrently(get_error, 10) == loads * 10 and len(loads) == 1


def test_removal_listener_is_called_once_per_entry(clock):
    removals = []
    cache = LoadingCache(str.upper, 2, 2, clock, on_removal=lambda *entry: removals.append(entry))
    assert [cache.get(key) for key in "abc"] == ["A", "B", "C"] and removals == [("a", "A")]
    clock.advance(2)
    cache.clean_up()
    assert removals[1:] == [("b", "B"), ("c", "C")]
    cache.get("d")
    cache.invalidate_all()
    cache.clean_up()
    assert removals[3:] == [("d", "D")]


@pytest.mark.parametrize("key", [None, "a"])
@pytest.mark.parametrize("calls", [2, 9], ids=["partly used", "exhausted"])
def test_invalidating_cache_clears_counts(clock, key, calls):
    limiter = TTLLimiter(5, clock=clock)
    view = limiter.with_rate(3)
    for item in (limiter, view, limiter):
        count_allowed(item, calls, key)
        limiter.cache.invalidate_all()
        assert count_allowed(limiter, 9, key) == 5 and not view.try_acquire(key)
        limiter.cache.invalidate_all()
        assert view.peek(key).remaining == 3


def test_counter_increments_are_atomic():
    counter = AtomicCounter(5)
    with force_thread_switches():
        values_by_thread = run_concurrently(
            lambda _: [counter.increment_and_get() for _ in range(500)]
        )
    assert sorted(n for item in values_by_thread for n in item) == list(range(6, 4006))


def test_cache_holds_and_expires_counter_of_epoch_second(clock):
    counters = weakref.WeakValueDictionary()
    limiter = TTLLimiter(
        100, clock=clock, loader=lambda second: counters.setdefault(second, AtomicCounter())
    )
    for second in range(START_SECONDS, START_SECONDS + 3):
        assert count_allowed(limiter, 60) == 60
        entries = internals.get_backing_cache(limiter)
        assert isinstance(entries, TTLCache) and list(entries) == list(counters) == [second]
        assert counters[second].get() == 60
        clock.advance(1)


def test_loader_runs_once_per_window_and_sets_initial_count(clock):
    loads = []
    limiter = TTLLimiter(100, clock=clock, loader=lambda s: loads.append(s) or AtomicCounter(30))
    with force_thread_switches():
        assert sum(run_concurrently(lambda _: count_allowed(limiter, 50))) == 70
    assert loads == [START_SECONDS]


def test_external_counter_additions_count_as_usage(clock):
    counter = AtomicCounter()
    limiter = TTLLimiter(100, clock=clock, loader=lambda second: counter)
    count_allowed(limiter, 50)
    counter.add_and_get(45)
    assert count_allowed(limiter, 50) == 5


def test_concurrent_counter_additions_are_not_lost(clock):
    counter = AtomicCounter()
    limiter = TTLLimiter(10**6, clock=clock, loader=lambda second: counter)
    calls = [limiter.decide, limiter.try_acquire, counter.increment_and_get]
    with force_thread_switches():
        run_concurrently(lambda index: [calls[index % 3]() for _ in range(1000)])
    assert counter.get() == 8000


def test_failed_load_is_retried_once_with_current_time(clock):
    loaded_seconds = []

    def loader(second):
        loaded_seconds.append(second - START_SECONDS)
        clock.advance(1 if len(loaded_seconds) < 4 else 0)
        if len(loaded_seconds) < 4:
            raise OSError("no counter")
        return AtomicCounter()

    limiter = TTLLimiter(1, loader=loader, clock=clock)
    with pytest.raises(OSError, match="no counter"):
        limiter.try_acquire()
    assert count_allowed(limiter, 2) == 1 and loaded_seconds == [0, 1, 2, 3]


def test_loader_requires_single_rate_memory_store_and_no_key(tmp_path):
    shared = {"store": tmp_path / "limits.db", "name": "a"}
    for options in ({"rate": "1/s; 2/min"}, {"rate": 1, "calls": 1}, {"rate": 1, **shared}):
        with pytest.raises(ValueError, match="loader"):
            TTLLimiter(**options, loader=AtomicCounter)
    with pytest.raises(ValueError, match="loader"):
        TTLLimiter(1, loader=AtomicCounter).try_acquire("key")
    with pytest.raises(TypeError, match=r"AtomicCounter.*0"):
        TTLLimiter(1, loader=lambda second: 0).try_acquire()


@pytest.mark.parametrize("rate", ["50000/s", "50000/s; 900000/min"])
def test_unkeyed_calls_rarely_acquire_lock(clock, monkeypatch, rate):
    limiter = TTLLimiter(rate, clock=clock)
    get_locked_count = internals.count_locked_acquires(monkeypatch, limiter)
    assert count_allowed(limiter, 100_000) == 50_000
    assert get_locked_count() < 100
