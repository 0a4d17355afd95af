"""The backend for one PostgreSQL database."""

from collections.abc import Iterator, Sequence
from functools import partial
from weakref import WeakValueDictionary

from ....runtime.fork import ProcessLocal
from ...remote.backend import Backend, PendingCommand
from ...remote.batcher import CommandBatcher
from ...remote.scan import ScanFilter, ScanPage
from .config import get_timeout_seconds, parse_postgres_url
from .queries import PostgresBatchExecutor
from .scan import PostgresScanner

_backends_by_url: "WeakValueDictionary[str, PostgresBackend]" = WeakValueDictionary()


class PostgresBackend(Backend):
    def __init__(self, url: str) -> None:
        super().__init__()
        self._url, self._options = url, parse_postgres_url(url)
        self.timeout_seconds = get_timeout_seconds(self._options)
        # One worker: a batch holds its keys' locks for a round trip, so a second would mostly wait.
        create_executor = partial(PostgresBatchExecutor, self, self._options)
        self._batcher = ProcessLocal(partial(CommandBatcher, self, create_executor))

    def __str__(self) -> str:
        host, port = self._options.get("host", "localhost"), self._options.get("port", 5432)
        return f"PostgreSQL at {host}:{port}/{self._options.get('dbname', '')}"

    def __reduce__(self) -> tuple[object, ...]:
        return get_postgres_backend, (self._url,)

    def send(self, pending: PendingCommand) -> None:
        self._batcher.get().send(pending)

    def send_from_thread(self, pending: PendingCommand) -> None:
        self._batcher.get().send_from_thread(pending)

    def get_records(self, storage_keys: Sequence[bytes]) -> Iterator[ScanPage]:
        return PostgresScanner(self, self._options).get_records(storage_keys)

    def scan(self, scan_filter: ScanFilter) -> Iterator[ScanPage]:
        return PostgresScanner(self, self._options).scan(scan_filter)


def get_postgres_backend(url: str) -> PostgresBackend:
    """Return this process's only backend for `url`."""
    return _backends_by_url.get(url) or _backends_by_url.setdefault(url, PostgresBackend(url))
