"""The addresses, credentials and TLS settings of a Redis deployment.

The store opens its own connections from these. A caller's client may retry, which can charge a
call twice; it is also either sync or async, and cannot be pickled.
"""

import inspect
import json
from collections.abc import Callable
from ipaddress import ip_address
from ssl import CERT_NONE
from typing import Any, NamedTuple

import redis
import redis.asyncio
from redis.backoff import NoBackoff
from redis.retry import Retry

from ...core.errors import StoreUnavailable, TransientStoreError
from ..remote.backend import DEFAULT_TIMEOUT_SECONDS

RedisClient = redis.Redis | redis.RedisCluster | redis.asyncio.Redis | redis.asyncio.RedisCluster

HANDSHAKE_OPTIONS = {"db", "username", "password", "credential_provider", "client_name"}
TIMEOUT_OPTIONS = ("socket_timeout", "socket_connect_timeout")
SOCKET_OPTIONS = {*TIMEOUT_OPTIONS, "socket_keepalive"}
TLS_OPTIONS = {
    name for name in inspect.signature(redis.SSLConnection).parameters if name.startswith("ssl")
}
_ACL_ERROR_PATTERNS = "NOPERM", "no permissions", "can't run this command", "ACL failure"


class Address(NamedTuple):
    host: str
    port: int


class ConnectionOptions(NamedTuple):
    values: dict[str, Any]
    """Keyword arguments of a redis-py connection."""
    has_tls: bool = False
    certificate_names: tuple[str, ...] = ()
    """Host names that the server's certificate may have instead of `host`."""

    @property
    def address(self) -> Address:
        return Address(self.values["host"], int(self.values["port"]))

    @property
    def timeout_seconds(self) -> float:
        return float(self.values.get("socket_timeout", DEFAULT_TIMEOUT_SECONDS))

    def with_address(self, address: Address) -> "ConnectionOptions":
        return self._replace(values=self.values | address._asdict())

    def get_credentials(self) -> tuple[str, ...]:
        """Return the arguments of AUTH, or an empty tuple. A credential provider may block."""
        if provider := self.values.get("credential_provider"):
            return tuple(provider.get_credentials())
        username, password = self.values.get("username"), self.values.get("password", "")
        if username:
            return username, password
        return (password,) if password else ()

    def create_redis_py_connection(self) -> Any:
        """Return an unopened connection. redis-py validates the options as it constructs one."""
        connection_class: Any = redis.SSLConnection if self.has_tls else redis.Connection
        if "path" in self.values:
            connection_class = redis.UnixDomainSocketConnection
        return connection_class(**self.build_redis_py_arguments(self.timeout_seconds))

    def build_redis_py_arguments(self, timeout_seconds: float) -> dict[str, Any]:
        arguments = self.values | dict.fromkeys(TIMEOUT_OPTIONS, timeout_seconds)
        if self.has_tls and arguments.get("ssl_cert_reqs", "required") in (None, "none", CERT_NONE):
            arguments["ssl_check_hostname"] = False
        return arguments | {"retry": Retry(NoBackoff(), 0), "protocol": 2}


class RedisConfig(NamedTuple):
    options: ConnectionOptions
    cluster_seeds: tuple[Address, ...] = ()
    address_remap: Callable[[tuple[str, int]], tuple[str, int]] | None = None
    sentinels: tuple[ConnectionOptions, ...] = ()
    service_name: str = ""
    sentinel_arguments: dict[str, Any] | None = None
    """Keyword arguments of `redis.Sentinel`."""

    def __str__(self) -> str:
        if self.sentinels:
            return f"Redis Sentinel service {self.service_name!r}"
        if self.cluster_seeds:
            return "Redis Cluster at {}:{}".format(*self.cluster_seeds[0])
        values = self.options.values
        return f"Redis at {values.get('path') or '{host}:{port}'.format(**values)}"

    def compute_identity(self) -> str:
        """Equal for equal settings. Objects such as credential providers compare by `id`."""
        return json.dumps(self, sort_keys=True, default=id)

    def format_server_error(self, message: str, is_scanning: bool = False) -> str:
        """Return `message`, with a hint if the URL scheme or the ACL caused it."""
        if message.startswith(("MOVED", "ASK")) and not self.cluster_seeds:
            return "it is a node of a Cluster, so write redis+cluster:// in the URL"
        if not any(pattern in message for pattern in _ACL_ERROR_PATTERNS):
            return message
        rules = "~ttlimit:* +evalsha +eval +get +set +del +time"
        if is_scanning:
            rules += " +scan"
        if self.cluster_seeds:
            rules += " +cluster|slots +asking"
        if self.options.values.get("db"):
            rules += " +select"
        if self.options.values.get("client_name"):
            rules += " +client|setname"
        return f"its ACL must allow '{rules}' ({message})"

    def remap_address(self, address: Address) -> Address:
        return Address(*self.address_remap(address)) if self.address_remap else address

    def resolve_options(self, address: Address | None) -> ConnectionOptions:
        """Return the options for a Cluster node, or for the master if `address` is None.

        With Sentinel it blocks, to discover the master.
        """
        if address is None:
            if not self.sentinels:
                return self.options
            return self.options.with_address(self._discover_master())
        options = self.options.with_address(address)
        if not _is_ip_address(address.host):
            return options
        seed_names = (host for host, _ in self.cluster_seeds if not _is_ip_address(host))
        return options._replace(certificate_names=tuple(dict.fromkeys(seed_names)))

    def _discover_master(self) -> Address:
        manager: Any = redis.Sentinel([], **self.sentinel_arguments or {})
        timeout_seconds = self.options.timeout_seconds / 3  # several sentinels may be down
        manager.sentinels = [
            redis.Redis(**sentinel.build_redis_py_arguments(timeout_seconds), ssl=sentinel.has_tls)
            for sentinel in self.sentinels
        ]
        try:
            return Address(*manager.discover_master(self.service_name))
        except redis.RedisError as error:
            is_permanent = isinstance(error, redis.AuthenticationError | redis.ResponseError)
            if is_permanent or "CERTIFICATE_VERIFY_FAILED" in str(error):
                raise StoreUnavailable(error) from None
            raise TransientStoreError(error) from None
        finally:
            for client in manager.sentinels:
                client.close()


def read_client_config(client: object) -> RedisConfig:
    if hasattr(client, "nodes_manager"):
        manager = client.nodes_manager
        arguments = manager.connection_kwargs
        connection_class = arguments.get("connection_class")
        options = _copy_options(arguments, connection_class, HANDSHAKE_OPTIONS - {"db"})
        seeds = tuple(Address(node.host, node.port) for node in manager.startup_nodes.values())
        return RedisConfig(options, seeds, manager.address_remap)
    if not hasattr(client, "connection_pool"):
        raise TypeError(
            "RedisStore takes a Redis, a RedisCluster or sentinel.master_for(...), "
            f"not a {type(client).__name__}"
        )
    pool = client.connection_pool
    if not hasattr(pool, "sentinel_manager"):
        option_names = HANDSHAKE_OPTIONS | {"host", "port", "path"}
        options = _copy_options(pool.connection_kwargs, pool.connection_class, option_names)
        defaults = {} if "path" in options.values else {"host": "localhost", "port": 6379}
        return RedisConfig(options._replace(values=defaults | options.values))
    manager = pool.sentinel_manager
    sentinel_arguments = {"min_other_sentinels": manager.min_other_sentinels}
    if master_ip := getattr(manager, "_force_master_ip", None):  # it has no public accessor
        sentinel_arguments["force_master_ip"] = master_ip
    return RedisConfig(
        _copy_options(pool.connection_kwargs, pool.connection_class, HANDSHAKE_OPTIONS),
        sentinels=tuple(read_client_config(sentinel).options for sentinel in manager.sentinels),
        service_name=pool.service_name,
        sentinel_arguments=sentinel_arguments,
    )


def _copy_options(
    arguments: dict[str, Any], connection_class: type | None, option_names: set[str]
) -> ConnectionOptions:
    if connection_class and not connection_class.__module__.startswith("redis."):
        raise TypeError(
            "RedisStore opens its own connections, and does not support connection_class="
            f"{connection_class.__module__}.{connection_class.__name__}: pass a plain redis-py "
            "client, a redis:// or valkey:// URL as store=, or store='memory://' in tests"
        )
    has_tls = bool(
        arguments.get("ssl") or (connection_class and "SSL" in connection_class.__name__)
    )
    option_names = option_names | SOCKET_OPTIONS | (TLS_OPTIONS if has_tls else set())
    values = {
        name: value
        for name, value in arguments.items()
        # None means "unset", except that ssl_cert_reqs=None disables certificate verification.
        if name in option_names and (value is not None or name == "ssl_cert_reqs")
    }
    parameters = inspect.signature(redis.Redis).parameters
    for name in TIMEOUT_OPTIONS:
        if values.get(name) == parameters[name].default:  # redis-py's default, not the caller's
            values.pop(name, None)
    if "path" in values:
        values.pop("socket_keepalive", None)
    return ConnectionOptions(values, has_tls)


def _is_ip_address(host: str) -> bool:
    try:
        ip_address(host)
    except ValueError:
        return False
    return True
