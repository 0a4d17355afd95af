"""Clients and servers with persistent connections, and a clock that only the test advances."""

import asyncio
import select
import socket
import ssl
import time
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from io import BytesIO

import aiohttp
import httpx
import httpx2
import hypercorn.asyncio
import pytest
import requests
from requests.adapters import HTTPAdapter

from ttlimit import ManualClock
from ttlimit.clients import aiohttp_middleware

from .client_drivers import NO_TLS, Driver
from .client_servers import TIMEOUT_SECONDS, ApiServer, Reply, ResponseBlocker, _Handler
from .helpers import run_in_thread
from .internals import RequestAttempt
from .servers import wait_until

__all__ = ["api", "avoid_httpcore_race", "make_client", "stall", "start_admitted"]

POLL_SECONDS = 0.002


class ExplicitClock(ManualClock):
    """A wait does not advance it: waiters poll until the test calls `advance`."""

    poll_count = 0

    def advance_to(self, time_seconds):
        self.poll_count += 1
        time.sleep(POLL_SECONDS)

    def call_at(self, loop, time_seconds, callback):
        self.poll_count += 1
        return loop.call_later(POLL_SECONDS, callback)


class KeepAliveServer(ApiServer):
    """An HTTP/1.1 `ApiServer` that records request bodies, and tunnels CONNECT to loopback."""

    def __init__(self, clock):
        super().__init__(clock)
        self.RequestHandlerClass = _KeepAliveHandler
        self.received_bodies, self.tunnel_targets = [], []
        self.before_tunnel, self.keeps_alive = bool, True

    def enable_tls(self, certificate_path, key_path):
        self._tls_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._tls_context.load_cert_chain(certificate_path, key_path)
        self.url = f"https://{self.host}/"

    def finish_request(self, request, address):
        if self.url.startswith("https"):
            request = self._tls_context.wrap_socket(request, server_side=True)
        with request:
            super().finish_request(request, address)


class _KeepAliveHandler(_Handler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def send_header(self, name, value):
        if name != "Connection" or not self.server.keeps_alive:
            super().send_header(name, value)

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        while "Transfer-Encoding" in self.headers:
            size = int(self.rfile.readline(), 16)
            body += self.rfile.read(size + 2)[:size]
            if not size:
                break
        self.server.received_bodies.append(body)
        del self.headers["Content-Length"]
        self.do_GET()

    def do_GET(self):
        self.close_connection = True  # unless the reply has headers
        super().do_GET()

    def send_response(self, status):
        self.close_connection = False
        super().send_response(status)

    def do_CONNECT(self):
        self.server.tunnel_targets.append(self.path)
        self.server.before_tunnel()
        port = int(self.path.rpartition(":")[2])
        with socket.create_connection(("127.0.0.1", port)) as upstream:
            upstream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            self.send_response(200)
            self.end_headers()
            self.close_connection = True
            peers = {self.connection: upstream, upstream: self.connection}
            while sources := select.select(list(peers), [], [], TIMEOUT_SECONDS)[0]:
                if not (data := sources[0].recv(65536)):
                    break
                peers[sources[0]].sendall(data)


class Http2Server:
    """Cleartext HTTP/2 on `loop`. It responds to /stall once `unblock` is called."""

    def __init__(self, clock, loop):
        self._clock, self._started_at, self._loop = clock, clock(), loop
        self.times, self.bodies, self.connections = [], [], set()
        self._unblocked_event, self._shutdown_event = asyncio.Event(), asyncio.Event()

    def unblock(self):
        self._loop.run(self._unblocked_event.set)

    async def _handle_request(self, scope, receive, send):
        if scope["type"] != "http":
            return
        self.times.append(round(self._clock() - self._started_at, 2))
        self.connections.add((scope["http_version"], scope["client"]))
        body, message = b"", {"more_body": True}
        while message.get("more_body"):
            message = await receive()
            body += message.get("body", b"")
        self.bodies.append(body)
        if scope["path"] == "/stall":
            await self._unblocked_event.wait()
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": b"{}"})

    @contextmanager
    def serve(self, max_stream_count):
        listener, config = socket.create_server(("127.0.0.1", 0)), hypercorn.Config()
        self.host = f"127.0.0.1:{listener.getsockname()[1]}"
        self.url = f"http://{self.host}/"
        config.bind, config.errorlog = [f"fd://{listener.detach()}"], None
        config.h2_max_concurrent_streams, config.graceful_timeout = max_stream_count, 0
        config.keep_alive_timeout = TIMEOUT_SECONDS
        future = self._loop.start(
            hypercorn.asyncio.serve,
            self._handle_request,
            config,
            shutdown_trigger=self._shutdown_event.wait,
        )
        try:
            yield self
        finally:
            self._loop.run(self._shutdown_event.set)
            future.result(TIMEOUT_SECONDS)


class PooledDriver(Driver):
    """`start_stream` returns a future of a response whose body is unread."""

    def start_call(self, call, *args, **options):
        return run_in_thread(call, *args, **options)

    def call(self, call, *args, **options):
        return self.start_call(call, *args, **options).result(TIMEOUT_SECONDS)

    def start(self, url, body=None):
        return self.start_call(self._send, "GET" if body is None else "POST", url, body)

    def start_stream(self, url):
        return self.start_call(self._open_stream, url)

    def open_stream(self, url):
        return self.call(self._open_stream, url)

    def create_iterator_body(self, chunks):
        return iter(chunks)

    def create_file_body(self, content):
        return BytesIO(content)

    def close_response(self, response):
        self.call(response.close)


class AsyncPooledDriver(PooledDriver):
    def start_call(self, call, *args, **options):
        return self.loop.start(call, *args, **options)

    async def create_iterator_body(self, chunks):
        for chunk in chunks:
            yield chunk


class PooledRequests(PooledDriver):
    def __init__(self, loop, pool_size=10, proxy=None, ca_path=None, read_timeout=TIMEOUT_SECONDS):
        self.client = requests.Session()
        for prefix in "http://", "https://":
            self.client.mount(prefix, HTTPAdapter(pool_maxsize=pool_size, pool_block=True))
        self._options = {
            "proxies": {"all": proxy} if proxy else {},
            "verify": str(ca_path) if ca_path else True,
            "timeout": (TIMEOUT_SECONDS, read_timeout),
        }

    def _send(self, method, url, body):
        return self.client.request(method, url, data=body, **self._options).status_code

    def _open_stream(self, url):
        return self.client.get(url, stream=True, **self._options)

    def read_body(self, response):
        return response.content


def _create_tls_context(ca_path):
    return ssl.create_default_context(cafile=ca_path) if ca_path else NO_TLS["verify"]


class PooledHttpx(PooledDriver):
    def __init__(
        self,
        client_class,
        library,
        loop,
        pool_size=10,
        ca_path=None,
        read_timeout=TIMEOUT_SECONDS,
        **options,
    ):
        self.loop = loop
        self.client = client_class(
            limits=library.Limits(max_connections=pool_size),
            timeout=library.Timeout(TIMEOUT_SECONDS, read=read_timeout),
            verify=_create_tls_context(ca_path),
            follow_redirects=True,
            **options,
        )

    def _send(self, method, url, body):
        return self.client.request(method, url, content=body).status_code

    def _open_stream(self, url):
        return self.client.send(self.client.build_request("GET", url), stream=True)

    def read_body(self, response):
        return response.read()


class AsyncPooledHttpx(AsyncPooledDriver, PooledHttpx):
    async def _send(self, method, url, body):
        return (await self.client.request(method, url, content=body)).status_code

    def create_file_body(self, content):
        return self.create_iterator_body([content])  # an AsyncClient accepts no file

    def read_body(self, response):
        return self.call(response.aread)

    def close_response(self, response):
        self.call(response.aclose)

    def close(self):
        self.call(self.client.aclose)


class PooledAiohttp(AsyncPooledDriver):
    def __init__(self, loop, pool_size=10, proxy=None, ca_path=None, read_timeout=TIMEOUT_SECONDS):
        self.loop, self.middlewares = loop, []
        self.client = loop.run(
            lambda: aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=pool_size, ssl=_create_tls_context(ca_path)),
                timeout=aiohttp.ClientTimeout(sock_read=read_timeout),
                proxy=proxy,
            )
        )

    def limit(self, limiter, **options):
        self.middlewares.append(aiohttp_middleware(limiter, **options))
        return self

    async def _send(self, method, url, body):
        async with self.client.request(
            method, url, data=body, middlewares=self.middlewares
        ) as response:
            await response.read()
            return response.status

    def _open_stream(self, url):
        return self.client.get(url, middlewares=self.middlewares)

    def read_body(self, response):
        return self.call(response.read)

    def close(self):
        self.call(self.client.close)


POOLED_DRIVERS = {
    "requests": PooledRequests,
    "httpx": partial(PooledHttpx, httpx.Client, httpx),
    "httpx2": partial(PooledHttpx, httpx2.Client, httpx2),
    "httpx-async": partial(AsyncPooledHttpx, httpx.AsyncClient, httpx),
    "httpx2-async": partial(AsyncPooledHttpx, httpx2.AsyncClient, httpx2),
    "aiohttp": PooledAiohttp,
}


def get_results(futures):
    return [future.result(TIMEOUT_SECONDS) for future in futures]


def wait_for_request_count(api, count):
    wait_until(lambda: len(api.times) >= count)


@pytest.fixture
def api(clock):
    with KeepAliveServer(clock) as api:
        yield api


@pytest.fixture
def make_client(library, loop):
    with ExitStack() as stack:
        create_driver = partial(POOLED_DRIVERS[library], loop)
        yield lambda **options: stack.enter_context(closing(create_driver(**options)))


@pytest.fixture
def avoid_httpcore_race(api, library):
    """httpcore's pool can close an idle connection just after another thread has reused it."""
    api.keeps_alive = library != "httpx"


@pytest.fixture
def start_admitted(monkeypatch):
    """Start a request, and return its future once it has acquired its permits."""
    acquire, attempts = RequestAttempt.acquire, set()

    async def acquire_and_record(attempt, event_factory):
        await acquire(attempt, event_factory)
        attempts.add(attempt)

    def start_admitted(client, url, body=None):
        attempt_count, future = len(attempts), client.start(url, body)
        wait_until(lambda: len(attempts) > attempt_count)
        client.call(bool)  # on an event loop, any inner middleware runs before this
        return future

    monkeypatch.setattr(RequestAttempt, "acquire", acquire_and_record)
    return start_admitted


@pytest.fixture
def stall(api):
    """Queue a reply that blocks at `stage`, and return its blocker, which is set at teardown."""
    with ExitStack() as stack:

        def queue_stalled_reply(stage, reply=None):
            blocker = ResponseBlocker()
            stack.callback(blocker.set)
            api.queue_replies((reply or Reply())._replace(**{stage: blocker}))
            return blocker

        yield queue_stalled_reply
