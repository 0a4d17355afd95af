"""Reads pages of records on dedicated connections, without any long-running command."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ...core.errors import StoreUnavailable
from ...core.period import US_PER_SECOND
from ..remote.backend import Backend
from ..remote.keys import NAMESPACE
from ..remote.scan import PAGE_SIZE, ScanFilter, ScanPage
from .cluster import MAX_REDIRECTS, ClusterRouter
from .config import Address, RedisConfig
from .transport import ErrorReply, RedisTransport, make_socket_error


class RedisScanner:
    """Outside a Cluster, the address of the only master is None."""

    def __init__(
        self, backend: Backend, config: RedisConfig, cluster: ClusterRouter | None
    ) -> None:
        self._backend, self._config, self._cluster = backend, config, cluster
        self._transports: dict[Address | None, RedisTransport] = {}

    def get_records(self, storage_keys: Sequence[bytes]) -> Iterator[ScanPage]:
        with self._manage_connections(is_scanning=False):
            yield self._read_page(self._list_masters()[0], storage_keys)  # follows redirects

    def scan(self, scan_filter: ScanFilter) -> Iterator[ScanPage]:
        with self._manage_connections(is_scanning=True):
            for address in self._list_masters():
                for scanned_keys in _scan_namespace(self._get_transport(address)):
                    if storage_keys := list(filter(scan_filter.matches, scanned_keys)):
                        yield self._read_page(address, storage_keys)

    @contextmanager
    def _manage_connections(self, is_scanning: bool) -> Iterator[None]:
        """Convert errors to `StoreUnavailable`, and close the connections on exit."""
        cause: object
        try:
            yield
            return
        except ErrorReply as error:
            cause = self._config.format_server_error(str(error), is_scanning)
        except OSError as error:
            cause = make_socket_error(error, self._backend.timeout_seconds)
        except StoreUnavailable as error:
            cause = error
        finally:
            for transport in self._transports.values():
                transport.close()
        raise StoreUnavailable(self._backend.format_error(cause)) from None

    def _list_masters(self) -> Sequence[Address | None]:
        if not self._cluster:
            return [None]
        self._cluster.refresh_slots()
        if not self._cluster.masters:
            raise StoreUnavailable("no node serves a hash slot")
        return sorted(self._cluster.masters)

    def _get_transport(self, address: Address | None) -> RedisTransport:
        if address not in self._transports:
            self._transports[address] = RedisTransport(self._config.resolve_options(address))
        return self._transports[address]

    def _read_page(self, address: Address | None, storage_keys: Sequence[bytes]) -> ScanPage:
        transport = self._get_transport(address)
        commands = [[b"GET", key] for key in storage_keys]
        *replies, time_reply = transport.execute_pipeline([*commands, [b"TIME"]])
        if isinstance(time_reply, ErrorReply):
            raise time_reply
        records = {}
        for key, reply in zip(storage_keys, replies):
            if (record := self._resolve_reply(address, key, reply)) is not None:
                records[key] = record
        seconds, microseconds = map(int, time_reply)
        return ScanPage(seconds * US_PER_SECOND + microseconds, records)

    def _resolve_reply(
        self, address: Address | None, storage_key: bytes, reply: bytes | ErrorReply | None
    ) -> bytes | None:
        """Return the record from the reply to GET, following redirects."""
        for _ in range(MAX_REDIRECTS + 1):
            if not isinstance(reply, ErrorReply):
                return reply
            error, message = reply, str(reply)
            if message.startswith("WRONGTYPE"):
                return b""  # decodes as a corrupt record
            if not (self._cluster and address and message.startswith(("MOVED", "ASK"))):
                break
            address = self._cluster.parse_redirect(message, address)
            transport = self._get_transport(address)
            _, reply = transport.execute_pipeline([["ASKING"], ["GET", storage_key]])
        raise error


def _scan_namespace(transport: RedisTransport) -> Iterator[list[bytes]]:
    """The pattern contains no name or key, so their glob characters need no escaping."""
    cursor = b"0"
    while True:
        cursor, keys = transport.execute(
            "SCAN", cursor, "MATCH", NAMESPACE + b"*", "COUNT", PAGE_SIZE
        )
        yield keys
        if cursor == b"0":
            return
