"""The counter, rolling and paced limiters. Each chooses an algorithm for each of its rates."""

from __future__ import annotations

from functools import partial
from typing import Literal, Unpack

from ..algorithms.base import get_default_margin_us
from ..algorithms.fixed_window import FixedWindow
from ..algorithms.sliding_log import SlidingLog
from ..algorithms.token_bucket import TokenBucket
from ..core.errors import format_value
from ..core.period import Duration, parse_duration_us
from ..core.rate import PeriodSpec, Rate, RateSpec
from ..core.validation import MAX_LIMIT, validate_integer
from .limiter import Limiter
from .quota import Options

Burst = int | Literal["full"]


class CounterLimiter(Limiter):
    """N calls in a fixed window that starts at the key's first call."""

    def __init__(
        self, rate: RateSpec, per: PeriodSpec | None = None, **options: Unpack[Options]
    ) -> None:
        super().__init__("counter", _create_fixed_window, rate, per, options)


class RollingLimiter(Limiter):
    """A sliding window: never more than N calls in any interval of one period.

    To absorb network jitter, a permit taken by waiting counts for `margin` seconds longer than
    the period: by default 5% of the period, and at most 1 s.
    """

    _supports_from_exit = True

    def __init__(
        self,
        rate: RateSpec,
        per: PeriodSpec | None = None,
        *,
        margin: Duration | None = None,
        **options: Unpack[Options],
    ) -> None:
        create_algorithm = partial(_create_sliding_log, _parse_margin_us(margin))
        super().__init__("rolling", create_algorithm, rate, per, options)


class PacedLimiter(Limiter):
    """A token bucket: calls are spaced period/N apart, and up to `burst` may accumulate.

    Only the shortest period is a bucket, and each longer one is a sliding window. With
    `burst="full"`, every rate is a bucket that holds its whole limit.
    """

    def __init__(
        self,
        rate: RateSpec,
        per: PeriodSpec | None = None,
        *,
        burst: Burst = 1,
        margin: Duration | None = None,
        **options: Unpack[Options],
    ) -> None:
        create_algorithm = partial(_create_paced, _parse_burst(burst), _parse_margin_us(margin))
        super().__init__("paced", create_algorithm, rate, per, options)
        algorithms = self._binding.rate_set.algorithms
        periods_us = {each.period_us for each in algorithms if not each.rate.calendar}
        if margin and burst == 1 and len(periods_us) == 1:
            raise ValueError(
                f"margin={format_value(margin)} has no effect with burst=1 and a single period: "
                "set burst above 1, or lower the rate"
            )


def _create_fixed_window(rate: Rate, counts_calls: bool, shortest_us: int) -> FixedWindow:
    return FixedWindow(rate, counts_calls)


def _create_sliding_log(
    margin_us: int | None, rate: Rate, counts_calls: bool, shortest_us: int
) -> SlidingLog:
    return SlidingLog(rate, counts_calls, margin_us)


def _create_paced(
    burst: Burst, margin_us: int | None, rate: Rate, counts_calls: bool, shortest_us: int
) -> TokenBucket | SlidingLog:
    if burst == "full":
        margin_us = get_default_margin_us(rate) if margin_us is None else margin_us
        return TokenBucket(rate, counts_calls, rate.limit, margin_us)
    if rate.period_us > shortest_us:
        return SlidingLog(rate, counts_calls, margin_us)
    # `burst` is sized for costs, which may be thousands for one call.
    burst = min(burst, rate.limit) if counts_calls else burst
    return TokenBucket(rate, counts_calls, burst, margin_us or 0)


def _parse_margin_us(margin: Duration | None) -> int | None:
    return None if margin is None else parse_duration_us(margin, "margin")


def _parse_burst(burst: object) -> Burst:
    if not isinstance(burst, str):
        return validate_integer(burst, "burst", 1, MAX_LIMIT)
    if burst.strip().lower() != "full":
        raise ValueError(f"burst must be a number or 'full', not {format_value(burst)}")
    return "full"
