"""The default key function: one quota for each host."""

from functools import lru_cache
from typing import Protocol
from urllib.parse import urlsplit

_DEFAULT_PORTS = {"http": 80, "https": 443, "ws": 80, "wss": 443}


class ParsedUrl(Protocol):
    """The common interface of `httpx.URL` and `yarl.URL`."""

    @property
    def scheme(self) -> str: ...
    @property
    def raw_host(self) -> str | bytes | None: ...
    @property
    def port(self) -> int | None: ...


class HasUrl(Protocol):
    @property
    def url(self) -> ParsedUrl | str | None: ...


def host(request: HasUrl | ParsedUrl | str) -> str:
    """Return the lowercase host name, with the port unless it is the scheme's default.

    `request` is a request object of any supported library, or a URL.
    """
    url: ParsedUrl | str = getattr(request, "url", request)  # type: ignore[arg-type]
    if isinstance(url, str):
        path_index = url.find("/", 8)  # after "https://": all URLs of a host share a cache entry
        return _parse_origin(url if path_index < 0 else url[:path_index])
    return _format_host(url.scheme, url.raw_host, url.port)


@lru_cache(maxsize=4096)
def _parse_origin(origin: str) -> str:
    url = urlsplit(origin)
    return _format_host(url.scheme, url.hostname or "", url.port)


@lru_cache(maxsize=4096)
def _format_host(scheme: str, name: str | bytes, port: int | None) -> str:
    name = (name.decode() if isinstance(name, bytes) else name).lower().removesuffix(".")
    if not name.isascii():  # the libraries' request objects are already IDNA-encoded
        name = name.encode("idna").decode()
    name = f"[{name}]" if ":" in name else name
    return name if port in (None, _DEFAULT_PORTS.get(scheme)) else f"{name}:{port}"
