"""Composite permits: `all_of` and stacked decorators."""

import asyncio
import functools
import inspect
import math
from itertools import product

import pytest

from tests.support.helpers import (
    START_SECONDS,
    count_max_per_window,
    force_thread_switches,
    get_frozen_time,
    run_concurrently,
    run_in_thread,
)
from tests.support.servers import RedisServer, wait_until
from ttlimit import (
    CounterLimiter,
    PacedLimiter,
    RateLimitExceeded,
    RollingLimiter,
    StoreUnavailable,
    all_of,
)

STORES = ["memory", "sqlite", "redis"]


@pytest.fixture(params=product(STORES, repeat=2), ids="+".join)
def make_limiter_pair(request, tmp_path, name, clock):
    """A factory of two RollingLimiters, for each combination of stores."""

    def get_url(store):
        if store == "redis":
            return request.getfixturevalue("redis_server").url
        return f"sqlite:///{tmp_path}/limits.db" if store == "sqlite" else "memory://"

    def make_limiter_pair(*rates, clock=clock):
        return [
            RollingLimiter(
                rate, margin=0, store=get_url(store), name=f"{name}-{index}", clock=clock
            )
            for index, (rate, store) in enumerate(zip(rates, request.param))
        ]

    return make_limiter_pair


@pytest.fixture
def limiters(clock):
    return [RollingLimiter("5/h", margin=0, clock=clock) for _ in range(2)]


def stack_decorators(outer, inner):
    return lambda function: outer(inner(function))


@pytest.fixture(params=[all_of, stack_decorators])
def combine(request):
    return request.param


def list_remaining(*limiters, key=None):
    return [limiter.peek(key).remaining for limiter in limiters]


def test_block_charges_each_limiter_and_yields_permits_in_order(make_limiter_pair):
    first, second = make_limiter_pair("5/h", "9/h")

    async def enter_async():
        async with all_of(first.limit("k", 2), second) as permits:
            return [permit.decision.remaining for permit in permits]

    with all_of(first.limit("k", 2), second) as (a, b):
        assert (a.decision.remaining, b.decision.remaining) == (3, 8)
    assert asyncio.run(enter_async()) == [1, 7]


def test_each_permit_is_settled_when_block_raises(make_limiter_pair):
    first, second = make_limiter_pair("9/h", "9/h")
    with pytest.raises(KeyError), all_of(first.limit(cost=5), second) as (a, b):
        a.cost, b.cost = 2, 4
        raise KeyError
    assert list_remaining(first, second) == [7, 5]


@pytest.mark.parametrize("order", [list, reversed])
def test_all_limiters_are_charged_at_admission_time(make_limiter_pair, combine, clock, order):
    free, busy = make_limiter_pair("1/min", "1/10s")
    busy.acquire()
    assert combine(*order([free, busy]))(clock)() == START_SECONDS + 10
    assert (free.peek().retry_after, busy.peek().retry_after) == (60, 10)


@pytest.mark.parametrize("order", [list, reversed])
def test_timeout_on_one_limiter_charges_neither(make_limiter_pair, combine, order):
    free, busy = make_limiter_pair("5/h", "1/h")
    busy.acquire()
    with pytest.raises(RateLimitExceeded) as caught:
        combine(*order([free, busy.limit(timeout=1)]))(pytest.fail)()
    assert caught.value.decision.retry_after == 3600 and list_remaining(free) == [5]


def test_rejection_leaves_other_limiter_unchanged(make_limiter, clock):
    limiter, busy = make_limiter("5/min"), CounterLimiter("1/h", store="memory://", clock=clock)
    busy.acquire()
    limiter.acquire()
    clock.advance(1)
    before = limiter.peek()
    with pytest.raises(RateLimitExceeded), all_of(limiter.limit(cost=2), busy, timeout=0):
        pass
    assert limiter.peek() == before


def test_per_host_and_total_limits_hold_for_clustered_hosts(combine, clock):
    per_host, total = (RollingLimiter(rate, margin=0, clock=clock) for rate in ("5/s", "20/s"))
    hosts = [f"host{n % 12}" for n in range(60)] + ["last"] * 15

    @combine(per_host.limit(key=lambda host: host), total)
    async def fetch(host):
        return clock()

    async def crawl():
        return await asyncio.gather(*map(fetch, hosts))

    times = asyncio.run(crawl())
    assert count_max_per_window(times) == 20 and count_max_per_window(times[60:]) == 5
    assert max(times) - START_SECONDS == 5


def test_waiting_key_blocks_no_other_key_and_cancellation_charges_nothing(
    make_limiter_pair, combine
):
    per_host, total = make_limiter_pair("1/h", "9/h", clock=get_frozen_time)

    @combine(per_host.limit(key=lambda host: host), total)
    async def fetch(host):
        return host

    async def main():
        await fetch("slow")
        waiting = asyncio.create_task(fetch("slow"))
        await asyncio.sleep(0)
        assert await asyncio.wait_for(fetch("other"), 20) == "other" and not waiting.done()
        waiting.cancel()
        await asyncio.wait([waiting])

    asyncio.run(main())
    wait_until(lambda: list_remaining(total) == [7])


def test_threads_using_opposite_limiter_orders_stay_within_limit(make_limiter_pair):
    first, second = make_limiter_pair("30/h", "50/h", clock=get_frozen_time)

    def work(index):
        allowed_count = 0
        for _ in range(8):
            try:
                with all_of(*[first, second][:: 1 if index % 2 else -1], timeout=0):
                    allowed_count += 1
            except RateLimitExceeded:
                pass
        return allowed_count

    with force_thread_switches():
        allowed_count = sum(run_concurrently(work))
    assert 0 < allowed_count <= 30
    assert list_remaining(first, second) == [30 - allowed_count, 50 - allowed_count]


def test_waiters_on_same_limiters_are_served_in_order(clock):
    first, second = RollingLimiter("3/s", clock=clock), PacedLimiter("2/s", clock=clock)
    served = []

    @all_of(first, second)
    async def call(index):
        served.append(index)

    async def main():
        await asyncio.gather(*map(call, range(20)))

    asyncio.run(main())
    assert served == list(range(20))


def test_permit_timeout_bounds_only_wait_for_its_limiter(limiters, combine, clock):
    free, busy = limiters
    busy.pause(10)
    assert combine(free.limit(timeout=1), busy)(clock)() == START_SECONDS + 10


def test_all_of_timeout_bounds_every_wait(limiters, clock):
    free, busy = limiters
    busy.pause(10)
    with pytest.raises(RateLimitExceeded), all_of(free, busy.limit(timeout=60), timeout=9):
        pass
    assert clock() == START_SECONDS and list_remaining(free) == [5]


def test_from_exit_reschedules_only_its_own_permit(clock):
    first, second = (RollingLimiter("1/10s", margin=0, clock=clock) for _ in range(2))
    all_of(first.limit(from_exit=True), second)(clock.advance)(3)
    assert (first.peek().retry_after, second.peek().retry_after) == (10, 7)


def test_generator_functions_keep_their_type_and_are_charged_once(limiters, combine):
    limit = combine(*limiters)

    @limit
    def generator():
        yield 1

    @limit
    async def async_generator():
        yield 2

    async def main():
        return [item async for item in async_generator()]

    assert inspect.isgeneratorfunction(generator) and inspect.isasyncgenfunction(async_generator)
    assert [*generator(), *asyncio.run(main())] == [1, 2] and list_remaining(*limiters) == [3, 3]


def test_stacking_does_not_modify_inner_function(limiters):
    outer, inner = limiters
    inner_function = inner(abs)
    assert outer(inner_function)(-1) == inner_function(-1) == 1
    assert list_remaining(outer, inner) == [4, 3]


def test_decorator_between_two_limiters_still_runs(limiters):
    outer, inner = limiters

    def call_twice(function):
        return functools.wraps(function)(lambda: [function(), function()])

    assert outer(call_twice(inner(lambda: 1)))() == [1, 1]
    assert list_remaining(outer, inner) == [4, 3]


def test_limited_bound_method_keeps_its_instance(limiters):
    outer, inner = limiters

    class Client:
        @inner
        def get(self):
            return self

    client = Client()
    assert outer(client.get)() is client and list_remaining(outer, inner) == [4, 4]


def test_limiter_stacked_on_all_of_is_merged(limiters, clock):
    busy = CounterLimiter("0/h", clock=clock)
    with pytest.raises(RateLimitExceeded):
        limiters[0](all_of(limiters[1], busy)(lambda: None))()
    assert list_remaining(*limiters) == [5, 5]


def test_repeated_limiter_is_charged_twice(make_limiter, combine):
    limiter = make_limiter("5/h")
    combine(limiter, limiter.limit(cost=2))(lambda: None)()
    assert list_remaining(limiter) == [2]


def test_repeated_limiter_waits_for_combined_cost(make_limiter, combine, clock):
    limiter = make_limiter("3/min")
    limiter.acquire(cost=2)
    assert run_in_thread(combine(limiter, limiter)(clock)).result(20) >= START_SECONDS + 20


def test_combined_cost_above_limit_raises_and_charges_nothing(store_options, combine):
    limiter = RollingLimiter("5/h", **store_options)
    call = combine(limiter.limit(cost=3), limiter.limit(cost=3))(lambda: None)
    assert isinstance(run_in_thread(call).exception(20), RateLimitExceeded)
    assert list_remaining(limiter) == [5]


def test_combined_cost_above_limit_of_shared_quota_raises(shared_store, name, clock):
    first, second = (
        RollingLimiter("1/h", store=shared_store, name=name, clock=clock) for _ in "12"
    )
    assert isinstance(run_in_thread(all_of(first, second)(clock)).exception(20), RateLimitExceeded)
    assert list_remaining(first) == [1]


def test_cost_above_limit_raises_immediately_and_charges_nothing(make_limiter_pair, clock):
    free, small = make_limiter_pair("5/h", "5/h")
    with pytest.raises(RateLimitExceeded) as caught, all_of(free, small.limit(cost=6)):
        pass
    assert caught.value.decision.retry_after == math.inf
    assert list_remaining(free, small) == [5, 5] and clock() == START_SECONDS


@pytest.mark.parametrize("options", [{"key": 5}, {"cost": -1}, {"cost": "2"}, {"key": len}])
def test_invalid_key_or_cost_charges_nothing(limiters, options):
    with pytest.raises((TypeError, ValueError)), all_of(limiters[0], limiters[1].limit(**options)):
        pass
    assert list_remaining(*limiters) == [5, 5]


def test_unavailable_store_charges_nothing(limiters, tmp_path, name):
    with RedisServer(tmp_path) as redis:
        remote = RollingLimiter("5/h", store=redis.url, name=name)
    with pytest.raises(StoreUnavailable), all_of(limiters[0], remote, timeout=0):
        pass
    assert list_remaining(*limiters) == [5, 5]


@pytest.mark.parametrize("arguments", [(), ("10/s",), (None,), (RollingLimiter,), ([],), (len,)])
def test_all_of_requires_limiter_arguments(arguments):
    with pytest.raises((TypeError, ValueError), match="limiter"):
        all_of(*arguments)


@pytest.mark.parametrize("timeout", [-1, math.nan, "soon"])
def test_invalid_timeout_raises_immediately(limiters, timeout):
    with pytest.raises((TypeError, ValueError), match="timeout"):
        all_of(*limiters, timeout=timeout)


def test_all_of_block_is_single_use(limiters):
    block = all_of(*limiters)
    with block, pytest.raises(RuntimeError, match=r"all_of|limit\("), block:
        pass
    assert list_remaining(*limiters) == [4, 4]
