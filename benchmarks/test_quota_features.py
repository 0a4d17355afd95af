"""Concurrency limits, calendar rates, priorities and bans."""

import asyncio
import itertools
import multiprocessing
import threading
import time
import uuid
from contextlib import ExitStack

import pytest

from tests.conftest import shared_store  # noqa: F401
from tests.support.helpers import run_concurrently
from ttlimit import ConcurrencyLimiter, CounterLimiter, PacedLimiter, TTLLimiter

from .harness import TTLIMIT_NAME, compile_loop, make_candidate_without_setup, measure_per_call
from .processes import run_in_processes
from .report import Table, format_duration, format_ratio

FORK = multiprocessing.get_context("fork")
STORE_NAMES = {"sqlite": "SQLite", "redis": "Redis", "postgresql": "PostgreSQL"}
SLOT_COUNT, PROCESS_COUNT, WORKERS_PER_PROCESS, JOB_SECONDS = 5, 4, 4, 0.1


@pytest.fixture
def url(shared_store):  # noqa: F811
    return shared_store


@pytest.fixture
def add_store_cell(report, url):
    store_name = STORE_NAMES[url.partition(":")[0]]
    return lambda row, text: report.add_cell(Table.SHARED_SLOTS, row, text, store_name)


def make_loop_candidate(source_line, limiter, calls, runner=None):
    loop = compile_loop(source_line, {"limiter": limiter})
    run_loop = (lambda calls: runner.run(loop(calls))) if runner else loop
    return make_candidate_without_setup(lambda: measure_per_call(run_loop, calls))


def list_calls(count, key_count=1000):
    return [(f"user{index % key_count}", 1) for index in range(count)]


def test_slot_utilization_across_processes(add_store_cell, select_size, url):
    limiter = ConcurrencyLimiter(SLOT_COUNT, store=url, name=uuid.uuid4().hex)
    duration_seconds = select_size(8, 0.5)

    def run_jobs(_):
        intervals, deadline = [], time.monotonic() + duration_seconds
        while time.monotonic() < deadline:
            with limiter:
                start = time.monotonic()
                time.sleep(JOB_SECONDS)
                intervals.append((start, time.monotonic()))
        return intervals

    def prepare():
        limiter.peek()
        return lambda: run_concurrently(run_jobs, WORKERS_PER_PROCESS)

    workers = list(itertools.chain(*run_in_processes(prepare, PROCESS_COUNT)))
    intervals = list(itertools.chain(*workers))
    changes = sorted([(start, 1) for start, _ in intervals] + [(end, -1) for _, end in intervals])
    peak_count = max(itertools.accumulate(change for _, change in changes))
    assert peak_count <= SLOT_COUNT
    end = min(intervals)[0] + duration_seconds
    busy_seconds = sum(max(min(stop, end) - start, 0) for start, stop in intervals)
    row = "4 processes, 16 workers, 5 slots, jobs of 100 ms"
    add_store_cell(f"{row}: peak holders", f"{peak_count}")
    add_store_cell(f"{row}: utilization", f"{busy_seconds / duration_seconds / SLOT_COUNT:.1%}")
    job_counts = list(map(len, workers))
    add_store_cell(f"{row}: jobs per worker", f"{min(job_counts)} to {max(job_counts)}")


def test_time_until_killed_holders_slot_is_taken(add_store_cell, select_size, url):
    lease_timeout = select_size(2, 0.5)
    limiter = ConcurrencyLimiter(1, store=url, name=uuid.uuid4().hex, lease_timeout=lease_timeout)
    is_holding = FORK.Event()

    def hold_slot():
        with limiter:
            is_holding.set()
            time.sleep(60)

    holder = FORK.Process(target=hold_slot)
    holder.start()
    assert is_holding.wait(30)
    time.sleep(lease_timeout / 2)
    holder.kill()
    killed_at = time.monotonic()
    with limiter:
        elapsed_seconds = time.monotonic() - killed_at
    holder.join()
    row = "From killing a holder to the next holder, `lease_timeout=2`"
    add_store_cell(row, format_duration(elapsed_seconds))


@pytest.mark.parametrize("key_count", [1, 10_000])
def test_many_held_leases(add_store_cell, select_size, url, key_count):
    lease_count, lease_timeout = select_size(10_000, 300), select_size(9, 3)
    options = {"store": url, "name": uuid.uuid4().hex, "lease_timeout": lease_timeout}
    limiter = ConcurrencyLimiter(lease_count, **options)
    calls = list_calls(lease_count, key_count)

    def hold_leases():
        with ExitStack() as permits:
            start = time.monotonic()
            for key, _ in calls:
                permits.enter_context(limiter.limit(key))
            acquire_seconds = (time.monotonic() - start) / lease_count
            start_cpu_seconds, hold_seconds = time.process_time(), select_size(lease_timeout, 0.1)
            time.sleep(hold_seconds)
            cpu_share = (time.process_time() - start_cpu_seconds) / hold_seconds
            thread_count = sum(each.name == "ttlimit-leases" for each in threading.enumerate())
            held_count = sum(limiter.get_usage(key)[0].used for key, _ in set(calls))
        return held_count, thread_count, acquire_seconds, cpu_share

    [(held_count, thread_count, acquire_seconds, cpu_share)] = run_in_processes(
        lambda: hold_leases, 1, timeout_seconds=280
    )
    assert (held_count, thread_count) == (lease_count, 1)
    add_store_cell(
        f"10,000 leases on {key_count:,} key(s), one thread renewing every 3 s",
        f"{cpu_share:.1%} of a core; {format_duration(acquire_seconds)} to acquire one",
    )


async def count_overtaking_permits(limiter, get_granted_count):
    """Return the most permits that others were granted while one of 10 priority calls waited."""
    counts = []
    for _ in range(10):
        await asyncio.sleep(0.13)
        granted_count = get_granted_count()
        await limiter.acquire_async(priority=1)
        counts.append(get_granted_count() - granted_count)
    return max(counts)


@pytest.mark.parametrize("is_same_process", [True, False])
def test_priority_behind_long_queue(add_store_cell, url, is_same_process):
    limiter = PacedLimiter("20/s", store=url, name=uuid.uuid4().hex)
    granted_count = FORK.RawValue("q")

    async def acquire():
        await limiter.acquire_async()
        granted_count.value += 1

    async def run_batch():
        await asyncio.gather(*(acquire() for _ in range(1000)))

    async def main():
        batch = asyncio.create_task(run_batch() if is_same_process else asyncio.sleep(0))
        while not granted_count.value:
            await asyncio.sleep(0.01)
        try:
            return await count_overtaking_permits(limiter, lambda: granted_count.value)
        finally:
            batch.cancel()

    other = FORK.Process(target=int if is_same_process else lambda: asyncio.run(run_batch()))
    other.start()
    try:
        overtaking_count = asyncio.run(main())
    finally:
        other.kill()
        other.join()
    location = "this" if is_same_process else "another"
    row = f"Most permits granted ahead of `priority=1`, behind 1,000 waiters in {location} process"
    add_store_cell(row, f"{overtaking_count}")


SLOT_BLOCKS = {
    "`with limiter`, against `threading.Semaphore`": ("with limiter: pass", "with limiter: pass"),
    "`with limiter.limit(key)`, against a dict of them": (
        "with limiter.limit(key): pass",
        "with limiter[key]: pass",
    ),
    "`async with limiter`, against `asyncio.Semaphore`": ("async with limiter: pass",) * 2,
}


@pytest.mark.parametrize("row", SLOT_BLOCKS)
def test_uncontended_slot(run_interleaved, report, select_size, runner, row):
    source_line, peer_line = SLOT_BLOCKS[row]
    calls, runner = list_calls(select_size(20_000, 10)), runner if "async" in row else None
    peer = asyncio.Semaphore(3) if runner else threading.Semaphore(3)
    peer = {key: threading.Semaphore(3) for key, _ in calls} if "key" in row else peer
    candidates = {
        TTLIMIT_NAME: make_loop_candidate(source_line, ConcurrencyLimiter(3), calls, runner),
        "semaphore": make_loop_candidate(peer_line, peer, calls, runner),
    }
    durations = run_interleaved(candidates, round_count=15)
    report.add_cell(Table.SLOTS, row, format_ratio(durations[TTLIMIT_NAME], durations["semaphore"]))


def add_relative_time_cell(report, durations, row, column):
    seconds, baseline_seconds = durations.values()
    text = f"{seconds / baseline_seconds:.2f}× ({format_duration(seconds)})"
    report.add_cell(Table.FEATURE_COST, row, text, column)


@pytest.mark.parametrize("limiter_class", [TTLLimiter, CounterLimiter])
@pytest.mark.parametrize(
    ("store_name", "method"),
    [("memory", "try_acquire"), ("memory", "decide"), ("memory", "peek"), ("Redis", "try_acquire")],
)
def test_calendar_rate(
    run_interleaved, report, select_size, redis_server, limiter_class, store_name, method
):
    store, call_count = (redis_server.url, 500) if store_name == "Redis" else ("memory://", 20_000)
    calls, candidates = list_calls(select_size(call_count, 10)), {}
    for rate in ("1000000/day in Europe/Paris", "1000000/day"):
        limiter = limiter_class(rate, store=store, name=uuid.uuid4().hex)
        assert all(limiter.try_acquire(key) for key, _ in calls[:1000])
        candidates[rate] = make_loop_candidate(f"limiter.{method}(key)", limiter, calls)
    row = f"A calendar rate: `{method}`, {store_name}"
    add_relative_time_cell(report, run_interleaved(candidates, 15), row, limiter_class.__name__)


@pytest.mark.parametrize("limiter_class", [TTLLimiter, CounterLimiter])
def test_ban_duration(run_interleaved, report, select_size, limiter_class):
    calls = list_calls(select_size(20_000, 10))
    candidates = {
        str(duration): make_loop_candidate(
            "limiter.try_acquire(key)", limiter_class("1000000/day", ban_duration=duration), calls
        )
        for duration in (3600, None)
    }
    row = "`ban_duration`: an allowed `try_acquire`, memory"
    add_relative_time_cell(report, run_interleaved(candidates, 15), row, limiter_class.__name__)


@pytest.mark.parametrize("limiter_class", [TTLLimiter, CounterLimiter])
def test_get_usage(run_interleaved, report, select_size, limiter_class):
    calls, limiter = list_calls(select_size(10_000, 10)), limiter_class("1000000/day")
    assert all(limiter.try_acquire(key) for key, _ in calls[:1000])
    candidates = {
        method: make_loop_candidate(f"limiter.{method}(key)", limiter, calls)
        for method in ("get_usage", "peek")
    }
    row = "`get_usage`, against `peek`, memory"
    add_relative_time_cell(report, run_interleaved(candidates, 15), row, limiter_class.__name__)
