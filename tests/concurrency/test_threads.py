"""Exact counts under threads, with forced thread switches."""

import random
from contextlib import suppress
from functools import partial
from itertools import count

import pytest

from tests.support import internals
from tests.support.helpers import (
    SCALE,
    count_allowed,
    force_thread_switches,
    get_frozen_time,
    has_queue_length,
    interleave_at_line,
    run_concurrently,
    wait_for_queue_length,
)
from tests.support.internals import is_queue_empty
from ttlimit import AtomicCounter, CounterLimiter, RateLimitExceeded, TTLLimiter


def make_random_calls(limiter, key, seed, calls):
    """Make calls of random types, and return the total cost after settlement."""
    rng, granted_cost = random.Random(seed), 0
    for _ in range(calls):
        choice = rng.randrange(40)
        if choice == 0:
            granted_cost += 3 * limiter.try_acquire(key, 3)
        elif choice == 1:
            granted_cost += limiter.decide(key).allowed
        elif choice == 2:
            limiter.peek(key)
        elif choice == 3:
            try:
                with limiter.limit(key, 2, timeout=0) as permit:
                    permit.cost = 1
                granted_cost += 1
            except RateLimitExceeded:
                pass
        else:
            granted_cost += limiter.try_acquire(key)
    return granted_cost


def count_granted_concurrently(limiter, key, calls):
    with force_thread_switches():
        granted_cost = sum(
            run_concurrently(lambda seed: make_random_calls(limiter, key, seed, calls))
        )
    return granted_cost + count_allowed(limiter, 8 * calls, key)


@pytest.mark.parametrize("key", [None, "a"])
def test_mixed_calls_are_granted_exactly_limit(make_limiter, key):
    assert count_granted_concurrently(make_limiter("500/d", clock=get_frozen_time), key, 100) == 500


@pytest.mark.parametrize("key", [None, "a"])
@pytest.mark.parametrize("rate", ["9000/d", "9000/d; 99999/week"])
def test_permit_batches_stay_exact_under_concurrent_reclaim(rate, key):
    for _ in range(2 * SCALE):
        limiter = TTLLimiter(rate, clock=get_frozen_time)
        assert count_granted_concurrently(limiter, key, 1500) == 9000


def test_new_keys_are_granted_exactly_limit(make_memory_limiter):
    limiter = make_memory_limiter("2/d")
    with force_thread_switches():
        granted = run_concurrently(
            lambda _: sum(limiter.try_acquire(str(key)) for key in range(500))
        )
    assert sum(granted) == 1000


def test_concurrent_call_causes_no_false_rejection(make_memory_limiter):
    limiter = make_memory_limiter("4000/d")
    with force_thread_switches():
        granted = run_concurrently(
            lambda seed: [(limiter.peek(), count_allowed(limiter, 50))[1] for _ in range(10)]
        )
    assert granted == [[50] * 10] * 8


def test_no_window_exceeds_limit_while_clock_advances(clock):
    limiter = TTLLimiter(200, clock=clock)

    def work(index):
        granted = 0
        for _ in range(20):
            granted += count_allowed(limiter, 300)
            clock.advance(index == 0)
        return granted

    with force_thread_switches():
        granted = sum(run_concurrently(work)) + count_allowed(limiter, 300)
    assert granted == 21 * 200


@pytest.mark.parametrize("other_keys", [1, 20_000])
@pytest.mark.parametrize("used", [0, 1], ids=["new key", "known key"])
@pytest.mark.parametrize("rate", ["2/d", "2/d; 9/week"])
def test_last_permits_are_granted_to_exactly_one_thread(
    make_memory_limiter, rate, used, other_keys
):
    limiter = make_memory_limiter(rate, clock=get_frozen_time)
    assert all(limiter.try_acquire(f"other {key}") for key in range(other_keys))
    for step in count():
        count_allowed(limiter, used, str(step))
        acquire = partial(limiter.try_acquire, str(step), 2 - used)
        first, second = interleave_at_line(acquire, acquire, step)
        if not second:
            break
        assert first.result(20) + second.result(20) == 1
    assert step > 5


def test_last_key_slot_is_granted_to_exactly_one_thread(make_memory_limiter):
    for step in count():
        limiter = make_memory_limiter("2/d", clock=get_frozen_time, max_keys=2)
        limiter.try_acquire("a")
        first, second = interleave_at_line(
            *(partial(limiter.try_acquire, key) for key in "bc"), step
        )
        if not second:
            break
        assert first.result(20) + second.result(20) == 1
    assert step > 5


def test_pause_applies_at_every_interleaving_with_unkeyed_call():
    for step in count():
        limiter = TTLLimiter("10/d", clock=get_frozen_time)
        limiter.peek()
        first, second = interleave_at_line(limiter.try_acquire, partial(limiter.pause, 60), step)
        first.result(20)
        if not second:
            break
        second.result(20)
        assert count_allowed(limiter, 20) == 0
    assert step > 5


def test_counter_addition_applies_at_every_interleaving():
    for step in count():
        counter = AtomicCounter()
        limiter = TTLLimiter(
            "10/d", clock=get_frozen_time, loader=lambda second, counter=counter: counter
        )
        limiter.peek()
        first, second = interleave_at_line(
            limiter.try_acquire, partial(counter.add_and_get, 4), step
        )
        if not second:
            break
        second.result(20)
        assert first.result(20) + count_allowed(limiter, 20) == 6 and counter.get() == 10
    assert step > 5


def test_shared_counter_grants_last_permit_to_exactly_one_limiter():
    for step in count():
        counter = AtomicCounter(9)
        limiters = [
            TTLLimiter(
                "10/d", clock=get_frozen_time, loader=lambda second, counter=counter: counter
            )
            for _ in range(2)
        ]
        assert all(limiter.peek() for limiter in limiters)
        first, second = interleave_at_line(*(limiter.try_acquire for limiter in limiters), step)
        if not second:
            break
        assert bool(first.result(20)) + bool(second.result(20)) == 1
    assert step > 5


def test_waiter_stays_queued_at_every_interleaving_with_timed_out_call():
    for step in count():
        limiter = CounterLimiter("1/h", clock=get_frozen_time)
        limiter.try_acquire()
        acquire_with_zero_timeout = partial(limiter.acquire, timeout=0)
        is_queued = partial(has_queue_length, limiter, 1)
        waiter, other = interleave_at_line(
            limiter.acquire, acquire_with_zero_timeout, step, is_queued
        )
        assert not other or isinstance(other.exception(20), RateLimitExceeded)
        wait_for_queue_length(limiter, 1)
        limiter.reset()
        assert waiter.result(20) and is_queue_empty(limiter)
        if not other:
            break
    assert step > 5


@pytest.mark.parametrize("change", ["reset", "rate"])
def test_waiter_wakes_on_reset_or_rate_increase_at_every_interleaving(change):
    for step in count():
        limiter = CounterLimiter("1/h", clock=get_frozen_time)
        limiter.try_acquire()
        free_capacity = (
            limiter.reset if change == "reset" else partial(setattr, limiter, "rate", "2/h")
        )
        waiter, other = interleave_at_line(
            limiter.acquire, free_capacity, step, partial(has_queue_length, limiter, 1)
        )
        other.result(20) if other else free_capacity()
        assert waiter.result(20) and is_queue_empty(limiter)
        if not other:
            break
    assert step > 5


@pytest.mark.parametrize("limiter_class", [TTLLimiter, CounterLimiter])
def test_race_tests_detect_missing_lock(limiter_class):
    def has_wrong_count():
        limiter = limiter_class("9000/d", clock=get_frozen_time)
        internals.disable_memory_lock(limiter)
        with suppress(KeyError):  # a corrupt table also counts as detection
            return count_granted_concurrently(limiter, "a", 1500) != 9000
        return True

    assert any(has_wrong_count() for _ in range(30))
