"""The Redis backend: each command is one run of a Lua script on one key."""

try:
    import redis  # noqa: F401
except ImportError:
    raise ImportError(
        "the Redis store needs redis-py: install ttlimit with its extra, as in "
        "pip install '.[redis]'"
    ) from None

from .backend import RedisStore

__all__ = ["RedisStore"]
