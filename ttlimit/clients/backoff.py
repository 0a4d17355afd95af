"""Finds a server's unpublished limit from 429 responses that have no usable headers.

An *episode* is a run of 429s. Its first one lowers the rate, and each one pauses the key for twice
as long as the last, since the server's window may stay exhausted for many intervals. The response
that ends the episode lowers the rate to the throughput that the server has allowed since the
previous episode. The rate then grows slowly at first, and later fast, as in TCP CUBIC. The further
it is below the configured rate the faster it grows, so 429s that do not depend on the rate cannot
lower it without end.

Rates are in requests a second, and times in seconds. All constants are relative to the rate.
"""

from collections.abc import Sequence
from math import exp, inf
from typing import NamedTuple

from .. import ManualClock, PacedLimiter, Permit, Rate

FIRST_DECREASE, LATER_DECREASE = 0.7, 0.92
MIN_THROUGHPUT_DECREASE = 0.55
"""A low throughput may be due to low demand, so one episode lowers the rate by at most this."""
MIN_THROUGHPUT_SAMPLE = 3
MAX_GROWTH_STEPS_PER_SECOND = 10
"""The rate grows with each interval, but slowly enough for a window of a second to report it."""
LINEAR_GROWTH_STEPS, CUBIC_GROWTH_STEPS = 2000, 500
FIRST_PAUSE_INTERVALS = 2
MAX_PAUSE_SECONDS, MAX_PAUSE_INTERVALS = 60, 8
PACER_PERIOD_SECONDS = 7 * 86_400
"""A pacer has a long period and an integer limit, so that a new rate keeps its state."""
PACER_TOLERANCE = 0.005
ASSUMED_BURST_RATE = 10
"""For each slot of a client that has no rate, and at most for a quota with a long period."""
BURST_SECONDS = 60


class ConfiguredRate(NamedTuple):
    average: float
    """What the client's limits allow over time, at the cost of the current request."""
    peak: float
    """Where backoff starts and ends. It is higher for a quota that clients spend in bursts."""


def compute_configured_rate(permits: Sequence[Permit]) -> ConfiguredRate:
    """Return the lowest rates that the shortest period of any limiter allows."""
    average, burst = inf, float(ASSUMED_BURST_RATE)
    for permit in permits:
        rate = permit.rate_set.algorithms[0].rate
        if not permit.holds_slots:
            average = min(average, rate.limit / rate.per / (permit.cost or 1))
            burst = min(burst, rate.limit / min(rate.per, BURST_SECONDS))
    if not 0 < average < inf:
        average = ASSUMED_BURST_RATE * (rate.limit or 1)
    return ConfiguredRate(average, max(average, burst))


class Backoff:
    """One key's lowered rate."""

    __slots__ = (
        "_allowed_count",
        "_average_rate",
        "_base_rate",
        "_cycle_started_at",
        "_growth_starts_at",
        "_last_ignored_number",
        "_pacer",
        "_pacer_limit",
        "_rejection_count",
        "max_rate",
    )

    def __init__(self, rate: ConfiguredRate, allowed_count: int, cycle_started_at: float) -> None:
        """The server has allowed `allowed_count` requests since `cycle_started_at`."""
        self.max_rate = self._base_rate = rate.peak
        self._average_rate = rate.average
        self._allowed_count, self._cycle_started_at = allowed_count, cycle_started_at
        self._growth_starts_at = inf
        self._last_ignored_number = self._rejection_count = self._pacer_limit = 0
        self._pacer: PacedLimiter | None = None

    def compute_rate(self, now: float) -> float:
        """The result is `max_rate` once the key has recovered."""
        elapsed_seconds = max(now - self._growth_starts_at, 0)
        step_count = elapsed_seconds * min(self._base_rate, MAX_GROWTH_STEPS_PER_SECOND)
        increase = step_count / LINEAR_GROWTH_STEPS * max(self._average_rate, self._base_rate)
        factor = exp(min((step_count / CUBIC_GROWTH_STEPS) ** 3, 100))
        return min(self._base_rate * factor + increase, self.max_rate)

    def get_pacer(self, now: float, clock: ManualClock | None) -> PacedLimiter | None:
        """Return the limiter that spaces the key's requests, or None once it has recovered."""
        if (rate := self.compute_rate(now)) >= self.max_rate:
            return None
        limit = min(max(round(rate * PACER_PERIOD_SECONDS), 1), 10**12)
        if self._pacer is None:
            self._pacer = PacedLimiter(limit, PACER_PERIOD_SECONDS, store="memory://", clock=clock)
        elif abs(limit - self._pacer_limit) > PACER_TOLERANCE * limit:
            self._pacer.rate, self._pacer_limit = Rate(limit, PACER_PERIOD_SECONDS), limit
        return self._pacer

    def record_rejection(
        self, sequence_number: int, last_sequence_number: int, now: float
    ) -> float:
        """Return the seconds for which to pause the key."""
        if sequence_number <= self._last_ignored_number:  # it was sent before the last decrease
            return 0
        if not self._rejection_count:
            decrease = LATER_DECREASE if self._last_ignored_number else FIRST_DECREASE
            self._base_rate = decrease * self.compute_rate(now)
        interval_count = FIRST_PAUSE_INTERVALS * 2 ** min(self._rejection_count, 30)
        long_term_rate = min(self._base_rate, self._average_rate)
        max_pause_seconds = max(MAX_PAUSE_SECONDS, MAX_PAUSE_INTERVALS / long_term_rate)
        pause_seconds = min(interval_count / self._base_rate, max_pause_seconds)
        self._rejection_count += 1
        self._last_ignored_number, self._growth_starts_at = (
            last_sequence_number,
            now + pause_seconds,
        )
        return pause_seconds

    def record_success(self, sequence_number: int, sent_at: float) -> None:
        if self._rejection_count and sequence_number > self._last_ignored_number:
            if self._allowed_count >= MIN_THROUGHPUT_SAMPLE or self._rejection_count > 1:
                throughput = self._allowed_count / max(sent_at - self._cycle_started_at, 1e-6)
                rate = self._base_rate
                if self._rejection_count > 1:  # a single 429 is no reason to pace a long quota
                    rate = min(rate, self._average_rate)
                rate = max(throughput, MIN_THROUGHPUT_DECREASE * rate)
                self._base_rate = min(self._base_rate, rate)
            self._allowed_count = self._rejection_count = 0
            self._cycle_started_at = sent_at
        self._allowed_count += 1
