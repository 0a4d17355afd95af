"""ttlimit's client against ttlimit's middleware, on one manual clock."""

import asyncio
import time
from functools import partial

import httpx
import pytest

from ttlimit import CounterLimiter, PacedLimiter, RollingLimiter, TTLLimiter
from ttlimit.clients import limit_client
from ttlimit.testing import fake_time
from ttlimit.web import ASGIMiddleware, Rule, WSGIMiddleware


@pytest.fixture
def clock(monkeypatch):
    with fake_time(start=1_800_000_000) as clock:
        monkeypatch.setattr(time, "time", clock)
        yield clock


def handle_request(environ, start_response):
    start_response("200 OK", [])
    return [b""]


@pytest.mark.parametrize(("limit", "period"), [(20, 1), (30, 60)])
@pytest.mark.parametrize("factor", [1, 3], ids=["same rate", "triple rate"])
@pytest.mark.parametrize(
    "create_limiter",
    [TTLLimiter, CounterLimiter, RollingLimiter, PacedLimiter, partial(PacedLimiter, burst=5)],
)
def test_client_uses_middleware_limit_without_429(clock, create_limiter, factor, limit, period):
    rule = Rule("/", f"{limit}/{period}s", limiter=create_limiter)
    app = WSGIMiddleware(handle_request, rules=[rule], store="memory://", clock=clock)
    statuses, end_time = [], clock() + 10 * period
    with httpx.Client(transport=httpx.WSGITransport(app)) as client:
        limit_client(client, create_limiter(limit * factor, period, clock=clock))
        while clock() < end_time:
            statuses.append(client.get("http://127.0.0.1/").status_code)
            clock.advance(0.002)
    assert set(statuses) == {200}
    assert len(statuses) >= 0.85 * 10 * limit


def test_async_client_is_paced_by_asgi_middleware(clock):
    async def respond(scope, receive, send):
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body"})

    async def send_requests():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:
            limit_client(client, RollingLimiter("100/s", clock=clock))
            return [(await client.get("http://127.0.0.1/")).status_code for _ in range(21)]

    rules, started_at = [Rule("/", "20/s", limiter=PacedLimiter)], clock()
    app = ASGIMiddleware(respond, rules=rules, store="memory://", clock=clock)
    assert asyncio.run(send_requests()) == [200] * 21
    assert clock() - started_at == pytest.approx(1, abs=0.05)
