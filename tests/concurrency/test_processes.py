"""Forks, pools, restarts, kills and interrupts."""

import logging
import multiprocessing
import pickle
import random
import signal
import subprocess
import sys
import threading
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress

import pytest

from tests.support.helpers import (
    ROOT,
    SCALE,
    count_allowed,
    get_frozen_time,
    run_concurrently,
    run_in_forked_process,
    wait_for_queue_length,
)
from ttlimit import CounterLimiter, RateLimitExceeded, RollingLimiter, StoreUnavailable, TTLLimiter


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_process_pool_shares_one_quota(
    limiter_class, make_memory_limiter, shared_store, name, method
):
    limiter = make_memory_limiter("300/3650d", store=shared_store, name=name, clock=None)
    first = count_allowed(limiter, 10)
    with ProcessPoolExecutor(4, multiprocessing.get_context(method)) as pool:
        assert first + sum(pool.map(count_allowed, [limiter] * 4, [150] * 4)) == 300


def test_pickling_memory_limiter_raises(make_memory_limiter):
    with pytest.raises(TypeError, match="name="):
        pickle.dumps(make_memory_limiter(1))


def test_errors_can_be_pickled():
    error = RateLimitExceeded(CounterLimiter(0).decide())
    assert pickle.loads(pickle.dumps(error)).decision == error.decision
    assert str(pickle.loads(pickle.dumps(StoreUnavailable("down")))) == "down"


def test_fork_during_concurrent_calls_neither_deadlocks_nor_rejects(make_limiter):
    limiter, done = make_limiter("1000000000/h", clock=None), threading.Event()

    def work(index):
        if index:
            while not done.is_set():
                count_allowed(limiter, 30), limiter.decide("a"), limiter.peek()
            return None
        try:
            return [
                run_in_forked_process(
                    lambda: count_allowed(limiter, 50) + count_allowed(limiter, 50, "a")
                )
                for _ in "123"
            ]
        finally:
            done.set()

    assert run_concurrently(work, 3)[0] == [100] * 3


def test_forked_child_does_not_queue_behind_parent_threads():
    limiter = CounterLimiter("2/h", clock=get_frozen_time, store="memory://")
    limiter.try_acquire()
    waiter = threading.Thread(target=limiter.acquire, args=(None, 2))
    waiter.start()
    wait_for_queue_length(limiter, 1)
    assert run_in_forked_process(limiter.acquire)
    limiter.reset()
    waiter.join()


@pytest.mark.parametrize("parent_calls", [0, 100])
def test_forked_child_warns_once_about_inherited_limiter(make_memory_limiter, caplog, parent_calls):
    limiter = make_memory_limiter("1000/h")
    count_allowed(limiter, parent_calls)
    caplog.set_level(logging.WARNING)
    for calls in (1, 50):
        lines = run_in_forked_process(
            lambda calls=calls: count_allowed(limiter, calls) and caplog.messages
        )
        assert ["name=" in line for line in lines] == [True]
    in_grandchild = run_in_forked_process(
        lambda: run_in_forked_process(lambda: count_allowed(limiter, 1) and caplog.messages)
    )
    assert len(in_grandchild) == 1


CONSUMER_SCRIPT = """
import os, sys, ttlimit
limiter = ttlimit.RollingLimiter("1000000/h", store=sys.argv[1], name=sys.argv[2])
while limiter.try_acquire():
    os.write(1, b".")
"""


def test_counts_survive_restart_and_sigkill_during_call(shared_store, name):
    granted, run_count, rng = 0, 4 * SCALE, random.Random(0)
    for _ in range(run_count):
        command = [sys.executable, "-c", CONSUMER_SCRIPT, shared_store, name]
        with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=ROOT) as consumer:
            granted += len(consumer.stdout.read(rng.randint(1, 400)))
            consumer.kill()
            granted += len(consumer.stdout.read())
    limiter = RollingLimiter("1000000/h", store=shared_store, name=name)
    charged = 1_000_000 - limiter.peek().remaining
    assert 0 < granted <= charged <= granted + run_count


@pytest.mark.timeout(300, method="thread")  # the default method uses SIGALRM
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
@pytest.mark.parametrize("limiter_class", [TTLLimiter, RollingLimiter])
def test_keyboard_interrupt_charges_at_most_once_and_leaks_no_lock(make_limiter):
    limiter, rng = make_limiter("1000000000/h", clock=get_frozen_time), random.Random(0)
    granted, interrupt_count = count_allowed(limiter, 1), 200 * SCALE
    previous_handler = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for _ in range(interrupt_count):
            with suppress(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, 5e-4), 0.05)
                try:
                    while True:
                        granted += limiter.try_acquire() if granted % 50 else limiter.acquire()[0]
                finally:
                    signal.setitimer(signal.ITIMER_REAL, 0)
    finally:
        signal.signal(signal.SIGALRM, previous_handler)
    (remaining,) = run_concurrently(lambda _: limiter.acquire().remaining, 1)
    assert granted + 1 <= 10**9 - remaining <= granted + 1 + interrupt_count
