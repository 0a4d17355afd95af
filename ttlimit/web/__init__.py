"""Per-endpoint rate limits for any ASGI or WSGI app."""

from .asgi import ASGIMiddleware
from .keys import client_ip, header
from .request import Request
from .responses import response_headers
from .rules import Rule
from .wsgi import WSGIMiddleware

__all__ = [
    "ASGIMiddleware",
    "Request",
    "Rule",
    "WSGIMiddleware",
    "client_ip",
    "header",
    "response_headers",
]
