"""One call that waits for several limiters at once.

Calls that need the same limiters and keys share a queue. Its head checks every limiter, and
charges them only if all allow the call. Otherwise it puts a `Claim` in the wait queue of the
limiter with the longest delay. A claim is ordered by the call's arrival, and later calls on that
limiter wait behind it.

The other limiters are not claimed, so their callers are not blocked by a long delay. The exception
prevents starvation: see `_should_hold`.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from math import inf
from time import monotonic
from typing import cast

from ..algorithms.base import AnyState
from ..core.decision import delay_decision, is_delay_unknown
from ..core.period import US_PER_SECOND
from ..runtime.events import EventFactory
from ..runtime.locks import synchronized
from ..storage.commands import (
    EMPTY_RESULT,
    AcquireResult,
    Dequeue,
    PendingUpdate,
    Reservation,
    apply_updates,
    submit_updates,
)
from .wait_queue import COMPOSITE_QUEUES, QueueMember, WaitQueue, WaitQueueMap
from .waiter import (
    HOLDER_GRACE_SECONDS,
    MIN_SLOT_POLL_SECONDS,
    Grant,
    PermitRequest,
    Waiter,
    release_ticket,
)

MAX_CLAIM_CONCURRENCY = 32
HOLD_POLL_INTERVAL_SECONDS = 0.5
"""How often a waiter renews its entry in a shared store's queue while it waits for another."""


class Claim(QueueMember):
    """Represents the head of a `CompositeQueue` in one limiter's wait queue."""

    def __init__(self, waiter: CompositeWaiter, index: int) -> None:
        super().__init__(waiter.event, waiter.sequence_number, waiter.requests[index].deadline_us)
        self.waiter, self.request, self.thread_id = waiter, waiter.requests[index], waiter.thread_id
        self.queues = self.request.limiter._binding.queues
        self.queue = self.queues.get_or_create_queue(self.request.key)
        self.queue.add(self)

    def wake(self) -> None:
        self.waiter.wake()

    def on_capacity_change(self) -> None:
        self.waiter.queue.invalidate_head()

    def on_first_delay(self) -> None:
        if self.waiter.is_blocked:  # it passes the cause on to the waiters behind it
            self.waiter.wake()

    def is_stalled(self, observer: QueueMember) -> bool:
        return self.waiter.is_stalled(observer)

    def release(self) -> list[PendingUpdate]:
        queue = self.queue
        was_head = queue.get_head() is self
        queue.remove(self)
        if was_head:
            queue.invalidate_head()
        _wake_concurrent_claims(queue)
        self.queues.remove_if_empty(self.request.key)
        return release_ticket(queue, self.request)


def _wake_concurrent_claims(queue: WaitQueue) -> None:
    for member in queue.waiters[1 : queue.claim_concurrency]:
        if isinstance(member, Claim) and member.waiter.is_blocked:
            member.wake()


class CompositeQueue(WaitQueue):
    """Its claims pass from each head to the next, so that no later call gets in between."""

    def __init__(self) -> None:
        super().__init__()
        self.claims: dict[int, Claim] = {}
        self.pause_count = 0

    def revoke_reservations(self) -> None:
        self.pause_count += 1  # for the reservations that the head has yet to distribute
        super().revoke_reservations()

    def add(self, member: QueueMember) -> None:
        super().add(member)
        self._transfer_claims()

    def remove(self, member: QueueMember) -> None:
        super().remove(member)
        self._transfer_claims()

    def _transfer_claims(self) -> None:
        head = cast(CompositeWaiter | None, self.get_head())
        for index, claim in list(self.claims.items()):
            if claim.waiter is not head:
                self.set_claim(index, Claim(head, index) if head else None)

    def set_claim(self, index: int, claim: Claim | None) -> None:
        if old_claim := self.claims.pop(index, None):
            self.pending_updates += old_claim.release()
        if claim:
            self.claims[index] = claim


class CompositeWaiter(Waiter):
    queue_class = CompositeQueue
    queue: CompositeQueue

    def __init__(
        self, event_factory: EventFactory, requests: Sequence[PermitRequest], priority: int
    ) -> None:
        super().__init__(event_factory, requests, priority)
        self.is_blocked = False
        """Whether it is the head here, but behind an earlier call in a limiter's queue."""
        self._longest_delays_seconds = [0.0] * len(requests)
        self._seen_blocker_indexes: set[int] = set()
        self._last_blocker_index: int | None = None
        self._was_overtaken = False
        self._head_since_us: dict[int, int] = {}
        self._slot_wait_starts_us: dict[int, int] = {}

    def _locate_queue(self) -> tuple[WaitQueueMap, Hashable]:
        members = tuple([(each.limiter._binding.queues, each.key) for each in self.requests])
        return COMPOSITE_QUEUES, members

    def _enqueue(self) -> bool:
        self._reject_if_never_allowed()
        return super()._enqueue()

    def _reject_if_never_allowed(self) -> None:
        """Charge the requests to empty states. Several may count against the same state."""
        states_by_id: dict[Hashable, AnyState] = {}
        self._has_shared_state = False
        for request in self.requests:
            rate_set, quota_id = (
                request.limiter._binding.waiting_rate_set,
                request.quota.get_quota_id(),
            )
            ids = [(quota_id, request.key, each.state_id) for each in rate_set.algorithms]
            states = [states_by_id.get(each) for each in ids]
            self._has_shared_state |= any(states)
            if rate_set.compute_delay(states, 0, request.cost):
                decision = rate_set.peek(states, 0, request.cost)
                self._reject(
                    request, decision._replace(remaining=0, retry_after=inf, reset_after=0.0)
                )
            states_by_id.update(zip(ids, rate_set.force_consume(states, 0, request.cost, 0)))

    @synchronized
    def _collect_batch(self) -> list[Waiter]:
        """The batch ends before the first call that arrived after a plain waiter."""
        if self._has_shared_state:
            return [self]  # its checks are not independent, so a batch could be overcharged
        batch = super()._collect_batch()
        for request in self.requests:
            queue = request.limiter._binding.queues.get(request.key)
            members = queue.waiters if queue else []
            if plain := next((each for each in members if not isinstance(each, Claim)), None):
                batch[1:] = [
                    each for each in batch[1:] if each.sequence_number < plain.sequence_number
                ]
        return batch

    def _claim_queue(self, index: int) -> WaitQueue:
        claim = self.queue.claims.get(index)
        if claim is None or claim not in claim.queue:  # it may have been skipped as stalled
            self.queue.set_claim(index, claim := Claim(self, index))
        return claim.queue

    def _release_claims(self, kept_indexes: Sequence[int] = ()) -> None:
        for index in self.queue.claims.keys() - kept_indexes:
            self.queue.set_claim(index, None)

    def _find_blocking_queue(self) -> WaitQueue | None:
        own_queue = self.queue
        for index, request in enumerate(self.requests):
            queue = request.limiter._binding.queues.get(request.key)
            if queue is not None and self._is_behind_others(queue):
                self._claim_queue(index).skip_stalled_waiters(self)
                if self._is_behind_others(queue):
                    self._release_claims(kept_indexes=[index])
                    self.is_blocked, own_queue.blocker_index = True, index
                    own_queue.rejection, own_queue.ready_at_us = queue.rejection, queue.ready_at_us
                    own_queue.outage = queue.outage
                    if queue.ready_at_us < inf and (queue.rejection is not None or queue.outage):
                        now_us = request.get_time_us()
                        own_queue.wake_expiring_waiters(max(queue.ready_at_us, now_us + 1), self)
                    return queue
        if self.is_blocked:
            self.is_blocked, own_queue.ready_at_us, own_queue.retry_at_us = False, -inf, -inf
        return None

    def _is_behind_others(self, queue: WaitQueue) -> bool:
        earlier_count = queue.count_earlier(self)
        if earlier_count >= queue.claim_concurrency:
            return True
        return not all(isinstance(each, Claim) for each in queue.waiters[:earlier_count])

    async def _acquire_batch(self, batch: list[Waiter]) -> tuple[list[Grant], AcquireResult]:
        """Check every limiter, and then charge them.

        The limiter that last rejected the call is the likeliest to again. It is checked last, by
        charging it.
        """
        first_index = self.queue.blocker_index
        other_indexes = [index for index in range(len(self.requests)) if index != first_index]
        results: dict[int, AcquireResult] = {}
        charged: dict[int, Sequence[Reservation]] = {}
        ready_times_seconds = [0.0] * len(batch)
        count, pause_count = len(batch), self.queue.pause_count
        try:
            for index in other_indexes:
                results[index] = await self._acquire_request(index, batch[: count or 1], True)
                count = min(count, len(results[index].reservations))
            if not count:
                results[first_index] = await self._acquire_request(first_index, [self], True)
            for index in (first_index, *other_indexes) if count else ():
                sent_at_seconds = monotonic()
                results[index] = await self._acquire_request(index, batch[:count], False)
                charged[index] = reservations = results[index].reservations
                if not (count := len(reservations)):
                    break
                now_seconds = monotonic()
                ready_times_seconds = [
                    max(ready_at_seconds, now_seconds + reservation.delay_seconds)
                    for ready_at_seconds, reservation in zip(ready_times_seconds, reservations)
                ]
                # Charge the others one round trip before the call starts, and no earlier.
                lead_seconds = reservations[0].delay_seconds - (now_seconds - sent_at_seconds)
                if index == first_index and lead_seconds > 0:
                    await self.event.wait(lead_seconds)
            granted_count = count if self.queue.pause_count == pause_count else 0
            if rollback := self._build_rollback(charged, granted_count):
                charged = {index: each[:granted_count] for index, each in charged.items()}
                await apply_updates(self._event_factory, rollback)
                self._queue_version = self.queue.version  # its own refunds are no reason to retry
        except BaseException:
            submit_updates(self._build_rollback(charged, 0))
            self._on_error(index)
            raise
        grants: list[Grant] = [
            ([charged[index][position] for index in sorted(charged)], ready_at_seconds)
            for position, ready_at_seconds in enumerate(ready_times_seconds[:granted_count])
        ]
        return grants, EMPTY_RESULT if count else self._update_claims(results)

    def _build_rollback(
        self, charged: dict[int, Sequence[Reservation]], kept_count: int
    ) -> list[PendingUpdate]:
        return [
            update
            for index, reservations in charged.items()
            for reservation in reservations[kept_count:]
            for update in self.requests[index].build_cancellation(reservation)
        ]

    async def _acquire_request(
        self, index: int, batch: list[Waiter], is_dry_run: bool
    ) -> AcquireResult:
        """In a shared store's queue, the call ranks by when it became the head in this process."""
        request, ticket_queue = self.requests[index], self._find_ticket_queue(index)
        now_us, sent_ticket = request.get_time_us(), ticket_queue.ticket if ticket_queue else 0
        age_us = now_us - self._head_since_us.setdefault(index, now_us)
        extra_ttl_us = round(2 * HOLD_POLL_INTERVAL_SECONDS * US_PER_SECOND) * is_dry_run
        result = await self._execute_acquire(
            index, batch, ticket_queue, age_us, is_dry_run, extra_ttl_us
        )
        self._record_result(index, result, sent_ticket, is_dry_run)
        return result

    @synchronized
    def _find_ticket_queue(self, index: int) -> WaitQueue | None:
        """Return the limiter's queue, or an empty one, unless an earlier claim has its ticket."""
        request = self.requests[index]
        queue = request.limiter._binding.queues.get(request.key)
        if queue is None:
            return self.queue  # whose ticket is always 0
        return None if queue.count_earlier(self) else queue

    @synchronized
    def _record_result(
        self, index: int, result: AcquireResult, sent_ticket: int, is_dry_run: bool
    ) -> None:
        request = self.requests[index]
        if result.ticket and self.queue.get_head() is self:
            self._claim_queue(index)
        queue = request.limiter._binding.queues.get(request.key)
        if queue is not None and queue.ticket in (0, sent_ticket):
            queue.ticket = result.ticket
        elif result.ticket:  # another call has this process's one entry in the store's queue
            update = request.quota.storage, request.key, Dequeue(result.ticket)
            self.queue.pending_updates.append(update)
        if queue is not None and result.decision is not None:
            queue.claim_concurrency = 1
        elif queue is not None and not is_dry_run and request.quota.storage.get_latency_allowance():
            queue.claim_concurrency = min(2 * queue.claim_concurrency, MAX_CLAIM_CONCURRENCY)
            _wake_concurrent_claims(queue)

    @synchronized
    def _on_error(self, index: int) -> None:
        if self.queue.get_head() is self:
            self.queue.blocker_index = index
            self._release_claims()

    @synchronized
    def _update_claims(self, results: dict[int, AcquireResult]) -> AcquireResult:
        """Choose the limiter to wait for, claim its queue, and return its rejection."""
        delays_seconds = {
            index: self._estimate_delay(index, each) for index, each in results.items()
        }

        def compute_ready_time(index: int, blocker_index: int) -> float:
            """Return the earliest time, on limiter `index`'s clock, that the blocker allows."""
            is_estimate = blocker_index in self._slot_wait_starts_us
            delay_us = 1 if is_estimate else round(delays_seconds[blocker_index] * US_PER_SECOND, 0)
            return self.requests[index].get_time_us() + delay_us

        def rank_delay(index: int) -> tuple[bool, float]:
            is_too_late = compute_ready_time(index, index) > self.requests[index].deadline_us
            return delays_seconds[index] > 0 and is_too_late, delays_seconds[index]

        blocker_index = max(delays_seconds, key=rank_delay)
        result, blocker_seconds = results[blocker_index], delays_seconds[blocker_index]
        if self.queue.get_head() is not self:
            return result
        self.queue.blocker_index = blocker_index
        if blocker_index != self._last_blocker_index:
            self._was_overtaken |= blocker_index in self._seen_blocker_indexes
            self._seen_blocker_indexes.add(blocker_index)
            self._last_blocker_index = blocker_index
        is_slot_wait = blocker_index in self._slot_wait_starts_us
        hold_seconds = (
            inf if is_slot_wait and self._is_clock_stopped(blocker_index) else blocker_seconds
        )
        held_indexes = [
            index
            for index, delay_seconds in delays_seconds.items()
            if self._should_hold(index, delay_seconds, hold_seconds) or index == blocker_index
        ]
        is_polled = self.requests[blocker_index].quota.storage.get_latency_allowance() > 0
        if not (blocker_index in self.queue.claims or is_polled or self._has_shared_state):
            self._queue_version = -1  # retry once, since an update before the claim is not reported
        self._release_claims(held_indexes)
        retry_delay_seconds = result.retry_delay_seconds
        if is_slot_wait and len(held_indexes) > 1:  # the estimate grows, and so ends the holds
            retry_delay_seconds = min(retry_delay_seconds, blocker_seconds)
        for index in held_indexes:
            queue = self._claim_queue(index)
            if queue.ticket and index != blocker_index:
                retry_delay_seconds = min(retry_delay_seconds, HOLD_POLL_INTERVAL_SECONDS)
            if not queue.count_earlier(self) and blocker_seconds < inf:
                decision = results[index].get_decision()
                if index != blocker_index:
                    decision = delay_decision(decision, blocker_seconds)
                queue.set_delay_cause(decision)
                queue.retry_at_us = -inf
                queue.ready_at_us = compute_ready_time(index, blocker_index)
                queue.wake_expiring_waiters(queue.ready_at_us)
        return result._replace(retry_delay_seconds=retry_delay_seconds)

    def _estimate_delay(self, index: int, result: AcquireResult) -> float:
        """In seconds. A wait for a slot is expected to last as long again as it has so far."""
        now_us = self.requests[index].get_time_us()
        start_us = self._slot_wait_starts_us.pop(index, now_us)
        waited_seconds = (now_us - start_us) / US_PER_SECOND
        self._longest_delays_seconds[index] = max(
            self._longest_delays_seconds[index], waited_seconds
        )
        if result.reservations:
            return 0.0
        if not is_delay_unknown(decision := result.get_decision()):
            return decision.retry_after
        self._slot_wait_starts_us[index] = start_us
        return max(waited_seconds, MIN_SLOT_POLL_SECONDS)

    def _is_clock_stopped(self, index: int) -> bool:
        """Return whether a wait for a slot has lasted long, which a manual clock does not show."""
        is_manual = self.requests[index].quota.wait_queues.manual_clock is not None
        return is_manual and self._get_rejected_seconds() > HOLDER_GRACE_SECONDS

    def _should_hold(self, index: int, delay_seconds: float, blocker_seconds: float) -> bool:
        """Return whether to claim limiter `index`, and so keep it idle, while waiting for another.

        Two saturated limiters may never have capacity at the same instant. So once the call has
        lost one while waiting for the other, it may keep a limiter idle for as long as that
        limiter has delayed it. Until then the bound is 5% of that, which covers near ties.
        """
        longest_seconds = max(self._longest_delays_seconds[index], delay_seconds)
        self._longest_delays_seconds[index] = longest_seconds
        max_idle_seconds = longest_seconds if self._was_overtaken else longest_seconds / 20
        return blocker_seconds - delay_seconds <= max_idle_seconds
