"""`get_usage`, the warning for long waits, and the length of a throttled iterable."""

import asyncio
import operator
from datetime import UTC, datetime

import pytest

from tests.support.helpers import run_in_thread, wait_for_queue_length
from ttlimit import CounterLimiter, Rate, RateLimitExceeded, RollingLimiter, Usage
from ttlimit.testing import fake_time


def test_usage_lists_each_rate_in_written_order_and_charges_nothing(make_limiter):
    limiter = make_limiter("100/month; 10/min; 50/h", calls="50/h")
    rates = [Rate(100, "month"), Rate(10, 60), Rate(50, 3600), Rate(50, 3600)]
    assert [(each.rate, each.used, each.reset_after) for each in limiter.get_usage("a")] == [
        (rate, 0, 0) for rate in rates
    ]
    assert limiter.try_acquire("a", 4)
    usages = limiter.get_usage("a")
    assert [each.used for each in usages] == [4, 4, 4, 1]
    assert usages[0] == Usage(rates[0], 4, 96, 16 * 86400)
    assert usages == asyncio.run(limiter.get_usage_async("a"))
    assert [each.used for each in limiter.get_usage()] == [0] * 4


@pytest.mark.parametrize("key", [None, "k" * 200])
def test_used_exceeds_limit_after_settlement_and_ignores_pause(make_limiter, key):
    limiter = make_limiter("10/h")
    assert limiter.try_acquire(key)
    limiter.pause(5, key)
    assert limiter.get_usage(key)[0][1:3] == (1, 9)
    with limiter.limit(key) as permit:
        permit.cost = 24
    assert limiter.get_usage(key)[0][1:3] == (25, 0)
    assert limiter.with_rate(30).get_usage(key)[0][:2] == (Rate(30, 3600), 25)


def test_usage_rejects_invalid_key(make_limiter):
    with pytest.raises(TypeError, match="key must be"):
        make_limiter("1/s").get_usage(5)


def test_wait_over_one_minute_logs_one_warning_without_key(make_limiter, name, caplog):
    limiter = make_limiter("1/h")
    for _ in range(61):  # an hour, so that the next window starts now
        limiter.with_rate("1/min").acquire("bob")
    limiter.acquire("ann")
    with pytest.raises(RateLimitExceeded):
        limiter.acquire("ann", timeout=100)
    assert caplog.messages == []
    limiter.acquire("ann")
    assert caplog.messages == [f"a call will wait 3600 s: name='{name}' rate='1/h' reason=rate"]


def test_long_wait_warns_when_it_starts_and_not_for_each_retry_or_follower(store, name, caplog):
    limiter = CounterLimiter("1/h", store=store, name=name)
    limiter.acquire()
    waiters = [run_in_thread(limiter.acquire) for _ in range(2)]
    wait_for_queue_length(limiter, 2)
    for _ in range(3):
        limiter.pause(0.001)  # makes the head retry
    limiter.rate = 4
    assert all(waiter.result(30) for waiter in waiters)
    assert len(caplog.messages) == 1 and "will wait" in caplog.text


@pytest.mark.parametrize(("waiter_count", "warning_count"), [(500, 0), (700, 1)])
def test_queue_of_over_one_minute_logs_one_warning(clock, caplog, waiter_count, warning_count):
    limiter = RollingLimiter("10/s", clock=clock)

    async def main():
        await asyncio.gather(*(limiter.acquire_async() for _ in range(waiter_count)))

    asyncio.run(main())
    expected = (
        "a call will wait behind 620 others for about 61 s: name=None rate='10/s' reason=rate"
    )
    assert caplog.messages == [expected] * warning_count


def test_waiter_that_higher_priorities_starve_logs_one_warning(clock, caplog):
    limiter = RollingLimiter("1/s", margin=0, clock=clock)

    async def acquire_repeatedly():
        async for _ in limiter.throttle(range(50), priority=1):
            pass

    async def main():
        await asyncio.gather(acquire_repeatedly(), acquire_repeatedly(), limiter.acquire_async())

    asyncio.run(main())
    assert caplog.messages == ["a call has waited 61 s: name=None rate='1/s' reason=rate"]


def test_throttle_has_length_only_if_its_iterable_does():
    limiter = RollingLimiter(100)
    assert len(limiter.throttle(range(7))) == 7
    assert list(limiter.throttle({"a": 1})) == ["a"]
    unsized = limiter.throttle(iter("abc"))
    assert unsized and operator.length_hint(unsized, -1) == -1


def test_fake_time_starts_at_given_date():
    limiter = RollingLimiter("1/month")
    with fake_time(start=datetime(2028, 2, 28, tzinfo=UTC)) as clock:
        limiter.acquire()
        limiter.acquire()
        assert datetime.fromtimestamp(clock(), UTC) == datetime(2028, 3, 1, tzinfo=UTC)
    with pytest.raises(ValueError, match="no time zone"), fake_time(start=datetime(2028, 2, 28)):
        pass
