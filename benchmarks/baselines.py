"""Baselines: the minimal correct implementation of each design, without keys or costs."""

import threading
import time

from cachetools import TTLCache


class PlainCounter:
    """A fixed-window counter and its end time, protected by a lock."""

    def __init__(self, limit, period_seconds=1):
        self.limit, self.period_seconds = limit, period_seconds
        self.lock = threading.Lock()
        self.count = self.window_end = 0

    def try_acquire(self):
        with self.lock:
            now = time.monotonic()
            if now >= self.window_end:
                self.count, self.window_end = 0, now + self.period_seconds
            if self.count < self.limit:
                self.count += 1
                return True
            return False


class ExplicitLockCounter(PlainCounter):
    """`PlainCounter` with `acquire` and `release`, which outperform `with` on some interpreters."""

    def try_acquire(self):
        self.lock.acquire()
        try:
            now = time.monotonic()
            if now >= self.window_end:
                self.count, self.window_end = 0, now + self.period_seconds
            if self.count < self.limit:
                self.count += 1
                return True
            return False
        finally:
            self.lock.release()


class LiteralGuavaPort:
    """A line-by-line port of the Guava version: a cache of counters keyed by window index."""

    def __init__(self, limit, period_seconds=1):
        self.limit, self.period_seconds = limit, period_seconds
        self.lock = threading.Lock()
        self.cache = TTLCache(maxsize=4, ttl=2 * period_seconds)

    def try_acquire(self):
        window_index = int(time.time() // self.period_seconds)
        with self.lock:
            try:
                counter = self.cache[window_index]
            except KeyError:
                counter = self.cache[window_index] = _LockedCounter()
        return counter.increment_and_get() <= self.limit


class _LockedCounter:
    def __init__(self):
        self.lock = threading.Lock()
        self.value = 0

    def increment_and_get(self):
        with self.lock:
            self.value += 1
            return self.value


BASELINES = {
    "plain counter": PlainCounter,
    "counter with acquire()": ExplicitLockCounter,
    "literal port": LiteralGuavaPort,
}
