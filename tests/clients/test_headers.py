"""Parsing of valid and malformed rate limit headers."""

import random
import time
from datetime import UTC, datetime
from email.utils import formatdate

import httpx
import pytest

from tests.support.helpers import SCALE
from ttlimit import CounterLimiter
from ttlimit.clients import limit_client

NOW = 1_800_000_000
IN_90_S = datetime.fromtimestamp(NOW + 90, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


@pytest.fixture
def peek_after_response(clock, monkeypatch):
    """A function that receives one response with `headers`, and returns the next decision."""
    monkeypatch.setattr(time, "time", lambda: NOW)

    def peek_after_response(headers, status=200):
        limiter = CounterLimiter("5/d", clock=clock)
        raw_headers = [
            (name, value.encode("utf-8", "surrogatepass")) for name, value in headers.items()
        ]
        transport = httpx.MockTransport(lambda request: httpx.Response(status, headers=raw_headers))
        with limit_client(httpx.Client(transport=transport), limiter, key=None) as client:
            assert client.get("http://127.0.0.1/").status_code == status
        return limiter.peek()

    return peek_after_response


HEADER_TEMPLATES = {
    "OpenAI": {"x-ratelimit-remaining-requests": "{}", "x-ratelimit-reset-requests": "1m30s"},
    "OpenAI tokens": {"x-ratelimit-remaining-tokens": "{}", "x-ratelimit-reset-tokens": "90000ms"},
    "Azure": {"x-ratelimit-remaining-requests": "{}", "x-ratelimit-reset-requests": "90"},
    **{
        f"Anthropic {unit}": {
            f"anthropic-ratelimit-{unit}-remaining": "{}",
            f"anthropic-ratelimit-{unit}-reset": IN_90_S,
        }
        for unit in ("requests", "tokens", "input-tokens", "output-tokens")
    },
    "GitHub": {"X-RateLimit-Remaining": "{}", "X-RateLimit-Reset": f"{NOW + 90}"},
    "X": {"x-rate-limit-remaining": "{}", "x-rate-limit-reset": f"{NOW + 90}"},
    "Reddit": {"x-ratelimit-remaining": "{}.0", "x-ratelimit-reset": "90"},
    "Discord": {
        "X-RateLimit-Remaining": "{}",
        "X-RateLimit-Reset": f"{NOW + 5}.123",
        "X-RateLimit-Reset-After": "90.000",
    },
    "epoch ms": {"X-RateLimit-Remaining": "{}", "X-RateLimit-Reset": f"{NOW + 90}000"},
    "IETF": {"RateLimit": '"day";r=99;t=9999, "a,b;r=7";r={};t=90'},
    "IETF, renamed": {"RateLimit": '"default"; a={}; w=90'},
    "IETF, one item": {"RateLimit": "limit=100, remaining={}, reset=90"},
    "IETF, two headers": {"RateLimit-Remaining": "{}", "RateLimit-Reset": "90"},
    "a window": {"RateLimit-Remaining": "{};w=90"},
    "a list": {"X-RateLimit-Remaining": "1500, {}", "X-RateLimit-Reset": "9999, 90"},
    "OpenAI project": {
        "x-ratelimit-remaining-project-tokens": "{}",
        "x-ratelimit-reset-project-tokens": "90s",
    },
    "a response from a cache": {
        "Age": "30",
        "X-RateLimit-Remaining": "{}",
        "X-RateLimit-Reset": "120",
    },
    "a server an hour behind": {
        "Date": formatdate(NOW - 3600, usegmt=True),
        "X-RateLimit-Remaining": "{}",
        "X-RateLimit-Reset": f"{NOW - 3600 + 90}",
    },
}


@pytest.mark.parametrize("scheme", HEADER_TEMPLATES)
def test_only_exhausted_quota_pauses_until_reset(peek_after_response, scheme):
    exhausted_headers, available_headers = (
        {name: value.format(remaining) for name, value in HEADER_TEMPLATES[scheme].items()}
        for remaining in (0, 1000)
    )
    assert peek_after_response(exhausted_headers).retry_after == 90
    assert peek_after_response(available_headers)[:3] == (True, 5, 4)


def make_bucket_headers(unit, limit, remaining, reset):
    values = {"limit": limit, "remaining": remaining, "reset": reset}
    return {f"x-ratelimit-{name}-{unit}": str(value) for name, value in values.items()}


@pytest.mark.parametrize(
    ("status", "headers", "pause_seconds"),
    [
        (429, {"Retry-After": "90"}, 90),
        (403, {"Retry-After": "90"}, 90),
        (503, {"Retry-After": formatdate(NOW + 90, usegmt=True)}, 90),
        (429, {"Retry-After": "1", "retry-after-ms": "250"}, 0.25),
        (429, {"Retry-After": "9", "retry-after-ms": "-1"}, 9),
        (301, {"Retry-After": "90"}, 90),
        (413, {"Retry-After": "90"}, 90),
        (429, {"Retry-After": "5, 90"}, 90),
        (429, {"X-RateLimit-Reset": "90"}, 90),
        (429, {"Retry-After": "1", "RateLimit": '"a";r=0;t=50'}, 1),
        (200, {"x-ratelimit-remaining-req-minute": "0"}, 60),
        (200, {"Age": "91", "X-RateLimit-Remaining": "0", "X-RateLimit-Reset": "90"}, 0),
        (200, make_bucket_headers("requests", 600, 0, "1m0s"), 0.1),
        (200, make_bucket_headers("requests", 10_000, 0, "24h0m0s"), 8.64),
        (200, make_bucket_headers("tokens", 30_000, 0, "1m0s"), 0.6),
        (200, make_bucket_headers("tokens", 30_000, 300, "59.4s"), 0),
        (202, {"Retry-After": "90"}, 0),
        (503, {"Retry-After": "-1"}, 0),
        (503, {"Retry-After": "9" * 5000}, 0),
        (200, {"x-ratelimit-remaining-requests": "-1", "x-ratelimit-reset-requests": "60"}, 0),
        (200, {"x-ratelimit-remaining": "0", "x-ratelimit-reset": f"{NOW - 5}"}, 0),
    ],
    ids=lambda value: str(value)[:40],
)
def test_only_valid_throttling_response_pauses(peek_after_response, status, headers, pause_seconds):
    assert peek_after_response(headers, status).retry_after == pause_seconds


def test_random_headers_never_raise_or_increase_limit(peek_after_response):
    rng, pause_count = random.Random(0), 0
    fragments = [*'0019.-+,;="\\ eE:TZmshé²\udcff', "r=", "t=", "nan", "inf", "ms", "GMT", "0", "0"]
    fragments += [";w=", ", ", "9" * 15, "0.0000001"]
    fragments += [
        "2027-01-01",
        "T23:59:59",
        "+99:99",
        "Fri, 31 Dec ",
        "9999",
        "0001-01-01T00:00+23:59",
    ]
    names = sorted({name.lower() for each in HEADER_TEMPLATES.values() for name in each})
    names += ["age", "retry-after", "retry-after-ms", "x-ratelimit-remaining-req-minute"]
    names += ["x-ratelimit-limit-requests", "x-ratelimit-limit-tokens"]

    def generate_value():
        parts = rng.choices(fragments, k=rng.choice([1, 1, 2, 5]))
        return "".join(parts) * rng.choice([1] * 9 + [400])

    for _ in range(1500 * SCALE):
        status = rng.choice([200, 429, 503])
        headers = {name: generate_value() for name in rng.sample(names, 15)}
        decision = peek_after_response(headers, status)
        assert decision.retry_after <= 3600
        assert decision.remaining == (4 if decision else 0)
        pause_count += status != 429 and not decision
    assert pause_count > 20  # some of the generated values are valid
