"""Every path variant that a framework routes to a handler matches that handler's rule."""

import asyncio
import itertools
from wsgiref.util import setup_testing_defaults

import pytest

from ttlimit.web import ASGIMiddleware, Rule, WSGIMiddleware

RULES = [Rule("/v1/login", 0), Rule("/u/{id:int}", 0), Rule("/repos/{p:path}/star", 0)]
BASE_PATHS = ["/v1/login", "/v1//login", "/v1/log\xffin", "/repos/a/b/star", "/repos//star"]
BASE_PATHS += [f"/u/{number}" for number in ("1", "-1", "+1", " 1", "1_0", "1.0", "01")]
PREFIXES = ["", "/", "/api", "/api/", "/x/api", "/api/api", "http://h", "//h", "x", " "]
SUFFIXES = ["", "/", "//", "\n", " ", "\xff", ";a", "/."]
PATHS = ["".join(parts) for parts in itertools.product(PREFIXES, BASE_PATHS, SUFFIXES)]


def create_fastapi_app():
    from fastapi import FastAPI

    def get_user(id: int): ...

    app = FastAPI()
    app.get("/v1/login")(lambda: "")
    app.get("/u/{id}")(get_user)
    app.get("/repos/{p:path}/star")(lambda p: "")
    return app


def create_litestar_app():
    from litestar import Litestar, get

    @get(["/v1/login", "/u/{id:int}"])
    async def handler() -> str:
        return ""

    return Litestar([handler], logging_config=None)


def add_werkzeug_routes(app):
    async def async_handler(**values):
        return ""

    handler = async_handler if type(app).__name__ == "Quart" else lambda **values: ""
    for path in ("/v1/login", "/u/<int:id>", "/repos/<path:p>/star"):
        app.get(path)(handler)
    return app


def create_quart_app():
    from quart import Quart

    return add_werkzeug_routes(Quart("app"))


def create_flask_app():
    from flask import Flask

    return add_werkzeug_routes(Flask("app"))


def create_bottle_app():
    from bottle import Bottle

    app = Bottle()
    app.get(["/v1/login", "/u/<id:int>", "/repos/<p:path>/star"])(lambda **values: "")
    return app


async def get_asgi_status(app, path, root):
    scope = {"type": "http", "http_version": "1.1", "method": "GET", "scheme": "http"}
    scope |= {"path": path, "raw_path": path.encode(), "root_path": root, "query_string": b""}
    scope |= {"headers": [(b"host", b"h")], "client": ("192.0.2.1", 1), "extensions": {}}
    incoming, sent = asyncio.Queue(), []
    incoming.put_nowait({"type": "http.request", "body": b""})

    async def send(message):
        sent.append(message.get("status"))
        if message["type"] == "http.response.body" and not message.get("more_body"):
            incoming.put_nowait({"type": "http.disconnect"})  # Quart waits for this message

    await app(scope, incoming.get, send)
    return sent[0]


@pytest.mark.parametrize("root", ["", "/api", "/api/"])
@pytest.mark.parametrize("create_app", [create_fastapi_app, create_litestar_app, create_quart_app])
def test_every_path_served_by_asgi_router_is_counted(create_app, root):
    app = create_app()
    limited = ASGIMiddleware(app, rules=RULES, store="memory://")

    async def main():
        served = [path for path in PATHS if await get_asgi_status(app, path, root) == 200]
        return served, [
            path for path in served if await get_asgi_status(limited, path, root) != 429
        ]

    served, uncounted = asyncio.run(main())
    assert served and uncounted == []


def get_wsgi_status(app, path):
    environ, lines = {"PATH_INFO": path, "SCRIPT_NAME": ""}, []
    setup_testing_defaults(environ)
    list(app(environ, lambda line, *rest: lines.append(line)))
    return int(lines[0][:3])


@pytest.mark.parametrize("create_app", [create_flask_app, create_bottle_app])
def test_every_path_served_by_wsgi_router_is_counted(create_app):
    app = create_app()
    limited = WSGIMiddleware(app, rules=RULES, store="memory://")
    served = [path for path in PATHS if get_wsgi_status(app, path) == 200]
    assert served and [path for path in served if get_wsgi_status(limited, path) != 429] == []
