"""What one server has said about one key: its remaining quotas, a pause, or a lowered rate.

A reported `remaining` is stale on arrival. The server had counted every request that completed
before this one was sent, and possibly any of the others. The first fact gives a lower bound for
`max_sent_count`, the value that `sent_count` may reach; the second gives an upper bound.

An estimate that causes a pause is then discarded, so that the pause in the storage alone holds the
key, and a reset from any process ends it.

Times are in seconds, on the limiter's clock. The tracker's lock guards every method.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from .. import Permit
from .backoff import Backoff, compute_configured_rate
from .headers import ServerFeedback, ServerQuota

PROBE_TIMEOUT_SECONDS = 1.0
"""How long other requests wait for the response to a probe request."""
MAX_QUOTAS_PER_KEY = 16
ROUNDING_TOLERANCE = 1e-5
"""In requests or seconds. A limiter rounds times to microseconds."""


class QuotaEstimate(NamedTuple):
    max_sent_count: float
    updated_at: float
    refill_per_second: float
    expires_at: float

    def compute_max_sent_count(self, now: float) -> float:
        elapsed_seconds = min(now, self.expires_at) - self.updated_at
        return self.max_sent_count + elapsed_seconds * self.refill_per_second

    def compute_delay_seconds(self, sent_count: int, now: float) -> float | None:
        """Return None if one more request fits, or the time until it does or the quota resets."""
        deficit = sent_count + 1 - self.compute_max_sent_count(now)
        if deficit <= ROUNDING_TOLERANCE * (1 + self.refill_per_second):
            return None
        ttl_seconds = max(self.expires_at - ROUNDING_TOLERANCE - now, 0) and self.expires_at - now
        if self.refill_per_second:
            return min(deficit / self.refill_per_second, ttl_seconds)
        return ttl_seconds


class ServerPause:
    __slots__ = ("end_time", "is_stored")

    def __init__(self, end_time: float) -> None:
        self.end_time = end_time
        self.is_stored: bool | None = None
        """Whether the limiter has it; None until its storage has responded."""


class SendDelay(NamedTuple):
    seconds: float
    may_end_sooner: bool
    """Whether it depends on a response that has not arrived."""


class SentRequest(NamedTuple):
    state: KeyState
    sequence_number: int
    completed_before_count: int
    sent_at: float


class KeyState:
    __slots__ = (
        "_allowed_count",
        "_counting_started_at",
        "_estimates",
        "_last_sequence_number",
        "_needs_probe",
        "_probe",
        "_sent_count",
        "backoff",
        "in_flight_count",
        "pause",
        "queued_count",
        "reserved_count",
    )

    def __init__(self) -> None:
        self._sent_count = self._last_sequence_number = self.in_flight_count = 0
        self.queued_count = self.reserved_count = 0
        """The requests that wait for the server's quota, and those that have since been let in."""
        self._allowed_count, self._counting_started_at = 0, 0.0
        self.clear()

    def clear(self) -> None:
        self._estimates: dict[str, QuotaEstimate] = {}
        self._needs_probe = False
        """True if the server's quota is unknown, so the next request is sent alone to read it."""
        self._probe: SentRequest | None = None
        self.pause: ServerPause | None = None
        self.backoff: Backoff | None = None

    def is_active(self, now: float) -> bool:
        return bool(
            self.in_flight_count
            or self.queued_count
            or self.reserved_count
            or self.is_paused(now)
            or (self.backoff and self.backoff.compute_rate(now) < self.backoff.max_rate)
            or any(now < estimate.expires_at for estimate in self._estimates.values())
        )

    def is_paused(self, now: float) -> bool:
        return self.pause is not None and now < self.pause.end_time - ROUNDING_TOLERANCE

    def on_pause_removal(self) -> None:
        """The limiter allowed a call during the pause, so another process has reset the key."""
        self.clear()
        self._needs_probe = True

    def compute_delay(self, now: float, earlier_count: int) -> SendDelay | None:
        """Return the wait of a request behind `earlier_count` others that are not yet sent."""
        if self.pause is not None and not self.pause.is_stored and self.is_paused(now):
            return SendDelay(self.pause.end_time - now, self.pause.is_stored is None)
        if self._probe is not None:
            probe_seconds = self._probe.sent_at + PROBE_TIMEOUT_SECONDS - now
            if probe_seconds > ROUNDING_TOLERANCE:
                return SendDelay(probe_seconds, True)
        delay_seconds = 0.0
        for name, estimate in list(self._estimates.items()) if self._estimates else ():
            seconds = estimate.compute_delay_seconds(self._sent_count + earlier_count, now)
            if seconds == 0:
                del self._estimates[name]
                self._needs_probe = True
            delay_seconds = max(delay_seconds, seconds or 0)
        if delay_seconds:
            return SendDelay(delay_seconds, bool(self.in_flight_count or earlier_count))
        return (
            SendDelay(PROBE_TIMEOUT_SECONDS, True) if self._needs_probe and earlier_count else None
        )

    def start_request(self, now: float) -> SentRequest:
        completed_count = self._sent_count - self.in_flight_count
        self._sent_count += 1
        self._last_sequence_number += 1
        self.in_flight_count += 1
        request = SentRequest(self, self._last_sequence_number, completed_count, now)
        if self._needs_probe:
            self._needs_probe, self._probe = False, request
        return request

    def cancel_request(self, request: SentRequest) -> None:
        """Undo `start_request` for a request that did not reach the server."""
        self._sent_count -= 1
        self.in_flight_count -= 1
        if self._probe is request:
            self._needs_probe, self._probe = True, None

    def finish_request(
        self, request: SentRequest, feedback: ServerFeedback, now: float, max_ttl_seconds: float
    ) -> float:
        """Count a response or a failure. Return the seconds until the server allows another."""
        self.in_flight_count -= 1
        if self._probe is request:
            self._probe = None
        pause_seconds = 0.0
        for quota in feedback.quotas:
            pause_seconds = max(pause_seconds, quota.compute_pause_seconds())
            if request_quota := quota.convert_to_requests():
                self._update_estimate(request_quota, request, now, max_ttl_seconds)
            else:
                self._estimates.pop(quota.name, None)
        if feedback.retry_after_seconds:
            return feedback.retry_after_seconds
        for estimate in () if self.in_flight_count or pause_seconds else self._estimates.values():
            if not estimate.refill_per_second:  # no response is left to raise the estimate
                seconds = estimate.compute_delay_seconds(self._sent_count, now)
                pause_seconds = max(pause_seconds, seconds or 0)
        return pause_seconds

    def _update_estimate(
        self, quota: ServerQuota, request: SentRequest, now: float, max_ttl_seconds: float
    ) -> None:
        previous = self._estimates.get(quota.name)
        if previous is None and len(self._estimates) >= MAX_QUOTAS_PER_KEY:
            return
        max_sent_count: float = quota.remaining + request.completed_before_count + 1
        if previous and now < previous.expires_at:
            max_sent_count = max(max_sent_count, previous.compute_max_sent_count(now))
        if not self.in_flight_count:  # the next request is sent alone, so its response is exact
            max_sent_count = max(max_sent_count, self._sent_count + min(quota.remaining, 1))
        self._estimates[quota.name] = QuotaEstimate(
            min(max_sent_count, quota.remaining + self._sent_count),
            now,
            quota.compute_min_refill_rate(),
            now + min(quota.reset_after_seconds, max_ttl_seconds),
        )

    def record_status(
        self, request: SentRequest, is_rejected: bool, now: float, permits: Sequence[Permit]
    ) -> float:
        """Record a 429 that has no usable headers, or a success. Return the seconds to pause."""
        if self.backoff is None:
            if is_rejected:
                rate = compute_configured_rate(permits)
                self.backoff = Backoff(rate, self._allowed_count, self._counting_started_at)
            else:
                # Count about a second or a few intervals, for the throughput before a first 429.
                excess_seconds = now - self._counting_started_at - 1
                if not self._allowed_count or (
                    excess_seconds > 0
                    and excess_seconds > 4 / compute_configured_rate(permits).peak
                ):
                    self._allowed_count, self._counting_started_at = 0, request.sent_at
                self._allowed_count += 1
                return 0
        if is_rejected:
            return self.backoff.record_rejection(
                request.sequence_number, self._last_sequence_number, now
            )
        self.backoff.record_success(request.sequence_number, request.sent_at)
        return 0

    def start_pause(self, now: float, seconds: float, needs_probe: bool) -> ServerPause:
        """Replace the exhausted estimates with a pause, which the caller must store."""
        end_time = now + seconds
        for name, estimate in list(self._estimates.items()):
            if estimate.compute_delay_seconds(self._sent_count, now) is None:
                continue
            if estimate.refill_per_second and estimate.expires_at > end_time:
                count = max(estimate.compute_max_sent_count(end_time), estimate.max_sent_count + 1)
                self._estimates[name] = estimate._replace(max_sent_count=count, updated_at=end_time)
            else:
                del self._estimates[name]
                needs_probe = True
        self._needs_probe |= needs_probe
        pause = ServerPause(end_time)
        if self.pause is None or end_time >= self.pause.end_time:
            self.pause = pause
        return pause
