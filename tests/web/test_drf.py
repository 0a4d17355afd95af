"""Django guards on Django REST framework (DRF) views."""

from base64 import b64encode
from functools import wraps

import pytest
from django.contrib.auth import get_user_model
from django.http import HttpResponse
from django.test import RequestFactory
from django.urls import path, re_path
from django.utils.decorators import method_decorator

from tests.support.guarded_sites import ALICE, BOB, SITES, STAFF, USERS, collect_statuses
from ttlimit.web import client_ip

with SITES["django-wsgi"]():  # importing DRF's views reads the Django settings
    from rest_framework import authentication, decorators, exceptions, permissions
    from rest_framework.response import Response
    from rest_framework.routers import DefaultRouter
    from rest_framework.urlpatterns import format_suffix_patterns
    from rest_framework.views import APIView
    from rest_framework.viewsets import ViewSet


@pytest.fixture(params=["django-wsgi", "django-asgi"])
def site(request):
    with SITES[request.param]() as site:
        yield site


@pytest.fixture
def events():
    return []


@pytest.fixture
def guard(site, clock, events):
    return site.Guard(store="memory://", clock=clock, on_decision=events.append)


class PasswordAuthentication(authentication.BasicAuthentication):
    def authenticate_credentials(self, userid, password, request=None):
        if password != "correct":
            raise exceptions.AuthenticationFailed
        user_id = int(userid)
        return get_user_model()(user_id, username=USERS[user_id], is_staff=user_id == STAFF), None


AUTHENTICATORS = (PasswordAuthentication, authentication.SessionAuthentication)


def make_credentials(user_id, password="correct"):
    return {"Authorization": "Basic " + b64encode(f"{user_id}:{password}".encode()).decode()}


def make_view_class(base=APIView, decorate_handler=lambda handler: handler):
    class Reports(base):
        authentication_classes = AUTHENTICATORS
        permission_classes = (permissions.IsAuthenticated,)

        @decorate_handler
        def get(self, request, **path_parameters):
            return Response("report")

        post = list = retrieve = get

    return Reports


def make_function_view(decorate_handler=lambda handler: handler):
    @decorators.api_view(["GET", "POST"])
    @decorators.authentication_classes(AUTHENTICATORS)
    @decorators.permission_classes([permissions.IsAuthenticated])
    @decorate_handler
    def reports(request, **path_parameters):
        return Response("report")

    return reports


def wrap_transparently(view):
    return wraps(view)(lambda *args, **kwargs: view(*args, **kwargs))


def guard_dispatch_method(guard):
    class Reports(make_view_class()):
        @guard
        def dispatch(self, *args, **kwargs):
            return super().dispatch(*args, **kwargs)

    return Reports.as_view()


OUTER_PLACEMENTS = {
    "class": lambda guard: guard(make_view_class()).as_view(),
    "base_class": lambda guard: type("Subclass", (guard(make_view_class()),), {}).as_view(),
    "viewset": lambda guard: guard(make_view_class(ViewSet)).as_view({"get": "list"}),
    "as_view": lambda guard: guard(make_view_class().as_view()),
    "viewset_as_view": lambda guard: guard(make_view_class(ViewSet).as_view({"get": "list"})),
    "above_api_view": lambda guard: guard(make_function_view()),
    "above_other_decorator": lambda guard: guard(wrap_transparently(make_function_view())),
    "dispatch": guard_dispatch_method,
    "method_decorator": lambda guard: method_decorator([guard, wrap_transparently], "dispatch")(
        make_view_class()
    ).as_view(),
}
PLACEMENTS = OUTER_PLACEMENTS | {
    "handler": lambda guard: make_view_class(decorate_handler=guard).as_view(),
    "below_api_view": make_function_view,
}


def test_stacked_guards_keep_permission_classes_set_between_them(site, guard):
    @decorators.api_view(["GET"])
    @decorators.authentication_classes(AUTHENTICATORS)
    @guard("9/h")
    @decorators.permission_classes([permissions.IsAdminUser])
    @guard("1/h", key=site.get_user_id)
    def admin_only(request):
        return Response("secret")

    site.add_view("/", admin_only)
    client = site.create_client()
    assert collect_statuses(client, "/") == [401]
    assert collect_statuses(client, "/", headers=make_credentials(ALICE)) == [403]
    assert collect_statuses(client, "/", 2, headers=make_credentials(STAFF)) == [200, 429]


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_guard_runs_after_authentication(site, guard, placement):
    site.add_view("/", PLACEMENTS[placement](guard(site.get_plan_rate, key=site.get_user_id)))
    client = site.create_client()
    assert collect_statuses(client, "/", 2, headers=make_credentials(ALICE)) == [200, 429]
    rejection = client.get("/", headers=make_credentials(ALICE))
    assert rejection.headers["Retry-After"] == "3600"
    assert rejection.headers["Content-Type"] == "application/problem+json"
    assert client.get("/", headers=make_credentials(BOB)).headers["X-RateLimit-Remaining"] == "2"


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_guard_preserves_authentication_permissions_and_csrf(site, guard, placement):
    site.enable_middleware("django.middleware.csrf.CsrfViewMiddleware")
    site.add_view("/", PLACEMENTS[placement](guard(site.get_plan_rate, key=site.get_user_id)))
    anonymous, with_session = site.create_client(), site.create_client(BOB)
    assert anonymous.get("/").headers["WWW-Authenticate"].startswith("Basic")
    assert collect_statuses(anonymous, "/", 2, headers=make_credentials(BOB, "wrong")) == [401] * 2
    assert collect_statuses(anonymous, "/", method="POST", headers=make_credentials(BOB)) == [200]
    assert "CSRF" in with_session.post("/").json()["detail"]
    assert with_session.get("/").headers["X-RateLimit-Remaining"] == "1"


@pytest.mark.parametrize("placement", OUTER_PLACEMENTS)
def test_guard_runs_after_authentication_without_url_resolver(site, guard, placement):
    view = PLACEMENTS[placement](guard("1/h", key=site.get_user_id))
    requests = [RequestFactory().get("/", headers=make_credentials(ALICE)) for _ in range(2)]
    assert [view(request).status_code for request in requests] == [200, 429]


@pytest.mark.parametrize("placement", OUTER_PLACEMENTS)
@pytest.mark.parametrize(
    "options",
    [{"key": client_ip}, {"key": lambda request: "all", "count_if": lambda status: status == 401}],
    ids=["client_ip", "count_if"],
)
def test_failed_authentication_is_limited(site, guard, placement, options):
    site.add_view("/", PLACEMENTS[placement](guard("2/h", **options)))
    client, wrong_password = site.create_client(), make_credentials(ALICE, "wrong")
    assert collect_statuses(client, "/", 3, headers=wrong_password) == [401, 401, 429]
    assert collect_statuses(client, "/", headers=make_credentials(ALICE)) == [429]


def test_unauthenticated_requests_do_not_consume_endpoint_quota(site, guard):
    site.add_view("/", guard("1/h")(make_function_view()))
    client = site.create_client()
    assert collect_statuses(client, "/", 2) == [401, 401]
    assert collect_statuses(client, "/", 2, headers=make_credentials(ALICE)) == [200, 429]


def test_guard_on_as_view_leaves_other_routes_of_class_unlimited(site, guard):
    view_class = make_view_class()
    site.add_view("/limited", guard("1/h")(view_class.as_view()))
    site.add_view("/unlimited", view_class.as_view())
    client, headers = site.create_client(), make_credentials(ALICE)
    assert collect_statuses(client, "/limited", 2, headers=headers) == [200, 429]
    assert collect_statuses(client, "/unlimited", 2, headers=headers) == [200, 200]


def test_guards_on_view_class_and_handler_charge_all_or_none(site, guard):
    view_class = make_view_class(decorate_handler=guard("1/h", key=site.get_user_id))
    site.add_view("/", guard("9/h")(guard("2/h")(view_class).as_view()))
    client = site.create_client()
    assert collect_statuses(client, "/", 3, headers=make_credentials(ALICE)) == [200, 429, 429]
    assert collect_statuses(client, "/", headers=make_credentials(BOB)) == [200]
    assert collect_statuses(client, "/", headers=make_credentials(STAFF)) == [429]


def test_rejection_bypasses_custom_exception_handler(site, guard):
    class Reports(make_view_class()):
        def handle_exception(self, error):
            return Response(status=500)

    site.add_view("/", guard(0)(Reports).as_view())
    assert collect_statuses(site.create_client(), "/", headers=make_credentials(ALICE)) == [429]


@pytest.mark.parametrize("allowed", [None, ["json"], ["json", "api"]])
@pytest.mark.parametrize(
    ("make_pattern", "route"), [(path, "items/"), (path, "items"), (re_path, "^items/$")]
)
def test_format_suffixes_share_quota_of_plain_route(
    site, guard, events, make_pattern, route, allowed
):
    view = guard("2/h")(make_function_view())
    patterns = [make_pattern(route, view), path("other/", view)]
    site.add_patterns(format_suffix_patterns(patterns, allowed=allowed))
    client, headers = site.create_client(), make_credentials(ALICE)
    paths = ["/items.json", "/" + route.strip("^$"), "/items.json/", "/other.json"]
    assert [client.get(each, headers=headers).status_code for each in paths] == [200, 200, 429, 200]
    assert events[0].name == f"guard /{route} WrappedAPIView"


def test_router_format_suffixes_share_quota(site, guard):
    router = DefaultRouter()
    router.register("items", guard("1/h")(make_view_class(ViewSet)), basename="item")
    site.add_patterns(router.urls)
    client, headers = site.create_client(), make_credentials(ALICE)
    paths = ["/items/", "/items.json", "/items/1.json", "/items/2/"]
    assert [client.get(each, headers=headers).status_code for each in paths] == [200, 429, 200, 429]


def test_routes_with_required_suffix_have_separate_quotas(site, guard):
    view = guard("1/h")(make_function_view())
    site.add_patterns([path("plain/", view)])
    site.add_patterns(format_suffix_patterns([path("a/", view), path("b/", view)], True))
    client, headers = site.create_client(), make_credentials(ALICE)
    for each in ("/plain/", "/a.json", "/b.json"):
        assert collect_statuses(client, each, 2, headers=headers) == [200, 429], each


def test_response_that_skips_authentication_is_limited(site, guard):
    class CachedReports(make_view_class()):
        def dispatch(self, request, *args, **kwargs):
            return HttpResponse("cached")

    view = guard("2/h", key=client_ip)(CachedReports).as_view()
    statuses = [view(RequestFactory().get("/")).status_code for _ in range(4)]
    assert statuses == [200, 200, 429, 429]
