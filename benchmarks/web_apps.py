"""One route behind each limiter, for in-process requests and for uvicorn workers."""

import os
from types import ModuleType

import pytest

from ttlimit.web import ASGIMiddleware, Rule, WSGIMiddleware, client_ip

MIDDLEWARE, GUARD, UNLIMITED = "middleware", "Guard", "unlimited"


def create_fastapi_app(competitor=None, rate=None, store=None):
    from fastapi import Depends, FastAPI, Request, Response

    competitor, rate, store = (competitor, rate, store) if competitor else os.environ["APP"].split()
    app, dependencies = FastAPI(), []

    async def get_item(request: Request, response: Response):
        return "OK"

    if competitor == "slowapi":  # decorator only: faster than with its middleware
        slowapi = pytest.importorskip("slowapi")
        get_address = pytest.importorskip("slowapi.util").get_remote_address
        app.state.limiter = slowapi.Limiter(get_address, headers_enabled=True, storage_uri=store)
        app.exception_handler(slowapi.errors.RateLimitExceeded)(
            slowapi._rate_limit_exceeded_handler
        )
        get_item = app.state.limiter.limit(rate)(get_item)
    elif competitor == MIDDLEWARE:
        app.add_middleware(ASGIMiddleware, rules=make_rules(rate), store=store)
    elif competitor == GUARD:
        from ttlimit.web.fastapi import Guard

        dependencies.append(Depends(Guard(store=store)(rate, key=client_ip)))
    app.get("/items/{id}", dependencies=dependencies)(get_item)
    return app


def create_flask_app(competitor, rate, store):
    from flask import Flask

    app = Flask("app")

    def get_item(id):
        return "OK"

    if competitor == "Flask-Limiter":
        peer = pytest.importorskip("flask_limiter")
        get_address = pytest.importorskip("flask_limiter.util").get_remote_address
        app.limiter = peer.Limiter(get_address, app=app, headers_enabled=True, storage_uri=store)
        get_item = app.limiter.limit(rate)(get_item)
    elif competitor == MIDDLEWARE:
        app.wsgi_app = WSGIMiddleware(app.wsgi_app, rules=make_rules(rate), store=store)
    elif competitor == GUARD:
        from ttlimit.web.flask import Guard

        get_item = Guard(store=store)(rate, key=client_ip)(get_item)
    app.get("/items/<id>")(get_item)
    return app


def configure_django():
    from django import setup
    from django.conf import settings

    if not settings.configured:
        settings.configure(ALLOWED_HOSTS=["*"], ROOT_URLCONF=None)
        setup()


def create_django_app(competitor, rate, store):
    from django.http import HttpResponse
    from django.urls import path

    configure_django()

    def get_item(request, id):
        return HttpResponse("OK")

    if competitor == "django-ratelimit":  # uses Django's default in-memory cache
        peer = pytest.importorskip("django_ratelimit.decorators")
        get_item = peer.ratelimit(key="ip", rate=rate)(get_item)
    elif competitor == GUARD:
        from ttlimit.web.django import Guard

        get_item = Guard(store=store)(rate, key=client_ip)(get_item)
    return create_django_handler([path("items/<id>", get_item)])


def create_django_handler(urlpatterns):
    from django.core.handlers.wsgi import WSGIHandler

    urls = ModuleType("urls")
    urls.urlpatterns = urlpatterns

    class App(WSGIHandler):
        def get_response(self, request):
            # Django's settings are process-global, so each app sets its URLconf per request.
            request.urlconf = urls
            return super().get_response(request)

    return App()


def make_rules(rate, rule_count=1):
    unmatched_rules = [Rule(f"/other{index}/{{id}}", rate) for index in range(rule_count - 1)]
    return [*unmatched_rules, Rule("/items/{id}", rate, key=client_ip)]
