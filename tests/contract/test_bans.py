"""`ban_duration`: a rejection of a call that does not wait pauses its key."""

import asyncio
import pickle
from datetime import timedelta

import pytest

from tests.support.helpers import count_allowed, enter, run_in_thread, wait_for_queue_length
from ttlimit import CounterLimiter, RateLimitExceeded, all_of
from ttlimit.testing import fake_time


def capture_decision(function, *args, **options):
    try:
        return function(*args, **options)
    except RateLimitExceeded as error:
        return error.decision


IMMEDIATE_CALLS = {
    "decide": lambda limiter: limiter.decide("ann"),
    "decide_async": lambda limiter: asyncio.run(limiter.decide_async("ann")),
    "acquire": lambda limiter: capture_decision(limiter.acquire, "ann", timeout=0),
    "block": lambda limiter: capture_decision(asyncio.run, enter(limiter.limit("ann", timeout=0))),
    "all_of": lambda limiter: capture_decision(
        all_of(CounterLimiter(9), limiter.limit("ann"), timeout=0)(int)
    ),
}


@pytest.mark.parametrize("call", IMMEDIATE_CALLS.values(), ids=IMMEDIATE_CALLS)
def test_rejection_starts_ban_that_later_rejections_do_not_extend(make_limiter, clock, call):
    events = []
    limiter = make_limiter("2/min", ban_duration="1h", on_decision=events.append)
    assert count_allowed(limiter, 2, "ann") == 2
    first = call(limiter)
    assert (first.allowed, first.retry_after, first.reason) == (False, 3600, "rate")
    assert [event.decision for event in events[2:]] == [first]
    clock.advance(10)  # the rate still rejects it too
    assert (call(limiter).retry_after, call(limiter).reason) == (3590, "pause")
    assert limiter.try_acquire("bob")
    clock.advance(3589)
    assert not limiter.try_acquire("ann")
    clock.advance(1)
    assert limiter.try_acquire("ann")


@pytest.mark.parametrize("key", [None, "ann"])
def test_try_acquire_starts_ban_and_reset_lifts_it(make_limiter, clock, key):
    limiter = make_limiter("2/min", ban_duration=600)
    assert count_allowed(limiter, 3, key) == 2
    clock.advance(599)
    assert limiter.peek(key).reason == "pause"
    limiter.reset(key)
    assert count_allowed(limiter, 2, key) == 2


def test_ban_shorter_than_period_keeps_usage(make_limiter, clock):
    limiter = make_limiter("1/h", ban_duration=1)
    limiter.try_acquire()
    assert limiter.decide().retry_after == 3600
    clock.advance(2)
    assert limiter.get_usage()[0].used == 1 and limiter.peek().reason == "rate"


def test_peek_and_calls_that_can_wait_start_no_ban(make_limiter, clock):
    limiter = make_limiter("1/min", ban_duration="1h")
    with limiter:
        assert limiter.peek().retry_after == 60
    assert capture_decision(limiter.acquire, timeout=1).retry_after == 60
    start = clock()
    limiter.acquire()
    assert clock() == start + 60


def test_ban_reaches_other_limiters_on_quota_despite_rejection_cache(shared_store, name):
    plain = CounterLimiter("1/min", store=shared_store, name=name)
    banning = CounterLimiter("1/min", store=shared_store, name=name, ban_duration="1h")
    banning = pickle.loads(pickle.dumps(banning)).with_rate("1/min")
    assert count_allowed(plain, 2) == 1 and plain.decide().reason == "rate"
    assert [banning.decide().reason for _ in range(3)] == ["rate", "pause", "pause"]
    assert plain.decide().retry_after > 3500


@pytest.mark.parametrize("duration", [5400, "5400", " 90 Min", "1h30m", timedelta(minutes=90)])
def test_ban_duration_spellings_under_fake_time(duration):
    limiter = CounterLimiter("1/s", ban_duration=duration)
    with fake_time():
        assert count_allowed(limiter, 2) == 1 and limiter.peek().retry_after == 5400
    assert limiter.try_acquire()


@pytest.mark.parametrize("duration", [0, -1, "soon", "1 month", True, float("nan"), []])
def test_invalid_ban_duration_raises(duration):
    with pytest.raises((TypeError, ValueError), match="ban_duration"):
        CounterLimiter(1, ban_duration=duration)


def test_key_under_its_limit_is_not_banned(store, name):
    limiter = CounterLimiter("10/h", store=store, name=name, ban_duration="1d")
    assert limiter.try_acquire(cost=5) and not limiter.try_acquire(cost=11)
    waiter = run_in_thread(limiter.acquire, cost=8)
    wait_for_queue_length(limiter, 1)
    assert capture_decision(limiter.acquire, timeout=0).retry_after <= 3600
    assert limiter.peek()
    limiter.rate = 13
    assert waiter.result(30)
