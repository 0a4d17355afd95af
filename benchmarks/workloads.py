"""The workloads shared by all limiters and stores, and the candidates that execute them."""

import asyncio
import inspect
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from tests.support.helpers import run_concurrently
from ttlimit import Rate

from . import traffic
from .competitors import PYRATE, TTLIMIT
from .harness import compile_loop, measure_per_call

SECONDS_PER_DAY = 86_400
HIGH_RATE = (Rate(1_000_000, SECONDS_PER_DAY),)
LOW_RATE = (Rate(10, SECONDS_PER_DAY),)
TWO_RATES = (*HIGH_RATE, Rate(1_500_000, 2 * SECONDS_PER_DAY))
THREE_RATES = (*TWO_RATES, Rate(2_000_000, 7 * SECONDS_PER_DAY))


class Workload(NamedTuple):
    operation: str = "try_acquire"
    rates: tuple[Rate, ...] = HIGH_RATE
    make_calls: Callable[[int], list] = traffic.make_single_key_calls
    make_setup_calls: Callable[[int], list] = lambda count: []
    """Receives the same count as `make_calls`. Its calls go to `try_acquire`, untimed."""
    worker_count: int = 1
    """The number of tasks if `operation` is asynchronous, and of threads otherwise."""
    paused_keys: tuple[str, ...] = ()
    """Paused in ttlimit only, since no peer supports pausing."""
    peer_operation: str | None = None
    """The peers' equivalent of `operation`, if it differs."""
    excluded_peers: tuple[str, ...] = ()
    """Names of the peers that support `operation` but not this workload."""

    def get_operation(self, competitor):
        return self.operation if competitor is TTLIMIT else self.peer_operation or self.operation

    def select_competitors(self, spec, peers):
        """Return ttlimit and the `peers` that support this workload on `spec`."""
        return [TTLIMIT] + [
            peer
            for peer in peers
            if peer.supports(spec) and self.get_operation(peer) in peer.source_lines
            if peer.name not in self.excluded_peers
        ]


def make_task_workload(task_count):
    return Workload("try_acquire_async", worker_count=task_count)


def make_thread_workload(thread_count):
    return Workload("try_acquire in threads", worker_count=thread_count)


SINGLE_BUCKET_PEERS = (PYRATE.name,)

KEY_MIXES = {
    "one key, limit of 1,000,000": Workload(),
    "1,000 keys, skewed": Workload(make_calls=traffic.make_skewed_calls),
    "mostly new keys": Workload(make_calls=traffic.make_mostly_unique_key_calls),
    "limit of 10, all allowed": Workload(
        rates=LOW_RATE,
        make_calls=traffic.make_repeated_key_factory(10),
        excluded_peers=SINGLE_BUCKET_PEERS,
    ),
    "limit of 10, half rejected": Workload(
        rates=LOW_RATE,
        make_calls=traffic.make_repeated_key_factory(20),
        excluded_peers=SINGLE_BUCKET_PEERS,
    ),
    "one key, rejected": Workload(
        rates=LOW_RATE, make_setup_calls=lambda count: traffic.make_single_key_calls(10)
    ),
    "1,000 keys, mixed costs": Workload(
        "try_acquire with a cost", make_calls=traffic.make_mixed_cost_calls
    ),
    "1,000 keys, one other key paused": Workload(
        make_calls=traffic.make_skewed_calls, paused_keys=("paused",)
    ),
}
THREADED_WORKLOAD = Workload(
    "try_acquire in threads", make_calls=traffic.make_skewed_calls, worker_count=8
)
SEVERAL_RATES = {
    "2 rates, one key": Workload(rates=TWO_RATES),
    "2 rates, 1,000 keys": Workload(rates=TWO_RATES, make_calls=traffic.make_skewed_calls),
    "3 rates, one key": Workload(rates=THREE_RATES),
    "3 rates, 1,000 keys": Workload(rates=THREE_RATES, make_calls=traffic.make_skewed_calls),
    "3 rates, one key, async": Workload("try_acquire_async", THREE_RATES),
}
OTHER_CALLS = {
    "`decide`": Workload("decide"),
    "`acquire`": Workload("acquire"),
    "decorator": Workload("decorator"),
    "`with limiter`": Workload("with"),
    "`with limiter.limit(key)`": Workload("with limit(key)"),
    "`with` and cost settlement": Workload("settle"),
    "`throttle`": Workload("throttle"),
    "`try_acquire_async`": Workload("try_acquire_async"),
    "`decide_async`": Workload("decide_async"),
    "`acquire_async`": Workload("acquire_async"),
    "`async with limiter`": Workload("async with"),
    "`peek` at a key in use": Workload(
        "peek", make_setup_calls=lambda count: traffic.make_single_key_calls(10)
    ),
    "`reset` of a key in use": Workload(
        "reset",
        make_calls=traffic.make_unique_key_calls,
        make_setup_calls=traffic.make_unique_key_calls,
    ),
    "`pause`": Workload("pause"),
    "`with_rate(...).try_acquire`": Workload("with_rate", peer_operation="try_acquire"),
}


def make_candidate(workload, competitor, spec, count, runner):
    """Return a candidate that builds a new limiter in each round and times `count` calls."""
    setup_calls, calls = workload.make_setup_calls(count), workload.make_calls(count)
    expected_rejections = _count_expected_rejections(
        setup_calls + calls, min(rate.limit for rate in spec.rates)
    )

    def prepare_sampler():
        instance = competitor.build(spec)
        source_line = competitor.get_source_line(workload.get_operation(competitor), spec)
        loop = distribute_calls(
            compile_loop(source_line, instance.global_names), workload.worker_count, runner
        )
        if setup_calls:
            setup_loop = compile_loop(
                competitor.get_source_line("try_acquire", spec), instance.global_names
            )
            assert setup_loop(setup_calls) == 0
        else:
            warm_up_calls = [("warm-up", 1)] * 4 * workload.worker_count
            assert loop(warm_up_calls) == 0  # fills connection pools and loads scripts
        if competitor is TTLIMIT:
            for key in workload.paused_keys:
                instance.global_names["limiter"].pause(3600, key)
        return make_sampler(instance, loop, calls, expected_rejections)

    return prepare_sampler


def make_sampler(instance, loop, calls, expected_rejections=0):
    def take_sample():
        seconds_per_call = measure_per_call(loop, calls, expected_rejections)
        instance.stop_background_work()
        return seconds_per_call

    return take_sample


def make_sync_loop(loop, runner):
    """Return `loop` as a synchronous function. A coroutine function is run on `runner`."""
    if inspect.iscoroutinefunction(loop):
        return lambda calls: runner.run(loop(calls))
    return loop


def distribute_calls(loop, worker_count, runner):
    """Return a synchronous loop that partitions its calls among `worker_count` tasks or threads."""

    async def run_in_tasks(calls):
        loops = (loop(calls[index::worker_count]) for index in range(worker_count))
        return sum(await asyncio.gather(*loops))

    def run_in_threads(calls):
        return sum(run_concurrently(lambda index: loop(calls[index::worker_count]), worker_count))

    if worker_count == 1:
        return make_sync_loop(loop, runner)
    if inspect.iscoroutinefunction(loop):
        return make_sync_loop(run_in_tasks, runner)
    return run_in_threads


def _count_expected_rejections(calls, limit):
    """Return the number of `calls` that an exact limiter rejects within one window."""
    usage_by_key, rejected_count = Counter(), 0
    for key, cost in calls:
        if usage_by_key[key] + cost > limit:
            rejected_count += 1
        else:
            usage_by_key[key] += cost
    return rejected_count
