"""A policy bound to one quota: its limiters, and its throttled log of rejections."""

from collections.abc import Callable
from functools import lru_cache

from .. import Decision, Limiter
from ..core.errors import StoreUnavailable, log_warning
from ..core.rate import RateSpec
from ..runtime.clock import Clock
from ..runtime.locks import ForkSafeLockMixin, synchronized
from .policy import Policy

LIMITER_CACHE_SIZE = 4096
LOG_INTERVAL_SECONDS = 1


class BoundPolicy(ForkSafeLockMixin):
    def __init__(
        self,
        policy: Policy,
        log_label: str,
        create_limiter: Callable[[RateSpec], Limiter],
        clock: Clock,
        has_ietf_headers: bool,
    ) -> None:
        """`log_label` is logged in place of the request path, which the client controls."""
        super().__init__()
        self.policy, self.log_label, self._clock = policy, log_label, clock
        self.has_ietf_headers = has_ietf_headers and not policy.dry_run
        self.has_legacy_headers = not (has_ietf_headers or policy.dry_run or policy.holds_slots)
        self._create_limiter = create_limiter
        self._get_cached_limiter = lru_cache(LIMITER_CACHE_SIZE)(create_limiter)
        rate = policy.rate
        self.fixed_limiter = None if rate is None or callable(rate) else create_limiter(rate)
        self._last_logged_at: float | None = None
        self._unlogged_count = 0

    def get_limiter(self, rate: RateSpec) -> Limiter:
        # Only strings are cached: a list of rates is unhashable.
        return self._get_cached_limiter(rate) if type(rate) is str else self._create_limiter(rate)

    def log_rejection(self, rejection: Decision) -> None:
        if rejection_count := self._count_rejection():
            if rejection.reason == "rate":
                cause = f"count={rejection.limit - rejection.remaining}"
            else:  # `remaining` is 0 whatever the key's usage, so a count would mislead
                cause = f"reason={rejection.reason}"
            log_warning(
                "path=%s period=%.10gs limit=%d %s refused=%d"
                + " dry_run=true" * self.policy.dry_run,
                self.log_label,
                rejection.rate and rejection.rate.per,
                rejection.limit,
                cause,
                rejection_count,
            )

    def log_store_error(self, error: StoreUnavailable) -> None:
        if rejection_count := self._count_rejection():
            log_warning(
                "path=%s error=%r refused=%d",
                self.log_label,
                error.format_for_log(),
                rejection_count,
            )

    @synchronized
    def _count_rejection(self) -> int:
        """Return the number of rejections since the last log line, or 0 if no line is due."""
        self._unlogged_count += 1
        now, last_logged_at = self._clock(), self._last_logged_at
        if last_logged_at is not None and 0 <= now - last_logged_at < LOG_INTERVAL_SECONDS:
            return 0
        rejection_count, self._unlogged_count, self._last_logged_at = self._unlogged_count, 0, now
        return rejection_count
