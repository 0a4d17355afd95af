"""The contract of every limiter class, on every store."""

import asyncio
import math
import time
from datetime import timedelta
from email.utils import formatdate

import pytest

from tests.support.helpers import count_allowed
from tests.support.internals import is_queue_empty
from ttlimit import PacedLimiter, Rate, RateLimitExceeded
from ttlimit.testing import fake_time


def test_limit_is_admitted_in_each_period(make_limiter, clock):
    limiter = make_limiter("100/s")
    for _ in range(3):
        assert count_allowed(limiter, 150) == 100
        clock.advance(1)


def test_decision_fields_describe_call(make_limiter):
    limiter = make_limiter("2/min")
    first, second, third = (limiter.decide() for _ in range(3))
    assert first and first[:4] == (True, 2, 1, 0.0)
    assert second == (True, 2, 0, 0.0, 60.0, Rate(2, 60), None)
    assert not third and third.retry_after > 0 and third.reset_after == 60
    with pytest.raises(AttributeError):
        third.allowed = True


def test_retry_after_is_exact(make_limiter, clock):
    limiter = make_limiter("7/3s")
    count_allowed(limiter, 7)
    clock.advance(0.123)
    clock.advance(limiter.decide(cost=3).retry_after - 1e-6)
    assert not limiter.try_acquire(cost=3)
    clock.advance(1e-6)
    assert limiter.try_acquire(cost=3)


def test_distinct_keys_are_independent(make_limiter):
    limiter = make_limiter("1/h")
    keys = [None, "", "None", " ", "a", "A", ":", "a:", "{", "%7B", "\0", "\r\n", "'; --", "é"]
    keys += ["e\u0301", "\ud83d\ude00", "\U0001f600", "\udcff", "x" * 4096]
    assert all(limiter.try_acquire(key) for key in keys)
    assert not any(limiter.try_acquire(key) for key in keys)


def test_distinct_limiters_are_independent(make_limiter, name):
    first, second = make_limiter("1/h"), make_limiter("1/h", name=name + "2")
    assert first.try_acquire() and second.try_acquire()


def test_active_key_is_not_evicted_by_new_keys(make_limiter):
    limiter = make_limiter("1/h")
    limiter.try_acquire("first")
    assert all(limiter.try_acquire(str(i)) for i in range(2000))
    assert not limiter.try_acquire("first")


@pytest.mark.parametrize("cost", [11, 100, 10**30])
def test_cost_above_limit_is_rejected_permanently_and_charges_nothing(make_limiter, cost):
    limiter = make_limiter("10/min")
    limiter.try_acquire(cost=5)
    assert limiter.decide(cost=cost)[:4] == (False, 10, 5, math.inf)
    with pytest.raises(RateLimitExceeded, match=r"cost.*limit\D+10"):
        limiter.acquire(cost=cost)
    with pytest.raises(RateLimitExceeded):
        limiter.limit(cost=cost)(pytest.fail)("the body ran")
    assert count_allowed(limiter, 10) == 5


def test_zero_limit_rejects_every_call(make_limiter):
    limiter = make_limiter(0)
    assert count_allowed(limiter, 50) == 0
    assert limiter.decide(cost=0)[:5] == (False, 0, 0, math.inf, 0)


def test_zero_cost_is_allowed_on_exhausted_limit(make_limiter):
    limiter = make_limiter("1/h")
    assert [limiter.try_acquire(cost=cost) for cost in (0, 1, 0, 1)] == [True, True, True, False]


def test_max_limit_and_period_are_exact(make_limiter):
    limiter = make_limiter("1000000000000/3650d")
    assert limiter.decide(cost=10**12 - 1).remaining == 1
    assert count_allowed(limiter, 2) == 1


def test_rejected_call_charges_no_rate(make_limiter, limiter_class, clock):
    limiter = make_limiter("2/s; 3/h", **{"burst": 3} if limiter_class is PacedLimiter else {})
    admitted = count_allowed(limiter, 2)
    assert not limiter.try_acquire(cost=2)
    clock.advance(2)
    assert admitted + count_allowed(limiter, 50) == 3
    assert limiter.decide().limit == 3


def test_calls_rate_ignores_cost(make_limiter, limiter_class):
    options = {"burst": 2} if limiter_class is PacedLimiter else {}
    limiter = make_limiter("1000/min", calls="2/min", **options)
    assert count_allowed(limiter, 5, cost=0) == 2
    assert limiter.decide(cost=0).limit == 2


def test_peek_charges_nothing(make_limiter):
    limiter = make_limiter("3/min")
    assert limiter.peek()[:5] == (True, 3, 3, 0, 0)
    limiter.try_acquire()
    assert limiter.peek(cost=2)[:3] == (True, 3, 2)
    assert limiter.peek(cost=3)[:3] == (False, 3, 2)
    assert count_allowed(limiter, 5) == 2


@pytest.mark.parametrize("key", [None, "a"])
def test_reset_clears_usage_and_pause_of_one_key(make_limiter, key):
    limiter = make_limiter("50/h")
    assert count_allowed(limiter, 99, key) == count_allowed(limiter, 99, "other") == 50
    limiter.pause(60, key)
    limiter.reset(key)
    assert (count_allowed(limiter, 99, key), count_allowed(limiter, 99, "other")) == (50, 0)


@pytest.mark.parametrize("duration", [30, 30.0, timedelta(seconds=30), "30", " 30.0 "])
@pytest.mark.parametrize("key", [None, "a"])
def test_pause_rejects_one_key_and_is_never_shortened(make_limiter, clock, duration, key):
    limiter = make_limiter("100/h")
    count_allowed(limiter, 50, key)
    limiter.pause(duration, key)
    limiter.pause(1, key)
    assert count_allowed(limiter, 40, key) == 0 and limiter.try_acquire("other")
    assert limiter.decide(key)[:4] == (False, 100, 0, 30)
    clock.advance(30)
    assert count_allowed(limiter, 99, key) == 50


def test_pause_accepts_http_date(make_limiter):
    limiter = make_limiter("1/s")
    limiter.pause("Sun, 06 Nov 1994 08:49:37 GMT")
    assert limiter.peek()
    limiter.pause(formatdate(time.time() + 3600, usegmt=True))
    assert limiter.peek().retry_after == pytest.approx(3600, abs=60)


@pytest.mark.parametrize(
    ("key", "cost", "error", "pattern"),
    [
        (5, 1, TypeError, "cost=5"),
        (b"a", 1, TypeError, "key.*str"),
        (["a"], 1, TypeError, "key.*str"),
        ("x" * 4097, 1, ValueError, "4,?096"),
        (None, -1, ValueError, "cost.*-1"),
        (None, 1.5, ValueError, "cost.*1.5"),
        (None, math.nan, ValueError, "cost.*nan"),
        (None, True, TypeError, "cost.*True"),
        (None, "1", TypeError, "cost.*'1'"),
    ],
    ids=lambda value: repr(value)[:12],
)
def test_invalid_key_or_cost_is_named_and_charges_nothing(make_limiter, key, cost, error, pattern):
    limiter = make_limiter("99/h")
    count_allowed(limiter, 40)
    for call in (limiter.try_acquire, limiter.decide, limiter.peek, limiter.acquire):
        with pytest.raises(error, match=pattern):
            call(key, cost)
    with pytest.raises(error, match=pattern):
        asyncio.run(limiter.acquire_async(key, cost))
    assert limiter.peek().remaining == 59


def test_acquire_waits_for_minimum_time(make_limiter, clock):
    limiter, start = make_limiter("1/2s"), clock()
    assert all(limiter.acquire(timeout=2) for _ in range(4))
    assert clock() - start == 6


def test_acquire_raises_immediately_when_delay_exceeds_timeout(make_limiter, clock):
    limiter, start = make_limiter("1/min"), clock()
    limiter.acquire(timeout=0)
    with pytest.raises(RateLimitExceeded, match=r"retry\D+60") as raised:
        limiter.acquire(timeout=timedelta(seconds=59))
    assert raised.value.decision.retry_after == 60 and clock() == start
    assert is_queue_empty(limiter)


def test_async_methods_share_state_with_sync_methods(make_limiter, clock):
    limiter, start = make_limiter("3/min"), clock()

    async def main():
        assert await limiter.try_acquire_async("a") is True
        assert (await limiter.decide_async("a")).remaining == 1
        assert (await limiter.peek_async("a")).remaining == limiter.peek("a").remaining == 1
        await limiter.reset_async("a")
        await limiter.pause_async(60, "a")
        assert await limiter.try_acquire_async("a") is False
        assert (await limiter.acquire_async("a")).remaining == 2

    asyncio.run(main())
    assert clock() - start == 60


@pytest.mark.parametrize(("actual_cost", "remaining"), [(0, 10), (2, 8), (6, 4), (9, 1), (25, 0)])
def test_cost_is_settled_at_block_exit(make_limiter, actual_cost, remaining):
    limiter = make_limiter("10/min")
    with pytest.raises(KeyError), limiter.limit("sync", 6) as permit:
        assert permit.decision.remaining == 4
        permit.cost = actual_cost
        raise KeyError

    async def main():
        async with limiter.limit("async", 6) as permit:
            permit.cost = actual_cost

    asyncio.run(main())
    assert limiter.peek("sync").remaining == limiter.peek("async").remaining == remaining


def test_refund_applies_only_to_charged_window(make_limiter, clock):
    limiter = make_limiter("10/min")
    with limiter.limit(cost=6) as permit:
        clock.advance(60)
        assert limiter.try_acquire(cost=10)
        permit.cost = 0
    assert not limiter.try_acquire()


def test_refund_after_reset_frees_nothing(make_limiter):
    limiter = make_limiter("10/min")
    with limiter.limit(cost=6) as permit:
        limiter.reset()
        assert limiter.try_acquire(cost=10)
        permit.cost = 0
    assert not limiter.try_acquire()


def test_refunded_call_still_counts_against_calls_rate(make_limiter, limiter_class):
    limiter = make_limiter(
        "10/min", calls="1/min", **{"burst": 1} if limiter_class is PacedLimiter else {}
    )
    with limiter.limit(cost=5) as permit:
        permit.cost = 0
    assert not limiter.try_acquire()


@pytest.mark.parametrize("step", [0.5, 30, 61, 3600, 86400 * 400])
def test_backward_clock_step_blocks_key_for_at_most_one_period(make_limiter, clock, step):
    limiter = make_limiter("30/min")
    assert count_allowed(limiter, 99) == 30
    clock.advance(-step)
    extra = count_allowed(limiter, 99)
    assert extra <= 30 and limiter.decide(cost=30).retry_after <= 60
    clock.advance(60)
    assert count_allowed(limiter, 99) == 30


def test_small_backward_clock_step_keeps_daily_usage(make_limiter, clock):
    limiter = make_limiter("30/day")
    count_allowed(limiter, 30)
    clock.advance(-2)
    assert count_allowed(limiter, 30) == 0


def test_pause_keeps_duration_across_backward_clock_step(make_limiter, clock):
    limiter = make_limiter("1/s")
    limiter.pause(30)
    clock.advance(-3600)
    assert limiter.decide().retry_after == 30
    clock.advance(30)
    assert limiter.try_acquire()


def test_fake_time_substitutes_clock_and_empty_storage(make_limiter):
    limiter = make_limiter("50/3650d", clock=None)
    assert count_allowed(limiter, 99) == 50
    with fake_time(limiter) as clock:
        assert count_allowed(limiter, 99) == 50
        limiter.acquire(cost=50)
        assert clock() == 3650 * 86400
        limiter.reset()
    assert count_allowed(limiter, 99) == 0
