"""A limiter that accepts keys as a key function returns them."""

from collections.abc import Callable
from functools import cache, wraps
from inspect import signature

from .. import Limiter
from .keys import normalize_key

_METHOD_NAMES = ("try_acquire", "decide", "acquire", "peek", "get_usage", "pause", "reset")


def accept_web_keys(limiter: Limiter) -> Limiter:
    """Change the class of `limiter`, which no one else may hold, and return it."""
    limiter_class: type = type(limiter)
    limiter.__class__ = _create_subclass(limiter_class)
    return limiter


@cache
def _create_subclass(limiter_class: type) -> type:
    names = ["limit", *_METHOD_NAMES, *(f"{name}_async" for name in _METHOD_NAMES)]
    methods = {name: _normalize_key_argument(getattr(limiter_class, name), name) for name in names}
    return type(limiter_class.__name__, (limiter_class,), methods)


def _normalize_key_argument(method: Callable[..., object], name: str) -> Callable[..., object]:
    method_signature = signature(getattr(Limiter, name))

    @wraps(method)
    def call_with_key(*args: object, **kwargs: object) -> object:
        call = method_signature.bind(*args, **kwargs)
        if (key := call.arguments.get("key")) is not None and not callable(key):
            call.arguments["key"] = normalize_key(key)
        return method(*call.args, **call.kwargs)

    return call_with_key
