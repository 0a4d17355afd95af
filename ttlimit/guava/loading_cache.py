"""Guava's `LoadingCache`: a `cachetools.TTLCache` behind a lock, filled by a loader."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Hashable
from contextlib import suppress
from math import inf
from typing import Generic, TypeVar

from cachetools import Cache, TTLCache

from ..core.errors import format_value
from ..core.period import US_PER_SECOND, Duration, parse_duration_us
from ..core.validation import validate_integer
from ..runtime import fork
from ..runtime.clock import Clock
from ..runtime.events import ThreadEvent, run_sync
from ..runtime.locks import synchronized

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class _NotifyingTTLCache(TTLCache[K, V]):
    """Collects the entries that it removes, so that the listener can run outside the lock."""

    def __init__(self, maxsize: int, ttl: float, clock: Clock, removed: list[tuple[K, V]]) -> None:
        super().__init__(maxsize, ttl, clock)
        self._removed = removed

    def expire(self, time: float | None = None) -> list[tuple[K, V]]:
        expired = TTLCache.expire(self, time)
        self._removed += expired
        return expired

    def popitem(self) -> tuple[K, V]:
        evicted = super().popitem()
        self._removed.append(evicted)
        return evicted


class _PendingLoad(Generic[V]):
    """One run of the loader. Every thread that requests the key meanwhile gets its outcome."""

    value: V
    error: BaseException | None = None
    is_done = False
    waiters: tuple[ThreadEvent, ...] = ()

    def __init__(self) -> None:
        self.thread_id = threading.get_ident()


class LoadingCache(Generic[K, V]):
    """Loads a missing key once, however many threads request it, and keeps it for `ttl` seconds.

    A failed load is not cached. Beyond `maxsize` entries, the least recently used is evicted.
    `on_removal(key, value)` is called for each entry that expires, is evicted or is invalidated.
    """

    def __init__(
        self,
        loader: Callable[[K], V],
        ttl: Duration = 2,
        maxsize: int = 1024,
        clock: Clock = time.monotonic,
        on_removal: Callable[[K, V], object] | None = None,
    ) -> None:
        for name, value in [("loader", loader), ("clock", clock), ("on_removal", on_removal or id)]:
            if not callable(value):
                raise TypeError(f"{name} must be a function, not {format_value(value)}")
        self._loader, self._on_removal, self._clock = loader, on_removal, clock
        self._maxsize = validate_integer(maxsize, "maxsize", 1)
        self._ttl_seconds = parse_duration_us(ttl, "ttl") / US_PER_SECOND
        self._removed: list[tuple[K, V]] = []
        self._entries = self._create_entries()
        self._loads: dict[K, _PendingLoad[V]] = {}
        self.lock = threading.RLock()  # TTLCache is not thread-safe, even for reads
        fork.register_after_fork(self._recover_from_fork)

    def _create_entries(self) -> TTLCache[K, V]:
        if self._on_removal is None:
            return TTLCache(self._maxsize, self._ttl_seconds, self._clock)
        return _NotifyingTTLCache(self._maxsize, self._ttl_seconds, self._clock, self._removed)

    def _recover_from_fork(self) -> None:
        was_locked = not self.lock.acquire(blocking=False)
        self.lock, self._loads = threading.RLock(), {}
        if was_locked:  # by a thread of the parent, which may have left an update incomplete
            self._clear_entries()

    def get(self, key: K) -> V:
        """Return the cached value, loading it first if necessary. A load blocks no other key."""
        own_load: _PendingLoad[V] = _PendingLoad()
        try:
            load = self._find_or_start_load(key, own_load)
            if load is not own_load:
                return self._wait_for_load(key, load)
            if not own_load.is_done:
                own_load.value = self._loader(key)
                self._store_entry(key, own_load.value)
        except BaseException as error:
            own_load.error = error
            raise
        finally:
            if self._loads.get(key) is own_load:
                del self._loads[key]
            own_load.is_done = True
            for waiter in own_load.waiters:
                waiter.set()
        self._notify_removals()
        return own_load.value

    @synchronized
    def _find_or_start_load(self, key: K, own_load: _PendingLoad[V]) -> _PendingLoad[V]:
        """On a cache hit, return `own_load` completed with the value."""
        with suppress(KeyError):
            own_load.value, own_load.is_done = self._entries[key], True
            return own_load
        return self._loads.setdefault(key, own_load)

    @synchronized
    def _store_entry(self, key: K, value: V) -> None:
        self._entries[key] = value

    def _wait_for_load(self, key: K, load: _PendingLoad[V]) -> V:
        if load.thread_id == threading.get_ident():
            raise RecursionError(f"the loader of key={format_value(key)} requested the same key")
        waiter = ThreadEvent()
        self._add_waiter(load, waiter)
        while not load.is_done:
            run_sync(waiter.wait(inf))
        if load.error is None:
            return load.value
        if isinstance(load.error, Exception):
            raise load.error
        return self.get(key)  # the loader's thread was interrupted, so the load did not fail

    @synchronized
    def _add_waiter(self, load: _PendingLoad[V], waiter: ThreadEvent) -> None:
        load.waiters += (waiter,)

    def invalidate_all(self) -> None:
        """Remove every entry."""
        self._clear_entries()
        self._notify_removals()

    @synchronized
    def _clear_entries(self) -> None:
        old, self._entries = self._entries, self._create_entries()
        # The base class's methods include entries that have expired.
        self._removed += [(key, Cache.__getitem__(old, key)) for key in Cache.__iter__(old)]

    def clean_up(self) -> None:
        """Remove the expired entries now. Otherwise they are removed by later writes."""
        len(self)

    def __len__(self) -> int:
        entry_count = self._count_entries()
        self._notify_removals()
        return entry_count

    @synchronized
    def _count_entries(self) -> int:
        return len(self._entries)

    def _notify_removals(self) -> None:
        while self._removed:
            try:
                key, value = self._removed.pop(0)
            except IndexError:  # another thread took the last one
                return
            if self._on_removal:
                self._on_removal(key, value)
