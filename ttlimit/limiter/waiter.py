"""One call that waits in a queue until its limiter allows it.

The head of the queue sends the commands, for itself and, on a shared store, for a batch of the
waiters behind it.
"""

from __future__ import annotations

import threading
from collections.abc import Hashable, Sequence
from itertools import takewhile
from math import inf
from time import monotonic
from typing import NoReturn, cast

from ..algorithms.rate_set import get_effective_cost
from ..core.decision import (
    Decision,
    RateLimitExceeded,
    Reason,
    delay_decision,
    is_delay_unknown,
    make_tuple,
)
from ..core.errors import StoreUnavailable, TransientStoreError, format_value, log_warning
from ..core.period import US_PER_SECOND, US_PER_YEAR
from ..core.rate import Rate
from ..core.validation import Key, validate_key_and_cost
from ..runtime.events import EventFactory
from ..runtime.locks import synchronized
from ..storage.commands import (
    Acquire,
    AcquireResult,
    Adjust,
    AdjustMode,
    Dequeue,
    Peek,
    PendingUpdate,
    QueuePosition,
    Reservation,
    apply_updates,
    get_decision,
    submit_updates,
)
from .binding import BindingOwner, ban_if_limited, build_adjustments
from .quota import WARNING_THRESHOLD_US
from .wait_queue import (
    MIN_BATCH_SIZE,
    QUEUE_LOCK,
    QueueMember,
    WaitQueue,
    WaitQueueMap,
    create_sequence_number,
)

MAX_RETRY_DURATION_SECONDS = 30
"""How long a waiter keeps retrying a store that is unavailable."""
RETRY_INTERVAL_SECONDS = 0.1
FIFO_RELEASE_TIMEOUT_SECONDS = 0.05
"""How long an admitted waiter lets those ahead of it leave first."""
MAX_BATCH_SIZE = 1024
MAX_SLEEP_SECONDS = 60
"""Timers stop while the machine is suspended, but a storage's clock does not."""
MAX_LATENESS_US = 2 * US_PER_SECOND
MIN_SLOT_POLL_SECONDS, MAX_SLOT_POLL_SECONDS = 0.005, 0.1
"""Another process's release wakes no waiter, so the head polls at 1/16 of its wait so far."""
MEMORY_POLL_SECONDS = 1.0
HOLDER_GRACE_SECONDS = 0.25
"""The real time that holders get to release a slot, before a manual clock jumps to a timeout."""


class PermitRequest:
    """What a waiting call needs from one limiter."""

    __slots__ = (
        "can_wait",
        "cost",
        "deadline_us",
        "is_silent",
        "key",
        "limiter",
        "quota",
        "sent_at_us",
        "started_at_us",
    )

    def __init__(self, limiter: BindingOwner, key: Key, cost: int, timeout_us: int | None) -> None:
        self.limiter, self.key, self.cost = limiter, key, validate_key_and_cost(key, cost)
        self.quota = quota = limiter._binding.quota
        if quota.may_be_inherited:
            quota.check_inheritance(True)
        self.started_at_us = self.sent_at_us = quota.wait_queues.get_time_us()
        self.deadline_us = inf if timeout_us is None else self.started_at_us + timeout_us
        self.can_wait = timeout_us != 0
        self.is_silent = False
        """Whether it repeats a call that has been reported, and so emits no event or ban."""

    def get_time_us(self) -> int:
        return self.quota.wait_queues.get_time_us()

    def get_store_timeout(self) -> float:
        """In seconds. With `timeout=0` a call still waits for the store's response."""
        if not self.can_wait or self.deadline_us == inf:
            return inf
        remaining_seconds = max(self.deadline_us - self.get_time_us(), 0) / US_PER_SECOND
        return remaining_seconds + self.quota.storage.get_latency_allowance()

    def build_cancellation(self, reservation: Reservation) -> list[PendingUpdate]:
        return build_adjustments(self.limiter, self.key, Adjust(reservation, AdjustMode.CANCEL))

    def emit_event(self, decision: Decision | None) -> None:
        """Without a `decision`, report a store error."""
        if self.is_silent:
            return
        waited_us, rate_set = (
            self.get_time_us() - self.started_at_us,
            self.limiter._binding.rate_set,
        )
        if decision is None:
            self.quota.emit_store_error(self.key, self.cost, rate_set, waited_us)
        else:
            self.quota.emit_event(self.key, self.cost, decision, waited_us)


Grant = tuple[Sequence[Reservation], float]
"""A reservation for each of a waiter's requests, and its `ready_at_seconds`."""


class Waiter(QueueMember):
    """Waits for one request. `CompositeWaiter` extends it to several."""

    queue_class = WaitQueue
    queue: WaitQueue
    _first_rejected_at_seconds: float | None = None
    _poll_delay_seconds = 0.0
    """How long to sleep before the next command, while the delay is unknown."""
    _has_logged_long_wait = False

    def __init__(
        self, event_factory: EventFactory, requests: Sequence[PermitRequest], priority: int = 0
    ) -> None:
        min_deadline_us, self._uses_shared_store = inf, False
        for request in requests:
            min_deadline_us = min(min_deadline_us, request.deadline_us)
            self._uses_shared_store |= request.quota.backend is not None
        super().__init__(event_factory(), create_sequence_number(priority), min_deadline_us)
        self.requests, self._event_factory, self.priority = requests, event_factory, priority
        self.request, self._started_at_seconds = requests[0], monotonic()
        self._queue_version = 0
        self._is_queued = self._sleeps_until_retry = False

    @property
    def lock(self) -> threading.RLock:
        return QUEUE_LOCK.lock

    def _locate_queue(self) -> tuple[WaitQueueMap, Hashable]:
        request = self.request
        return request.limiter._binding.queues, request.key

    async def wait(self, refunds: list[PendingUpdate] | None = None) -> Sequence[Reservation]:
        """Return a reservation for each request, or raise and charge nothing.

        `refunds` are applied once it is in the queue, so that no later waiter takes what they free.
        """
        try:
            needs_peek = self._enqueue()
            if refunds:
                await apply_updates(self._event_factory, refunds)
            if needs_peek:
                await self._check_own_delay()
            if len(self.queue.waiters) > 1:
                self._log_if_long_queue()
            while True:
                sleep_seconds = self._compute_sleep_time()
                if self.queue.pending_updates:
                    submit_updates(self._take_pending_updates())
                if not self._is_queued:
                    break
                request = self.requests[self.queue.blocker_index]
                if sleep_seconds <= 0:
                    await self._request_permits()
                elif self._sleeps_until_retry and (clock := request.quota.wait_queues.manual_clock):
                    retry_at_seconds = self.queue.retry_at_us / US_PER_SECOND
                    await self.event.wait_on_manual_clock(clock, retry_at_seconds)
                else:
                    await self.event.wait(sleep_seconds)
        except BaseException as error:
            self._abort_wait()
            if isinstance(error, RateLimitExceeded):
                await self._report_rejection(error.decision)
            elif isinstance(error, StoreUnavailable):
                self.requests[self.queue.blocker_index].emit_event(None)
            raise
        for request, reservation in zip(self.requests, self.reservations):
            if request.quota.on_decision:
                request.emit_event(get_decision(reservation))
        return self.reservations

    @synchronized
    def _enqueue(self) -> bool:
        """Return True if this waiter needs its own `Peek`, as the head's delay is not its own.

        That is if its cost can never be allowed, or it has a deadline and a higher cost.
        """
        self._location = queues, key = self._locate_queue()
        self.queue = queue = queues.get_or_create_queue(key, self.queue_class)
        self._is_queued = True
        head = queue.get_head()
        queue.add(self)
        if head is None:
            return False
        if queue.get_head() is self:  # it has a higher priority
            queue.invalidate_head()
            return False
        request = self.requests[queue.blocker_index]
        if not request.limiter._binding.rate_set.can_ever_allow(request.cost):
            return True
        head_cost = head.requests[queue.blocker_index].cost if isinstance(head, Waiter) else 0
        return (
            request.deadline_us != inf and queue.rejection is not None and request.cost > head_cost
        )

    async def _check_own_delay(self) -> None:
        request = self.requests[self.queue.blocker_index]
        command = Peek(request.limiter._binding.waiting_rate_set, request.cost)
        try:
            result = await request.quota.storage.execute(
                self._event_factory, request.key, command, request.get_store_timeout()
            )
        except TransientStoreError:
            return  # the head retries for the whole queue
        decision = result.get_decision()
        delay_us = 0 if is_delay_unknown(decision) else decision.retry_after * US_PER_SECOND
        if delay_us == inf or (
            delay_us and request.get_time_us() + round(delay_us) > request.deadline_us
        ):
            self._reject(request, decision)

    def _reject(self, request: PermitRequest, decision: Decision) -> NoReturn:
        self._rejected_request = request
        raise RateLimitExceeded(decision, request.key, request.cost)

    async def _report_rejection(self, decision: Decision) -> None:
        """Emit the event. If the call starts a ban, raise with the ban's delay."""
        request, ban = self._rejected_request, None
        if not (request.can_wait or request.is_silent):
            ban = await ban_if_limited(
                self._event_factory, request.limiter, request.key, request.cost
            )
        request.emit_event(decision if ban is None else ban)
        if ban is not None:
            raise RateLimitExceeded(ban, request.key, request.cost) from None

    @synchronized
    def _compute_sleep_time(self) -> float:
        """Return the seconds to sleep, or 0 or less if it is time to send a command or to leave."""
        self._sleeps_until_retry = False
        if self.revoked_reservations:
            self.queue.pending_updates += self._build_cancellations(self.revoked_reservations)
            self.revoked_reservations = ()
        if self.reservations:
            return self._leave_when_ready()
        if self not in self.queue or self._location != self._locate_queue():
            self._change_queue()
        queue = self.queue
        self.next_poll_at_seconds = monotonic()
        if queue.waiters[0] is not self:
            queue.skip_stalled_waiters(self)
        blocking_queue = self._find_blocking_queue() if queue.waiters[0] is self else queue
        request = self.requests[queue.blocker_index]
        if blocking_queue is not None:
            self.next_poll_at_seconds = inf
            timeout_seconds = self._get_follower_timeout(blocking_queue, request)
            return min(timeout_seconds, blocking_queue.get_poll_interval(self))
        if queue.rejection is not None and (
            queue.ready_at_us > request.deadline_us or queue.ready_at_us == inf
        ):
            self._reject(request, queue.rejection)
        if queue.retry_at_us == -inf:
            sleep_seconds, self._poll_delay_seconds = self._poll_delay_seconds, 0
            self.next_poll_at_seconds += sleep_seconds
            return sleep_seconds
        self._sleeps_until_retry = True
        sleep_seconds = (queue.retry_at_us - request.get_time_us()) / US_PER_SECOND
        self.next_poll_at_seconds += max(sleep_seconds, 0)
        return sleep_seconds

    def _find_blocking_queue(self) -> WaitQueue | None:
        """For the head: return a queue in which it must still wait behind others."""
        return None

    def _change_queue(self) -> None:
        """Follow a new `rate` to its queue, or re-enter at the back after being skipped."""
        old_queue, was_skipped = self.queue, self not in self.queue
        self._dequeue()
        if was_skipped:
            self.sequence_number = create_sequence_number(self.priority)
        self._enqueue()
        if self.queue is not old_queue:
            self.queue.pending_updates += old_queue.pending_updates
            old_queue.pending_updates = []

    @synchronized
    def _take_pending_updates(self) -> list[PendingUpdate]:
        updates, self.queue.pending_updates = self.queue.pending_updates, []
        return updates

    def _get_follower_timeout(self, queue: WaitQueue, request: PermitRequest) -> float:
        """Return the seconds until a waiter behind the head times out, or raise if it has."""
        now_us, deadline_us = request.get_time_us(), request.deadline_us
        if now_us <= deadline_us and request.can_wait and not inf > queue.ready_at_us > deadline_us:
            is_manual = request.quota.wait_queues.manual_clock is not None
            return inf if is_manual else (deadline_us - now_us + 1) / US_PER_SECOND
        if queue.outage:
            raise TransientStoreError(*queue.outage.args)
        if (rejection := queue.rejection) is not None:
            delay_us = queue.ready_at_us - now_us if queue.ready_at_us < inf else 0
            is_hint = is_delay_unknown(rejection)
            seconds = rejection.retry_after if is_hint else max(delay_us, 1) / US_PER_SECOND
            decision = delay_decision(rejection, seconds, rejection.reason)
            self._reject(request, decision._replace(retry_after=seconds))
        # No waiter has been rejected, so the only delay is the store's response.
        allowance_seconds = request.quota.storage.get_latency_allowance()
        if not allowance_seconds or not request.can_wait:
            return inf
        remaining_us = max(deadline_us, queue.last_response_at_us) - now_us
        if (timeout_seconds := remaining_us / US_PER_SECOND + allowance_seconds) <= 0:
            raise TransientStoreError("the store did not respond within the call's timeout")
        return timeout_seconds

    async def _request_permits(self) -> None:
        queue = self.queue
        self._queue_version = queue.version  # before the rates are read, to detect a change
        batch = self._collect_batch() if self._uses_shared_store else [self]
        try:
            grants, result = await self._acquire_batch(batch)
        except BaseException as error:
            queue.has_unacknowledged_command = True
            if not isinstance(error, TransientStoreError):
                raise
            await self.event.wait(self._compute_retry_delay(error))
        else:
            if waiter := self._distribute_result(batch, grants, result):
                _, _, _, retry_after, _, rate, reason = result.get_decision()
                waiter._log_if_long_wait("will wait", retry_after, rate, reason)
                self._log_if_overdue()

    def _log_if_overdue(self) -> None:
        """A wait for a slot, or behind higher priorities, has no known length when it starts."""
        queue = self.queue
        if (rejection := queue.rejection) is None:
            return
        for waiter in queue.waiters[:1] + queue.waiters[-1:]:
            if isinstance(waiter, Waiter):
                request = waiter.requests[queue.blocker_index]
                if queue.warned_until_us < request.started_at_us:
                    seconds = (request.get_time_us() - request.started_at_us) / US_PER_SECOND
                    waiter._log_if_long_wait(
                        "has waited", seconds, rejection.rate, rejection.reason
                    )

    def _log_if_long_queue(self) -> None:
        """Estimate this call's wait as if each call ahead of it had the same cost."""
        queue, request = self.queue, self.requests[self.queue.blocker_index]
        earlier_count = self._count_earlier()
        for algorithm in request.limiter._binding.rate_set.algorithms:
            queued_cost = earlier_count * get_effective_cost(algorithm, request.cost)
            if queued_cost > algorithm.reported_limit > 0 and (
                queue.warned_until_us < request.started_at_us
            ):
                period_count = (queued_cost - algorithm.reported_limit) // algorithm.limit
                action = f"will wait behind {earlier_count} others for about"
                self._log_if_long_wait(action, period_count * algorithm.rate.per, algorithm.rate)

    @synchronized
    def _count_earlier(self) -> int:
        return self.queue.count_earlier(self)

    def _log_if_long_wait(
        self, action: str, seconds: float, rate: Rate | None, reason: Reason | None = "rate"
    ) -> None:
        """The key is omitted, since it may identify a person."""
        if self._has_logged_long_wait or not WARNING_THRESHOLD_US < seconds * US_PER_SECOND < inf:
            return
        request = self.requests[self.queue.blocker_index]
        end_us = request.get_time_us() + seconds * US_PER_SECOND * action.startswith("will")
        if end_us <= request.deadline_us:
            self._has_logged_long_wait, self.queue.warned_until_us = True, end_us
            message = "a call %s %.0f s: name=%s rate='%s' reason=%s"
            log_warning(message, action, seconds, format_value(request.quota.name), rate, reason)

    def _get_rejected_seconds(self) -> float:
        """Return the real time since this waiter, as the head, first found no free slot."""
        if self._first_rejected_at_seconds is None:
            self._first_rejected_at_seconds = monotonic()
        return monotonic() - self._first_rejected_at_seconds

    @synchronized
    def _collect_batch(self) -> list[Waiter]:
        """Return this waiter, and those behind it that have the same rates and priority."""
        followers = self.queue.waiters[1 : self.queue.batch_size]
        return [self, *cast(list[Waiter], takewhile(self._can_share_command, followers))]

    def _can_share_command(self, other: QueueMember) -> bool:
        if other is self or not isinstance(other, Waiter) or other.priority != self.priority:
            return False
        pairs = zip(self.requests, other.requests)
        return all(ours.limiter._binding is theirs.limiter._binding for ours, theirs in pairs)

    async def _acquire_batch(self, batch: list[Waiter]) -> tuple[list[Grant], AcquireResult]:
        """Return grants for the leading waiters, and the rejection of the next one, if any."""
        result = await self._execute_acquire(0, batch, self.queue)
        now_seconds = monotonic()
        grants: list[Grant] = [
            ((each,), now_seconds + each.delay_seconds) for each in result.reservations
        ]
        if self._uses_shared_store:
            self._keep_ticket(result.ticket)
        return grants, result

    @synchronized
    def _keep_ticket(self, ticket: int) -> None:
        """A waiter that was displaced from the head leaves the queue's entry to the new head."""
        queue, request = self.queue, self.request
        if queue.get_head() is self:
            queue.ticket = ticket
        elif ticket:
            queue.pending_updates.append((request.quota.storage, request.key, Dequeue(ticket)))

    async def _execute_acquire(
        self,
        index: int,
        batch: list[Waiter],
        ticket_queue: WaitQueue | None,
        age_us: int = 0,
        is_dry_run: bool = False,
        extra_ttl_us: int = 0,
    ) -> AcquireResult:
        """Acquire request `index` of each waiter. Without `ticket_queue`, leave no queue entry."""
        queue, request = self.queue, self.requests[index]
        binding, storage = request.limiter._binding, request.quota.storage
        rate_set = (
            binding.waiting_rate_set if queue.rejection is None else binding.catch_up_rate_set
        )
        request.sent_at_us = now_us = request.get_time_us()
        queue_maps = request.quota.wait_queues.active_queue_maps
        if len(queue_maps) > (binding.queues in queue_maps) and (
            (costs := self._list_earlier_costs(request))
            and (fast_path := storage.create_fast_path(rate_set))
            and not (decision := fast_path.peek_behind(request.key, request.cost, costs))
        ):
            return AcquireResult((), decision, 0, MEMORY_POLL_SECONDS)
        if not self._uses_shared_store:
            command = make_tuple(Acquire, (rate_set, (request.cost,), None, 0, is_dry_run))
            return await storage.execute(self._event_factory, request.key, command)
        if now_us - queue.expected_retry_at_us > queue.max_lateness_us:
            queue.max_lateness_us = min(int(now_us - queue.expected_retry_at_us), MAX_LATENESS_US)
        queue.expected_retry_at_us = inf
        position = QueuePosition()
        if ticket_queue is not None:
            timeout_us = _compute_remaining_us(request.deadline_us, now_us)
            entry_ttl_us = 2 * queue.max_lateness_us + extra_ttl_us
            position = QueuePosition(
                ticket_queue.ticket, timeout_us, entry_ttl_us, age_us, self.priority
            )
        requests = [waiter.requests[index] for waiter in batch]
        max_delay_us = _compute_remaining_us(min(each.deadline_us for each in requests), now_us)
        costs = [each.cost for each in requests]
        command = Acquire(rate_set, costs, position, max_delay_us, is_dry_run)
        timeout_seconds = request.get_store_timeout()
        return await storage.execute(self._event_factory, request.key, command, timeout_seconds)

    @synchronized
    def _list_earlier_costs(self, request: PermitRequest) -> list[int]:
        """Return the costs of the earlier heads that wait for the same usage under other rates.

        A shared store orders those by its own queue.
        """
        binding, costs = request.limiter._binding, []
        for queues in request.quota.wait_queues.active_queue_maps - {binding.queues}:
            head = queues[request.key].get_head() if request.key in queues else None
            if head and head.sequence_number < self.sequence_number and not head.is_stalled(self):
                other = cast(Waiter, head).request  # a `Claim` has one too
                if other.limiter._binding.rate_set.state_ids & binding.rate_set.state_ids:
                    costs.append(other.cost)
        return costs

    @synchronized
    def _distribute_result(
        self, batch: list[Waiter], grants: list[Grant], result: AcquireResult
    ) -> Waiter | None:
        """Return the waiter that is rejected, if it must now wait for that reason."""
        queue = self.queue
        request, has_refunds = self.requests[queue.blocker_index], queue.has_unacknowledged_command
        is_current = queue.version == self._queue_version
        queue.last_response_at_us, queue.outage = request.get_time_us(), None
        for waiter, (reservations, ready_at_seconds) in zip(batch, grants):
            if waiter not in queue:  # it left while the command was in flight
                queue.pending_updates += waiter._build_cancellations(reservations)
                has_refunds = True
                continue
            queue.remove(waiter)
            waiter.reservations, waiter.ready_at_seconds = reservations, ready_at_seconds
            queue.admitted[waiter] = None
            if waiter is not self:
                waiter.wake()
        if has_refunds:
            allowance_us = request.quota.storage.get_latency_allowance() * US_PER_SECOND
            queue.has_unacknowledged_command = False
            queue.refunds_due_at_us = queue.last_response_at_us + allowance_us
        if self._uses_shared_store:
            queue.batch_size = min(max(2 * len(grants), MIN_BATCH_SIZE), MAX_BATCH_SIZE)
        queue.ready_at_us = queue.retry_at_us = -inf
        head = queue.get_head()
        if head and head is not self:
            head.wake()
        if result.decision is None or not is_current or head is not batch[len(grants)]:
            return None
        rejected = batch[len(grants)]
        if is_delay_unknown(result.decision):
            rejected._schedule_slot_poll(result.decision, result.retry_delay_seconds)
        else:
            self._record_rejection(request, result.decision, result.retry_delay_seconds)
        return rejected

    def _schedule_slot_poll(self, rejection: Decision, retry_delay_seconds: float) -> None:
        """A slot may be free at any time, so only a deadline that has passed ends a wait."""
        queue, waited_seconds = self.queue, self._get_rejected_seconds()
        request = self.requests[queue.blocker_index]
        now_us, is_manual = request.get_time_us(), request.quota.wait_queues.manual_clock
        queue.set_delay_cause(rejection)
        queue.ready_at_us = now_us + 1
        queue.wake_expiring_waiters(queue.ready_at_us, self)
        if (
            is_manual
            and waited_seconds > HOLDER_GRACE_SECONDS
            and queue.get_min_deadline_us() < inf
        ):
            queue.retry_at_us = max(queue.get_min_deadline_us(), now_us + 1)
            return
        seconds = min(retry_delay_seconds, MEMORY_POLL_SECONDS)
        if request.quota.storage.get_latency_allowance() or is_manual:
            seconds = min(max(waited_seconds / 16, MIN_SLOT_POLL_SECONDS), MAX_SLOT_POLL_SECONDS)
        self._poll_delay_seconds = min(seconds, (request.deadline_us - now_us) / US_PER_SECOND)
        queue.expected_retry_at_us = request.sent_at_us + seconds * US_PER_SECOND

    def _record_rejection(
        self, request: PermitRequest, rejection: Decision, retry_delay_seconds: float
    ) -> None:
        queue = self.queue
        queue.set_delay_cause(rejection)
        if rejection.retry_after == inf:
            queue.ready_at_us = inf
            return
        delay_us = round(rejection.retry_after * US_PER_SECOND)
        if request.quota.wait_queues.manual_clock:
            ready_at_us = queue.retry_at_us = request.sent_at_us + delay_us
        else:
            now_us = request.get_time_us()
            retry_us = min(delay_us, min(retry_delay_seconds, MAX_SLEEP_SECONDS) * US_PER_SECOND)
            ready_at_us, queue.retry_at_us = now_us + delay_us, now_us + retry_us
            queue.expected_retry_at_us = request.sent_at_us + retry_us
            if now_us < (refund_deadline_us := min(queue.refunds_due_at_us, request.deadline_us)):
                # The pending refunds may free enough capacity, so no waiter is rejected yet.
                queue.retry_at_us = min(queue.retry_at_us, refund_deadline_us)
                return
        queue.ready_at_us = queue.last_ready_at_us = ready_at_us
        queue.wake_expiring_waiters(ready_at_us)

    @synchronized
    def _compute_retry_delay(self, outage: TransientStoreError) -> float:
        """Return the seconds until the next attempt, or raise if there is no time for one."""
        queue, now_seconds = self.queue, monotonic()
        request = self.requests[queue.blocker_index]
        remaining_us = request.deadline_us - request.get_time_us() if request.can_wait else 0
        if queue.outage is None:
            queue.outage_started_at_seconds = now_seconds
            if remaining_us > 0:
                message = "waiting up to %d s for the store (%s)"
                log_warning(message, MAX_RETRY_DURATION_SECONDS, outage)
        queue.set_delay_cause(queue.rejection, outage)
        queue.wake_expiring_waiters(request.get_time_us() + 1)
        elapsed_seconds = now_seconds - max(
            queue.outage_started_at_seconds, self._started_at_seconds
        )
        seconds = min(remaining_us / US_PER_SECOND, MAX_RETRY_DURATION_SECONDS - elapsed_seconds)
        if seconds <= 0:
            raise outage
        return min(RETRY_INTERVAL_SECONDS, seconds)

    def _leave_when_ready(self) -> float:
        """Return the seconds until this admitted waiter may leave. At 0 or less it has left."""
        queue, (queues, key) = self.queue, self._location
        is_next = next(iter(queue.admitted)) is self
        ready_at_seconds = self.ready_at_seconds + (0 if is_next else FIFO_RELEASE_TIMEOUT_SECONDS)
        if (sleep_seconds := ready_at_seconds - monotonic()) <= 0:
            self._remove_from_queue()
            binding = self.request.limiter._binding
            if (
                queues is binding.queues
                and binding.catch_up_rate_set is not binding.waiting_rate_set
            ):
                queues.retain_empty_queue(key, queue)
            else:
                queues.remove_if_empty(key)
        return sleep_seconds

    def _remove_from_queue(self) -> None:
        queue = self.queue
        self._is_queued = False
        if self in queue.admitted:
            del queue.admitted[self]
        else:
            was_head = queue.get_head() is self
            queue.remove(self)
            head = queue.get_head()
            if was_head and head and self._shares_rejection(head):
                head.wake()
            elif was_head:
                queue.invalidate_head()
        if queue.admitted:
            next(iter(queue.admitted)).wake()

    def _shares_rejection(self, other: QueueMember) -> bool:
        """Return whether this call's rejection applies to `other`, which saves a command."""
        if not isinstance(other, Waiter) or not self._can_share_command(other):
            return False
        ours, theirs = (each.requests[self.queue.blocker_index] for each in (self, other))
        is_too_late = self.queue.ready_at_us > max(ours.deadline_us, theirs.deadline_us)
        return is_too_late and ours.cost == theirs.cost

    @synchronized
    def _dequeue(self) -> None:
        queues, key = self._location
        self._remove_from_queue()
        self.queue.pending_updates += release_ticket(self.queue, self.request)
        queues.remove_if_empty(key)

    def _abort_wait(self) -> None:
        if hasattr(self, "queue"):
            self._dequeue()
            submit_updates(self._take_pending_updates())
        submit_updates(self._build_cancellations(self.reservations or self.revoked_reservations))

    def _build_cancellations(self, reservations: Sequence[Reservation]) -> list[PendingUpdate]:
        return [
            update
            for request, reservation in zip(self.requests, reservations)
            for update in request.build_cancellation(reservation)
        ]


def release_ticket(queue: WaitQueue, request: PermitRequest) -> list[PendingUpdate]:
    """Return the update that removes the queue's entry from the store, if it has no waiters."""
    if queue.waiters or not queue.ticket:
        return []
    ticket, queue.ticket = queue.ticket, 0
    return [(request.quota.storage, request.key, Dequeue(ticket))]


def _compute_remaining_us(deadline_us: float, now_us: int) -> int:
    return int(min(max(deadline_us - now_us, 0), 100 * US_PER_YEAR))
