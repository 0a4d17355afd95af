"""`Guard` for Django REST framework (DRF), as a throttle class.

It does not import `rest_framework.views`, which imports the modules in `DEFAULT_THROTTLE_CLASSES`.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar, Unpack

from ..runtime.events import ThreadEvent, run_sync
from ..storage.commands import apply_updates
from .django_requests import (
    DjangoGuard,
    enforce_rules,
    finish_error,
    finish_response,
    start_request,
)
from .drf_hooks import cancel_deferred_checks
from .guard import GuardRule, RequestState, ViewFunction
from .policy import PolicyOptions, RateSource

if TYPE_CHECKING:
    from django.http import HttpRequest, HttpResponse
    from rest_framework.views import APIView  # type: ignore[import-untyped]


class Guard(DjangoGuard):
    """`guard = Guard(store=...)`, and then `throttle_classes = [guard("10/h", key=...)]`."""

    def __call__(self, rate: RateSource, **options: Unpack[PolicyOptions]) -> type[Throttle]:
        return type("Throttle", (Throttle,), {"rule": self._create_rule(rate, options)})


class Throttle:
    rule: ClassVar[GuardRule]

    def __init__(self, *views: object) -> None:
        if views:
            raise TypeError(
                "a guard from ttlimit.web.drf is a throttle class, not a decorator: list it in "
                "throttle_classes, or import Guard from ttlimit.web.django"
            )

    def allow_request(self, request: HttpRequest, view: APIView) -> bool:
        """A rejection is raised, so that the response is the guard's and not DRF's."""
        state, is_outermost = start_request(request)
        if is_outermost:
            _ResponseHooks(state, view)
        view_name = type(view).__name__
        rejection = run_sync(enforce_rules(ThreadEvent, state, request, [self.rule], view_name))
        if rejection is not None:
            cancel_deferred_checks(request)  # a Django guard must not charge a rejected request
            vars(view)["handle_exception"] = lambda error: rejection
            raise _RequestRejected
        return True


class _RequestRejected(Exception):
    pass


class _ResponseHooks:
    """Overrides three methods of `view`, which DRF creates for each request."""

    __slots__ = ("_finalize_response", "_handle_exception", "_request", "_state", "_throttled")

    def __init__(self, state: RequestState, view: APIView) -> None:
        self._state, self._request = state, view.request
        self._finalize_response, view.finalize_response = view.finalize_response, self.finalize
        self._handle_exception, view.handle_exception = view.handle_exception, self.handle_exception
        self._throttled, view.throttled = view.throttled, self.refund_and_throttle

    def refund_and_throttle(self, *args: object, **kwargs: object) -> None:
        """Another throttle has rejected the request."""
        run_sync(apply_updates(ThreadEvent, self._state.permits.cancel_all()))
        self._throttled(*args, **kwargs)

    def finalize(self, *args: object, **kwargs: object) -> HttpResponse:
        response = self._call_view(self._finalize_response, *args, **kwargs)
        return run_sync(finish_response(ThreadEvent, self._state, self._request, response))

    def handle_exception(self, error: Exception) -> HttpResponse:
        return self._call_view(self._handle_exception, error)

    def _call_view(self, method: ViewFunction, /, *args: object, **kwargs: object) -> HttpResponse:
        try:
            return method(*args, **kwargs)
        except Exception as error:
            run_sync(finish_error(ThreadEvent, self._state, self._request, error))
            raise
