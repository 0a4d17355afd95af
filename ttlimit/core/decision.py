"""The results of a rate limit check."""

from collections.abc import Sequence
from math import inf
from typing import Any, Literal, NamedTuple

from .errors import format_value
from .rate import ConcurrencyLimit, Rate

make_tuple = tuple.__new__
"""`make_tuple(Decision, fields)` builds a NamedTuple in half the time of `Decision(*fields)`."""

Reason = Literal["rate", "pause", "concurrency", "max_keys", "store_error"]


class Decision(NamedTuple):
    """Truthy if the call is allowed. With several rates, it describes the most restrictive."""

    allowed: bool
    limit: int
    remaining: int
    retry_after: float
    """Seconds until the same call is allowed: 0 if it is now, infinite if it never can be."""
    reset_after: float
    """Seconds until all current usage of that rate has expired."""
    rate: Rate | None = None
    """The rate that it describes. A limiter always sets it."""
    reason: Reason | None = None
    """Why the call is rejected. An allowed call has "store_error" during an outage, or None."""

    def __bool__(self) -> bool:
        return self.allowed


def get_limit_reason(rate: Rate | None) -> Reason:
    """Return the reason of a call that `rate` itself rejects."""
    return "concurrency" if isinstance(rate, ConcurrencyLimit) else "rate"


def delay_decision(decision: Decision, seconds: float, reason: Reason | None = None) -> Decision:
    """Return `decision` as a rejection for at least `seconds`, whatever the rates allow."""
    _, limit, _, retry_after, reset_after, rate, _ = decision
    reason = reason or get_limit_reason(rate)
    return Decision(
        False, limit, 0, max(retry_after, seconds), max(reset_after, seconds), rate, reason
    )


def is_delay_unknown(decision: Decision) -> bool:
    """Return whether `retry_after` is only a hint, as a slot may be released at any time."""
    return decision.reason == "concurrency" and decision.retry_after != inf


class Usage(NamedTuple):
    """One key's usage of one rate."""

    rate: Rate
    used: int
    """It exceeds the limit after a settlement beyond it, or if the limit was lowered."""
    remaining: int
    reset_after: float


class Event(NamedTuple):
    """The argument of `on_decision`: one allowed or rejected call."""

    name: str | None
    key: str | None
    cost: int
    decision: Decision
    waited: float
    """In seconds."""


class RateLimitExceeded(Exception):
    """The wait for a permit would exceed the timeout, or the cost exceeds the limit.

    `args` holds only JSON types, so that a task queue can rebuild the exception from them.
    """

    def __init__(
        self, decision: Decision, key: str | None = None, cost: int = 1, cause: str = ""
    ) -> None:
        """`cause` replaces the message's explanation of the decision's reason."""
        self._cause = cause
        self.decision = decision if isinstance(decision, Decision) else _decode_decision(decision)
        self.key, self.rate, self._cost = key, self.decision.rate, cost
        self.reason: Reason = self.decision.reason or "rate"
        super().__init__(_encode_decision(self.decision), key, cost, cause)

    def __str__(self) -> str:
        _, limit, remaining, retry_after, _, rate, _ = self.decision
        rate_text = "" if rate is None else f" of rate='{rate}'"
        if limit == 0:
            return f"limit=0{rate_text} rejects every call"
        cost = f"cost={format_value(self._cost)}"
        if retry_after == inf:
            return f"{cost} exceeds limit={limit}{rate_text}, so the call can never be allowed"
        subject = "the limiter" if self.key is None else f"key={format_value(self.key)}"
        usage = f"{cost}, remaining={remaining}, limit={limit}{rate_text}"
        if self.reason == "concurrency":  # its `retry_after` is only a hint
            return f"{subject} has no free slot: {usage}"
        cause = {
            "rate": f"is rate limited: {usage}",
            "store_error": f"is rate limited in this process, as the store is unavailable: {usage}",
            "pause": f"is paused or banned on its limit{rate_text}",
            "max_keys": "cannot be added, as the limiter holds max_keys keys",
        }[self.reason]
        return f"{subject} {self._cause or cause}; retry_after={retry_after:.10g} s"


def _encode_decision(decision: Decision) -> list[object]:
    allowed, limit, remaining, retry_after, reset_after, rate, reason = decision
    finite_retry_after = None if retry_after == inf else retry_after
    return [allowed, limit, remaining, finite_retry_after, reset_after, rate and str(rate), reason]


def _decode_decision(fields: Sequence[Any]) -> Decision:
    allowed, limit, remaining, retry_after, reset_after, rate_text, reason = fields
    retry_after = inf if retry_after is None else retry_after
    rate = rate_text and Rate.parse(rate_text)
    return Decision(allowed, limit, remaining, retry_after, reset_after, rate, reason)
