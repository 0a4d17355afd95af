"""The handling of a Django request that guards on views, on DRF and on Ninja share.

A guard cannot see the response that Django builds from an exception such as `Http404`, so the
first `Guard` wraps `response_for_exception` to add the headers and apply `count_if`.
"""

from __future__ import annotations

import threading
from collections.abc import Awaitable, Callable, Sequence
from functools import cache, wraps
from typing import Unpack

from asgiref.sync import async_to_sync, sync_to_async
from django.core.handlers import exception as exception_handlers
from django.core.signals import request_finished
from django.http import HttpRequest, HttpResponse

from ..runtime.events import EventFactory, TaskEvent, ThreadEvent, run_sync
from ..storage.commands import apply_updates, submit_updates
from .bound_policy import BoundPolicy
from .django_routes import get_canonical_route
from .enforcer import EnforcerOptions
from .guard import REQUEST_STATE_KEY, BaseGuard, GuardRule, RequestState, ViewFunction
from .permits import AsyncStreamedBody, PermitHolder, RequestPermits, StreamedBody
from .policy import RequestCallback
from .responses import PRIMARY_HEADERS, build_default_response

ErrorResponseBuilder = Callable[[HttpRequest, Exception], HttpResponse]
_ERROR_PERMITS_KEY = "ttlimit.error_permits"
_asgi_thread = threading.local()
"""Under ASGI each request has its own thread, for a synchronous view and `request_finished`."""


class DjangoGuard(BaseGuard):
    def __init__(self, **options: Unpack[EnforcerOptions]) -> None:
        super().__init__(**options)
        _patch_error_response_builder()
        request_finished.connect(_release_abandoned_slots)


def start_request(request: HttpRequest) -> tuple[RequestState, bool]:
    """Return the request's state, and whether the caller is its outermost guard.

    That one must call `finish_response` or `finish_error`.
    """
    state = request.META.get(REQUEST_STATE_KEY)
    if state is not None and not state.has_response:
        return state, False
    state = request.META[REQUEST_STATE_KEY] = RequestState()
    return state, True


async def run_guarded(
    event_factory: EventFactory,
    request: HttpRequest,
    get_response: Callable[[RequestState], Awaitable[HttpResponse]],
) -> HttpResponse:
    state, is_outermost = start_request(request)
    if not is_outermost:
        return await get_response(state)
    try:
        response = await get_response(state)
    except Exception as error:
        await finish_error(event_factory, state, request, error)
        raise
    except BaseException:
        submit_updates(state.permits.release())
        raise
    return await finish_response(event_factory, state, request, response)


async def finish_error(
    event_factory: EventFactory, state: RequestState, request: HttpRequest, error: Exception
) -> None:
    state.has_response, permits = True, state.permits
    request.META[_ERROR_PERMITS_KEY] = permits
    # An API framework may handle the error before it reaches `response_for_exception`.
    status = getattr(error, "status_code", None)
    updates = permits.apply_status(status) if status else []
    await apply_updates(event_factory, updates + permits.release(keeps_refundable=True))


async def finish_response(
    event_factory: EventFactory, state: RequestState, request: HttpRequest, response: HttpResponse
) -> HttpResponse:
    state.has_response, permits = True, state.permits
    updates = permits.apply_status(response.status_code)
    if permits.holds_slots and event_factory is ThreadEvent and hasattr(request, "scope"):
        _asgi_thread.permits = permits
    if response.streaming and (permits.holds_slots or not getattr(response, "file_to_stream", 0)):
        body_class = AsyncStreamedBody if response.is_async else StreamedBody
        response.streaming_content = body_class(permits, response.streaming_content)
    elif permits.holds_slots and request.resolver_match and not getattr(response, "is_rendered", 1):
        holder, request.META[_ERROR_PERMITS_KEY] = PermitHolder(permits), permits
        response.add_post_render_callback(lambda response: holder.close())
    else:
        updates += permits.release()
    if updates:
        await apply_updates(event_factory, updates)
    return _add_headers(response, permits)


def _release_abandoned_slots(**signal: object) -> None:
    """After a disconnect, Django discards a view's response without rendering or closing it."""
    if permits := vars(_asgi_thread).pop("permits", None):
        permits.release_and_wait()


async def enforce_rules(
    event_factory: EventFactory,
    state: RequestState,
    request: HttpRequest,
    rules: Sequence[GuardRule],
    view_name: str,
) -> HttpResponse | None:
    """Return the response if the request is rejected."""
    if event_factory is TaskEvent and any(
        rule.get_enforcer().on_refused is not build_default_response for rule in rules
    ):  # `on_refused` may read `request.user`, which Django forbids on the event loop
        coroutine = enforce_rules(ThreadEvent, state, request, rules, view_name)
        return await sync_to_async(run_sync)(coroutine)
    match = request.resolver_match
    route = f"/{get_canonical_route(match)} {view_name}" if match else view_name
    if urlconf := vars(getattr(request, "_request", request)).get("urlconf"):  # one for each host
        route = f"{getattr(urlconf, '__name__', urlconf)} {route}"
    invoke_callback = _invoke_from_task if event_factory is TaskEvent else _invoke_from_thread
    rejection = await state.enforce_rules(event_factory, rules, route, request, invoke_callback)
    if rejection is None:
        return None
    return HttpResponse(rejection.body, status=rejection.status, headers=dict(rejection.headers))


def _invoke_from_thread(
    callback: ViewFunction, request: HttpRequest, bound_policy: BoundPolicy
) -> object:
    if callback in bound_policy.policy.async_callbacks:
        return async_to_sync(callback)(request)
    return callback(request)


def _invoke_from_task(
    callback: RequestCallback, request: HttpRequest, bound_policy: BoundPolicy
) -> object:
    """Run a synchronous `callback` in a thread, where Django allows it to read `request.user`."""
    if callback in bound_policy.policy.async_callbacks:
        return callback(request)
    return sync_to_async(callback)(request)


def _add_headers(response: HttpResponse, permits: RequestPermits) -> HttpResponse:
    if PRIMARY_HEADERS.isdisjoint([name.lower() for name, _ in response.items()]):
        for name, value in permits.build_headers().items():
            response.headers[name] = value
    return response


@cache
def _patch_error_response_builder() -> None:
    build_response: ErrorResponseBuilder = exception_handlers.response_for_exception

    @wraps(build_response)
    def build_response_with_headers(request: HttpRequest, error: Exception) -> HttpResponse:
        response, permits = build_response(request, error), request.META.get(_ERROR_PERMITS_KEY)
        if permits is None:
            return response
        updates = permits.apply_status(response.status_code) + permits.release()
        run_sync(apply_updates(ThreadEvent, updates))
        return _add_headers(response, permits)

    exception_handlers.response_for_exception = build_response_with_headers
