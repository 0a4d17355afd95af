"""Parses the URL of a Redis server, a Sentinel service or a Cluster."""

import re
from functools import lru_cache
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

import redis
from redis.connection import URL_QUERY_ARGUMENT_PARSERS

from ...core.errors import format_value
from .config import (
    HANDSHAKE_OPTIONS,
    SOCKET_OPTIONS,
    TLS_OPTIONS,
    Address,
    ConnectionOptions,
    RedisConfig,
)

_BOOLEAN_OPTIONS = {"socket_keepalive", "ssl_check_hostname"} | {
    name for name in TLS_OPTIONS if name.startswith("ssl_validate")
}
_BOOLEAN_VALUES = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}
_OBJECT_OPTIONS = {"credential_provider", "ssl_ocsp_context"}
"""Their values cannot be written in a URL."""
_IGNORED_OPTIONS = {"decode_responses", "encoding", "encoding_errors"}
"""They control how a client decodes replies, and the store reads only bytes."""
_SYNTAX_ERROR_MESSAGE = (
    "cannot parse the Redis URL: write redis://[user:password@]host[:port][/db], "
    "redis+sentinel://host:port,host:port/service or redis+cluster://host:port,host:port, "
    "and percent-encode any / ? # in the password"
)


@lru_cache(maxsize=64)
def parse_redis_url(text: str) -> RedisConfig:
    scheme, _, location = text.partition("://")
    protocol, _, deployment = scheme.lower().replace("valkey", "redis").partition("+")
    try:
        # urlsplit rejects a host list that contains an IPv6 address, so it gets only the first.
        authority, *_ = re.split("[/?#]", location, maxsplit=1)
        userinfo, at_sign, hosts = authority.rpartition("@")
        url = urlsplit(
            f"//{userinfo}{at_sign}{hosts.partition(',')[0]}{location[len(authority) :]}"
        )
        if "@" in url.path + url.query.partition("password=")[0] or url.fragment:
            raise ValueError
        addresses = _parse_addresses(hosts, deployment)
        query = parse_qsl(url.query, keep_blank_values=True)
    except ValueError:
        raise ValueError(_SYNTAX_ERROR_MESSAGE) from None  # the cause may contain the password
    has_tls, is_unix = protocol == "rediss", "unix" in (protocol, deployment)
    allowed_names = HANDSHAKE_OPTIONS | SOCKET_OPTIONS | (TLS_OPTIONS if has_tls else set())
    allowed_names -= _OBJECT_OPTIONS | ({"socket_keepalive"} if is_unix else set())
    values = _parse_query(query, allowed_names)
    for name, credential in ("username", url.username), ("password", url.password):
        if credential and name in values:
            raise ValueError(f"the Redis URL gives {name} twice: remove ?{name}=")
        if credential:
            values[name] = unquote(credential)
    path_segments = [unquote(segment) for segment in url.path.split("/") if segment]
    if not is_unix:
        options = ConnectionOptions(values, has_tls)
        config = _build_tcp_config(deployment, addresses, path_segments, options)
    elif path_segments and not url.hostname:
        config = RedisConfig(ConnectionOptions(values | {"path": unquote(url.path)}))
    else:
        raise ValueError(_SYNTAX_ERROR_MESSAGE)
    try:
        config.options.create_redis_py_connection()
    except (ValueError, TypeError, redis.RedisError) as error:
        raise ValueError(f"cannot use the Redis URL's options: {error}") from None
    return config


def _build_tcp_config(
    deployment: str,
    addresses: tuple[Address, ...],
    path_segments: list[str],
    options: ConnectionOptions,
) -> RedisConfig:
    service_name = path_segments.pop(0) if deployment == "sentinel" and path_segments else ""
    database = "/".join(path_segments)
    if not re.fullmatch("[0-9]*", database) or (deployment == "sentinel" and not service_name):
        raise ValueError(_SYNTAX_ERROR_MESSAGE)
    if database and options.values.setdefault("db", int(database)) != int(database):
        raise ValueError("the Redis URL names two databases: remove ?db=")
    if deployment == "cluster":
        if options.values.pop("db", 0):
            raise ValueError(
                "a Redis Cluster has only database 0: remove the database from the URL"
            )
        return RedisConfig(options, addresses)
    if deployment == "sentinel":
        values = {name: value for name, value in options.values.items() if name != "db"}
        sentinels = tuple(map(options._replace(values=values).with_address, addresses))
        return RedisConfig(options, sentinels=sentinels, service_name=service_name)
    return RedisConfig(options.with_address(addresses[0]))


def _parse_addresses(hosts: str, deployment: str) -> tuple[Address, ...]:
    default_port, addresses = 26379 if deployment == "sentinel" else 6379, []
    for host_and_port in hosts.split(","):
        url = urlsplit(f"//{host_and_port.strip()}")
        host = unquote(url.hostname or "localhost")
        host.encode("idna")  # raises for an invalid host name
        if url.port == 0:
            raise ValueError
        addresses.append(Address(host, url.port or default_port))
    if len(addresses) > 1 and deployment not in ("cluster", "sentinel"):
        raise ValueError
    return tuple(addresses)


def _parse_query(query: list[tuple[str, str]], allowed_names: set[str]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, text in query:
        if name in _IGNORED_OPTIONS:
            continue
        if name not in allowed_names or name in values:
            needs_tls = name in TLS_OPTIONS and not allowed_names & TLS_OPTIONS
            hint = "write rediss://" if needs_tls else "remove it"
            raise ValueError(
                f"the Redis store does not support the URL option {format_value(name)}: {hint}"
            )
        try:
            values[name] = _parse_value(name, text)
        except (KeyError, TypeError, ValueError):
            # The value is not quoted, because it may be part of a misparsed password.
            raise ValueError(f"the URL option {name!r} has an invalid value") from None
    return values


def _parse_value(name: str, text: str) -> object:
    if name in _BOOLEAN_OPTIONS:  # redis-py would parse any unknown word as True
        return _BOOLEAN_VALUES[text.lower()]
    value = URL_QUERY_ARGUMENT_PARSERS.get(name, str)(text)  # type: ignore[operator]
    if (name.endswith("timeout") and not 0 < value <= 3600) or (name == "db" and value < 0):
        raise ValueError
    return value
