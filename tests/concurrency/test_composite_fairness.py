"""`all_of` keeps its arrival order, blocks no other limiter for long, and holds no capacity."""

import asyncio
from functools import partial
from itertools import count

import pytest

from tests.support import internals
from tests.support.helpers import (
    START_SECONDS,
    enter,
    get_frozen_time,
    has_queue_length,
    interleave_at_line,
    run_in_thread,
    wait_for_queue_length,
)
from tests.support.servers import wait_until
from ttlimit import CounterLimiter, PacedLimiter, RateLimitExceeded, RollingLimiter, all_of


def test_composite_keeps_arrival_order_in_both_queues(make_memory_limiter):
    limiters, order = [make_memory_limiter("1/s") for _ in range(2)], [[], []]

    async def acquire(label, *indexes):
        async with all_of(*[limiters[index] for index in indexes]):
            for index in indexes:
                order[index].append(label)

    async def main():
        calls = [(0,), (1,), (0,), (1,), (0, 1), (0,), (1,), (0, 1), (1,), (0,)]
        await asyncio.gather(*(acquire(label, *call) for label, call in enumerate(calls)))

    asyncio.run(main())
    assert order == [[0, 2, 4, 5, 7, 9], [1, 3, 4, 6, 7, 8]]
    assert all(map(internals.is_queue_empty, limiters)) and not internals.count_composite_queues()


@pytest.mark.parametrize("offset_seconds", [0.3, 0.5, 0.9])
@pytest.mark.parametrize("limiter_class", [CounterLimiter, RollingLimiter, PacedLimiter])
def test_composite_is_served_between_saturated_limiters_that_are_out_of_phase(
    make_memory_limiter, clock, offset_seconds
):
    first, second = make_memory_limiter("1/s"), make_memory_limiter("1/s")
    first.acquire()
    clock.advance(offset_seconds)
    second.acquire()

    async def saturate(limiter):
        for _ in range(20):
            await limiter.acquire_async()

    async def acquire_both():
        async with all_of(first, second):
            return clock() - START_SECONDS

    async def main():
        return await asyncio.gather(saturate(first), saturate(second), acquire_both())

    assert asyncio.run(main())[-1] <= 6


def test_composite_with_long_delay_does_not_block_other_limiter(make_memory_limiter, clock):
    hourly, total = make_memory_limiter("1/h"), make_memory_limiter("1/s")
    hourly.acquire()
    total.acquire()

    async def acquire(*limiters):
        async with all_of(*limiters):
            return clock() - START_SECONDS

    async def main():
        return await asyncio.gather(acquire(total, hourly), acquire(total), acquire(total))

    assert asyncio.run(main()) == [3600, 1, 2]


def test_later_call_does_not_overtake_composite_with_higher_cost(store, name):
    first, second = (
        CounterLimiter("5/h", store=store, name=name + suffix, clock=get_frozen_time)
        for suffix in "ab"
    )
    first.acquire()
    composite = run_in_thread(all_of(second, first.limit(cost=5))(int))
    wait_for_queue_length(first, 1)
    with pytest.raises(RateLimitExceeded):
        first.acquire(timeout=0)
    assert second.acquire(timeout=0).remaining == 4
    first.reset()
    assert composite.result(20) == 0
    assert (first.peek().remaining, second.peek().remaining) == (0, 3)


def test_composite_keeps_its_position_against_another_process(shared_store, name):
    """A second limiter object on the same quota has its own local queue, as a process has."""
    ours, theirs = (CounterLimiter("5/3650d", store=shared_store, name=name) for _ in range(2))
    ours.acquire()
    composite = run_in_thread(all_of(CounterLimiter(9), ours.limit(cost=5))(int))
    wait_for_queue_length(ours, 1)
    with pytest.raises(RateLimitExceeded):
        theirs.acquire(timeout=0)
    theirs.reset()
    assert composite.result(20) == 0


def test_rejected_composite_never_charges_the_other_limiter(server):
    total, per_key = (CounterLimiter("5/h", store=server.url, name=name) for name in "ab")
    per_key.acquire("flood", 5)
    server.client.config_resetstat()
    for limits in [(total, per_key.limit("flood")), (per_key.limit("flood"), total)]:
        with pytest.raises(RateLimitExceeded), all_of(*limits, timeout=0):
            pass
    assert "cmdstat_set" not in server.client.info("commandstats")


def test_limiter_stacked_on_its_view_with_another_period(store_options, clock):
    api = RollingLimiter("100/min", margin=0, **store_options)
    call = api(api.with_rate("1/s")(clock))
    assert [call() - START_SECONDS for _ in range(3)] == [0, 1, 2]
    assert api.peek().remaining == 97


def test_later_call_does_not_get_between_two_composites(make_memory_limiter):
    scarce, ample, order = make_memory_limiter("2/s"), make_memory_limiter("99/s"), []
    scarce.acquire(cost=2)

    async def acquire(label, *limiters):
        async with all_of(*limiters):
            order.append(label)

    async def main():
        composites = [acquire(label, scarce, ample) for label in range(4)]
        await asyncio.gather(*composites, acquire(4, scarce))

    asyncio.run(main())
    assert order == [0, 1, 2, 3, 4]


def test_concurrent_composites_of_one_process_leave_one_entry_in_the_store(server):
    """Each extra entry would delay every other call by one permit."""
    total, per_host = CounterLimiter("9/3650d", store=server.url, name="a"), CounterLimiter("9/h")
    total.acquire(cost=9)

    async def main():
        tasks = [asyncio.create_task(fetch(str(index))) for index in range(8)]
        await asyncio.to_thread(wait_for_queue_length, total, 8)
        await asyncio.to_thread(wait_until, lambda: count_entries() == 1, 1.3)
        await total.reset_async()
        return await asyncio.gather(*tasks)

    @all_of(per_host.limit(lambda host: host), total)
    async def fetch(host):
        return host

    def count_entries():
        return internals.count_queue_entries(server.client.get("ttlimit:counter:a"))

    assert asyncio.run(main()) == list("01234567")


@pytest.mark.parametrize("has_untimed_head", [False, True])
def test_timeout_0_behind_a_call_in_flight_raises_when_that_call_is_rejected(
    server, has_untimed_head
):
    spent = CounterLimiter("1/3650d", store=f"{server.url}?socket_timeout=60", name="a")
    other = CounterLimiter("9/h")
    spent.acquire()

    async def main():
        with server.suspend():
            tasks = [asyncio.create_task(spent.acquire_async())]
            if has_untimed_head:
                tasks.append(asyncio.create_task(enter(all_of(spent, other))))
            timed = asyncio.create_task(enter(all_of(spent, other, timeout=0)))
            await asyncio.sleep(0)
        with pytest.raises(RateLimitExceeded):
            await asyncio.wait_for(timed, 20)
        assert not any(task.done() for task in tasks)

    asyncio.run(main())


@pytest.mark.parametrize("update", ["reset", "rate"])
def test_composite_wakes_on_freed_capacity_at_every_interleaving(update):
    for step in count():
        spent, other = (CounterLimiter("1/h", clock=get_frozen_time) for _ in range(2))
        spent.acquire()
        free = spent.reset if update == "reset" else partial(setattr, spent, "rate", "2/h")
        waiter, updater = interleave_at_line(
            all_of(other, spent)(int), free, step, partial(has_queue_length, spent, 1)
        )
        updater.result(20) if updater else free()
        assert waiter.result(20) == 0
        if not updater:
            break
    assert step > 5


def test_batch_of_composites_does_not_overtake_earlier_plain_waiter(shared_store, name):
    scarce, ample = (CounterLimiter("3/3650d", store=shared_store, name=name + x) for x in "ab")
    scarce.acquire(cost=3)

    async def main():
        blocks = [all_of(scarce, ample), scarce, all_of(scarce, ample), all_of(scarce, ample)]
        tasks = [asyncio.create_task(enter(block)) for block in blocks]
        await asyncio.to_thread(wait_for_queue_length, scarce, 2)
        await scarce.reset_async()
        await asyncio.wait_for(asyncio.gather(*tasks[:3]), 20)
        assert not tasks[3].done()

    asyncio.run(main())


def test_pause_during_a_composite_charge_delays_the_call(server):
    local = CounterLimiter("9/3650d")
    remote = CounterLimiter("9/3650d", store=f"{server.url}?socket_timeout=60", name="a")
    remote.peek()

    async def main():
        task = asyncio.create_task(enter(all_of(local, remote, timeout=30)))
        while (
            local.peek().remaining == 9
        ):  # until it is charged, and the remote charge is in flight
            await asyncio.sleep(0)
        local.pause(3600)
        with pytest.raises(RateLimitExceeded, match="paused"):
            await task

    asyncio.run(main())
    wait_until(lambda: remote.peek().remaining == 9)


def test_waiter_behind_a_held_claim_gets_its_own_limiters_decision():
    held = CounterLimiter("7/h", clock=get_frozen_time)
    blocker = CounterLimiter("1/61min", clock=get_frozen_time)
    held.acquire(cost=7)
    blocker.acquire()
    composite = run_in_thread(all_of(held, blocker)(int))
    wait_for_queue_length(held, 1)
    with pytest.raises(RateLimitExceeded, match="limit=7"):
        held.acquire(timeout=0)
    blocker.reset()
    held.reset()
    assert composite.result(20) == 0
