"""What a paid API needs from a guard in any framework: usage, costs, slots, bans and headers."""

from uuid import UUID

import pytest

from tests.support.guard_fixtures import *  # noqa: F403
from tests.support.guarded_sites import (
    ALICE,
    BOB,
    STAFF,
    AccessDeniedError,
    collect_statuses,
)
from tests.support.helpers import run_python
from ttlimit import ConcurrencyLimiter, Limiter
from ttlimit.testing import fake_time
from ttlimit.web import client_ip


def get_used_count(limiter, key=None):
    return limiter.get_usage(key)[0].used


def test_key_of_none_is_limited_by_address(site, guard):
    site.add_route("/", guard("1/h", key=lambda request: None))
    assert collect_statuses(site.create_client(address="192.0.2.1"), "/", 2) == [200, 429]
    assert collect_statuses(site.create_client(address="192.0.2.2"), "/") == [200]


@pytest.mark.parametrize("key", [7, UUID(int=7), "x" * 5000], ids=type)
def test_get_limiter_reads_pauses_and_resets_key_of_guard(site, guard, key):
    site.add_route("/", guard("2/month", key=lambda request: key, name="api"))
    client, limiter = site.create_client(), guard.get_limiter("api", "2/month")
    assert collect_statuses(client, "/", 3) == [200, 200, 429]
    assert isinstance(limiter, Limiter) and get_used_count(limiter, key) == 2
    limiter.reset(key=key)
    assert collect_statuses(client, "/") == [200]
    limiter.pause(60, key)
    assert client.get("/").json()["reason"] == "pause"


def test_get_limiter_raises_for_unknown_name(guard):
    guard("1/h", name="api")
    with pytest.raises(ValueError, match=r"name='apl'.*\['api'\]"):
        guard.get_limiter("apl", "1/h")


@pytest.mark.parametrize("actual_cost", [3, 150])
@pytest.mark.parametrize("is_denied", [False, True])
def test_handler_settles_cost_of_guard_that_has_one(
    site, make_guard, shared_store, name, actual_cost, is_denied
):
    def settle_cost():
        guard.get_permit(site.request).cost = actual_cost
        if is_denied:
            raise AccessDeniedError
        return 200

    guard = make_guard(store=shared_store)
    guards = guard("9/h", name=f"{name} calls"), guard("100/h", cost=50, name=name)
    site.add_route("/", *guards, handler=settle_cost)
    assert site.create_client().get("/").status_code == (site.denied_status if is_denied else 200)
    assert get_used_count(guard.get_limiter(name, "100/h")) == actual_cost
    assert get_used_count(guard.get_limiter(f"{name} calls", "9/h")) == 1


def test_cost_of_exempt_request_is_settled_on_no_guard(site, guard):
    def settle_cost():
        guard.get_permit(site.request).cost = 5
        return 200

    guards = guard("9/h", name="calls"), guard(site.get_plan_rate, cost=2)
    site.add_route("/", *guards, handler=settle_cost)
    assert collect_statuses(site.create_client(STAFF), "/", 2) == [200, 200]
    assert get_used_count(guard.get_limiter("calls", "9/h")) == 2


def test_get_permit_needs_name_if_guard_is_ambiguous(site, guard):
    def settle_cost():
        with pytest.raises(RuntimeError, match="several guards"):
            guard.get_permit(site.request)
        with pytest.raises(RuntimeError, match="no guard"):
            guard.get_permit(site.request, "c")
        guard.get_permit(site.request, "b").cost = 4
        return 200

    site.add_route("/", guard("9/h", name="a"), guard("9/h", name="b"), handler=settle_cost)
    assert collect_statuses(site.create_client(), "/") == [200]
    assert [get_used_count(guard.get_limiter(name, "9/h")) for name in "ab"] == [1, 4]


@pytest.mark.parametrize("error", [None, AccessDeniedError, ZeroDivisionError])
def test_slot_is_held_during_handler_and_freed_however_it_ends(site, guard, error):
    used_counts = []

    def record_usage():
        used_counts.append(get_used_count(slots, ALICE))
        if error:
            raise error
        return 200

    rule = guard(1, key=site.get_user_id, limiter=ConcurrencyLimiter, name="exports")
    site.add_route("/", rule, handler=record_usage)
    slots = guard.get_limiter("exports", 1)
    collect_statuses(site.create_client(ALICE), "/", 2)
    assert (used_counts, get_used_count(slots, ALICE)) == ([1, 1], 0)


def test_request_without_free_slot_is_rejected_and_charged_nothing(site, guard):
    slot_guard = guard(1, key=site.get_user_id, limiter=ConcurrencyLimiter, name="exports")
    site.add_route("/", guard("9/h", name="calls"), slot_guard)
    with guard.get_limiter("exports", 1).limit(ALICE):
        response = site.create_client(ALICE).get("/")
        assert site.create_client(BOB).get("/").headers["X-RateLimit-Remaining"] == "8"
    assert (response.status_code, response.json()["reason"]) == (429, "concurrency")
    assert response.headers["Retry-After"] == "1"


def test_successful_login_clears_count_and_excess_starts_ban(
    site, make_guard, shared_store, name, clock
):
    statuses = iter([401, 200, 401, 401, 200])
    rule = make_guard(store=shared_store)(
        "2/min", key=client_ip, name=name, reset_if=lambda status: status == 200, ban_duration="1h"
    )
    site.add_route("/", rule, handler=lambda: next(statuses))
    client = site.create_client()
    assert collect_statuses(client, "/", 5) == [401, 200, 401, 401, 429]
    clock.advance(3599)
    assert collect_statuses(client, "/") == [429]
    clock.advance(2)
    assert collect_statuses(client, "/") == [200]


def test_429_body_names_rate_and_reason(site, guard):
    site.add_route("/", guard("9/s; 1/h"))
    client = site.create_client()
    client.get("/")
    assert client.get("/").json().items() >= {"rate": "1/h", "reason": "rate"}.items()


def test_ietf_headers_have_item_for_each_rate(site, make_guard):
    guard = make_guard(header_style="ietf")
    guards = (
        guard("9/min; 1/h"),
        guard("5/d", name='a "b"\\\r\né'),
        guard(3, limiter=ConcurrencyLimiter, name="jobs"),
    )
    site.add_route("/", *guards)
    client, escaped_name = site.create_client(), r'"a \"b\"\\%0D%0A%C3%A9"'
    allowed, rejected = client.get("/").headers, client.get("/").headers
    assert allowed["RateLimit"] == (
        f'"9/min";r=8;t=60, "1/h";r=0;t=3600, {escaped_name};r=4;t=86400, "jobs";r=2'
    )
    assert allowed["RateLimit-Policy"] == (
        f'"9/min";q=9;w=60, "1/h";q=1;w=3600, {escaped_name};q=5;w=86400, '
        '"jobs";q=3;qu="concurrent-requests"'
    )
    assert rejected["RateLimit"].startswith('"9/min";r=8;t=60, "1/h";r=0;t=3600')
    assert rejected["Retry-After"] == "3600"
    assert "X-RateLimit-Limit" not in allowed and "X-RateLimit-Limit" not in rejected


def test_reset_header_is_constant_under_fake_time(site):
    site.add_route("/", site.Guard(store="memory://")("9/h"))
    client = site.create_client()
    with fake_time() as clock:
        reset_time = client.get("/").headers["X-RateLimit-Reset"]
        clock.advance(1000)
        assert client.get("/").headers["X-RateLimit-Reset"] == reset_time


def test_malformed_rate_charges_nothing_and_error_names_route(site, guard, caplog):
    site.add_route("/reports", guard("9/h", name="calls"), guard(lambda request: "often"))
    if site.Guard.__module__.endswith("fastapi"):
        site.app.add_exception_handler(ValueError, lambda request, error: errors.append(error))
    errors = []
    site.create_client().get("/reports")
    errors += [record.exc_info[1] for record in caplog.records if record.exc_info]
    assert "limit on" in errors[0].__notes__[0] and "/reports" in errors[0].__notes__[0]
    assert get_used_count(guard.get_limiter("calls", "9/h")) == 0


def test_store_of_none_and_assigned_options_raise(site, guard):
    with pytest.raises(TypeError, match="Guard needs a store="):
        site.Guard(store=None)
    with pytest.raises(AttributeError, match="enabled cannot change"):
        guard.enabled = False
    with pytest.raises(ValueError, match="header_style"):
        site.Guard(store="memory://", header_style="rfc")


def test_import_patches_no_framework():
    code = """
from django.core.handlers import exception
from fastapi import FastAPI
from ttlimit.web import django, drf, fastapi
list_wrapped = lambda: [
    hasattr(each, "__wrapped__") for each in (FastAPI.__call__, exception.response_for_exception)
]
assert list_wrapped() == [False, False]
django.Guard(store="memory://"), fastapi.Guard(store="memory://")
assert list_wrapped() == [True, True]
print("checked")
"""
    assert "checked" in str(run_python("-c", code))


@pytest.mark.parametrize("on_store_error", ["raise", "local", "allow"])
def test_outage_during_handler_does_not_change_response(site, make_guard, server, on_store_error):
    def kill_store():
        server.kill()
        guard.get_permit(site.request).cost = 3
        return 200

    guard = make_guard(store=server.url, on_store_error=on_store_error)
    guards = (
        guard("9/h", reset_if=lambda status: status == 200),
        guard("9/h", cost=2, name="tokens"),
        guard(2, limiter=ConcurrencyLimiter),
    )
    site.add_route("/", *guards, handler=kill_store)
    second_status = 503 if on_store_error == "raise" else 200
    assert collect_statuses(site.create_client(), "/", 2) == [200, second_status]
