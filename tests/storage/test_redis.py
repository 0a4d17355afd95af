import asyncio
import gc
import os
import pickle
import subprocess
import sys
import threading
import time
from contextlib import ExitStack
from functools import partial

import pytest
import redis
import redis.asyncio

from tests.support import internals
from tests.support.backend_helpers import create_certificate
from tests.support.helpers import (
    ROOT,
    call_ignoring_store_error,
    count_allowed,
    parse_acl_rules,
    run_concurrently,
    run_python,
)
from tests.support.proxy import run_latency_proxy
from tests.support.servers import RedisServer, find_free_port, wait_until
from ttlimit import (
    CounterLimiter,
    RedisStore,
    StoreUnavailable,
)

MAX_CONNECTION_COUNT = internals.MAX_WORKERS + 4  # for any number of callers


def test_call_is_one_script_run_and_every_key_expires(server, limiter_class, attempt):
    limiter = limiter_class("9/s; 99/min; 999/h", store=server.url, name="a")
    attempt(limiter)
    limiter.pause(5, "paused")
    server.client.config_resetstat()
    assert all(attempt(limiter, key) for key in "abc")
    assert server.client.info("commandstats")["cmdstat_evalsha"]["calls"] == 3
    assert [0 < server.client.pttl(key) <= 3601e3 for key in server.client.keys("*")] == [True] * 5


def test_next_call_succeeds_after_script_flush_or_restart(server, attempt):
    limiter = CounterLimiter("9/h", store=server.url, name="a")
    assert attempt(limiter)
    server.client.script_flush()
    assert attempt(limiter) and limiter.peek().remaining == 7
    server.kill()
    server.start()
    assert attempt(limiter)
    server.kill()
    with pytest.raises(StoreUnavailable, match=str(server.port)):
        attempt(limiter)
    server.start()
    assert attempt(limiter)


def test_timed_out_command_is_not_resent_even_if_the_client_retries(server, attempt):
    limiter = CounterLimiter(
        "9/h", store=RedisStore(redis.Redis("127.0.0.1", server.port)), name="a"
    )
    attempt(limiter)
    with server.suspend():
        for _ in range(100):  # the test would time out if each call waited and retried
            with pytest.raises(StoreUnavailable):
                attempt(limiter)
    assert wait_until(lambda: call_ignoring_store_error(limiter.peek))[0].remaining in (7, 8)


def test_local_fallback_logs_one_warning_and_ends_on_recovery(server, attempt, caplog):
    limiter = CounterLimiter("3/h", store=server.url, name="a", on_store_error="local")
    server.kill()
    assert sum(attempt(limiter) for _ in range(9)) == 3
    assert ["this process alone" in line for line in caplog.messages] == [True]
    limiter.reset()
    assert attempt(limiter)
    server.start()
    assert sum(attempt(limiter) for _ in range(9)) == 3 and server.client.keys()


def test_permit_is_settled_only_in_the_storage_that_charged_it(server, clock):
    options = {"store": server.url, "name": "a", "clock": clock, "on_store_error": "local"}
    limiter = CounterLimiter("10/h", **options)
    with limiter.limit(cost=10) as remote_permit:
        server.kill()
        with limiter.limit(cost=4) as local_permit:
            local_permit.cost = 1
        remote_permit.cost = 0
    with limiter.limit(cost=9, timeout=0) as local_permit:
        assert not limiter.try_acquire()
        server.start()
        assert limiter.try_acquire(cost=10)
        local_permit.cost = 0
    assert not limiter.try_acquire()


def test_reply_to_a_cancelled_command_is_not_matched_to_the_next(server):
    limiter = CounterLimiter("9/h", store=server.url, name="a")

    async def main():
        await limiter.decide_async("warm")
        with server.suspend():
            call = asyncio.create_task(limiter.decide_async("a", 9))
            for _ in range(20):
                await asyncio.sleep(0)
            call.cancel()
        return await limiter.decide_async("b")

    assert asyncio.run(main()).remaining == 8


def test_blocked_event_loop_does_not_cause_a_timeout(server, monkeypatch):
    limiter = CounterLimiter("9/h", store=server.url, name="a")

    async def main():
        loop, offset_seconds = asyncio.get_running_loop(), [0]
        monkeypatch.setattr(loop, "time", lambda real=loop.time: real() + offset_seconds[0])
        await limiter.decide_async()
        with server.suspend():
            call = asyncio.create_task(limiter.decide_async())
            for _ in range(20):
                await asyncio.sleep(0)
        wait_until(lambda: limiter.peek().remaining == 7)
        offset_seconds[0] = 5
        return await call

    assert asyncio.run(main()).remaining == 7


def test_equal_configs_share_one_store(server):
    store = RedisStore(redis.Redis("127.0.0.1", server.port))
    assert pickle.loads(pickle.dumps(store)) is store
    assert store is not RedisStore(redis.Redis("127.0.0.1", server.port, db=1))


def test_connection_count_is_bounded_across_tasks_and_loops(server):
    limiter = CounterLimiter("1500/h", store=server.url, name="a")

    async def main():
        allowed_count = sum(
            await asyncio.gather(*(limiter.try_acquire_async() for _ in range(1000)))
        )
        assert len(server.client.client_list()) <= MAX_CONNECTION_COUNT
        return allowed_count

    assert sum(asyncio.run(main()) for _ in range(9)) == 1500


def test_credentials_are_used_and_never_logged(tmp_path, attempt, caplog):
    with RedisServer(tmp_path, password="hunter/2") as server:
        url = f"redis://:hunter%2F2@127.0.0.1:{server.port}/3?decode_responses=True"
        assert attempt(CounterLimiter(1, store=url, name="a"))
        assert "db3" in server.client.info("keyspace")
        limiter = CounterLimiter(1, store=url.replace("F2", "F3"), name="a", on_store_error="local")
        attempt(limiter)
    assert "127.0.0.1" in caplog.text and "hunter" not in caplog.text + repr(limiter)


def test_record_of_a_newer_format_is_rejected_and_unchanged(server):
    server.client.set("ttlimit:counter:a", b"\x04later")
    limiter = CounterLimiter(1, store=server.url, name="a")
    for call in (limiter.try_acquire, limiter.reset):
        with pytest.raises(StoreUnavailable, match="upgrade ttlimit"):
            call()
    assert server.client.get("ttlimit:counter:a") == b"\x04later"


def test_missing_driver_error_names_the_extra():
    code = "import sys, ttlimit; sys.modules['redis'] = None\n"
    code += "ttlimit.TTLLimiter(1, store='redis://127.0.0.1', name='a')"
    result = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert "[redis]" in result.stderr.splitlines()[-1]


def test_timeout_closes_idle_connections(server):
    """Otherwise, after a failover, each would make another call time out."""
    limiter = CounterLimiter("9999/h", store=server.url, name="a")

    async def main():
        await asyncio.gather(*(limiter.try_acquire_async() for _ in range(12)))
        run_concurrently(lambda _: count_allowed(limiter, 50))
        with server.suspend():
            calls = limiter.try_acquire_async(), asyncio.to_thread(limiter.try_acquire)
            errors = await asyncio.gather(*calls, return_exceptions=True)
        assert all(isinstance(error, StoreUnavailable) for error in errors)
        wait_until(lambda: len(server.client.client_list()) == 1)

    asyncio.run(main())


def test_quota_follows_a_sentinel_failover(tmp_path, attempt):
    with ExitStack() as stack:
        master = stack.enter_context(RedisServer(tmp_path, "repl-diskless-sync-delay 0"))
        replica = stack.enter_context(RedisServer(tmp_path, f"replicaof 127.0.0.1 {master.port}"))
        wait_until(lambda: replica.client.info()["master_link_status"] == "up")
        monitor_line = f"sentinel monitor main 127.0.0.1 {master.port} 1"
        timeout_lines = (
            "sentinel down-after-milliseconds main 500",
            "sentinel failover-timeout main 2000",
        )
        sentinel = stack.enter_context(
            RedisServer(tmp_path, monitor_line, *timeout_lines, sentinel=True)
        )
        client = redis.Sentinel([("127.0.0.1", sentinel.port)]).master_for("main")
        limiter = CounterLimiter("5/h", store=RedisStore(client), name="a")
        assert attempt(limiter) and pickle.loads(pickle.dumps(limiter)).try_acquire()
        url = f"redis+sentinel://127.0.0.1:{find_free_port()},127.0.0.1:{sentinel.port}/main"
        url_limiter = CounterLimiter("5/h", store=url, name="a")
        assert url_limiter.peek().remaining == 3
        key = "ttlimit:counter:a"
        wait_until(lambda: replica.client.get(key) == master.client.get(key))
        wait_until(lambda: sentinel.client.sentinel_slaves("main"))
        master.kill()
        assert wait_until(lambda: call_ignoring_store_error(lambda: attempt(limiter)), 60) == [True]
        assert wait_until(lambda: call_ignoring_store_error(url_limiter.peek))[0].remaining == 2
        assert count_allowed(limiter, 9) == 2


GEVENT_SCRIPT = """
from gevent import monkey; monkey.patch_all()
import gevent, resource, sys, ttlimit
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
limiter = ttlimit.CounterLimiter("2000/3650d", store=sys.argv[1] + "?socket_timeout=30", name="a")
calls = [gevent.spawn(limiter.try_acquire) for _ in range(3000)]
print(sum(call.get() for call in calls))
"""


def test_connection_count_is_bounded_across_greenlets(server):
    initial_count = server.get_connection_count()
    assert run_python("-c", GEVENT_SCRIPT, server.url, cwd=ROOT) == "2000"
    assert server.get_connection_count() - initial_count <= MAX_CONNECTION_COUNT


def test_threads_share_round_trips_and_connections(server):
    with run_latency_proxy(server.port, 0.02) as port:
        url = f"redis://127.0.0.1:{port}?socket_timeout=30"
        limiter = CounterLimiter("9999/3650d", store=url, name="a")
        limiter.peek()
        server.client.config_resetstat()
        assert sum(run_concurrently(lambda _: count_allowed(limiter, 5), 64)) == 320
        assert server.client.info("stats")["total_reads_processed"] <= 160
        assert server.get_connection_count() <= MAX_CONNECTION_COUNT


def test_tasks_share_round_trips(server):
    limiter = CounterLimiter("9999/3650d", store=server.url, name="a")
    limiter.peek()
    server.client.config_resetstat()

    async def main():
        return await asyncio.gather(*(limiter.try_acquire_async() for _ in range(320)))

    assert all(asyncio.run(main()))
    assert server.client.info("stats")["total_reads_processed"] <= 32


def test_error_reply_keeps_the_connection_open(server, attempt):
    limiter = CounterLimiter("9/h", store=server.url, name="a")
    assert attempt(limiter)
    server.client.config_set("maxmemory", 1)
    initial_count = server.get_connection_count()
    for _ in range(200):
        with pytest.raises(StoreUnavailable, match="OOM"):
            attempt(limiter)
    server.client.config_set("maxmemory", 0)
    assert attempt(limiter)
    assert server.get_connection_count() - initial_count <= 1


def test_event_loop_blocked_during_connect_does_not_cause_a_timeout(server):
    limiter = CounterLimiter("9/h", store=server.url, name="a")

    async def main():
        calls = asyncio.gather(*(limiter.acquire_async(timeout=0.1) for _ in range(3)))
        await asyncio.sleep(0)
        time.sleep(1.2)
        await calls
        return await limiter.decide_async()

    assert asyncio.run(main()).remaining == 5


@pytest.fixture(scope="module")
def tls(tmp_path_factory):
    """The TLS port of a password-protected server, and the path of its certificate."""
    directory, port = tmp_path_factory.mktemp("tls"), find_free_port()
    certificate_path, key_path = create_certificate(directory, "IP:127.0.0.1")
    lines = (
        f"tls-port {port}",
        f"tls-cert-file {certificate_path}",
        f"tls-key-file {key_path}",
    )
    server = RedisServer(directory, *lines, "tls-auth-clients no", password="secret")
    with server:
        yield port, certificate_path


@pytest.mark.parametrize("scheme", ["rediss", "valkeys"])
def test_tls_certificate_is_verified(tls, attempt, name, scheme):
    port, certificate_path = tls
    url = f"{scheme}://:secret@127.0.0.1:{port}"
    assert attempt(CounterLimiter(1, store=f"{url}?ssl_ca_certs={certificate_path}", name=name))
    with pytest.raises(StoreUnavailable, match="CERTIFICATE_VERIFY_FAILED"):
        attempt(CounterLimiter(1, store=url, name=name))


def test_certificate_for_another_host_is_rejected(tls, name):
    port, certificate_path = tls
    url = f"rediss://:secret@localhost:{port}?ssl_ca_certs={certificate_path}"
    with pytest.raises(StoreUnavailable, match="mismatch"):
        CounterLimiter(1, store=url, name=name).try_acquire()
    assert CounterLimiter(1, store=f"{url}&ssl_check_hostname=false", name=name).try_acquire()


def test_initial_burst_succeeds_with_tls_password_and_high_latency(tls, name):
    port, certificate_path = tls

    async def main():
        return await asyncio.gather(*(limiter.try_acquire_async() for _ in range(300)))

    with run_latency_proxy(port, 0.3) as slow_port:
        url = f"rediss://:secret@127.0.0.1:{slow_port}?ssl_ca_certs={certificate_path}"
        limiter = CounterLimiter("400/3650d", store=url, name=name)
        assert [sum(asyncio.run(main())) for _ in range(2)] == [300, 100]


class SlowProvider(redis.CredentialProvider):
    def __init__(self):
        self.was_called, self.may_return = threading.Event(), threading.Event()
        self.callbacks = []

    def get_credentials(self):
        self.was_called.set()
        assert self.may_return.wait(20), "the loop is blocked"
        return "default", "secret"

    def on_next(self, callback):
        self.callbacks.append(callback)

    on_error = on_next


def test_slow_credential_provider_does_not_block_the_loop_or_modify_the_client(tmp_path):
    async def main():
        call = asyncio.create_task(limiter.try_acquire_async())
        await asyncio.to_thread(provider.was_called.wait, 20)
        provider.may_return.set()
        return await call

    with RedisServer(tmp_path, password="secret") as server:
        provider = SlowProvider()
        client = redis.Redis("127.0.0.1", server.port, credential_provider=provider)
        options, callbacks = dict(client.connection_pool.connection_kwargs), provider.callbacks[:]
        limiter = CounterLimiter(1, store=RedisStore(client), name="a")
        assert asyncio.run(main())
        assert (client.connection_pool.connection_kwargs, provider.callbacks) == (
            options,
            callbacks,
        )
        assert client.ping()


@pytest.mark.parametrize("fake", ["FakeRedis", "FakeAsyncRedis"])
def test_fakeredis_client_is_rejected(server, fake):
    client = getattr(pytest.importorskip("fakeredis"), fake)(host="127.0.0.1", port=server.port)
    with pytest.raises(TypeError, match="memory://"):
        RedisStore(client)


@pytest.mark.parametrize("path", ["", "/2?client_name=api"])
def test_acl_rules_in_the_error_are_sufficient(server, limiter_class, attempt, path):
    set_acl_rules = partial(
        server.client.execute_command, "ACL", "SETUSER", "app", "reset", "on", ">pw"
    )
    set_acl_rules("~*", "+@all", "-time")
    limiter = limiter_class("9/h", store=f"redis://app:pw@127.0.0.1:{server.port}{path}", name="a")
    with pytest.raises(StoreUnavailable, match=r"\+time") as error:
        attempt(limiter)
    set_acl_rules(*parse_acl_rules(error.value))
    server.client.script_flush()
    server.client.client_kill_filter(user="app")
    assert attempt(limiter)
    limiter.pause(5)
    limiter.reset()
    assert limiter.acquire(timeout=0)


@pytest.mark.parametrize("corruption", ["truncated", "empty", "text", "list"])
def test_corrupt_record_error_names_the_key_and_reset_clears_it(
    server, limiter_class, attempt, corruption
):
    limiter = limiter_class("9/h", store=server.url, name="a")
    attempt(limiter, "k")
    [key] = server.client.keys()
    record = server.client.getdel(key)
    if corruption == "list":
        server.client.rpush(key, "item")
    else:
        server.client.set(key, {"truncated": record[:-3], "empty": "", "text": "12"}[corruption])
    for call in (partial(attempt, limiter), limiter.peek, limiter.acquire):
        with pytest.raises(StoreUnavailable, match=f"{key.decode()}.*reset it"):
            call("k")
    limiter.reset("k")
    assert attempt(limiter, "k")


def test_error_reply_does_not_fail_the_rest_of_its_batch(server):
    server.client.rpush("ttlimit:counter:a:bad", "item")
    limiter = CounterLimiter("99/3650d", store=server.url, name="a")

    async def main():
        calls = map(limiter.try_acquire_async, ["good", "bad"] * 20)
        return await asyncio.gather(*calls, return_exceptions=True)

    for _ in ("cold", "warm"):
        results = asyncio.run(main())
        assert results[::2] == [True] * 20
        assert all(isinstance(result, StoreUnavailable) for result in results[1::2])
    assert limiter.peek("good").remaining == 59


@pytest.mark.parametrize("api", [redis, redis.asyncio], ids=["sync client", "asyncio client"])
def test_client_with_ssl_cert_reqs_none_skips_verification(tls, attempt, name, api):
    port, _ = tls
    client = api.from_url(f"rediss://:secret@127.0.0.1:{port}", ssl_cert_reqs=None)
    assert attempt(CounterLimiter(1, store=RedisStore(client), name=name))


def test_client_certificate_is_presented(tmp_path, attempt):
    certificate_path, key_path = create_certificate(tmp_path, "IP:127.0.0.1")
    port = find_free_port()
    lines = f"tls-port {port}", f"tls-cert-file {certificate_path}", f"tls-key-file {key_path}"
    url = f"rediss://127.0.0.1:{port}?ssl_ca_certs={certificate_path}"
    with RedisServer(tmp_path, *lines, f"tls-ca-cert-file {certificate_path}"):
        with pytest.raises(StoreUnavailable):
            attempt(CounterLimiter(1, store=url, name="a"))
        url += f"&ssl_certfile={certificate_path}&ssl_keyfile={key_path}"
        assert attempt(CounterLimiter(1, store=url, name="a"))


def test_ocsp_validation_is_not_skipped(tls, name):
    port, certificate_path = tls
    url = f"rediss://:secret@127.0.0.1:{port}?ssl_ca_certs={certificate_path}&ssl_validate_ocsp=1"
    with pytest.raises(StoreUnavailable):  # the certificate names no OCSP responder
        CounterLimiter(1, store=url, name=name).try_acquire()


def test_handshake_error_does_not_echo_the_password(tmp_path):
    with RedisServer(tmp_path, 'rename-command AUTH ""') as server:
        limiter = CounterLimiter(1, store=f"redis://:hunter2@127.0.0.1:{server.port}", name="a")
        with pytest.raises(StoreUnavailable, match="AUTH") as caught:
            limiter.try_acquire()
    assert "hunter2" not in str(caught.value)


def test_first_command_is_not_sent_to_a_stalled_server(server):
    limiter = CounterLimiter("9/h", store=f"{server.url}?socket_timeout=0.2", name="a")
    server.client.config_resetstat()
    with server.suspend(), pytest.raises(StoreUnavailable):
        limiter.try_acquire()
    wait_until(lambda: server.get_connection_count() and len(server.client.client_list()) == 1)
    assert "cmdstat_evalsha" not in server.client.info("commandstats")


def test_forbidden_time_command_error_names_the_clock_option(tmp_path, attempt):
    with RedisServer(tmp_path, 'rename-command TIME ""') as server:
        with pytest.raises(StoreUnavailable, match=r"clock=time\.time"):
            attempt(CounterLimiter(1, store=server.url, name="a"))
        assert attempt(CounterLimiter(1, store=server.url, name="a", clock=time.time))


def test_client_of_another_library_is_rejected_with_the_url_to_use(server):
    connection_class = type("Connection", (redis.Connection,), {"__module__": "valkey.connection"})
    pool = redis.ConnectionPool(connection_class=connection_class, port=server.port)
    with pytest.raises(TypeError, match=r"valkey\.connection\.Connection.*valkey://"):
        RedisStore(redis.Redis(connection_pool=pool))


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("should_close", [False, True], ids=["abandoned", "closed"])
def test_event_loops_without_shutdown_leak_no_descriptors(server, should_close, monkeypatch):
    # asyncio's own finalizer can raise, and pytest's hook would keep that traceback and its loop.
    monkeypatch.setattr(sys, "unraisablehook", sys.__unraisablehook__)
    limiter = CounterLimiter("9999/h", store=server.url, name="a")
    limiter.try_acquire()
    initial_count = len(os.listdir("/dev/fd"))
    for _ in range(100):
        loop = asyncio.new_event_loop()
        assert loop.run_until_complete(limiter.try_acquire_async())
        if should_close:
            loop.close()
    gc.collect()
    gc.collect()  # on free-threaded builds, finalizers keep the loops alive for one collection
    assert len(os.listdir("/dev/fd")) - initial_count <= MAX_CONNECTION_COUNT


def test_unsupported_tls_option_is_not_ignored(tls, name, monkeypatch):
    internals.add_redis_py_tls_option(monkeypatch, "ssl_pinned_key")
    client = redis.from_url(f"rediss://:secret@127.0.0.1:{tls[0]}", ssl_pinned_key="abc")
    with pytest.raises(StoreUnavailable, match="ssl_pinned_key"):
        CounterLimiter(1, store=RedisStore(client), name=name).try_acquire()
