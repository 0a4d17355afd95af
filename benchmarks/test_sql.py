"""SQLite and PostgreSQL compared with pyrate-limiter, the only peer that supports them."""

import time
import uuid

import pytest

from tests.support.helpers import LIMITER_CLASSES
from ttlimit import Rate

from . import traffic, workloads
from .competitors import PYRATE, TTLIMIT, LimiterSpec
from .harness import TTLIMIT_NAME, compile_loop, make_candidate_without_setup
from .processes import run_in_processes
from .report import Table, format_ratio
from .workloads import SECONDS_PER_DAY, Workload, make_task_workload, make_thread_workload

SQLITE_WORKLOADS = {
    "1 thread": Workload(),
    "1 thread, 1,000 keys": workloads.KEY_MIXES["1,000 keys, skewed"],
    "8 threads": make_thread_workload(8),
    "1 task": make_task_workload(1),
    "64 tasks": make_task_workload(64),
}
POSTGRES_PROCESS_COUNTS = {"1 process": 1, "4 processes": 4}


@pytest.mark.parametrize("limiter_class", LIMITER_CLASSES)
@pytest.mark.parametrize("row", SQLITE_WORKLOADS)
def test_sqlite(run_interleaved, report, select_size, runner, tmp_path, row, limiter_class):
    workload = SQLITE_WORKLOADS[row]
    spec = LimiterSpec(limiter_class, workload.rates, f"sqlite:///{tmp_path}/limits.db")

    def make_candidate(workload, competitor, count):
        return workloads.make_candidate(workload, competitor, spec, select_size(count, 8), runner)

    # pyrate-limiter slows as its log grows, so a short sample favors it. So does a single task:
    # its calls block the event loop, and are sequential with any number of tasks.
    peer_workload = make_task_workload(1) if workload.operation == "try_acquire_async" else workload
    candidates = {
        TTLIMIT_NAME: make_candidate(workload, TTLIMIT, 1920),
        PYRATE.name: make_candidate(peer_workload, PYRATE, 80),
    }
    durations = run_interleaved(candidates, round_count=3)
    result = format_ratio(durations[TTLIMIT_NAME], durations[PYRATE.name])
    report.add_cell(Table.SQL, f"SQLite, {row}", result, limiter_class.__name__)


def measure_quota_exhaustion(competitor, limiter_class, url, process_count, permits_per_process):
    """Return the seconds per permit. Exactly `limit` calls must be allowed."""
    limit = process_count * (1 + permits_per_process)
    spec = LimiterSpec(limiter_class, (Rate(limit, SECONDS_PER_DAY),), url, name=uuid.uuid4().hex)

    def build_loop(operation):
        return compile_loop(
            competitor.get_source_line(operation, spec), competitor.build(spec).global_names
        )

    def prepare_acquisition():
        loop = build_loop("try_acquire in processes")
        calls = traffic.make_single_key_calls(permits_per_process)
        assert loop(traffic.make_single_key_calls(1)) == 0  # connects

        def acquire_permits():
            start = time.monotonic()
            assert loop(calls) == 0, f"a call within limit={limit} was rejected"
            return start, time.monotonic()

        return acquire_permits

    def prepare_excess_call():
        return lambda: build_loop("try_acquire")(traffic.make_single_key_calls(1))

    intervals = run_in_processes(prepare_acquisition, process_count)
    assert run_in_processes(prepare_excess_call, 1) == [1], f"limit={limit} was exceeded"
    start_times, end_times = zip(*intervals)
    elapsed_seconds = max(end_times) - min(start_times)
    return elapsed_seconds / (process_count * permits_per_process)


@pytest.mark.parametrize("limiter_class", LIMITER_CLASSES)
@pytest.mark.parametrize("row", POSTGRES_PROCESS_COUNTS)
def test_postgres(run_interleaved, report, select_size, postgres_server, row, limiter_class):
    for module in ("pyrate_limiter", "psycopg_pool"):
        pytest.importorskip(module)  # a forked process cannot skip the test
    process_count = POSTGRES_PROCESS_COUNTS[row]
    permits_per_process = select_size(240, 8) // process_count

    def make_candidate(competitor):
        return make_candidate_without_setup(
            lambda: measure_quota_exhaustion(
                competitor, limiter_class, postgres_server.url, process_count, permits_per_process
            )
        )

    durations = run_interleaved(
        {competitor.name: make_candidate(competitor) for competitor in (TTLIMIT, PYRATE)},
        round_count=3,
    )
    result = format_ratio(durations[TTLIMIT_NAME], durations[PYRATE.name])
    report.add_cell(Table.SQL, f"PostgreSQL, {row}", result, limiter_class.__name__)
