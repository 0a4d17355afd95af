"""One limiter on one client, with its options."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from .. import ConcurrencyLimiter, Limiter, ManualClock, Permit, RollingLimiter
from ..core.errors import format_value
from ..core.period import US_PER_SECOND, parse_duration_us, parse_timeout_us
from ..core.rate import RateSpec
from ..core.validation import Key, validate_key_and_cost, validate_priority, validate_sync_callable
from ..limiter.limiter import Timeout, get_quota
from .tracker import Tracker

# The argument is the request object of whichever library the client belongs to.
RequestKey = Callable[[Any], Key] | Key
RequestCost = Callable[[Any], int] | int
RequestRate = Callable[[Any], RateSpec | None] | None

_trackers: WeakKeyDictionary[object, Tracker] = WeakKeyDictionary()
"""By storage, so that `fake_time` starts with a new one, and leaves nothing behind."""


class LimitOptions(NamedTuple):
    key: RequestKey
    cost: RequestCost
    rate: RequestRate
    timeout: Timeout
    priority: int
    follow: bool
    max_pause: Timeout


class ClientLimit:
    def __init__(self, limiter: Limiter, options: LimitOptions) -> None:
        key, cost, rate, timeout, priority, follow, max_pause = self._options = options
        if not isinstance(limiter, Limiter):
            raise TypeError(
                f"limiter must be a Limiter such as RollingLimiter('10/s'), got "
                f"{format_value(limiter)}; to apply several, limit the client once with each"
            )
        if not (rate is None or callable(rate)):
            raise TypeError(
                f"rate must be a function of the request, got {format_value(rate)}; for a constant "
                "rate, pass limiter.with_rate(...)"
            )
        for parameter_name, value in ("key", key), ("cost", cost), ("rate", rate):
            if callable(value):
                validate_sync_callable(value, parameter_name)
        validate_key_and_cost(None if callable(key) else key, 1 if callable(cost) else cost)
        self.limiter, self._key, self._cost, self._rate = limiter, key, cost, rate
        self.timeout_us, self._priority = parse_timeout_us(timeout), validate_priority(priority)
        self.follows_server = follow
        self.max_pause_seconds = (
            math.inf
            if max_pause is None or max_pause == math.inf
            else parse_duration_us(max_pause, "max_pause") / US_PER_SECOND
        )
        self.key_specificity = 2 if callable(key) else 0 if key is None else 1
        """A key function is more specific than a constant key, and that more than no key."""
        self.holds_slots = isinstance(limiter, ConcurrencyLimiter)
        self.from_exit = isinstance(limiter, RollingLimiter)
        self.quota = get_quota(limiter)
        self._storage: object = None

    def __reduce__(self) -> tuple[object, ...]:
        return ClientLimit, (self.limiter, self._options)

    def create_permit(self, request: object) -> Permit:
        """Call the request's functions, and return an unacquired permit."""
        limiter, key, cost = self.limiter, self._key, self._cost
        if callable(key):
            key = key(request)
        if callable(cost):
            cost = cost(request)
        if self._rate is not None and (rate := self._rate(request)) is not None:
            limiter = limiter.with_rate(rate)
        return limiter._permit_class(
            limiter, key, cost, self.timeout_us, self._priority, self.from_exit
        )

    def get_tracker(self) -> Tracker:
        """Return the tracker that all clients on the limiter share. It also has their clock."""
        quota = self.quota
        if self._storage is not quota.storage:
            clock = quota.clock if isinstance(quota.clock, ManualClock) else None
            tracker = Tracker(clock)
            self._tracker = _trackers.setdefault(quota.storage, tracker)
            if self._tracker is tracker:
                quota.subscribe_to_resets(tracker.on_reset)
            self._storage = quota.storage
        return self._tracker

    def has_same_quota(self, other: ClientLimit) -> bool:
        """Rates with the same periods share a key's usage, so both would charge it."""
        return self.quota.get_quota_id() == other.quota.get_quota_id() and (
            self.limiter.rate == other.limiter.rate
            or (self._key == other._key and self._list_periods() == other._list_periods())
        )

    def _list_periods(self) -> list[float]:
        return [each.rate.per for each in self.limiter.limit().rate_set.algorithms]


class ClientLimits(tuple[ClientLimit, ...]):
    """All the limits of one client, in descending `key_specificity`."""

    def __init__(self, limits: Sequence[ClientLimit] = ()) -> None:
        # Only the most specific keys follow the server, or one host could pause all hosts.
        specificity = next((each.key_specificity for each in self if each.follows_server), None)
        self.follower_indexes = [
            index
            for index, limit in enumerate(self)
            if limit.follows_server and limit.key_specificity == specificity
        ]
        self.tracked_index = self.follower_indexes[0] if self.follower_indexes else 0
        """The limit whose tracker counts the requests."""

    def __reduce__(self) -> tuple[object, ...]:
        return ClientLimits, (list(self),)

    def with_limit(self, limit: ClientLimit) -> ClientLimits:
        """The new limit replaces an earlier one with the same quota."""
        limits = [each for each in self if not limit.has_same_quota(each)] + [limit]
        return ClientLimits(
            sorted(limits, key=lambda each: (-each.key_specificity, each.holds_slots))
        )
