"""`Guard` for Flask views."""

import linecache
import re
import sys
from collections.abc import Callable, Iterable
from functools import partial
from inspect import iscoroutinefunction, unwrap
from typing import TypeVar, Unpack, cast
from weakref import WeakKeyDictionary

from flask import (
    Blueprint,
    Flask,
    Request,
    after_this_request,
    current_app,
    request,
    request_tearing_down,
)
from flask.blueprints import BlueprintSetupState
from werkzeug import Response
from werkzeug.local import LocalProxy

from ..core.errors import format_value
from ..runtime.events import ThreadEvent, run_sync
from ..storage.commands import apply_updates
from .enforcer import Enforcer, EnforcerOptions
from .guard import REQUEST_STATE_KEY, BaseGuard, GuardRule, RequestState, ViewFunction, wrap_view
from .permits import StreamedBody
from .policy import PolicyOptions, RateSource, RequestCallback
from .responses import PRIMARY_HEADERS

View = TypeVar("View", bound=ViewFunction | Blueprint)
_app_proxy = cast("LocalProxy[Flask]", current_app)
_request_proxy = cast("LocalProxy[Request]", request)


class Guard(BaseGuard):
    """`guard = Guard(store=...)`, and then `@guard("10/h", key=...)` below a view's route.

    For an app factory, omit `store` and call `init_app`.
    """

    def _configure(self, options: EnforcerOptions) -> None:
        self._options, self._app_enforcers = options, WeakKeyDictionary[Flask, Enforcer]()
        self._default_enforcer = None
        if "store" in options:
            self._default_enforcer = self._create_enforcer(options)
        else:
            self._create_enforcer({**options, "store": "memory://"})  # validates the options

    def init_app(self, app: Flask) -> None:
        """In `app`, its config's `TTLIMIT_STORE` and `TTLIMIT_ENABLED` replace those options."""
        options: dict[str, object] = dict(self._options)
        for option in ("store", "enabled"):
            if (config_key := f"TTLIMIT_{option.upper()}") in app.config:
                options[option] = app.config[config_key]
        try:
            self._app_enforcers[app] = self._create_enforcer(options)
        except TypeError as error:
            raise TypeError(f"in TTLIMIT_STORE or TTLIMIT_ENABLED: {error}") from None

    def _get_enforcer(self) -> Enforcer:
        enforcer = self._default_enforcer
        if self._app_enforcers or enforcer is None:  # `current_app` raises outside an app context
            enforcer = self._app_enforcers.get(_app_proxy._get_current_object(), enforcer)
        if enforcer is None:
            raise RuntimeError("Guard has no store: pass store=, or call guard.init_app(app)")
        return enforcer

    def __call__(
        self, rate: RateSource, **options: Unpack[PolicyOptions]
    ) -> Callable[[View], View]:
        rule = self._create_rule(rate, options)
        rule.policy.reject_async_callbacks("a Flask guard")
        if rule.policy.holds_slots:
            request_tearing_down.connect(_release_without_response)

        def decorate(view: View) -> View:
            if isinstance(view, Blueprint):
                view.record(partial(_guard_blueprint, rule))
                return view
            if isinstance(view, type | Flask) or not callable(view):
                raise TypeError(
                    f"view must be a function or a Blueprint, got {format_value(view)}; "
                    "for a View class, add the guard to its `decorators` list"
                )
            _validate_decorator_order(view)
            return cast(View, wrap_view(view, rule, _create_wrapper))

        return decorate


def _validate_decorator_order(view: ViewFunction) -> None:
    """Raise if a route decorator below the guard has already registered the unguarded `view`."""
    code, caller = getattr(unwrap(view), "__code__", None), sys._getframe(2)
    if code is None or code.co_name == "<lambda>":
        return
    if code in caller.f_code.co_consts and caller.f_lineno >= code.co_firstlineno:
        source = "".join(linecache.getlines(code.co_filename)[code.co_firstlineno - 1 :])
        decorator_lines = source.partition(f"def {code.co_name}(")[0].splitlines(True)
        inner_decorators = "".join(decorator_lines[caller.f_lineno - code.co_firstlineno + 1 :])
        if re.search(r"(?m)^\s*@[\w.]+\.(route|get|post|put|patch|delete)\(", inner_decorators):
            raise TypeError(
                f"the guard on view={code.co_name} has no effect above the route decorator; "
                "move it below the route"
            )


def _create_wrapper(view: ViewFunction, rules: list[GuardRule]) -> ViewFunction:
    is_async, view_name = iscoroutinefunction(view), getattr(view, "__name__", "view")

    def guarded_view(*args: object, **kwargs: object) -> object:
        if rejection := _enforce_rules(rules, view_name):
            return rejection
        return (current_app.ensure_sync(view) if is_async else view)(*args, **kwargs)

    return guarded_view


def _guard_blueprint(rule: GuardRule, setup: BlueprintSetupState) -> None:
    """A `before_request` function could run before the one that authenticates the request."""
    app, name = setup.app, f"{setup.name_prefix}.{setup.name}".lstrip(".")
    dispatch_request = app.dispatch_request  # type: ignore[attr-defined]

    def dispatch_guarded_request(*args: object) -> object:
        is_preflight = request.method == "OPTIONS" and getattr(
            request.url_rule, "provide_automatic_options", False
        )
        is_guarded = name in request.blueprints and not is_preflight
        return (is_guarded and _enforce_rules([rule], "")) or dispatch_request(*args)

    vars(app)["dispatch_request"] = dispatch_guarded_request


def _enforce_rules(rules: list[GuardRule], view_name: str) -> Response | None:
    request = _request_proxy._get_current_object()  # public, despite the underscore
    state = request.environ.get(REQUEST_STATE_KEY)
    if state is None:
        state = request.environ[REQUEST_STATE_KEY] = RequestState()
        after_this_request(partial(_finalize_response, state))
    route = ""
    if url_rule := request.url_rule:
        route = f"{url_rule.host or url_rule.subdomain or ''}{url_rule.rule} {request.endpoint}"
    route = route if route.endswith(view_name) else f"{route}.{view_name}"
    rejection = run_sync(state.enforce_rules(ThreadEvent, rules, route, request, _invoke_callback))
    if rejection is None:
        return None
    return current_app.response_class(rejection.body, rejection.status, rejection.headers)


def _invoke_callback(callback: RequestCallback, request: Request, bound_policy: object) -> object:
    return callback(request)


def _finalize_response(state: RequestState, response: Response) -> Response:
    state.has_response, permits = True, state.permits
    updates = permits.apply_status(response.status_code)
    # Werkzeug's error pages also count as streamed.
    has_stream = response.is_streamed and response.status_code < 400 and request.method != "HEAD"
    if has_stream and (permits.holds_slots or not response.direct_passthrough):
        response.response = StreamedBody(permits, cast(Iterable[bytes], response.response))
    else:
        updates += permits.release()
    if updates:
        run_sync(apply_updates(ThreadEvent, updates))
    if all(name.lower() not in PRIMARY_HEADERS for name, _ in response.headers):
        for name, value in permits.build_headers().items():
            response.headers.add(name, value)
    return response


def _release_without_response(app: Flask, **options: object) -> None:
    """Flask builds no response if it propagates an exception, as in debug mode."""
    state = request.environ.get(REQUEST_STATE_KEY)
    if state is not None and not state.has_response:
        state.permits.release_and_wait()
