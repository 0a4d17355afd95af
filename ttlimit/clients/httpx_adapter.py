"""httpx and httpx2.

A client's transports are wrapped, which starts an `Exchange` for each request, redirect and
authentication step. No hook runs inside a retrying or caching transport, so the library's own
network transports are patched. They behave as before outside an exchange.
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from functools import cache, wraps
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

from ..runtime.events import EventFactory, TaskEvent, ThreadEvent, require_asyncio, run_sync
from ..storage.commands import apply_updates, submit_updates
from .attempt import RequestAttempt
from .client_limit import ClientLimits
from .exchange import Exchange, TransportProfile, current_exchange, patch_method, send_attempt
from .headers import NO_FEEDBACK, is_rate_limit_header, parse_feedback

if TYPE_CHECKING:
    from httpx import AsyncClient, Client, Request, Response

Transport = Any
"""A synchronous or asynchronous transport of either library, which have no common type."""
Send = Callable[[Transport, "Request"], Any]
TraceCallback = Callable[[str, dict[str, Any]], Any]


def get_limits(client: Client | AsyncClient) -> ClientLimits:
    transport = client._transport
    return transport.limits if isinstance(transport, _LimitedTransport) else ClientLimits()


def set_limits(client: Client | AsyncClient, limits: ClientLimits) -> None:
    """The client gets new wrappers, so that a copy of it keeps its own limits."""
    is_httpx2 = any(each.__module__.startswith("httpx2") for each in type(client).__mro__)
    library = import_module("httpx2" if is_httpx2 else "httpx")

    def wrap_transport(transport: Transport) -> Transport:
        inner = transport.inner if isinstance(transport, _LimitedTransport) else transport
        return _LimitedTransport(inner, limits, library) if limits and inner is not None else inner

    _patch_network_transports(library)
    client._transport = wrap_transport(client._transport)
    client._mounts = {pattern: wrap_transport(each) for pattern, each in client._mounts.items()}


class _LimitedTransport:
    def __init__(self, inner: Transport, limits: ClientLimits, library: ModuleType) -> None:
        self.inner, self.limits, self._library = inner, limits, library
        self._profile = TransportProfile(inner)

    def __getattr__(self, name: str) -> object:
        return getattr(object.__getattribute__(self, "inner"), name)

    def __enter__(self) -> object:
        return self.inner.__enter__()

    def __exit__(self, *error: object) -> None:
        self.inner.__exit__(*error)

    async def __aenter__(self) -> object:
        return await self.inner.__aenter__()

    async def __aexit__(self, *error: object) -> None:
        await self.inner.__aexit__(*error)

    def handle_request(self, request: Request) -> Response:
        return run_sync(self._exchange(ThreadEvent, self.inner.handle_request, request))

    def handle_async_request(self, request: Request) -> Awaitable[Response]:
        require_asyncio()
        return self._exchange(TaskEvent, self.inner.handle_async_request, request)

    async def _exchange(
        self, event_factory: EventFactory, send: Callable[[Request], Any], request: Request
    ) -> Response:
        exchange = Exchange(self.limits, request, self._profile)
        token = current_exchange.set(exchange)
        try:
            await exchange.start(event_factory)
            response: Response = (
                await send(request) if event_factory is TaskEvent else send(request)
            )
        except BaseException:
            exchange.abort()
            raise
        finally:
            current_exchange.reset(token)
        if not exchange.has_used_network and (
            attempt := await exchange.finish_locally(event_factory, _is_cached(response))
        ):
            await _handle_response(event_factory, attempt, response, self._library)
        return response


def _is_cached(response: Response) -> bool:
    """hishel has marked its responses in each of these ways."""
    extensions = response.extensions
    status = extensions.get("caching")
    is_marked = isinstance(status, dict) and status.get("from_cache")
    return bool(is_marked or extensions.get("from_cache") or extensions.get("hishel_from_cache"))


def _patch_network_transports(library: ModuleType) -> None:
    sync_send = library.HTTPTransport.handle_request
    async_send = library.AsyncHTTPTransport.handle_async_request

    @wraps(sync_send)
    def handle_request(transport: Transport, request: Request) -> Response:
        if exchange := _find_exchange(request):
            return run_sync(_send(ThreadEvent, exchange, sync_send, transport, request, library))
        response: Response = sync_send(transport, request)
        return response

    @wraps(async_send)
    async def handle_async_request(transport: Transport, request: Request) -> Response:
        if exchange := _find_exchange(request):
            return await _send(TaskEvent, exchange, async_send, transport, request, library)
        response: Response = await async_send(transport, request)
        return response

    patch_method(library.HTTPTransport, "handle_request", handle_request)
    patch_method(library.AsyncHTTPTransport, "handle_async_request", handle_async_request)


def _find_exchange(request: Request) -> Exchange | None:
    """A transport may make requests of its own, such as for a token, through another client.

    It may also send a copy of the request, with another query.
    """
    exchange = current_exchange.get()
    if exchange is None or exchange.request is request:
        return exchange
    return exchange if _get_target(exchange.request) == _get_target(request) else None


def _get_target(request: Any) -> tuple[str, str]:
    return request.method, str(request.url).partition("?")[0]


async def _send(
    event_factory: EventFactory,
    exchange: Exchange,
    send: Send,
    transport: Transport,
    request: Request,
    library: ModuleType,
) -> Response:
    attempt, is_async = await exchange.create_attempt(event_factory), event_factory is TaskEvent
    tracer = _Tracer(attempt, request.extensions.get("trace"))
    traced_request = object.__new__(type(request))  # `copy` would drop the body
    vars(traced_request).update(vars(request))
    trace = tracer.on_async_event if is_async else tracer.on_event
    traced_request.extensions = {**request.extensions, "trace": trace}

    async def send_request() -> Response:
        response: Response = (
            await send(transport, traced_request) if is_async else send(transport, traced_request)
        )
        return response

    token = current_exchange.set(None)  # another patch may call this one again
    try:
        response = await send_attempt(event_factory, attempt, send_request)
    finally:
        current_exchange.reset(token)
    await _handle_response(event_factory, attempt, response, library)
    return response


class _Tracer:
    """The request's `trace` extension. It also calls the one that the request had."""

    __slots__ = ("_attempt", "_callback")

    def __init__(self, attempt: RequestAttempt, callback: TraceCallback | None) -> None:
        self._attempt, self._callback = attempt, callback

    def _report_event(self, event_factory: EventFactory, name: str, info: dict[str, Any]) -> Any:
        if name.endswith(("connect_tcp.started", "connect_unix_socket.started")):
            self._attempt.on_connect()
        elif name.endswith("send_request_headers.started") and info["request"].method != b"CONNECT":
            # HTTP/2 has chosen a stream id, which another request would take during a wait.
            return self._attempt.on_write(event_factory, can_wait=not name.startswith("http2"))
        return None

    def on_event(self, name: str, info: dict[str, Any]) -> Any:
        if not self._attempt.is_written and (wait := self._report_event(ThreadEvent, name, info)):
            run_sync(wait)
        return self._callback and self._callback(name, info)

    async def on_async_event(self, name: str, info: dict[str, Any]) -> None:
        if not self._attempt.is_written and (wait := self._report_event(TaskEvent, name, info)):
            await wait
        if self._callback:
            await self._callback(name, info)


async def _handle_response(
    event_factory: EventFactory, attempt: RequestAttempt, response: Response, library: ModuleType
) -> None:
    feedback, status = NO_FEEDBACK, response.status_code
    for name, _ in response.headers.raw:  # decoding every header would cost more than the limit
        if is_rate_limit_header(name):
            feedback = parse_feedback(status, response.headers.multi_items())
            break
    try:
        if writes := attempt.handle_response(event_factory, status, feedback):
            await writes
    except BaseException:
        submit_updates(attempt.release())
        if event_factory is TaskEvent:  # it was cancelled, and no caller will close the response
            await response.aclose()
        raise
    if attempt.holds_permits and response.is_closed:
        await apply_updates(event_factory, attempt.release())
    elif attempt.holds_permits:
        response.stream = _create_stream_class(library)(response.stream, attempt)


class _SlotHoldingStream:
    """Releases the attempt's slots when the body is closed, as it is once it has been read.

    A read that fails or is abandoned also releases them: httpx then closes only the connection.
    """

    def __init__(self, stream: Any, attempt: RequestAttempt) -> None:
        self._stream, self._attempt = stream, attempt

    def __iter__(self) -> Iterator[bytes]:
        try:
            yield from self._stream
        except BaseException:
            self._attempt.release_and_wait()
            raise

    async def __aiter__(self) -> AsyncIterator[bytes]:
        chunks = aiter(self._stream)
        try:
            async for chunk in chunks:
                yield chunk
        except BaseException:
            submit_updates(self._attempt.release())
            if hasattr(chunks, "aclose"):
                await chunks.aclose()
            raise

    def close(self) -> None:
        try:
            self._stream.close()
        finally:
            self._attempt.release_and_wait()

    async def aclose(self) -> None:
        try:
            await self._stream.aclose()
        finally:
            await apply_updates(TaskEvent, self._attempt.release())

    def __del__(self) -> None:
        submit_updates(self._attempt.release())


@cache
def _create_stream_class(library: ModuleType) -> Any:
    bases = _SlotHoldingStream, library.SyncByteStream, library.AsyncByteStream
    return type("SlotHoldingStream", bases, {})
