"""Scaling of SQLite and Redis with keys, processes and log length, and the minimum round trip."""

import multiprocessing
import random
import socket
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from statistics import median

from tests.support.helpers import count_allowed
from ttlimit import CounterLimiter, RollingLimiter

from . import traffic
from .harness import compile_loop, make_candidate_without_setup, measure_per_call, measure_seconds
from .report import Table, format_duration, format_ratio
from .workloads import SECONDS_PER_DAY


def compile_try_acquire_loop(limiter):
    return compile_loop("limiter.try_acquire(key)", {"limiter": limiter})


def test_sqlite_with_many_keys(run_interleaved, report, select_size, tmp_path):
    def make_candidate(count):
        limiter = CounterLimiter(10**6, SECONDS_PER_DAY, store=tmp_path / f"{count}.db", name="a")
        loop = compile_try_acquire_loop(limiter)
        stored_calls, rng = traffic.make_unique_key_calls(count), random.Random(0)
        assert loop(stored_calls) == 0
        return lambda: partial(
            measure_per_call, loop, rng.choices(stored_calls, k=select_size(10_000, 99))
        )

    durations = run_interleaved(
        {
            "many": make_candidate(select_size(1_000_000, 99)),
            "few": make_candidate(select_size(1000, 9)),
        },
        round_count=7,
    )
    row = "SQLite: 1,000,000 keys stored, against 1,000"
    report.add_cell(Table.STORES, row, format_ratio(durations["many"], durations["few"]))


def test_sqlite_with_many_processes(run_interleaved, report, select_size, tmp_path):
    limiter = CounterLimiter(10**9, SECONDS_PER_DAY, store=tmp_path / "limits.db", name="a")
    calls_per_job, context = select_size(10_000, 10), multiprocessing.get_context("spawn")

    def make_candidate(pool):
        def run_four_jobs():
            allowed_counts = pool.map(count_allowed, [limiter] * 4, [calls_per_job] * 4)
            assert sum(allowed_counts) == 4 * calls_per_job

        run_four_jobs()  # starts the workers
        return make_candidate_without_setup(
            lambda: measure_seconds(run_four_jobs) / (4 * calls_per_job)
        )

    with (
        ProcessPoolExecutor(4, context) as four_process_pool,
        ProcessPoolExecutor(1, context) as one_process_pool,
    ):
        durations = run_interleaved(
            {"four": make_candidate(four_process_pool), "one": make_candidate(one_process_pool)},
            round_count=3,
        )
    row = "SQLite: 4 processes in total, against 1"
    report.add_cell(Table.STORES, row, format_ratio(durations["four"], durations["one"]))


def test_redis_sliding_log_with_high_limit(run_interleaved, report, select_size, redis_server):
    count = select_size(3000, 30)

    def flush_and_build_loop(limit):
        redis_server.client.flushall()
        return compile_try_acquire_loop(
            RollingLimiter(limit, 1, store=redis_server.url, name="log")
        )

    def prepare_long_log():
        loop = flush_and_build_loop(1_000_000)
        # These calls take about one period, which fills the log.
        assert loop(traffic.make_single_key_calls(select_size(20_000, 9))) == 0
        return partial(measure_per_call, loop, traffic.make_single_key_calls(count))

    def prepare_short_logs():
        return partial(
            measure_per_call, flush_and_build_loop(10), traffic.make_repeated_key_factory(10)(count)
        )

    durations = run_interleaved(
        {"long": prepare_long_log, "short": prepare_short_logs}, round_count=5
    )
    row = "Redis, rolling: a limit of 1,000,000 under load, against 10"
    report.add_cell(Table.STORES, row, format_ratio(durations["long"], durations["short"]))


def test_redis_ping_latency(report, select_size, redis_server):
    with socket.create_connection(("127.0.0.1", redis_server.port)) as connection:

        def send_pings():
            for _ in range(300):
                connection.sendall(b"PING\r\n")
                assert connection.recv(99) == b"+PONG\r\n"

        ping_seconds = median(measure_seconds(send_pings) for _ in range(select_size(21, 1))) / 300
    report.add_cell(Table.STORES, "Redis: `PING` on a raw socket", format_duration(ping_seconds))
