"""Route patterns, and a trie that matches a path against all of them in one pass."""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Generic, NamedTuple, TypeVar
from urllib.parse import unquote

from ..core.errors import format_value

T = TypeVar("T")
SEGMENT_WILDCARD, INT_WILDCARD, PATH_WILDCARD = "{}", "{:int}", "{:path}"
SLASH_REDIRECT_STATUSES = {301, 307, 308}
_INTEGER_PATTERN = r"\s*[+-]?\d[\d_]*(?:\.0*)?\s*"
"""Every form that some framework parses as an int, so that none of them bypasses a rule."""
_WILDCARD_PATTERNS = {
    SEGMENT_WILDCARD: "/([^/]+)",
    INT_WILDCARD: f"/({_INTEGER_PATTERN})",
    PATH_WILDCARD: "(?:/(.+))?",
}


class RoutePattern:
    def __init__(self, text: str) -> None:
        if not isinstance(text, str):
            raise TypeError(
                f"pattern must be a path such as '/users/{{id}}', got {format_value(text)}"
            )
        self.text = text.strip()
        segments = _split_path(self.text)
        normalized = [
            _normalize_segment(segment, is_last=position == len(segments))
            for position, segment in enumerate(segments, 1)
        ]
        if normalized != segments or not self.text.startswith("/"):
            suggestion = "/" + "/".join(filter(None, normalized))
            raise ValueError(f"invalid pattern={text!r}; use {suggestion!r}")
        self.segments = [re.sub(r"^\{\w+", "{", segment) for segment in segments]
        """Literals and wildcards, without parameter names."""
        self._parameter_names = [
            segment[1:-1].partition(":")[0] for segment in segments if segment.startswith("{")
        ]
        if self.segments.count(PATH_WILDCARD) > 2:
            raise ValueError(f"pattern={text!r} has more than two {{name:path}} parameters")

    def extract_parameters(self, path: str) -> dict[str, str | int]:
        expression = "".join(
            _WILDCARD_PATTERNS.get(segment) or "/" + re.escape(segment) for segment in self.segments
        )
        match = re.fullmatch(expression, re.sub("/+", "/", f"/{path}").rstrip("/"), re.DOTALL)
        values = match.groups("") if match else ()
        wildcards = [segment for segment in self.segments if segment in _WILDCARD_PATTERNS]
        parameters: dict[str, str | int] = {}
        for name, wildcard, value in zip(self._parameter_names, wildcards, values):
            parameters[name] = value
            if wildcard == INT_WILDCARD:
                with suppress(ValueError):  # exceeds Python's limit on digits
                    parameters[name] = int(value.partition(".")[0])
        return parameters


class RouteMatch(NamedTuple):
    pattern: RoutePattern
    path: str


def _normalize_segment(segment: str, is_last: bool) -> str:
    """Convert `segment` from any framework's route syntax to ttlimit's."""
    if not re.search(r"^:|[{}<>*]", segment):
        return unquote(segment.partition("?")[0].removeprefix("^").removesuffix("$"))
    converter = ""
    if re.fullmatch(r"<path:\w+>|\{\w+:path\}", segment) or (
        is_last and re.fullmatch(r"\.?\*+\w*", segment)
    ):
        converter = ":path"
    elif re.fullmatch(r"<int:\w+>|\{\w+:int\}", segment):
        converter = ":int"
    name_match = re.search(r"(?:<(?:\w+:)?|\{|^:)(\w+)", segment)
    default_name = "rest" if converter == ":path" else "id"
    return f"{{{name_match[1] if name_match else default_name}{converter}}}"


class RouteTrie(Generic[T]):
    """A trie of path segments. Each node holds the values of the patterns that end at it."""

    def __init__(self, is_path_wildcard: bool = False) -> None:
        self._literals: dict[str, RouteTrie[T]] = {}
        self._wildcards: dict[str, RouteTrie[T]] = {}
        self._is_path_wildcard = is_path_wildcard
        self._values: list[T] = []

    def add_pattern(self, pattern: RoutePattern, value: T) -> None:
        node = self
        for segment in pattern.segments:
            children = node._wildcards if segment in _WILDCARD_PATTERNS else node._literals
            node = children.setdefault(segment, RouteTrie(segment == PATH_WILDCARD))
        node._values.append(value)

    def match_path(self, path: str) -> list[T]:
        """Return the values of all matching patterns, ignoring repeated and trailing slashes."""
        active_nodes: list[RouteTrie[T]] = []
        self._activate(active_nodes)
        for segment in filter(None, path.split("/")):
            previous_nodes, active_nodes = active_nodes, []
            for node in previous_nodes:
                node._consume_segment(segment, active_nodes)
            if not active_nodes:
                break
        return [value for node in active_nodes for value in node._values]

    def _consume_segment(self, segment: str, active_nodes: list[RouteTrie[T]]) -> None:
        if self._is_path_wildcard:
            self._activate(active_nodes)
        if segment in self._literals:
            self._literals[segment]._activate(active_nodes)
        if SEGMENT_WILDCARD in self._wildcards:
            self._wildcards[SEGMENT_WILDCARD]._activate(active_nodes)
        if INT_WILDCARD in self._wildcards and re.fullmatch(_INTEGER_PATTERN, segment):
            self._wildcards[INT_WILDCARD]._activate(active_nodes)

    def _activate(self, active_nodes: list[RouteTrie[T]]) -> None:
        if self not in active_nodes:
            active_nodes.append(self)
            if PATH_WILDCARD in self._wildcards:  # it also matches zero segments
                self._wildcards[PATH_WILDCARD]._activate(active_nodes)


def list_path_variants(path: str) -> list[str]:
    """Return every form to which some router normalizes `path`. A rule may match any of them."""
    paths = [path]
    if path[:1] != "/":
        # Werkzeug's dispatcher drops the text before the first slash; Quart drops a URL's origin.
        paths += (
            "/" + path.partition("/")[2],
            re.sub(r"^(?:[a-zA-Z][\w+.-]*:)?(?://[^/]*)?", "", path),
        )
        paths.append(re.split("[;?#]", re.sub(r"[\t\r\n]", "", paths[-1]))[0])
    # Starlette's routes end in `$`, which accepts a trailing newline; Litestar strips whitespace.
    return list(
        dict.fromkeys(
            variant for base in paths for variant in (base, base.removesuffix("\n"), base.strip())
        )
    )


def is_trailing_slash_redirect(request_paths: Sequence[str], location: str) -> bool:
    """Return True if `location` differs from the request path only in slashes.

    Routers send such a redirect without running a handler.
    """
    target = unquote(re.sub(r"^\w+://[^/]*|[?#].*", "", location))
    return target not in request_paths and _split_path(target) in map(_split_path, request_paths)


def _split_path(path: str) -> list[str]:
    return [segment for segment in path.split("/") if segment]
