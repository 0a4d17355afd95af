"""`on_decision`, the warning about long pauses, and `fake_time()` without arguments."""

import asyncio

import pytest

from tests.support.helpers import count_allowed, run_concurrently
from tests.support.servers import find_free_port
from tests.web.test_middleware import call_wsgi, wsgi_app
from ttlimit import CounterLimiter, RateLimitExceeded, RollingLimiter, TTLLimiter, all_of
from ttlimit.testing import fake_time
from ttlimit.web import Rule, WSGIMiddleware


def summarize_events(events):
    return [(event.key, event.cost, event.decision.allowed, event.waited) for event in events]


def test_each_call_emits_one_event_with_wait_time(make_limiter, name):
    events = []
    limiter = make_limiter("2/min", on_decision=events.append)
    limiter.try_acquire("a", 2), limiter.peek("a"), limiter.decide("a", 2)
    with pytest.raises(RateLimitExceeded):
        limiter.acquire("a", 2, timeout=1)
    with limiter.limit("a", 2):
        pass
    rejected = "a", 2, False, 0
    assert summarize_events(events) == [("a", 2, True, 0), rejected, rejected, ("a", 2, True, 60)]
    assert {event.name for event in events} == {name}


def test_every_call_style_emits_event(make_memory_limiter):
    events = []
    limiter = make_memory_limiter("99/h", on_decision=events.append)

    async def main():
        await limiter.try_acquire_async(), await limiter.acquire_async()
        await limiter(asyncio.sleep)(0)
        async with limiter:
            pass

    asyncio.run(main())
    count_allowed(limiter, 3), limiter(abs)(1), list(limiter.throttle("a"))
    limiter.with_rate("50/h").try_acquire()
    assert len(events) == 10 == 99 - limiter.peek().remaining


def test_all_of_emits_event_per_limiter_on_admission_and_one_on_rejection(clock):
    events = []
    wide, narrow = (
        CounterLimiter(rate, clock=clock, on_decision=events.append) for rate in ("9/h", "1/h")
    )
    for timeout in (None, None):
        with all_of(wide.limit("wide"), narrow.limit("narrow"), timeout=timeout):
            pass
    with pytest.raises(RateLimitExceeded), all_of(wide, narrow.limit("narrow"), timeout=1):
        pass
    admitted = [(key, 1, True, waited) for waited in (0, 3600) for key in ("wide", "narrow")]
    assert summarize_events(events) == [*admitted, ("narrow", 1, False, 0)]


def test_on_decision_runs_outside_lock_and_its_error_is_logged(make_memory_limiter, caplog):
    def on_decision(event):
        assert run_concurrently(lambda _: limiter.reset("other"), 1) == [None]
        raise KeyError("in the hook")

    limiter = make_memory_limiter("1/h", on_decision=on_decision)
    assert count_allowed(limiter, 2) == 1
    assert [line.exc_info[1].args for line in caplog.records] == [("in the hook",)] * 2


def test_async_on_decision_raises_type_error():
    with pytest.raises(TypeError, match="on_decision"):
        CounterLimiter(1, on_decision=asyncio.sleep)


def test_pause_over_one_minute_logs_one_warning_without_key(make_limiter, caplog):
    limiter = make_limiter("1/s")
    for seconds in (60, 600, 600, 601):
        limiter.pause(seconds, "ann")
    assert ["600 s" in line for line in caplog.messages] == [True]
    assert "ann" not in caplog.text


def test_fake_time_covers_existing_and_new_limiters_without_store_access(tmp_path):
    before = RollingLimiter("1/h", store=f"redis://127.0.0.1:{find_free_port()}", name="a")
    for _ in range(2):
        with fake_time() as clock:
            inside, same_quota_limiter = (TTLLimiter("1/h", name="api") for _ in range(2))
            app = WSGIMiddleware(wsgi_app, rules=[Rule("/", "1/h")], store=tmp_path / "limits.db")
            assert [call_wsgi(app, "/").status for _ in range(2)] == [200, 429]
            assert count_allowed(inside, 2) + count_allowed(same_quota_limiter, 2) == 1
            assert count_allowed(before, 2) == 1
            before.acquire()
            assert clock() == 3600 and call_wsgi(app, "/").status == 200
    assert not list(tmp_path.iterdir())
    assert call_wsgi(app, "/").status == 200 and (tmp_path / "limits.db").exists()
