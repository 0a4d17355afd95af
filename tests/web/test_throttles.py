"""The guards of `ttlimit.web.drf` and `ttlimit.web.ninja`, which are throttles."""

import asyncio
import subprocess
import sys
import threading
import uuid

import pytest
from django.contrib.auth import get_user_model
from django.core.exceptions import PermissionDenied
from django.core.signals import got_request_exception
from django.http import HttpResponse, StreamingHttpResponse
from django.urls import path

from tests.support.guarded_sites import (
    ALICE,
    BOB,
    PLAN_RATES,
    SITES,
    STAFF,
    USERS,
    collect_statuses,
)
from tests.support.helpers import ROOT
from tests.support.servers import wait_until
from tests.web.test_drf import AUTHENTICATORS, make_credentials, make_view_class
from ttlimit import ConcurrencyLimiter
from ttlimit.web import client_ip, drf

with SITES["django-wsgi"]():  # these imports read the Django settings
    from ninja import NinjaAPI, Router
    from ninja.decorators import decorate_view
    from ninja.security import HttpBasicAuth, django_auth
    from ninja.throttling import BaseThrottle
    from rest_framework import decorators, permissions, throttling
    from rest_framework.response import Response
    from rest_framework.routers import SimpleRouter
    from rest_framework.viewsets import ViewSet

    from ttlimit.web import ninja

pytestmark = pytest.mark.filterwarnings("ignore:StreamingHttpResponse must consume")
CSRF_TOKEN = "a" * 32


@pytest.fixture(params=["django-wsgi", "django-asgi"])
def site(request):
    with SITES[request.param]() as site:
        yield site


def respond_ok(request):
    return HttpResponse("report")


class DRFAdapter:
    """Each `add_*` method serves GET and POST on /reports/, for authenticated users."""

    Guard = drf.Guard

    def __init__(self, site, clock):
        self.site, self.guard = site, self.Guard(store="memory://", clock=clock)

    @staticmethod
    def get_user(request):
        return request.user

    def get_user_id(self, request):
        return self.get_user(request).pk

    def get_plan_rate(self, request):
        return PLAN_RATES[self.get_user(request).username]

    def create_client(self, user=ALICE):
        client = self.site.create_client()
        client.headers.update(make_credentials(user))
        return client

    def add_to_class(self, *throttles):
        view_class = type("Reports", (make_view_class(),), {"throttle_classes": throttles})
        self.site.add_view("/reports/", view_class.as_view())

    def add_to_as_view(self, *throttles):
        self.site.add_view("/reports/", make_view_class().as_view(throttle_classes=throttles))

    def add_to_viewset(self, *throttles):
        base = make_view_class(ViewSet)
        attributes = {"throttle_classes": throttles, "create": base.get}
        self._register_viewset("reports", type("Reports", (base,), attributes))

    def add_to_action(self, *throttles):
        class Reports(make_view_class(ViewSet)):
            @decorators.action(["GET", "POST"], detail=False, throttle_classes=throttles)
            def reports(self, request):
                return Response("report")

        self._register_viewset("", Reports)

    def _register_viewset(self, prefix, viewset):
        router = SimpleRouter()
        router.register(prefix, viewset, basename="report")
        self.site.add_patterns(router.urls)

    def add_to_handler(self, *throttles, handler=respond_ok):
        @decorators.api_view(["GET", "POST"])
        @decorators.authentication_classes(AUTHENTICATORS)
        @decorators.throttle_classes(throttles)
        @decorators.permission_classes([permissions.IsAuthenticated])
        def reports(request):
            return handler(request)

        self.site.add_view("/reports/", reports)


class NinjaPasswordAuthentication(HttpBasicAuth):
    def authenticate(self, request, username, password):
        user = get_user_model()(int(username), username=USERS[int(username)])
        return user if password == "correct" else None


class NinjaAdapter(DRFAdapter):
    Guard = ninja.Guard

    @staticmethod
    def get_user(request):
        return request.auth

    def create_view(self, handler=respond_ok):
        return lambda request: handler(request)

    def create_api(self, **options):
        auth = [NinjaPasswordAuthentication(), django_auth]
        return NinjaAPI(auth=auth, urls_namespace=uuid.uuid4().hex, **options)

    def create_router(self, **options):
        router = Router(**options)
        router.api_operation(["GET", "POST"], "/")(self.create_view())
        return router

    def serve_api(self, api):
        self.site.add_patterns([path("", api.urls)])

    def _serve_router(self, router, api=None, **mount_options):
        api = api or self.create_api()
        api.add_router("/reports", router, **mount_options)
        self.serve_api(api)

    def add_to_handler(self, *throttles, handler=respond_ok):
        api = self.create_api()
        register = api.api_operation(["GET", "POST"], "/reports/", throttle=list(throttles))
        register(self.create_view(handler))
        self.serve_api(api)

    def add_to_router(self, throttle):
        self._serve_router(self.create_router(throttle=throttle))

    def add_to_parent_router(self, throttle):
        parent = Router(throttle=throttle)
        parent.add_router("", self.create_router())
        self._serve_router(parent)

    def add_to_mount(self, throttle):
        self._serve_router(self.create_router(), throttle=throttle)

    def add_to_api(self, throttle):
        self._serve_router(self.create_router(), self.create_api(throttle=throttle))


class AsyncNinjaAdapter(NinjaAdapter):
    def create_view(self, handler=respond_ok):
        async def reports(request):
            return await asyncio.to_thread(handler, request)

        return reports


ADAPTERS = {"drf": DRFAdapter, "ninja": NinjaAdapter, "ninja-async": AsyncNinjaAdapter}
NINJA_FRAMEWORKS = ["ninja", "ninja-async"]
PLACEMENTS = [("drf", each) for each in ("class", "as_view", "viewset", "action", "handler")] + [
    (framework, each)
    for framework in NINJA_FRAMEWORKS
    for each in ("handler", "router", "parent_router", "mount", "api")
]
only_drf = pytest.mark.parametrize("app", ["drf"], indirect=True)
only_ninja = pytest.mark.parametrize("app", NINJA_FRAMEWORKS, indirect=True)


@pytest.fixture(params=ADAPTERS)
def app(request, site, clock):
    return ADAPTERS[request.param](site, clock)


@pytest.fixture
def unhandled_errors():
    errors = []

    def record_error(**_):
        errors.append(sys.exception())

    got_request_exception.connect(record_error)
    yield errors
    got_request_exception.disconnect(record_error)


def get_remaining(app, name, rate, key=ALICE):
    return app.guard.get_limiter(name, rate).get_usage(key)[0].remaining


@pytest.mark.parametrize(("app", "placement"), PLACEMENTS, indirect=["app"])
def test_guard_limits_each_authenticated_user(app, placement, clock):
    getattr(app, f"add_to_{placement}")(app.guard(app.get_plan_rate, key=app.get_user_id))
    alice, bob_with_session = app.create_client(), app.site.create_client(BOB)
    assert collect_statuses(alice, "/reports/", 2) == [200, 429]
    assert collect_statuses(app.site.create_client(ALICE), "/reports/") == [429]
    assert collect_statuses(bob_with_session, "/reports/", 4) == [200, 200, 200, 429]
    assert collect_statuses(app.create_client(STAFF), "/reports/", 4) == [200] * 4
    clock.advance(3600)
    assert collect_statuses(alice, "/reports/") == [200]


@pytest.mark.parametrize(("app", "placement"), PLACEMENTS, indirect=["app"])
def test_guard_preserves_authentication_and_csrf(app, placement):
    app.site.enable_middleware("django.middleware.csrf.CsrfViewMiddleware")
    getattr(app, f"add_to_{placement}")(app.guard(app.get_plan_rate, key=app.get_user_id))
    anonymous, with_session = app.site.create_client(), app.site.create_client(BOB)
    # Ninja checks the CSRF token before it reads the session, so these requests use GET.
    assert collect_statuses(anonymous, "/reports/", 2) == [401, 401]
    assert anonymous.get("/reports/", headers=make_credentials(BOB, "wrong")).status_code == 401
    assert app.create_client(BOB).post("/reports/").status_code == 200
    response = with_session.post("/reports/")
    assert response.status_code == 403 and "CSRF" in response.json()["detail"]
    cookie = f"sessionid={with_session.cookies['sessionid']}; csrftoken={CSRF_TOKEN}"
    response = with_session.post("/reports/", headers={"Cookie": cookie, "X-CSRFToken": CSRF_TOKEN})
    assert (response.status_code, response.headers["X-RateLimit-Remaining"]) == (200, "1")


def test_responses_have_rate_limit_headers(app):
    app.add_to_handler(app.guard("1/h", key=app.get_user_id))
    client = app.create_client()
    admitted, rejected = client.get("/reports/"), client.get("/reports/")
    for response in admitted, rejected:
        assert response.headers["X-RateLimit-Limit"] == "1"
        assert response.headers["X-RateLimit-Remaining"] == "0"
    assert "Retry-After" not in admitted.headers and rejected.headers["Retry-After"] == "3600"
    assert rejected.headers["Content-Type"] == "application/problem+json"
    assert {"rate", "reason"} <= rejected.json().keys()


def test_ietf_headers_have_item_for_each_guard(app, clock):
    guard = app.Guard(store="memory://", clock=clock, header_style="ietf")
    app.add_to_handler(guard("1/h", name="hourly"), guard("5/day", name="daily"))
    headers = app.create_client().get("/reports/").headers
    assert '"hourly";r=0' in headers["RateLimit"] and '"daily";r=4' in headers["RateLimit"]
    assert "X-RateLimit-Limit" not in headers


def test_several_guards_charge_all_or_none(app):
    app.add_to_handler(app.guard("2/h"), app.guard("1/h", key=app.get_user_id))
    assert collect_statuses(app.create_client(), "/reports/", 3) == [200, 429, 429]
    assert collect_statuses(app.create_client(BOB), "/reports/") == [200]
    assert collect_statuses(app.create_client(STAFF), "/reports/") == [429]


def respond_with_requested_status(request):
    if request.GET["status"] == "403":
        raise PermissionDenied
    if request.GET["status"] == "500":
        raise ZeroDivisionError
    return HttpResponse(status=int(request.GET["status"]))


def request_statuses(client, statuses):
    return [client.get(f"/reports/?status={status}").status_code for status in statuses]


@pytest.mark.parametrize("counted_status", [400, 403, 500])
def test_count_if_counts_only_matching_responses(app, counted_status):
    guard = app.guard("2/h", key=app.get_user_id, count_if=lambda status: status == counted_status)
    app.add_to_handler(guard, handler=respond_with_requested_status)
    client, statuses = app.create_client(), [200, 400, 403, 500, 200, counted_status]
    assert request_statuses(client, [*statuses, 200]) == [*statuses, 429]


def test_reset_if_clears_count(app):
    guard = app.guard("2/h", key=app.get_user_id, reset_if=lambda status: status == 200)
    app.add_to_handler(guard, handler=respond_with_requested_status)
    statuses = request_statuses(app.create_client(), [403, 200, 403, 403, 200])
    assert statuses == [403, 200, 403, 403, 429]


@pytest.mark.parametrize("outcome", ["response", "stream", "error"])
def test_cost_set_by_handler_is_settled(app, outcome):
    def generate_chunks(permit):
        yield b"chunk"
        permit.cost = 7

    def handler(request):
        permit = app.guard.get_permit(request)
        if outcome == "stream":
            return StreamingHttpResponse(generate_chunks(permit))
        permit.cost = 7
        if outcome == "error":
            raise ZeroDivisionError
        return HttpResponse()

    tokens = app.guard("100/h", key=app.get_user_id, cost=20, name="tokens")
    app.add_to_handler(app.guard("9/h"), tokens, handler=handler)
    assert app.create_client().get("/reports/").status_code == (500 if outcome == "error" else 200)
    wait_until(lambda: get_remaining(app, "tokens", "100/h") == 93)


def create_slot_guard(app):
    return app.guard(1, key=app.get_user_id, limiter=ConcurrencyLimiter, name="slots")


@pytest.mark.parametrize("status", [200, 403, 500])
def test_slot_is_held_until_handler_returns_or_raises(app, status):
    free_slot_counts = []

    def handler(request):
        free_slot_counts.append(get_remaining(app, "slots", 1))
        return respond_with_requested_status(request)

    app.add_to_handler(create_slot_guard(app), handler=handler)
    assert request_statuses(app.create_client(), [status] * 2) == [status] * 2
    assert free_slot_counts == [0, 0] and get_remaining(app, "slots", 1) == 1


@pytest.mark.parametrize("is_async_body", [False, True])
def test_slot_is_held_until_stream_ends(app, is_async_body):
    def generate_chunks():
        for _ in range(2):
            yield str(get_remaining(app, "slots", 1))

    async def generate_chunks_async():
        for _ in range(2):
            yield str(await asyncio.to_thread(get_remaining, app, "slots", 1))

    generate = generate_chunks_async if is_async_body else generate_chunks
    app.add_to_handler(create_slot_guard(app), handler=lambda _: StreamingHttpResponse(generate()))
    client = app.create_client()
    assert [client.get("/reports/").text for _ in range(2)] == ["00", "00"]
    assert get_remaining(app, "slots", 1) == 1


def test_rejection_by_later_guard_returns_slot(app):
    app.add_to_handler(create_slot_guard(app), app.guard(0))
    assert collect_statuses(app.create_client(), "/reports/") == [429]
    assert get_remaining(app, "slots", 1) == 1


@pytest.mark.parametrize("option", ["rate", "key", "cost"])
def test_callback_error_charges_nothing_and_names_route(app, option, unhandled_errors):
    options = {"rate": "5/h", option: lambda request: 1 / 0}
    first_guard = app.guard("5/h", key=app.get_user_id, name="first")
    app.add_to_handler(first_guard, create_slot_guard(app), app.guard(**options))
    assert collect_statuses(app.create_client(), "/reports/") == [500]
    assert (get_remaining(app, "first", "5/h"), get_remaining(app, "slots", 1)) == (5, 1)
    (error,) = unhandled_errors
    assert isinstance(error, ZeroDivisionError) and "/reports/" in error.__notes__[0]


def test_throttle_used_as_decorator_raises(app):
    with pytest.raises(TypeError, match="not a decorator"):
        app.guard("1/h")(respond_ok)


@only_drf
def test_drf_guard_preserves_permissions(app):
    view = make_view_class().as_view(
        permission_classes=[permissions.IsAdminUser], throttle_classes=[app.guard("1/h")]
    )
    app.site.add_view("/", view)
    assert collect_statuses(app.create_client(), "/", 2) == [403, 403]
    assert collect_statuses(app.create_client(STAFF), "/", 2) == [200, 429]


@only_drf
def test_drf_guard_on_action_leaves_other_actions_unlimited(app):
    app.add_to_action(app.guard(0))
    client = app.create_client()
    assert [client.get(each).status_code for each in ("/reports/", "/")] == [429, 200]


@only_drf
@pytest.mark.parametrize("fails_to_render", [False, True])
def test_drf_slot_is_returned_after_rendering(app, fails_to_render):
    data = object() if fails_to_render else "report"
    app.add_to_handler(create_slot_guard(app), handler=lambda request: Response(data))
    expected_status = 500 if fails_to_render else 200
    assert collect_statuses(app.create_client(), "/reports/", 2) == [expected_status] * 2


@only_drf
@pytest.mark.parametrize("order", [1, -1], ids=["guard_first", "guard_last"])
def test_drf_guard_works_beside_user_rate_throttle(app, order, name):
    class UserThrottle(throttling.UserRateThrottle):
        rate, scope = "2/hour", name

    throttle = app.guard(app.get_plan_rate, key=app.get_user_id, name="api")
    app.add_to_class(*[throttle, UserThrottle][::order])
    alice, bob = app.create_client(), app.create_client(BOB)
    assert collect_statuses(alice, "/reports/") == [200]
    assert "reason" in alice.get("/reports/").json()
    assert collect_statuses(bob, "/reports/", 2) == [200, 200]
    assert "throttled" in bob.get("/reports/").json()["detail"]
    assert app.guard.get_limiter("api", "3/h").get_usage(BOB)[0].used == 2


@only_drf
@pytest.mark.parametrize("stricter_guard", ["throttle", "decorator"])
@pytest.mark.parametrize("decorator_target", ["class", "as_view", "handler"])
def test_drf_guard_and_django_guard_charge_all_or_none(
    app, clock, decorator_target, stricter_guard
):
    strict, lenient = {"rate": "1/h", "key": app.get_user_id}, {"rate": "2/h"}
    is_throttle_strict = stricter_guard == "throttle"
    throttle = app.guard(**strict if is_throttle_strict else lenient)
    django_guard = app.site.Guard(store="memory://", clock=clock)
    decorators_by_target = dict.fromkeys(["class", "as_view", "handler"], lambda view: view)
    decorators_by_target[decorator_target] = django_guard(
        **lenient if is_throttle_strict else strict
    )
    view_class = make_view_class(decorate_handler=decorators_by_target["handler"])
    view = decorators_by_target["class"](view_class).as_view(throttle_classes=[throttle])
    app.site.add_view("/", decorators_by_target["as_view"](view))
    assert collect_statuses(app.create_client(), "/", 3) == [200, 429, 429]
    assert collect_statuses(app.create_client(BOB), "/") == [200]
    assert collect_statuses(app.create_client(STAFF), "/") == [429]


THROTTLES_MODULE = """
from ttlimit.web.drf import Guard
default_throttle = Guard(store="memory://")("1/h")
"""
DEFAULT_THROTTLE_SCRIPT = """
import sys, django
from django.conf import settings
sys.path.append(sys.argv[1])
settings.configure(REST_FRAMEWORK={
    "DEFAULT_THROTTLE_CLASSES": ["throttles.default_throttle"],
    "DEFAULT_AUTHENTICATION_CLASSES": [],
    "UNAUTHENTICATED_USER": None,
})
django.setup()
__import__(sys.argv[2])
from django.test import RequestFactory
from rest_framework.decorators import api_view
from rest_framework.response import Response
view = api_view()(lambda request: Response())
print([view(RequestFactory().get("/")).status_code for _ in range(2)])
"""


@pytest.mark.parametrize("first_import", ["throttles", "rest_framework.views"])
def test_default_throttle_classes_work_in_either_import_order(first_import, tmp_path):
    (tmp_path / "throttles.py").write_text(THROTTLES_MODULE)
    command = [sys.executable, "-c", DEFAULT_THROTTLE_SCRIPT, tmp_path, first_import]
    assert subprocess.check_output(command, cwd=ROOT, text=True).strip() == "[200, 429]"


@only_ninja
@pytest.mark.parametrize(("quota_name", "second_status"), [(None, 200), ("shared", 429)])
def test_ninja_mounts_share_quota_only_by_name(app, quota_name, second_status):
    api = app.create_api()
    router = app.create_router(throttle=app.guard("1/h", key=app.get_user_id, name=quota_name))
    for prefix in "v1", "v2":
        api.add_router(f"/{prefix}", router, url_name_prefix=prefix)
    app.serve_api(api)
    client = app.create_client()
    assert collect_statuses(client, "/v1/", 2) == [200, 429]
    assert collect_statuses(client, "/v2/", 2) == [second_status, 429]


@only_ninja
def test_ninja_guard_leaves_other_operations_on_path_unlimited(app):
    api = app.create_api()
    api.post("/", throttle=app.guard(0))(app.create_view())
    api.get("/")(app.create_view())
    app.serve_api(api)
    client = app.create_client()
    assert [client.post("/").status_code, client.get("/").status_code] == [429, 200]


@only_ninja
def test_ninja_guard_limits_failed_authentication(app):
    app.add_to_handler(app.guard("2/h", key=client_ip, count_if=lambda status: status == 401))
    client, wrong_password = app.create_client(), make_credentials(ALICE, "wrong")
    assert collect_statuses(client, "/reports/", 3) == [200] * 3
    assert collect_statuses(client, "/reports/", 3, headers=wrong_password) == [401, 401, 429]
    assert collect_statuses(client, "/reports/") == [429]


@only_ninja
def test_ninja_guard_with_count_if_keeps_authentication_error(app):
    app.add_to_handler(app.guard("2/h", key=app.get_user_id, count_if=lambda status: status < 500))
    assert collect_statuses(app.site.create_client(), "/reports/") == [401]


def test_slot_is_returned_if_client_disconnects_before_response(clock):
    async def disconnect_during_view():
        messages = [{"type": "http.disconnect"}, {"type": "http.request"}]

        async def receive():
            if len(messages) == 1:
                await asyncio.to_thread(has_started.wait, 30)
            return messages.pop()

        headers = [(b"authorization", make_credentials(ALICE)["Authorization"].encode())]
        scope = {"type": "http", "method": "GET", "path": "/reports/", "headers": headers}
        task = asyncio.create_task(site.app(scope, receive, asyncio.Queue().put))
        while messages:
            await asyncio.sleep(0)
        can_finish.set()
        await task

    def respond_late(request):
        has_started.set()
        can_finish.wait(30)
        responses.append(Response("report"))  # a reference, as from a cycle, prevents `__del__`
        return responses[0]

    has_started, can_finish, responses = threading.Event(), threading.Event(), []
    with SITES["django-asgi"]() as site:
        app = DRFAdapter(site, clock)
        throttle = app.guard(1, limiter=ConcurrencyLimiter, name="exports")
        app.add_to_handler(throttle, handler=respond_late)
        asyncio.run(disconnect_during_view())
    assert responses and app.guard.get_limiter("exports", 1).get_usage()[0].used == 0


@only_ninja
def test_ninja_guard_works_beside_ninja_throttle(app):
    class PostThrottle(BaseThrottle):
        def allow_request(self, request):
            return request.method != "POST"

    app.add_to_handler(app.guard("1/h", key=app.get_user_id), PostThrottle())
    client = app.create_client()
    assert collect_statuses(client, "/reports/", method="POST") == [429]
    assert collect_statuses(client, "/reports/", 2) == [200, 429]


DJANGO_GUARD_PLACEMENTS = {
    "above": lambda register, guard, view: guard(register(view)),
    "below": lambda register, guard, view: register(guard(view)),
    "decorate_view_above": lambda register, guard, view: decorate_view(guard)(register(view)),
    "decorate_view_below": lambda register, guard, view: register(decorate_view(guard)(view)),
}


@only_ninja
@pytest.mark.parametrize("placement", DJANGO_GUARD_PLACEMENTS)
def test_django_guard_on_ninja_operation_raises(app, placement):
    guard, register = app.site.Guard(store="memory://")("1/h"), app.create_api().get("/")
    with pytest.raises(TypeError, match=r"ttlimit\.web\.ninja"):
        DJANGO_GUARD_PLACEMENTS[placement](register, guard, app.create_view())


@only_ninja
@pytest.mark.parametrize("mode", ["operation", "view"])
def test_django_guard_in_add_decorator_raises_when_urls_are_built(app, mode):
    api = app.create_api()
    api.add_decorator(app.site.Guard(store="memory://")("1/h"), mode=mode)
    api.get("/")(app.create_view())
    with pytest.raises(TypeError, match=r"ttlimit\.web\.ninja"):
        app.serve_api(api)
