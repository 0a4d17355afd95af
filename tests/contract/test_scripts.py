"""Input that is typical of scripts: it is accepted, or raises at the call site."""

import asyncio
import math
import time
from datetime import UTC, datetime, timedelta, timezone
from email.utils import format_datetime

import pytest

from tests.support.helpers import START_SECONDS, count_max_per_window
from ttlimit import ManualClock, PacedLimiter, Rate, RateLimitExceeded, RollingLimiter, all_of


@pytest.fixture
def limiter(clock):
    return RollingLimiter("10/s", margin=0, clock=clock)


@pytest.mark.parametrize(
    ("value", "seconds"),
    [
        ("120", 120),
        (" 1.5 ", 1.5),
        ("20ms", 0.02),
        ("7.66s", 7.66),
        ("2m0s", 120),
        ("2m59.56s", 179.56),
        ("1h2m3s", 3723),
        ("0s", 0),
    ],
)
def test_pause_parses_duration(limiter, value, seconds):
    limiter.pause(value)
    assert limiter.peek().retry_after == seconds


TIMESTAMP_FORMATS = {
    "epoch seconds": lambda timestamp: timestamp.timestamp(),
    "epoch seconds as text": lambda timestamp: str(int(timestamp.timestamp())),
    "epoch milliseconds": lambda timestamp: int(timestamp.timestamp() * 1000),
    "epoch milliseconds as text": lambda timestamp: str(int(timestamp.timestamp() * 1000)),
    "RFC 3339": lambda timestamp: timestamp.strftime("%Y-%m-%dT%H:%M:%SZ"),
    "RFC 3339 in lower case": lambda timestamp: timestamp.strftime("%Y-%m-%dt%H:%M:%Sz"),
    "RFC 3339 with nanoseconds": lambda timestamp: timestamp.strftime("%Y-%m-%dT%H:%M:%S.%f123Z"),
    "RFC 3339 with an offset": lambda timestamp: timestamp.astimezone(
        timezone(timedelta(hours=-7))
    ).isoformat(),
    "HTTP date": lambda timestamp: format_datetime(timestamp, usegmt=True),
    "asctime": lambda timestamp: timestamp.ctime(),
    "datetime": lambda timestamp: timestamp,
}


@pytest.mark.parametrize("timestamp_format", TIMESTAMP_FORMATS)
def test_pause_lasts_until_future_timestamp_and_ignores_past_one(limiter, timestamp_format):
    now, hour = datetime.now(UTC), timedelta(hours=1)
    limiter.pause(TIMESTAMP_FORMATS[timestamp_format](now - hour))
    assert limiter.peek().allowed
    asyncio.run(limiter.pause_async(TIMESTAMP_FORMATS[timestamp_format](now + hour)))
    assert 3540 < limiter.peek().retry_after <= 3600


@pytest.mark.parametrize(
    "value",
    [-1, "-1", "-2s", "", "soon", "2m0", "1s2h3", "nan", math.inf, None, True, "9" * 5000],
    ids=lambda value: repr(value)[:9],
)
def test_invalid_pause_raises_and_pauses_nothing(limiter, value):
    with pytest.raises((TypeError, ValueError)):
        limiter.pause(value)
    assert limiter.peek().allowed


@pytest.mark.parametrize("value", [datetime(2030, 1, 1), "2030-01-01T00:00:00"])
def test_pause_until_naive_datetime_raises(limiter, value):
    with pytest.raises((TypeError, ValueError), match=r"zone|RFC 3339"):
        limiter.pause(value)


@pytest.mark.parametrize(
    ("text", "rate"),
    [
        ("1MB/s", Rate(10**6)),
        ("1.5 MB/s", Rate(1_500_000)),
        ("512KiB/s", Rate(512 * 1024)),
        ("100 B/s", Rate(100)),
        ("10kB per minute", Rate(10_000, 60)),
        ("2GiB/h", Rate(2**31, 3600)),
        ("30000 TPM", Rate(30_000, 60)),
        ("30k tpm", Rate(30_000, 60)),
    ],
)
def test_byte_and_token_rates_are_parsed(text, rate):
    assert Rate.parse(text) == rate


@pytest.mark.parametrize("text", ["1Mb/s", "1Mbps", "8 Mbit/s", "100kbps"])
def test_bit_rate_is_rejected(text):
    with pytest.raises(ValueError, match="bits"):
        Rate.parse(text)


def test_throttle_paces_bytes(clock):
    chunks = PacedLimiter("1kB/s", clock=clock).throttle([b"x" * 500] * 5, cost=len)
    assert [clock() - START_SECONDS for _ in chunks] == pytest.approx(
        [0, 0.5, 1, 1.5, 2], abs=0.002
    )


def test_throttle_accepts_constant_or_callable_key_and_cost(limiter):
    async def main():
        return [item async for item in limiter.throttle(["bb"], key=lambda s: s[0], cost=len)]

    assert list(limiter.throttle(["a", "bbb"], key=lambda s: s[0], cost=len)) == ["a", "bbb"]
    assert asyncio.run(main()) == ["bb"] and list(limiter.throttle("xy", "c", cost=4)) == ["x", "y"]
    assert [limiter.peek(key).remaining for key in "abc"] == [9, 5, 2]


def test_throttle_item_with_cost_above_limit_raises(limiter):
    with pytest.raises(RateLimitExceeded):
        next(limiter.throttle([b"x" * 11], cost=len))


class Client: ...


async def async_function(*args):
    return "key"


MISUSES = {
    "a class": (lambda limiter: limiter(Client), "class"),
    "a class under limit": (lambda limiter: limiter.limit()(Client), "class"),
    "a class under all_of": (lambda limiter: all_of(limiter)(Client), "class"),
    "an async key": (lambda limiter: limiter.limit(key=async_function)(abs), "async"),
    "an async cost": (lambda limiter: limiter.limit(cost=async_function)(abs), "async"),
    "an async key in all_of": (
        lambda limiter: all_of(limiter.limit(key=async_function))(abs),
        "async",
    ),
    "an async cost in throttle": (
        lambda limiter: limiter.throttle("a", cost=async_function),
        "async",
    ),
    "a rate as the key": (lambda limiter: limiter.limit("5/minute")(abs), "with_rate"),
    "a rate as a key in all_of": (
        lambda limiter: all_of(limiter.limit("5/minute"))(abs),
        "with_rate",
    ),
    "a bad cost in throttle": (lambda limiter: limiter.throttle("a", cost=-1), "cost"),
    "limit as a condition": (lambda limiter: bool(limiter.limit()), "try_acquire"),
    "all_of as a condition": (lambda limiter: bool(all_of(limiter)), "with"),
}


@pytest.mark.parametrize("misuse", MISUSES)
def test_misuse_raises_eagerly_and_charges_nothing(limiter, misuse):
    call, pattern = MISUSES[misuse]
    with pytest.raises((TypeError, ValueError), match=pattern):
        call(limiter)
    assert limiter.peek().remaining == 10


def test_limit_without_parentheses_raises_at_definition(limiter):
    with pytest.raises(TypeError, match=r"limit\("):

        @limiter.limit
        def fetch(url): ...


def test_named_function_can_be_key(limiter):
    def get_host(url):
        return url.partition("/")[0]

    @limiter.limit(get_host)
    def by_position(url): ...

    @limiter.limit(key=get_host)
    def by_keyword(url): ...

    by_position("a/1")
    by_keyword("a/2")
    assert limiter.peek("a").remaining == 8


@pytest.mark.parametrize("key", ["api/v1", "10.0.0.0/8", "42", "users/5"])
def test_key_that_resembles_rate_is_accepted(limiter, key):
    assert limiter.limit(key)(abs)(-1) == 1 and limiter.peek(key).remaining == 9


@pytest.mark.parametrize("invalid_clock", [time.time_ns, ManualClock])
def test_clock_not_returning_seconds_raises_immediately(limiter_class, invalid_clock):
    with pytest.raises((TypeError, ValueError), match="clock"):
        limiter_class("5/s", clock=invalid_clock)


@pytest.mark.parametrize("option", ["burst", "margin", "per", "name", "store", "limit"])
def test_options_are_immutable(make_memory_limiter, option):
    with pytest.raises(AttributeError):
        setattr(make_memory_limiter("5/s"), option, 5)


@pytest.mark.parametrize("from_exit", [False, True])
def test_calls_longer_than_period_keep_margin(clock, from_exit):
    limiter, arrivals = RollingLimiter("10/s", clock=clock), []

    @limiter.limit(from_exit=from_exit)
    async def call(index):
        arrivals.append(clock() + 0.03 * (index < 10))
        done = asyncio.Event()
        clock.call_at(asyncio.get_running_loop(), clock() + 1.5, done.set)
        await done.wait()

    async def main():
        await asyncio.gather(*map(call, range(40)))

    asyncio.run(main())
    assert count_max_per_window(arrivals) == 10
