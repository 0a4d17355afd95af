"""Wait queues: ordering, wake-ups, timeouts and cancellation."""

import asyncio
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import internals
from tests.support.helpers import (
    get_frozen_time,
    has_queue_length,
    run_in_forked_process,
    run_in_thread,
    wait_for_queue_length,
)
from tests.support.internals import is_queue_empty
from tests.support.servers import wait_until
from ttlimit import CounterLimiter, RateLimitExceeded, RollingLimiter


@pytest.fixture
def pool():
    with ThreadPoolExecutor(200) as pool:
        yield pool


def create_exhausted_limiter(rate="1/h", **options):
    """Return a limiter whose waiters block until a reset or refund."""
    limiter = CounterLimiter(rate, clock=get_frozen_time, **options)
    limiter.try_acquire(cost=limiter.peek().limit)
    return limiter


async def wait_for_queue_length_async(limiter, count):
    while not has_queue_length(limiter, count):
        await asyncio.sleep(0)


def test_tasks_are_served_in_order(make_limiter):
    limiter, served = make_limiter("2/s"), []

    async def wait(index):
        await limiter.acquire_async()
        served.append(index)

    async def main():
        await asyncio.gather(*map(wait, range(40)))

    asyncio.run(main())
    assert served == list(range(40)) and is_queue_empty(limiter)


def test_threads_and_event_loops_share_one_wait_queue(pool, store, name):
    limiter, waiters = create_exhausted_limiter(store=store, name=name), []
    for index in range(12):
        wait = limiter.acquire if index % 3 else lambda: asyncio.run(limiter.acquire_async())
        waiters.append(pool.submit(wait))
        wait_for_queue_length(limiter, index + 1)
    for index, waiter in enumerate(waiters):
        assert not any(later.done() for later in waiters[index:])
        limiter.reset()
        assert waiter.result(20)
    assert is_queue_empty(limiter)


def test_large_cost_is_served_in_arrival_order(make_memory_limiter):
    limiter, served = make_memory_limiter("500/s"), []

    async def wait(cost):
        await limiter.acquire_async(cost=cost)
        served.append(cost)

    async def main():
        await asyncio.gather(*map(wait, costs))

    costs = [50] * 13 + [500] + [50] * 30
    asyncio.run(main())
    assert served == costs


def enter(block):
    with block:
        pass


async def enter_async(block):
    async with block:
        pass


async def get_first_item(items):
    return await anext(items)


UNKEYED_CALLS = {
    "decorator": lambda limiter: limiter(int)(),
    "async decorator": lambda limiter: asyncio.run(limiter(asyncio.sleep)(0)),
    "with": enter,
    "async with": lambda limiter: asyncio.run(enter_async(limiter)),
}
KEYED_CALLS = {
    "acquire": lambda limiter, key: limiter.acquire(key),
    "acquire_async": lambda limiter, key: asyncio.run(limiter.acquire_async(key)),
    "decorator": lambda limiter, key: limiter.limit(key)(int)(),
    "key function": lambda limiter, key: limiter.limit(lambda: key)(int)(),
    "with": lambda limiter, key: enter(limiter.limit(key)),
    "async with": lambda limiter, key: asyncio.run(enter_async(limiter.limit(key))),
    "throttle": lambda limiter, key: next(limiter.throttle("a", key)),
    "async throttle": lambda limiter, key: asyncio.run(get_first_item(limiter.throttle("a", key))),
}


def overtakes_larger_cost(limiter, key, call):
    limiter.try_acquire(key)
    large = run_in_thread(limiter.acquire, key, 5)
    wait_for_queue_length(limiter, 1, key)
    small = run_in_thread(call)
    wait_until(lambda: small.done() or has_queue_length(limiter, 2, key))
    overtook = small.done()
    for waiter in (large, small):
        limiter.reset(key)
        waiter.result(20)
    return overtook


@pytest.mark.parametrize("style", UNKEYED_CALLS)
def test_limiter_as_decorator_or_block_respects_queue_order(make_memory_limiter, style):
    limiter = make_memory_limiter("5/h", clock=get_frozen_time)
    assert not overtakes_larger_cost(limiter, None, lambda: UNKEYED_CALLS[style](limiter))


@pytest.mark.parametrize("key", [None, "a"])
@pytest.mark.parametrize("style", KEYED_CALLS)
def test_each_keyed_call_style_respects_queue_order(make_memory_limiter, style, key):
    limiter = make_memory_limiter("5/h", clock=get_frozen_time)
    assert not overtakes_larger_cost(limiter, key, lambda: KEYED_CALLS[style](limiter, key))


def test_only_head_of_queue_wakes(clock, monkeypatch):
    limiter = CounterLimiter("1/s", clock=clock)
    get_acquire_count = internals.count_memory_acquires(monkeypatch, limiter)

    async def main():
        await asyncio.gather(*(limiter.acquire_async(timeout=10**6) for _ in range(2000)))

    asyncio.run(main())
    assert 2000 < get_acquire_count() <= 3 * 2000 + 1


def test_real_clock_waits_end_and_successive_loops_share_usage(store, name):
    limiter = RollingLimiter("1/10ms; 9/h", store=store, name=name)

    async def main():
        await asyncio.gather(*(limiter.acquire_async() for _ in range(3)))

    asyncio.run(main())
    asyncio.run(main())
    assert all(limiter.acquire() for _ in range(3))
    assert limiter.peek()[:3] == (False, 9, 0)


def test_try_acquire_and_other_keys_bypass_wait_queue(pool):
    limiter = CounterLimiter("5/h", clock=get_frozen_time)
    limiter.try_acquire(cost=3)
    waiter = pool.submit(limiter.acquire, cost=5)
    wait_for_queue_length(limiter, 1)
    assert limiter.try_acquire() and limiter.acquire("other")
    with pytest.raises(RateLimitExceeded) as raised, limiter.limit(timeout=60):
        pass
    assert not raised.value.decision and raised.value.decision.retry_after > 3000
    with pytest.raises(RateLimitExceeded, match=r"cost.*limit\D+5"):
        limiter.acquire(cost=6)
    limiter.reset()
    assert waiter.result(20).remaining == 0


def test_refund_wakes_waiter(pool, make_limiter):
    limiter = make_limiter("10/h", clock=get_frozen_time)
    with limiter.limit(cost=10) as permit:
        waiter = pool.submit(limiter.acquire, cost=4)
        wait_for_queue_length(limiter, 1)
        permit.cost = 6
    assert waiter.result(20).remaining == 0


def test_pause_immediately_rejects_waiters_with_earlier_deadline(pool, store, name):
    limiter, waiters = create_exhausted_limiter(store=store, name=name), []
    for timeout in (4000, None, 4000):
        waiters.append(pool.submit(limiter.acquire, timeout=timeout))
        wait_for_queue_length(limiter, len(waiters))
    limiter.pause(5000)
    assert waiters[0].exception(20).decision.retry_after == 5000
    assert isinstance(waiters[2].exception(20), RateLimitExceeded) and not waiters[1].done()
    limiter.reset()
    assert waiters[1].result(20)


def test_zero_timeout_admits_every_call_within_limit(make_limiter):
    limiter = make_limiter("10/h", clock=get_frozen_time)

    async def main():
        calls = [limiter.acquire_async(timeout=0) for _ in range(15)]
        return await asyncio.gather(*calls, return_exceptions=True)

    results = [isinstance(result, RateLimitExceeded) for result in asyncio.run(main())]
    assert results == [False] * 10 + [True] * 5


@pytest.mark.parametrize("cancelled_index", [0, 1, 2])
def test_cancelled_task_charges_nothing_and_does_not_block_queue(cancelled_index):
    limiter = create_exhausted_limiter("5/h")

    async def main():
        tasks = [asyncio.create_task(limiter.acquire_async()) for _ in range(3)]
        await wait_for_queue_length_async(limiter, 3)
        limiter.reset()
        tasks.pop(cancelled_index).cancel()
        await asyncio.gather(*tasks)

    asyncio.run(main())
    assert limiter.peek().remaining == 3 and is_queue_empty(limiter)


def test_keyboard_interrupt_charges_nothing_and_does_not_block_queue(pool, default_sigint_handler):
    limiter = create_exhausted_limiter()

    def enqueue_second_and_interrupt():
        wait_for_queue_length(limiter, 1)
        waiter = pool.submit(limiter.acquire)
        wait_for_queue_length(limiter, 2)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return waiter

    second = pool.submit(enqueue_second_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        limiter.acquire()
    limiter.reset()
    assert second.result().result(20)


def test_task_of_closed_loop_does_not_block_queue(pool):
    limiter, loop = create_exhausted_limiter(), asyncio.new_event_loop()
    loop.set_exception_handler(lambda *_: None)
    abandoned = loop.create_task(limiter.acquire_async())

    async def enqueue_thread_behind_task():
        await wait_for_queue_length_async(limiter, 1)
        waiter = pool.submit(limiter.acquire)
        await wait_for_queue_length_async(limiter, 2)
        return waiter

    waiter = loop.run_until_complete(enqueue_thread_behind_task())
    loop.close()
    limiter.reset()
    assert waiter.result(20) and not abandoned.done()


def test_thread_skips_tasks_of_loop_that_is_blocked_on_it(pool, monkeypatch):
    internals.set_stalled_task_timeout(monkeypatch, 0)
    limiter = create_exhausted_limiter("9/h")

    async def main():
        tasks = [asyncio.create_task(limiter.acquire_async()) for _ in range(5)]
        await wait_for_queue_length_async(limiter, 5)
        limiter.reset()
        assert pool.submit(limiter.acquire).result(20).remaining == 8
        return [(await task).remaining for task in tasks]

    assert asyncio.run(main()) == [7, 6, 5, 4, 3]


def test_manual_clock_serves_tasks_of_several_keys_in_time_order(clock):
    limiter, start = CounterLimiter("1/s", clock=clock), clock()
    limiter.pause(60, "b")

    async def wait(key):
        await limiter.acquire_async(key, timeout=None if key == "b" else 10)
        return clock() - start

    async def main():
        return await asyncio.gather(*map(wait, "baaaaa"))

    assert asyncio.run(main()) == [60, 0, 1, 2, 3, 4]


def test_blocking_acquire_skips_task_of_its_own_loop():
    limiter = create_exhausted_limiter("2/h")

    async def main():
        task = asyncio.create_task(limiter.acquire_async())
        await wait_for_queue_length_async(limiter, 1)
        limiter.reset()
        return limiter.acquire().remaining, (await task).remaining

    assert asyncio.run(main()) == (1, 0)


def test_reset_in_another_process_wakes_waiter(pool, shared_store, name):
    limiter = create_exhausted_limiter(store=shared_store, name=name)
    waiter = pool.submit(limiter.acquire)
    wait_for_queue_length(limiter, 1)
    assert run_in_forked_process(lambda: limiter.reset() or os.getpid()) != os.getpid()
    assert wait_until(waiter.done) and waiter.result()
