"""Rate utilization of `all_of` on two Redis limiters, saturated by tasks in several processes."""

import asyncio
import itertools
import time
import uuid
from typing import NamedTuple

import pytest

from ttlimit import PacedLimiter, RollingLimiter, all_of

from .processes import run_in_processes
from .report import Table

PROCESS_COUNT = 3
TASKS_PER_PROCESS = 20
ROUND_TRIP_MS = 5
WARM_UP_SECONDS = 2
# A saturated RollingLimiter grants one burst per period plus margin, 1.05 s. A multiple of that
# interval contains the same number of bursts wherever it starts.
MEASUREMENT_SECONDS = 6 * 1.05


class Scenario(NamedTuple):
    row: str
    limiter_class: type
    rates_per_second: tuple[int, int]
    keys: tuple[str | None, ...] = (None,)
    """The first limiter's keys, used in round-robin order. The second limiter has no key."""


SCENARIOS = {
    "paced": Scenario("Two `PacedLimiter`s, 50/s and 40/s", PacedLimiter, (50, 40)),
    "rolling": Scenario(
        "Two `RollingLimiter`s at 1,000/s, one with 50 hosts as keys",
        RollingLimiter,
        (1000, 1000),
        keys=tuple(f"host{index}" for index in range(50)),
    ),
}


async def count_grants(keyed_limiter, total_limiter, keys, warm_up_seconds, measurement_seconds):
    """Saturate both limiters, and return the number of grants after `warm_up_seconds`.

    The tasks are cancelled after `measurement_seconds` more, so a livelock cannot prolong the run.
    """
    start = time.monotonic() + warm_up_seconds
    end = start + measurement_seconds
    key_cycle, grant_times = itertools.cycle(keys), []

    async def acquire_repeatedly():
        while time.monotonic() < end:
            async with all_of(keyed_limiter.limit(next(key_cycle)), total_limiter):
                grant_times.append(time.monotonic())

    tasks = [asyncio.create_task(acquire_repeatedly()) for _ in range(TASKS_PER_PROCESS)]
    done_tasks, pending_tasks = await asyncio.wait(tasks, timeout=end - time.monotonic())
    for task in pending_tasks:
        task.cancel()
    for task in done_tasks:
        task.result()  # propagates the task's exception
    return sum(start <= granted_at < end for granted_at in grant_times)


@pytest.mark.parametrize("scenario", SCENARIOS.values(), ids=SCENARIOS)
def test_all_of_rate_utilization(report, select_size, make_delayed_redis_url, scenario):
    url = make_delayed_redis_url(ROUND_TRIP_MS)
    limiters = [
        scenario.limiter_class(rate, store=url, name=uuid.uuid4().hex)
        for rate in scenario.rates_per_second
    ]
    warm_up_seconds = select_size(WARM_UP_SECONDS, 0)
    measurement_seconds = select_size(MEASUREMENT_SECONDS, 0.5)

    def run_tasks():
        return asyncio.run(
            count_grants(*limiters, scenario.keys, warm_up_seconds, measurement_seconds)
        )

    throughput = sum(run_in_processes(lambda: run_tasks, PROCESS_COUNT)) / measurement_seconds
    utilization = throughput / min(scenario.rates_per_second)
    report.add_cell(Table.REDIS_ALL_OF, scenario.row, f"{utilization:.1%} ({throughput:,.1f}/s)")
