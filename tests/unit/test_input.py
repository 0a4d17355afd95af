"""Parsing and validation of rates, options and store URLs."""

import copy
import math
import pickle
import random
import tracemalloc
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from enum import StrEnum
from fractions import Fraction
from functools import partial
from itertools import permutations
from zoneinfo import ZoneInfo

import pytest

from tests.support.helpers import SCALE, count_allowed, run_python
from tests.support.internals import parse_rates
from ttlimit import (
    CounterLimiter,
    ManualClock,
    PacedLimiter,
    Rate,
    RollingLimiter,
    StoreUnavailable,
    TTLLimiter,
)

SPELLINGS = {
    (10, 1): "10/s|10/sec|10 per second|10 Per Second|10r/s| 10 / S |10|10 rps|10 a second|10/s;",
    (
        10,
        60,
    ): "10 requests/min|10/m|10/MIN|10 RPM|10 TPM|10 calls per minute|10\u00a0per\tminute|10rpm",
    (5, 2): "5/2s|5 per 2 seconds|5 / 2 s|5 every 2 secs|5.0/2s|5 in 2 seconds|5 calls in 2,000 ms",
    (100, 300): "100/5m",
    (1, 0.5): "1/500ms",
    (10, 1.5): "10/1.5s",
    (1000, 86400): "1,000/day|1k/d|1000 a day",
    (10000, 3600): "10_000/h|10,000 an hour",
    (200000, 60): "200k/min|200K tokens/min|0.2M/min",
    (1100, 604800): "1.1k/week",
    (1, 2): "0.5/s|.5/s|0.5",
    (1, 0.4): "2.5/s",
    (0, 1): "0/s",
}


@pytest.mark.parametrize(
    ("text", "rate"),
    [(text, rate) for rate, spellings in SPELLINGS.items() for text in spellings.split("|")],
)
def test_rate_string_is_parsed(text, rate):
    assert Rate.parse(text) == Rate(*rate)


@pytest.mark.parametrize(
    "rates", ["10/s; 1,000/min", "10/s,1,000/min", "10/s , 1000/min", ["10/s", Rate(1000, 60)]]
)
def test_multiple_rates_are_parsed(rates):
    assert parse_rates(rates) == [Rate(10), Rate(1000, timedelta(minutes=1))]


@pytest.mark.parametrize(
    ("rate", "pattern"),
    [
        ("10/s; 500/mn", "(?=.*'10/s; 500/mn')(?=.*'mn')"),
        ("1000/M", "'1000/M'.*min or month"),
        ("1000 per 5 M", "min or month"),
        ("1,5/s", "ambiguous"),
        ("1.000/day", "ambiguous"),
        ("10,20/s", "ambiguous"),
        ("10m", "'10m'"),
        ("-1/s", "-1"),
        ("10/", "'10/'"),
        ("10/0s", "1 ms"),
        ("1/11000d", "10 years"),
        ("1500.5/s", "1 per 0.000666"),
        ("2000000000000/s", r"10\*\*12"),
        ("", "rate"),
        ([], "rate"),
        ("1/s;" * 9999, "1,?000"),
        ([f"1/{n}s" for n in range(1, 18)], r"\b16\b"),
        ((5, 2), r"Rate\(5, 2\)"),
        (-1, "-1"),
        (math.nan, "nan"),
        (math.inf, "inf"),
        (True, "True"),
        (None, "None"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_invalid_rate_error_names_value(rate, pattern):
    with pytest.raises((ValueError, TypeError), match=pattern):
        TTLLimiter(rate)


@pytest.mark.parametrize(
    ("call", "pattern"),
    [
        (lambda: CounterLimiter(1, per=0), "1 ms"),
        (lambda: CounterLimiter(1, per=-1), "-1"),
        (lambda: CounterLimiter(1, per=math.nan), "nan"),
        (lambda: CounterLimiter(1, per=True), "True"),
        (lambda: CounterLimiter("1/s", per=2), "per=2"),
        (lambda: CounterLimiter(1, max_keys=0), "max_keys.*0"),
        (lambda: CounterLimiter(1, clock=5), "clock.*5"),
        (lambda: CounterLimiter(1, on_store_error="ignore"), "on_store_error.*'ignore'"),
        (lambda: CounterLimiter(1, burst=2), "burst"),
        (lambda: CounterLimiter("1/s; 9/h", calls=5), "calls=5.*period"),
        (lambda: PacedLimiter(1, burst=0), "burst.*0"),
        (lambda: PacedLimiter("1/d", burst=10**6), "10 years"),
        (lambda: RollingLimiter(1, margin=-1), "margin"),
        (lambda: Rate.parse("1/s; 2/min"), "'1/s; 2/min'"),
        (lambda: CounterLimiter(1).acquire(timeout=-1), "timeout"),
        (lambda: CounterLimiter(1).pause("soon"), "'soon'"),
        (lambda: CounterLimiter(1).pause("-5"), "'-5'"),
        (lambda: CounterLimiter(1).pause("9" * 400), "999"),
        (lambda: CounterLimiter(1).pause(None), "None"),
        (lambda: CounterLimiter(1).reset(5), "key.*str"),
        (lambda: CounterLimiter(1, store="limits.db", name="a"), "store.*'limits.db'"),
        (lambda: CounterLimiter(1, store="sqlite://limits.db", name="a"), "sqlite:///relative"),
        (lambda: CounterLimiter(1, store="sqlite:///:memory:", name="a"), ":memory:"),
        (lambda: CounterLimiter(1, store="sqlite:///limits.db"), "name="),
        (lambda: CounterLimiter(1, store=object(), name="a"), r"RedisStore\(client\)"),
    ],
)
def test_invalid_option_error_names_parameter_or_value(call, pattern):
    with pytest.raises((ValueError, TypeError), match=pattern):
        call()


@pytest.mark.parametrize("rate", [("900/min",), (900, 60)])
@pytest.mark.parametrize("calls", [2, "2", "2/min"])
def test_bare_calls_number_uses_period_of_rate(clock, rate, calls):
    limiter = CounterLimiter(*rate, calls=calls, clock=clock)
    assert count_allowed(limiter, 9) == 2 and limiter.peek().retry_after == 60


LOS_ANGELES = ZoneInfo("America/Los_Angeles")
CALENDAR_SPELLINGS = {
    "50000/month": (
        Rate(50_000, "month"),
        "50k per month|50,000 a Month|50000/mo|50000 / 1 MONTH  in  utc|50000/mo in Etc/UTC",
    ),
    "1/year": (Rate(1, "Yr", timezone=UTC), "1 per Year|1/y|1 a year in +00:00"),
    "9/day in UTC": (Rate(9, "d", timezone=ZoneInfo("UTC")), "9 RPD IN utc|9 in 1 day in UTC"),
    "9/hour in UTC-05:30": (
        Rate(9, "hour", timezone=timezone(-timedelta(hours=5.5), "Custom")),
        "9/h in -05:30|9/h in utc -5:30|9/h in GMT-0530",
    ),
    "2500/day in America/Los_Angeles": (
        Rate(2500, "day", timezone=LOS_ANGELES),
        "2500/d in america/los_angeles|2500 a day In  AMERICA / Los Angeles",
    ),
    "100000/month from 2027-01-31": (
        Rate(100_000, "month", anchor=date(2027, 1, 31)),
        "100k/mo FROM 2027-01-31 in UTC|100k/mo from 2027-01-31t00:00z",
    ),
    "5/week from 2027-01-06T09:30:00+01:00": (
        Rate(5, "week", anchor=datetime(2027, 1, 6, 9, 30, tzinfo=timezone(timedelta(hours=1)))),
        "5/wk from 2027-01-06 09:30 +01:00|5/w in UTC+1 from 2027-01-06T08:30Z",
    ),
    "5/month in America/Los_Angeles from 2027-01-31T18:00:00-08:00": (
        Rate(5, "month", anchor=datetime(2027, 1, 31, 18, tzinfo=LOS_ANGELES)),
        "5/month from 2027-02-01T02:00Z in America/Los Angeles",
    ),
}
DISTINCT_RATES = [*CALENDAR_SPELLINGS, "9/d", "9/h", "50000/31d", "9/month", "9 concurrent"]


@pytest.mark.parametrize("canonical_text", CALENDAR_SPELLINGS)
def test_calendar_rate_string_is_parsed(canonical_text):
    rate, spellings = CALENDAR_SPELLINGS[canonical_text]
    assert str(rate) == canonical_text
    for text in spellings.split("|"):
        assert Rate.parse(text) == rate and hash(Rate.parse(text)) == hash(rate)


@pytest.mark.parametrize("separator", [";", ",", " , "])
def test_calendar_rates_are_parsed_in_lists(separator):
    for texts in permutations([*DISTINCT_RATES, "1,000/day in Etc/GMT+5"], 2):
        assert parse_rates(separator.join(texts)) == list(map(Rate.parse, texts))


def test_rates_with_different_calendars_are_unequal():
    for first, second in permutations(map(Rate.parse, DISTINCT_RATES), 2):
        assert first != second and len({first, second}) == 2 and hash(first) != hash(second)


@pytest.mark.parametrize("text", DISTINCT_RATES)
def test_rate_survives_pickle_copy_and_str(text):
    rate = Rate.parse(text)
    assert str(rate) == text
    for duplicate in (pickle.loads(pickle.dumps(rate)), copy.copy(rate), copy.deepcopy(rate)):
        assert duplicate == rate and repr(duplicate) == repr(rate)


def test_calendar_rate_has_nominal_period():
    rate = Rate(5, "month")
    assert tuple(rate) == (5, 31 * 86400) and rate.period_us == rate.calendar.period_us
    assert rate._replace(limit=7) == Rate(7, rate.calendar) == Rate.parse("7/month")


@pytest.mark.parametrize(("per", "seconds"), [("day", 86400), (" MIN ", 60), ("5 min", 300)])
def test_unit_without_zone_or_anchor_is_plain_period(per, seconds):
    assert Rate(5, per) == Rate(5, seconds) and Rate(5, per).calendar is None


@pytest.mark.parametrize("text", ["3 concurrent", " 3  Concurrent requests"])
def test_concurrency_limit_has_no_period(text):
    rate = Rate.parse(text)
    assert (*rate, rate.period_us, rate.calendar) == (3, 0, 0, None)


@pytest.mark.parametrize(
    ("text", "pattern"),
    [
        ("5/day in Mars/Olympus", "unknown timezone 'Mars/Olympus'"),
        ("5/day in America", "unknown timezone 'America'"),
        ("5/day in UTC+24", r"unknown timezone 'UTC\+24'"),
        ("5/day in", "'5/day in'"),
        ("5/day in UTC in CET", "at most once"),
        ("5/day from 2027-02-30", "anchor='2027-02-30'"),
        ("5/day from 2027-01-06T09:30", "anchor=2027-01-06T09:30:00 is a naive"),
        ("5/day in UTC from 0001-01-01T00:00+01:00", "anchor=0001.*out of range"),
        ("5/s in UTC", "timezone='UTC'.*not 's'"),
        ("5/min from 2027-01-31", "anchor='2027-01-31'.*not 'min'"),
        ("5 per 3 months", "'3 months'.*write one month"),
        ("5/2d in UTC", "'2d'.*write one day"),
        ("2.5/month", "integer.*'month'.*2.5"),
        ("2.5 concurrent", "integer.*2.5"),
        ("3 concurrent/s", "'3 concurrent/s'"),
        ("2000000000000 concurrent", r"10\*\*12"),
    ],
)
def test_invalid_calendar_or_concurrency_text_error_names_value(text, pattern):
    with pytest.raises(ValueError, match=pattern):
        Rate.parse(text)


@pytest.mark.parametrize(
    ("options", "error_type", "pattern"),
    [
        ({"per": "day", "timezone": 5}, TypeError, "timezone.*5"),
        ({"per": "day", "timezone": ""}, ValueError, "timezone ''"),
        ({"per": "day", "anchor": 0}, TypeError, "anchor.*0"),
        ({"per": "day", "anchor": datetime(2027, 1, 6), "timezone": UTC}, ValueError, "naive"),
        ({"per": 86400, "timezone": UTC}, ValueError, "timezone='UTC'.*'day'.*86400"),
        ({"per": "M"}, ValueError, "min or month"),
        ({"per": "fortnight"}, ValueError, "'fortnight'"),
    ],
)
def test_invalid_rate_argument_error_names_value(options, error_type, pattern):
    with pytest.raises(error_type, match=pattern):
        Rate(5, **options)


def test_zoneinfo_is_not_imported_without_named_zone():
    code = "import sys, ttlimit; ttlimit.Rate(1, 'month').calendar.get_window_bounds(0)"
    assert run_python("-c", f"{code}; print('zoneinfo' in sys.modules)") == "False"


def test_lower_of_two_rates_with_same_period_applies(clock):
    assert count_allowed(CounterLimiter("5/min; 9/60s", clock=clock), 20) == 5


@pytest.mark.parametrize("call", ["try_acquire", "decide", "peek", "acquire", "reset"])
def test_large_key_of_wrong_type_is_truncated_in_error(make_limiter, call):
    with pytest.raises(TypeError, match=r"key.*decode") as raised:
        getattr(make_limiter("1/s"), call)(b"x" * 10**6)
    assert len(str(raised.value)) < 200


@pytest.mark.parametrize("text", ["NaN", "sNaN", "Infinity"])
def test_non_finite_decimal_raises_value_error(text):
    limiter, value = CounterLimiter(1), Decimal(text)
    for call in (CounterLimiter, partial(CounterLimiter, 1), limiter.with_rate, limiter.pause):
        with pytest.raises(ValueError, match=text):
            call(value)


def test_compatible_numeric_and_string_types_are_accepted(clock):
    limiter = CounterLimiter(Decimal(5), Fraction(1, 2), clock=clock)
    assert limiter.try_acquire(StrEnum("Host", "api").api, 2.0)
    assert limiter.peek("api").remaining == 3


def fuzz_parser(fragments, parse):
    """Call `parse` on random concatenations of `fragments`. Return how many it accepted."""
    rng, accepted_count = random.Random(0), 0
    tracemalloc.start()
    try:
        for _ in range(3000 * SCALE):
            parts = rng.choices(fragments, k=rng.randint(1, 6))
            parts[-1] *= rng.choice([1] * 9 + [900])
            try:
                parse("".join(parts))
                accepted_count += 1
            except (ValueError, StoreUnavailable) as error:
                assert type(error) in (ValueError, StoreUnavailable) and " " in str(error)
        assert tracemalloc.get_traced_memory()[1] < 30e6
    finally:
        tracemalloc.stop()
    return accepted_count


def test_fuzzed_rate_is_parsed_or_rejected():
    fragments = [*"0159.,_/; \n-kmsdé٣²\0", "per", "ms", "e9", "r", "/s", "10", "000", "nan"]
    assert fuzz_parser(fragments, lambda text: PacedLimiter(text).peek()) > 50


def test_fuzzed_calendar_rate_round_trips_or_is_rejected():
    def check_round_trip(suffix):
        rate = Rate.parse(f"5/day{suffix}")
        assert Rate.parse(str(rate)) == rate

    fragments = [*" ,:+-1é\0", " in ", " in utc", " in Cuba", " from 2026-03-08", "T00:30", "-05"]
    assert fuzz_parser(fragments, check_round_trip) > 50


def test_fuzzed_pause_is_parsed_or_rejected():
    fragments = [*"019. ,:-+²", "Fri", "31 Dec ", "2027 ", "23:59:59", " GMT", "9999"]
    assert fuzz_parser(fragments, CounterLimiter(1).pause) > 50


def test_fuzzed_store_url_is_parsed_or_rejected(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # The constructor opens no connection, and no fragment can form a path outside tmp_path.
    fragments = [*"?:@#[]% 1\0é", "redis://", "REDISS://", "sqlite:///a", "memory://", "db=", "b/"]
    assert fuzz_parser(fragments, lambda url: CounterLimiter(1, store=url, name="a")) > 50


@pytest.mark.parametrize(
    "url",
    [
        "mysql://me:hunter2@127.0.0.1/db",
        "redis:/me:hunter2@127.0.0.1",
        "redis://me:hunter2@127.0.0.1:port",
        "redis://me:hunter2/x@127.0.0.1",
        "redis://me:hunter2#x@127.0.0.1",
        "hunter2@127.0.0.1",
        "redis://:hunter2@127.0.0.1?ssl=false",
        "rediss://:hunter2@127.0.0.1?ssl_ca_cert=typo",
        "other://127.0.0.1?password=hunter2",
    ],
)
def test_invalid_url_error_omits_password(url):
    with pytest.raises(ValueError) as raised:
        CounterLimiter(1, store=url, name="a")
    assert "hunter2" not in str(raised.value) and raised.value.__cause__ is None


def test_misplaced_credentials_are_not_echoed():
    with pytest.raises(ValueError) as dsn_error:
        CounterLimiter(1, store="host=127.0.0.1 password = hunter2", name="a")
    with pytest.raises(ValueError) as per_error:
        CounterLimiter(1, "redis://me:hunter2@127.0.0.1")
    assert "hunter2" not in f"{dsn_error.value}{per_error.value}"


def test_manual_clock_rejects_text():
    with pytest.raises(TypeError, match="start must be"):
        ManualClock("x")
