"""Holds requests back by what their server has said, for all the clients on one limiter."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from time import monotonic

from .. import ConcurrencyLimiter, Limiter, ManualClock, Permit
from ..core.validation import Key
from ..limiter.permit import CompositePermit
from ..runtime import fork
from ..runtime.events import EventFactory
from ..runtime.locks import ForkSafeLockMixin, synchronized
from .headers import ServerFeedback
from .server_quota import KeyState, SendDelay, SentRequest, ServerPause

MIN_EVICTION_SIZE = 1024
MIN_POLL_SECONDS, MAX_POLL_SECONDS = 0.002, 0.1
RESPONSE_GRACE_SECONDS = 1.0
"""The real time that a response gets to arrive, before a manual clock jumps to the delay's end."""


class Admission:
    """One request's progress through the tracker. `Tracker.prepare` fills it in."""

    __slots__ = ("is_reserved", "key", "pacer", "sent_request", "state", "stored_pause")

    state: KeyState
    pacer: Limiter | None
    """Its permit must be acquired with the others, while the key's rate is lowered."""
    stored_pause: ServerPause | None
    """A pause that was in the storage before the request began to acquire its permits."""

    def __init__(self, key: Key) -> None:
        self.key, self.is_reserved, self.pacer = key, False, None
        self.sent_request: SentRequest | None = None


class ServerQuotaTimeout(Exception):
    def __init__(self, delay_seconds: float) -> None:
        self.delay_seconds = delay_seconds


class Tracker(ForkSafeLockMixin):
    """A request calls `prepare`, acquires its permits, and calls `try_start`.

    If either says so, it calls `wait_for_quota` and starts again.
    """

    def __init__(self, manual_clock: ManualClock | None) -> None:
        super().__init__()
        self._manual_clock = manual_clock
        self.get_time: Callable[[], float] = manual_clock or monotonic
        self._clear_states()
        fork.register_after_fork(self._clear_states)

    def _clear_states(self) -> None:
        self._states: dict[Key, KeyState] = {}
        self._next_eviction_size = MIN_EVICTION_SIZE
        self._queue: ConcurrencyLimiter | None = None
        """Orders a key's waiting requests. Only the one that holds its slot polls."""

    def _get_state(self, key: Key) -> KeyState:
        state = self._states.get(key)
        if state is None:
            if len(self._states) >= self._next_eviction_size:
                now = self.get_time()
                self._states = {key: s for key, s in self._states.items() if s.is_active(now)}
                self._next_eviction_size = MIN_EVICTION_SIZE + 2 * len(self._states)
            state = self._states[key] = KeyState()
        return state

    @synchronized
    def on_reset(self, key: Key) -> None:
        if state := self._states.get(key):
            state.clear()

    @synchronized
    def prepare(self, admission: Admission) -> bool:
        """Return False if the request must first wait for the server's quota."""
        state = admission.state = self._get_state(admission.key)
        pause, backoff, now = state.pause, state.backoff, self.get_time()
        admission.stored_pause = pause if pause is not None and pause.is_stored else None
        admission.pacer = backoff.get_pacer(now, self._manual_clock) if backoff else None
        if admission.pacer is None:
            state.backoff = None  # the key has recovered
        if admission.is_reserved or (pause is not None and state.is_paused(now)):
            return True
        return not (state.queued_count or state.compute_delay(now, 0))

    @synchronized
    def try_start(self, admission: Admission) -> bool:
        """Count a request that has its permits as sent, unless it must give them up and wait."""
        self.release_reservation(admission)
        state, now = self._get_state(admission.key), self.get_time()
        if state.pause is not None and state.is_paused(now):
            if state.pause is not admission.stored_pause:
                return False
            state.on_pause_removal()
        if (state.backoff is not None and admission.pacer is None) or state.compute_delay(now, 0):
            return False
        admission.sent_request = state.start_request(now)
        return True

    @synchronized
    def release_reservation(self, admission: Admission) -> None:
        if admission.is_reserved:
            admission.is_reserved = False
            admission.state.reserved_count -= 1

    async def wait_for_quota(
        self, event_factory: EventFactory, admission: Admission, priority: int, deadline: float
    ) -> None:
        """Wait, in order, until the server's quota has room for this request and the earlier ones.

        A pause or a lowered rate is left to the limiters, which the request then waits for.
        """
        state, queue = self._join_queue(admission)
        timeout = max(deadline - self.get_time(), 0)
        slot = CompositePermit([queue.limit(admission.key, timeout=timeout, priority=priority)])
        try:
            await slot.acquire(event_factory)
            await self._poll_quota(event_factory, admission, deadline)
        finally:
            self._leave_queue(state)
            slot.release()

    @synchronized
    def _join_queue(self, admission: Admission) -> tuple[KeyState, ConcurrencyLimiter]:
        if self._queue is None:
            self._queue = ConcurrencyLimiter(1, store="memory://", clock=self._manual_clock)
        state = admission.state = self._get_state(admission.key)
        state.queued_count += 1
        return state, self._queue

    @synchronized
    def _leave_queue(self, state: KeyState) -> None:
        state.queued_count -= 1

    async def _poll_quota(
        self, event_factory: EventFactory, admission: Admission, deadline: float
    ) -> None:
        event, started_at_seconds = event_factory(), monotonic()
        while delay := self._try_reserve(admission):
            now, waited_seconds = self.get_time(), monotonic() - started_at_seconds
            if now + (0 if delay.may_end_sooner else delay.seconds) >= deadline:
                raise ServerQuotaTimeout(delay.seconds)
            seconds = min(delay.seconds, deadline - now)
            if self._manual_clock and (
                not delay.may_end_sooner or waited_seconds > RESPONSE_GRACE_SECONDS
            ):
                await event.wait_on_manual_clock(self._manual_clock, now + seconds)
            elif delay.may_end_sooner:
                interval_seconds = max(waited_seconds / 16, MIN_POLL_SECONDS)
                await event.wait(min(interval_seconds, MAX_POLL_SECONDS, seconds))
            else:
                await event.wait(min(seconds, MAX_POLL_SECONDS))  # a reset may end it

    @synchronized
    def _try_reserve(self, admission: Admission) -> SendDelay | None:
        state, now = admission.state, self.get_time()
        is_left_to_limiter = state.is_paused(now) and state.pause and state.pause.is_stored
        delay = state.compute_delay(now, state.reserved_count)
        if delay and not (is_left_to_limiter and not state.reserved_count):
            return delay
        admission.is_reserved = True
        state.reserved_count += 1
        return None

    @synchronized
    def cancel_request(self, request: SentRequest) -> None:
        request.state.cancel_request(request)

    @synchronized
    def finish_request(
        self,
        request: SentRequest,
        status: int,
        feedback: ServerFeedback,
        max_pause_seconds: float,
        permits: Sequence[Permit],
    ) -> tuple[ServerPause, float] | None:
        """`status` is 0 without a response. Return any pause to store, and its seconds.

        With `max_pause_seconds=0`, an exhausted quota leads to a probe instead.
        """
        state, now = request.state, self.get_time()
        seconds = state.finish_request(request, feedback, now, max_pause_seconds)
        if status and not (status == 429 and seconds):
            backoff_seconds = state.record_status(request, status == 429, now, permits)
            seconds = max(seconds, backoff_seconds)
        if not seconds:
            return None
        is_capped, seconds = seconds > max_pause_seconds, min(seconds, max_pause_seconds)
        pause = state.start_pause(now, seconds, is_capped)
        return (pause, seconds) if seconds else None
