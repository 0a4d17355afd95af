"""`TTLLimiter` without a key: with window rollover, in a tight loop, and as a wrapper."""

import time
from collections.abc import Callable
from functools import cache, partial
from statistics import median
from typing import NamedTuple

import pytest

from ttlimit import TTLLimiter

from .baselines import BASELINES, PlainCounter
from .competitors import return_true
from .harness import TTLIMIT_NAME, compile_loop, make_candidate_without_setup, measure_per_call
from .report import Table, format_ratio
from .workloads import SECONDS_PER_DAY, make_sync_loop

LIMIT = 100
LIMITER_CLASS_BY_NAME = {TTLIMIT_NAME: TTLLimiter} | BASELINES


def compile_try_acquire_loop(limiter):
    return compile_loop("limiter.try_acquire()", {"limiter": limiter}, "_")


def compute_next_window_start(period_seconds):
    """Return a time 5% into the next window, which tolerates small offsets between clocks."""
    return (time.time() // period_seconds + 1.05) * period_seconds


def spin_until(deadline):
    while time.time() < deadline:
        pass


def wait_with_warm_caches(period_seconds):
    window_start = compute_next_window_start(period_seconds)
    spin_until(window_start)
    return window_start


@cache
def get_cache_eviction_buffer():
    return b"\1" * 64 * 2**20  # larger than the CPU caches


def wait_with_cold_caches(period_seconds):
    get_cache_eviction_buffer().find(b"\0")  # a full scan evicts the CPU caches
    window_start = compute_next_window_start(period_seconds)
    time.sleep(max(0, window_start - time.time()))
    spin_until(window_start)
    return window_start


class CacheMode(NamedTuple):
    table: Table
    wait_for_window: Callable[[float], float]
    min_period_seconds: float
    windows_per_round: int


CACHE_MODES = {
    "warm": CacheMode(
        Table.WARM, wait_with_warm_caches, min_period_seconds=0.001, windows_per_round=15
    ),
    "cold": CacheMode(
        Table.COLD, wait_with_cold_caches, min_period_seconds=0.01, windows_per_round=3
    ),
}


def measure_bursts(loop, call_count, period_seconds, cache_mode):
    """Return the median seconds for `call_count` calls at a window's start, rollover included.

    A burst is sampled only if it and the previous burst ended in the first half of their windows.
    Otherwise it may span a window boundary, or follow an idle time that steady traffic lacks.
    """
    calls, samples, previous_was_on_time = [None] * call_count, [], False
    deadline = time.monotonic() + 30
    while len(samples) < cache_mode.windows_per_round:
        assert time.monotonic() < deadline, (
            f"call_count={call_count} takes over {period_seconds / 2} s"
        )
        window_start = cache_mode.wait_for_window(period_seconds)
        start = time.perf_counter()
        rejected_count = loop(calls)
        elapsed_seconds = time.perf_counter() - start
        is_on_time = time.time() < window_start + 0.45 * period_seconds
        if is_on_time and previous_was_on_time:
            assert rejected_count == max(0, call_count - LIMIT)
            samples.append(elapsed_seconds)
        previous_was_on_time = is_on_time
    return median(samples)


@pytest.mark.parametrize("call_count", [10, 50, 150, 1000])
@pytest.mark.parametrize("cache_mode", CACHE_MODES.values(), ids=CACHE_MODES)
def test_window_rollover(benchmark, run_interleaved, report, cache_mode, call_count):
    # The period must be long enough for the slowest competitor's burst.
    period_seconds = max(cache_mode.min_period_seconds, call_count * 5e-6)
    if benchmark.disabled:
        period_seconds *= 10  # an untimed run must also pass on a slow or busy machine

    def make_candidate(limiter_class, call_count):
        # A plain counter's window starts at its first call, not at an epoch boundary. With half
        # the period it expires before the next burst, so it also rolls over once per burst.
        window_seconds = (
            period_seconds / 2 if issubclass(limiter_class, PlainCounter) else period_seconds
        )
        loop = compile_try_acquire_loop(limiter_class(LIMIT, window_seconds))
        return make_candidate_without_setup(
            partial(measure_bursts, loop, call_count, period_seconds, cache_mode)
        )

    candidates = {
        name: make_candidate(limiter_class, call_count)
        for name, limiter_class in LIMITER_CLASS_BY_NAME.items()
    }
    burst_durations = run_interleaved(
        candidates | {"no calls": make_candidate(PlainCounter, 0)}, round_count=15
    )
    timer_overhead_seconds = burst_durations.pop("no calls")
    durations = {
        name: (burst_seconds - timer_overhead_seconds) / call_count
        for name, burst_seconds in burst_durations.items()
    }
    report.add_comparison_row(cache_mode.table, f"{call_count:,} calls per window", durations)


@pytest.mark.parametrize(("row", "limit"), [("allowed", 1_000_000), ("rejected", LIMIT)])
def test_tight_loop(run_interleaved, report, select_size, row, limit):
    calls = [None] * select_size(20_000, 200)

    def prepare_sampler(limiter_class):
        loop = compile_try_acquire_loop(limiter_class(limit, SECONDS_PER_DAY))
        assert loop([None] * LIMIT) == 0
        return partial(
            measure_per_call, loop, calls, expected_rejections=max(0, LIMIT + len(calls) - limit)
        )

    candidates = {
        name: partial(prepare_sampler, limiter_class)
        for name, limiter_class in LIMITER_CLASS_BY_NAME.items()
    }
    durations = run_interleaved(candidates, round_count=41)
    report.add_comparison_row(Table.TIGHT_LOOP, row, durations)


class Wrapper(NamedTuple):
    source_line: str
    wrap: Callable
    """Converts ttlimit's or the peer's limiter to the `wrapper` of `source_line`."""
    peer: str
    peer_class_name: str


WRAPPERS = {
    "decorator": Wrapper("wrapper()", lambda limiter: limiter(return_true), "ratelimit", "limits"),
    "`async with`": Wrapper(
        "async with wrapper: pass", lambda limiter: limiter, "aiolimiter", "AsyncLimiter"
    ),
}


@pytest.mark.parametrize("row", WRAPPERS)
def test_wrappers(run_interleaved, report, select_size, runner, row):
    wrapper, calls = WRAPPERS[row], [None] * select_size(20_000, 200)
    peer_class = getattr(pytest.importorskip(wrapper.peer), wrapper.peer_class_name)

    def prepare_sampler(limiter_class):
        limiter = limiter_class(1_000_000, SECONDS_PER_DAY)
        loop = compile_loop(wrapper.source_line, {"wrapper": wrapper.wrap(limiter)}, "_")
        return partial(measure_per_call, make_sync_loop(loop, runner), calls)

    candidates = {
        TTLIMIT_NAME: partial(prepare_sampler, TTLLimiter),
        wrapper.peer: partial(prepare_sampler, peer_class),
    }
    durations = run_interleaved(candidates, round_count=21)
    result = format_ratio(durations[TTLIMIT_NAME], durations[wrapper.peer])
    report.add_cell(Table.WRAPPERS, f"{row}, against {wrapper.peer}", result)
