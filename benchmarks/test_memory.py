"""Every workload on every in-memory limiter, compared with the peers that support it."""

import time

import pytest

from tests.support.helpers import LIMITER_CLASSES
from ttlimit import Rate, TTLLimiter

from . import traffic, workloads
from .competitors import PYTHON_PEERS, RUST_PEERS, LimiterSpec
from .harness import compile_loop
from .report import Table
from .workloads import SINGLE_BUCKET_PEERS, Workload

pytestmark = pytest.mark.parametrize("limiter_class", LIMITER_CLASSES)
ALL_PEERS = PYTHON_PEERS + RUST_PEERS


@pytest.fixture
def run_workload(run_interleaved, select_size, runner, limiter_class):
    def run_workload(workload, peers, count, round_count):
        spec = LimiterSpec(limiter_class, workload.rates)
        candidates = {
            competitor.name: workloads.make_candidate(
                workload, competitor, spec, select_size(count, 40), runner
            )
            for competitor in workload.select_competitors(spec, peers)
        }
        return run_interleaved(candidates, round_count)

    return run_workload


@pytest.fixture
def report_key_results(report, limiter_class):
    def report_key_results(row, durations):
        rust_peer_names = {peer.name for peer in RUST_PEERS}
        python_durations = {
            name: seconds for name, seconds in durations.items() if name not in rust_peer_names
        }
        report.add_best_peer_cell(Table.KEYS, row, limiter_class.__name__, python_durations)
        if limiter_class is TTLLimiter:
            report.add_comparison_row(Table.TTL_KEYS, row, durations)

    return report_key_results


@pytest.mark.parametrize("row", workloads.KEY_MIXES)
def test_keys(run_workload, report_key_results, row):
    durations = run_workload(workloads.KEY_MIXES[row], ALL_PEERS, count=10_000, round_count=7)
    report_key_results(row, durations)


def test_keys_in_threads(run_workload, report_key_results):
    """`count` is large enough for every thread to be preempted, even at ttlimit's speed."""
    durations = run_workload(workloads.THREADED_WORKLOAD, ALL_PEERS, count=240_000, round_count=1)
    report_key_results("1,000 keys, 8 threads", durations)


def test_million_unique_keys(run_workload, report_key_results):
    """Take one long sample, so that it includes table growth, eviction and garbage collection."""
    workload = Workload(
        make_calls=traffic.make_unique_key_calls, excluded_peers=SINGLE_BUCKET_PEERS
    )
    durations = run_workload(workload, ALL_PEERS, count=1_000_000, round_count=1)
    report_key_results("1,000,000 keys, each once", durations)


def test_keys_with_window_rollover(run_interleaved, select_size, report_key_results, limiter_class):
    """Reuse each limiter across rounds, and start each round after all of its windows expire.

    The period is 1 s, the minimum that most peers accept.
    """
    workload = Workload(rates=(Rate(100, 1),), excluded_peers=SINGLE_BUCKET_PEERS)
    spec = LimiterSpec(limiter_class, workload.rates)
    calls = traffic.make_repeated_key_factory(3)(select_size(30_000, 30))

    def make_candidate(competitor):
        instance = competitor.build(spec)
        loop = compile_loop(
            competitor.get_source_line(workload.operation, spec), instance.global_names
        )
        sampler = workloads.make_sampler(instance, loop, calls)
        sampler()
        last_sample_at = time.monotonic()

        def take_sample():
            nonlocal last_sample_at
            seconds_per_call = sampler()
            last_sample_at = time.monotonic()
            return seconds_per_call

        def wait_for_window_expiry():
            time.sleep(max(0, last_sample_at + select_size(1, 0) - time.monotonic()))
            return take_sample

        return wait_for_window_expiry

    candidates = {
        competitor.name: make_candidate(competitor)
        for competitor in workload.select_competitors(spec, ALL_PEERS)
    }
    report_key_results("10,000 keys, window rollover", run_interleaved(candidates, round_count=3))


@pytest.mark.parametrize("row", workloads.SEVERAL_RATES)
def test_several_rates(run_workload, report, limiter_class, row):
    durations = run_workload(workloads.SEVERAL_RATES[row], PYTHON_PEERS, count=4000, round_count=5)
    report.add_best_peer_cell(Table.RATES, row, limiter_class.__name__, durations)


@pytest.mark.parametrize("row", workloads.OTHER_CALLS)
def test_other_calls(run_workload, report, limiter_class, row):
    durations = run_workload(workloads.OTHER_CALLS[row], PYTHON_PEERS, count=3000, round_count=7)
    report.add_best_peer_cell(Table.CALLS, row, limiter_class.__name__, durations)
