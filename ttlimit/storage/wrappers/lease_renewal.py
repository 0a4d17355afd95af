"""Keeps this process's leases in a shared store from expiring while their holders run."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from functools import partial
from math import inf
from time import monotonic
from weakref import WeakValueDictionary

from ...algorithms.rate_set import RateSet
from ...core.errors import StoreUnavailable, format_value, log_error, log_warning
from ...core.period import US_PER_SECOND
from ...core.validation import Key
from ...runtime.clock import Clock, make_monotonic_clock
from ...runtime.events import EventFactory, ThreadEvent, run_sync
from ...runtime.fork import ProcessLocal
from ...runtime.locks import synchronized
from ..base import Storage, StorageWrapper
from ..commands import EMPTY_RESULT, Acquire, AcquireResult, Adjust, Command, Renew, Reset, Update

RENEWALS_PER_TIMEOUT = 3
RETRIES_PER_TIMEOUT = 10
RELEASE_RETRY_SECONDS = 0.25
MAX_KEYS_IN_FLIGHT = 128
"""Renewals are sent in batches of this many keys, so that other commands get in between."""


class Lease:
    """Takes the storage's place in a reservation, to see its release.

    If the reservation is garbage collected without one, renewal stops and the lease expires.
    """

    __slots__ = (
        "__weakref__",
        "_owner",
        "holder_states",
        "is_reset",
        "key",
        "lease_id",
        "renewed_at_us",
    )

    def __init__(self, owner: LeaseRenewal, key: Key, lease_id: int, renewed_at_us: int) -> None:
        self._owner, self.key, self.lease_id = owner, key, lease_id
        self.holder_states: list[_RenewalState] = []
        """The state of the process that holds it, or empty once it is released or lost."""
        self.is_reset = False
        """Whether its own limiter has sent a reset for `key`, so that its loss is expected."""
        self.renewed_at_us = renewed_at_us
        """When the last command that set its expiry time was sent."""

    async def execute(
        self, event_factory: EventFactory, key: Key, command: Update, timeout_seconds: float = inf
    ) -> AcquireResult:
        if not self._owner.end_lease(self):
            return EMPTY_RESULT
        return await self._owner.inner.execute(event_factory, key, command, timeout_seconds)

    def submit(self, key: Key, command: Update) -> None:
        if self._owner.end_lease(self):
            self._owner.inner.submit(key, command)

    def get_age_us(self, timestamp_us: int) -> float:
        return inf


class _RenewalState:
    """A forked child starts with an empty one, so it neither renews nor releases its parent's."""

    def __init__(self) -> None:
        self.leases: WeakValueDictionary[int, Lease] = WeakValueDictionary()
        self.unsent_groups: list[tuple[Key, list[Lease]]] = []
        self.failed_releases: list[tuple[Key, Adjust]] = []
        self.keys_in_flight: set[Key] = set()
        self.next_round_at_seconds = inf
        """Infinite while no round of renewals is scheduled or running."""

    def add_lease(self, lease: Lease) -> None:
        self.leases[id(lease)] = lease
        lease.holder_states.append(self)

    def remove_lease(self, lease: Lease) -> bool:
        """Return True once, and only in the process that added `lease`.

        `leases` cannot decide that: the cyclic garbage collector clears weak references before it
        closes the generator that releases the lease.
        """
        try:
            lease.holder_states.remove(self)  # atomic, because a release and a loss may race
        except ValueError:
            return False
        self.leases.pop(id(lease), None)
        return True

    def list_leases(self) -> list[Lease]:
        return [lease for reference in self.leases.valuerefs() if (lease := reference())]

    def mark_reset(self, key: Key) -> list[Lease]:
        """Set `is_reset` on the leases of `key`, and return them."""
        leases = [lease for lease in self.list_leases() if lease.key == key]
        for lease in leases:
            lease.is_reset = True
        return leases


class LeaseRenewal(StorageWrapper):
    """Renews all of one quota's leases in rounds, with one command for each key."""

    _rate_set: RateSet

    def __init__(self, inner: Storage, name: str, clock: Clock | None) -> None:
        super().__init__(inner)
        self._name, self._clock_ns = name, make_monotonic_clock(clock).read_ns
        self._state = ProcessLocal(_RenewalState)

    async def execute(
        self, event_factory: EventFactory, key: Key, command: Command, timeout_seconds: float = inf
    ) -> AcquireResult:
        state, sent_at_us = self._state.get(), self._clock_ns() // 1000
        reset_leases = state.mark_reset(key) if isinstance(command, Reset) else ()
        result = await self.inner.execute(event_factory, key, command, timeout_seconds)
        for lease in reset_leases:
            state.remove_lease(lease)
        if not (isinstance(command, Acquire) and result.reservations) or command.is_dry_run:
            return result
        self._rate_set, reservations = command.rate_set, []
        for reservation in result.reservations:
            lease = Lease(self, key, reservation.timestamp_us, sent_at_us)
            if reservation.cost:
                state.add_lease(lease)
            reservations.append(reservation._replace(storage=lease))
        if state.next_round_at_seconds == inf:
            self._schedule_round(state, RENEWALS_PER_TIMEOUT)
        return result._replace(reservations=reservations)

    def _schedule_round(self, state: _RenewalState, count_per_timeout: int) -> None:
        try:
            state.next_round_at_seconds = due_seconds = self._compute_due_time(count_per_timeout)
            _scheduler.get().schedule(self.send_renewals, due_seconds)
        except BaseException:  # such as a failure to start the thread; the next lease retries
            state.next_round_at_seconds = inf
            raise

    def _compute_due_time(self, count_per_timeout: int) -> float:
        return monotonic() + self._rate_set.lease_timeout_us / US_PER_SECOND / count_per_timeout

    def _is_overdue(self, lease: Lease, now_us: int) -> bool:
        return now_us - lease.renewed_at_us >= self._rate_set.lease_timeout_us

    def end_lease(self, lease: Lease) -> bool:
        """Stop renewing `lease`. Return whether the store may still hold it."""
        if not self._state.get().remove_lease(lease):
            return False
        if self._is_overdue(lease, self._clock_ns() // 1000):
            self._log_loss(1, "it was not renewed within lease_timeout")
        return True

    def on_release_error(self, key: Key, command: Adjust, error: StoreUnavailable) -> None:
        """Retry the release until the lease has expired. Its unused `cost` counts the retries."""
        if not command.cost:
            message = "a slot of name=%s could not be released yet (%s)"
            log_warning(message, format_value(self._name), error)
        timeout_seconds = command.reservation.rate_set.lease_timeout_us / US_PER_SECOND
        if command.cost * RELEASE_RETRY_SECONDS < timeout_seconds:
            failed_releases = self._state.get().failed_releases
            failed_releases.append((key, command._replace(cost=command.cost + 1)))
            _scheduler.get().schedule(self._resend_releases, monotonic() + RELEASE_RETRY_SECONDS)

    def _resend_releases(self) -> None:
        failed_releases = self._state.get().failed_releases
        for _ in range(len(failed_releases)):
            self.inner.submit(*failed_releases.pop(0))

    def send_renewals(self) -> None:
        """Send the next batch of the current round, or start a round."""
        state = self._state.get()
        if state.keys_in_flight:
            return
        if not state.unsent_groups:
            state.next_round_at_seconds = inf  # first, so that a new lease is seen or scheduled
            leases_by_key: dict[Key, list[Lease]] = {}
            for lease in state.list_leases():
                leases_by_key.setdefault(lease.key, []).append(lease)
            if not leases_by_key:
                return
            state.next_round_at_seconds = self._compute_due_time(RENEWALS_PER_TIMEOUT)
            state.unsent_groups = list(leases_by_key.items())
        try:
            sent_at_us = self._clock_ns() // 1000
        except Exception:
            log_error("leases could not be renewed, as the limiter's clock raised an exception")
            state.unsent_groups = []
            return self._schedule_round(state, RETRIES_PER_TIMEOUT)
        groups = state.unsent_groups[:MAX_KEYS_IN_FLIGHT]
        del state.unsent_groups[:MAX_KEYS_IN_FLIGHT]
        state.keys_in_flight.update(key for key, _ in groups)
        for key, leases in groups:
            on_result = partial(self._on_result, key, leases, sent_at_us)
            command = Renew(self._rate_set, [each.lease_id for each in leases], on_result)
            try:
                self.inner.submit(key, command)
            except Exception as error:  # such as a failure to start a thread
                on_result(StoreUnavailable(error))

    def _on_result(
        self,
        key: Key,
        leases: Sequence[Lease],
        sent_at_us: int,
        result: AcquireResult | StoreUnavailable,
    ) -> None:
        state = self._state.get()
        if isinstance(result, StoreUnavailable):
            lost_leases = [each for each in leases if self._is_overdue(each, sent_at_us)]
            cause = f"it was not renewed within lease_timeout ({result})"
            retry_at_seconds = self._compute_due_time(RETRIES_PER_TIMEOUT)
            state.next_round_at_seconds = min(state.next_round_at_seconds, retry_at_seconds)
        else:
            lost_ids = set(result.lost_lease_ids)
            lost_leases = [each for each in leases if each.lease_id in lost_ids]
            cause = "it expired, or the store no longer has it"
            for lease in leases:
                lease.renewed_at_us = sent_at_us
        # A lease that was released while the command was in flight is not lost.
        lost_count = sum(state.remove_lease(each) and not each.is_reset for each in lost_leases)
        state.keys_in_flight.discard(key)
        if not state.keys_in_flight:
            due_seconds = 0 if state.unsent_groups else state.next_round_at_seconds
            _scheduler.get().schedule(self.send_renewals, due_seconds)
        if lost_count:
            self._log_loss(lost_count, cause)

    def _log_loss(self, lease_count: int, cause: str) -> None:
        log_warning(
            "the limiter with name=%s lost the lease of %d running call(s), so its concurrency "
            "limit may be exceeded: %s",
            format_value(self._name),
            lease_count,
            cause,
        )


class _RenewalScheduler:
    """One thread for all quotas, so that a busy event loop cannot delay a renewal."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._due_times_seconds: dict[Callable[[], None], float] = {}
        self._event = ThreadEvent()
        self._thread: threading.Thread | None = None

    @synchronized
    def schedule(self, task: Callable[[], None], due_seconds: float) -> None:
        self._due_times_seconds[task] = min(due_seconds, self._due_times_seconds.get(task, inf))
        self._event.set()
        if self._thread is None:
            thread = threading.Thread(target=self._run, name="ttlimit-leases", daemon=True)
            thread.start()
            self._thread = thread

    def _run(self) -> None:
        while True:
            task, delay_seconds = self._pop_due_task()
            try:
                if task:
                    task()
                else:
                    run_sync(self._event.wait(delay_seconds))
            except Exception:  # the other quotas must still be renewed
                log_error("a lease command could not be sent")

    @synchronized
    def _pop_due_task(self) -> tuple[Callable[[], None] | None, float]:
        """Return a task that is due, or else the seconds until one is."""
        due_times = self._due_times_seconds
        task = min(due_times, key=due_times.__getitem__, default=None)
        delay_seconds = inf if task is None else due_times[task] - monotonic()
        if task is None or delay_seconds > 0:
            return None, delay_seconds
        del due_times[task]
        return task, 0


_scheduler = ProcessLocal(_RenewalScheduler)
