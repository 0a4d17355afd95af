"""Framework-specific `Guard` behavior."""

from functools import wraps
from typing import Annotated

import flask
import pytest
from django.conf.urls.i18n import i18n_patterns
from django.http import Http404, HttpResponse
from django.urls import include, re_path
from django.urls import path as django_path
from django.utils.decorators import method_decorator
from django.utils.translation import gettext_lazy
from django.views import View
from fastapi import APIRouter, Depends, Header, Request, WebSocket
from fastapi.responses import StreamingResponse
from flask.views import MethodView
from starlette.testclient import WebSocketDenialResponse

from tests.support.guarded_sites import ALICE, BOB, SITES, collect_statuses, require_user_id
from ttlimit import CounterLimiter
from ttlimit.web import ASGIMiddleware, Rule, client_ip


@pytest.fixture
def site(request):
    with SITES[request.param]() as site:
        yield site


@pytest.fixture
def guard(site, clock):
    return site.Guard(store="memory://", clock=clock)


def parametrize_sites(*names):
    return pytest.mark.parametrize("site", names, indirect=True)


parametrize_django_sites = parametrize_sites("django-wsgi", "django-asgi")


async def get_hourly_rate(request):
    return "1/h"


@parametrize_sites("fastapi", "django-wsgi", "django-asgi", "django-async")
def test_async_callback_is_awaited(site, guard):
    site.add_route("/", guard(get_hourly_rate))
    assert collect_statuses(site.create_client(), "/", 2) == [200, 429]


@parametrize_sites("fastapi")
def test_openapi_lists_429_and_key_parameters_of_guarded_routes(site, guard):
    def get_tenant(x_tenant: Annotated[str, Header()]):
        return x_tenant

    site.app.get("/direct", dependencies=[Depends(guard("1/h", key=get_tenant))])(lambda: "")
    router = APIRouter()
    router.get("/included")(lambda: "")
    site.app.include_router(router, prefix="/v1", dependencies=[Depends(guard("1/h"))])
    site.app.get("/free")(lambda: "")
    paths = site.create_client().get("/openapi.json").json()["paths"]
    limited_paths = [path for path in paths if "429" in paths[path]["get"]["responses"]]
    assert limited_paths == ["/direct", "/v1/included"]
    assert [each["name"] for each in paths["/direct"]["get"]["parameters"]] == ["x-tenant"]


@parametrize_sites("fastapi")
def test_guard_and_handler_share_overridable_authentication_dependency(site, guard):
    calls = []

    @site.app.get("/", dependencies=[Depends(guard(site.get_plan_rate, key=require_user_id))])
    def get_current_user(user: Annotated[int, Depends(require_user_id)]):
        return user

    assert collect_statuses(site.create_client(), "/", 2) == [401, 401]
    site.app.dependency_overrides[require_user_id] = lambda: calls.append(True) or ALICE
    assert collect_statuses(site.create_client(), "/", 2) == [200, 429]
    assert len(calls) == 2


@parametrize_sites("fastapi")
def test_cost_function_reads_query_parameter(site, guard):
    def get_row_count(count: int):
        return count

    site.add_route("/", guard("10/h", cost=get_row_count))
    client = site.create_client()
    responses = [client.get("/", params={"count": count}) for count in ("many", 7, 4, 3)]
    assert [response.status_code for response in responses] == [422, 200, 429, 200]


@parametrize_sites("fastapi")
def test_router_guard_has_quota_per_route_and_method(site, guard):
    router = APIRouter(dependencies=[Depends(guard("1/h"))])
    router.get("/a")(lambda: {"plain": "data"})
    router.post("/a")(lambda: {"plain": "data"})
    router.get("/b")(lambda: StreamingResponse(iter([b"one"])))
    site.app.include_router(router, prefix="/v1")
    site.app.include_router(router, prefix="/v2")
    client = site.create_client()
    for method, path in [("GET", "/v1/a"), ("POST", "/v1/a"), ("GET", "/v1/b"), ("GET", "/v2/a")]:
        assert client.request(method, path).headers["X-RateLimit-Remaining"] == "0"
        assert collect_statuses(client, path, method=method) == [429]


@parametrize_sites("fastapi")
def test_count_if_receives_status_from_fastapi_exception_handler(site, guard):
    def login():
        raise LookupError

    @site.app.exception_handler(LookupError)
    def handle_unknown_user(request: Request, error):
        return StreamingResponse(iter([b"who?"]), 401)

    site.add_route("/", guard("1/h", count_if=lambda status: status == 401), handler=login)
    assert collect_statuses(site.create_client(), "/", 2) == [401, 429]


@parametrize_sites("fastapi")
def test_websocket_handshake_is_limited(site, guard):
    @site.app.websocket("/", dependencies=[Depends(guard("1/h"))])
    async def greet(socket: WebSocket):
        await socket.accept()
        await socket.send_text("hello")
        await socket.close()

    client = site.create_client()
    with client.websocket_connect("/") as socket:
        assert socket.receive_text() == "hello"
    with pytest.raises(WebSocketDenialResponse) as rejection, client.websocket_connect("/"):
        pass
    assert rejection.value.status_code == 429


@parametrize_sites("fastapi")
def test_limiter_as_dependency_raises_error_that_names_guard(site):
    with pytest.raises(TypeError, match="Guard"):
        site.app.get("/", dependencies=[Depends(CounterLimiter("1/h"))])(lambda: "")


@parametrize_sites("flask")
@pytest.mark.parametrize("option", ["rate", "key", "cost"])
def test_flask_rejects_async_callback(guard, option):
    with pytest.raises(TypeError, match="use a synchronous function"):
        guard(**{"rate": "1/h", option: get_hourly_rate})


@parametrize_sites("flask")
def test_flask_async_and_class_based_views_are_limited(site, guard):
    @site.app.get("/async")
    @guard("1/h")
    async def async_view():
        return {"plain": "data"}

    class GuardedClassView(MethodView):
        decorators = (guard("1/h"),)

        def get(self):
            return ""

    class GuardedMethodView(MethodView):
        @guard("1/h")
        def get(self):
            return ""

    site.app.add_url_rule("/class", view_func=GuardedClassView.as_view("class"))
    site.app.add_url_rule("/method", view_func=GuardedMethodView.as_view("method"))
    for path in ("/async", "/class", "/method"):
        assert collect_statuses(site.create_client(), path, 2) == [200, 429], path


@parametrize_sites("flask")
def test_count_if_receives_status_from_flask_error_handler(site, guard):
    def login():
        raise LookupError

    site.app.register_error_handler(LookupError, lambda error: flask.Response(status=401))
    site.add_route("/", guard("1/h", count_if=lambda status: status == 401), handler=login)
    assert collect_statuses(site.create_client(), "/", 2) == [401, 429]


@parametrize_sites("flask", "django-wsgi", "django-asgi")
def test_guards_separated_by_decorator_charge_all_or_none(site, guard):
    def wrap_transparently(view):
        return wraps(view)(lambda *args, **kwargs: view(*args, **kwargs))

    site.add_route(
        "/",
        guard("3/h"),
        wrap_transparently,
        guard("2/h", key=site.get_user_id),
        wrap_transparently,
        guard("9/h"),
    )
    assert collect_statuses(site.create_client(ALICE), "/", 4) == [200, 200, 429, 429]
    bob = site.create_client(BOB)
    assert bob.get("/").headers.get_list("X-RateLimit-Limit") == ["3"]
    assert collect_statuses(bob, "/") == [429]


@parametrize_sites("flask")
def test_guard_above_route_decorator_raises(site, guard):
    with pytest.raises(TypeError, match="below the route"):

        @guard("1/h")
        @site.app.get("/")
        def unguarded():
            return ""


def make_view_class(is_async, decorate=lambda method: method):
    class SyncView(View):
        @decorate
        def get(self, request):
            return HttpResponse()

    class AsyncView(View):
        @decorate
        async def get(self, request):
            return HttpResponse()

    return AsyncView if is_async else SyncView


PLACEMENTS = {
    "class": lambda guard, is_async: guard(make_view_class(is_async)).as_view(),
    "method": lambda guard, is_async: make_view_class(is_async, guard).as_view(),
    "as_view": lambda guard, is_async: guard(make_view_class(is_async).as_view()),
    "method_decorator": lambda guard, is_async: make_view_class(
        is_async, method_decorator(guard)
    ).as_view(),
    "dispatch": lambda guard, is_async: method_decorator(guard, "dispatch")(
        make_view_class(is_async)
    ).as_view(),
}


@parametrize_django_sites
@pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
@pytest.mark.parametrize("placement", PLACEMENTS)
def test_class_based_view_is_limited_in_every_placement(site, guard, placement, is_async):
    site.add_view("/", PLACEMENTS[placement](guard("2/h", key=site.get_user_id), is_async))
    assert collect_statuses(site.create_client(ALICE), "/", 3) == [200, 200, 429]
    assert site.create_client(BOB).get("/").headers["X-RateLimit-Remaining"] == "1"


@parametrize_django_sites
def test_guards_on_class_and_method_charge_all_or_none(site, guard):
    site.add_view(
        "/", guard("2/h")(make_view_class(False, guard("1/h", key=site.get_user_id))).as_view()
    )
    assert collect_statuses(site.create_client(ALICE), "/", 3) == [200, 429, 429]
    assert collect_statuses(site.create_client(BOB), "/") == [200]


@parametrize_django_sites
def test_count_if_receives_404_for_http404(site, guard):
    def raise_not_found():
        raise Http404

    site.add_route(
        "/", guard("1/h", count_if=lambda status: status == 404), handler=raise_not_found
    )
    assert collect_statuses(site.create_client(), "/", 2) == [404, 429]


@parametrize_django_sites
def test_async_view_can_call_guarded_sync_view(site, guard):
    inner = guard("1/h")(lambda request: HttpResponse())

    async def outer(request):
        return inner(request)

    site.add_view("/", outer)
    assert collect_statuses(site.create_client(), "/", 2) == [200, 429]


@parametrize_sites("django-async")
def test_on_refused_can_read_user_in_async_view(site):
    guard = site.Guard(
        store="memory://", on_refused=lambda request, _: (429, {}, request.user.username)
    )
    site.add_route("/", guard(0))
    assert site.create_client(ALICE).get("/").text == "alice"


@parametrize_sites("fastapi")
def test_disabled_guard_still_runs_authentication_dependency(site):
    site.add_route("/", site.Guard(store="memory://", enabled=False)("1/h", key=site.get_user_id))
    assert collect_statuses(site.create_client(), "/") == [401]
    assert collect_statuses(site.create_client(ALICE), "/", 2) == [200, 200]


@parametrize_sites("fastapi")
def test_guard_headers_take_precedence_over_middleware_headers(site, guard):
    site.app.add_middleware(ASGIMiddleware, rules=[Rule("/{p}", "100/h")], store="memory://")
    site.add_route("/guarded", guard("3/h"))
    site.add_route("/dry-run", guard("3/h", dry_run=True))
    limits = [
        site.create_client().get(path).headers["X-RateLimit-Limit"]
        for path in ("/guarded", "/dry-run")
    ]
    assert limits == ["3", "100"]


def make_401_middleware(get_response):
    def middleware(request):
        return get_response(request)

    middleware.process_exception = lambda request, error: HttpResponse(status=401)
    return middleware


@parametrize_sites("django-wsgi")
def test_exception_handled_by_middleware_remains_counted(site, guard):
    def raise_key_error():
        raise KeyError

    site.add_route(
        "/", guard("1/h", count_if=lambda status: status == 401), handler=raise_key_error
    )
    site.enable_middleware(f"{__name__}.make_401_middleware")
    assert collect_statuses(site.create_client(), "/", 2) == [401, 429]


@parametrize_sites("flask", "django-wsgi")
def test_stacked_guards_keep_attributes_set_between_them(guard):
    def set_attributes(view):
        view.required_role, view.__name__, view.__doc__ = "admin", "renamed", "Documented."
        del view.is_public
        return view

    def view(request):
        pass

    view.is_public = True
    stacked = guard("9/h")(set_attributes(guard("1/h")(view)))
    assert (stacked.required_role, stacked.__name__) == ("admin", "renamed")
    assert stacked.__doc__ == "Documented." and not hasattr(stacked, "is_public")


@parametrize_django_sites
@pytest.mark.parametrize("prefix_default_language", [True, False])
def test_language_prefixes_and_translations_share_one_quota(site, prefix_default_language):
    events = []
    guard = site.Guard(store="memory://", on_decision=events.append)
    view = guard("2/h")(make_view_class(is_async=False)).as_view()
    site.enable_middleware("django.middleware.locale.LocaleMiddleware")
    patterns = [django_path("login/", view), django_path(gettext_lazy("Monday"), view)]
    site.add_patterns(i18n_patterns(*patterns, prefix_default_language=prefix_default_language))
    client, default_prefix = site.create_client(), "/en" if prefix_default_language else ""
    for paths in (
        ["/de/login/", f"{default_prefix}/login/", "/fr/login/"],
        ["/de/Montag", f"{default_prefix}/Monday", "/fr/lundi"],
    ):
        assert [client.get(path).status_code for path in paths] == [200, 200, 429]
    names = {event.name for event in events}
    assert names == {"guard /login/ View.dispatch", "guard /Monday View.dispatch"}


@parametrize_django_sites
def test_default_quota_name_contains_django_route(site):
    events = []
    guard = site.Guard(store="memory://", on_decision=events.append)
    view = guard("1/h", key=client_ip)(
        guard("2/h", key=client_ip)(make_view_class(is_async=False).as_view())
    )
    nested = include([django_path("", include([re_path(r"^items/\d+$", view)]))])
    site.add_patterns([re_path("^en/", nested), django_path("de/", nested)])
    for path in ("/en/items/1", "/de/items/1"):
        assert collect_statuses(site.create_client(), path) == [200]
    assert [event.name for event in events] == [
        rf"guard /{prefix}/items/\d+$ {view.view_class.__qualname__}{number} client_ip"
        for prefix in ("^en", "de")
        for number in ("", " #2")
    ]
