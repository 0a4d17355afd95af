"""aiohttp: a middleware runs for each request and redirect, and wraps the request's `send`."""

from __future__ import annotations

from contextvars import ContextVar
from functools import cache
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

from ..runtime.events import TaskEvent
from ..storage.commands import apply_updates, submit_updates
from .attempt import RequestAttempt
from .client_limit import ClientLimit, ClientLimits
from .exchange import send_attempt
from .headers import read_feedback

if TYPE_CHECKING:
    from aiohttp import (
        ClientHandlerType,
        ClientMiddlewareType,
        ClientRequest,
        ClientResponse,
        TraceConfig,
    )
    from aiohttp.connector import Connection

_current_sender: ContextVar[_RequestSender | None] = ContextVar("current_sender", default=None)
_slot_holders: WeakValueDictionary[int, RequestAttempt] = WeakValueDictionary()
"""The attempts whose response body is still arriving, by the `id` of the request."""


class _RequestSender:
    """Replaces `request.send`, which aiohttp calls once it has a connection."""

    __slots__ = ("_has_sent", "attempt", "request")

    def __init__(self, request: ClientRequest, limits: ClientLimits) -> None:
        self.request, self.attempt = request, RequestAttempt(limits, request)
        self._has_sent = False

    async def __call__(self, connection: Connection) -> ClientResponse:
        request = self.request
        if self._has_sent:  # an inner middleware is retrying the request
            if request.response is not None and request.response.status:
                await self.handle_response(request.response)
            await apply_updates(TaskEvent, self.attempt.release())
            self.attempt = RequestAttempt(self.attempt.limits, request)
            await self.attempt.acquire(TaskEvent)
            self.attempt.is_written = True
        if wait := self.attempt.on_write(TaskEvent):
            await wait
        self._has_sent = True
        return await type(request).send(request, connection)

    async def handle_response(self, response: ClientResponse) -> None:
        feedback = read_feedback(response.status, response.headers)
        if writes := self.attempt.handle_response(TaskEvent, response.status, feedback):
            await writes


def create_middleware(limit: ClientLimit) -> ClientMiddlewareType:
    own_limits = ClientLimits([limit])

    async def limit_request(request: ClientRequest, handler: ClientHandlerType) -> ClientResponse:
        if previous_attempt := _slot_holders.get(id(request)):  # an outer middleware is retrying
            await previous_attempt.release_for_retry(TaskEvent)
        outer = _current_sender.get()
        if outer is not None and outer.request is request:
            # The innermost of several ttlimit middlewares acquires all their permits at once.
            await apply_updates(TaskEvent, outer.attempt.cancel())
            sender = _RequestSender(request, outer.attempt.limits.with_limit(limit))
            sender.attempt.reported_limits = outer.attempt.limits
        else:
            sender = _RequestSender(request, own_limits)
            _trace_connections(request)
        token, request.send = _current_sender.set(sender), sender  # type: ignore[method-assign, assignment]
        response = None
        try:
            response = await send_attempt(TaskEvent, sender.attempt, lambda: handler(request))
            await sender.handle_response(response)
            attempt = sender.attempt
            if attempt.holds_permits and response.connection is not None:
                _slot_holders[id(request)] = attempt
                response.connection.add_callback(lambda: submit_updates(attempt.release()))
            elif attempt.holds_permits:  # the whole body has arrived
                await apply_updates(TaskEvent, attempt.release())
            return response
        except BaseException:
            submit_updates(sender.attempt.release())
            if response is not None:
                response.close()
            raise
        finally:
            _current_sender.reset(token)
            vars(request).pop("send", None)

    return limit_request


def _trace_connections(request: ClientRequest) -> None:
    """Only a trace distinguishes the time in the pool's queue from the time to connect."""
    trace_config, trace_configs = _create_trace_config(), request.session.trace_configs
    if trace_config not in trace_configs:
        trace_configs.append(trace_config)


@cache
def _create_trace_config() -> TraceConfig:
    from aiohttp import TraceConfig

    async def on_connect(session: object, context: object, parameters: object) -> None:
        if sender := _current_sender.get():
            sender.attempt.on_connect()

    trace_config = TraceConfig()
    trace_config.on_connection_create_start.append(on_connect)
    trace_config.freeze()
    return trace_config
