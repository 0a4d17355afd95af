"""Defers a Django guard until Django REST framework (DRF) has authenticated the request.

DRF authenticates inside `dispatch`, so a guard that wraps `dispatch` or the result of `as_view`
would see an anonymous user. Such a guard registers a check on the request instead. Overrides of
the view class's `initial` and `handle_exception` run it, and do nothing for other requests.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from inspect import unwrap
from typing import TYPE_CHECKING
from weakref import WeakSet

from .guard import ViewFunction

if TYPE_CHECKING:
    from django.http import HttpRequest, HttpResponse
    from rest_framework.views import APIView  # type: ignore[import-untyped]

    DeferredCheck = Callable[[HttpRequest, int | None], HttpResponse | None]
    """Takes the request and, if DRF denied it, the error status. Returns any rejection."""

_DEFERRED_CHECKS_KEY = "ttlimit.deferred_checks"
_hooked_classes: WeakSet[type[APIView]] = WeakSet()


class _HandlerSkipped(Exception):
    def __init__(self, rejection: HttpResponse) -> None:
        self.rejection = rejection


def find_api_view_class(view: ViewFunction, first_argument: object) -> type[APIView] | None:
    """Return the DRF class of `view`, which is a `dispatch` method or the result of `as_view`."""
    drf_views = sys.modules.get("rest_framework.views")
    if drf_views is None:
        return None
    view_class = getattr(view, "cls", None)
    if view_class is None:
        # `method_decorator` passes a partial of the bound method, and omits the `self` argument.
        method = unwrap(view, stop=lambda function: isinstance(function, partial))
        view_class = type(getattr(getattr(method, "func", None), "__self__", first_argument))
    is_api_view = isinstance(view_class, type) and issubclass(view_class, drf_views.APIView)
    return view_class if is_api_view else None


@contextmanager
def defer_check(
    view_class: type[APIView], request: HttpRequest, check: DeferredCheck
) -> Iterator[Callable[[], bool]]:
    """Run `check` when `view_class` has authenticated `request` inside the `with` block.

    Yield a function that returns True if it has not run.
    """
    if view_class not in _hooked_classes:
        _install_hooks(view_class)
        _hooked_classes.add(view_class)
    request.META.setdefault(_DEFERRED_CHECKS_KEY, []).append(check)
    try:
        yield lambda: check in request.META.get(_DEFERRED_CHECKS_KEY, ())
    finally:
        if check in (checks := request.META.get(_DEFERRED_CHECKS_KEY, ())):
            checks.remove(check)


def cancel_deferred_checks(request: HttpRequest) -> None:
    request.META.pop(_DEFERRED_CHECKS_KEY, None)


def _install_hooks(view_class: type[APIView]) -> None:
    initial, handle_exception = view_class.initial, view_class.handle_exception

    def run_checks(view: APIView, error_status: int | None) -> HttpResponse | None:
        if type(view) is view_class:  # a subclass has its own hooks, which wrap its overrides
            for check in view.request.META.pop(_DEFERRED_CHECKS_KEY, ()):
                if (rejection := check(view.request, error_status)) is not None:
                    return rejection
        return None

    @wraps(initial)
    def initial_with_checks(view: APIView, /, *args: object, **kwargs: object) -> None:
        initial(view, *args, **kwargs)
        if (rejection := run_checks(view, None)) is not None:
            raise _HandlerSkipped(rejection)

    @wraps(handle_exception)
    def handle_exception_with_checks(view: APIView, exc: Exception) -> HttpResponse:
        if isinstance(exc, _HandlerSkipped):
            return exc.rejection
        response = handle_exception(view, exc)
        rejection = run_checks(view, response.status_code)  # pending only if `initial` raised
        return response if rejection is None else rejection

    view_class.handle_exception = handle_exception_with_checks
    view_class.initial = initial_with_checks
