"""Setting `rate` never forgives usage, whatever the new period."""

import pickle
import random
import sys

import pytest

from tests.support import internals
from tests.support.helpers import (
    FULL_BURST_OPTIONS,
    count_allowed,
    force_thread_switches,
    get_frozen_time,
    run_concurrently,
)
from tests.support.servers import wait_until
from ttlimit import CounterLimiter, PacedLimiter, Rate, RollingLimiter, TTLLimiter


@pytest.fixture
def make_limiter(limiter_class, store_options):
    """A factory for each limiter class and store, whose burst follows its current limit."""
    options = store_options | FULL_BURST_OPTIONS[limiter_class]
    return lambda rate, **more: limiter_class(rate, **options | more)


@pytest.mark.parametrize("number", [500, 500.0, "500", ["500"]], ids=repr)
def test_number_keeps_current_period(limiter_class, number):
    limiter = limiter_class("600/min")
    assert limiter.with_rate(number).rate == "500/min"
    limiter.rate = number
    assert limiter.rate == "500/min"
    limiter.rate = "9/h"
    assert limiter.with_rate(number).rate == "500/h"


@pytest.mark.parametrize("fraction", ["2.5/min", Rate(2.5, 60)], ids=repr)
def test_number_after_fraction_keeps_written_period(fraction, tmp_path):
    limiter = RollingLimiter(fraction, store=tmp_path / "limits.db", name="a")
    assert limiter.with_rate(Rate(1, 24)).with_rate(3).rate == "3/24s"
    for each in (limiter, pickle.loads(pickle.dumps(limiter)), limiter.with_rate(fraction)):
        each.rate = 1.5
        assert (each.rate, each.with_rate(3).rate) == ("1.5/min", "3/min")


@pytest.mark.parametrize("number", [11.5, 11, "11", "11; 5/d"], ids=repr)
def test_number_is_rejected_with_several_periods(limiter_class, number):
    limiter = limiter_class("12/s; 5/d")
    with pytest.raises(ValueError, match=r"11.* needs a period"):
        limiter.rate = number
    with pytest.raises(ValueError, match=r"11.* needs a period"):
        limiter.with_rate(number)
    assert limiter.rate == "12/s; 5/d"


@pytest.mark.parametrize("key", [None, "a"])
@pytest.mark.parametrize(
    "rates",
    [
        ["5/min", "7/h"],
        ["5/min", "7/s"],
        ["5/s", "9/min", "7/d"],
        ["5/s", "9/s; 7/min"],
        ["5/s; 9/min", "9/s; 7/h"],
        ["5/min", "9/h", "7/min"],
    ],
    ids=" to ".join,
)
def test_usage_migrates_to_new_period(make_limiter, clock, rates, key):
    limiter = make_limiter(rates[0])
    clock.advance(30.5)
    assert count_allowed(limiter, 4, key) == 4
    for rate in rates[1:]:
        limiter.rate = rate
    assert count_allowed(limiter, 9, key) == 3
    assert limiter.peek("unused").remaining == 7


@pytest.mark.parametrize("key", [None, "a"])
def test_migrated_usage_lasts_for_new_period(make_limiter, clock, key):
    limiter = make_limiter("5/s")
    assert count_allowed(limiter, 9, key) == 5
    limiter.rate = "5/h"
    clock.advance(600)
    assert not limiter.try_acquire(key)
    clock.advance(3001)
    assert count_allowed(limiter, 9, key) == 5


def test_usage_that_expired_before_change_does_not_migrate(make_limiter, clock):
    limiter = make_limiter("5/s")
    count_allowed(limiter, 9, "a")
    clock.advance(1.1)
    limiter.rate = "5/h"
    assert count_allowed(limiter, 9, "a") == 5


def test_shorter_period_is_delayed_only_once(make_limiter, clock):
    limiter = make_limiter("5/h")
    count_allowed(limiter, 9, "a")
    limiter.rate = "5/s"
    for expected_count in (0, 5, 5):
        assert count_allowed(limiter, 9, "a") == expected_count
        clock.advance(1)


def test_record_of_idle_key_is_extended_to_longer_period(redis_server, name):
    limiter = RollingLimiter("5/10s", store=redis_server.url, name=name)
    assert limiter.try_acquire("idle")
    limiter.rate = "5/h"
    wait_until(lambda: redis_server.client.ttl(f"ttlimit:rolling:{name}:idle") > 3000)


def test_usage_from_both_periods_is_kept_when_rate_changes_back(make_limiter):
    limiter = make_limiter("9/min")
    for rate in ("9/h", "9/min", "9/h"):
        assert count_allowed(limiter, 2) == 2
        limiter.rate = rate
    assert count_allowed(limiter, 9) == 3


@pytest.mark.parametrize("key", [None, "a"])
def test_fractional_rates_keep_limiting(make_limiter, limiter_class, clock, key):
    """A fixed window that is aligned to the epoch may allow twice its rate."""
    limiter, rng, allowed_count = make_limiter(2.5), random.Random(0), 0
    for _ in range(200):
        limiter.rate = rng.uniform(2, 3)
        allowed_count += limiter.try_acquire(key)
        clock.advance(0.05)
    assert 15 <= allowed_count <= (60 if limiter_class is TTLLimiter else 31)


def test_idle_key_keeps_usage_through_many_fractional_rates(make_limiter):
    limiter, rng = make_limiter("2.5/min"), random.Random(0)
    assert limiter.try_acquire("a")
    for _ in range(50):
        limiter.rate = rng.uniform(2, 3)
    assert not limiter.try_acquire("a")


def test_fractional_rates_beside_daily_rate_do_not_starve(make_limiter, clock):
    limiter, rng, allowed_count = make_limiter("2.5/s; 1000/d"), random.Random(0), 0
    for _ in range(200):
        limiter.rate = f"{rng.uniform(2, 3):.4f}/s; 1000/d"
        allowed_count += limiter.try_acquire()
        clock.advance(0.05)
    assert allowed_count >= 15


def test_more_fractional_rates_than_max_periods_are_not_rejected(clock, monkeypatch):
    internals.set_max_periods(monkeypatch, 8)
    limiter, rng = RollingLimiter("2.5/h", clock=clock), random.Random(0)
    for index in range(30):
        assert count_allowed(limiter, 2, str(index)) == 1
        limiter.rate = rng.uniform(2, 3)
    assert not limiter.try_acquire("0")


@pytest.mark.parametrize("new_rate", ["50/h", "100/min", 7.5])
def test_change_leaves_usage_of_other_view(make_limiter, clock, new_rate):
    limiter = make_limiter("100/h")
    view = limiter.with_rate("1/h")
    assert view.try_acquire("a")
    clock.advance(0.5)
    view.peek("a")
    before = view.decide("a")
    clock.advance(40)
    limiter.rate = new_rate
    assert view.peek("a").retry_after == pytest.approx(before.retry_after - 40)


def test_view_with_old_period_does_not_delay_new_rate(make_limiter, clock):
    limiter = make_limiter("100/h")
    view = limiter.with_rate("100/h")
    limiter.rate = "5/s"
    for _ in range(3):
        clock.advance(30)
        assert count_allowed(view, 20) == 20 and count_allowed(limiter, 9) == 5


@pytest.mark.parametrize("new_rate", ["200/h", "200/10s", "200/min; 300/h"])
@pytest.mark.parametrize(("estimate", "actual_cost"), [(1, 100), (90, 10)])
@pytest.mark.parametrize("calls_after_change", [0, 1])
def test_running_block_settles_under_new_period(
    make_limiter, new_rate, estimate, actual_cost, calls_after_change
):
    limiter = make_limiter("200/min")
    assert count_allowed(limiter, 3, "a") == 3
    with limiter.limit("a", estimate) as permit:
        limiter.rate = new_rate
        count_allowed(limiter, calls_after_change, "a")
        permit.cost = actual_cost
    assert limiter.peek("a").remaining == 197 - actual_cost - calls_after_change


def test_refund_under_new_period_finds_usage_merged_with_later_calls(store_options, clock):
    limiter = RollingLimiter("100/min", **store_options)
    with limiter.limit(cost=50) as permit:
        clock.advance(5)
        limiter.acquire()
        limiter.rate = "100/h"
        limiter.acquire()
        permit.cost = 10
    assert limiter.peek().remaining == 88


def test_rate_change_during_batch_of_waiters_charges_each_once(tmp_path):
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        for index in range(20):
            quota = CounterLimiter("1/h", store=tmp_path / "limits.db", name=str(index))
            limiter = quota.with_rate("1000/h")
            limiter.acquire(cost=1000)

            def run(thread_index, limiter=limiter):
                if thread_index:
                    return limiter.acquire()
                limiter.reset()
                limiter.rate = "2000/h"

            run_concurrently(run, 17)
            wait_until(lambda limiter=limiter: limiter.peek().remaining == 2000 - 16)
    finally:
        sys.setswitchinterval(interval)


def test_lower_limit_does_not_count_permits_that_were_refilled(store_options, clock):
    limiter = PacedLimiter("3600/h", **store_options)
    assert limiter.try_acquire("a")
    clock.advance(2)
    limiter.rate = 1
    assert limiter.try_acquire("a")


@pytest.mark.parametrize("rates", [(10, 10.5), ("20/10s", "40/20s")], ids=str)
def test_alternating_periods_do_not_reject_a_load_below_both_rates(make_limiter, clock, rates):
    limiter = make_limiter(rates[0])
    interval_seconds = 2 * Rate.parse(limiter.rate).per / Rate.parse(limiter.rate).limit
    for index in range(100):
        limiter.rate = rates[index // 5 % 2]
        assert limiter.try_acquire(), index
        clock.advance(interval_seconds)


def test_rolling_usage_adds_up_through_a_shorter_period(store_options, clock):
    limiter = RollingLimiter("10/h", **store_options)
    assert count_allowed(limiter, 6) == 6
    limiter.rate = "10/min"
    clock.advance(61)
    assert count_allowed(limiter, 4) == 4
    limiter.rate = "10/h"
    assert limiter.peek()[:4] == (False, 10, 0, 3600 - 61)


def test_refund_of_expired_charge_leaves_migrated_usage(make_limiter, clock):
    limiter = make_limiter("100/s")
    with limiter.limit(cost=80) as permit:
        clock.advance(5)
        assert limiter.try_acquire(cost=90)
        limiter.rate = "100/h"
        permit.cost = 0
    assert limiter.peek().remaining == 10


def test_saved_fraction_restores_its_period():
    limiter = RollingLimiter("10.5/min")
    limiter.rate = limiter.rate
    assert limiter.with_rate(10).rate == "10/min"


@pytest.mark.parametrize("key", [None, "a"])
def test_calls_racing_with_period_change_in_memory_all_count(make_memory_limiter, key):
    for _ in range(5):
        limiter = make_memory_limiter("600/h", clock=get_frozen_time)

        def run(index, limiter=limiter):
            allowed_count = count_allowed(limiter, 20, key)
            if index == 0:
                limiter.rate = "600/d"
            return allowed_count + count_allowed(limiter, 100, key)

        with force_thread_switches():
            assert sum(run_concurrently(run)) == 600


def test_view_sees_usage_of_idle_key_after_many_periods(make_limiter):
    limiter = make_limiter("5/h")
    assert count_allowed(limiter, 9, "a") == 5
    for hours in range(2, 14):
        limiter.rate = f"5/{hours}h"
        wait_until(lambda: not limiter.with_rate(5).peek("a"))
