"""A rejection says why, and `RateLimitExceeded` survives serialization."""

import json
import pickle

import pytest

from tests.support import internals
from ttlimit import ManualClock, Rate, RateLimitExceeded


def capture_rejection(limiter, key, cost=1):
    with pytest.raises(RateLimitExceeded) as raised:
        limiter.acquire(key, cost, timeout=0)
    return raised.value


def test_decision_and_error_name_the_reason(make_limiter):
    limiter = make_limiter("1/h")
    assert limiter.decide("spent").reason is None
    limiter.pause(30, "paused")
    for key, reason, text in [("spent", "rate", "limit=1"), ("paused", "pause", "paused")]:
        error = capture_rejection(limiter, key)
        assert limiter.decide(key).reason == limiter.peek(key).reason == error.reason == reason
        assert error.key == key and f"key={key!r}" in str(error) and text in str(error)


def test_decision_and_error_name_the_rate(make_limiter, clock):
    limiter = make_limiter("2/min; 3/day in Asia/Tokyo")
    per_minute, per_day = Rate(2, 60), Rate(3, "day", timezone="Asia/Tokyo")
    limiter.acquire()
    assert limiter.decide().rate == capture_rejection(limiter, None).rate == per_minute
    clock.advance(62)
    assert limiter.acquire().rate == limiter.peek().rate == limiter.decide().rate == per_day
    error = capture_rejection(limiter, None)
    assert "3/day in Asia/Tokyo" in str(error)
    assert RateLimitExceeded(*json.loads(json.dumps(error.args))).rate == per_day


def test_rejection_at_max_keys_names_max_keys(make_memory_limiter):
    limiter = make_memory_limiter("9/h", max_keys=1)
    limiter.acquire("a")
    assert limiter.decide("b").reason == "max_keys"
    assert "max_keys" in str(capture_rejection(limiter, "b"))


@pytest.mark.parametrize(("key", "cost"), [("paused", 1), (None, 1), ("a", 5)])
def test_error_survives_pickle_and_json(make_memory_limiter, key, cost):
    limiter = make_memory_limiter("1/h")
    limiter.acquire()
    limiter.pause(30, "paused")
    error = capture_rejection(limiter, key, cost)
    from_json = RateLimitExceeded(*json.loads(json.dumps(error.args, allow_nan=False)))
    for copy in (from_json, pickle.loads(pickle.dumps(error))):
        assert (str(copy), copy.decision, copy.key) == (str(error), error.decision, key)
        assert copy.reason == copy.decision.reason == error.reason


def test_suspended_time_counts_for_pauses_and_periods(
    make_memory_limiter, limiter_class, monkeypatch
):
    internals.set_system_clock(monkeypatch, system_clock := ManualClock(1000))
    limiter = make_memory_limiter("1/h", clock=None)
    limiter.pause(7200, "paused")
    assert limiter.try_acquire("spent") and not limiter.try_acquire("paused")
    system_clock.advance(8 * 3600)
    assert limiter.try_acquire("paused")
    assert limiter.try_acquire("spent") or limiter_class.__name__ == "TTLLimiter"  # wall clock
