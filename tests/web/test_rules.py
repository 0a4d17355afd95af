"""Middleware rules: defaults, exemptions, rate functions, `count_if` and dry runs."""

import uuid
from functools import partial

import pytest

from tests.support.internals import reset_missing_address_log
from tests.web.test_middleware import asgi_app, call_asgi, call_wsgi, wsgi_app
from ttlimit import ConcurrencyLimiter, CounterLimiter, PacedLimiter
from ttlimit.web import ASGIMiddleware, Request, Rule, WSGIMiddleware, client_ip


def build_requested_response(headers):
    if headers.get("x-status") == "raise":
        raise KeyError
    location = [("Location", headers["x-location"])] if "x-location" in headers else []
    return int(headers.get("x-status", 200)), [("Content-Type", "text/plain"), *location]


def scripted_wsgi_app(environ, start_response):
    status, headers = build_requested_response(Request("", "", None, environ).headers)
    start_response(f"{status} Requested", headers)
    return [b""]


async def scripted_asgi_app(scope, receive, send):
    status, headers = build_requested_response(Request("", "", None, scope).headers)
    raw = [(name.encode(), value.encode()) for name, value in headers]
    await send({"type": "http.response.start", "status": status, "headers": raw})


@pytest.fixture(params=["asgi", "wsgi"])
def make_client(request, clock):
    def make_client(*rules, **options):
        options = {"rules": rules, "store": "memory://", "clock": clock} | options
        if request.param == "asgi":
            return partial(call_asgi, ASGIMiddleware(scripted_asgi_app, **options))
        return partial(call_wsgi, WSGIMiddleware(scripted_wsgi_app, **options))

    return make_client


def collect_statuses(get, *paths, **options):
    return [get(path, **options).status for path in paths]


def test_default_rule_applies_only_if_no_other_rule_matches(make_client):
    get = make_client(
        Rule("/{rest:path}", "1/h", default=True),
        Rule(["/health", "/static/{rest:path}"], None),
        Rule("/own", "2/h", methods="GET"),
    )
    assert collect_statuses(get, "/a", "/b", "/health", "/static/a/b") == [200, 429, 200, 200]
    assert collect_statuses(get, "/own", "/own", "/own") == [200, 200, 429]
    assert get("/own", "POST").headers["x-ratelimit-limit"] == "1"


def test_multiple_patterns_share_one_quota_and_are_charged_once(make_client):
    get = make_client(Rule(["/search", "/suggest", "/{any}"], "2/h"))
    assert collect_statuses(get, "/search", "/suggest", "/search") == [200, 200, 429]


def test_rate_function_applies_each_plan_to_same_count(make_client, store, name):
    plans = {"free": "1/h", "paid": "3/h", "staff": None}
    rule = Rule("/", lambda request: plans[request.headers["plan"]], key=client_ip, name=name)
    get = make_client(rule, store=store)
    order = ["free", "free", "paid", "paid", "paid", "staff"]
    assert [get("/", plan=plan).status for plan in order] == [200, 429, 200, 200, 429, 200]


@pytest.mark.parametrize("option", ["rate", "key", "cost"])
@pytest.mark.parametrize("failing_callback", [lambda request: 1 / 0, lambda request: -1.5])
def test_failing_callback_charges_no_rule(make_client, option, failing_callback):
    get = make_client(Rule("/{id}", "1/h"), Rule("/a", **{"rate": "1/h", option: failing_callback}))
    with pytest.raises((ZeroDivisionError, TypeError, ValueError)):
        get("/a")
    assert get("/b").status == 200


def test_async_callbacks_are_awaited_on_asgi_and_rejected_on_wsgi():
    def make_async_callback(value):
        async def function(request):
            return value

        return function

    rule = Rule(
        "/", make_async_callback("5/h"), key=make_async_callback("ann"), cost=make_async_callback(2)
    )
    get = partial(call_asgi, ASGIMiddleware(asgi_app, rules=[rule], store="memory://"))
    assert collect_statuses(get, "/", "/", "/") == [200, 200, 429]
    with pytest.raises(TypeError, match="cannot await"):
        WSGIMiddleware(wsgi_app, rules=[rule], store="memory://")


@pytest.mark.parametrize("key", [7, uuid.UUID(int=7)])
def test_key_can_be_int_or_uuid(make_client, key):
    keys = iter([key, str(key), 8])
    get = make_client(Rule("/", "1/h", key=lambda request: next(keys)))
    assert collect_statuses(get, "/", "/", "/") == [200, 429, 200]


@pytest.mark.parametrize(
    ("pattern", "path", "values"),
    [
        ("/u/{id:int}/{tab}", "/u/007//é/", {"id": 7, "tab": "é"}),
        ("/u/{id:int}", "/u/+1_0", {"id": 10}),
        ("/u/{id:int}", "/u/me", None),
        ("/repos/{p:path}/star", "/repos/a/star/b/star", {"p": "a/star/b"}),
        ("/repos/{p:path}/star", "/repos/a/stars", None),
        ("/files/{rest:path}", "/files", {"rest": ""}),
    ],
)
def test_callback_receives_path_parameters(make_client, pattern, path, values):
    received_parameters = []
    make_client(
        Rule(pattern, 9, key=lambda request: received_parameters.append(request.path_params))
    )(path)
    assert received_parameters == ([] if values is None else [values])


def test_count_if_counts_only_matching_responses(make_client, store, name):
    get = make_client(
        Rule("/", "2/h", count_if=lambda status: status == 401, name=name), store=store
    )
    assert collect_statuses(get, *"/////") == [200] * 5
    with pytest.raises(KeyError):
        get("/", x_status="raise")
    assert collect_statuses(get, *"///", x_status="401") == [401, 401, 429]


def test_count_if_exception_leaves_request_counted(make_client, caplog):
    get = make_client(Rule("/", "1/h", count_if=lambda status: 1 / 0))
    assert collect_statuses(get, "/", "/") == [200, 429] and "count_if raised" in caplog.text


def test_dry_run_emits_events_without_rejecting_or_overriding_default(make_client, caplog):
    events = []
    rules = Rule("/a", "1/h", dry_run=True, name="dry"), Rule("/{x}", "3/h", default=True)
    get = make_client(*rules, on_decision=events.append)
    assert collect_statuses(get, "/a", "/a", "/a", "/a") == [200, 200, 200, 429]
    assert [event.decision.allowed for event in events if event.name == "dry"] == [1, 0, 0]
    assert "dry_run=true" in caplog.messages[0]


@pytest.mark.parametrize(
    ("status", "location", "next_status"),
    [
        ("301", "/export/", 200),
        ("307", "http://example.org/export/?a=1", 200),
        ("307", "/export", 429),
        ("307", "/export/1", 429),
        ("302", "/export/", 429),
    ],
)
def test_only_trailing_slash_redirect_is_refunded(
    make_client, store, name, status, location, next_status
):
    get = make_client(Rule("/export/", "1/h", name=name), store=store)
    get("/export", x_status=status, x_location=location)
    assert get("/export/").status == next_status


def test_disabled_middleware_admits_all_and_opens_no_store(make_client, tmp_path):
    get = make_client(Rule("/", 0), store=tmp_path / "limits.db", enabled=False)
    assert get("/").status == 200 and not list(tmp_path.iterdir())


def test_client_ip_ignores_port(make_client):
    get = make_client(Rule("/", "1/h", key=client_ip))
    clients = ["192.0.2.1:5001", "192.0.2.2:5001", "192.0.2.1", "[2001:db8::1]:80", "2001:db8::2"]
    assert [get("/", client=address).status for address in clients] == [200, 200, 429, 200, 429]


def test_missing_client_address_logs_one_error(make_client, caplog):
    reset_missing_address_log()
    assert collect_statuses(
        make_client(Rule("/", "9/h", key=client_ip)), "/", "/", client=None
    ) == [
        200,
        200,
    ]
    assert [(line.levelname, "unix socket" in line.message) for line in caplog.records] == [
        ("ERROR", True)
    ]


@pytest.mark.parametrize(
    "options",
    [
        {"limiter": partial(CounterLimiter, name="mine")},
        {"limiter": partial(PacedLimiter, store="memory://")},
        {"rate": CounterLimiter(1)},
        {"rate": None, "key": client_ip},
        {"rate": None, "default": True},
        {"count_if": 401},
        {"dry_run": "no"},
        {"burst": 5},
    ],
)
def test_ineffective_option_raises_at_declaration(options):
    with pytest.raises((TypeError, ValueError), match=r"in Rule\('/a'"):
        Rule("/a", **{"rate": 1} | options)


@pytest.mark.parametrize("other_rules", [[], [Rule("/login", "99/h", key=client_ip)]])
def test_ban_duration_pauses_rejected_client(make_client, clock, other_rules):
    get = make_client(Rule("/login", "1/min", ban_duration="1h"), *other_rules)
    assert get("/login").status == 200
    assert get("/login").headers["retry-after"] == "3600"
    clock.advance(3599)
    assert get("/login").headers["retry-after"] == "1"
    clock.advance(1)
    assert get("/login").status == 200


def test_calendar_rate_from_rate_function_resets_at_its_boundary(make_client):
    get = make_client(Rule("/", lambda request: "1/month from 2026-12-20"))
    assert get("/").status == 200 and get("/").headers["retry-after"] == str(4 * 86400)


@pytest.mark.parametrize(
    ("rate", "options", "message"),
    [
        (lambda request: "1/s", {"ban_duration": "soon"}, "ban_duration"),
        (None, {"ban_duration": "1h"}, "ban_duration"),
        ("3/s", {"limiter": ConcurrencyLimiter}, "has no period"),
        (3, {"limiter": ConcurrencyLimiter, "count_if": bool}, "count_if needs a rate"),
        (3, {"limiter": ConcurrencyLimiter, "ban_duration": 9}, "ban_duration"),
        (3, {"reset_if": 200}, "reset_if"),
        (None, {"reset_if": bool}, "reset_if"),
    ],
)
def test_invalid_ban_or_limiter_class_raises_where_rule_is_written(rate, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Rule("/", rate, **options)


@pytest.mark.parametrize("order", [1, -1])
def test_ban_starts_when_another_rule_rejects_too(make_client, order):
    rules = [Rule("/", "1/min", name="plain"), Rule("/", "1/30s", ban_duration="1h")]
    get = make_client(*rules[::order])
    assert get("/").status == 200
    assert [get("/").headers["retry-after"] for _ in range(2)] == ["3600"] * 2


def test_dry_run_stores_no_ban(make_client, tmp_path):
    store = tmp_path / "limits.db"
    get = make_client(Rule("/", "1/min", name="a", ban_duration="1h", dry_run=True), store=store)
    assert collect_statuses(get, "/", "/") == [200, 200]
    assert make_client(Rule("/", "9/min", name="a"), store=store)("/").status == 200
