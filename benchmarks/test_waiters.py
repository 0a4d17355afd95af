"""Waiting in real time: quota utilization, pacing accuracy and CPU time per waiter."""

import asyncio
import threading
import time
from contextlib import suppress
from functools import partial
from urllib.error import HTTPError
from urllib.request import urlopen

import pytest

from examples.strict_server import StrictServer
from tests.support.helpers import run_concurrently, wait_for_queue_length
from ttlimit import PacedLimiter, RollingLimiter

from .api_servers import compute_quota_utilization
from .harness import measure_seconds
from .report import Table, format_duration


@pytest.mark.parametrize(("jitter_ms", "from_exit"), [(30, False), (150, True)])
def test_strict_server_quota_utilization(report, select_size, jitter_ms, from_exit):
    limiter = RollingLimiter("10/s")
    with StrictServer(jitter=jitter_ms / 1000).running() as server:

        @limiter.limit(from_exit=from_exit)
        def send_request():
            with suppress(HTTPError):
                urlopen(server.url).close()

        run_concurrently(lambda _: [send_request() for _ in range(select_size(25, 2))])
    assert len(server.served) + server.refused == 8 * select_size(25, 2)
    case = f"8 threads on a strict 10/s, {jitter_ms} ms of jitter" + ", `from_exit`" * from_exit
    result = f"{compute_quota_utilization(server):.1%} of the quota, {server.refused} rejected"
    report.add_cell(Table.WAITING, case, result)


@pytest.mark.parametrize("concurrency_model", ["thread", "task"])
@pytest.mark.parametrize("rate", [10, 100, 1000])
def test_pacing_accuracy(report, select_size, runner, rate, concurrency_model):
    limiter, call_count = PacedLimiter(rate), select_size(5 * rate, 1)

    async def acquire_in_task():
        for _ in range(call_count):
            await limiter.acquire_async()

    limiter.acquire()
    if concurrency_model == "task":
        elapsed_seconds = measure_seconds(lambda: runner.run(acquire_in_task()))
    else:
        elapsed_seconds = measure_seconds(lambda: [limiter.acquire() for _ in range(call_count)])
    error_percent = 100 * (call_count / elapsed_seconds / rate - 1)
    case = f"`PacedLimiter({rate})` in a {concurrency_model}, 5 s"
    report.add_cell(Table.WAITING, case, f"{error_percent:+.2f}% error")


def serve_tasks(waiter_count):
    limiter, grant_order = RollingLimiter("20/ms"), []

    async def acquire_permit(index):
        await limiter.acquire_async()
        grant_order.append(index)

    async def main():
        limiter.pause(3600)
        tasks = [asyncio.create_task(acquire_permit(index)) for index in range(waiter_count)]
        await asyncio.sleep(0)
        limiter.reset()
        await asyncio.gather(*tasks)

    asyncio.run(main())
    assert grant_order == list(range(waiter_count))


def serve_threads(waiter_count):
    limiter, grant_order = RollingLimiter(10**6, 3600), {}
    limiter.pause(3600)

    def acquire_permit(index):
        grant_order[index] = 10**6 - 1 - limiter.acquire().remaining

    threads = [
        threading.Thread(target=acquire_permit, args=(index,)) for index in range(waiter_count)
    ]
    for index, thread in enumerate(threads):
        thread.start()
        wait_for_queue_length(limiter, index + 1)
    limiter.reset()
    for thread in threads:
        thread.join()
    assert grant_order == {index: index for index in range(waiter_count)}


@pytest.mark.parametrize(
    ("waiter_type", "serve_waiters", "waiter_count"),
    [("tasks", serve_tasks, 10_000), ("threads", serve_threads, 200)],
)
def test_cpu_time_by_waiter_count(report, select_size, waiter_type, serve_waiters, waiter_count):
    small_cpu_seconds, large_cpu_seconds = (
        min(
            measure_seconds(partial(serve_waiters, count), time.process_time)
            for _ in range(select_size(5, 1))
        )
        for count in (select_size(waiter_count // 10, 2), select_size(waiter_count, 20))
    )
    case = f"CPU time for {waiter_count:,} waiting {waiter_type}, FIFO, against 10% as many"
    per_waiter = format_duration(large_cpu_seconds / waiter_count)
    result = f"{large_cpu_seconds / small_cpu_seconds:.1f}× ({per_waiter} each)"
    report.add_cell(Table.WAITING, case, result)
