"""What each `on_store_error` setting decides and reports during an outage."""

import asyncio
import math

import pytest

from tests.support import internals
from tests.support.helpers import call_ignoring_store_error, count_allowed, enter
from tests.support.servers import find_free_port, wait_until
from tests.web.test_middleware import call_wsgi, wsgi_app
from ttlimit import ConcurrencyLimiter, CounterLimiter, RollingLimiter, StoreUnavailable, all_of
from ttlimit.web import Rule, WSGIMiddleware

CALLS = {
    "decide": lambda limiter: limiter.decide("a"),
    "acquire": lambda limiter: limiter.acquire("a"),
    "block": lambda limiter: asyncio.run(enter(limiter.limit("a"))),
    "all_of": lambda limiter: all_of(CounterLimiter(9), limiter.limit("a"))(int)(),
}


@pytest.fixture(params=["redis://127.0.0.1:{}", "postgresql://127.0.0.1:{}/app"])
def unavailable_store(request, monkeypatch):
    internals.set_max_retry_seconds(monkeypatch, 0.05)
    return request.param.format(find_free_port())


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
@pytest.mark.parametrize("setting", ["raise", "local", "allow"])
def test_outage_reaches_on_decision(unavailable_store, setting, call):
    events = []
    limiter = RollingLimiter(
        "5/h", store=unavailable_store, name="a", on_store_error=setting, on_decision=events.append
    )
    is_allowed = call_ignoring_store_error(lambda: call(limiter)) is not None
    assert is_allowed == (setting != "raise")
    [(_, key, cost, decision, _)] = events
    assert (key, cost, decision.allowed, decision.reason) == ("a", 1, is_allowed, "store_error")
    assert str(decision.rate) == "5/h"


@pytest.mark.parametrize(("setting", "statuses"), [("raise", [503] * 2), ("allow", [200] * 2)])
def test_outage_reaches_on_decision_of_middleware(unavailable_store, setting, statuses):
    events = []
    options = {"store": unavailable_store, "on_store_error": setting, "on_decision": events.append}
    app = WSGIMiddleware(wsgi_app, rules=[Rule("/", "1/h")], **options)
    assert [call_wsgi(app, "/").status for _ in statuses] == statuses
    assert [event.decision.reason for event in events] == ["store_error"] * 2


def test_allow_admits_with_one_warning_and_limits_again_after_recovery(server, caplog):
    limiter = RollingLimiter("2/h; 9/month", store=server.url, name="a", on_store_error="allow")
    server.kill()
    assert count_allowed(limiter, 20) == 20 and limiter.peek().reason == "store_error"
    with limiter.limit(from_exit=True) as permit:
        permit.cost = 100
    assert limiter.decide(cost=3).retry_after == math.inf
    assert len(caplog.messages) == 1 and "allowing every call" in caplog.text
    for call in (limiter.get_usage, limiter.reset, lambda: limiter.pause(1)):
        with pytest.raises(StoreUnavailable):
            call()
    server.start()
    wait_until(lambda: limiter.peek().reason is None)
    assert count_allowed(limiter, 20) == 2


@pytest.mark.parametrize("setting", ["raise", "local", "allow"])
def test_failed_release_is_retried_after_recovery(server, caplog, setting):
    options = {"store": server.url, "name": "a", "lease_timeout": "1h", "on_store_error": setting}
    limiter = ConcurrencyLimiter(1, **options)
    with limiter:
        server.client.save()
        server.kill()
    wait_until(lambda: "could not be released" in caplog.text)
    server.start()
    wait_until(lambda: not server.client.keys())
    assert caplog.text.count("could not be released") == 1


def test_local_fallback_bans_and_reports_no_usage(unavailable_store, clock):
    options = {"store": unavailable_store, "name": "a", "clock": clock, "on_store_error": "local"}
    limiter = CounterLimiter("1/min", ban_duration="1h", **options)
    assert limiter.try_acquire() and limiter.decide().reason == "store_error"
    clock.advance(10)
    assert (limiter.decide().reason, limiter.decide().retry_after) == ("pause", 3590)
    with pytest.raises(StoreUnavailable):
        limiter.get_usage()


@pytest.mark.parametrize("setting", ["raise", "local", "allow"])
def test_log_of_corrupt_record_omits_client_key(server, caplog, setting):
    rules = [Rule("/", "1/h", key=lambda request: "ann@example.org", name="a")]
    app = WSGIMiddleware(wsgi_app, rules=rules, store=server.url, on_store_error=setting)
    server.client.set("ttlimit:counter:a:ann@example.org", b"corrupt")
    call_wsgi(app, "/")
    assert "corrupt record" in caplog.text and "example.org" not in caplog.text
