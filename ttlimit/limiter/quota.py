"""What a limiter shares with those that `with_rate` derives from it: its options and storage."""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable, Sequence
from math import inf
from os import PathLike
from typing import Literal, Protocol, TypedDict, get_args
from weakref import WeakSet

from ..algorithms.rate_set import AlgorithmFactory, RateSet, create_rate_set
from ..core.decision import Decision, Event, delay_decision
from ..core.errors import StoreUnavailable, format_value, log_error, log_warning
from ..core.period import US_PER_SECOND, Duration, parse_duration_option_us
from ..core.rate import ConcurrencyLimit, Rate, RateSpec
from ..core.validation import Key, validate_integer, validate_sync_callable
from ..runtime import fork, worker_detection
from ..runtime.clock import Clock, validate_clock
from ..runtime.events import EventFactory
from ..runtime.locks import ForkSafeLockMixin, synchronized
from ..runtime.manual_clock import ManualClock
from ..storage.base import Storage
from ..storage.commands import Pause, Reset, Update
from ..storage.factory import find_backend, open_backend
from ..storage.remote.backend import Backend
from .wait_queue import WaitQueueRegistry

StoreSpec = str | PathLike[str] | Backend
StorageFactory = Callable[[Clock | None, int], Storage]
"""Creates memory storage from `clock` and `max_keys`."""
OnDecision = Callable[[Event], object]
OnStoreError = Literal["raise", "local", "allow"]
ResetLog = list["Key | ResetLog"]
"""A linked list: empty until the next reset, and then that reset's key and the next node."""

WARNING_THRESHOLD_US = 60 * US_PER_SECOND
"""A longer pause or wait is logged."""
STORE_ERROR_RETRY_SECONDS = 1.0

QUOTAS: WeakSet[Quota] = WeakSet()
FAKE_TIME_HOOKS: list[Callable[[Quota], None]] = []
"""Inside `fake_time()`, each of these is called with every new quota."""


class CommonOptions(TypedDict, total=False):
    """The keyword options of every limiter."""

    store: StoreSpec | None
    name: str | None
    clock: Clock | None
    max_keys: int
    on_store_error: OnStoreError
    on_decision: OnDecision | None


class Options(CommonOptions, total=False):
    """Those of a limiter that has rates."""

    calls: RateSpec | None
    ban_duration: Duration | str | None


class Binding(Protocol):
    def update_fast_paths(self) -> None: ...


class Quota(ForkSafeLockMixin):
    def __init__(
        self,
        kind: str,
        create_algorithm: AlgorithmFactory,
        create_memory_storage: StorageFactory,
        call_rates: Sequence[Rate],
        options: Options,
    ) -> None:
        """`kind` is the algorithm's name in shared stores."""
        super().__init__()
        self.kind, self.call_rates, self._options = kind, call_rates, options
        self._create_algorithm, self._storage_factory = create_algorithm, create_memory_storage
        self.name, self.clock = options.get("name"), options.get("clock")
        validate_clock(self.clock)
        on_store_error = options.get("on_store_error", "raise")
        if on_store_error not in get_args(OnStoreError):
            raise ValueError(
                "on_store_error must be 'raise', 'local' or 'allow', "
                f"not {format_value(on_store_error)}"
            )
        self.ban_duration_us = _parse_ban_duration_us(options.get("ban_duration"))
        self.on_decision = options.get("on_decision")
        if self.on_decision is not None:
            validate_sync_callable(self.on_decision, "on_decision")
        self._max_keys = validate_integer(options.get("max_keys", 2_000_000), "max_keys", 1)
        is_private = options.get("store") is None and self.name is None
        get_backend = find_backend if FAKE_TIME_HOOKS else open_backend
        self.backend = None if is_private else get_backend(options.get("store"), self.name)

        self.wait_queues = WaitQueueRegistry()
        self.bindings: WeakSet[Binding] = WeakSet()
        self.binding_cache: Callable[..., Binding] | None = None
        self.reset_log: ResetLog | None = None
        """The log's last node, or None until a permit needs it. Each permit keeps its own."""
        self.may_be_inherited = is_private and worker_detection.is_importing_in_child()
        self._is_inherited = self.has_warned_of_inheritance = False
        self._last_long_pause: tuple[Key, float] = None, -inf
        storage = self._open_storage(on_store_error)
        storage.subscribe(self.wait_queues.on_update)
        self.set_storage(storage, self.clock)
        if is_private:
            fork.register_after_fork(self._mark_inherited)
        QUOTAS.add(self)
        for hook in FAKE_TIME_HOOKS:
            hook(self)

    def __reduce__(self) -> tuple[object, ...]:
        if self.backend is None:
            raise TypeError(
                "a limiter in memory cannot be pickled, as each copy would have its own quota: "
                "pass name= to share one"
            )
        options = self._options | {"store": self.backend}
        factories = self._create_algorithm, self._storage_factory
        return Quota, (self.kind, *factories, self.call_rates, options)

    def get_quota_id(self) -> Hashable:
        """Return a value that is equal for all quotas with the same stored usage."""
        return self if self.backend is None else (self.backend, self.kind, self.name)

    def create_rate_set(self, rates: Sequence[Rate]) -> RateSet:
        for rate in (*rates, *self.call_rates):
            if self.kind == "concurrency" and not isinstance(rate, ConcurrencyLimit):
                raise ValueError(
                    f"a concurrency limit has no period, but got '{rate}': pass a number of slots, "
                    "and add a rate with all_of(RollingLimiter(...), limiter)"
                )
            if self.kind != "concurrency" and isinstance(rate, ConcurrencyLimit):
                raise ValueError(f"rate='{rate}' has no period, so it needs a ConcurrencyLimiter")
            if rate.calendar and self._options.get("clock") in (time.monotonic, time.perf_counter):
                raise ValueError(f"rate='{rate}' needs a clock= in epoch seconds, as time.time is")
        return create_rate_set(self._create_algorithm, rates, self.call_rates)

    def create_memory_storage(self, clock: Clock | None) -> Storage:
        return self._storage_factory(clock, self._max_keys)

    def _open_storage(self, on_store_error: OnStoreError) -> Storage:
        if self.backend is None:
            return self.create_memory_storage(self.clock)
        from ..storage.remote.storage import RemoteStorage
        from ..storage.wrappers.rejection_cache import RejectionCache

        remote = RemoteStorage(self.backend, self.kind, str(self.name), self.clock)
        # The cache expires in real time, and would hide a slot that another process has released.
        is_cached = not self.clock and self.kind != "concurrency"
        storage: Storage = RejectionCache(remote) if is_cached else remote
        if self.kind == "concurrency":
            from ..storage.wrappers.lease_renewal import LeaseRenewal

            storage = renewal = LeaseRenewal(storage, str(self.name), self.clock)
            remote.on_release_error = renewal.on_release_error
        if on_store_error == "raise":
            return storage
        from ..storage.wrappers.outage_fallback import AllowFallback, LocalFallback

        if on_store_error == "allow":
            return AllowFallback(storage, str(self.name))
        fallback = LocalFallback(storage, str(self.name), self.create_memory_storage(self.clock))
        remote.on_update_error = fallback.on_update_error
        return fallback

    @synchronized
    def set_storage(self, storage: Storage, clock: Clock | None) -> None:
        """Use `storage`, which runs on `clock`, from now on."""
        self.storage, self.clock = storage, clock
        self.wait_queues.manual_clock = clock if isinstance(clock, ManualClock) else None
        self._update_bindings()

    @synchronized
    def add_binding(self, binding: Binding) -> None:
        self.bindings.add(binding)
        binding.update_fast_paths()

    def subscribe_to_resets(self, callback: Callable[[Key], None]) -> None:
        """Call `callback` after each reset that this process makes in the current storage."""

        def on_update(key: Key, command: Update) -> None:
            if isinstance(command, Reset):
                callback(key)

        self.start_reset_log()  # a reset's fast path notifies no listener
        self.storage.subscribe(on_update)

    def _update_bindings(self) -> None:
        for binding in self.bindings:
            binding.update_fast_paths()

    def _mark_inherited(self) -> None:
        self.may_be_inherited = self._is_inherited = True
        self.has_warned_of_inheritance = False
        self._update_bindings()

    @synchronized
    def check_inheritance(self, can_wait: bool) -> None:
        """Raise or warn if this is a worker's copy of another process's limiter.

        A call that waits is meant to keep to a limit, which copies would multiply. One that does
        not may be shedding load in each worker, so it only logs a warning.
        """
        if not self._is_inherited:
            is_worker = worker_detection.is_pool_worker()
            self.may_be_inherited, self._is_inherited = is_worker is not False, is_worker is True
            self._update_bindings()
        if self._is_inherited and can_wait:
            raise RuntimeError(worker_detection.INHERITED_LIMITER_MESSAGE)
        if self._is_inherited and not self.has_warned_of_inheritance:
            self.has_warned_of_inheritance = True
            self._update_bindings()
            log_warning(worker_detection.INHERITED_LIMITER_MESSAGE)

    def emit_event(self, key: Key, cost: int, decision: Decision, waited_us: int = 0) -> None:
        if self.on_decision:
            try:
                waited = max(waited_us, 0) / US_PER_SECOND
                self.on_decision(Event(self.name, key, int(cost), decision, waited))
            except Exception:
                log_error("on_decision raised an exception, which is ignored")

    def emit_store_error(self, key: Key, cost: int, rate_set: RateSet, waited_us: int = 0) -> None:
        """Report a call that is about to raise `StoreUnavailable`."""
        first, seconds = rate_set.algorithms[0], STORE_ERROR_RETRY_SECONDS
        decision = Decision(False, first.reported_limit, 0, seconds, 0.0, first.rate, "store_error")
        self.emit_event(key, cost, decision, waited_us)

    async def apply_ban(
        self, event_factory: EventFactory, key: Key, decision: Decision
    ) -> Decision:
        """Pause `key` if a rate has rejected a call that does not wait. Return its decision."""
        is_rate_limited = not decision.allowed and decision.reason in ("rate", "store_error")
        if not (self.ban_duration_us and is_rate_limited and decision.retry_after < inf):
            return decision
        try:
            await self.storage.execute(event_factory, key, Pause(self.ban_duration_us))
        except StoreUnavailable:  # the call is still rejected, and the next rejection bans it
            return decision
        return delay_decision(decision, self.ban_duration_us / US_PER_SECOND, decision.reason)

    @synchronized
    def is_new_long_pause(self, key: Key, duration_us: int) -> bool:
        """Many callers often report the same pause at once, and one warning is enough."""
        end_us = self.wait_queues.get_time_us() + duration_us
        last_key, last_end_us = self._last_long_pause
        if key == last_key and abs(end_us - last_end_us) <= WARNING_THRESHOLD_US:
            return False
        self._last_long_pause = key, end_us
        return True

    @synchronized
    def append_reset(self, key: Key) -> None:
        node, self.reset_log = self.reset_log, []
        if node is not None:
            node += key, self.reset_log

    @synchronized
    def start_reset_log(self) -> ResetLog:
        if self.reset_log is None:
            self.reset_log = []
        return self.reset_log


def _parse_ban_duration_us(ban_duration: object) -> int:
    if ban_duration is None:
        return 0
    if duration_us := parse_duration_option_us(ban_duration, "ban_duration"):
        return duration_us
    raise ValueError(f"ban_duration must be above 0, or None, not {format_value(ban_duration)}")
