"""Parses Retry-After and rate limit reset values: durations, epoch times and dates."""

import re
import time
from contextlib import suppress
from datetime import UTC, datetime, timedelta

from .errors import format_value
from .period import (
    US_PER_SECOND,
    US_PER_YEAR,
    is_in_range,
    parse_duration_option_us,
    parse_duration_us,
)

RetryAfterValue = float | timedelta | datetime | str

_SECONDS_BY_UNIT = {"d": 86_400, "h": 3600, "m": 60, "s": 1, "ms": 1e-3, "ns": 1e-9}
_SECONDS_BY_UNIT |= {"us": 1e-6, "µs": 1e-6}
_NUMBER = r"\d+(?:\.\d*)?|\.\d+"
_DURATION_PART = rf"({_NUMBER}) ?(ms|us|µs|ns|[dhms]) ?"
# Both are dates in 2001, and too large to be a duration.
_MIN_EPOCH_SECONDS, _MIN_EPOCH_MILLISECONDS = 10**9, 10**12
_MAX_TEXT_LENGTH = 100


def compute_delay_us(value: RetryAfterValue, now_seconds: float | None = None) -> int:
    """Return the delay until `value`, or 0 if it has passed. `now_seconds` is an epoch time."""
    now_seconds = time.time() if now_seconds is None else now_seconds
    if isinstance(value, str):
        try:
            return compute_delay_us(parse_retry_after(value), now_seconds)
        except (ValueError, OverflowError):
            with suppress(ValueError):
                return parse_duration_option_us(value, "pause")
            raise ValueError(
                f"cannot parse the pause or Retry-After value {format_value(value)}: pass seconds "
                "such as '120', a duration such as '6m0s', epoch seconds, or an RFC 3339 or HTTP "
                "date with its time zone, at most 10 years ahead"
            ) from None
    if isinstance(value, datetime):
        if value.utcoffset() is None:
            raise ValueError(f"pause until {value!r} has no time zone: pass one, as tzinfo=UTC")
        value = max(value.timestamp() - now_seconds, 0)
    elif isinstance(value, int | float) and is_in_range(value, _MIN_EPOCH_SECONDS, 10**14):
        epoch_seconds = value / 1000 if value >= _MIN_EPOCH_MILLISECONDS else value
        if epoch_seconds - now_seconds <= 10 * US_PER_YEAR / US_PER_SECOND:
            value = max(epoch_seconds - now_seconds, 0)
    return parse_duration_us(value, "pause")


def parse_retry_after(text: str) -> float | timedelta | datetime:
    text = text.strip()
    if len(text) > _MAX_TEXT_LENGTH:
        raise ValueError(f"Retry-After has {len(text)} characters")
    if re.fullmatch(_NUMBER, text, re.ASCII):
        return float(text)
    if re.fullmatch(f"(?:{_DURATION_PART})+", text.lower(), re.ASCII):
        parts = re.findall(_DURATION_PART, text.lower())
        seconds = sum(float(number) * _SECONDS_BY_UNIT[unit] for number, unit in parts)
        return timedelta(seconds=seconds)
    if re.match(r"\d{4}-", text):
        return datetime.fromisoformat(text.upper())
    from email.utils import parsedate_to_datetime

    date = parsedate_to_datetime(text)
    return date.replace(tzinfo=date.tzinfo or UTC)  # an HTTP date is always in GMT
