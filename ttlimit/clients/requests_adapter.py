"""requests.

A session gets a subclass whose `send` starts an `Exchange` for each request and redirect. No hook
runs inside a retrying or caching adapter, so urllib3's pool and connections are patched. They
behave as before outside an exchange.
"""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from functools import cache, wraps
from typing import Any
from urllib.parse import unquote
from weakref import finalize, ref

from requests import PreparedRequest, Response, Session
from urllib3 import HTTPConnectionPool
from urllib3.connection import HTTPConnection, HTTPSConnection

from ..runtime.events import ThreadEvent, run_sync
from ..storage.commands import submit_updates
from .attempt import RequestAttempt
from .client_limit import ClientLimits
from .exchange import Exchange, TransportProfile, current_exchange, patch_method, send_attempt
from .headers import read_feedback

RawResponse = Any
"""urllib3's response, or whatever a mock adapter has in its place."""

_LIMITS_ATTRIBUTE, _PROFILE_ATTRIBUTE = "_ttlimit_limits", "_ttlimit_profile"
_current_attempt: ContextVar[RequestAttempt | None] = ContextVar("current_attempt", default=None)


def get_limits(session: Session) -> ClientLimits:
    limits: ClientLimits = vars(session).get(_LIMITS_ATTRIBUTE, ClientLimits())
    return limits


def set_limits(session: Session, limits: ClientLimits) -> None:
    _patch_libraries()
    vars(session)[_LIMITS_ATTRIBUTE] = limits
    original_class = vars(type(session)).get("original_class", type(session))
    session.__class__ = _create_session_class(original_class) if limits else original_class


class _LimitedSession(Session):
    """It comes just before `Session` in the method order, so a subclass's cache is outside it."""

    original_class: type[Session]

    def send(self, request: PreparedRequest, **options: Any) -> Response:
        if not isinstance(request, PreparedRequest):
            return super().send(request, **options)  # which raises
        adapter = self.get_adapter(request.url or "")
        if (profile := vars(adapter).get(_PROFILE_ATTRIBUTE)) is None:
            profile = vars(adapter)[_PROFILE_ATTRIBUTE] = TransportProfile(adapter)
        exchange, hooks = Exchange(get_limits(self), request, profile), request.hooks["response"]
        if not hooks or hooks[0] is not _on_adapter_response:
            hooks.insert(0, _on_adapter_response)
        tokens = current_exchange.set(exchange), _current_attempt.set(None)
        try:
            run_sync(exchange.start(ThreadEvent))
            return super().send(request, **options)
        except BaseException:
            exchange.abort()
            raise
        finally:
            current_exchange.reset(tokens[0])
            _current_attempt.reset(tokens[1])

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return _restore_session, (self.original_class, get_limits(self)), self.__getstate__()


@cache
def _create_session_class(original_class: type[Session]) -> type[Session]:
    bases = (_LimitedSession,) if original_class is Session else (original_class, _LimitedSession)
    namespace = {"original_class": original_class, "__module__": original_class.__module__}
    return type(original_class.__name__, bases, namespace)


def _restore_session(original_class: type[Session], limits: ClientLimits) -> Session:
    session = object.__new__(original_class)
    set_limits(session, limits)
    return session


def _on_adapter_response(response: Response, **options: object) -> None:
    """The first response hook. It runs before any redirect is followed."""
    exchange = current_exchange.get()
    if exchange is None or exchange.has_used_network:
        return
    is_cached = getattr(response, "from_cache", False)  # CacheControl; and below, hishel
    is_cached = is_cached or response.headers.get("X-Hishel-From-Cache", "").lower() == "true"
    exchange.has_used_network = True  # a hook may be dispatched again
    if attempt := run_sync(exchange.finish_locally(ThreadEvent, bool(is_cached))):
        try:
            _handle_response(attempt, response.status_code, response.headers)
        finally:
            attempt.release_and_wait()


def _handle_response(attempt: RequestAttempt, status: int, headers: Any) -> None:
    if writes := attempt.handle_response(ThreadEvent, status, read_feedback(status, headers)):
        run_sync(writes)


def _patch_libraries() -> None:
    hooks: list[tuple[type, str, Callable[..., object]]] = [
        (Session, "send", _send_in_session),
        (HTTPConnectionPool, "urlopen", _open_url),
        (HTTPConnection, "connect", _connect),
        (HTTPSConnection, "connect", _connect),
        (HTTPConnection, "request", _write_request),
        (HTTPConnection, "getresponse", _read_response),
    ]
    for owner, name, hook in hooks:
        patch_method(owner, name, _wrap_method(getattr(owner, name), hook))


def _wrap_method(
    method: Callable[..., object], hook: Callable[..., object]
) -> Callable[..., object]:
    @wraps(method)
    def call_with_hook(*args: object, **options: object) -> object:
        if current_exchange.get() is None:
            return method(*args, **options)
        return hook(method, *args, **options)

    return call_with_hook


def _send_in_session(
    send: Callable[..., Response], session: Session, *args: object, **options: object
) -> Response:
    """An unlimited session that a hook or an adapter uses is not part of the exchange."""
    if isinstance(session, _LimitedSession):
        return send(session, *args, **options)
    token = current_exchange.set(None)
    try:
        return send(session, *args, **options)
    finally:
        current_exchange.reset(token)


def _open_url(
    urlopen: Callable[..., RawResponse],
    pool: HTTPConnectionPool,
    method: str,
    url: str,
    *args: object,
    **options: object,
) -> RawResponse:
    """urllib3 calls it again for each retry, after it has returned the connection to the pool."""
    exchange, previous_attempt = current_exchange.get(), _current_attempt.get()
    request = exchange and exchange.request
    attempt = None
    # An adapter or a hook may make requests of its own, such as for a token.
    if (
        exchange
        and isinstance(request, PreparedRequest)
        and (
            options.get("headers") is request.headers
            or _has_same_target(request, pool, method, url)
        )
    ):
        if previous_attempt:
            previous_attempt.release_and_wait()
        attempt = run_sync(exchange.create_attempt(ThreadEvent))

    async def send_request() -> RawResponse:
        return urlopen(pool, method, url, *args, **options)

    token = _current_attempt.set(attempt)
    try:
        if attempt is None:
            return run_sync(send_request())
        response = run_sync(send_attempt(ThreadEvent, attempt, send_request))
    finally:
        _current_attempt.reset(token)
    if attempt.is_awaiting_response:  # a mock has replaced the connection
        _handle_response(attempt, response.status, response.headers)
    if attempt.holds_permits:
        _release_with_body(attempt, response)
    return response


def _has_same_target(
    request: PreparedRequest, pool: HTTPConnectionPool, method: str, url: str
) -> bool:
    """urllib3 gets the path and query, or through a proxy the URL without its credentials."""
    is_same_host = not url.startswith("/") or pool.is_same_host(request.url or "")
    path, request_path = (unquote(each.partition("?")[0]) for each in (url, request.path_url))
    return is_same_host and method == request.method and path.endswith(request_path)


def _connect(connect: Callable[..., None], connection: HTTPConnection) -> None:
    if attempt := _current_attempt.get():
        attempt.on_connect()
    connect(connection)


def _write_request(
    request: Callable[..., None], connection: HTTPConnection, *args: object, **options: object
) -> None:
    if attempt := _current_attempt.get():
        if connection.sock is None:  # otherwise `request` would connect after the check
            connection.connect()
        if wait := attempt.on_write(ThreadEvent):
            run_sync(wait)
    request(connection, *args, **options)


def _read_response(getresponse: Callable[..., RawResponse], connection: HTTPConnection) -> object:
    response = getresponse(connection)
    if attempt := _current_attempt.get():
        _handle_response(attempt, response.status, response.headers)
    return response


def _release_with_body(attempt: RequestAttempt, response: RawResponse) -> None:
    """Release the slots once the body is read, closed or garbage collected."""
    if response.isclosed():
        return attempt.release_and_wait()
    get_response, response_class = ref(response), type(response)  # a cycle would delay collection

    def create_releasing_method(name: str) -> Callable[[], None]:
        def call_and_release() -> None:
            try:
                if (response := get_response()) is not None:
                    getattr(response_class, name)(response)
            finally:
                attempt.release_and_wait()

        return call_and_release

    for name in ("release_conn", "close"):
        setattr(response, name, create_releasing_method(name))
    finalize(response, lambda: submit_updates(attempt.release()))
