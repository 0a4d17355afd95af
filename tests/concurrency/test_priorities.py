"""`priority` orders waiters, in one process and across limiters that share a store's queue."""

import asyncio

import pytest

from tests.concurrency.test_cross_process_fairness import run_in_child_process
from tests.support.helpers import (
    ROOT,
    has_queue_length,
    run_in_thread,
    run_python,
    wait_for_queue_length,
)
from tests.support.internals import is_queue_empty
from tests.support.servers import wait_until
from ttlimit import ConcurrencyLimiter, CounterLimiter, PacedLimiter, RateLimitExceeded, all_of

PRIORITIES = [0, -9, 5, 0, 9, 5, -1]
EXPECTED_ORDER = [4, 2, 5, 0, 3, 6, 1]

FORMS = {
    "acquire": lambda limiter, other, priority: limiter.acquire(priority=priority),
    "decorator": lambda limiter, other, priority: limiter.limit(priority=priority)(int)(),
    "all_of": lambda limiter, other, priority: all_of(other, limiter, priority=priority)(int)(),
    "stacked": lambda limiter, other, priority: other(limiter.limit(priority=priority)(int))(),
}


async def wait_until_async(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.001)


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_threads_are_served_by_priority_then_arrival(store, name, form):
    limiter, other = CounterLimiter("1/h", store=store, name=name), CounterLimiter("99/h")
    limiter.acquire()
    waiters = []
    for index, priority in enumerate(PRIORITIES):
        # Each form competes with plain waiters. A composite queue has one claim, for its head.
        call = form if index in (4, 6) else FORMS["acquire"]
        other_limiter = other.with_rate(99 + index)
        waiters.append(run_in_thread(call, limiter, other_limiter, priority))
        wait_for_queue_length(limiter, index + 1)
    for served_count, index in enumerate(EXPECTED_ORDER, 1):
        limiter.rate = 1 + served_count
        waiters[index].result(30)
        assert sum(waiter.done() for waiter in waiters) == served_count
    wait_until(lambda: is_queue_empty(limiter))


@pytest.mark.parametrize("is_composite", [False, True])
def test_tasks_get_slots_by_priority_then_arrival(store, name, is_composite):
    slots, rate, order = ConcurrencyLimiter(1, store=store, name=name), CounterLimiter("99/h"), []

    async def run_job(index, priority):
        async with all_of(slots, *[rate] * is_composite, priority=priority):
            order.append(index)

    async def main():
        async with slots:
            tasks = [asyncio.create_task(run_job(*pair)) for pair in enumerate(PRIORITIES)]
            await wait_until_async(lambda: has_queue_length(slots, 1 if is_composite else 7))
        await asyncio.gather(*tasks)

    asyncio.run(main())
    assert order == EXPECTED_ORDER


def test_higher_priority_overtakes_long_queue(make_limiter, clock):
    limiter, order = make_limiter("1/s"), []

    async def acquire(label, priority):
        await limiter.acquire_async(priority=priority)
        order.append(label)

    async def main():
        batch = [asyncio.create_task(acquire("batch", 0)) for _ in range(1000)]
        while len(order) < 3:
            await asyncio.sleep(0)
        served_count = len(order)
        await acquire("interactive", 1)
        for task in batch:
            task.cancel()
        assert order.index("interactive") <= served_count + 1

    asyncio.run(main())


def test_new_head_is_judged_by_its_own_cost_and_timeout(store, name):
    limiter = CounterLimiter("5/h", store=store, name=name)
    limiter.acquire(cost=3)
    large = run_in_thread(limiter.acquire, cost=5)
    wait_for_queue_length(limiter, 1)
    with pytest.raises(RateLimitExceeded):
        limiter.acquire(timeout=5)
    assert limiter.acquire(timeout=5, priority=1).remaining == 1
    with pytest.raises(RateLimitExceeded):
        limiter.acquire(cost=2, timeout=5, priority=1)
    limiter.reset()
    assert large.result(30).remaining == 0


@pytest.mark.parametrize(("priority", "is_served"), [(1, True), (0, False), (-1, False)])
def test_store_queue_is_ordered_by_priority(shared_store, name, priority, is_served):
    """Two limiter objects have separate wait queues, as two processes do."""
    first, second = (CounterLimiter("5/h", store=shared_store, name=name) for _ in range(2))
    first.acquire(cost=3)
    large = run_in_thread(first.acquire, cost=5)
    wait_for_queue_length(first, 1)
    small = run_in_thread(second.acquire, timeout=5, priority=priority)
    assert (small.exception(30) is None) == is_served
    first.reset()
    assert large.result(30)


def test_higher_priority_starves_lower_one_in_another_process(shared_store, name):
    limiter = PacedLimiter("20/s", store=shared_store, name=name)
    batch_count = CounterLimiter("9999/h", store=shared_store, name=name)

    async def run_batch():
        async def acquire():
            await limiter.acquire_async()
            await batch_count.try_acquire_async()

        await asyncio.gather(*(acquire() for _ in range(1000)))

    async def run_interactive_calls():
        start_count = batch_count.get_usage()[0].used
        await asyncio.gather(*(limiter.acquire_async(priority=1) for _ in range(20)))
        return batch_count.get_usage()[0].used - start_count

    with run_in_child_process(lambda: asyncio.run(run_batch())):
        wait_until(lambda: batch_count.get_usage()[0].used >= 2)
        # Equal priorities would alternate. A stalled process loses its entry, and so a few turns.
        assert asyncio.run(run_interactive_calls()) < 12


@pytest.mark.parametrize("priority", [10, -10, 1.5, "high", None, True, float("nan"), 10**400])
def test_invalid_priority_raises_where_it_is_written(priority):
    limiter = CounterLimiter("9/h")
    for call in (limiter.acquire, limiter.limit, lambda **options: all_of(limiter, **options)):
        with pytest.raises((TypeError, ValueError), match="priority must be"):
            call(priority=priority)
    assert limiter.peek().remaining == 9


@pytest.mark.parametrize(("priority", "is_served"), [(1, True), (0, False)])
def test_order_holds_between_limiter_and_with_rate_limiter(store, name, priority, is_served):
    limiter = CounterLimiter("5/h", store=store, name=name)
    limiter.acquire(cost=3)
    large = run_in_thread(limiter.acquire, cost=5)
    wait_for_queue_length(limiter, 1)
    view = limiter.with_rate("4/h")
    small = run_in_thread(view.acquire, timeout=5, priority=priority)
    assert (small.exception(30) is None) == is_served
    limiter.reset()
    assert large.result(30)


def test_reset_keeps_order_of_store_queue(shared_store, name):
    first, second = (CounterLimiter("1/h", store=shared_store, name=name) for _ in range(2))
    first.acquire()
    waiter = run_in_thread(first.acquire, priority=1)
    wait_for_queue_length(first, 1)
    # Another process's reset wakes no waiter here.
    run_python("-m", "ttlimit", "reset", "--name", name, "--store", shared_store, cwd=ROOT)
    with pytest.raises(RateLimitExceeded):
        second.acquire(timeout=0)
    assert waiter.result(30)
