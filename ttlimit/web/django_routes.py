"""The canonical form of a Django route, under which all of its spellings share one quota."""

import re
from functools import lru_cache

from django.urls import LocalePrefixPattern, ResolverMatch, URLPattern, URLResolver
from django.utils import translation

PatternChain = tuple[URLResolver | URLPattern, ...]
"""The resolvers from the root URLconf down, and then the pattern of one view."""

CANONICAL_ROUTE_CACHE_SIZE = 4096
_FORMAT_SUFFIX_PATTERN = r"<drf_format_suffix\w*:\w+>|\\\.\(\?P<\w+>.+\)/\?\$"
"""What DRF's `format_suffix_patterns` appends to a `path` or to a `re_path`."""


def get_canonical_route(match: ResolverMatch) -> str:
    """Return `match.route` untranslated, and without a language prefix or a DRF format suffix."""
    tried = match.tried
    if not tried:  # the match was not created by a resolver
        return f"{match.route}"
    return _build_canonical_route(tuple(tried[-1]), tuple(tried[-2]) if len(tried) > 1 else ())


@lru_cache(maxsize=CANONICAL_ROUTE_CACHE_SIZE)
def _build_canonical_route(matched: PatternChain, preceding: PatternChain) -> str:
    with translation.override(None):
        # DRF inserts each suffixed pattern directly after the pattern that it is derived from.
        if preceding and _is_format_suffix_variant(matched, preceding):
            matched = preceding
        route = ""
        for element in matched:
            if not isinstance(element.pattern, LocalePrefixPattern):
                part = str(element.pattern)
                route += part.removeprefix("^") if route else part  # as in `ResolverMatch.route`
        return route


def _is_format_suffix_variant(variant: PatternChain, original: PatternChain) -> bool:
    if variant[:-1] != original[:-1] or variant[-1].callback is not original[-1].callback:
        return False
    stem = str(original[-1].pattern).rstrip("$").rstrip("/")
    expression = f"{re.escape(stem)}(?:{_FORMAT_SUFFIX_PATTERN})"
    return re.fullmatch(expression, str(variant[-1].pattern)) is not None
