"""The behaviour that is specific to each algorithm, on every store."""

import random

import pytest

from tests.support import internals
from tests.support.helpers import count_allowed
from ttlimit import CounterLimiter, PacedLimiter, RollingLimiter, TTLLimiter


def test_ttl_windows_are_aligned_to_epoch(store_options, clock):
    limiter = TTLLimiter("1/min", **store_options)
    clock.advance(45)
    assert limiter.decide().reset_after == 15


def test_counter_window_starts_at_first_call(store_options, clock):
    limiter = CounterLimiter(5, per=2, **store_options)
    limiter.peek()
    limiter.try_acquire(cost=0)
    clock.advance(1.5)
    assert count_allowed(limiter, 9) == 5
    clock.advance(1.9)
    assert limiter.decide().retry_after == 0.1


def test_rolling_permit_expires_one_period_after_its_call(store_options, clock):
    limiter = RollingLimiter("2/min", **store_options)
    for _ in range(2):
        assert limiter.try_acquire()
        clock.advance(10)
    assert limiter.decide().retry_after == 40
    assert limiter.decide(cost=2).retry_after == 50


@pytest.mark.parametrize(
    ("rate", "margin", "hold_seconds"),
    [("1/s", None, 1.05), ("1/h", None, 3601), ("1/s", 0, 1), ("1/s", 0.25, 1.25)],
)
def test_waiter_permit_is_held_for_margin(store_options, rate, margin, hold_seconds):
    limiter = RollingLimiter(rate, margin=margin, **store_options)
    limiter.acquire("acquire")
    next(limiter.throttle([1], "throttle"))
    limiter.limit("decorator")(int)()
    with limiter, limiter.limit("block"):
        pass
    for key in ("acquire", "throttle", "decorator", "block", None):
        assert limiter.peek(key).retry_after == hold_seconds


def test_each_rate_applies_its_own_margin_and_refund(store_options, clock):
    limiter = RollingLimiter("5/s; 5/min", **store_options)
    with limiter.limit(cost=5) as permit:
        assert limiter.peek().retry_after == 61
        permit.cost = 2
    assert count_allowed(limiter, 9) == 3


def test_try_acquire_has_no_margin_after_waiter(store_options):
    limiter = RollingLimiter("2/s", **store_options)
    limiter.acquire()
    limiter.try_acquire()
    assert (limiter.peek().retry_after, limiter.peek(cost=2).retry_after) == (1, 1.05)


@pytest.mark.parametrize(("block_seconds", "hold_seconds"), [(0.01, 1.04), (0.3, 1), (5, 1)])
@pytest.mark.parametrize("rates", [{"rate": "1/s"}, {"rate": "99/s", "calls": "1/s"}])
def test_from_exit_timestamps_permit_at_block_exit(
    store_options, clock, block_seconds, hold_seconds, rates
):
    limiter = RollingLimiter(**rates, **store_options)
    with limiter.limit(from_exit=True):
        clock.advance(block_seconds)
    assert limiter.peek().retry_after == hold_seconds


@pytest.mark.parametrize("limiter_class", [TTLLimiter, CounterLimiter, PacedLimiter])
def test_from_exit_requires_rolling_limiter(limiter_class):
    with pytest.raises(ValueError, match=r"from_exit.*RollingLimiter"):
        limiter_class(1).limit(from_exit=True)


def test_compacted_log_never_admits_early(store_options, clock):
    limiter, admitted = RollingLimiter("3000/s", **store_options), []
    for _ in range(12_000):
        if limiter.try_acquire():
            admitted.append(round(clock() * 1e6))
        clock.advance(0.00025)
    assert min(b - a for a, b in zip(admitted, admitted[3000:], strict=False)) >= 1e6
    assert len(admitted) >= 9000 * 0.99


def test_sliding_log_size_is_bounded(clock):
    limiter = RollingLimiter("1000000/h", clock=clock)
    limiter.try_acquire(cost=100_000)
    assert internals.get_log_size_bytes(limiter) == 16
    for _ in range(20_000):
        clock.advance(0.3)
        limiter.try_acquire()
        assert internals.get_log_size_bytes(limiter) <= 1024 * 16


def test_paced_calls_are_spaced_evenly_after_burst(store_options, clock):
    limiter, start = PacedLimiter("20/s", burst=3, **store_options), clock()
    times = [limiter.acquire() and round(clock() - start, 6) for _ in range(6)]
    assert times == [0, 0, 0, 0.05, 0.1, 0.15]


def test_paced_limiter_keeps_submicrosecond_remainder(store_options, clock):
    limiter, start = PacedLimiter("300000/s", **store_options), clock()
    for _ in range(301):
        limiter.acquire()
    assert round((clock() - start) * 1e6) == 1000


def test_cost_above_burst_requires_full_bucket_and_is_fully_charged(store_options, clock):
    limiter = PacedLimiter("1000/s", burst=10, **store_options)
    limiter.try_acquire()
    assert limiter.decide(cost=500).retry_after == 0.001
    clock.advance(0.001)
    assert limiter.try_acquire(cost=500)
    assert limiter.decide(cost=10).retry_after == 0.5


def test_late_paced_waiter_does_not_drift(store_options, clock, monkeypatch):
    advance_to = clock.advance_to
    monkeypatch.setattr(clock, "advance_to", lambda deadline: advance_to(deadline + 0.0025))
    limiter, start = PacedLimiter("1000/s", **store_options), clock()
    assert all(limiter.acquire().reset_after >= 0 for _ in range(301))
    assert 0.3 <= clock() - start <= 0.303


def test_idle_paced_caller_gets_no_catch_up_burst(store_options, clock):
    limiter = PacedLimiter("1000/s", **store_options)
    limiter.acquire()
    limiter.acquire()
    clock.advance(0.01)
    assert limiter.acquire().reset_after == 0.001


def test_paced_refund_applies_while_earlier_deficit_remains(store_options, clock):
    limiter = PacedLimiter("90000/min", calls="9999/min", burst=90_000, **store_options)
    limiter.try_acquire(cost=80_000)
    with limiter.limit(cost=4000) as permit:
        clock.advance(3)
        permit.cost = 0
    assert limiter.peek(cost=1000).remaining == 14_500


@pytest.mark.parametrize("seed", range(20))
def test_paced_refunds_keep_actual_usage_within_rate(clock, seed):
    limiter, rng = PacedLimiter("10/s", burst=50, clock=clock), random.Random(seed)
    running, usage = [], []
    for _ in range(600):
        clock.advance(rng.choice([0, 0, 0.1, 0.5, 2]))
        cost = rng.choice([5, 20, 30])
        if rng.random() < 0.6 and limiter.peek(cost=cost):
            running.append((limiter.limit(cost=cost).__enter__(), [clock(), cost]))
            usage.append(running[-1][1])
        elif running:
            permit, used = running.pop(rng.randrange(len(running)))
            permit.cost = used[1] = rng.choice([0, 1, permit.cost])
            permit.__exit__(None, None, None)
    level = last_timestamp = 0
    for timestamp, cost in usage:  # replay the settled costs through an ideal bucket
        level, last_timestamp = max(level - 10 * (timestamp - last_timestamp), 0) + cost, timestamp
        assert level <= 50.001


def test_burst_does_not_raise_calls_limit(store_options):
    limiter = PacedLimiter("90000/min", calls="50/min", burst=10_000, **store_options)
    assert count_allowed(limiter, 99) == 50
