"""`Guard` for FastAPI routes, as a dependency.

A dependency can neither see the response nor extend the OpenAPI schema, so the first `Guard`
wraps `FastAPI.__call__` and `get_openapi_path`.
"""

from collections.abc import Awaitable, Callable
from functools import cache, partial, wraps
from inspect import Parameter, Signature, signature, unwrap
from typing import Any, Unpack
from weakref import WeakSet

from fastapi import Depends, FastAPI, HTTPException
from fastapi.dependencies.models import Dependant
from fastapi.openapi import utils as openapi
from fastapi.routing import APIRoute
from starlette.requests import HTTPConnection

from .. import Permit
from ..runtime.events import TaskEvent
from .asgi import ASGIApp, Receive, Scope, Send, call_app_with_permits, send_rejection
from .enforcer import EnforcerOptions
from .fastapi_routes import format_route
from .guard import REQUEST_STATE_KEY, BaseGuard, GuardRule, RequestState
from .keys import is_builtin_key_function
from .policy import PolicyOptions, RateSource, RequestCallback
from .responses import RejectionResponse

GuardDependency = Callable[..., Awaitable[Permit]]
OpenAPIPathBuilder = Callable[..., tuple[dict[str, Any], ...]]

_OPENAPI_429_RESPONSE = {
    "description": "Too Many Requests",
    "headers": {"Retry-After": {"description": "Seconds to wait", "schema": {"type": "integer"}}},
    "content": {"application/problem+json": {"schema": {"type": "object"}}},
}
_enforcing_guards: WeakSet[GuardDependency] = WeakSet()


class Guard(BaseGuard):
    """`guard = Guard(store=...)`, and then `dependencies=[Depends(guard("10/h", key=...))]`."""

    def __init__(self, **options: Unpack[EnforcerOptions]) -> None:
        super().__init__(**options)
        _patch_fastapi()

    def __call__(self, rate: RateSource, **options: Unpack[PolicyOptions]) -> GuardDependency:
        rule = self._create_rule(rate, options)
        # Declared even if the guard is disabled, because a callback may authenticate the request.
        dependencies = {
            f"_{index}": callback
            for index, callback in enumerate(rule.policy.callbacks)
            if not _takes_only_request(callback)
        }

        async def guard(*, connection: HTTPConnection, **values: object) -> Permit:
            results = {id(dependencies[name]): value for name, value in values.items()}
            return await _enforce_rule(rule, connection, results)

        make_parameter = partial(Parameter, kind=Parameter.KEYWORD_ONLY)
        parameters = [
            make_parameter(name, default=Depends(callback))
            for name, callback in dependencies.items()
        ]
        parameters.append(make_parameter("connection", annotation=HTTPConnection))
        guard.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
        if not rule.policy.dry_run:
            _enforcing_guards.add(guard)
        return guard


def _takes_only_request(callback: RequestCallback) -> bool:
    """Return True if `callback` must be called directly rather than as a dependency.

    FastAPI would read an unannotated `request` from the query string, which the client controls.
    """
    parameters = [
        (parameter.name, parameter.annotation)
        for parameter in signature(callback).parameters.values()
    ]
    return is_builtin_key_function(unwrap(callback)) or parameters in (
        [(name, Parameter.empty)] for name in ("request", "req")
    )


class _RequestRejected(HTTPException):
    """A dependency that maps other errors to a 500 lets an `HTTPException` pass."""

    def __init__(self, rejection: RejectionResponse) -> None:
        super().__init__(rejection.status, "")
        self.rejection = rejection


async def _handle_rejection(connection: HTTPConnection, error: _RequestRejected) -> ASGIApp:
    return lambda scope, receive, send: send_rejection(scope, send, error.rejection)


async def _enforce_rule(
    rule: GuardRule, connection: HTTPConnection, results: dict[int, object]
) -> Permit:
    """`results` maps the `id` of each callback that ran as a dependency to its return value."""

    def invoke_callback(callback: RequestCallback, request: object, bound_policy: object) -> object:
        return results[id(callback)] if id(callback) in results else callback(request)

    scope = connection.scope
    state: RequestState | None = scope.get(REQUEST_STATE_KEY)
    if state is None:
        if rule.policy.holds_slots:  # nothing would release the slot
            raise RuntimeError("a guard with a ConcurrencyLimiter needs its route in a FastAPI app")
        state = scope[REQUEST_STATE_KEY] = RequestState()
    route = format_route(scope)
    if rejection := await state.enforce_rules(
        TaskEvent, [rule], route, connection, invoke_callback
    ):
        exception_handlers, _ = scope["starlette.exception_handlers"]
        exception_handlers[_RequestRejected] = _handle_rejection
        raise _RequestRejected(rejection)
    return state.get_permit(rule)


def _wrap_app_call(call_app: ASGIApp) -> ASGIApp:
    @wraps(call_app)
    async def call_with_state(app: FastAPI, scope: Scope, receive: Receive, send: Send) -> None:
        if REQUEST_STATE_KEY in scope or scope["type"] == "lifespan":
            return await call_app(app, scope, receive, send)
        state = scope[REQUEST_STATE_KEY] = RequestState()
        await call_app_with_permits(partial(call_app, app), scope, receive, send, state.permits)

    return call_with_state


def _wrap_openapi_builder(build_path: OpenAPIPathBuilder) -> OpenAPIPathBuilder:
    @wraps(build_path)
    def build_path_with_429(*, route: APIRoute, **options: object) -> tuple[dict[str, Any], ...]:
        operations, *components = build_path(route=route, **options)
        if _has_enforcing_guard(route.dependant):
            for operation in operations.values():
                operation.setdefault("responses", {}).setdefault("429", _OPENAPI_429_RESPONSE)
        return operations, *components

    return build_path_with_429


def _has_enforcing_guard(dependant: Dependant) -> bool:
    is_guard = any(dependant.call is guard for guard in _enforcing_guards)
    return is_guard or any(map(_has_enforcing_guard, dependant.dependencies))


@cache
def _patch_fastapi() -> None:
    FastAPI.__call__ = _wrap_app_call(FastAPI.__call__)  # type: ignore[method-assign, assignment]
    openapi.get_openapi_path = _wrap_openapi_builder(openapi.get_openapi_path)  # type: ignore[assignment]
