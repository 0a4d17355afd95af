"""App factories for a paid API with streamed exports, which tests run under real servers.

An export streams until the file `$SIGNAL_DIRECTORY/<export_id>` exists.
"""

import asyncio
import os
import time
from functools import partial
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

from ttlimit import ConcurrencyLimiter

STORE = os.environ["STORE"]
POLL_INTERVAL_SECONDS = 0.005
urlpatterns = []


def format_worker_id():
    return f"pid {os.getpid()}"


def create_export_guard(guard, key=lambda request: 1):
    limiter = partial(ConcurrencyLimiter, lease_timeout=3600)  # expiry must not hide a leaked slot
    return guard(3, key=key, limiter=limiter, name=os.environ["EXPORT_QUOTA_NAME"])


def generate_rows(export_id):
    while not Path(os.environ["SIGNAL_DIRECTORY"], str(export_id)).exists():
        yield b"row\n"
        time.sleep(POLL_INTERVAL_SECONDS)
    yield b"end\n"


async def generate_rows_async(export_id):
    while not Path(os.environ["SIGNAL_DIRECTORY"], str(export_id)).exists():
        yield b"row\n"
        await asyncio.sleep(POLL_INTERVAL_SECONDS)
    yield b"end\n"


def create_fastapi_app():
    from fastapi import Depends, FastAPI
    from fastapi.responses import StreamingResponse

    from ttlimit.web.fastapi import Guard

    app = FastAPI()
    app.get("/free")(format_worker_id)

    @app.get("/export/{export_id}", dependencies=[Depends(create_export_guard(Guard(store=STORE)))])
    async def export(export_id: int):
        return StreamingResponse(generate_rows_async(export_id))

    return app


def create_flask_app():
    from flask import Flask

    from ttlimit.web.flask import Guard

    app = Flask("app")
    app.get("/free")(format_worker_id)

    @app.get("/export/<int:export_id>")
    @create_export_guard(Guard(store=STORE))
    def export(export_id):
        return generate_rows(export_id)

    return app


def _set_up_django(**options):
    import django
    from django.conf import settings
    from django.http import HttpResponse
    from django.urls import path

    settings.configure(ROOT_URLCONF=__name__, ALLOWED_HOSTS=["*"], SECRET_KEY="test", **options)
    django.setup()
    urlpatterns.append(path("free", lambda request: HttpResponse(format_worker_id())))


def create_django_asgi_app():
    _set_up_django()
    from django.core.handlers.asgi import ASGIHandler
    from django.http import StreamingHttpResponse
    from django.urls import path
    from ninja import NinjaAPI

    from ttlimit.web import django, ninja

    async def export(request, export_id: int):
        return StreamingHttpResponse(generate_rows_async(export_id))

    view = create_export_guard(django.Guard(store=STORE))(export)
    api = NinjaAPI(throttle=create_export_guard(ninja.Guard(store=STORE)))
    api.get("/export/{export_id}")(export)
    urlpatterns.extend([path("export/<int:export_id>", view), path("ninja/", api.urls)])
    return ASGIHandler()


def create_django_wsgi_app():
    """Serve DRF and Ninja, with users in the PostgreSQL schema of $DATABASE_URL.

    It creates the tables, so gunicorn must run with --preload.
    """
    from django.core.handlers.wsgi import WSGIHandler
    from django.urls import include, path

    url = urlsplit(os.environ["DATABASE_URL"])
    database = {
        "ENGINE": "django.db.backends.postgresql",
        "NAME": url.path[1:],
        "USER": url.username,
        "HOST": url.hostname,
        "PORT": url.port,
        "CONN_MAX_AGE": None,
        "OPTIONS": {"options": parse_qs(url.query)["options"][0]},
    }
    _set_up_django(
        DATABASES={"default": database},
        INSTALLED_APPS=[
            "django.contrib.contenttypes",
            "django.contrib.auth",
            "rest_framework.authtoken",
        ],
    )
    _create_users()
    urlpatterns.append(path("drf/", include(_create_drf_patterns())))
    urlpatterns.append(path("ninja/", _create_ninja_api().urls))
    return WSGIHandler()


def _create_users():
    from django.contrib.auth.models import Group, Permission, User
    from django.contrib.contenttypes.models import ContentType
    from django.db import connection
    from rest_framework.authtoken.models import Token

    with connection.schema_editor() as editor:
        for model in ContentType, Permission, Group, User, Token:
            editor.create_model(model)
    for username in "alice", "bob":
        Token.objects.create(key=f"{username}-token", user=User.objects.create(username=username))
    connection.close()  # the forked workers must not share it


def _create_drf_patterns():
    from django.http import StreamingHttpResponse
    from django.urls import path
    from rest_framework.authentication import TokenAuthentication
    from rest_framework.permissions import IsAuthenticated
    from rest_framework.response import Response
    from rest_framework.views import APIView

    from ttlimit.web.drf import Guard

    guard = Guard(store=STORE)

    def get_user_id(request):
        return request.user.pk

    class AuthenticatedView(APIView):
        authentication_classes = (TokenAuthentication,)
        permission_classes = (IsAuthenticated,)

    class Reports(AuthenticatedView):
        throttle_classes = (guard("50/h", key=get_user_id),)

        def get(self, request):
            return Response(request.user.username)

    class Export(AuthenticatedView):
        throttle_classes = (create_export_guard(guard, get_user_id),)

        def get(self, request, export_id):
            return StreamingHttpResponse(generate_rows(export_id))

    return [path("reports", Reports.as_view()), path("export/<int:export_id>", Export.as_view())]


def _create_ninja_api():
    from django.contrib.auth.models import User
    from django.http import StreamingHttpResponse
    from ninja import NinjaAPI
    from ninja.security import HttpBearer

    from ttlimit.web.ninja import Guard

    class TokenAuthentication(HttpBearer):
        openapi_scheme = "token"

        def authenticate(self, request, token):
            return User.objects.filter(auth_token__key=token).first()

    def get_user_id(request):
        return request.auth.pk

    api, guard = NinjaAPI(auth=TokenAuthentication()), Guard(store=STORE)

    @api.get("/reports", throttle=guard("50/h", key=get_user_id))
    def get_reports(request):
        return request.auth.username

    @api.get("/export/{export_id}", throttle=create_export_guard(guard, get_user_id))
    def export(request, export_id: int):
        return StreamingHttpResponse(generate_rows(export_id))

    return api
