"""A site with session authentication in each framework, behind one interface.

A handler takes no arguments, and may read `site.request`. It returns a status code,
or raises `AccessDeniedError`, which the site converts to the framework's own exception.
"""

import asyncio
from contextlib import ExitStack
from types import ModuleType
from typing import Annotated

import django
import fastapi
import flask
import httpx
from django.conf import settings
from django.conf.urls.i18n import is_language_prefix_patterns_used
from django.contrib import auth
from django.core.exceptions import PermissionDenied
from django.core.handlers.asgi import ASGIHandler
from django.core.handlers.wsgi import WSGIHandler
from django.http import HttpRequest, HttpResponse
from django.test import override_settings
from django.urls import clear_url_caches, include, path
from django.utils import translation
from django.utils.asyncio import async_unsafe
from django.utils.functional import empty
from starlette.middleware.sessions import SessionMiddleware
from starlette.testclient import TestClient

from ttlimit.web.django import Guard as DjangoGuard
from ttlimit.web.fastapi import Guard as FastAPIGuard
from ttlimit.web.flask import Guard as FlaskGuard

USERS = {1: "alice", 2: "bob", 3: "staff"}
ALICE, BOB, STAFF = USERS
PLAN_RATES = {"alice": "1/h", "bob": "3/h", "staff": None}


class AccessDeniedError(Exception):
    pass


def return_200():
    return 200


class Site(ExitStack):
    is_asgi = False
    denied_status = 401

    def create_client(self, user=None, address="192.0.2.1"):
        if self.is_asgi:
            client = TestClient(self.app, raise_server_exceptions=False, client=(address, 1))
        else:
            transport = httpx.WSGITransport(self.app, remote_addr=address)
            client = httpx.Client(transport=transport, base_url="http://testserver")
        self.callback(client.close)
        if user:
            assert client.get(f"/session/{user}").status_code == 200
        return client


def require_user_id(request: fastapi.Request):
    if "user" not in request.session:
        raise fastapi.HTTPException(401)
    return request.session["user"]


class FastAPISite(Site):
    Guard, Request, is_asgi = FastAPIGuard, fastapi.Request, True

    def __init__(self):
        super().__init__()
        self.app = fastapi.FastAPI()
        self.app.add_middleware(SessionMiddleware, secret_key="test")

        @self.app.get("/session/{user}")
        def log_in(request: fastapi.Request, user: int):
            request.session["user"] = user

    @staticmethod
    def get_user_id(user: Annotated[int, fastapi.Depends(require_user_id)]):
        return user

    @staticmethod
    def get_plan_rate(user: Annotated[int, fastapi.Depends(require_user_id)]):
        return PLAN_RATES[USERS[user]]

    def add_route(self, route, *guards, handler=return_200, prefix="", body=""):
        def view(request: fastapi.Request):
            self.request = request
            try:
                return fastapi.Response(body, handler())
            except AccessDeniedError:
                raise fastapi.HTTPException(401) from None

        router = fastapi.APIRouter()
        dependencies = [fastapi.Depends(guard) for guard in guards]
        router.add_api_route(route, view, methods=["GET", "POST"], dependencies=dependencies)
        self.app.include_router(router, prefix=prefix and f"/{prefix}")


def apply_decorators(view, guards):
    for guard in reversed(guards):
        view = guard(view)
    return view


class FlaskSite(Site):
    Guard, Request = FlaskGuard, flask.Request

    def __init__(self):
        super().__init__()
        self.app = flask.Flask("site")
        self.app.secret_key = "test"

        @self.app.get("/session/<int:user>")
        def log_in(user):
            flask.session["user"] = user
            return ""

        @self.app.before_request
        def load_user():
            flask.g.user = flask.session.get("user")

    @staticmethod
    def get_user_id(request):
        return flask.g.user

    @staticmethod
    def get_plan_rate(request):
        return PLAN_RATES[USERS[flask.g.user]]

    def add_route(self, route, *guards, handler=return_200, prefix="", body=""):
        def view(**_):
            self.request = flask.request
            try:
                return body, handler()
            except AccessDeniedError:
                flask.abort(401)

        blueprint = flask.Blueprint(f"part{len(self.app.blueprints)}", __name__)
        blueprint.route(_convert_route_syntax(route), methods=["GET", "POST"])(
            apply_decorators(view, guards)
        )
        self.app.register_blueprint(blueprint, url_prefix=f"/{prefix}")


def _convert_route_syntax(route):
    return route.replace("{", "<").replace("}", ">")


class InMemoryAuthBackend:
    """A Django authentication backend that needs no database."""

    @async_unsafe  # like a database query, it raises on an event loop
    def get_user(self, pk):
        user = auth.get_user_model()(pk=pk, username=USERS[pk])
        user.save = lambda **_: None
        return user


class DjangoSite(Site):
    Guard, Request = DjangoGuard, HttpRequest
    denied_status = 403

    def __init__(self):
        super().__init__()
        # Settings are process-global, so restore those that other tests configured.
        self.callback(setattr, settings, "_wrapped", settings._wrapped)
        settings._wrapped = empty
        settings.configure(SECRET_KEY="test")
        django.setup()
        self.urls = ModuleType("urls")
        self.urls.urlpatterns = []
        site_settings = override_settings(
            ALLOWED_HOSTS=["*"],
            AUTHENTICATION_BACKENDS=[f"{__name__}.InMemoryAuthBackend"],
            INSTALLED_APPS=["django.contrib.contenttypes", "django.contrib.auth"],
            MIDDLEWARE=[
                "django.contrib.sessions.middleware.SessionMiddleware",
                "django.contrib.auth.middleware.AuthenticationMiddleware",
            ],
            ROOT_URLCONF=self.urls,
            SESSION_ENGINE="django.contrib.sessions.backends.signed_cookies",
        )
        self.enter_context(site_settings)
        self.app = ASGIHandler() if self.is_asgi else WSGIHandler()
        self.add_view("/session/<int:user>", self._log_in)

    @staticmethod
    def _log_in(request, user):
        auth.login(request, InMemoryAuthBackend().get_user(user))
        return HttpResponse()

    @staticmethod
    def get_user_id(request):
        return request.user.pk

    @staticmethod
    def get_plan_rate(request):
        return PLAN_RATES[request.user.username]

    def add_view(self, route, view, prefix=""):
        pattern = path(_convert_route_syntax(route)[1:], view)
        self.add_patterns([path(prefix and f"{prefix}/", include([pattern]))])

    def add_patterns(self, patterns):
        self.urls.urlpatterns += patterns
        clear_url_caches()
        is_language_prefix_patterns_used.cache_clear()

    def enable_middleware(self, import_path):
        self.enter_context(override_settings(MIDDLEWARE=[*settings.MIDDLEWARE, import_path]))
        self.callback(translation.deactivate)  # LocaleMiddleware leaves a language active
        self.app.load_middleware(is_async=self.is_asgi)

    def add_route(self, route, *guards, handler=return_200, prefix="", body=""):
        def view(request, **_):
            self.request = request
            try:
                return HttpResponse(body, status=handler())
            except AccessDeniedError:
                raise PermissionDenied from None

        self.add_view(route, apply_decorators(self._adapt_view(view), guards), prefix)

    def _adapt_view(self, view):
        return view


class DjangoASGISite(DjangoSite):
    is_asgi = True


class DjangoAsyncViewSite(DjangoASGISite):
    def _adapt_view(self, view):
        async def async_view(request, **values):
            return await asyncio.to_thread(view, request, **values)

        return async_view


SITES = {
    "fastapi": FastAPISite,
    "flask": FlaskSite,
    "django-wsgi": DjangoSite,
    "django-asgi": DjangoASGISite,
    "django-async": DjangoAsyncViewSite,
}


def collect_statuses(client, path, request_count=1, method="GET", **options):
    return [client.request(method, path, **options).status_code for _ in range(request_count)]
