"""Waiting on Redis in real time: rate utilization, store load, fairness and timeouts."""

import asyncio
import time
import uuid
from contextlib import suppress
from itertools import chain
from statistics import mean

import pytest

from tests.support.helpers import run_concurrently
from ttlimit import PacedLimiter, RateLimitExceeded, RollingLimiter

from .processes import run_in_processes
from .report import Table, format_duration

WAITING_LIMITER_CLASSES = [PacedLimiter, RollingLimiter]


def create_connected_limiter(limiter_class, rate_per_second, url):
    limiter = limiter_class(f"{rate_per_second}/s", store=url, name=uuid.uuid4().hex)
    limiter.peek()
    return limiter


def acquire_in_tasks(limiter, waiter_count, permits_per_waiter):
    """Return the monotonic time of each grant."""
    grant_times = []

    async def acquire_permits():
        for _ in range(permits_per_waiter):
            await limiter.acquire_async()
            grant_times.append(time.monotonic())

    async def main():
        await limiter.peek_async()  # connects
        await asyncio.gather(*(acquire_permits() for _ in range(waiter_count)))

    asyncio.run(main())
    return grant_times


def acquire_in_threads(limiter, waiter_count, permits_per_waiter):
    """Return the monotonic time of each grant."""
    grant_times = []

    def acquire_permits(_):
        for _ in range(permits_per_waiter):
            limiter.acquire()
            grant_times.append(time.monotonic())

    run_concurrently(acquire_permits, waiter_count)
    return grant_times


ACQUIRE_FUNCTIONS = {"Tasks": acquire_in_tasks, "Threads": acquire_in_threads}


def format_rate_utilization(grant_times, rate_per_second):
    """Format the throughput between the first and last third of `grant_times`, over the rate.

    At full size a third is one period's permits, so the initial burst does not inflate the result.
    """
    grant_times, third_count = sorted(grant_times), len(grant_times) // 3
    elapsed_seconds = mean(grant_times[-third_count:]) - mean(grant_times[:third_count])
    return f"{(len(grant_times) - third_count) / elapsed_seconds / rate_per_second:.1%}"


@pytest.mark.parametrize("concurrency_model", ACQUIRE_FUNCTIONS)
@pytest.mark.parametrize("round_trip_ms", [1, 5, 20])
@pytest.mark.parametrize("limiter_class", WAITING_LIMITER_CLASSES)
def test_many_waiters(
    report, select_size, make_delayed_redis_url, limiter_class, round_trip_ms, concurrency_model
):
    limiter = create_connected_limiter(limiter_class, 1000, make_delayed_redis_url(round_trip_ms))
    grant_times = ACQUIRE_FUNCTIONS[concurrency_model](
        limiter, waiter_count=select_size(100, 6), permits_per_waiter=select_size(30, 1)
    )
    row = f'100 on `{limiter_class.__name__}("1000/s")`, {round_trip_ms} ms round trip'
    report.add_cell(
        Table.REDIS_WAITING, row, format_rate_utilization(grant_times, 1000), concurrency_model
    )


@pytest.mark.parametrize("concurrency_model", ACQUIRE_FUNCTIONS)
def test_one_paced_waiter(report, select_size, make_delayed_redis_url, concurrency_model):
    limiter = create_connected_limiter(PacedLimiter, 10, make_delayed_redis_url(20))
    grant_times = ACQUIRE_FUNCTIONS[concurrency_model](
        limiter, waiter_count=1, permits_per_waiter=select_size(30, 3)
    )
    row = '1 on `PacedLimiter("10/s")`, 20 ms round trip'
    report.add_cell(
        Table.REDIS_WAITING, row, format_rate_utilization(grant_times, 10), concurrency_model
    )


def count_script_calls(server):
    """Count EVAL and EVALSHA only: Redis's totals include the commands executed inside scripts."""
    commands = server.client.info("commandstats")
    return sum(stats["calls"] for name, stats in commands.items() if "eval" in name)


@pytest.mark.parametrize("limiter_class", WAITING_LIMITER_CLASSES)
def test_many_processes(report, select_size, redis_server, limiter_class):
    limiter = create_connected_limiter(limiter_class, 100, redis_server.url)
    duration_seconds = select_size(5, 0.1)

    def acquire_permits():
        grant_times, deadline = [], time.monotonic() + duration_seconds
        while time.monotonic() < deadline:
            limiter.acquire()
            grant_times.append(time.monotonic())
        return grant_times

    initial_call_count = count_script_calls(redis_server)
    grant_times_by_process = run_in_processes(lambda: acquire_permits, select_size(100, 4))
    call_count = count_script_calls(redis_server) - initial_call_count
    grant_times = list(chain.from_iterable(grant_times_by_process))
    row = "100 processes: store calls per permit"
    report.add_cell(
        Table.REDIS_CONTENTION, row, f"{call_count / len(grant_times):.2f}", limiter_class.__name__
    )

    # Exclude the initial burst, which is granted before any process is queued.
    steady_state_start = min(grant_times) + duration_seconds / 10
    grant_counts = [
        sum(granted_at > steady_state_start for granted_at in process_grant_times)
        for process_grant_times in grant_times_by_process
    ]
    row = "100 processes: permits per process"
    result = f"{min(grant_counts)} to {max(grant_counts)}"
    report.add_cell(Table.REDIS_CONTENTION, row, result, limiter_class.__name__)


@pytest.mark.parametrize("limiter_class", WAITING_LIMITER_CLASSES)
def test_timeouts(report, select_size, runner, make_delayed_redis_url, limiter_class):
    limiter = create_connected_limiter(limiter_class, 100, make_delayed_redis_url(5))

    async def measure_acquire():
        start = time.monotonic()
        with suppress(RateLimitExceeded):
            await limiter.acquire_async(timeout=0.5)
        return time.monotonic() - start

    async def main():
        return await asyncio.gather(*(measure_acquire() for _ in range(select_size(1000, 10))))

    row = "1,000 tasks with `timeout=0.5`, 5 ms round trip: maximum latency"
    result = format_duration(max(runner.run(main())))
    report.add_cell(Table.REDIS_CONTENTION, row, result, limiter_class.__name__)
