"""Rate limit headers, and the responses to rejected requests."""

import json
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from http import HTTPStatus
from math import ceil, inf
from typing import NamedTuple
from urllib.parse import quote

from .. import Decision, Rate
from ..runtime.clock import EPOCH_CLOCKS

ResponseTuple = tuple[int, Mapping[str, str] | Iterable[tuple[str, str]], bytes | str]
"""The status, headers and body that `on_refused` returns."""

LIMIT_HEADER = "X-RateLimit-Limit"
REMAINING_HEADER = "X-RateLimit-Remaining"
RESET_HEADER = "X-RateLimit-Reset"
RESET_AFTER_HEADER = "X-RateLimit-Reset-After"
"""Sent when nothing remains. Waiting for a whole second would hold a client of 20/s to 1/s."""
IETF_HEADER, IETF_POLICY_HEADER = "RateLimit", "RateLimit-Policy"
PRIMARY_HEADERS = frozenset([LIMIT_HEADER.lower(), IETF_HEADER.lower()])
"""If a response has one of these, it gets no other rate limit headers."""
_PRINTABLE_ASCII = "".join(map(chr, range(0x20, 0x7F)))


class QuotaStatus(NamedTuple):
    """One item of each IETF header field."""

    name: str
    rate: Rate
    remaining: int
    reset_after: float
    holds_slots: bool


class RejectionResponse(NamedTuple):
    """A response that is sent without calling the app."""

    status: int
    headers: list[tuple[str, str]]
    body: bytes


def compute_reset_epoch_seconds(reset_after_seconds: float) -> int:
    # Subtract 1 ms so that a window that ends on a whole second is not rounded up to the next.
    return ceil(EPOCH_CLOCKS[-1]() + reset_after_seconds - 0.001)


def format_reset_after(reset_after_seconds: float) -> str:
    return f"{ceil(reset_after_seconds * 1000) / 1000:.3f}"


def response_headers(decision: Decision) -> dict[str, str]:
    """Return the `X-RateLimit-*` headers, and `Retry-After` if a retry can succeed."""
    headers = {
        LIMIT_HEADER: f"{decision.limit}",
        REMAINING_HEADER: f"{decision.remaining}",
        RESET_HEADER: f"{compute_reset_epoch_seconds(decision.reset_after)}",
    }
    if not decision.remaining:
        headers[RESET_AFTER_HEADER] = format_reset_after(decision.reset_after)
    return headers if decision.allowed else headers | build_retry_headers(decision)


def build_retry_headers(rejection: Decision) -> dict[str, str]:
    return {} if rejection.retry_after == inf else {"Retry-After": f"{ceil(rejection.retry_after)}"}


def build_ietf_headers(statuses: Sequence[QuotaStatus]) -> dict[str, str]:
    policies, limits = [], []
    for name, rate, remaining, reset_after, holds_slots in statuses:
        item = _format_structured_string(name)
        unit = 'qu="concurrent-requests"' if holds_slots else f"w={ceil(rate.per)}"
        policies.append(f"{item};q={rate.limit};{unit}")
        reset = "" if holds_slots or reset_after == inf else f";t={ceil(reset_after - 0.001)}"
        limits.append(f"{item};r={remaining}{reset}")
    return {IETF_HEADER: ", ".join(limits), IETF_POLICY_HEADER: ", ".join(policies)}


@lru_cache(maxsize=1024)
def _format_structured_string(text: str) -> str:
    """RFC 9651 allows only printable ASCII, so other characters are percent-encoded."""
    return json.dumps(quote(text, safe=_PRINTABLE_ASCII, errors="replace"))


def _build_problem_response(status: int, detail: str, **members: object) -> ResponseTuple:
    body = {"title": HTTPStatus(status).phrase, "status": status, "detail": detail, **members}
    return status, {"Content-Type": "application/problem+json"}, json.dumps(body).encode()


_DETAILS_BY_REASON = {
    "concurrency": "Too many requests are in progress, try again later.",
    "pause": "Requests from this client are paused, try again later.",
}
_STORE_UNAVAILABLE = _build_problem_response(
    503, "The rate limit cannot be checked, try again later."
)


def build_default_response(request: object, decision: Decision) -> ResponseTuple:
    return _build_429_response(f"{decision.rate}", decision.reason, decision.retry_after == inf)


@lru_cache(maxsize=1024)
def _build_429_response(rate: str, reason: str | None, is_permanent: bool) -> ResponseTuple:
    detail = _DETAILS_BY_REASON.get(f"{reason}", "Requests are too frequent, try again later.")
    detail = "This request costs more than the limit allows." if is_permanent else detail
    return _build_problem_response(429, detail, rate=rate, reason=reason)


def build_unavailable_response() -> RejectionResponse:
    return build_rejection_response(_STORE_UNAVAILABLE, {"Retry-After": "1"})


def build_rejection_response(
    response: ResponseTuple, default_headers: dict[str, str]
) -> RejectionResponse:
    """Merge `default_headers` into `response`, whose own headers take precedence."""
    status, custom_headers, body = response
    body = body.encode() if isinstance(body, str) else body
    headers = {"Content-Type": "text/plain; charset=utf-8", **default_headers}
    headers.update(custom_headers)
    headers["Content-Length"] = str(len(body))
    unique_headers = {name.lower(): (name, value) for name, value in headers.items()}
    return RejectionResponse(status, list(unique_headers.values()), body)
