"""gevent, Trio and uvloop, and the clients whose sync methods return awaitables."""

import asyncio
import inspect
import sys

import aiohttp
import pytest
import trio
import uvloop
from aiohttp import web
from aiohttp.test_utils import TestServer as LocalServer
from openai import AsyncOpenAI, DefaultAsyncHttpxClient

from tests.support.helpers import (
    START_SECONDS,
    count_max_per_window,
    enter,
    fetch,
    get_frozen_time,
    run_in_thread,
    run_python,
)
from tests.support.servers import RedisServer, find_free_port, run_server, wait_until
from ttlimit import PacedLimiter, RateLimitExceeded, RollingLimiter, all_of

GREENLETS_SCRIPT = """
import sys
from gevent import monkey

store, name, when = sys.argv[1:]
if when == "after":
    monkey.patch_all()
from ttlimit import RollingLimiter, all_of

limiter = RollingLimiter("2/50ms", store=store, name=name)
other = RollingLimiter("100/s")
limiter.acquire()
if when == "before":
    monkey.patch_all()
import gevent

limiter.pause(3600)
calls = [limiter.acquire, limiter(lambda: True), all_of(other, limiter)(lambda: True)] * 3
waiters = [gevent.spawn(call) for call in calls]
gevent.sleep(0.05)
print(sum(waiter.ready() for waiter in waiters), end=" ")
waiters.pop(0).kill()
limiter.reset()
gevent.joinall(waiters, timeout=20, raise_error=True)
print(sum(bool(waiter.value) for waiter in waiters), end=" ")
hourly = limiter.with_rate("20/h")
print(sum(call.get() for call in [gevent.spawn(hourly.try_acquire, "k") for _ in range(50)]))
"""


@pytest.mark.parametrize("patch_order", ["before", "after"])
def test_greenlets_wait_concurrently_for_either_patch_order(store, name, patch_order):
    assert run_python("-c", GREENLETS_SCRIPT, store, name, patch_order) == "0 8 20"


VIEWS_SOURCE = """
import os
from flask import Flask, request
from ttlimit import RollingLimiter

app = Flask(__name__)
limiter = RollingLimiter("2/50ms", store=os.environ["STORE"], name=os.environ["NAME"])
limiter.pause(3600)
arrived = []
app.before_request(lambda: arrived.append(1) if request.path == "/limited" else None)

@app.get("/limited")
@limiter
def limited():
    return "served"

@app.get("/arrived")
def count():
    return str(len(arrived))

@app.get("/reset")
def reset():
    limiter.reset()
    return ""
"""


def test_preloaded_gevent_worker_serves_while_requests_wait(store, name, tmp_path, monkeypatch):
    (tmp_path / "views.py").write_text(VIEWS_SOURCE)
    monkeypatch.setenv("STORE", store)
    monkeypatch.setenv("NAME", name)
    monkeypatch.setenv("HOME", str(tmp_path))
    port = find_free_port()
    arguments = (
        f"-m gunicorn -k gevent --preload --graceful-timeout 1 -b 127.0.0.1:{port} views:app"
    )
    with run_server([sys.executable, *arguments.split()], port, cwd=tmp_path):
        responses = [run_in_thread(fetch, port, "/limited") for _ in range(3)]
        wait_until(lambda: fetch(port, "/arrived").body == b"3")
        assert not any(response.done() for response in responses)
        fetch(port, "/reset")
        assert [response.result().body for response in responses] == [b"served"] * 3


ASYNC_WAITS = {
    "acquire_async": lambda limiter: limiter.acquire_async(),
    "async with": enter,
    "limit": lambda limiter: enter(limiter.limit()),
    "all_of": lambda limiter: enter(all_of(limiter, RollingLimiter(5))),
    "decorator": lambda limiter: limiter(trio.sleep)(0),
    "throttle": lambda limiter: anext(limiter.throttle("a")),
}


@pytest.mark.parametrize("wait", ASYNC_WAITS)
def test_waiting_under_trio_raises_and_charges_nothing(make_limiter, wait):
    limiter = make_limiter("5/h")

    async def main():
        await ASYNC_WAITS[wait](limiter)

    with pytest.raises(RuntimeError, match="asyncio"):
        trio.run(main)
    assert limiter.peek().remaining == 5


def test_trio_supports_nonblocking_calls_in_memory_and_waiting_in_thread(make_memory_limiter):
    limiter = make_memory_limiter("5/h")

    async def main():
        await trio.to_thread.run_sync(limiter.acquire)
        return await limiter.try_acquire_async()

    assert trio.run(main) and limiter.peek().remaining == 3


def test_paced_waiter_on_uvloop_makes_about_two_store_calls(tmp_path):
    with RedisServer(tmp_path) as redis:
        limiter = PacedLimiter("200/s", store=redis.url, name="api")

        async def main():
            await asyncio.gather(*(limiter.acquire_async() for _ in range(100)))

        uvloop.run(main())
        commands = redis.client.info("commandstats")
    scripts = sum(stats["calls"] for command, stats in commands.items() if "eval" in command)
    assert 0 < scripts <= 250


def create_local_server(handle_request):
    app = web.Application()
    app.router.add_route("*", "/{path:.*}", handle_request)
    return LocalServer(app, host="127.0.0.1")


def test_async_openai_method_waits_at_await_without_blocking_loop():
    limiter, requests = RollingLimiter("3/h", clock=get_frozen_time), []

    async def handle_request(request):
        requests.append(await request.json())
        return web.json_response({"id": "reply", "choices": []})

    async def main():
        async with (
            create_local_server(handle_request) as server,
            AsyncOpenAI(
                base_url=str(server.make_url("/")),
                api_key="none",
                http_client=DefaultAsyncHttpxClient(trust_env=False),
            ) as client,
        ):
            create = limiter(client.chat.completions.create)
            calls = [asyncio.ensure_future(create(model="m", messages=[])) for _ in range(6)]
            await asyncio.gather(*calls[:3])
            assert len(requests) == 3 and not any(call.done() for call in calls[3:])
            limiter.reset()
            return [response.id for response in await asyncio.gather(*calls)]

    assert run_in_thread(asyncio.run, main()).result(60) == ["reply"] * 6


def test_method_returning_other_deferred_awaitable_raises_and_sends_nothing():
    requests = []

    async def handle_request(request):
        requests.append(request)
        return web.Response()

    async def main():
        async with (
            create_local_server(handle_request) as server,
            aiohttp.ClientSession() as session,
        ):
            with pytest.raises(TypeError, match="async"):
                await RollingLimiter(5)(session.get)(server.make_url("/"))

    asyncio.run(main())
    assert not requests


@pytest.mark.parametrize("made", ["in the loop", "before the loop"])
@pytest.mark.parametrize("depth", [1, 2])
def test_coroutines_from_sync_function_start_within_limit(clock, made, depth):
    async def send():
        return clock()

    def call():
        return send()

    for _ in range(depth):
        call = RollingLimiter("10/s", margin=0, clock=clock)(call)
    early = [call() for _ in range(40)] if made == "before the loop" else None

    async def main():
        return await asyncio.gather(*(early or [call() for _ in range(40)]))

    times = asyncio.run(main())
    assert count_max_per_window(times) == 10 and max(times) - min(times) == 3


def test_coroutine_is_charged_when_awaited(clock):
    limiter = RollingLimiter("1/10s", margin=0, clock=clock)

    async def main():
        later = limiter(lambda: asyncio.sleep(0))()
        clock.advance(4)
        await later

    asyncio.run(main())
    assert (clock() - START_SECONDS, limiter.peek().retry_after) == (4, 10)


def test_timed_out_coroutine_is_closed(clock):
    limiter, made = RollingLimiter("1/h", clock=clock), []

    @limiter.limit(timeout=0)
    def call():
        made.append(asyncio.sleep(0))
        return made[-1]

    async def main():
        await call()
        with pytest.raises(RateLimitExceeded):
            await call()

    asyncio.run(main())
    assert {inspect.getcoroutinestate(coroutine) for coroutine in made} == {inspect.CORO_CLOSED}
