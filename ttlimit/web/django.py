"""`Guard` for Django views: functions, classes and methods, sync or async."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from inspect import isawaitable, ismethod, unwrap
from typing import Any, NoReturn, TypeVar, Unpack, cast

from asgiref.sync import iscoroutinefunction
from django.http import HttpRequest, HttpResponse

from ..core.errors import format_value
from ..runtime.events import EventFactory, TaskEvent, ThreadEvent, is_loop_running, run_sync
from .django_requests import DjangoGuard, enforce_rules, run_guarded
from .drf_hooks import defer_check, find_api_view_class
from .guard import GuardRule, RequestState, ViewFunction, wrap_view
from .policy import PolicyOptions, RateSource

View = TypeVar("View", bound=ViewFunction)


class Guard(DjangoGuard):
    """`guard = Guard(store=...)`, and then `@guard("10/h", key=...)` on a view."""

    def __call__(
        self, rate: RateSource, **options: Unpack[PolicyOptions]
    ) -> Callable[[View], View]:
        rule = self._create_rule(rate, options)

        def decorate(view: View) -> View:
            if isinstance(view, type) and hasattr(view, "dispatch"):
                view.dispatch = wrap_view(view.dispatch, rule, _create_wrapper)
                return view
            if isinstance(view, type) or not callable(view):
                raise TypeError(
                    "view must be a view function, a View class or one of its methods, "
                    f"got {format_value(view)}"
                )
            # A guard above `@api.get`, or in `@decorate_view`.
            owner = getattr(unwrap(view, stop=ismethod), "__self__", None)
            if hasattr(view, "_ninja_operation") or hasattr(owner, "throttle_objects"):
                _reject_ninja_operation()
            wrapper = wrap_view(view, rule, _create_wrapper)
            # Ninja calls these if `@api.get` is above the guard.
            vars(wrapper)["_ninja_contribute_to_operation"] = [_reject_ninja_operation]
            return cast(View, wrapper)

        return decorate


def _create_wrapper(view: ViewFunction, rules: list[GuardRule]) -> ViewFunction:
    guarded_view = _GuardedView(view, rules)

    async def call_async_view(*args: object, **kwargs: object) -> object:
        return await guarded_view.handle_request(TaskEvent, args, kwargs)

    def call_sync_view(*args: object, **kwargs: object) -> object:
        if guarded_view.is_dispatch and _is_async_dispatch(_find_request(args)):
            return guarded_view.handle_request(TaskEvent, args, kwargs)
        return run_sync(guarded_view.handle_request(ThreadEvent, args, kwargs))

    return call_async_view if iscoroutinefunction(view) else call_sync_view


class _GuardedView:
    def __init__(self, view: ViewFunction, rules: list[GuardRule]) -> None:
        self._view, self._rules = view, rules
        self._name = getattr(getattr(view, "view_class", view), "__qualname__", type(view).__name__)
        self.is_dispatch = getattr(view, "__name__", None) == "dispatch"
        self._may_be_api_view = self.is_dispatch or hasattr(view, "cls")

    async def handle_request(
        self, event_factory: EventFactory, args: Sequence[object], kwargs: dict[str, object]
    ) -> HttpResponse:
        request = _find_request(args)
        get_response = partial(self._get_response, event_factory, request, args, kwargs)
        return await run_guarded(event_factory, request, get_response)

    async def _get_response(
        self,
        event_factory: EventFactory,
        request: HttpRequest,
        args: Sequence[object],
        kwargs: dict[str, object],
        state: RequestState,
    ) -> HttpResponse:
        rules, name = state.select_rules(self._rules, None), self._name
        if self._may_be_api_view and (view_class := find_api_view_class(self._view, args[0])):
            with defer_check(view_class, request, partial(self._check, state)) as is_pending:
                response = self._view(*args, **kwargs)
                if event_factory is TaskEvent and isawaitable(response):
                    response = await response
                if not is_pending():
                    return response
            # The response came before authentication, as from `cache_page`.
            rejection = await enforce_rules(event_factory, state, request, rules, name)
            return response if rejection is None else rejection
        rejection = await enforce_rules(event_factory, state, request, rules, name)
        if rejection is not None:
            return rejection
        response = self._view(*args, **kwargs)
        return await response if event_factory is TaskEvent and isawaitable(response) else response

    def _check(
        self, state: RequestState, request: HttpRequest, denied_status: int | None
    ) -> HttpResponse | None:
        rules = state.select_rules(self._rules, denied_status)
        return run_sync(enforce_rules(ThreadEvent, state, request, rules, self._name))


def _find_request(args: Sequence[Any]) -> HttpRequest:
    return args[0] if hasattr(args[0], "META") else args[1]  # a method receives `self` first


def _is_async_dispatch(request: HttpRequest) -> bool:
    """Return True if `dispatch`, although a synchronous function, must return a coroutine.

    Under WSGI, Django calls the `dispatch` of an async view before it starts an event loop.
    """
    match = request.resolver_match
    view_class = match and getattr(match.func, "view_class", None)
    return getattr(view_class, "view_is_async", False) or is_loop_running()


def _reject_ninja_operation(operation: object = None) -> NoReturn:
    raise TypeError(
        "a guard from ttlimit.web.django cannot limit a Ninja operation: import Guard from "
        "ttlimit.web.ninja, and pass throttle=guard(...)"
    )
