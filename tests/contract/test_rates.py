"""Changing a rate with `rate` and `with_rate`."""

import gc
import math
import pickle
import random
import sys
from decimal import Decimal

import pytest

from tests.support import internals
from tests.support.helpers import (
    FULL_BURST_OPTIONS,
    START_SECONDS,
    count_allowed,
    get_frozen_time,
    has_queue_length,
    run_in_thread,
    wait_for_queue_length,
)
from tests.support.servers import wait_until
from ttlimit import PacedLimiter, Rate, RateLimitExceeded, TTLLimiter


@pytest.fixture
def make_memory_limiter(limiter_class, clock):
    """A factory for each limiter class, whose burst follows its current limit."""
    return lambda rate, **options: limiter_class(
        rate, **{"clock": clock, **FULL_BURST_OPTIONS[limiter_class], **options}
    )


def assign_rate(limiter, rate):
    limiter.rate = rate
    return limiter


def create_view(limiter, rate):
    return limiter.with_rate(rate)


@pytest.fixture(params=[assign_rate, create_view])
def change_rate(request):
    return request.param


def parse_rate_list(text):
    return [Rate.parse(item) for item in text.split(";")]


def test_rate_property_round_trips_through_parser(make_memory_limiter, change_rate):
    rng, limiter = random.Random(0), make_memory_limiter("1/s")
    for _ in range(200):
        rates = [
            Rate(
                rng.choice([0, 1, 1000, 10**12, rng.uniform(0.1, 9)]),
                rng.choice([1, 60, 604_800, 1.25, rng.randrange(10**4, 10**9) / 10**6]),
            )
            for _ in range(rng.randint(1, 3))
        ]
        assert parse_rate_list(make_memory_limiter(rates).rate) == rates
        assert parse_rate_list(change_rate(limiter, rates).rate) == rates


@pytest.mark.parametrize("rate", [5, 5.0, "5", "5 per second", Rate(5), ["5/s"], ("5/s",)], ids=str)
def test_new_rate_accepts_every_constructor_form(make_memory_limiter, change_rate, rate):
    limiter = change_rate(make_memory_limiter("1/s"), rate)
    assert limiter.rate == "5/s" and count_allowed(limiter, 9) == 5


def test_bare_number_uses_per_as_period(make_memory_limiter, change_rate):
    assert change_rate(make_memory_limiter(1, per=60), 5).rate == "5/min"
    assert change_rate(make_memory_limiter(1, per=60), "5/h").rate == "5/h"


@pytest.mark.parametrize("key", [None, "a"])
def test_usage_is_kept_when_limit_changes(make_limiter, change_rate, key):
    limiter = make_limiter("5/h")
    assert count_allowed(limiter, 3, key) == 3
    for rate, remaining in [("2/h", 0), ("4/h", 1), ("9/h", 5), ("5/h", 0), ("10/h", 1)]:
        limiter = change_rate(limiter, rate)
        assert limiter.peek(key).remaining == count_allowed(limiter, 20, key) == remaining


def test_usage_is_kept_for_common_periods(make_limiter, change_rate):
    limiter = make_limiter("4/min; 9/h")
    assert count_allowed(limiter, 20) == 4
    assert count_allowed(change_rate(limiter, "7/h; 50/d"), 20) == 3


def test_rate_change_keeps_calls_rate(make_limiter, change_rate):
    limiter = make_limiter("100/h", calls="3/h")
    assert limiter.try_acquire(cost=10)
    limiter = change_rate(limiter, "900/h")
    assert limiter.rate == "900/h" and count_allowed(limiter, 9, cost=200) == 2


def test_view_shares_usage_pauses_and_resets(make_limiter):
    free = make_limiter("2/h")
    pro = free.with_rate("5/h")
    assert (type(pro), free.rate) == (type(free), "2/h")
    assert [count_allowed(pro, 1), count_allowed(free, 9), count_allowed(pro, 9)] == [1, 1, 3]
    free.reset()
    assert pro.peek().remaining == 5
    pro.pause(60)
    assert free.peek().retry_after == 60


def test_rate_change_does_not_affect_same_quota_limiter(make_memory_limiter, shared_store, name):
    changed, unchanged = (
        make_memory_limiter("2/h", store=shared_store, name=name) for _ in range(2)
    )
    changed.rate = "5/h"
    assert (unchanged.rate, count_allowed(unchanged, 9), count_allowed(changed, 9)) == ("2/h", 2, 3)


def test_raised_rate_admits_waiters_immediately(make_limiter):
    limiter = make_limiter("1/h", clock=get_frozen_time)
    limiter.try_acquire()
    waiters = [run_in_thread(limiter.acquire) for _ in range(2)]
    wait_for_queue_length(limiter, 2)
    limiter.rate = "3/h"
    assert sorted(waiter.result(20).remaining for waiter in waiters) == [0, 1]


def test_lowered_rate_immediately_rejects_waiter_with_cost_above_limit(make_limiter):
    limiter = make_limiter("5/h", clock=get_frozen_time)
    limiter.try_acquire(cost=5)
    waiter = run_in_thread(limiter.acquire, cost=3)
    wait_for_queue_length(limiter, 1)
    limiter.rate = "2/h"
    assert waiter.exception(20).decision.retry_after == math.inf


@pytest.mark.parametrize(("rate", "seconds"), [("4/s", 1), ("1/s", 7)])
@pytest.mark.parametrize("style", ["limiter", "limit()", "throttle"])
def test_existing_decorators_and_iterators_use_new_rate(make_limiter, clock, style, rate, seconds):
    limiter = make_limiter("2/s")
    items = limiter.throttle(range(8))
    call = {"limiter": limiter(int), "limit()": limiter.limit("a")(int), "throttle": items.__next__}
    limiter.rate = rate
    for _ in range(8):
        call[style]()
    assert clock() - START_SECONDS == seconds


def test_block_is_settled_after_rate_change(make_limiter):
    limiter = make_limiter("10/h")
    with limiter.limit(cost=8) as permit:
        limiter.rate = "20/h"
        permit.cost = 3
    assert count_allowed(limiter, 30) == 17


INVALID_RATES = ["5/mn", "", -1, math.nan, True, None, (5, 2), [["1/s"]], {}, Decimal("NaN")]


@pytest.mark.parametrize("rate", [*INVALID_RATES, [f"1/{n}s" for n in range(1, 17)]], ids=str)
def test_invalid_rate_raises_constructor_error_and_changes_nothing(
    make_memory_limiter, change_rate, rate
):
    with pytest.raises((TypeError, ValueError)) as expected:
        make_memory_limiter(rate, calls="9/d")
    limiter = make_memory_limiter("3/h", calls="9/d")
    for equal_hash_rate in (1, Rate(5, 2)):
        limiter.with_rate(equal_hash_rate)
    limiter.try_acquire()
    with pytest.raises(expected.type) as raised:
        change_rate(limiter, rate)
    assert str(raised.value) == str(expected.value)
    assert limiter.rate == "3/h" and count_allowed(limiter, 9) == 2


def test_rate_incompatible_with_burst_changes_nothing(clock, change_rate):
    limiter = PacedLimiter("1/s", burst=10**6, clock=clock)
    with pytest.raises(ValueError, match="10 years"):
        change_rate(limiter, "1/d")
    assert limiter.rate == "1/s" and limiter.try_acquire()


def test_setting_rate_of_view_affects_no_other_view(make_limiter):
    limiter = make_limiter("1/h")
    first, second = limiter.with_rate("2/h"), limiter.with_rate("2/h")
    first.rate = "5/h"
    assert (limiter.rate, second.rate, limiter.with_rate("2/h").rate) == ("1/h", "2/h", "2/h")
    assert (count_allowed(second, 9), count_allowed(first, 9)) == (2, 3)


def test_view_with_raised_rate_leaves_wait_queue_of_old_rate(make_memory_limiter):
    limiter = make_memory_limiter("9/h", clock=get_frozen_time)
    slow, raised = limiter.with_rate("1/h"), limiter.with_rate("1/h")
    slow.try_acquire()
    waiter = run_in_thread(slow.acquire)
    wait_for_queue_length(slow, 1)
    raised.rate = "5/h"
    try:
        assert raised.acquire(timeout=0).remaining == 3
    finally:
        limiter.reset()
    assert waiter.result(20)


def test_views_with_same_rate_share_wait_queue(make_memory_limiter):
    limiter = make_memory_limiter("9/h", clock=get_frozen_time)
    limiter.try_acquire()
    large = run_in_thread(limiter.with_rate("5/h").acquire, cost=5)
    wait_until(lambda: has_queue_length(limiter.with_rate("5/h"), 1))
    with pytest.raises(RateLimitExceeded):
        limiter.with_rate("5/h").acquire(timeout=0)
    limiter.reset()
    assert large.result(20)


@pytest.mark.parametrize("rate", ["100/h", "100/h; 900/d"])
class TestPermitBatchOfUnkeyedCalls:
    def test_is_reclaimed_on_rate_change(self, clock, rate):
        limiter = TTLLimiter(rate, clock=clock)
        count_allowed(limiter, 3)
        limiter.rate = "5/h"
        assert count_allowed(limiter, 200) == 2
        limiter.rate = rate
        assert count_allowed(limiter, 200) == 95

    def test_is_reclaimed_when_view_acquires(self, clock, rate):
        limiter = TTLLimiter(rate, clock=clock)
        view = limiter.with_rate("50/h")
        assert [
            count_allowed(limiter, 3),
            count_allowed(view, 200),
            count_allowed(limiter, 200),
        ] == [3, 47, 50]

    @pytest.mark.parametrize("other", ["50/h", "50/min"])
    def test_is_reclaimed_when_view_pauses(self, clock, rate, other):
        limiter = TTLLimiter(rate, clock=clock)
        count_allowed(limiter, 3)
        limiter.with_rate(other).pause(5)
        assert count_allowed(limiter, 200) == 0
        clock.advance(5)
        assert count_allowed(limiter, 200) == 97

    @pytest.mark.parametrize("other", ["50/h", "50/min"])
    @pytest.mark.parametrize("calls", [3, 200])
    def test_is_reclaimed_when_view_resets(self, clock, rate, other, calls):
        limiter = TTLLimiter(rate, clock=clock)
        count_allowed(limiter, calls)
        limiter.with_rate(other).reset()
        assert count_allowed(limiter, 200) == 100


def measure_allocation_growth(step):
    """Return the growth in allocated blocks over 400 steps, after a warm-up fills the caches."""
    sizes = []
    for indexes in (range(1, 200), range(200, 600)):
        for index in indexes:
            step(index)
        gc.collect()
        gc.collect()  # free-threaded Python frees what a weak reference held in a second pass
        sizes.append(sys.getallocatedblocks())
    return sizes[1] - sizes[0]


@pytest.mark.parametrize("rate", ["{}/s", "5/{}ms"])
def test_unbounded_distinct_rates_use_constant_memory(
    make_limiter, change_rate, clock, rate, monkeypatch
):
    internals.set_max_cached_bindings(monkeypatch, 32)
    limiter = make_limiter("1/s")

    def step(index):
        assert change_rate(limiter, rate.format(index)).try_acquire("a")
        clock.advance(2)

    assert measure_allocation_growth(step) < 400


def test_unbounded_distinct_periods_with_usage_use_constant_memory(
    make_memory_limiter, change_rate, monkeypatch
):
    internals.set_max_cached_bindings(monkeypatch, 32)
    internals.set_max_periods(monkeypatch, 32)
    limiter = make_memory_limiter("1/s")

    def step(index):
        change_rate(limiter, f"5/{index}h").try_acquire("a")

    assert measure_allocation_growth(step) < 400


def test_paced_limiter_enforces_changing_fractional_rates(store_options, clock):
    limiter, rng, admitted = PacedLimiter(2.5, **store_options), random.Random(0), 0
    for _ in range(200):
        limiter.rate = rng.uniform(2, 3)
        admitted += limiter.try_acquire("a")
        clock.advance(0.05)
    assert 10 <= admitted <= 31


BUCKET_RATE, SLIDING_LOG_RATE = "5/min", "100/s; 5/min"


@pytest.mark.parametrize(
    ("old", "new"), [(BUCKET_RATE, SLIDING_LOG_RATE), (SLIDING_LOG_RATE, BUCKET_RATE)]
)
def test_usage_migrates_between_token_bucket_and_sliding_log(store_options, change_rate, old, new):
    limiter = PacedLimiter(old, burst=5, **store_options)
    assert count_allowed(limiter, 3) == 3
    assert count_allowed(change_rate(limiter, new), 20) == 2


@pytest.mark.parametrize(
    ("old", "new"), [(BUCKET_RATE, SLIDING_LOG_RATE), (SLIDING_LOG_RATE, BUCKET_RATE)]
)
def test_usage_migrates_back_between_token_bucket_and_sliding_log(
    store_options, change_rate, old, new
):
    limiter = PacedLimiter(old, burst=5, **store_options)
    assert count_allowed(limiter, 1) + count_allowed(change_rate(limiter, new), 3) == 4
    assert count_allowed(change_rate(limiter, old), 20) == 1


def test_pickled_limiter_keeps_changed_rate(make_memory_limiter, change_rate, shared_store, name):
    limiter = change_rate(
        make_memory_limiter("1/h", calls="4/h", store=shared_store, name=name), "9/h"
    )
    limiter.try_acquire()
    copy = pickle.loads(pickle.dumps(limiter))
    assert copy.rate == "9/h" and count_allowed(copy, 20) == 3
