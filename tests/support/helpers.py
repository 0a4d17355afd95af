import multiprocessing
import os
import re
import subprocess
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path

from ttlimit import CounterLimiter, PacedLimiter, RollingLimiter, StoreUnavailable, TTLLimiter

from .internals import get_queue_length
from .servers import wait_until

ROOT = Path(__file__).parents[2]
LIMITER_CLASSES = [TTLLimiter, CounterLimiter, RollingLimiter, PacedLimiter]
FULL_BURST_OPTIONS = {
    TTLLimiter: {},
    CounterLimiter: {},
    RollingLimiter: {"margin": 0},
    PacedLimiter: {"burst": "full", "margin": 0},
}
"""The options with which each class allows its whole current limit at once, with no margin."""
START_SECONDS = 1_800_057_600  # midnight UTC
SCALE = int(os.environ.get("TTLIMIT_TEST_SCALE", "1"))
"""Multiplier for the iteration counts of the seeded tests and the soak test."""


def get_frozen_time():
    """A constant clock: waiters block in real time, and no usage expires."""
    return START_SECONDS


def count_allowed(limiter, calls, key=None, cost=1):
    return sum(limiter.try_acquire(key, cost) for _ in range(calls))


def call_ignoring_store_error(call):
    """Return `[call()]`, or None if it raises StoreUnavailable."""
    with suppress(StoreUnavailable):
        return [call()]


def parse_acl_rules(error):
    return re.search("ACL must allow '(.*?)'", str(error))[1].split()


def count_max_per_window(timestamps, period=1):
    """Return the maximum number of `timestamps` in any sliding window of `period` seconds."""
    return max(
        sum(0 <= round(timestamp - start, 6) < period for timestamp in timestamps)
        for start in timestamps
    )


def run_python(*args, **options):
    """Run Python with `args`, assert exit status 0, and return its stdout."""
    command = [sys.executable, *map(str, args)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


async def enter(block):
    async with block:
        pass


def has_queue_length(limiter, count, key=None):
    return get_queue_length(limiter, key) == count


def wait_for_queue_length(limiter, count, key=None):
    wait_until(lambda: has_queue_length(limiter, count, key))


@contextmanager
def force_thread_switches():
    """Make threads switch between any two lines; otherwise the GIL hides most races."""

    def trace(frame, event, arg):
        return trace

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    threading.settrace(trace)
    try:
        yield
    finally:
        threading.settrace(None)
        sys.setswitchinterval(interval)


def run_concurrently(function, threads=8):
    barrier = threading.Barrier(threads)

    def run(index):
        barrier.wait()
        return function(index)

    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(run, range(threads)))


def run_in_forked_process(function):
    """Call `function` in a forked child process and return its result."""
    fork = multiprocessing.get_context("fork")
    receiver, sender = fork.Pipe(duplex=False)
    child = fork.Process(target=lambda: sender.send(function()))
    child.start()
    sender.close()
    try:
        assert receiver.poll(20), "the child process returned no result within 20 s"
        return receiver.recv()
    finally:
        child.kill()
        child.join()


def fetch(port, path, method="GET", **headers):
    """Send one HTTP request with `path` unnormalized. Return the response, with its `body`."""
    with closing(HTTPConnection("127.0.0.1", port, timeout=20)) as connection:
        connection.request(method, path, headers=headers)
        response = connection.getresponse()
        response.body = response.read()
        return response


def run_in_thread(function, *args, **kwargs):
    """Return the future of a call on a daemon thread, so that a failed test does not hang."""
    future = Future()

    def run():
        try:
            future.set_result(function(*args, **kwargs))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def interleave_at_line(first, second, step, is_blocked=bool):
    """Suspend `first` after `step` executed lines of ttlimit, and run `second` meanwhile.

    Return both futures. The second is None if `first` returns, or `is_blocked()`, before then.
    """
    package_directory, finished_event = str(ROOT / "ttlimit"), threading.Event()
    second_futures, line_count = [], 0

    def trace(frame, event, arg):
        nonlocal line_count
        if finished_event.is_set() or not frame.f_code.co_filename.startswith(package_directory):
            return None
        line_count += event == "line"
        if line_count > step:
            second_futures.append(run_in_thread(second))
            wait(second_futures, 0.002)  # it cannot finish if `first` holds a lock that it needs
            finished_event.set()
        return trace

    def run_traced():
        sys.settrace(trace)
        try:
            return first()
        finally:
            finished_event.set()

    future = run_in_thread(run_traced)
    while not finished_event.wait(0.005):
        if line_count <= step and is_blocked():
            finished_event.set()
    return future, second_futures[0] if second_futures else None
