"""`Guard` behavior that is common to all frameworks."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial, wraps

import pytest

from tests.support.guard_fixtures import *  # noqa: F403
from tests.support.guarded_sites import (
    ALICE,
    BOB,
    STAFF,
    AccessDeniedError,
    collect_statuses,
)
from tests.support.servers import wait_until
from ttlimit import CounterLimiter, PacedLimiter
from ttlimit.testing import fake_time
from ttlimit.web import client_ip, header


def is_auth_failure(status):
    return status in (401, 403)


def test_each_authenticated_user_has_separate_quota(site, guard, clock):
    site.add_route("/reports", guard("2/h", key=site.get_user_id))
    alice, bob = site.create_client(ALICE), site.create_client(BOB)
    assert collect_statuses(alice, "/reports", 3) == [200, 200, 429]
    assert collect_statuses(bob, "/reports", 3) == [200, 200, 429]
    clock.advance(3600)
    assert collect_statuses(alice, "/reports") == [200]


def test_rate_function_selects_plan_or_exempts_request(site, guard):
    site.add_route("/reports", guard(site.get_plan_rate, key=site.get_user_id))
    assert collect_statuses(site.create_client(ALICE), "/reports", 2) == [200, 429]
    assert collect_statuses(site.create_client(BOB), "/reports", 4) == [200, 200, 200, 429]
    staff = site.create_client(STAFF)
    assert collect_statuses(staff, "/reports", 5) == [200] * 5
    assert "X-RateLimit-Limit" not in staff.get("/reports").headers


def test_builtin_key_functions_distinguish_clients(site, guard):
    site.add_route("/address", guard("1/h", key=client_ip))
    site.add_route("/header", guard("1/h", key=header("X-API-Key")))
    for address in ("192.0.2.1", "192.0.2.2"):
        client = site.create_client(address=address)
        assert collect_statuses(client, "/address", 2) == [200, 429]
        assert collect_statuses(client, "/header", 2, headers={"X-API-Key": address}) == [200, 429]


def test_callbacks_receive_framework_request(site, make_guard):
    received_requests = []

    def make_callback(value):
        return lambda request: received_requests.append(request) or value

    def on_refused(request, decision):
        received_requests.append(request)
        return 418, {"X-Plan": "free"}, f"{decision.limit} at most"

    guard = make_guard(on_refused=on_refused)
    site.add_route(
        "/", guard(make_callback("1/h"), key=make_callback("all"), cost=make_callback(2))
    )
    response = site.create_client().get("/")
    assert (response.status_code, response.headers["X-Plan"], response.text) == (
        418,
        "free",
        "1 at most",
    )
    assert [isinstance(request, site.Request) for request in received_requests] == [True] * 4


def test_each_route_has_separate_quota(site, guard):
    shared_guard = guard("1/h")
    site.add_route("/a/{id}", shared_guard)
    site.add_route("/b", shared_guard)
    site.add_route("/items", shared_guard, prefix="v1")
    site.add_route("/items", shared_guard, prefix="v2")
    site.add_route("/items", guard("1/h"), prefix="v3")
    client = site.create_client()
    for path in ("/a/1", "/b", "/v1/items", "/v2/items", "/v3/items"):
        assert collect_statuses(client, path, 2) == [200, 429], path
    assert collect_statuses(client, "/a/2") == [429]


def test_name_shares_quota_between_routes(site, guard):
    site.add_route("/search", guard("2/h", name="search"))
    site.add_route("/suggest", guard("2/h", name="search"))
    client = site.create_client()
    assert collect_statuses(client, "/search") + collect_statuses(client, "/suggest", 2) == [
        200,
        200,
        429,
    ]


def test_only_listed_methods_are_counted(site, guard):
    site.add_route("/", guard("1/h", methods=["POST"]))
    client = site.create_client()
    assert collect_statuses(client, "/", 2) == [200, 200]
    assert collect_statuses(client, "/", 2, method="POST") == [200, 429]


def test_limiter_option_selects_algorithm(site, guard):
    site.add_route("/", guard("60/h", limiter=partial(PacedLimiter, burst=2)))
    assert collect_statuses(site.create_client(), "/", 3) == [200, 200, 429]


def test_stacked_guards_charge_all_or_none(site, guard):
    site.add_route("/", guard("3/h"), guard("2/h", key=site.get_user_id))
    alice, bob = site.create_client(ALICE), site.create_client(BOB)
    assert collect_statuses(alice, "/", 4) == [200, 200, 429, 429]
    assert collect_statuses(bob, "/", 2) == [200, 429]


@pytest.mark.parametrize("rates", [("2/min", "9/h"), ("9/h", "2/min")], ids=" ".join)
def test_two_rates_on_one_key_count_separately_and_headers_report_lowest_remaining(
    site, guard, clock, rates
):
    site.add_route("/", *[guard(rate, key=client_ip) for rate in rates])
    client = site.create_client()
    assert client.get("/").headers.get_list("X-RateLimit-Remaining") == ["1"]
    assert collect_statuses(client, "/", 2) == [200, 429]
    clock.advance(60)
    assert collect_statuses(client, "/", 3) == [200, 200, 429]


def test_method_filtered_guard_does_not_change_quota_of_next_guard(site, guard):
    site.add_route("/", guard("1/h", methods=["POST"]), guard("3/h"))
    client = site.create_client()
    assert collect_statuses(client, "/", 2) == [200, 200]
    assert collect_statuses(client, "/", method="POST") + collect_statuses(client, "/") == [
        200,
        429,
    ]


def test_rejection_response_and_log_match_middleware(site, guard, caplog):
    site.add_route("/users/{id}", guard("1/h"))
    client = site.create_client()
    assert collect_statuses(client, "/users/secret", 2) == [200, 429]
    response = client.get("/users/secret")
    assert response.headers["Content-Type"] == "application/problem+json"
    assert response.json()["title"] == "Too Many Requests"
    assert response.headers["Retry-After"] == "3600"
    assert response.headers.get_list("X-RateLimit-Remaining") == ["0"]
    (message,) = [record.getMessage() for record in caplog.records if record.name == "ttlimit"]
    assert message.startswith("path=") and "/users/" in message and "secret" not in message
    assert message.endswith(" period=3600s limit=1 count=1 refused=1")


def deny_access():
    raise AccessDeniedError


def raise_runtime_error():
    raise RuntimeError("handler failed")


@pytest.mark.parametrize(
    "handler", [lambda: 200, lambda: 404, deny_access], ids=["200", "404", "raised"]
)
def test_admitted_request_has_headers_for_every_status(site, guard, handler):
    site.add_route("/", guard("3/h"), handler=handler)
    headers = site.create_client().get("/").headers
    assert headers.get_list("X-RateLimit-Limit") == ["3"]
    assert headers.get_list("X-RateLimit-Remaining") == ["2"]
    assert "X-RateLimit-Reset" in headers and "Retry-After" not in headers


def test_count_if_counts_only_returned_and_raised_failures(site, guard):
    handlers = iter([lambda: 200, lambda: 401, lambda: 200, deny_access])
    site.add_route(
        "/login", guard("2/h", count_if=is_auth_failure), handler=lambda: next(handlers)()
    )
    assert collect_statuses(site.create_client(), "/login", 5) == [
        200,
        401,
        200,
        site.denied_status,
        429,
    ]


@pytest.mark.parametrize(("counted_status", "second_status"), [(500, 429), (401, 500)])
def test_count_if_receives_500_for_unhandled_exception(site, guard, counted_status, second_status):
    site.add_route(
        "/",
        guard("1/h", count_if=lambda status: status == counted_status),
        handler=raise_runtime_error,
    )
    assert collect_statuses(site.create_client(), "/", 2) == [500, second_status]


def test_concurrent_failed_logins_cannot_exceed_count_if_limit(site, guard):
    handler_calls, may_return = [], threading.Event()

    def login():
        handler_calls.append(True)
        may_return.wait()
        return 401

    site.add_route("/login", guard("5/h", key=client_ip, count_if=is_auth_failure), handler=login)
    with ThreadPoolExecutor(40) as pool:
        try:
            futures = [pool.submit(site.create_client().post, "/login") for _ in range(40)]
            wait_until(lambda: len(handler_calls) + sum(future.done() for future in futures) == 40)
        finally:
            may_return.set()
    assert len(handler_calls) == 5
    assert sorted(future.result().status_code for future in futures) == [401] * 5 + [429] * 35


def test_dry_run_emits_events_and_never_rejects(site, make_guard):
    events = []
    site.add_route("/", make_guard(on_decision=events.append)("1/h", dry_run=True))
    assert collect_statuses(site.create_client(), "/", 3) == [200] * 3
    assert [event.decision.allowed for event in events] == [True, False, False]


def test_on_decision_is_called_once_per_request(site, make_guard):
    events = []
    site.add_route(
        "/", make_guard(on_decision=events.append)("3/h", key=site.get_user_id, cost=2, name="n")
    )
    assert collect_statuses(site.create_client(BOB), "/", 2) == [200, 429]
    assert [(event.name, str(event.key), event.cost) for event in events] == [("n", "2", 2)] * 2


def test_disabled_guard_admits_all_and_opens_no_store(site, make_guard, tmp_path):
    site.add_route("/", make_guard(store=f"sqlite:///{tmp_path}/limits.db", enabled=False)("1/h"))
    assert collect_statuses(site.create_client(), "/", 3) == [200] * 3
    assert not list(tmp_path.iterdir())


def test_fake_time_applies_to_guard(site, tmp_path):
    with fake_time() as clock:
        site.add_route("/", site.Guard(store=f"sqlite:///{tmp_path}/limits.db")("1/h"))
        client = site.create_client()
        assert collect_statuses(client, "/", 2) == [200, 429]
        clock.advance(3600)
        assert collect_statuses(client, "/") == [200]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("option", "value"), [("rate", "1/h"), ("key", "all"), ("cost", 1)])
def test_callback_exception_charges_nothing(site, guard, option, value):
    def failing_callback(request):
        if "X-Break" in request.headers:
            raise RuntimeError("callback failed")
        return value

    site.add_route(
        "/", guard("1/h", name="first"), guard(**{"rate": "1/h", option: failing_callback})
    )
    client = site.create_client()
    assert collect_statuses(client, "/", 2, headers={"X-Break": "1"}) == [500, 500]
    assert collect_statuses(client, "/", 2) == [200, 429]


@pytest.mark.parametrize(("on_error", "status"), [("raise", 503), ("local", 200)])
def test_store_outage_returns_503_or_uses_local_limit(site, server, on_error, status):
    site.add_route("/", site.Guard(store=server.url, on_store_error=on_error)("9/h"))
    client = site.create_client()
    assert collect_statuses(client, "/") == [200]
    server.kill()
    assert collect_statuses(client, "/") == [status]


@pytest.mark.parametrize("enabled", [True, False])
@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("rate", "often"),
        ("key", "user"),
        ("key", header),
        ("cost", -1),
        ("methods", []),
        ("limiter", CounterLimiter("1/h")),
        ("count_if", 401),
        ("name", 7),
    ],
)
def test_invalid_guard_option_raises_at_declaration(make_guard, enabled, option, value):
    guard = make_guard(enabled=enabled)
    with pytest.raises((TypeError, ValueError), match=option):
        guard(**{"rate": "1/h", option: value})


@pytest.mark.parametrize(
    ("option", "value"),
    [("store", "nowhere://"), ("on_store_error", "ignore"), ("on_refused", 429)],
)
def test_invalid_constructor_option_raises_before_first_request(make_guard, option, value):
    with pytest.raises((TypeError, ValueError), match=option):
        make_guard(**{option: value})("1/h")


@pytest.mark.parametrize("key", [None, 7])
def test_wrapper_of_builtin_key_function_is_treated_as_custom(site, guard, key):
    site.add_route("/", guard("1/h", key=wraps(client_ip)(lambda request: key)))
    assert collect_statuses(site.create_client(), "/", 2) == [200, 429]


def test_ban_duration_pauses_only_rejected_user(site, guard, clock):
    site.add_route("/reports", guard("1/min", key=site.get_user_id, ban_duration="1h"))
    alice, bob = site.create_client(ALICE), site.create_client(BOB)
    assert [each.get("/reports").status_code for each in (alice, alice, bob)] == [200, 429, 200]
    clock.advance(60)
    assert [each.get("/reports").status_code for each in (alice, bob)] == [429, 200]


def test_guards_with_one_name_need_one_ban_duration(guard):
    guard("1/min", name="login", ban_duration="1h")
    with pytest.raises(ValueError, match="ban_duration"):
        guard("1/min", name="login")
