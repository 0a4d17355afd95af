"""PacedLimiter: the token bucket, sliding-log limits, full bursts and margins."""

import random
from functools import partial

import pytest

from tests.support.helpers import SCALE, START_SECONDS, count_allowed
from ttlimit import PacedLimiter


@pytest.fixture
def make_paced_limiter(store_options):
    return partial(PacedLimiter, **store_options)


def list_admission_times(limiter, clock, calls):
    """Call `acquire` `calls` times, and return each admission's time since START."""
    return [limiter.acquire() and round(clock() - START_SECONDS, 4) for _ in range(calls)]


@pytest.mark.parametrize("rate", ["10/s; 1000/d", "1000/d; 10/s"])
def test_only_shortest_period_is_token_bucket(make_paced_limiter, clock, rate):
    limiter = make_paced_limiter(rate)
    assert limiter.try_acquire() and limiter.decide().retry_after == 0.1
    assert list_admission_times(limiter, clock, 3) == [0.1, 0.2, 0.3]


def test_longer_period_is_sliding_log_limit(make_paced_limiter, clock):
    limiter = make_paced_limiter("10/s; 3/min", margin=0)
    clock.advance(50)
    assert list_admission_times(limiter, clock, 7) == [50, 50.1, 50.2, 110, 110.1, 110.2, 170]


def test_burst_does_not_exceed_sliding_log_limit(make_paced_limiter):
    assert count_allowed(make_paced_limiter("10/s; 3/min", burst=10), 20) == 3


def test_sliding_log_rejection_consumes_no_tokens(make_paced_limiter):
    limiter = make_paced_limiter("1/s; 3/min", burst=5)
    assert count_allowed(limiter, 20) == 3 and count_allowed(limiter.with_rate("1/s"), 20) == 2


@pytest.mark.parametrize(("margin", "free_at"), [(None, 61), (0, 60), (5, 65)])
def test_sliding_log_limit_holds_waiter_permit_for_margin(
    make_paced_limiter, clock, margin, free_at
):
    limiter = make_paced_limiter("10/s; 2/min", margin=margin)
    assert list_admission_times(limiter, clock, 3) == [0, 0.1, free_at]


def test_full_burst_equals_limit_and_refills_evenly(make_paced_limiter, clock):
    limiter = make_paced_limiter("60/min", burst="full")
    assert count_allowed(limiter, 70) == 60 and limiter.peek().retry_after == 1
    clock.advance(10)
    assert count_allowed(limiter, 70) == 10
    clock.advance(3600)
    assert count_allowed(limiter, 70) == 60


def test_full_burst_makes_every_rate_token_bucket(make_paced_limiter, clock):
    limiter = make_paced_limiter("4/s; 6/min", burst="full")
    assert count_allowed(limiter, 9) == 4
    clock.advance(1)
    assert count_allowed(limiter, 9) == 2 and limiter.peek().retry_after == 9


def test_full_burst_makes_calls_rate_token_bucket(make_paced_limiter):
    limiter = make_paced_limiter("9000/min", calls="6/min", burst="full")
    assert count_allowed(limiter, 9, cost=100) == 6 and limiter.peek().retry_after == 10


@pytest.mark.parametrize(
    ("rate", "margin", "remaining"),
    [("100/s", None, 5), ("120/min", None, 2), ("100/s", 0.2, 20), ("100/s", 0, 0)],
)
def test_waiters_leave_margin_of_tokens_for_nonblocking_calls(
    make_paced_limiter, clock, rate, margin, remaining
):
    limiter = make_paced_limiter(rate, burst="full", margin=margin)
    immediate_count = limiter.peek().limit - remaining
    assert list_admission_times(limiter, clock, immediate_count) == [0] * immediate_count
    assert list_admission_times(limiter, clock, 1) > [0]
    assert count_allowed(limiter, 30) == remaining


def test_waiter_may_consume_whole_bucket_despite_margin(make_paced_limiter, clock):
    limiter = make_paced_limiter("100/s", burst="full")
    assert limiter.acquire(cost=100) and clock() == START_SECONDS
    assert limiter.acquire(cost=100) and clock() == START_SECONDS + 1


def test_raised_limit_refills_deficit_sooner(make_paced_limiter):
    limiter = make_paced_limiter("100/h", burst=100)
    assert limiter.try_acquire(cost=100) and limiter.peek().retry_after == 36
    assert limiter.with_rate("10000/h").peek().retry_after == 0.36
    limiter.rate = "10000/h"
    assert limiter.peek().retry_after == 0.36


def test_same_quota_limiter_with_higher_limit_refills_deficit_sooner(shared_store, name, clock):
    make_paced_limiter = partial(
        PacedLimiter, burst=100, store=shared_store, name=name, clock=clock
    )
    assert make_paced_limiter("100/h").try_acquire(cost=100)
    assert make_paced_limiter("10000/h").peek().retry_after == 0.36


@pytest.mark.parametrize("burst", [1, 7, "full"])
@pytest.mark.parametrize("rate", ["{}/s", "{}/s; 40/min"])
def test_higher_limit_never_increases_retry_after(make_paced_limiter, clock, rate, burst):
    rng, limiter, wait_count = random.Random(0), make_paced_limiter("1/s", burst=burst), 0
    for _ in range(100 * SCALE):
        limit, cost = rng.randint(3, 20), rng.randint(1, 3)
        limiter.rate = rate.format(limit)
        count_allowed(limiter, rng.randrange(5), cost=cost)
        clock.advance(rng.choice([0, 0.01, 0.3, 2]))
        wait = limiter.peek(cost=cost).retry_after
        limiter.rate = rate.format(limit + rng.choice([1, 5, 1000]))
        assert limiter.peek(cost=cost).retry_after <= wait
        wait_count += wait > 0
    assert wait_count


@pytest.mark.parametrize(("low", "high"), [(0.5, 1), (0.9, 1), (2, 2.5), (2.5, 3), (2.4, 2.5)])
def test_higher_fractional_limit_scales_retry_after(make_paced_limiter, low, high):
    limiter = make_paced_limiter(low)
    assert limiter.try_acquire()
    limiter.rate = high
    assert limiter.peek().retry_after == pytest.approx(1 / high, abs=1e-5)


@pytest.mark.parametrize("burst", [1, 5, "full"])
@pytest.mark.parametrize("rate", ["1/s", "3/s", "1/s; 4/min", "0/s"])
def test_remaining_never_exceeds_limit(make_paced_limiter, clock, rate, burst):
    rng, limiter = random.Random(0), make_paced_limiter(rate, burst=burst)
    for _ in range(50 * SCALE):
        decision = rng.choice([limiter.peek, limiter.decide])(cost=rng.randrange(3))
        assert 0 <= decision.remaining <= decision.limit
        clock.advance(rng.choice([0, 0.4, 30]))
