"""Timeouts, restarts and settlements, when a store is slow or down."""

import asyncio
from contextlib import suppress

import anyio
import pytest

from tests.support import internals
from tests.support.helpers import run_in_thread, wait_for_queue_length
from tests.support.internals import is_queue_empty
from tests.support.proxy import run_latency_proxy
from tests.support.servers import PostgresServer, RedisServer, wait_until
from ttlimit import CounterLimiter, RateLimitExceeded, RollingLimiter, StoreUnavailable


@pytest.fixture(scope="module", params=["redis", "postgres"])
def module_server(request, tmp_path_factory):
    is_redis = request.param == "redis"
    with RedisServer(tmp_path_factory.mktemp("redis")) if is_redis else PostgresServer() as server:
        yield server


@pytest.fixture
def remote(module_server):
    """A Redis or PostgreSQL server that the test may stall or kill."""
    if module_server.process.poll() is not None:
        module_server.start()
    CounterLimiter(1, store=module_server.url, name="ready").acquire(cost=0)
    return module_server


async def gather_results(calls):
    return await asyncio.gather(*calls, return_exceptions=True)


def has_logged_retry(caplog):
    return "waiting up to" in caplog.text


def test_timeout_ends_calls_while_store_is_stalled(server):
    limiter = CounterLimiter("999/3650d", store=f"{server.url}?socket_timeout=600", name="a")
    limiter.acquire()

    async def main():
        with server.suspend():
            threads = [run_in_thread(limiter.acquire, key, timeout=0.1) for key in "aab"]
            calls = [limiter.acquire_async(timeout=0.1) for _ in range(200)]
            return await asyncio.wait_for(
                gather_results([*calls, *map(asyncio.wrap_future, threads)]), 30
            )

    assert all(isinstance(error, StoreUnavailable) for error in asyncio.run(main()))
    wait_until(lambda: [limiter.peek(key).remaining for key in (None, "a", "b")] == [998, 999, 999])


def test_timeout_bounds_first_call(server):
    limiter = CounterLimiter("9/h", store=f"{server.url}?socket_timeout=600", name="a")
    with server.suspend():
        error = run_in_thread(limiter.acquire, timeout=0.1).exception(30)
    assert isinstance(error, StoreUnavailable)


def test_waiters_with_timeouts_are_batched_under_network_latency(server):
    with run_latency_proxy(server.port, 0.005) as port:
        limiter = CounterLimiter("600/3650d", store=f"redis://127.0.0.1:{port}", name="a")
        results = asyncio.run(
            gather_results(limiter.acquire_async(timeout=30) for _ in range(1000))
        )
    rejections = [isinstance(result, RateLimitExceeded) for result in results]
    assert rejections == [False] * 600 + [True] * 400
    assert server.client.info("commandstats")["cmdstat_evalsha"]["calls"] <= 20


def test_calls_on_stalled_store_fail_unless_timeout_allows_retry(remote, name, caplog):
    limiter = CounterLimiter("99/3650d", store=remote.url, name=name)
    limiter.acquire()
    with remote.suspend():
        untimed_call = run_in_thread(limiter.acquire)
        timed_calls = [run_in_thread(limiter.acquire, timeout=timeout) for timeout in (0, 0.1)]
        timed_calls.append(run_in_thread(limiter.try_acquire))
        assert all(isinstance(call.exception(30), StoreUnavailable) for call in timed_calls)
        wait_until(lambda: has_logged_retry(caplog))
    assert untimed_call.result(30)


def test_waiters_retry_through_restart_with_one_warning(remote, name, caplog):
    limiter = CounterLimiter("100/3650d", store=remote.url, name=name)
    limiter.peek()
    remote.kill()
    threads = [run_in_thread(limiter.acquire) for _ in range(10)]
    calls = (limiter.acquire_async(timeout=60) for _ in range(90))
    tasks = run_in_thread(asyncio.run, gather_results(calls))
    wait_until(lambda: has_logged_retry(caplog))
    remote.start()
    decisions = tasks.result(30) + [thread.result(30) for thread in threads]
    assert sorted(decision.remaining for decision in decisions) == list(range(100))
    assert len(caplog.messages) == 1


def test_higher_cost_waiter_enqueued_during_outage_retries_until_recovery(server):
    limiter = RollingLimiter("5/d", store=server.url, name="a")
    limiter.acquire(cost=5)
    first = run_in_thread(limiter.acquire)
    wait_for_queue_length(limiter, 1)
    server.kill()

    async def main():
        larger = asyncio.create_task(limiter.acquire_async(cost=2, timeout=2 * 86400))
        await asyncio.wait([larger], timeout=0.2)
        server.start()
        await limiter.reset_async()
        return await larger

    assert asyncio.run(main()) and first.result(30)


def test_waiters_raise_after_max_retry_duration(remote, name, monkeypatch):
    assert internals.get_max_retry_seconds() == 30
    internals.set_max_retry_seconds(monkeypatch, 0.3)
    limiter = CounterLimiter("9/h", store=remote.url, name=name)
    remote.kill()
    errors = asyncio.run(gather_results(limiter.acquire_async() for _ in range(20)))
    assert all(isinstance(error, StoreUnavailable) for error in errors)
    assert is_queue_empty(limiter)


def test_authentication_failure_is_not_retried(tmp_path, caplog):
    with RedisServer(tmp_path, password="right") as server:
        limiter = CounterLimiter(1, store=f"redis://:wrong@127.0.0.1:{server.port}", name="a")
        with pytest.raises(StoreUnavailable, match="password"):
            limiter.acquire()
    assert not has_logged_retry(caplog)


@pytest.mark.parametrize("canceller", ["asyncio", "anyio"])
def test_cancelled_block_is_settled(shared_store, name, canceller):
    limiter = CounterLimiter("1000/3650d", store=shared_store, name=name)

    async def stream(cancel):
        async with limiter.limit(cost=100) as permit:
            permit.cost = 900
            cancel()

    async def main():
        if canceller == "anyio":
            with anyio.CancelScope() as scope:
                await stream(scope.cancel)
        else:
            with suppress(asyncio.CancelledError):
                await stream(asyncio.current_task().cancel)

    asyncio.run(main())
    wait_until(lambda: limiter.peek().remaining == 100)


@pytest.mark.parametrize("style", ["sync", "async"])
def test_result_is_returned_when_settlement_fails(remote, name, caplog, style):
    limited = RollingLimiter("9/h", store=remote.url, name=name).limit(from_exit=True)

    def fetch():
        remote.kill()
        return "result"

    async def fetch_async():
        return fetch()

    result = limited(fetch)() if style == "sync" else asyncio.run(limited(fetch_async)())
    assert result == "result"
    assert ["could not be settled" in message for message in caplog.messages] == [True]


def test_block_exception_propagates_when_settlement_fails(remote, name, caplog):
    limiter = CounterLimiter("999/h", store=remote.url, name=name)
    with pytest.raises(KeyError), limiter.limit(cost=100) as permit:
        permit.cost = 900
        remote.kill()
        raise KeyError
    [warning] = caplog.messages
    assert name in warning and "100" in warning and "900" in warning
