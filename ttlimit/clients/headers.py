"""Parses the rate limit headers of a response. Malformed values are ignored."""

from __future__ import annotations

import re
import time
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from functools import lru_cache
from typing import NamedTuple

from ..core.period import US_BY_UNIT, US_PER_SECOND
from ..core.retry_after import RetryAfterValue, compute_delay_us, parse_retry_after

RETRY_AFTER_STATUSES = {*range(300, 400), 403, 413, 429, 503, 529}
"""GitHub also throttles with 403, and Anthropic reports overload with 529."""
MIN_TOKEN_SHARE = 0.01
"""A bucket of LLM tokens counts as empty below this share, as a request takes many."""
LOW_TOKEN_SHARE = 0.1
"""Below it, a request is assumed to take `MIN_TOKEN_SHARE`, so that waiters do not all send."""
MAX_VALUE_LENGTH = 1000
MAX_LIST_LENGTH = 8
MAX_CLOCK_SKEW_SECONDS = 2
IETF_REMAINING_PARAMETERS = ("r", "a", "remaining")
IETF_RESET_PARAMETERS = ("t", "w", "reset")

_NUMBER_PATTERN = re.compile(r"\s*\d{1,15}(\.\d{0,20})?\s*", re.ASCII)
_LIST_ITEM_PATTERN = re.compile(r"(?:[A-Za-z]{3,9},)?[^,]+")  # an HTTP date has a comma
_RATE_LIMIT_NAME_PATTERN = re.compile(r"(?:x-|anthropic-)?rate-?limit\b|retry-after\b")
_BUCKET_NAME_PATTERN = re.compile(
    r"anthropic-.*|x-ratelimit-remaining-(project-)?(requests|tokens)"
)

Headers = Mapping[str, str]
"""By lowercase name. The values of a repeated header are joined with commas."""


class ServerQuota(NamedTuple):
    """The state of one server quota at the time that the server counted a request."""

    name: str
    remaining: int
    reset_after_seconds: float
    counts_requests: bool = True
    capacity: float = 0
    """Only for a token bucket, whose reset is the time until it is full."""

    def compute_pause_seconds(self) -> float:
        """Return the time until the quota allows another request."""
        deficit = self.capacity - self.remaining
        if deficit <= 0:
            return 0 if self.remaining else self.reset_after_seconds
        required = 1 if self.counts_requests else max(self.capacity * MIN_TOKEN_SHARE, 1)
        return self.reset_after_seconds * min(max(required - self.remaining, 0) / deficit, 1)

    def convert_to_requests(self) -> ServerQuota | None:
        """Return None for a quota of LLM tokens, unless it is a bucket that is nearly empty."""
        if self.counts_requests:
            return self
        if self.remaining >= self.capacity * LOW_TOKEN_SHARE:
            return None
        cost = max(self.capacity * MIN_TOKEN_SHARE, 1)
        return self._replace(remaining=int(self.remaining / cost), capacity=self.capacity / cost)

    def compute_min_refill_rate(self) -> float:
        """In requests a second. `remaining` is rounded down, so the deficit may be one less."""
        deficit = self.capacity - self.remaining - 1
        return deficit / self.reset_after_seconds if deficit > 0 and self.reset_after_seconds else 0


class ServerFeedback(NamedTuple):
    retry_after_seconds: float = 0
    quotas: tuple[ServerQuota, ...] = ()


NO_FEEDBACK = ServerFeedback()


class HeaderScheme(NamedTuple):
    """The headers that go with one that reports what remains."""

    reset_names: tuple[str, ...]
    """In order of precedence."""
    default_reset: str
    """The period in the header's name, if any."""
    counts_requests: bool
    capacity_name: str


@lru_cache(maxsize=1024)
def is_rate_limit_header(name: str | bytes) -> bool:
    text = name.decode("latin-1") if isinstance(name, bytes) else name
    return _RATE_LIMIT_NAME_PATTERN.match(text.lower()) is not None


def read_feedback(status: int, headers: Mapping[str, str]) -> ServerFeedback:
    """Like `parse_feedback`, but it reads no value unless one is a rate limit header."""
    has_feedback = any(map(is_rate_limit_header, headers))
    return parse_feedback(status, headers.items()) if has_feedback else NO_FEEDBACK


def parse_feedback(status: int, header_items: Iterable[tuple[str, str]]) -> ServerFeedback:
    headers: dict[str, str] = {}
    for name, value in header_items:
        name = name.lower()
        value = f"{headers[name]}, {value}" if name in headers else value
        headers[name] = value[:MAX_VALUE_LENGTH]
    quotas = [
        quota
        for name in headers
        if "remaining" in name and (scheme := _get_scheme(name))
        for quota in _parse_quotas(name, scheme, headers)
    ]
    if "ratelimit" in headers:
        quotas += _parse_ietf_quotas(headers)
    retry_after_seconds = _parse_retry_after(headers) if status in RETRY_AFTER_STATUSES else 0
    if status == 429 and not (retry_after_seconds or quotas):
        names = [name for name in headers if "reset" in name and is_rate_limit_header(name)]
        retry_after_seconds = min(_iterate_delays(names, headers), default=0)
    return ServerFeedback(retry_after_seconds, tuple(quotas))


@lru_cache(maxsize=256)
def _get_scheme(name: str) -> HeaderScheme | None:
    if not is_rate_limit_header(name):
        return None
    reset_names = name.replace("remaining", "reset-after"), name.replace("remaining", "reset")
    period_us = US_BY_UNIT.get({"minute": "min"}.get(unit := name.rpartition("-")[2], unit))
    return HeaderScheme(
        (*reset_names, "ratelimit-reset") if period_us else reset_names,  # as Kong sends
        str(period_us / US_PER_SECOND) if period_us else "",
        "token" not in name,
        name.replace("remaining", "limit") if _BUCKET_NAME_PATTERN.fullmatch(name) else "",
    )


def _parse_quotas(name: str, scheme: HeaderScheme, headers: Headers) -> Iterator[ServerQuota]:
    """A value may list several quotas, and each may have a window, as in `0;w=60`."""
    capacity = _parse_number(headers.get(scheme.capacity_name)) or 0
    reset_lists = [_split_list(headers[each]) for each in scheme.reset_names if each in headers]
    for index, item in enumerate(_split_list(headers[name])):
        count_text, _, parameters = item.partition(";")
        if (remaining := _parse_number(count_text)) is None:
            continue
        resets = [each[min(index, len(each) - 1)] for each in reset_lists if each]
        for reset in (*resets, parameters.strip().removeprefix("w="), scheme.default_reset):
            if (seconds := _parse_delay_seconds(reset, headers)) is not None:
                quota_name = f"{name} {index}" if index else name
                yield ServerQuota(
                    quota_name, int(remaining), seconds, scheme.counts_requests, capacity
                )
                break


def _parse_ietf_quotas(headers: Headers) -> Iterator[ServerQuota]:
    """Parse `"name";r=50;t=30, "other";...`, or an early draft's `remaining=50, reset=30`."""
    # A quoted name may contain separators, so hex-encode it before splitting.
    text = re.sub(
        r'"(?:[^"\\]|\\.)*"', lambda name: ascii(name[0]).encode().hex(), headers["ratelimit"]
    )
    for item in text.split(",") if ";" in text else [text.replace(",", ";")]:
        fields = [field.strip().lower().partition("=") for field in item.split(";")]
        parameters = {name: value for name, equals, value in fields if equals}
        remaining_text, reset_text = (
            next(filter(None, map(parameters.get, names)), "")
            for names in (IETF_REMAINING_PARAMETERS, IETF_RESET_PARAMETERS)
        )
        remaining = _parse_number(remaining_text)
        reset_after_seconds = _parse_delay_seconds(reset_text, headers)
        if remaining is not None and reset_after_seconds is not None:
            policy_name = "".join(name for name, equals, _ in fields if not equals)
            yield ServerQuota(f"ratelimit {policy_name}", int(remaining), reset_after_seconds)


def _parse_retry_after(headers: Headers) -> float:
    """Return the longest delay in seconds that the response requests, or 0."""
    delays_ms = filter(None, map(_parse_number, _split_list(headers.get("retry-after-ms", ""))))
    delay_seconds = _parse_delay_seconds(f"{max(delays_ms, default=0):f}ms", headers)
    return delay_seconds or max(_iterate_delays(["retry-after"], headers), default=0)


def _iterate_delays(names: Iterable[str], headers: Headers) -> Iterator[float]:
    for name in names:
        for item in _split_list(headers.get(name, "")):
            if seconds := _parse_delay_seconds(item, headers):
                yield seconds


def _split_list(text: str) -> list[str]:
    if "," not in text:
        return [text]
    return _LIST_ITEM_PATTERN.findall(text.replace(", ", ","))[:MAX_LIST_LENGTH]


def _parse_number(text: str | None) -> float | None:
    return float(text) if text is not None and _NUMBER_PATTERN.fullmatch(text) else None


def _parse_delay_seconds(text: str, headers: Headers) -> float | None:
    """A delay counts from when the response was generated, which a cache reports as its `Age`."""
    if (time_value := _parse_time_value(text)) is None:
        return None
    age_seconds = _parse_number(headers.get("age")) or 0
    try:
        delay_us = compute_delay_us(time_value, _get_generation_time(headers, age_seconds))
    except (ValueError, OverflowError):
        return None
    return max(delay_us / US_PER_SECOND - age_seconds, 0)


@lru_cache(maxsize=256)  # many responses repeat the same reset time or date
def _parse_time_value(text: str) -> RetryAfterValue | None:
    try:
        return parse_retry_after(text)
    except (ValueError, OverflowError):
        return None


def _get_generation_time(headers: Headers, age_seconds: float) -> float:
    """Use the local clock, unless the `Date` header, in whole seconds, shows clock skew."""
    local_time, date = time.time() - age_seconds, _parse_time_value(headers.get("date", ""))
    server_time = date.timestamp() if isinstance(date, datetime) and date.tzinfo else local_time
    return server_time if abs(server_time - local_time) > MAX_CLOCK_SKEW_SECONDS else local_time
