"""A calendar rate is a fixed window on real boundaries, on every limiter class and store."""

import asyncio
import json
import random
import time
from collections import Counter
from datetime import UTC, date, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from tests.support.helpers import FULL_BURST_OPTIONS, SCALE, START_SECONDS, count_allowed
from tests.support.internals import count_stored_keys, run_cli_main, set_system_clock
from tests.support.servers import query_postgres, run_redis_cluster
from ttlimit import (
    AtomicCounter,
    CounterLimiter,
    ManualClock,
    PacedLimiter,
    Rate,
    RateLimitExceeded,
    RollingLimiter,
    StoreUnavailable,
    TTLLimiter,
    all_of,
)
from ttlimit.testing import fake_time

HOUR, DAY = 3600, 86_400
SECONDS_TO_FEBRUARY = 16 * DAY
"""The `clock` fixture starts on Saturday 2027-01-16, at midnight UTC."""


@pytest.fixture
def make_limiter(limiter_class, store_options):
    """Each plain rate allows its whole limit at once, whatever the other rates are."""
    options = store_options | FULL_BURST_OPTIONS[limiter_class]
    return lambda rate, **overrides: limiter_class(rate, **options | overrides)


def parse_time(text):
    return datetime.fromisoformat(text).timestamp()


def set_clock(clock, seconds):
    clock.advance(round(seconds - clock(), 6))


def list_used(limiter, key=None):
    return [usage.used for usage in limiter.get_usage(key)]


def test_limit_applies_to_each_key_until_the_boundary(make_limiter, clock, attempt):
    limiter = make_limiter("3/month")
    for key in (None, "a"):
        assert [attempt(limiter, key) for _ in range(4)] == [True, True, True, False]
    seconds = SECONDS_TO_FEBRUARY
    assert limiter.decide() == (False, 3, 0, seconds, seconds, Rate(3, "month"), "rate")
    clock.advance(seconds - 1e-6)
    assert not attempt(limiter)
    clock.advance(1e-6)
    assert count_allowed(limiter, 4) == count_allowed(limiter, 4, "a") == 3


def test_cost_above_limit_and_limit_0_are_never_allowed(make_limiter):
    limiter = make_limiter("3/month")
    assert limiter.decide(cost=4)[:5] == (False, 3, 3, float("inf"), 0)
    assert limiter.with_rate(0).decide(cost=0).retry_after == float("inf")
    assert limiter.try_acquire(cost=3)


def test_call_is_charged_to_calendar_and_plain_rates_or_to_none(make_limiter, clock):
    limiter = make_limiter("2/s; 3/day in UTC; 5/month")
    for seconds, allowed_count, rejecting_rate in [
        (0, 2, "2/s"),
        (1, 1, "3/day in UTC"),
        (DAY, 2, "5/month"),
    ]:
        clock.advance(seconds)
        assert count_allowed(limiter, 9) == allowed_count
        assert str(limiter.decide().rate) == rejecting_rate
    assert list_used(limiter) == [2, 2, 5]


def test_plain_day_and_calendar_day_are_separate_rates(make_limiter, clock):
    limiter = make_limiter("9/d; 2/day in Asia/Tokyo")
    assert count_allowed(limiter, 3) == 2
    clock.advance(15 * HOUR)
    assert count_allowed(limiter, 3) == 2 and limiter.get_usage()[0].used >= 2


def test_calendar_rate_as_calls_counts_each_call_once(make_limiter):
    limiter = make_limiter("1000/min", calls="2/month")
    assert count_allowed(limiter, 3, cost=100) == 2
    assert limiter.peek().retry_after == SECONDS_TO_FEBRUARY
    assert list_used(limiter) == [200, 2]


@pytest.mark.parametrize(
    ("rate", "boundaries"),
    [
        ("1/month from 2027-01-31", "2027-01-31T00Z 2027-02-28T00Z 2027-03-31T00Z 2027-04-30T00Z"),
        ("1/day in America/Los_Angeles", "2027-03-14T08Z 2027-03-15T07Z 2027-03-16T07Z"),
        ("1/day in America/Los_Angeles", "2027-11-07T07Z 2027-11-08T08Z 2027-11-09T08Z"),
        ("1/week in UTC", "2027-01-18T00Z 2027-01-25T00Z"),
        ("1/hour in Asia/Kolkata", "2027-01-16T00:30Z 2027-01-16T01:30Z"),
        ("1/year", "2028-01-01T00Z 2029-01-01T00Z 2030-01-01T00Z"),
    ],
    ids=["January 31", "23 hours", "25 hours", "week", "hour", "leap year"],
)
def test_delays_end_at_the_real_boundary(make_limiter, clock, rate, boundaries):
    first_boundary, *later_boundaries = map(parse_time, boundaries.split())
    set_clock(clock, first_boundary)
    limiter = make_limiter(rate)
    for boundary in later_boundaries:
        assert limiter.decide()[:5] == (True, 1, 0, 0, boundary - clock())
        set_clock(clock, boundary - 0.5)
        assert limiter.decide()[:5] == (False, 1, 0, 0.5, 0.5)
        clock.advance(0.5)


def test_waiter_is_admitted_at_the_boundary(make_limiter, clock):
    limiter = make_limiter("2/month from 2027-01-31")
    assert limiter.acquire(cost=2).remaining == 0
    with pytest.raises(RateLimitExceeded) as error:
        limiter.acquire(timeout=DAY)
    assert error.value.decision.retry_after == 15 * DAY and clock() == START_SECONDS
    set_clock(clock, parse_time("2027-01-30T23:59:57Z"))
    assert limiter.acquire().remaining == 1
    assert clock() == parse_time("2027-01-31T00Z")


def test_queued_tasks_are_admitted_in_successive_windows(make_memory_limiter, clock):
    set_clock(clock, parse_time("2027-03-13T08Z"))
    limiter = make_memory_limiter("2/day in America/Los_Angeles")

    async def get_admission_time():
        await limiter.acquire_async()
        return clock()

    async def main():
        return await asyncio.gather(*(get_admission_time() for _ in range(6)))

    boundaries = map(parse_time, ["2027-03-13T08Z", "2027-03-14T08Z", "2027-03-15T07Z"])
    assert asyncio.run(main()) == sorted([*boundaries] * 2)


@pytest.mark.parametrize("actual_cost", [0, 2, 15])
def test_settlement_inside_window_changes_its_usage(make_limiter, clock, actual_cost):
    limiter = make_limiter("10/month")
    limiter.acquire()
    with limiter.limit(cost=6) as permit:
        clock.advance(DAY)
        permit.cost = actual_cost
    used, seconds = 1 + actual_cost, SECONDS_TO_FEBRUARY - DAY
    assert limiter.get_usage() == [(Rate(10, "month"), used, max(10 - used, 0), seconds)]
    assert asyncio.run(limiter.get_usage_async()) == limiter.get_usage()
    clock.advance(seconds)
    assert limiter.get_usage() == [(Rate(10, "month"), 0, 10, 0)]


@pytest.mark.parametrize("other_cost", [0, 4])
@pytest.mark.parametrize(("actual_cost", "extra_cost"), [(0, 0), (9, 3)])
def test_settlement_across_boundary_charges_the_excess_and_refunds_nothing(
    make_limiter, clock, other_cost, actual_cost, extra_cost
):
    limiter = make_limiter("10/month")
    with limiter.limit(cost=6) as permit:
        clock.advance(SECONDS_TO_FEBRUARY)
        assert limiter.try_acquire(cost=other_cost)
        permit.cost = actual_cost
    assert list_used(limiter) == [other_cost + extra_cost]


@pytest.mark.parametrize("block_seconds", [DAY, SECONDS_TO_FEBRUARY])
def test_from_exit_counts_once_in_the_window_of_the_exit(store_options, clock, block_seconds):
    limiter = RollingLimiter("10/month", **store_options)
    with limiter.limit(cost=6, from_exit=True):
        clock.advance(block_seconds)
    assert list_used(limiter) == [6]


def test_all_of_charges_two_calendars_or_neither(make_limiter, name, clock):
    clock.advance(15 * HOUR - 2)
    utc, tokyo = make_limiter("3/day in UTC"), make_limiter("1/day in Asia/Tokyo", name=f"{name}2")
    with all_of(utc, tokyo):
        pass
    with pytest.raises(RateLimitExceeded) as error, all_of(utc, tokyo, timeout=0):
        pass
    assert error.value.decision.retry_after == 2 and list_used(utc) == [1]
    with all_of(utc, tokyo):
        assert clock() == START_SECONDS + 15 * HOUR
    assert list_used(utc) + list_used(tokyo) == [2, 1]


def test_reset_clears_the_window(make_limiter):
    limiter = make_limiter("2/month")
    with limiter.limit(cost=2) as permit:
        limiter.reset()
        assert count_allowed(limiter, 3) == 2
        permit.cost = 0
    assert not limiter.try_acquire()


def test_fake_time_starts_on_the_given_date(limiter_class):
    limiter = limiter_class("1/month in Europe/Paris")
    with fake_time(start=datetime(2028, 2, 28, tzinfo=ZoneInfo("Europe/Paris"))) as clock:
        assert limiter.acquire().reset_after == 2 * DAY
        limiter.acquire()
        assert clock() == parse_time("2028-03-01T00+01:00")


def create_rate_ending_in(limit, seconds):
    """Return a daily rate, and the real time at which its current window ends."""
    end = datetime.now(UTC).replace(microsecond=0) + timedelta(seconds=seconds)
    return Rate(limit, "day", anchor=end), end.timestamp()


def check_real_clock_window(limiter_class, **options):
    rate, end_seconds = create_rate_ending_in(2, 12 * HOUR)
    limiter = limiter_class(rate, **options)
    start_seconds = time.time()
    assert count_allowed(limiter, 3) == 2
    delays = limiter.peek().retry_after, limiter.get_usage()[0].reset_after
    # In memory, a thread that is preempted while it measures the offset makes the window late.
    assert all(
        end_seconds - time.time() - 1 < each < end_seconds - start_seconds + 5 for each in delays
    )


def test_real_clock_window_ends_at_the_boundary(limiter_class, store, name):
    check_real_clock_window(limiter_class, store=store, name=name)


def test_list_shows_usage_until_the_boundary_and_not_during_retention(shared_store, name, capsys):
    rate, end_seconds = create_rate_ending_in(5, 12 * HOUR)
    for key, clock in [("today", None), ("yesterday", ManualClock(time.time() - DAY))]:
        assert CounterLimiter(rate, store=shared_store, name=name, clock=clock).try_acquire(key, 3)
    run_cli_main(["list", "--json", "--store", shared_store, "--name", name])
    [row] = map(json.loads, capsys.readouterr().out.splitlines())
    assert (row["key"], row["used"]) == ("today", 3)
    assert end_seconds - time.time() - 1 < row["reset_after"] <= 12 * HOUR


def test_calendar_rate_on_redis_cluster(tmp_path, clock):
    with run_redis_cluster(tmp_path) as nodes:
        url = f"redis+cluster://127.0.0.1:{nodes[0].port}"
        check_real_clock_window(PacedLimiter, store=url, name="real clock")
        limiter = RollingLimiter("9/s; 2/month", store=url, name="manual clock", clock=clock)
        for _ in range(2):
            assert [count_allowed(limiter, 3, str(key)) for key in range(20)] == [2] * 20
            clock.advance(SECONDS_TO_FEBRUARY)
        assert all(node.client.dbsize() for node in nodes)


def test_memory_follows_steps_of_the_wall_clock(limiter_class, monkeypatch, clock):
    boot_clock = ManualClock(1234.5)
    set_system_clock(monkeypatch, boot_clock)
    monkeypatch.setattr(time, "time_ns", lambda: round(clock() * 10**6) * 1000)
    limiter = limiter_class("2/day in UTC")
    for wall_step_seconds, allowed_count, retry_after in [
        (HOUR, 2, 23 * HOUR),
        (DAY, 2, 23 * HOUR),
        (-3 * DAY, 0, 95 * HOUR),
        (3 * DAY, 0, 23 * HOUR),
        (DAY, 2, 23 * HOUR),
    ]:
        clock.advance(wall_step_seconds)
        boot_clock.advance(1)  # the offset is measured once a second
        assert count_allowed(limiter, 3) == allowed_count
        assert limiter.peek().retry_after == pytest.approx(retry_after, abs=1e-3)


def shift_client_clock(monkeypatch, seconds):
    read_ns = time.time_ns
    monkeypatch.setattr(time, "time_ns", lambda: read_ns() + seconds * 10**9)


@pytest.mark.parametrize("skew_seconds", [-DAY, DAY])
def test_redis_selects_the_window_by_its_own_clock(redis_server, name, monkeypatch, skew_seconds):
    shift_client_clock(monkeypatch, skew_seconds)
    check_real_clock_window(CounterLimiter, store=redis_server.url, name=name)


@pytest.mark.parametrize("skew_seconds", [-2 * DAY, 2 * DAY])
def test_redis_reports_clock_skew_above_a_window(redis_server, name, monkeypatch, skew_seconds):
    rate, _ = create_rate_ending_in(2, 12 * HOUR)
    limiter = CounterLimiter(rate, store=redis_server.url, name=name)
    shift_client_clock(monkeypatch, skew_seconds)
    with pytest.raises(StoreUnavailable, match="its clock and this machine's differ"):
        limiter.try_acquire()
    assert not redis_server.client.exists(f"ttlimit:counter:{name}")


def test_call_on_redis_is_one_round_trip(limiter_class, server, attempt):
    rate, _ = create_rate_ending_in(9, 12 * HOUR)
    limiter = limiter_class([rate, "99/s"], calls="9/month", store=server.url, name="a")
    attempt(limiter)
    server.client.config_resetstat()
    assert all(attempt(limiter, key) for key in "abc")
    commands = server.client.info("commandstats")
    assert commands["cmdstat_evalsha"]["calls"] == 3 and "cmdstat_eval" not in commands


def test_bare_number_keeps_the_calendar(make_limiter):
    period = "month in Asia/Tokyo from 2027-01-31"
    limiter = make_limiter(f"600/{period}", calls=400)
    limiter.acquire(cost=7)
    view = limiter.with_rate(500)
    limiter.rate = 500
    for each in (limiter, view):
        usages = [(str(usage.rate), usage.used) for usage in each.get_usage()]
        assert usages == [(f"500/{period}", 7), (f"400/{period}", 1)]


def test_per_may_be_a_calendar_unit(limiter_class, clock):
    limiter = limiter_class(100, "month", clock=clock)
    assert limiter.rate == "100/month"
    assert limiter.decide(cost=100).reset_after == SECONDS_TO_FEBRUARY


def test_each_of_thousands_of_customers_has_its_own_anchor(make_memory_limiter, clock):
    """There are more anchors than cached bindings, and than periods that memory can hold."""
    limiter, start = make_memory_limiter("1/month"), datetime.fromtimestamp(START_SECONDS, UTC)
    rates = [Rate(1, "month", anchor=start + timedelta(minutes=i + 1)) for i in range(4200)]
    for index, rate in enumerate(rates):
        assert limiter.with_rate(rate).decide(str(index)).reset_after == 60 * (index + 1)
    clock.advance(60 * 1000)
    allowed = [limiter.with_rate(rate).try_acquire(str(i)) for i, rate in enumerate(rates[:1500])]
    assert allowed == [True] * 1000 + [False] * 500


def test_customers_on_a_store_have_their_own_anchors(make_limiter, clock):
    limiter, days = make_limiter("1/month"), range(17, 32)
    views = {
        str(day): limiter.with_rate(Rate(1, "month", anchor=date(2026, 1, day))) for day in days
    }
    assert all(view.try_acquire(key) for key, view in views.items())
    clock.advance(4 * DAY)
    assert [key for key, view in views.items() if view.try_acquire(key)] == ["17", "18", "19", "20"]


@pytest.mark.parametrize(
    ("old_period", "new_period"),
    [
        ("month", "h"),
        ("h", "month"),
        ("month", "day in UTC"),
        ("day in UTC", "year"),
        ("d", "day in UTC"),
        ("day in UTC", "d"),
    ],
)
def test_setting_rate_keeps_usage_and_settlements(make_limiter, clock, old_period, new_period):
    limiter = make_limiter(f"10/{old_period}")
    limiter.acquire("idle", 10)
    with limiter.limit(cost=8) as permit:
        clock.advance(1)
        limiter.rate = f"10/{new_period}"
        assert list_used(limiter) == [8] and not limiter.try_acquire("idle")
        permit.cost = 3
    assert count_allowed(limiter, 10) == 7
    clock.advance(limiter.peek(cost=10).retry_after)
    assert limiter.try_acquire(cost=10)


def test_setting_plain_rate_keeps_recent_usage_of_an_old_window(make_limiter, clock):
    limiter = make_limiter("1000/month")
    limiter.acquire(cost=900)
    clock.advance(10 * DAY)
    limiter.acquire(cost=10)
    limiter.rate = "10/min"
    assert not limiter.try_acquire()
    clock.advance(60)
    assert count_allowed(limiter, 11) == 10


def test_setting_rate_ignores_usage_that_only_another_anchor_counts(make_limiter, clock):
    limiter = make_limiter("10/month")
    other_customer = limiter.with_rate("1/month from 2027-01-10")
    limiter.acquire(cost=10)
    clock.advance(SECONDS_TO_FEBRUARY)
    assert other_customer.try_acquire("other")
    limiter.rate = "10/year"
    assert list_used(limiter) == [0]


def test_added_calendar_rate_starts_with_the_usage_and_then_resets(make_limiter, clock):
    limiter = make_limiter("100/month")
    limiter.acquire(cost=4)
    limiter.rate = "100/month; 5/day in UTC"
    assert count_allowed(limiter, 9) == 1
    clock.advance(DAY)
    assert count_allowed(limiter, 9) == 5 and list_used(limiter) == [10, 5]


@pytest.mark.parametrize("seed", range(2 * SCALE))
def test_usage_counts_until_both_calendars_have_ended_its_window(make_limiter, clock, seed):
    rng, limiter = random.Random(seed), make_limiter("5/day in UTC")
    views = [limiter.with_rate(f"5/day in UTC+{hour}") for hour in range(24)]
    for key in map(str, range(12)):
        clock.advance(rng.randrange(DAY))
        charge_seconds, charging_hour = clock(), rng.randrange(24)
        ends = [charge_seconds + DAY - (charge_seconds + hour * HOUR) % DAY for hour in range(24)]
        assert views[charging_hour].try_acquire(key, 5)
        for _ in range(10):
            clock.advance(rng.choice([0, -clock() % HOUR, rng.randrange(10 * HOUR)]))
            reading_hour = rng.randrange(24)
            view, delay = (
                views[reading_hour],
                max(ends[charging_hour], ends[reading_hour]) - clock(),
            )
            assert view.try_acquire(key, 0) and limiter.try_acquire("evicts", 0)
            assert view.get_usage(key)[0][1:] == ((5, 0, delay) if delay > 0 else (0, 5, 0))
            if delay > 0:
                assert view.decide(key)[:5] == (False, 5, 0, delay, delay)


def test_setting_another_zone_or_limit_keeps_the_usage(make_limiter, clock):
    limiter = make_limiter("5/day in UTC")
    limiter.acquire(cost=3)
    limiter.rate = "4/day in Asia/Tokyo"
    assert count_allowed(limiter, 9) == 1
    clock.advance(DAY - 1)
    assert limiter.decide().retry_after == 1
    clock.advance(1)
    assert count_allowed(limiter, 9) == 4


def settle_open_block(limiter, permit):
    permit.cost = 0
    permit.__exit__(None, None, None)


CALLS_THAT_CHARGE_NOTHING = {
    "none": lambda limiter, permit: None,
    "peek": lambda limiter, permit: limiter.peek(),
    "rejection": lambda limiter, permit: limiter.try_acquire(cost=99),
    "cost 0": lambda limiter, permit: limiter.try_acquire(cost=0),
    "pause": lambda limiter, permit: limiter.pause(0),
    "refund": settle_open_block,
    "other key": lambda limiter, permit: limiter.try_acquire("other"),
}


@pytest.mark.parametrize("call", CALLS_THAT_CHARGE_NOTHING)
def test_clock_step_and_its_reversal_keep_the_usage(make_limiter, name, clock, call):
    for step_seconds in (5, DAY, -DAY, -9 * DAY):
        set_clock(clock, START_SECONDS - 2)
        limiter = make_limiter("5/day in UTC", name=f"{name} {step_seconds}")
        permit = limiter.limit().__enter__()
        limiter.acquire(cost=4)
        clock.advance(step_seconds)
        CALLS_THAT_CHARGE_NOTHING[call](limiter, permit)
        clock.advance(-step_seconds)
        assert list_used(limiter) == [4 if call == "refund" else 5], step_seconds
        clock.advance(2)
        assert count_allowed(limiter, 6) == 5


@pytest.mark.parametrize("seed", range(3 * SCALE))
def test_clock_steps_never_grant_a_window_twice(make_limiter, clock, seed):
    """A call counts in the latest window that has had a charge, if the clock is behind that.

    No other key is used, since it could evict the state while the clock is far ahead.
    """
    rng, limiter = random.Random(seed), make_limiter("5/day in UTC")
    latest_day, counts_by_day = 0, Counter()
    for _ in range(80):
        step_seconds = rng.choice([0.05, 3, DAY, 4 * DAY]) * rng.choice([-1, 1])
        clock.advance(step_seconds)
        day, operation = clock() // DAY, rng.choice(["none", "cost 0", "pause", "call", "call"])
        if operation == "call" or day > latest_day + 1:  # the state's retention has ended
            latest_day = max(latest_day, day)
            call_count = rng.choice([1, 2, 6])
            expected_count = min(call_count, 5 - counts_by_day[latest_day])
            assert count_allowed(limiter, call_count) == expected_count
            counts_by_day[latest_day] += expected_count
        elif operation == "cost 0":
            assert limiter.try_acquire(cost=0)
        elif operation == "pause":
            limiter.pause(0)
    assert len(counts_by_day) > 1


def test_eviction_during_a_forward_step_grants_at_most_one_extra_window(make_limiter, clock):
    """A storage cannot tell the step from elapsed time, so it may evict the state."""
    limiter = make_limiter("5/day in UTC")
    assert count_allowed(limiter, 9) == 5
    clock.advance(9 * DAY)
    assert limiter.try_acquire("evicts")
    clock.advance(-9 * DAY)
    assert count_allowed(limiter, 20) <= 5
    clock.advance(DAY)
    assert count_allowed(limiter, 9) == 5


def test_charge_after_backward_step_keeps_the_usage_for_another_zone(make_limiter, clock):
    limiter = make_limiter("5/day in UTC")
    clock.advance(15 * HOUR + 1)
    limiter.acquire(cost=4)
    clock.advance(-2)  # across midnight in Tokyo
    limiter.acquire()
    clock.advance(10 * HOUR)
    assert not limiter.with_rate("5/day in Asia/Tokyo").try_acquire()


def test_memory_evicts_a_state_one_period_after_its_window(make_memory_limiter, clock):
    limiter = make_memory_limiter("1/day in UTC")
    assert all(limiter.try_acquire(str(key)) for key in range(100))
    for seconds, key_count in [(2 * DAY, 100), (HOUR, 0)]:
        clock.advance(seconds)
        assert limiter.peek() and count_stored_keys(limiter) == key_count


def test_max_keys_rejects_new_keys_only_until_the_boundary(make_memory_limiter, clock):
    limiter = make_memory_limiter("2/day in UTC", max_keys=2)
    assert [limiter.try_acquire(key) for key in "abca"] == [True, True, False, True]
    decision = limiter.decide("c")
    assert (decision.reason, decision.retry_after) == ("max_keys", DAY)
    clock.advance(DAY)
    assert [limiter.try_acquire(key) for key in "cde"] == [True, True, False]


def test_redis_key_expires_one_period_after_its_window(redis_server, name, clock):
    clock.advance(DAY - HOUR)
    assert CounterLimiter("1/day in UTC", store=redis_server.url, name=name, clock=clock).decide()
    assert 25 * HOUR < redis_server.client.ttl(f"ttlimit:counter:{name}") <= 26 * HOUR + 1


def test_sql_row_is_deleted_after_its_retention(postgres_server, clock):
    url = postgres_server.create_schema()
    limiter = CounterLimiter("9/day in UTC", store=url, name="a", clock=clock)
    for seconds, key, row_count in [(0, "a", 1), (2 * DAY, "b", 2), (2 * DAY, "b", 1)]:
        clock.advance(seconds)
        assert limiter.try_acquire(key) and limiter.try_acquire(key)
        assert query_postgres(url, "SELECT count(*) FROM ttlimit_records") == [(row_count,)]


def test_loader_rejects_a_calendar_rate():
    with pytest.raises(ValueError, match=r"loader=.*'5/month'"):
        TTLLimiter("5/month", loader=lambda _: AtomicCounter())
    limiter = TTLLimiter("5/s", loader=lambda _: AtomicCounter())
    with pytest.raises(ValueError, match=r"loader=.*'5/month'"):
        limiter.rate = "5/month"
    assert limiter.rate == "5/s" and limiter.try_acquire()


def test_two_calendars_of_one_unit_are_rejected(limiter_class):
    rates = "5/day in UTC; 9/day in Asia/Tokyo"
    with pytest.raises(ValueError, match="'5/day in UTC' and '9/day in Asia/Tokyo'"):
        limiter_class(rates)
    with pytest.raises(ValueError, match="all_of"):
        limiter_class("5/s").with_rate(rates)
    assert count_allowed(limiter_class("9/year; 5/year", clock=ManualClock()), 9) == 5


def test_new_anchor_carries_usage_only_to_the_end_of_the_open_window(make_limiter, clock):
    """The clock starts on January 16, so the old window ends on the 23rd."""
    limiter = make_limiter("1000/month from 2026-12-23")
    assert limiter.try_acquire(cost=900)
    limiter.rate = "1000/month from 2027-01-18"
    used_counts = []
    for _ in range(9):
        assert limiter.try_acquire()
        used_counts.append(limiter.get_usage()[0].used)
        clock.advance(86400)
    assert used_counts == [901, 902, 903, 904, 905, 906, 907, 1, 2]


def test_two_anchors_on_one_key_still_reset_every_month(make_limiter, clock):
    first = make_limiter("63/month")
    second = first.with_rate("63/month from 2027-01-15")
    for _ in range(140):
        assert first.try_acquire() and second.try_acquire()
        clock.advance(86400)
