"""FastAPI's mounts, hosts, dependencies and WebSockets."""

from typing import Annotated

import pytest
from fastapi import Depends, FastAPI, HTTPException, WebSocket
from fastapi.responses import StreamingResponse
from starlette.middleware.gzip import GZipMiddleware
from starlette.testclient import TestClient, WebSocketDenialResponse

from ttlimit import ConcurrencyLimiter, Permit
from ttlimit.web.fastapi import Guard


@pytest.fixture
def guard():
    return Guard(store="memory://")


def test_each_mount_and_host_has_its_own_quota(guard):
    def create_app():
        app = FastAPI()
        app.get("/items", dependencies=[Depends(guard("1/h"))])(lambda: "")
        return app

    root = FastAPI()
    root.host("a.test", create_app())
    root.host("{name}.b.test", create_app())
    root.mount("/v1", create_app())
    root.mount("/v2/{tenant}", GZipMiddleware(create_app()))
    client = TestClient(root)
    for prefixes in [
        ("/v1", "/v1"),
        ("/v2/a", "/v2/b"),
        ("http://a.test", "http://a.test"),
        ("http://x.b.test", "http://y.b.test"),
    ]:
        assert [client.get(f"{each}/items").status_code for each in prefixes] == [200, 429]


def test_dependency_resolves_to_permit_that_stream_settles(guard):
    app = FastAPI()

    @app.get("/")
    def stream_tokens(permit: Annotated[Permit, Depends(guard("99/h", cost=50, name="tokens"))]):
        def generate_tokens():
            yield from "abc"
            permit.cost = 3

        return StreamingResponse(generate_tokens())

    assert TestClient(app).get("/").text == "abc"
    assert guard.get_limiter("tokens", "99/h").get_usage()[0].used == 3


def test_rejection_passes_dependency_that_maps_errors_to_500(guard):
    def map_errors():
        try:
            yield
        except HTTPException:
            raise
        except Exception:
            raise HTTPException(500) from None

    app = FastAPI()
    app.get("/", dependencies=[Depends(map_errors), Depends(guard(0))])(lambda: "")
    response = TestClient(app).get("/")
    assert (response.status_code, response.json()["reason"]) == (429, "rate")


def test_websocket_holds_slot_until_it_closes(guard):
    app = FastAPI()

    @app.websocket("/", dependencies=[Depends(guard(1, limiter=ConcurrencyLimiter))])
    async def wait_for_close(socket: WebSocket):
        await socket.accept()
        await socket.receive()

    client = TestClient(app)
    for _ in range(2):
        with client.websocket_connect("/"), pytest.raises(WebSocketDenialResponse) as rejection:
            client.websocket_connect("/").__enter__()
        assert rejection.value.status_code == 429
