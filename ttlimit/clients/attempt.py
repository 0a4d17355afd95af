"""One request on the wire, from acquiring its permits to the end of its response.

The logic for all libraries is here. An adapter reports that a request is about to ask for a
connection, that it is about to be written, and that it received a response or failed.
"""

from __future__ import annotations

from collections.abc import Coroutine, Sequence
from datetime import timedelta
from math import inf

from .. import Decision, Permit, RateLimitExceeded, StoreUnavailable
from ..core.errors import log_warning
from ..core.period import US_PER_SECOND
from ..limiter.permit import CompositePermit, end_block
from ..runtime.events import EventFactory, TaskEvent
from ..storage.commands import PendingUpdate, apply_updates, submit_updates
from .client_limit import ClientLimits
from .headers import NO_FEEDBACK, ServerFeedback
from .server_quota import ServerPause
from .tracker import Admission, ServerQuotaTimeout

MIN_PERMIT_LIFETIME_SECONDS = 0.02
"""A permit is renewed if its request is written later than this, and than the limiter's margin."""
MAX_EXCUSED_CONNECT_SECONDS = 0.5
MAX_WAIT_ON_CONNECTION_SECONDS = 2
MAX_REQUEUE_COUNT = 3
"""Then the request is written, since a busy event loop can delay it every time."""
RENEWAL_PRIORITY = 10
"""Above any caller's, since the request was already allowed once."""


class RequestRequeued(Exception):
    """The request must give up its connection, acquire its permits again, and then be resent."""


class RequestAttempt:
    __slots__ = (
        "__weakref__",
        "_acquired_at",
        "_admission",
        "_connect_started_at",
        "_deadlines",
        "_has_response",
        "_is_renewal",
        "_is_tracked",
        "_permits",
        "_request",
        "_requeue_count",
        "_tracker",
        "is_written",
        "limits",
        "reported_limits",
    )

    def __init__(self, limits: ClientLimits, request: object) -> None:
        self.limits, self._request = limits, request
        self._tracker = limits[limits.tracked_index].get_tracker()
        self._is_tracked = bool(limits.follower_indexes)
        self._permits: Sequence[Permit] = ()
        """One for each limit, and then the pacer's if there is one. Empty unless they are held."""
        self._deadlines: list[float] = []
        self._requeue_count = 0
        self.reported_limits: Sequence[object] = ()
        """Those whose `on_decision` has seen this request."""
        self.is_written = self._is_renewal = self._has_response = False

    async def acquire(self, event_factory: EventFactory) -> None:
        """Wait until both the limiters and the server's quota allow the request."""
        if self._permits:
            if self._is_renewal:
                await self._renew(event_factory, inf)
            if self._permits:
                return
        tracker, limits = self._tracker, self.limits
        permits = [limit.create_permit(self._request) for limit in limits]
        admission = self._admission = Admission(permits[limits.tracked_index].key)
        if not self._deadlines:
            self._deadlines = [_compute_deadline(tracker.get_time(), each) for each in permits]
        try:
            while True:
                if not self._is_tracked:
                    await self._acquire_permits(event_factory, permits)
                    break
                if tracker.prepare(admission):
                    pacer_permits = [admission.pacer.limit()] if admission.pacer else []
                    await self._acquire_permits(event_factory, permits + pacer_permits)
                    if tracker.try_start(admission):
                        break
                    await apply_updates(event_factory, self.cancel())
                await self._wait_for_server(event_factory, permits[limits.tracked_index])
                permits = [each.copy() for each in permits]
        except BaseException:
            tracker.release_reservation(admission)
            raise

    async def _acquire_permits(self, event_factory: EventFactory, permits: list[Permit]) -> None:
        admission = self._admission
        try:
            if not (self.reported_limits or admission.is_reserved or admission.pacer):
                await CompositePermit(permits).acquire(event_factory)
            else:
                priority = RENEWAL_PRIORITY if self._is_renewal else 0
                await self._acquire_again(event_factory, permits, priority, inf, [])
        except RateLimitExceeded as error:
            raise self._explain_rejection(error, permits) from None
        self._permits, self.reported_limits, self._is_renewal = permits, self.limits, False
        self._acquired_at, self._connect_started_at = self._tracker.get_time(), inf

    async def _acquire_again(
        self,
        event_factory: EventFactory,
        permits: Sequence[Permit],
        priority: int,
        max_wait_seconds: float,
        cancellations: list[PendingUpdate],
    ) -> None:
        """All the waits of one request share its timeouts, and report one event to each limiter."""
        now, limits, waiting_permits, are_silent = self._tracker.get_time(), self.limits, [], []
        for index, permit in enumerate(permits):
            deadline = self._deadlines[index] if index < len(limits) else min(self._deadlines)
            if not permit.is_held:
                seconds = min(max(deadline - now, 0), max_wait_seconds)
                permit.timeout_us = None if seconds == inf else round(seconds * US_PER_SECOND)
                waiting_permits.append(permit)
                are_silent.append(index < len(limits) and limits[index] in self.reported_limits)
        composite = CompositePermit(waiting_permits, None, priority)
        await composite.wait(event_factory, are_silent, cancellations)

    async def _wait_for_server(self, event_factory: EventFactory, permit: Permit) -> None:
        admission, deadline = self._admission, min(self._deadlines)
        try:
            await self._tracker.wait_for_quota(event_factory, admission, permit.priority, deadline)
        except (RateLimitExceeded, ServerQuotaTimeout) as error:
            seconds = error.delay_seconds if isinstance(error, ServerQuotaTimeout) else 1.0
            rate = permit.rate_set.algorithms[0].rate
            decision = Decision(False, rate.limit, 0, seconds, seconds, rate, "pause")
            cause = "waits for the quota that the server has reported"
            raise self._report_rejection(permit, decision, cause) from None

    def _report_rejection(
        self, permit: Permit, decision: Decision, cause: str
    ) -> RateLimitExceeded:
        """For a rejection that the permit's limiter has not made, and so has not reported."""
        self.limits[self.limits.tracked_index].quota.emit_event(permit.key, permit.cost, decision)
        return RateLimitExceeded(decision, permit.key, permit.cost, cause)

    def _explain_rejection(
        self, error: RateLimitExceeded, permits: list[Permit]
    ) -> RateLimitExceeded:
        if not self._is_tracked or error.decision.retry_after == inf:
            return error
        state, pacer = self._admission.state, self._admission.pacer
        if error.reason == "pause" and state.is_paused(self._tracker.get_time()):
            cause = "is paused by the server's 429 or rate limit headers"
            return RateLimitExceeded(error.decision, self._admission.key, cause=cause)
        if pacer and error.key is None and str(error.rate) == pacer.rate:
            cause = "has a lowered rate, since the server responded with 429"
            return self._report_rejection(permits[self.limits.tracked_index], error.decision, cause)
        return error

    def on_connect(self) -> None:
        """The request has left the pool's queue, and opens a new connection."""
        if self._connect_started_at == inf:
            self._connect_started_at = self._tracker.get_time()

    def on_write(
        self, event_factory: EventFactory, can_wait: bool = True
    ) -> Coroutine[None, None, None] | None:
        """Return what the caller must await before it writes the request, if anything."""
        if self.is_written or not self._permits:
            return None
        now = self._tracker.get_time()
        if now - self._acquired_at > MIN_PERMIT_LIFETIME_SECONDS and self._is_stale(now):
            self._is_renewal, self._requeue_count = True, self._requeue_count + 1
            if can_wait:
                return self._renew_on_connection(event_factory)
            if self._requeue_count <= MAX_REQUEUE_COUNT:
                raise RequestRequeued
        self.is_written = True
        return None

    def _is_stale(self, now: float) -> bool:
        """Opening a connection delays most requests alike, so it does not change their spacing.

        A sliding window can renew a permit at no cost to its rate, and so needs no such allowance.
        """
        if self._is_tracked and self._admission.state.is_paused(now):
            return True
        age_seconds = now - self._acquired_at
        connect_seconds = min(max(now - self._connect_started_at, 0), MAX_EXCUSED_CONNECT_SECONDS)
        return any(
            age_seconds - (0 if permit.from_exit else connect_seconds)
            > max(permit.rate_set.min_margin_us / US_PER_SECOND, MIN_PERMIT_LIFETIME_SECONDS)
            for permit in self._permits
            if not permit.holds_slots
        )

    async def _renew_on_connection(self, event_factory: EventFactory) -> None:
        await self._renew(event_factory, MAX_WAIT_ON_CONNECTION_SECONDS)
        if not self._permits:
            raise RequestRequeued
        self.is_written = True

    async def _renew(self, event_factory: EventFactory, max_wait_seconds: float) -> None:
        """Exchange the rate permits for ones that start now, or else release every permit."""
        old_permits = self._permits
        permits = [each if each.holds_slots else each.copy() for each in old_permits]
        cancellations = CompositePermit(
            [each for each in old_permits if not each.holds_slots]
        ).cancel()
        # The time in the pool's queue was not a wait for a permit.
        queued_seconds = self._tracker.get_time() - self._acquired_at
        self._deadlines = [deadline + queued_seconds for deadline in self._deadlines]
        try:
            if not all(each.holds_slots for each in permits):
                arguments = permits, RENEWAL_PRIORITY, max_wait_seconds, cancellations
                await self._acquire_again(event_factory, *arguments)
        except RateLimitExceeded:
            await apply_updates(event_factory, self.cancel())
        else:
            self._permits, self._is_renewal = permits, False
            self._acquired_at, self._connect_started_at = self._tracker.get_time(), inf

    def handle_response(
        self, event_factory: EventFactory, status: int, feedback: ServerFeedback
    ) -> Coroutine[None, None, None] | None:
        """Release the rate permits. Return the writes that the caller must await, if any."""
        permits, self._permits = self._permits, [each for each in self._permits if each.holds_slots]
        self.is_written, self._has_response, pause = True, True, None
        if self._is_tracked and permits and (request := self._admission.sent_request):
            self._admission.sent_request = None
            max_pause_seconds = self.limits[self.limits.tracked_index].max_pause_seconds
            pause = self._tracker.finish_request(
                request, status, feedback, max_pause_seconds, permits[: len(self.limits)]
            )
        updates = []
        for permit in permits:
            if not permit.holds_slots:
                updates += permit.release()
        if pause is None:
            return apply_updates(event_factory, updates) if updates else None
        return self._store_pause(event_factory, permits, *pause, updates)

    async def _store_pause(
        self,
        event_factory: EventFactory,
        permits: Sequence[Permit],
        pause: ServerPause,
        seconds: float,
        updates: list[PendingUpdate],
    ) -> None:
        """A store error must not cost the caller its response."""
        is_stored = False
        try:
            for index in self.limits.follower_indexes:
                limit, key = self.limits[index], permits[index].key
                duration = timedelta(seconds=min(seconds, limit.max_pause_seconds))
                if event_factory is TaskEvent:
                    await limit.limiter.pause_async(duration, key)
                else:
                    limit.limiter.pause(duration, key)
                is_stored = True
        except StoreUnavailable as error:
            log_warning("could not pause for the %g s that a server asked for (%s)", seconds, error)
        except BaseException:
            submit_updates(updates)
            raise
        finally:
            pause.is_stored = is_stored
        await apply_updates(event_factory, updates)

    @property
    def is_awaiting_response(self) -> bool:
        return not self._has_response and bool(self._permits)

    @property
    def holds_permits(self) -> bool:
        """After the response, whether it holds slots, which `release` frees."""
        return bool(self._permits)

    def release(self) -> list[PendingUpdate]:
        """End the request. If it got no response it stays charged, so that failures are limited."""
        permits, self._permits = self._permits, ()
        if permits and self._is_tracked and (request := self._admission.sent_request):
            self._admission.sent_request = None
            if self.is_written:
                self._tracker.finish_request(request, 0, NO_FEEDBACK, 0, ())
            else:
                self._tracker.cancel_request(request)
        return CompositePermit(permits).release()

    async def release_for_retry(self, event_factory: EventFactory) -> None:
        """A retry must not wait for the slot of the response that it replaces, even if unclosed."""
        if self._has_response:
            await apply_updates(event_factory, self.release())

    def release_and_wait(self) -> None:
        """For a thread. The wait is bounded, since a finalizer may close a response."""
        if updates := self.release():
            end_block(updates, GeneratorExit)

    def cancel(self) -> list[PendingUpdate]:
        """End a request that was not sent. Return the updates that refund its permits."""
        updates, self.is_written = CompositePermit(self._permits).cancel(), False
        return updates + self.release()


def _compute_deadline(now: float, permit: Permit) -> float:
    return inf if permit.timeout_us is None else now + permit.timeout_us / US_PER_SECOND
