"""The real HTTP clients behind one blocking interface, so that a test runs on each of them."""

import asyncio
import ssl
from functools import partial
from inspect import isawaitable

import aiohttp
import httpx
import httpx2
import pytest
import requests

from ttlimit.clients import aiohttp_middleware, limit_client

from .client_servers import TIMEOUT_SECONDS
from .helpers import run_in_thread

NO_TLS = {"verify": ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)}
"""A context with no CA certificates: loading the default ones takes longer than a test."""
CONNECTION_ERRORS = (
    requests.ConnectionError,
    httpx.TransportError,
    httpx2.TransportError,
    aiohttp.ClientConnectionError,
)


class BackgroundLoop:
    """An event loop that runs in a background thread."""

    def __enter__(self):
        self._loop = asyncio.new_event_loop()
        self._loop_future = run_in_thread(self._loop.run_forever)
        return self

    def start(self, call, *args, **options):
        """Schedule `call` on the loop, await its result if it is awaitable, and return a future."""

        async def run():
            result = call(*args, **options)
            return await result if isawaitable(result) else result

        return asyncio.run_coroutine_threadsafe(run(), self._loop)

    def run(self, call, *args, **options):
        return self.start(call, *args, **options).result(TIMEOUT_SECONDS)

    def __exit__(self, *error):
        self.run(self._loop.shutdown_asyncgens)
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._loop_future.result(TIMEOUT_SECONDS)
        self._loop.close()


class Driver:
    """`start` sends a GET request in the background, and returns a future of its status code."""

    def limit(self, limiter, **options):
        limit_client(self.client, limiter, **options)
        return self

    def get(self, url):
        return self.start(url).result(TIMEOUT_SECONDS)

    def start(self, url):
        return run_in_thread(lambda: self.client.get(url).status_code)

    def close(self):
        self.client.close()


class Requests(Driver):
    def __init__(self, loop, proxy=None, digest=None):
        self.client = requests.Session()
        self.client.proxies = {"http": proxy} if proxy else {}
        self.client.auth = digest and requests.auth.HTTPDigestAuth(*digest)

    def stream(self, url, on_headers):
        with self.client.get(url, stream=True) as response:
            on_headers()
            return response.content


def _build_httpx_options(library, proxy=None, digest=None):
    auth = digest and library.DigestAuth(*digest)
    return {
        "proxy": proxy,
        "auth": auth,
        "follow_redirects": True,
        "timeout": TIMEOUT_SECONDS,
        **NO_TLS,
    }


class Httpx(Driver):
    def __init__(self, library, loop, **options):
        self.client = library.Client(**_build_httpx_options(library, **options))

    def wrap_hook(self, function):
        return function

    def stream(self, url, on_headers):
        with self.client.stream("GET", url) as response:
            on_headers()
            return response.read()


class AsyncDriver(Driver):
    def start(self, url):
        return self.loop.start(self.get_async, url)

    def stream(self, url, on_headers):
        return self.loop.run(self._stream, url, on_headers)


class AsyncHttpx(AsyncDriver):
    def __init__(self, library, loop, **options):
        self.loop, self.client = (
            loop,
            library.AsyncClient(**_build_httpx_options(library, **options)),
        )

    def wrap_hook(self, function):
        async def hook(message):
            function(message)

        return hook

    async def get_async(self, url):
        return (await self.client.get(url)).status_code

    async def _stream(self, url, on_headers):
        async with self.client.stream("GET", url) as response:
            on_headers()
            return await response.aread()

    def close(self):
        self.loop.run(self.client.aclose)


class Aiohttp(AsyncDriver):
    def __init__(self, loop, proxy=None, digest=None):
        self.loop, self._proxy = loop, proxy
        self.middlewares = [aiohttp.DigestAuthMiddleware(*digest)] if digest else []

    def limit(self, limiter, **options):
        self.middlewares.append(aiohttp_middleware(limiter, **options))
        return self

    def _create_session(self):
        return aiohttp.ClientSession(
            middlewares=self.middlewares, proxy=self._proxy, trust_env=True
        )

    async def get_async(self, url):
        async with self._create_session() as session, session.get(url) as response:
            await response.read()
            return response.status

    async def _stream(self, url, on_headers):
        async with self._create_session() as session, session.get(url) as response:
            on_headers()
            return await response.read()

    def close(self):
        pass


DRIVERS = {
    "requests": Requests,
    "httpx": partial(Httpx, httpx),
    "httpx2": partial(Httpx, httpx2),
    "httpx-async": partial(AsyncHttpx, httpx),
    "httpx2-async": partial(AsyncHttpx, httpx2),
    "aiohttp": Aiohttp,
}


def for_libraries(*libraries):
    return pytest.mark.parametrize("library", libraries)


def get_used_count(limiter, key):
    decision = limiter.peek(key)
    return decision.limit - decision.remaining
