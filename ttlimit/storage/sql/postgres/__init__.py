"""The PostgreSQL backend: one table of records, timed by the database's clock."""

try:
    import psycopg  # noqa: F401
except ImportError as error:
    raise ImportError(
        "the PostgreSQL store needs psycopg 3 and libpq: install ttlimit with its extra, as in "
        f"pip install '.[postgres]' ({error})"
    ) from None

from .backend import get_postgres_backend

__all__ = ["get_postgres_backend"]
