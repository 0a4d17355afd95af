"""Redis compared with the peers, from 1 to 64 callers, on loopback and with network latency."""

import pytest

from tests.support.helpers import LIMITER_CLASSES

from . import workloads
from .competitors import PYRATE, PYTHON_PEERS, LimiterSpec
from .report import Table
from .workloads import Workload, make_task_workload, make_thread_workload

LOOPBACK_WORKLOADS = {
    "1 task": make_task_workload(1),
    "8 tasks": make_task_workload(8),
    "64 tasks": make_task_workload(64),
    "1 thread": Workload(),
    "8 threads": make_thread_workload(8),
    "32 threads": make_thread_workload(32),
    "1 thread, 3 rates": workloads.SEVERAL_RATES["3 rates, one key"],
    "1 thread, rejected": workloads.KEY_MIXES["one key, rejected"],
}
LATENCY_WORKLOADS = {
    "8 tasks": make_task_workload(8),
    "64 tasks": make_task_workload(64),
    "32 threads": make_thread_workload(32),
}
ROUND_TRIP_MS = 5


@pytest.fixture
def run_workload(run_interleaved, runner, redis_server):
    def run_workload(workload, spec, count, round_count):
        def make_candidate(competitor):
            prepare_sampler = workloads.make_candidate(workload, competitor, spec, count, runner)

            def flush_and_prepare_sampler():
                redis_server.client.flushall()
                return prepare_sampler()

            return flush_and_prepare_sampler

        competitors = workload.select_competitors(spec, PYTHON_PEERS)
        return run_interleaved(
            {competitor.name: make_candidate(competitor) for competitor in competitors}, round_count
        )

    return run_workload


@pytest.mark.parametrize("limiter_class", LIMITER_CLASSES)
@pytest.mark.parametrize("row", LOOPBACK_WORKLOADS)
def test_on_loopback(run_workload, report, select_size, redis_server, row, limiter_class):
    workload = LOOPBACK_WORKLOADS[row]
    count = select_size(max(500, 50 * workload.worker_count), workload.worker_count)
    durations = run_workload(
        workload, LimiterSpec(limiter_class, workload.rates, redis_server.url), count, round_count=5
    )
    report.add_best_peer_cell(Table.REDIS, row, limiter_class.__name__, durations)


@pytest.mark.parametrize("limiter_class", LIMITER_CLASSES)
@pytest.mark.parametrize("row", LATENCY_WORKLOADS)
def test_with_network_latency(
    run_workload, report, select_size, make_delayed_redis_url, row, limiter_class
):
    # pyrate-limiter serializes round trips under a lock: it is the slowest, and prolongs the run.
    workload = LATENCY_WORKLOADS[row]._replace(excluded_peers=(PYRATE.name,))
    spec = LimiterSpec(limiter_class, workload.rates, make_delayed_redis_url(ROUND_TRIP_MS))
    durations = run_workload(
        workload, spec, select_size(15, 1) * workload.worker_count, round_count=3
    )
    report.add_best_peer_cell(
        Table.REDIS, f"{row}, {ROUND_TRIP_MS} ms round trip", limiter_class.__name__, durations
    )
