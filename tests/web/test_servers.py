"""FastAPI under uvicorn, and Flask and Django under gunicorn, each with two workers."""

import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from tests.support.guarded_sites import ALICE, BOB, SITES, collect_statuses
from tests.support.helpers import ROOT, fetch, run_concurrently
from tests.support.servers import RedisServer, find_free_port, run_nginx, run_server, wait_until

UVICORN = (
    "uvicorn --factory tests.support.web_apps:create_fastapi_app --log-level error --port {port}"
)
GUNICORN = "gunicorn --log-level error --bind 127.0.0.1:{port} tests.support.web_apps:"
SERVERS = {
    "fastapi": UVICORN,
    "flask": GUNICORN + "create_flask_app()",
    "flask preloaded": GUNICORN + "create_flask_app() --preload",
    "django": GUNICORN + "create_django_wsgi_app() --threads 4",
    "django preloaded": GUNICORN + "create_django_wsgi_app() --preload",
}


@contextmanager
def run_web_server(server, store, workers=2, **environment):
    port = find_free_port()
    command = [sys.executable, "-m", *server.format(port=port).split(), "--workers", str(workers)]
    with run_server(command, port, cwd=ROOT, env=os.environ | {"STORE": store} | environment):
        pids = set()
        wait_until(
            lambda: (
                pids.update(run_concurrently(lambda _: fetch(port, "/free").body))
                or len(pids) == workers
            )
        )
        yield port


@pytest.mark.parametrize("server", SERVERS)
def test_two_workers_share_one_limit(server, shared_store, request):
    if shared_store.startswith("redis"):
        request.getfixturevalue("redis_server").client.flushall()
    elif shared_store.startswith("postgres"):
        shared_store = request.getfixturevalue("postgres_server").create_schema()
    with run_web_server(SERVERS[server], shared_store) as port:
        statuses = run_concurrently(lambda _: [fetch(port, "/limited").status for _ in range(15)])
        assert sorted(status for batch in statuses for status in batch) == [200] * 25 + [429] * 95
        stream = fetch(port, "/stream")
        assert stream.body == b"one,two" and stream.headers.get_all("X-RateLimit-Remaining") == [
            "98"
        ]


@pytest.mark.parametrize("server", ["fastapi", "flask", "django"])
def test_no_request_variant_bypasses_rule(server):
    suffixes = [
        "",
        "/",
        "//",
        "%0A",
        "/%0A",
        "%0D%0A",
        "%00",
        "%20",
        "%FF",
        "?a=1",
        "#a",
        ";a",
        "/.",
    ]
    suffixes += ["/1%0A", "/%2F", "/%2e%2e", "/%FF", "/%C3%A9", "/" + "x" * 3000]
    prefixes = ["/closed", "//closed", "/%63losed", "/%2Fclosed", "/./closed", "/free/../closed"]
    prefixes += ["/sub/closed", "/sub//closed", "/sub%2Fclosed", "http://127.0.0.1/closed"]
    with run_web_server(SERVERS[server], "memory://", workers=1) as port:
        responses = [fetch(port, prefix + suffix) for prefix in prefixes for suffix in suffixes]
        responses += [fetch(port, "/closed", method) for method in ("HEAD", "get", "Get")]
        responses.append(fetch(port, "/sub/closed", SCRIPT_NAME="/su"))
        assert fetch(port, "/sub/closed").status == 429
    assert {response.status for response in responses} <= {307, 308, 400, 404, 405, 429}


def test_websocket_handshake_counts_as_request(tmp_path):
    with run_web_server(UVICORN, f"sqlite:///{tmp_path}/limits.db") as port:
        with connect(f"ws://127.0.0.1:{port}/socket", proxy=None) as socket:
            socket.send("hello")
            assert socket.recv() == "hello"
            assert socket.response.headers["X-RateLimit-Remaining"] == "0"
        with (
            pytest.raises(InvalidStatus, match="429"),
            connect(f"ws://127.0.0.1:{port}/socket", proxy=None),
        ):
            pass


@pytest.mark.parametrize(("on_error", "status"), [("raise", 503), ("local", 200)])
@pytest.mark.parametrize("server", ["fastapi", "django"])
def test_stalled_redis_delays_only_limited_routes(tmp_path, server, on_error, status):
    with (
        RedisServer(tmp_path) as redis,
        run_web_server(SERVERS[server], redis.url, workers=1, ON_STORE_ERROR=on_error) as port,
        ThreadPoolExecutor(1) as pool,
    ):
        assert fetch(port, "/limited").status == 200
        with redis.suspend():
            limited = pool.submit(fetch, port, "/limited")
            assert [fetch(port, "/free").status for _ in range(5)] == [200] * 5
            assert not limited.done() and limited.result().status == status
        wait_until(lambda: fetch(port, "/stream").status == 200 and redis.client.dbsize() == 2)


@pytest.mark.parametrize("lifespan", ["auto", "on"])
def test_django_asgi_app_starts_under_middleware(lifespan):
    server = f"{UVICORN.replace('fastapi', 'django_asgi')} --lifespan {lifespan}"
    with run_web_server(server, "memory://", workers=1) as port:
        assert fetch(port, "/limited").headers["X-RateLimit-Remaining"] == "24"
        assert fetch(port, "/closed").status == 429


GUARDED_ASGI = "uvicorn --factory tests.support.web_apps:create_guarded_app --log-level error"
GUARDED_WSGI = "gunicorn tests.support.web_apps:create_guarded_app() --log-level error --threads 4"


@pytest.mark.parametrize("shared_store", ["sqlite", "redis"], indirect=True)
@pytest.mark.parametrize("site", ["fastapi", "flask", "django-wsgi", "django-async"])
def test_two_workers_share_guard_quotas(site, shared_store, redis_server):
    redis_server.client.flushall()
    asgi, wsgi = GUARDED_ASGI + " --port {port}", GUARDED_WSGI + " --bind 127.0.0.1:{port}"
    with run_web_server(asgi if SITES[site].is_asgi else wsgi, shared_store, SITE=site) as port:

        def fetch_concurrently(path, **headers):
            return sorted(
                run_concurrently(lambda _: fetch(port, path, **headers).status, threads=40)
            )

        for user in (ALICE, BOB):
            cookie = fetch(port, f"/session/{user}").headers["Set-Cookie"].partition(";")[0]
            assert fetch_concurrently("/reports", Cookie=cookie) == [200] * 10 + [429] * 30
        assert fetch_concurrently("/login") == [401] * 5 + [429] * 35


@contextmanager
def run_behind_nginx(site, options, nginx_directory, proxy_fix=False, **popen_options):
    """Yield nginx's port. `options` bind the upstream server to {port} or {socket}."""
    with tempfile.TemporaryDirectory() as socket_directory:  # socket paths have a 108-byte limit
        port, socket = find_free_port(), Path(socket_directory, "app.sock")
        address, upstream = (
            (socket, f"unix:{socket}") if "{socket}" in options else (port, f"127.0.0.1:{port}")
        )
        server = GUARDED_ASGI if SITES[site].is_asgi else GUARDED_WSGI
        command = f"{server} {options}".format(port=port, socket=socket).split()
        environment = {"STORE": "memory://", "SITE": site, "PROXY_FIX": "yes" * proxy_fix}
        popen_options |= {"cwd": ROOT, "env": os.environ | environment}
        with (
            run_server([sys.executable, "-m", *command], address, **popen_options),
            run_nginx(nginx_directory, upstream) as proxy_port,
        ):
            yield proxy_port


def create_client(address, port):
    transport = httpx.HTTPTransport(local_address=address)
    return httpx.Client(transport=transport, base_url=f"http://127.0.0.1:{port}", timeout=30)


@pytest.mark.parametrize(
    ("site", "options"),
    [
        ("fastapi", "--port {port} --forwarded-allow-ips 127.0.0.1"),
        ("fastapi", "--uds {socket} --forwarded-allow-ips *"),
        ("django-async", "--uds {socket} --forwarded-allow-ips *"),
        ("flask", "--bind 127.0.0.1:{port}"),
        ("flask", "--bind unix:{socket}"),
        ("django-wsgi", "--bind unix:{socket}"),
    ],
)
def test_each_client_behind_nginx_has_separate_quota(site, options, tmp_path):
    with run_behind_nginx(site, options, tmp_path, proxy_fix=not SITES[site].is_asgi) as port:
        for address in ("127.0.0.2", "127.0.0.3"):
            with create_client(address, port) as client:
                for path in ("/guard", "/rule"):
                    assert collect_statuses(client, path, 2) == [200, 429]
                    assert collect_statuses(
                        client, path, headers={"X-Forwarded-For": "192.0.2.9"}
                    ) == [429]


@pytest.mark.parametrize(
    ("site", "options"), [("fastapi", "--uds {socket}"), ("flask", "--bind unix:{socket}")]
)
def test_missing_address_on_unix_socket_is_logged_once(site, options, tmp_path):
    log = tmp_path / "server.log"
    with (
        log.open("w") as stderr,
        run_behind_nginx(site, options, tmp_path, stderr=stderr) as port,
        create_client("127.0.0.2", port) as client,
    ):
        assert collect_statuses(client, "/guard", 3) == [200, 429, 429]
    assert len([line for line in log.read_text().splitlines() if "client_ip" in line]) == 1
