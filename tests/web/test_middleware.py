"""The ASGI and WSGI middleware, called in process."""

import asyncio
import gc
import json
import random
import re
import subprocess
import sys
import time
from collections import namedtuple
from functools import partial
from wsgiref.util import setup_testing_defaults
from wsgiref.validate import validator

import django.conf
import pytest
from fastapi import FastAPI

from tests.support.helpers import ROOT, SCALE
from tests.support.internals import RoutePattern, RouteTrie, clear_proxy_warning, list_path_variants
from tests.support.servers import find_free_port
from ttlimit import ConcurrencyLimiter, CounterLimiter, PacedLimiter, Permit
from ttlimit.web import ASGIMiddleware, Rule, WSGIMiddleware, client_ip, header, response_headers

Response = namedtuple("Response", "status headers chunks")


def wsgi_app(environ, start_response):
    start_response("200 OK", [("Content-Type", "text/plain")])
    return iter([b"O", b"K"])


async def asgi_app(scope, receive, send):
    await send({"type": "http.response.start", "status": 200, "headers": [(b"a", b"b")]})
    await send({"type": "http.response.body", "body": b"O", "more_body": True})
    await send({"type": "http.response.body", "body": b"K"})


def call_wsgi(app, path, method="GET", client="192.0.2.1", root="", **headers):
    environ = {f"HTTP_{name.upper()}": value for name, value in headers.items()}
    environ |= {"PATH_INFO": path.encode().decode("latin-1"), "SCRIPT_NAME": root}
    environ |= {"REQUEST_METHOD": method, "REMOTE_ADDR": client or "", "QUERY_STRING": ""}
    setup_testing_defaults(environ)
    starts = []
    body = validator(app)(environ, lambda *start: starts.append(start))
    chunks = list(body)
    body.close()
    ((status, sent),) = starts
    return Response(int(status[:3]), {name.lower(): value for name, value in sent}, chunks)


def run_asgi(app, scope, received_message=None):
    sent = []

    async def receive():
        return received_message

    async def send(message):
        sent.append(message)

    asyncio.run(app(scope, receive, send))
    return sent


def call_asgi(app, path, method="GET", client="192.0.2.1", root="", **headers):
    pairs = [(k.replace("_", "-").encode(), v.encode("latin-1")) for k, v in headers.items()]
    scope = {"type": "http", "method": method, "path": root + path, "root_path": root}
    start, *rest = run_asgi(app, scope | {"headers": pairs, "client": client and (client, 1)})
    sent = {name.decode(): value.decode() for name, value in start["headers"]}
    return Response(start["status"], sent, [message["body"] for message in rest])


@pytest.fixture(params=["asgi", "wsgi"])
def make_client(request, clock):
    def make_client(*rules, **options):
        options = {"rules": rules, "store": "memory://", "clock": clock} | options
        if request.param == "asgi":
            return partial(call_asgi, ASGIMiddleware(asgi_app, **options))
        return partial(call_wsgi, WSGIMiddleware(validator(wsgi_app), **options))

    return make_client


def test_admitted_response_is_unchanged_except_for_headers(make_client):
    status, headers, chunks = make_client(Rule("/a", "3/min"))("/a")
    assert (status, chunks, len(headers)) == (200, [b"O", b"K"], 4)
    assert (headers["x-ratelimit-limit"], headers["x-ratelimit-remaining"]) == ("3", "2")
    assert int(headers["x-ratelimit-reset"]) == pytest.approx(time.time() + 60, abs=20)


def test_rejection_is_429_with_accurate_retry_after(make_client, clock, store, name):
    get = make_client(Rule("/a", "1/min", name=name), store=store)
    get("/a")
    clock.advance(10.5)
    status, headers, (body,) = get("/a")
    assert (status, headers["retry-after"], headers["x-ratelimit-remaining"]) == (429, "50", "0")
    assert headers["content-type"] == "application/problem+json"
    assert json.loads(body)["status"] == 429 and int(headers["content-length"]) == len(body)
    clock.advance(50)
    assert get("/a").status == 200


@pytest.mark.parametrize(
    ("pattern", "matching_paths", "other_paths"),
    [
        ("/a/b", ["/a/b", "//a//b/", "/a/b\n"], ["/a", "/a/b/c", "/A/b", "/a/bc", "/"]),
        ("/", ["/", "//"], ["/a"]),
        ("/item/{id}", [f"/item/{n}" for n in range(12)] + ["/item/\n"], ["/item/", "/item/1/2"]),
        ("/api/{rest:path}", ["/api", "/api/", "/api/a/b"], ["/apix", "/"]),
        ("/{a}/x/{b}", ["/1/x/2", "/x/x/x", "/{}/x/{:path}"], ["/1/y/2"]),
        (" /café/v1:run/ ", ["/café/v1:run"], ["/cafe/v1:run"]),
    ],
)
def test_all_paths_of_pattern_share_one_quota(make_client, pattern, matching_paths, other_paths):
    get = make_client(Rule(pattern, "99/min"))
    remaining_counts = [int(get(path).headers["x-ratelimit-remaining"]) for path in matching_paths]
    assert remaining_counts == list(range(98, 98 - len(matching_paths), -1))
    assert not any("x-ratelimit-limit" in get(path).headers for path in other_paths)


def test_paths_are_relative_to_mount_point(make_client):
    get = make_client(Rule("/a", "1/min"))
    assert [get("/a", root="/v1").status, get("/a").status] == [200, 429]


@pytest.mark.filterwarnings("ignore:The `root_path` parameter")
def test_prefix_stripped_by_framework_does_not_bypass_rule(monkeypatch):
    options = {"rules": [Rule("/a", 0)], "store": "memory://"}
    assert call_asgi(ASGIMiddleware(FastAPI(root_path="/api"), **options), "/api/a").status == 429
    settings = django.conf.LazySettings()
    settings.configure(FORCE_SCRIPT_NAME="/api/")
    monkeypatch.setattr(django.conf, "settings", settings)
    assert call_asgi(ASGIMiddleware(asgi_app, **options), "/api/a").status == 429


def test_methods_option_filters_requests(make_client):
    call = make_client(Rule("/get", "1/min", methods=["get"]), Rule("/any", "1/min"))
    methods = "POST", "POST", "HEAD", "GET"
    assert [call("/get", method).status for method in methods] == [200, 200, 200, 429]
    assert [call("/any", method).status for method in ("OPTIONS", "PUT")] == [200, 429]


def test_rejection_charges_no_other_rule(make_client, store, name, limiter_class):
    limiter = partial(limiter_class, burst=5) if limiter_class is PacedLimiter else limiter_class
    limiter = partial(limiter, calls="6/min")
    catch_all_rule = Rule("/{rest:path}", "5/min", limiter=limiter, name=name)
    get = make_client(catch_all_rule, Rule("/a", "1/min", name=name + "2"), store=store)
    assert get("/a").headers["x-ratelimit-limit"] == "1"
    assert [get("/a").status for _ in range(9)] == [429] * 9
    assert get("/b").headers["x-ratelimit-remaining"] == "3"


def test_key_and_cost_functions_receive_request(make_client):
    received_requests = []

    def key(request):
        received_requests.append(
            (request.method, request.path, request.client, request.headers["X-User"])
        )
        return None if request.headers["x-user"] == "admin" else request.headers["x-user"]

    get = make_client(Rule("/{id}", "5/min", key=key, cost=lambda request: len(request.path)))
    users = ["a", "a", "b", "admin", "admin", "x" * 9999, "x" * 9999]
    assert [get("/12", x_user=user).status for user in users] == [200, 429, 200, 200, 429, 200, 429]
    assert received_requests[0] == ("GET", "/12", "192.0.2.1", "a")
    assert "retry-after" not in get("/123456", x_user="c").headers


def test_key_function_exception_charges_no_rule(make_client):
    get = make_client(Rule("/{id}", "1/min"), Rule("/a", "1/min", key=lambda request: 1 / 0))
    with pytest.raises(ZeroDivisionError):
        get("/a")
    assert get("/b").status == 200


def test_client_ip_normalizes_equivalent_addresses(make_client):
    get = make_client(Rule("/a", "1/min", key=client_ip))
    groups = [
        ["192.0.2.1", "::ffff:192.0.2.1", "::FFFF:c000:201"],
        ["192.0.2.2"],
        ["2001:db8::1", "2001:DB8:0:0:ffff::2", "2001:db8::3%eth0"],
        ["2001:db8:0:1::1"],
        [None, "unknown", "1.2.3", ":\0", "é"],
    ]
    for group in groups:
        statuses = [
            get("/a", client=address, x_forwarded_for=f"{address!a}").status for address in group
        ]
        assert statuses == [200] + [429] * (len(group) - 1)


def test_header_keys_are_hashed_and_missing_headers_share_quota(make_client, tmp_path):
    get = make_client(Rule("/a", "1/min", key=header("X-API-Key")), store=tmp_path / "limits.db")
    keys = ["secret", " secret ", "other", "\xff" * 9999, ""]
    assert [get("/a", x_api_key=key).status for key in keys] == [200, 429, 200, 200, 200]
    assert get("/a").status == 429
    assert b"secret" not in b"".join(file.read_bytes() for file in tmp_path.iterdir())


def test_repeated_header_does_not_change_key():
    app = ASGIMiddleware(asgi_app, rules=[Rule("/", "1/h", key=header("K"))], store="memory://")
    scope = {"type": "http", "method": "GET", "path": "/"}
    responses = [
        run_asgi(app, scope | {"headers": [(b"k", b"1"), (b"k", n)]}) for n in (b"2", b"3")
    ]
    assert [messages[0]["status"] for messages in responses] == [200, 429]


def test_rejections_log_once_per_second_without_client_input(make_client, clock, caplog):
    get = make_client(Rule("/u/{id}", "9/s; 2/min"))
    for _ in range(2):
        for _ in range(12):
            get("/u/\nERROR forged %s")
        clock.advance(1)
    line = "path=/u/{id} period=60s limit=2 count=2 refused="
    assert caplog.messages == [line + "1", line + "10"]


def test_rejection_at_max_keys_logs_reason_instead_of_count(make_client, caplog):
    limiter = partial(CounterLimiter, max_keys=1)
    get = make_client(Rule("/a", "1000/h", key=client_ip, limiter=limiter))
    assert [get("/a", client=f"192.0.2.{host}").status for host in (1, 2)] == [200, 429]
    assert caplog.messages[-1] == "path=/a period=3600s limit=1000 reason=max_keys refused=1"


def test_rejection_of_paused_key_logs_reason_instead_of_count(make_client, clock, caplog, tmp_path):
    store = tmp_path / "limits.db"
    get = make_client(Rule("/a", "9/h", name="api"), store=store)
    CounterLimiter("9/h", name="api", store=store, clock=clock).pause(5)
    assert get("/a").status == 429
    assert caplog.messages[-1] == "path=/a period=3600s limit=9 reason=pause refused=1"


def test_permits_of_finished_requests_are_not_retained(make_client, store, name):
    get = make_client(
        Rule("/a", "99/h", name=name), Rule("/a", "99/h", name=name + "2"), store=store
    )

    def count_live_permits():
        gc.collect()
        return sum(type(instance) is Permit for instance in gc.get_objects())

    initial_count = count_live_permits()
    assert [get("/a").status for _ in range(20)] == [200] * 20
    assert count_live_permits() <= initial_count


def test_on_refused_replaces_response(make_client):
    def build_418_response(request, decision):
        return 418, {"content-type": "text/html"}, f"{request.path} {decision.limit}"

    status, headers, chunks = make_client(
        Rule("/a", "1/min", cost=2), on_refused=build_418_response
    )("/a")
    assert (status, headers["content-type"], chunks) == (418, "text/html", [b"/a 1"])
    assert headers["x-ratelimit-limit"] == "1"


def test_store_outage_fails_only_limited_routes(make_client):
    rule, store = Rule("/a", "1/min"), f"redis://127.0.0.1:{find_free_port()}"
    get, get_with_fallback = (
        make_client(rule, store=store),
        make_client(rule, store=store, on_store_error="local"),
    )
    assert [get("/a").status, get("/b").status] == [503, 200]
    assert [get_with_fallback("/a").status, get_with_fallback("/a").status] == [200, 429]


def test_lifespan_events_are_forwarded():
    async def app(scope, receive, send):
        await send(await receive())

    limited = ASGIMiddleware(app, rules=[Rule("/{rest:path}", 0)], store="memory://")
    assert run_asgi(limited, {"type": "lifespan"}, {"type": "x"}) == [{"type": "x"}]


def test_websocket_is_closed_if_server_cannot_send_429():
    app = ASGIMiddleware(pytest.fail, rules=[Rule("/", 0, methods="GET")], store="memory://")
    (sent,) = run_asgi(app, {"type": "websocket", "path": "/"})
    assert sent["type"] == "websocket.close"


def test_response_headers_from_handler_take_precedence(clock):
    limiter = CounterLimiter("1/1500ms", clock=clock)

    def handler(environ, start_response):
        start_response(
            "200 OK", [("Content-Type", "a/b"), *response_headers(limiter.decide()).items()]
        )
        return []

    get = partial(call_wsgi, WSGIMiddleware(handler, rules=[Rule("/", 99)], store="memory://"), "/")
    first, second = get().headers, get().headers
    assert first["x-ratelimit-limit"] == "1" and "retry-after" not in first
    assert second["retry-after"] == "2"


@pytest.mark.parametrize(
    ("pattern", "suggestion"),
    [
        ("/users/<id>", "/users/{id}"),
        ("/users/<int:pk>/posts", "/users/{pk:int}/posts"),
        ("/users/:id", "/users/{id}"),
        ("/users/{id:uuid}", "/users/{id}"),
        ("/files/<path:name>", "/files/{name:path}"),
        ("/files/{name}.txt", "/files/{name}"),
        ("/api/*", "/api/{rest:path}"),
        ("users", "/users"),
        ("^users/$", "/users"),
        ("/search?q=1", "/search"),
        ("/a%20b", "/a b"),
    ],
)
def test_foreign_pattern_syntax_raises_with_suggestion(pattern, suggestion):
    with pytest.raises(ValueError, match=re.escape(f"pattern={pattern!r}; use {suggestion!r}")):
        Rule(pattern, 1)


@pytest.mark.parametrize(
    "options",
    [
        {"rate": "1/mn"},
        {"key": "ip"},
        {"key": header},
        {"cost": -1},
        {"methods": []},
        {"methods": ["*"]},
        {"limiter": CounterLimiter(1)},
    ],
)
def test_invalid_rule_raises_error_that_quotes_rule(options):
    with pytest.raises((ValueError, TypeError), match=r"in Rule\('/a'"):
        Rule("/a", **{"rate": 1} | options)


def test_duplicate_rule_name_and_missing_store_raise(make_client):
    make_client(Rule("/a", 1), Rule("/a", 1, key=client_ip), Rule("/a", 1, key=header("A")))
    with pytest.raises(ValueError, match="both named"):
        make_client(Rule("/a/{x}", "1/s"), Rule("/a/{y}/", "9/min"))
    with pytest.raises(TypeError, match="store"):
        WSGIMiddleware(wsgi_app, rules=[])


def test_route_trie_agrees_with_regular_expressions():
    rng, trie, expressions = random.Random(0), RouteTrie(), {}
    for _ in range(60):
        parts = rng.choices(["a", "b", "é", "{x}"], k=rng.randrange(4))
        rest = rng.random() < 0.2
        pattern = "/" + "/".join(parts + ["{r:path}"] * rest)
        if pattern not in expressions:
            trie.add_pattern(RoutePattern(pattern), pattern)
            body = "".join("/+" + part.replace("{x}", "[^/]+") for part in parts)
            expressions[pattern] = re.compile(body + ("(/.*)?$" if rest else "/*$"), re.DOTALL)
    for _ in range(3000 * SCALE):
        path = "/" + "".join(rng.choices([*"///abé\n\0.%", "{}", "{:path}"], k=rng.randrange(7)))
        matched_patterns = {
            pattern for variant in list_path_variants(path) for pattern in trie.match_path(variant)
        }
        assert matched_patterns == {
            p for p, e in expressions.items() if e.match(path) or e.match(path.strip())
        }
    assert trie.match_path("/a" * 10**4) == trie.match_path("/a" * 9)


@pytest.mark.parametrize("client", ["10.0.0.7", "::1"])
def test_forwarded_for_from_private_peer_logs_one_warning(make_client, caplog, client):
    clear_proxy_warning()
    get = make_client(Rule("/", "9/h", key=client_ip))
    get("/", client=client)
    get("/", client="8.8.8.8", x_forwarded_for="203.0.113.5")
    get("/", client=client, x_forwarded_for=client)
    assert caplog.messages == []
    for _ in range(2):
        get("/", client=client, x_forwarded_for="203.0.113.5")
    assert ["--forwarded-allow-ips" in message for message in caplog.messages] == [True]


def test_rule_frees_slot_and_clears_count_after_each_response(make_client):
    get = make_client(
        Rule("/", 1, limiter=ConcurrencyLimiter, key=client_ip),
        Rule("/", "1/h", key=client_ip, reset_if=lambda status: status == 200),
    )
    assert [get("/").status for _ in range(3)] == [200] * 3


def test_wsgi_rule_holds_slot_until_body_is_closed():
    rules = [Rule("/", 1, limiter=ConcurrencyLimiter)]
    app = WSGIMiddleware(wsgi_app, rules=rules, store="memory://")
    body = app({"REQUEST_METHOD": "GET", "PATH_INFO": "/"}, lambda *start: None)
    assert call_wsgi(app, "/").status == 429
    body.close()
    assert call_wsgi(app, "/").status == 200


def test_asgi_rule_holds_slot_until_streaming_app_is_cancelled():
    async def stream_forever(scope, receive, send):
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "more_body": True})
        await asyncio.Event().wait()

    async def start_request():
        messages, scope = asyncio.Queue(), {"type": "http", "method": "GET", "path": "/"}
        task = asyncio.create_task(app(scope, None, messages.put))
        return task, (await messages.get())["status"]

    async def send_requests():
        (task, first), (_, second) = await start_request(), await start_request()
        task.cancel()
        await asyncio.wait([task])
        return first, second, (await start_request())[1]

    rules = [Rule("/", 1, limiter=ConcurrencyLimiter)]
    app = ASGIMiddleware(stream_forever, rules=rules, store="memory://")
    assert asyncio.run(send_requests()) == (200, 429, 200)


def test_slot_released_by_another_process_is_free_at_once(shared_store, name):
    code = f"""
from ttlimit import ConcurrencyLimiter
with ConcurrencyLimiter(1, store={shared_store!r}, name={name!r}):
    input("held\\n")
input("released\\n")
"""
    rules = [Rule("/", 1, limiter=ConcurrencyLimiter, name=name)]
    app = WSGIMiddleware(wsgi_app, rules=rules, store=shared_store)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([sys.executable, "-c", code], cwd=ROOT, **pipes) as holder:
        for line, expected_status in (b"held\n", 429), (b"released\n", 200):
            assert holder.stdout.readline() == line
            assert call_wsgi(app, "/").status == expected_status
            holder.stdin.write(b"\n")
