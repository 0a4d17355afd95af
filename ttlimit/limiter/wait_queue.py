"""Wait queues: the order, deadlines and wake-ups of waiting calls. Nothing here calls a storage.

Threads and any number of event loops share a queue. `QUEUE_LOCK` guards all queues, since a
composite waiter is in several at once. Times ending in `_us` are on the quota's clock, and those
ending in `_seconds` are `time.monotonic()`.
"""

from __future__ import annotations

import threading
from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from itertools import count
from math import inf
from operator import attrgetter
from time import monotonic

from ..algorithms.token_bucket import MAX_CATCH_UP_US
from ..core.decision import Decision
from ..core.errors import TransientStoreError
from ..core.validation import Key
from ..runtime import fork
from ..runtime.clock import read_clock_us
from ..runtime.events import WakeEvent
from ..runtime.locks import ForkSafeLockMixin, synchronized
from ..runtime.manual_clock import ManualClock
from ..storage.commands import Dequeue, Pause, PendingUpdate, Reservation, Update

STALLED_TASK_TIMEOUT_SECONDS = 3
"""A task that is this late at the head of a queue is skipped by other threads."""
IDLE_THRESHOLD_US = 1000
"""A retained empty queue is reused only by a call that arrives within this time."""
MIN_BATCH_SIZE = 32
MAX_RETAINED_QUEUES = 64

QUEUE_LOCK = ForkSafeLockMixin()
_arrival_counter = count()
_get_sequence_number, _get_deadline = attrgetter("sequence_number"), attrgetter("min_deadline_us")


def create_sequence_number(priority: int) -> int:
    """Return a new waiter's sort key: by descending `priority`, and then by arrival."""
    return next(_arrival_counter) - (priority << 56)


class QueueMember:
    """What a queue knows of a waiting call."""

    reservations: Sequence[Reservation] = ()
    """One for each limiter, once the call is allowed."""
    revoked_reservations: Sequence[Reservation] = ()
    """Those that a pause has revoked, and that the waiter has yet to cancel."""
    ready_at_seconds = 0.0
    """When the call may start."""
    next_poll_at_seconds = inf
    """When the waiter should next run."""

    def __init__(self, event: WakeEvent, sequence_number: int, min_deadline_us: float) -> None:
        self.event, self.thread_id = event, threading.get_ident()
        self.sequence_number, self.min_deadline_us = sequence_number, min_deadline_us

    def wake(self) -> None:
        self.next_poll_at_seconds = min(self.next_poll_at_seconds, monotonic())
        self.event.set()

    def on_capacity_change(self) -> None:
        """Called on the head, when its last rejection may no longer hold."""
        self.wake()

    def on_first_delay(self) -> None:
        """Called on every member, when the queue gets its first rejection or an outage starts."""

    def is_stalled(self, observer: QueueMember) -> bool:
        """Return whether its event loop has stopped, or is blocked, perhaps by `observer`."""
        loop = self.event.loop
        if loop is None or loop is observer.event.loop:
            return False
        is_overdue = monotonic() > self.next_poll_at_seconds + STALLED_TASK_TIMEOUT_SECONDS
        return is_overdue or self.thread_id == observer.thread_id or not loop.is_running()


class WaitQueue:
    """Only the head sends commands, so a waiter that leaves has not been charged."""

    rejection: Decision | None = None
    """The most recent one."""
    blocker_index = 0
    """Which of the head's limiters it came from."""
    ready_at_us = last_ready_at_us = -inf
    """When the head expects to be allowed. `last_ready_at_us` is not invalidated."""
    retry_at_us = -inf
    emptied_at_us = last_response_at_us = -inf
    version = 0
    """Incremented when a command in flight may return an outdated rejection."""
    batch_size = MIN_BATCH_SIZE
    claim_concurrency = 1
    """How many composite waiters at the front may send commands at once."""
    ticket = 0
    """This process's entry in the shared store's queue."""
    expected_retry_at_us = inf
    max_lateness_us = 0
    """The most by which a retry has missed `expected_retry_at_us`."""
    has_unacknowledged_command = False
    """Whether a command was abandoned, so that the store may have charged a whole batch."""
    refunds_due_at_us = -inf
    """When unclaimed reservations should have been cancelled in the store."""
    warned_until_us = -inf
    """The end of the last wait for which a warning was logged."""
    outage: TransientStoreError | None = None
    outage_started_at_seconds = 0.0

    def __init__(self) -> None:
        self.waiters: list[QueueMember] = []  # sorted by `sequence_number`
        self.admitted: OrderedDict[QueueMember, None] = OrderedDict()
        """Those that have their reservations, and leave in order at their `ready_at_seconds`."""
        self.pending_updates: list[PendingUpdate] = []
        """For a waiter to submit once it has released the lock."""
        self._waiters_by_deadline: list[QueueMember] = []
        self._loop_ids: set[int] = set()

    def get_head(self) -> QueueMember | None:
        return self.waiters[0] if self.waiters else None

    def get_min_deadline_us(self) -> float:
        return self._waiters_by_deadline[0].min_deadline_us if self._waiters_by_deadline else inf

    def count_earlier(self, member: QueueMember) -> int:
        return bisect_left(self.waiters, member.sequence_number, key=_get_sequence_number)

    def __contains__(self, member: QueueMember) -> bool:
        return _find_member(self.waiters, member, _get_sequence_number) is not None

    def add(self, member: QueueMember) -> None:
        insort(self.waiters, member, key=_get_sequence_number)
        if member.event.loop:
            self._loop_ids.add(id(member.event.loop))
        if member.min_deadline_us != inf:
            insort(self._waiters_by_deadline, member, key=_get_deadline)

    def remove(self, member: QueueMember) -> None:
        """It is idempotent, so that an interrupted removal can be repeated."""
        if member.min_deadline_us != inf:
            index = _find_member(self._waiters_by_deadline, member, _get_deadline)
            if index is not None:
                del self._waiters_by_deadline[index]
        if (index := _find_member(self.waiters, member, _get_sequence_number)) is not None:
            del self.waiters[index]

    def skip_stalled_waiters(self, observer: QueueMember) -> None:
        """Remove stalled waiters ahead of `observer`. If their loop runs again, they re-enter."""
        stalled_loop = None
        while (head := self.get_head()) and head.sequence_number < observer.sequence_number:
            if not (
                (stalled_loop and head.event.loop is stalled_loop) or head.is_stalled(observer)
            ):
                return
            stalled_loop = head.event.loop
            self.remove(head)
            head.wake()
            self.invalidate_head()

    def get_poll_interval(self, member: QueueMember) -> float:
        """An event loop that stops wakes no waiter, so waiters on other loops poll for that."""
        has_other_loops = len(self._loop_ids) > (member.event.loop is not None)
        return 1 + len(self.waiters) // 100 if has_other_loops else inf

    def set_delay_cause(
        self, rejection: Decision | None, outage: TransientStoreError | None = None
    ) -> None:
        is_first_rejection = self.rejection is None and rejection is not None
        if is_first_rejection or (outage and not self.outage):
            for member in self.waiters:
                member.on_first_delay()
        self.rejection, self.outage = rejection, outage

    def invalidate_head(self) -> None:
        """Make the head retry now."""
        self.ready_at_us = self.retry_at_us = -inf
        self.version += 1
        if self.waiters:
            self.waiters[0].on_capacity_change()

    def wake_expiring_waiters(self, time_us: float, excluded: QueueMember | None = None) -> None:
        """Wake the waiters whose deadline is before `time_us`."""
        waiters = self._waiters_by_deadline
        for member in waiters[: bisect_left(waiters, time_us, key=_get_deadline)]:
            if member is not excluded:
                member.wake()

    def revoke_reservations(self) -> None:
        """Return the admitted waiters that have not reached `ready_at_seconds` to the queue."""
        now_seconds = monotonic()
        for member in [each for each in self.admitted if each.ready_at_seconds > now_seconds]:
            del self.admitted[member]
            member.revoked_reservations, member.reservations = member.reservations, ()
            self.add(member)
            member.wake()


def _find_member(
    members: list[QueueMember], member: QueueMember, get_key: Callable[[QueueMember], float]
) -> int | None:
    if members and members[0] is member:
        return 0
    key = get_key(member)
    for index in range(bisect_left(members, key, key=get_key), len(members)):
        if members[index] is member:
            return index
        if get_key(members[index]) != key:
            break
    return None


class WaitQueueMap(dict[Hashable, WaitQueue]):
    """The queues of one set of rates, by key. A key with no waiters has none."""

    __slots__ = ("_retained_keys", "registry")
    __hash__, __eq__ = object.__hash__, object.__eq__  # type: ignore[assignment]

    def __init__(self, registry: WaitQueueRegistry) -> None:
        self.registry = registry
        self._retained_keys: dict[Hashable, None] = {}

    def get_or_create_queue(
        self, key: Hashable, queue_class: type[WaitQueue] = WaitQueue
    ) -> WaitQueue:
        queue = self.get(key)
        if queue is None or not (
            queue.waiters
            or queue.admitted
            or self.registry.get_time_us() <= queue.emptied_at_us + IDLE_THRESHOLD_US
        ):
            queue = self[key] = queue_class()
            self.registry.active_queue_maps.add(self)
        return queue

    def remove_if_empty(self, key: Hashable) -> None:
        queue = self.get(key)
        if queue is not None and not queue.waiters and not queue.admitted:
            del self[key]
            if not self:
                self.registry.active_queue_maps.discard(self)

    def retain_empty_queue(self, key: Hashable, queue: WaitQueue) -> None:
        """Keep it briefly, so that the next call of a paced caller that woke late can catch up."""
        queue.emptied_at_us = self.registry.get_time_us()
        if queue.emptied_at_us >= queue.last_ready_at_us + MAX_CATCH_UP_US:
            return self.remove_if_empty(key)
        self._retained_keys[key] = None
        if len(self._retained_keys) > MAX_RETAINED_QUEUES:
            oldest_key = next(iter(self._retained_keys))
            del self._retained_keys[oldest_key]
            self.remove_if_empty(oldest_key)


class WaitQueueRegistry:
    """All the queues of one quota, and their clock."""

    def __init__(self) -> None:
        self.active_queue_maps: set[WaitQueueMap] = set()
        self.manual_clock: ManualClock | None = None
        fork.register_after_fork(self._discard_waiters)

    @property
    def lock(self) -> threading.RLock:
        return QUEUE_LOCK.lock

    def _discard_waiters(self) -> None:
        while self.active_queue_maps:
            self.active_queue_maps.pop().clear()

    def get_time_us(self) -> int:
        return read_clock_us(self.manual_clock)

    def on_update(self, key: Key, command: Update) -> None:
        if (self.active_queue_maps or COMPOSITE_QUEUES) and not isinstance(command, Dequeue):
            is_pause = isinstance(command, Pause) and command.duration_us > 0
            if self.active_queue_maps or is_pause:
                self._invalidate_queues(key, is_pause)

    @synchronized
    def _invalidate_queues(self, key: Key, is_pause: bool) -> None:
        queues = [queues[key] for queues in self.active_queue_maps if key in queues]
        # Other updates reach a composite waiter through its claims.
        for members, queue in COMPOSITE_QUEUES.items() if is_pause else ():
            if any(each.registry is self and its_key == key for each, its_key in members):  # type: ignore[attr-defined]
                queues.append(queue)
        for queue in queues:
            if is_pause:
                queue.revoke_reservations()
            queue.invalidate_head()

    @synchronized
    def on_rate_change(self, queues: WaitQueueMap, wakes_all: bool) -> None:
        for queue in queues.values():
            queue.invalidate_head()
            for member in queue.waiters if wakes_all else ():
                member.wake()


COMPOSITE_QUEUES = WaitQueueMap(WaitQueueRegistry())
"""The queues of calls that need several limiters, by their `(WaitQueueMap, key)` pairs."""
