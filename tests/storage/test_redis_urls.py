import tempfile
import traceback

import pytest
import redis

from tests.support.helpers import run_in_thread
from tests.support.servers import RedisServer
from ttlimit import CounterLimiter, RedisStore


@pytest.mark.parametrize("scheme", ["redis", "valkey", "VALKEY"])
def test_url_options_are_applied(server, attempt, scheme):
    url = f"{scheme}://127.0.0.1:{server.port}?db=2&client_name=api&socket_keepalive=true"
    assert attempt(CounterLimiter(1, store=url, name="a"))
    assert ("api", "2") in [
        (client["name"], client["db"]) for client in server.client.client_list()
    ]


@pytest.mark.parametrize("scheme", ["unix", "redis+unix", "valkey+unix"])
def test_unix_socket_url_and_client_share_a_quota(tmp_path, attempt, scheme):
    with tempfile.TemporaryDirectory() as directory:  # tmp_path is too long for a socket
        path = f"{directory}/redis.sock"
        with RedisServer(tmp_path, f"unixsocket {path}", password="pw") as server:
            server.client.ping()
            limiter = CounterLimiter("2/3650d", store=f"{scheme}://:pw@{path}?db=1", name="a")
            assert [attempt(limiter) for _ in range(3)] == [True, True, False]
            client = redis.Redis(unix_socket_path=path, password="pw", db=1)
            assert not attempt(CounterLimiter("2/3650d", store=RedisStore(client), name="a"))


def test_longer_socket_timeout_is_applied(server, attempt):
    limiter = CounterLimiter(1, store=f"{server.url}?socket_timeout=30", name="a")
    limiter.peek()
    server.client.client_pause(1300)
    assert attempt(limiter)


def test_shorter_socket_timeout_is_applied(server):
    limiter = CounterLimiter(1, store=f"{server.url}?socket_timeout=0.25", name="a")
    limiter.acquire()
    with server.suspend():
        assert "within 0.25 s" in str(run_in_thread(limiter.peek).exception(20))


@pytest.mark.parametrize(
    ("url", "expected_message"),
    [
        ("redis://:hunter2@127.0.0.1?max_connections=5", "max_connections"),
        ("redis://:hunter2@127.0.0.1?socket_timeout=soon", "socket_timeout"),
        ("redis://:hunter2@127.0.0.1?socket_timeout=nan", "socket_timeout"),
        ("redis://:hunter2@127.0.0.1?socket_keepalive=perhaps", "socket_keepalive"),
        ("redis://:hunter2@127.0.0.1?db=-1", "db"),
        ("redis://:hunter2@127.0.0.1?password=hunter3", "password"),
        ("redis://:hunter2@127.0.0.1/1?db=2", "two databases"),
        ("valkey://:hunter2@127.0.0.1?ssl_ca_certs=a.pem", "rediss://"),
        ("valkeys://:hunter2@127.0.0.1?ssl_cert_reqs=maybe", "ssl_cert_reqs|maybe"),
        ("rediss://:hunter2@127.0.0.1?ssl_ocsp_context=a", "ssl_ocsp_context.*remove it"),
        ("rediss://:hunter2@127.0.0.1?ssl_typo=1", "ssl_typo.*remove it"),
        ("redis://:hunter2@127.0.0.1,127.0.0.1:1", "cannot parse"),
        ("redis://:hunter2/x@127.0.0.1", "percent-encode"),
        ("redis://:hunter2?x@127.0.0.1", "percent-encode"),
        ("redis://:hunter2@127.0.0.1:0", "cannot parse"),
        ("unix://:hunter2@", "cannot parse"),
        ("unix://:hunter2@/a.sock?socket_keepalive=1", "socket_keepalive"),
        ("redis+sentinel://:hunter2@127.0.0.1", "service"),
        ("redis+cluster://:hunter2@127.0.0.1/1", "database 0"),
        ("redis+cluster://:hunter2@127.0.0.1:port", "cannot parse"),
        ("redis+ring://:hunter2@127.0.0.1", "unknown store"),
    ],
)
def test_invalid_url_raises_without_the_password(url, expected_message):
    with pytest.raises(ValueError, match=expected_message) as error:
        CounterLimiter(1, store=url, name="a")
    assert "hunter" not in "".join(traceback.format_exception(error.value))


@pytest.mark.parametrize(
    "url",
    [
        "unix:///a.sock?password=hunter2",
        "valkeys://app:hunter2@127.0.0.1",
        "redis+sentinel://:hunter2@127.0.0.1,127.0.0.1:1/main/2",
        "rediss+cluster://:hunter2@127.0.0.1,[::1]:1",
    ],
)
def test_limiter_repr_shows_the_store_without_the_password(url):
    limiter_repr = repr(CounterLimiter(1, store=url, name="a"))
    assert "Redis" in limiter_repr and "hunter" not in limiter_repr
