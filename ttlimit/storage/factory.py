"""Resolves `store=` to a backend, and imports only that backend."""

import os
import re
from collections.abc import Callable
from functools import partial

from ..core.errors import StoreUnavailable, format_value, redact_credentials
from ..core.validation import MAX_KEY_LENGTH
from .remote.backend import Backend

_DEFAULT_STORE_HINT = "set TTLIMIT_STORE or store= to a writable file, e.g. 'sqlite:////data/a.db'"


def open_backend(store: object, name: object) -> Backend | None:
    """Return `find_backend(store, name)`, after raising for a permanent configuration error."""
    backend = find_backend(store, name)
    if backend:
        backend.validate()
    return backend


def find_backend(store: object, name: object) -> Backend | None:
    """Return this process's backend for `store`, or None for memory. Opens no file or connection.

    `store=None` selects `$TTLIMIT_STORE`, or else the user's default SQLite file.
    """
    get_backend: Callable[[], Backend]
    if store is None and not (store := os.environ.get("TTLIMIT_STORE", "").strip()):
        get_backend = _get_default_backend
    elif isinstance(store, str):
        if store.strip().lower() == "memory://":
            return None
        get_backend = _select_backend_factory(store.strip())
    elif isinstance(store, os.PathLike):
        from .sql.sqlite import get_sqlite_backend

        get_backend = partial(get_sqlite_backend, os.fsdecode(store))
    elif isinstance(store, Backend):
        _validate_name(name)
        return store
    else:
        raise TypeError(
            f"store must be a URL, a Path or RedisStore(client), not a {type(store).__name__}"
        )
    _validate_name(name)
    return get_backend()


def _validate_name(name: object) -> None:
    if not isinstance(name, str) or not 0 < len(name) <= MAX_KEY_LENGTH:
        raise ValueError(
            f"a shared store needs name=, a str of 1 to {MAX_KEY_LENGTH:,} characters, not "
            f"{format_value(name)}: limiters of one class and name share a quota"
        )


def _get_default_backend() -> Backend:
    from .sql.sqlite import get_sqlite_backend

    backend = get_sqlite_backend(_get_default_database_path())
    backend.creates_directory, backend.error_hint = True, f"; {_DEFAULT_STORE_HINT}"
    return backend


def _get_default_database_path() -> str:
    state_directory = os.environ.get("XDG_STATE_HOME", "")
    if not os.path.isabs(state_directory):  # the XDG specification ignores a relative path
        state_directory = os.path.expanduser("~/.local/state")
    if not os.path.isabs(state_directory):
        raise StoreUnavailable(
            "cannot locate the default store: the user has no absolute home directory "
            f"(HOME={os.environ.get('HOME')!r}); {_DEFAULT_STORE_HINT}"
        )
    return os.path.join(state_directory, "ttlimit", "limits.db")


def _select_backend_factory(url: str) -> Callable[[], Backend]:
    if re.match(r"(?ai)sqlite:///", url):
        from .sql.sqlite import get_sqlite_backend, parse_sqlite_url

        return lambda: get_sqlite_backend(parse_sqlite_url(url))
    if re.match(
        r"(?ai)(unix|(redis|valkey)s?(\+(sentinel|cluster))?|(redis|valkey)\+unix)://", url
    ):
        from .redis import RedisStore

        return partial(RedisStore, url)
    if re.match(r"(?ai)postgres(ql)?(\+\w+)?://", url):  # SQLAlchemy's URLs name a driver
        from .sql.postgres import get_postgres_backend

        return partial(get_postgres_backend, url)
    redacted_url = re.sub(r"(?s)(:/*|\?).+", r"\1...", redact_credentials(url))
    raise ValueError(
        f"unknown store {redacted_url!r:.100}: use 'memory://', 'sqlite:///relative.db', "
        "'sqlite:////absolute.db', a pathlib.Path, 'redis://host' or 'postgresql://host/database'"
    )
