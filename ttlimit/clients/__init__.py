"""Rate limits for HTTP clients: each request acquires a permit, and response headers can pause."""

from __future__ import annotations

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, TypeVar

from .. import Limiter
from ..limiter.limiter import Timeout
from .client_limit import (
    ClientLimit,
    ClientLimits,
    LimitOptions,
    RequestCost,
    RequestKey,
    RequestRate,
)
from .hosts import host

if TYPE_CHECKING:
    from aiohttp import ClientMiddlewareType

ClientT = TypeVar("ClientT")

DEFAULT_MAX_PAUSE_SECONDS = 3600
_ADAPTER_MODULES = {
    ("requests", "Session"): ".requests_adapter",
    ("httpx", "Client"): ".httpx_adapter",
    ("httpx", "AsyncClient"): ".httpx_adapter",
    ("httpx2", "Client"): ".httpx_adapter",
    ("httpx2", "AsyncClient"): ".httpx_adapter",
}


def limit_client(
    client: ClientT,
    limiter: Limiter,
    *,
    key: RequestKey = host,
    cost: RequestCost = 1,
    rate: RequestRate = None,
    timeout: Timeout = None,
    priority: int = 0,
    follow: bool = True,
    max_pause: Timeout = DEFAULT_MAX_PAUSE_SECONDS,
) -> ClientT:
    """Add a limit to a requests session, or an httpx or httpx2 client, in place. Return `client`.

    `key` and `cost` may be functions of the library's request object, and `rate` is one. If
    `follow` is true, a response can slow its key, and pause it for at most `max_pause` seconds.
    """
    adapter = _import_adapter(client)
    limit = ClientLimit(
        limiter, LimitOptions(key, cost, rate, timeout, priority, follow, max_pause)
    )
    adapter.set_limits(client, adapter.get_limits(client).with_limit(limit))
    return client


def remove_limits(client: ClientT) -> ClientT:
    """Remove every limit that `limit_client` has added to `client`, in place. Return `client`."""
    _import_adapter(client).set_limits(client, ClientLimits())
    return client


def _import_adapter(client: object) -> ModuleType:
    for base_class in type(client).__mro__:
        package_name, _, _ = base_class.__module__.partition(".")
        if module_name := _ADAPTER_MODULES.get((package_name, base_class.__name__)):
            return import_module(module_name, __name__)
    raise TypeError(
        "client must be an instance of requests.Session, or of Client or AsyncClient from httpx "
        f"or httpx2, got {_format_type_name(client)}; for an SDK, limit its http_client; for "
        "aiohttp, pass middlewares=[aiohttp_middleware(limiter)]; for any other library, put the "
        "decorator @limiter on the function that sends the request"
    )


def aiohttp_middleware(
    limiter: Limiter,
    *,
    key: RequestKey = host,
    cost: RequestCost = 1,
    rate: RequestRate = None,
    timeout: Timeout = None,
    priority: int = 0,
    follow: bool = True,
    max_pause: Timeout = DEFAULT_MAX_PAUSE_SECONDS,
) -> ClientMiddlewareType:
    """Return a middleware for `aiohttp.ClientSession`, with the options of `limit_client`."""
    from .aiohttp_adapter import create_middleware

    options = LimitOptions(key, cost, rate, timeout, priority, follow, max_pause)
    return create_middleware(ClientLimit(limiter, options))


def _format_type_name(client: object) -> str:
    """Describe `client` by its type only: its `repr` may contain a URL or a token."""
    if isinstance(client, type):
        return f"the class {client.__module__}.{client.__qualname__}"
    return f"an instance of {type(client).__module__}.{type(client).__qualname__}"


__all__ = ["aiohttp_middleware", "host", "limit_client", "remove_limits"]
