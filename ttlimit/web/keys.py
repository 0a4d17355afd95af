"""The built-in key functions, and the normalization that they apply."""

import re
from collections.abc import Callable, Mapping
from functools import cache, lru_cache
from hashlib import blake2b
from ipaddress import ip_network
from socket import AF_INET, AF_INET6, inet_ntop, inet_pton
from typing import Any
from uuid import UUID

from ..core.errors import format_value, log_error, log_warning
from ..core.validation import MAX_KEY_LENGTH
from .request import HTTP_TOKEN_PATTERN, Request

AnyRequest = Any
"""A ttlimit, Starlette, Flask, Django or DRF request. These have no common type."""

ADDRESS_CACHE_SIZE = 4096
_IPV4_MAPPED_PREFIX = bytes(10) + b"\xff\xff"


def client_ip(request: AnyRequest) -> str:
    """Return the peer address that the server reports; for IPv6, its /64 network.

    `request` is a ttlimit, Starlette, Flask or Django request.
    """
    if type(request) is Request:
        address, raw = request.client, request.raw
    elif environ := getattr(request, "META", None) or getattr(request, "environ", None):
        address, raw = environ.get("REMOTE_ADDR"), environ
    else:
        raw = request.scope
        address, _ = raw.get("client") or (None, None)
    key = normalize_ip_address(address or "")
    if not key:
        _log_missing_address_once()
    elif (
        (forwarded_for := _get_forwarded_for(raw))
        and f"{address}" not in forwarded_for
        and _is_private_address(key)
    ):
        _log_untrusted_proxy_once()
    return key


def _get_forwarded_for(raw: Mapping[str, Any]) -> str:
    for name, value in raw.get("headers", ()):
        if name == b"x-forwarded-for":
            return str(value, "latin-1")
    return f"{raw.get('HTTP_X_FORWARDED_FOR', '')}"


@lru_cache(maxsize=ADDRESS_CACHE_SIZE)
def _is_private_address(key: str) -> bool:
    return key == "::/64" or ip_network(key).is_private  # the first is the key of ::1


def normalize_key(key: object) -> str:
    if isinstance(key, str):
        return key if len(key) <= MAX_KEY_LENGTH else hash_key(key)
    if isinstance(key, int | UUID) and not isinstance(key, bool):
        return str(key)
    raise TypeError(f"key must be a str, int, UUID or None, got {format_value(key)}")


def header(name: str) -> Callable[[AnyRequest], str]:
    """Return a key function that hashes the header `name`, so that API keys are never stored."""
    if (
        not isinstance(name, str)
        or not re.fullmatch(HTTP_TOKEN_PATTERN, name.strip())
        or "_" in name
    ):
        raise ValueError(
            "name must be a header name without underscores, such as 'X-API-Key', "
            f"got {format_value(name)}"
        )
    lowercase_name = name.strip().lower()

    def hash_header(request: AnyRequest) -> str:
        headers: Mapping[str, str] = request.headers
        value = headers.get(lowercase_name, "").strip()
        return value and hash_key(value)

    hash_header.__qualname__ = f"header({lowercase_name})"  # part of the default quota name
    return hash_header


def is_builtin_key_function(function: object) -> bool:
    """Return True for `client_ip` and `header(...)`, which neither block nor read the user."""
    # `__module__` would also match a user's wrapper, because `functools.wraps` copies it.
    return getattr(function, "__globals__", None) is globals()


@lru_cache(maxsize=ADDRESS_CACHE_SIZE)
def normalize_ip_address(address: str) -> str:
    """Return the key for `address`, without any port, or "" if it is not an IP address."""
    if port_match := re.fullmatch(r"\[(.+)\](?::\d+)?|([^:]+):\d+", address):
        address = port_match[1] or port_match[2]
    try:
        if ":" not in address:
            inet_pton(AF_INET, address)
            return address
        packed = inet_pton(AF_INET6, address.partition("%")[0])
    except (OSError, ValueError):
        return ""
    if packed.startswith(_IPV4_MAPPED_PREFIX):
        return inet_ntop(AF_INET, packed[12:])
    return inet_ntop(AF_INET6, packed[:8] + bytes(8)) + "/64"


def hash_key(key: str) -> str:
    return blake2b(key.encode("utf-8", "surrogatepass"), digest_size=16).hexdigest()


@cache
def _log_missing_address_once() -> None:
    log_error(
        "client_ip received a request without a client address; all such requests share one "
        "quota. Behind a proxy on a unix socket, configure the proxy to send X-Forwarded-For, and "
        "run uvicorn with --forwarded-allow-ips='*' or wrap a WSGI app in Werkzeug's ProxyFix"
    )


@cache
def _log_untrusted_proxy_once() -> None:
    log_warning(
        "client_ip received X-Forwarded-For from a private address, so all the clients of that "
        "proxy share one quota. Run uvicorn with --forwarded-allow-ips=ADDRESS_OF_PROXY, or wrap a "
        "WSGI app in Werkzeug's ProxyFix"
    )
