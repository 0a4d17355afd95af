"""`Guard` for Django Ninja, as a throttle.

Ninja calls a throttle synchronously, even on an event loop, and never shows it the response. So the
first `Guard` wraps two methods of Ninja's operations, which are unchanged if they have no guard.
"""

from __future__ import annotations

from functools import cache, wraps
from typing import NoReturn, Unpack

from django.http import HttpRequest, HttpResponse
from ninja.operation import AsyncOperation, Operation
from ninja.throttling import BaseThrottle

from ..runtime.events import EventFactory, TaskEvent, ThreadEvent, run_sync
from .django_requests import DjangoGuard, enforce_rules, run_guarded
from .enforcer import EnforcerOptions
from .guard import REQUEST_STATE_KEY, GuardRule, RequestState, ViewFunction
from .policy import PolicyOptions, RateSource

_IS_CHECKING_KEY = "ttlimit.is_checking"


class Guard(DjangoGuard):
    """`guard = Guard(store=...)`, and then `throttle=guard("10/h", key=...)`."""

    def __init__(self, **options: Unpack[EnforcerOptions]) -> None:
        super().__init__(**options)
        _patch_operation(Operation, ThreadEvent)
        _patch_operation(AsyncOperation, TaskEvent)

    def __call__(self, rate: RateSource, **options: Unpack[PolicyOptions]) -> Throttle:
        return Throttle(self._create_rule(rate, options))


class Throttle(BaseThrottle):
    def __init__(self, rule: GuardRule) -> None:
        self.rule = rule

    def __call__(self, *args: object) -> NoReturn:
        raise TypeError("a guard from ttlimit.web.ninja is not a decorator: pass it as throttle=")

    def allow_request(self, request: HttpRequest) -> bool:
        """`_run_checks` enforces the rule afterwards, with the operation's other guards."""
        if _IS_CHECKING_KEY not in request.META:
            raise RuntimeError("a guard from ttlimit.web.ninja needs one of Ninja's own operations")
        return True


def _list_rules(operation: Operation) -> list[GuardRule]:
    return [each.rule for each in operation.throttle_objects if isinstance(each, Throttle)]


@cache
def _patch_operation(operation_class: type[Operation], event_factory: EventFactory) -> None:
    run: ViewFunction = operation_class.run
    run_checks: ViewFunction = operation_class._run_checks
    is_async = event_factory is TaskEvent

    async def run_with_guards(
        operation: Operation, request: HttpRequest, /, **values: object
    ) -> HttpResponse:
        async def get_response(state: RequestState) -> HttpResponse:
            response = run(operation, request, **values)
            return await response if is_async else response

        return await run_guarded(event_factory, request, get_response)

    async def run_checks_with_guards(operation: Operation, request: HttpRequest) -> HttpResponse:
        state, rules = request.META.get(REQUEST_STATE_KEY), _list_rules(operation)
        if state is not None:  # otherwise a subclass has replaced `run`
            request.META[_IS_CHECKING_KEY] = True
        error = await run_checks(operation, request) if is_async else run_checks(operation, request)
        if state is None:
            return error
        rules = state.select_rules(rules, error.status_code if error else None)
        view_name = operation.view_func.__qualname__
        try:
            return await enforce_rules(event_factory, state, request, rules, view_name) or error
        except Exception as callback_error:
            # A callback that reads `request.auth` must not change a failed authentication's error.
            return error or operation.api.on_exception(request, callback_error)

    def create_method(original: ViewFunction, replacement: ViewFunction) -> ViewFunction:
        def call_sync(operation: Operation, /, *args: object, **kwargs: object) -> object:
            if not _list_rules(operation):
                return original(operation, *args, **kwargs)
            return run_sync(replacement(operation, *args, **kwargs))

        async def call_async(operation: Operation, /, *args: object, **kwargs: object) -> object:
            method = replacement if _list_rules(operation) else original
            return await method(operation, *args, **kwargs)

        return wraps(original)(call_async if is_async else call_sync)

    operation_class.run = create_method(run, run_with_guards)  # type: ignore[method-assign]
    operation_class._run_checks = create_method(run_checks, run_checks_with_guards)  # type: ignore[method-assign]
