"""Exact counts under batching and cancellation, and fairness between processes."""

import asyncio
import multiprocessing
import random
import time
from collections import Counter
from contextlib import ExitStack, contextmanager

import pytest

from tests.support.helpers import (
    count_allowed,
    run_concurrently,
    run_in_thread,
    wait_for_queue_length,
)
from tests.support.servers import wait_until
from ttlimit import CounterLimiter, PacedLimiter, RateLimitExceeded

FORK = multiprocessing.get_context("fork")


@contextmanager
def run_in_child_process(work, *args):
    """Call `work(*args)` in a child process, which is killed when the block ends."""
    child = FORK.Process(target=work, args=args)
    child.start()
    try:
        yield
    finally:
        child.kill()
        child.join()


async def yield_to_loop(iteration_count):
    for _ in range(iteration_count):
        await asyncio.sleep(0)


def test_concurrent_tasks_and_threads_are_granted_exactly_limit(
    limiter_class, make_memory_limiter, shared_store, name
):
    limiter = make_memory_limiter("300/3650d", store=shared_store, name=name, clock=None)

    async def wait():
        try:
            return bool(await limiter.acquire_async(timeout=60))
        except RateLimitExceeded:
            return False

    async def burst():
        calls = [call() for _ in range(60) for call in (wait, limiter.try_acquire_async)]
        return sum(await asyncio.gather(*calls))

    def work(index):
        return asyncio.run(burst()) if index < 3 else count_allowed(limiter, 20)

    assert sum(run_concurrently(work)) == 300


@pytest.mark.parametrize("call", ["try_acquire_async", "acquire_async"])
def test_cancelled_calls_are_not_charged(
    limiter_class, make_memory_limiter, shared_store, name, call
):
    limiter = make_memory_limiter("400/3650d", store=shared_store, name=name, clock=None)
    rng = random.Random(1)

    async def main():
        await limiter.peek_async()
        tasks = [asyncio.create_task(getattr(limiter, call)()) for _ in range(150)]
        for task in tasks[::2]:
            await yield_to_loop(rng.randrange(3))
            task.cancel()
        results = await asyncio.gather(*tasks, return_exceptions=True)
        assert all(result and not isinstance(result, BaseException) for result in results[1::2])
        remaining = 400 - sum(not task.cancelled() for task in tasks)
        await asyncio.to_thread(wait_until, lambda: limiter.peek().remaining == remaining)

    asyncio.run(main())


def test_cancelled_in_flight_call_is_refunded_after_loop_closes(server):
    limiter = CounterLimiter("9/3650d", store=server.url, name="a")

    async def main():
        await limiter.decide_async()
        await limiter.decide_async()
        with server.suspend():
            call = asyncio.create_task(limiter.decide_async(cost=5))
            await yield_to_loop(20)
            call.cancel()

    asyncio.run(main())
    wait_until(lambda: server.client.info("commandstats")["cmdstat_set"]["calls"] == 4)
    assert limiter.peek().remaining == 7


@pytest.mark.parametrize("cancelled_index", [0, 1], ids=["batch leader", "batch follower"])
def test_cancelled_batch_member_causes_no_rejection(server, cancelled_index):
    limiter = CounterLimiter("5/3650d", store=f"{server.url}?socket_timeout=30", name="a")

    async def main():
        tasks = [asyncio.create_task(limiter.acquire_async(timeout=60)) for _ in range(5)]
        await limiter.acquire_async()  # sent alone; the next head sends the rest as one batch
        with server.suspend():
            await yield_to_loop(20)
            tasks.pop(cancelled_index).cancel()
            await yield_to_loop(20)
        return await asyncio.gather(*tasks)

    assert all(asyncio.run(main()))
    assert limiter.peek().remaining == 0


def acquire_forever(limiter, admitted, index):
    while True:
        limiter.acquire()
        admitted.put(index)


@contextmanager
def start_competing_processes(limiter, count):
    """Start processes that acquire forever. Yield a function that returns the next one admitted."""
    admitted = FORK.SimpleQueue()
    with ExitStack() as stack:
        for index in range(count):
            stack.enter_context(run_in_child_process(acquire_forever, limiter, admitted, index))
        started = set()
        while len(started) < count:
            started.add(admitted.get())
        yield admitted.get


def test_large_cost_is_not_starved_by_other_processes(
    limiter_class, make_memory_limiter, shared_store, name
):
    limiter = make_memory_limiter(5, per=0.1, store=shared_store, name=name, clock=None)
    with start_competing_processes(limiter, 2):
        assert run_in_thread(limiter.acquire, cost=5).result(30)


def test_processes_get_equal_shares(shared_store, name):
    limiter = PacedLimiter("40/s", store=shared_store, name=name)
    with start_competing_processes(limiter, 4) as get_next_admitted:
        shares = Counter(get_next_admitted() for _ in range(40))
    assert min(shares[index] for index in range(4)) >= 7  # a late process's entry expires


def test_waiting_processes_make_few_store_calls_per_permit(server):
    limiter = PacedLimiter("50/s", store=server.url, name="a")
    with start_competing_processes(limiter, 12) as get_next_admitted:
        server.client.config_resetstat()
        for _ in range(50):
            get_next_admitted()
        calls = server.client.info("commandstats")["cmdstat_evalsha"]["calls"]
    assert calls <= 3 * 50


def test_killed_waiter_is_not_charged_and_its_queue_entry_expires(shared_store, name):
    limiter = CounterLimiter("5/3650d", store=shared_store, name=name)
    is_waiting = FORK.Event()

    def wait_for_all():
        call = run_in_thread(limiter.acquire, cost=5)
        wait_for_queue_length(limiter, 1)
        is_waiting.set()
        call.result()

    assert count_allowed(limiter, 2) == 2
    with run_in_child_process(wait_for_all):
        assert is_waiting.wait(30)
    assert run_in_thread(limiter.acquire).result(30).remaining == 2


def test_large_cost_is_not_starved_while_its_event_loop_stalls(shared_store, name):
    limiter = PacedLimiter("100/s", burst="full", store=shared_store, name=name)
    limiter.try_acquire(cost=100)

    async def main():
        waiter = asyncio.create_task(limiter.acquire_async(cost=15))
        while not waiter.done():
            time.sleep(0.5)  # blocks the loop, as a synchronous call in a handler does
            await asyncio.sleep(0.001)
        return waiter.result()

    with start_competing_processes(limiter, 1):
        assert run_in_thread(asyncio.run, main()).result(20)
