"""The WSGI middleware."""

from __future__ import annotations  # otherwise nested functions evaluate theirs on each request

from collections.abc import Callable, Iterable
from http.client import responses
from typing import Any
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from ..runtime.events import ThreadEvent, run_sync
from ..storage.commands import apply_updates
from .middleware import BaseMiddleware
from .permits import RequestPermits, StreamedBody
from .request import Request
from .responses import PRIMARY_HEADERS
from .routing import SLASH_REDIRECT_STATUSES, is_trailing_slash_redirect
from .rules import Rule


class WSGIMiddleware(BaseMiddleware[WSGIApplication]):
    """Limits a WSGI app: `app.wsgi_app = WSGIMiddleware(app.wsgi_app, rules=..., store=...)`."""

    def _validate_rule(self, rule: Rule) -> None:
        rule.policy.reject_async_callbacks(f"{rule} in WSGIMiddleware")

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        method, path = environ["REQUEST_METHOD"].upper(), environ.get("PATH_INFO", "")
        alternate_paths: tuple[str, ...] = ()
        if not path.isascii():
            # PEP 3333 decodes the path as Latin-1. Bottle drops bytes that are invalid UTF-8.
            path_bytes = path.encode("latin-1", "replace")
            path = path_bytes.decode("utf-8", "replace")
            alternate_paths = (path_bytes.decode("utf-8", "ignore"),)
        policies = self._match_request(method, path, alternate_paths)
        if not policies:
            return self.app(environ, start_response)
        request = Request(method, path, environ.get("REMOTE_ADDR"), environ)
        permits = RequestPermits()
        rejection = run_sync(
            self._enforcer.enforce_limits(
                ThreadEvent, policies, request, policies.invoke_callback, permits
            )
        )
        if rejection:
            status, headers, body = rejection
            start_response(f"{status} {responses.get(status, 'Refused')}", headers)
            return [] if method == "HEAD" else [body]
        root_path, has_started = environ.get("SCRIPT_NAME", ""), False

        def start_with_headers(
            status_line: str, headers: list[tuple[str, str]], exc_info: Any = None
        ) -> Callable[[bytes], object]:
            nonlocal has_started
            has_started, added_headers = True, permits.build_headers()
            updates = (
                permits.apply_status(int(status_line[:3])) if permits.depends_on_status else []
            )
            for name, value in headers:
                name = name.lower()
                if name in PRIMARY_HEADERS:
                    added_headers = {}  # the app's headers take precedence
                elif (
                    name == "location"
                    and int(status_line[:3]) in SLASH_REDIRECT_STATUSES
                    and is_trailing_slash_redirect([root_path + path], value)
                ):
                    updates += permits.cancel_all()
            if updates:
                run_sync(apply_updates(ThreadEvent, updates))
            headers = [*headers, *added_headers.items()]
            if exc_info is None:
                return start_response(status_line, headers)
            return start_response(status_line, headers, exc_info)

        try:
            chunks = self.app(environ, start_with_headers)
        except BaseException as error:
            is_failure = isinstance(error, Exception) and not has_started
            updates = permits.apply_status(500) if is_failure else []
            run_sync(apply_updates(ThreadEvent, updates + permits.release()))
            raise
        return StreamedBody(permits, chunks) if permits.holds_slots else chunks
