"""The store's timeout also bounds the time that a command spends queued."""

import asyncio

from tests.support import internals
from tests.support.proxy import run_latency_proxy
from ttlimit import CounterLimiter

BATCH_SIZE = internals.MAX_BATCH_SIZE


def test_backlog_fails_queries_at_the_timeout_and_keeps_updates(tmp_path, clock, monkeypatch):
    path = tmp_path / "limits.db"
    limiter = CounterLimiter("9999/3650d", store=path, name="a")
    internals.slow_down_sqlite_batches(monkeypatch, clock, seconds_per_batch=0.3)
    limiter.try_acquire("to reset")

    async def main():
        with internals.get_sqlite_lock(path):  # queues all commands at one clock time
            tasks = [
                asyncio.create_task(limiter.try_acquire_async()) for _ in range(10 * BATCH_SIZE)
            ]
            tasks.append(asyncio.create_task(limiter.reset_async("to reset")))
            await asyncio.sleep(0)
        return await asyncio.gather(*tasks, return_exceptions=True)

    *results, reset_result = asyncio.run(main())
    allowed_count = results.count(True)
    assert 3 * BATCH_SIZE < allowed_count <= 5 * BATCH_SIZE
    for error in results[allowed_count:]:
        assert internals.is_transient(error) and "too many commands" in str(error)
    assert limiter.peek().remaining == 9999 - allowed_count
    assert reset_result is None and limiter.peek("to reset").remaining == 9999


def test_backlog_on_a_distant_postgres_fails_without_being_charged(postgres_server, name):
    async def main():
        await limiter.peek_async()
        calls = (limiter.try_acquire_async() for _ in range(20 * BATCH_SIZE))
        return await asyncio.gather(*calls, return_exceptions=True)

    with run_latency_proxy(postgres_server.port, 0.05) as port:  # 20 batches need at least 2 s
        url = postgres_server.url.replace(str(postgres_server.port), str(port))
        limiter = CounterLimiter("9999/3650d", store=url, name=name)
        results = asyncio.run(main())
        assert all(result is True or internals.is_transient(result) for result in results)
        assert results.count(True) <= 12 * BATCH_SIZE
        assert limiter.peek().remaining == 9999 - results.count(True)
