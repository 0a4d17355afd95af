"""The ASGI middleware, and the response handling that FastAPI guards share with it."""

from __future__ import annotations  # otherwise nested functions evaluate theirs on each request

import sys
from collections.abc import Awaitable, Callable, MutableMapping
from functools import cache
from typing import Any

from ..runtime.events import TaskEvent
from ..storage.commands import PendingUpdate, apply_updates, submit_updates
from .guard import REQUEST_STATE_KEY
from .middleware import BaseMiddleware
from .permits import RequestPermits
from .request import Request
from .responses import PRIMARY_HEADERS, RejectionResponse
from .routing import SLASH_REDIRECT_STATUSES, is_trailing_slash_redirect

Scope = MutableMapping[str, Any]
Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
ASGIApp = Callable[..., Awaitable[None]]

_PRIMARY_HEADERS = {name.encode() for name in PRIMARY_HEADERS}
_RESPONSE_START_TYPES = {"http.response.start", "websocket.accept", "websocket.http.response.start"}


class ASGIMiddleware(BaseMiddleware[ASGIApp]):
    """Limits an ASGI app: `app.add_middleware(ASGIMiddleware, rules=..., store=...)`."""

    _app_root_path: str | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] not in ("http", "websocket"):
            return await self._forward_scope(scope, receive, send)
        method, path = scope.get("method", "GET").upper(), scope["path"]
        if self._app_root_path is None:
            self._app_root_path = _get_app_root_path(self.app)
        alternate_paths: tuple[str, ...] = ()
        if self._app_root_path or scope.get("root_path"):
            path, alternate_paths = _strip_root_path(
                path, self._app_root_path, scope.get("root_path", "")
            )
        policies = self._match_request(method, path, alternate_paths)
        if not policies:
            return await self.app(scope, receive, send)
        client, _ = scope.get("client") or (None, None)
        request, permits = Request(method, path, client, scope), RequestPermits()
        rejection = await self._enforcer.enforce_limits(
            TaskEvent, policies, request, policies.invoke_callback, permits
        )
        if rejection is None:
            return await call_app_with_permits(self.app, scope, receive, send, permits)
        if scope["type"] == "websocket":
            await receive()  # websocket.connect
        await send_rejection(scope, send, rejection)

    async def _forward_scope(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self.app(scope, receive, send)
        except ValueError as error:
            if scope["type"] != "lifespan" or "lifespan" not in str(error):
                raise
            for stage in ("startup", "shutdown"):  # the app lacks lifespan support, as Django does
                await receive()
                await send({"type": f"lifespan.{stage}.complete"})


async def call_app_with_permits(
    app: ASGIApp, scope: Scope, receive: Receive, send: Send, permits: RequestPermits
) -> None:
    """Call `app`; add the headers when its response starts, and release `permits` when it ends.

    Guards may append to `permits` while `app` runs.
    """
    path, has_started = scope["path"], False
    needs_release = permits.holds_slots or REQUEST_STATE_KEY in scope  # only guards settle costs

    def send_with_headers(message: Message) -> Awaitable[None]:
        nonlocal has_started
        if not permits:
            return send(message)
        if message["type"] not in _RESPONSE_START_TYPES:
            if not needs_release or message.get("more_body"):
                return send(message)
            updates = permits.release() if message["type"] == "http.response.body" else []
            return _update_and_send(updates, send, message) if updates else send(message)
        has_started, added_headers = True, permits.build_headers()
        headers, status = [*message.get("headers", ())], message.get("status", 101)
        updates = permits.apply_status(status) if permits.depends_on_status else []
        state = scope.get(REQUEST_STATE_KEY)
        if state and state.permits is not permits and state.permits.build_headers():
            added_headers = {}  # FastAPI guards add their headers later, and take precedence
        for name, value in headers:
            name = name.lower()
            if name in _PRIMARY_HEADERS:
                added_headers = {}  # the app's headers take precedence
            elif name == b"location" and status in SLASH_REDIRECT_STATUSES:
                request_paths = path, scope.get("root_path", "") + path
                if is_trailing_slash_redirect(request_paths, value.decode("latin-1")):
                    updates += permits.cancel_all()
        for name, value in added_headers.items():
            headers.append((_encode_header_name(name), value.encode()))
        message = {**message, "headers": headers}
        return _update_and_send(updates, send, message) if updates else send(message)

    try:
        await app(scope, receive, send_with_headers)
    except Exception:
        if not has_started:
            await apply_updates(TaskEvent, permits.apply_status(500))
        raise
    finally:
        if needs_release:  # the response may not have ended, or it is a WebSocket
            submit_updates(permits.release())


@cache
def _encode_header_name(name: str) -> bytes:
    return name.lower().encode()


async def _update_and_send(updates: list[PendingUpdate], send: Send, message: Message) -> None:
    """Update the store before responding, so that the client's next request sees the result."""
    await apply_updates(TaskEvent, updates)
    await send(message)


async def send_rejection(scope: Scope, send: Send, rejection: RejectionResponse) -> None:
    type_prefix = "http.response"
    if scope["type"] == "websocket":
        type_prefix = "websocket.http.response"
        if type_prefix not in (scope.get("extensions") or ()):
            return await send({"type": "websocket.close", "code": 1013})  # the server sends 403
    headers = [
        (name.lower().encode("latin-1"), value.encode("latin-1"))
        for name, value in rejection.headers
    ]
    await send({"type": f"{type_prefix}.start", "status": rejection.status, "headers": headers})
    await send({"type": f"{type_prefix}.body", "body": rejection.body})


def _get_app_root_path(app: object) -> str:
    """Return the prefix that `app` strips from paths even if the scope has no `root_path`."""
    settings = getattr(sys.modules.get("django.conf"), "settings", None)
    script_name = settings.FORCE_SCRIPT_NAME if settings is not None and settings.configured else ""
    return getattr(app, "root_path", "") or script_name or ""


def _strip_root_path(path: str, *root_paths: str) -> tuple[str, tuple[str, ...]]:
    """Return `path` relative to its root, and any other paths that an app may route it by."""
    for root in filter(None, (root.rstrip("/") for root in root_paths)):
        if path.startswith(root) and path[len(root) : len(root) + 1] in ("", "/"):
            return path[len(root) :], ()
    # Litestar and Quart split at the root path even if it is not a prefix.
    return path, tuple(path.partition(root)[2] for root in root_paths if root and root in path)
