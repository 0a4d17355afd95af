"""App factories in three frameworks, which tests/web/test_servers.py runs under real servers."""

import os

from ttlimit.web import ASGIMiddleware, Rule, WSGIMiddleware, client_ip

MIDDLEWARE_OPTIONS = {
    "rules": [
        Rule("/limited", "25/h"),
        Rule("/closed", 0, methods=["GET"]),
        Rule("/closed/{id}", 0),
        Rule("/sub/closed", 0),
        Rule("/stream", "99/h", key=client_ip),
        Rule("/socket", "1/h"),
    ],
    "store": os.environ["STORE"],
    "on_store_error": os.environ.get("ON_STORE_ERROR", "raise"),
}
PATHS = ["/limited", "/free", "/closed"]
CHUNKS = [b"one,", b"two"]


def format_worker_id(**_):
    return f"pid {os.getpid()}"


def create_fastapi_app():
    from fastapi import FastAPI, WebSocket
    from fastapi.responses import StreamingResponse

    app, mounted_app = FastAPI(), FastAPI()
    for path in [*PATHS, "/closed/{id}"]:
        app.get(path)(lambda: format_worker_id())
    mounted_app.get("/closed")(lambda: format_worker_id())
    app.mount("/sub", mounted_app)
    app.get("/stream")(lambda: StreamingResponse(iter(CHUNKS)))

    @app.websocket("/socket")
    async def echo(socket: WebSocket):
        await socket.accept()
        await socket.send_text(await socket.receive_text())
        await socket.close()

    app.add_middleware(ASGIMiddleware, **MIDDLEWARE_OPTIONS)
    return app


def create_flask_app():
    from flask import Flask
    from werkzeug.middleware.dispatcher import DispatcherMiddleware

    app, mounted_app = Flask("app"), Flask("sub")
    for path in [*PATHS, "/closed/<id>"]:
        app.get(path)(format_worker_id)
    mounted_app.get("/closed")(format_worker_id)
    app.get("/stream")(lambda: iter(CHUNKS))
    app.wsgi_app = WSGIMiddleware(
        DispatcherMiddleware(app.wsgi_app, {"/sub": mounted_app}), **MIDDLEWARE_OPTIONS
    )
    return app


urlpatterns = []


def _set_up_django():
    from django.conf import settings
    from django.http import HttpResponse, StreamingHttpResponse
    from django.urls import path

    settings.configure(ROOT_URLCONF=__name__, ALLOWED_HOSTS=["*"], SECRET_KEY="test")
    for route in [*PATHS, "/closed/<id>", "/sub/closed"]:
        urlpatterns.append(path(route[1:], lambda request, **_: HttpResponse(format_worker_id())))
    urlpatterns.append(path("stream", lambda request: StreamingHttpResponse(CHUNKS)))


def create_django_wsgi_app():
    from django.core.wsgi import get_wsgi_application

    _set_up_django()
    return WSGIMiddleware(get_wsgi_application(), **MIDDLEWARE_OPTIONS)


def create_django_asgi_app():
    from django.core.asgi import get_asgi_application

    _set_up_django()
    return ASGIMiddleware(get_asgi_application(), **MIDDLEWARE_OPTIONS)


def create_guarded_app():
    """Return the site named by $SITE, with guards and one middleware rule keyed by address."""
    from werkzeug.middleware.proxy_fix import ProxyFix

    from .guarded_sites import SITES

    site = SITES[os.environ["SITE"]]()
    guard = site.Guard(store=MIDDLEWARE_OPTIONS["store"])
    site.add_route("/reports", guard("10/h", key=site.get_user_id))
    site.add_route(
        "/login", guard("5/h", count_if=lambda status: status == 401), handler=lambda: 401
    )
    site.add_route("/guard", guard("1/h", key=client_ip))
    site.add_route("/rule")
    site.add_route("/free", body=format_worker_id())
    middleware = ASGIMiddleware if site.is_asgi else WSGIMiddleware
    app = middleware(
        site.app, rules=[Rule("/rule", "1/h", key=client_ip)], store=MIDDLEWARE_OPTIONS["store"]
    )
    return ProxyFix(app, x_for=1) if os.environ.get("PROXY_FIX") else app
