"""The framework-independent request that is passed to a rule's callbacks."""

from collections.abc import Iterator, Mapping
from typing import Any

from .routing import RouteMatch

HTTP_TOKEN_PATTERN = r"(?a)[\w!#$%&'*+.^`|~-]+"
"""The syntax of a method or a header name."""


class RequestHeaders(Mapping[str, str]):
    """Request headers with case-insensitive lookup."""

    def __init__(self, values_by_lowercase_name: dict[str, str]) -> None:
        self._values = values_by_lowercase_name

    def __getitem__(self, name: str) -> str:
        return self._values[name.lower()]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)


class Request:
    """An HTTP request: `method`, `path`, `path_params`, `headers` and `client` (address or None).

    `raw` is the ASGI scope or WSGI environ, in which outer middleware may have stored the user.
    """

    __slots__ = ("client", "method", "path", "raw", "route_match")

    def __init__(self, method: str, path: str, client: str | None, raw: Mapping[str, Any]) -> None:
        self.method = method
        self.path = path
        self.client = client
        self.raw = raw
        self.route_match: RouteMatch | None = None

    @property
    def headers(self) -> Mapping[str, str]:
        if "REQUEST_METHOD" in self.raw:
            return RequestHeaders(
                {
                    name.removeprefix("HTTP_").replace("_", "-").lower(): value
                    for name, value in self.raw.items()
                    if name.startswith(("HTTP_", "CONTENT_"))
                }
            )
        # Use the first value of a repeated header, as Starlette does, so that a client cannot
        # change its key by appending another value.
        pairs = reversed(list(self.raw.get("headers", ())))
        return RequestHeaders(
            {name.decode("latin-1").lower(): value.decode("latin-1") for name, value in pairs}
        )

    @property
    def path_params(self) -> dict[str, Any]:
        """The `{name}` parameters (`str`, or `int`) of the rule whose callback is running."""
        match = self.route_match
        return match.pattern.extract_parameters(match.path) if match else {}
