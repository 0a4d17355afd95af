"""Routes each command to the Redis node that owns its key, and handles error replies."""

import re
from asyncio import AbstractEventLoop
from collections.abc import Iterator, Sequence
from functools import partial
from weakref import WeakValueDictionary

from ...core.errors import StoreUnavailable, TransientStoreError
from ...runtime.events import WakeEvent
from ...runtime.fork import ProcessLocal
from ..remote.backend import (
    Backend,
    PendingCommand,
    Redirect,
    make_corrupt_record_error,
    make_format_error,
)
from ..remote.batcher import MAX_WORKERS, CommandBatcher
from ..remote.scan import ScanFilter, ScanPage
from .async_connection import AsyncConnection
from .cluster import MAX_REDIRECTS, ClusterRouter
from .config import Address, RedisClient, RedisConfig, read_client_config
from .connection import RedisConnection
from .scan import RedisScanner
from .transport import is_transient_reply
from .urls import parse_redis_url

_FORBIDDEN_COMMAND_PATTERN = re.compile(
    r"(?i)command (is not allowed|called) from (lua )?script|unknown command .time."
)

_stores_by_identity: dict[str, "RedisStore"] = {}


class RedisStore(Backend):
    """A store on the deployment that a redis-py client points at: one server, Sentinel or Cluster.

    It copies the client's addresses, credentials and TLS settings, and opens its own connections.
    """

    def __new__(cls, client: RedisClient | RedisConfig | str) -> "RedisStore":
        if isinstance(client, str):
            client = parse_redis_url(client)
        config = client if isinstance(client, RedisConfig) else read_client_config(client)
        identity = config.compute_identity()
        if (store := _stores_by_identity.get(identity)) is None:
            store = super().__new__(cls)
            store._initialize(config)
        return _stores_by_identity.setdefault(identity, store)

    def __init__(self, client: RedisClient | RedisConfig | str) -> None:
        """Stores with equal settings are one object, with one connection pool."""

    def _initialize(self, config: RedisConfig) -> None:
        super().__init__()
        self._config, self.timeout_seconds = config, config.options.timeout_seconds
        self._cluster = ClusterRouter(self, config) if config.cluster_seeds else None
        self._nodes: ProcessLocal[dict[Address | None, _RedisNode]] = ProcessLocal(dict)

    def __str__(self) -> str:
        return str(self._config)

    def __reduce__(self) -> tuple[object, ...]:
        return RedisStore, (self._config,)

    def send(self, pending: PendingCommand) -> None:
        if node := self._route_command(pending):
            node.batcher.send(pending)

    def send_from_thread(self, pending: PendingCommand) -> None:
        if node := self._route_command(pending):
            node.batcher.send_from_thread(pending)

    def send_from_task(self, pending: PendingCommand, event: WakeEvent) -> None:
        if node := self._route_command(pending):
            (node.get_async_connection(event.loop) or node.batcher).send(pending)

    def get_records(self, storage_keys: Sequence[bytes]) -> Iterator[ScanPage]:
        return RedisScanner(self, self._config, self._cluster).get_records(storage_keys)

    def scan(self, scan_filter: ScanFilter) -> Iterator[ScanPage]:
        return RedisScanner(self, self._config, self._cluster).scan(scan_filter)

    def _route_command(self, pending: PendingCommand) -> "_RedisNode | None":
        """Return the node for `pending`, or None after queueing it for a slot map refresh."""
        address = None  # the only master, outside a Cluster
        if self._cluster and not (address := self._cluster.find_address(pending)):
            self._cluster.send_after_refresh(pending)
            return None
        nodes = self._nodes.get()
        return nodes.get(address) or nodes.setdefault(address, self._create_node(address))

    def _create_node(self, address: Address | None) -> "_RedisNode":
        get_options = partial(self._config.resolve_options, address)
        on_error_reply = partial(self._handle_error_reply, address)
        create_connection = partial(RedisConnection, self, get_options, on_error_reply)
        on_failure = partial(self._cluster.on_node_failure, address) if self._cluster else None
        return _RedisNode(self, CommandBatcher(self, create_connection, MAX_WORKERS, on_failure))

    def _handle_error_reply(
        self, address: Address | None, pending: PendingCommand, message: str
    ) -> None:
        redirect = pending.redirect or Redirect()
        redirect = redirect._replace(attempt_count=redirect.attempt_count + 1)
        can_resend = redirect.attempt_count <= MAX_REDIRECTS
        error_code, _, _ = message.partition(" ")
        if can_resend and error_code == "NOSCRIPT":
            pending.redirect = redirect._replace(needs_script=True)
        elif can_resend and error_code in ("MOVED", "ASK") and self._cluster and address:
            self._cluster.schedule_slot_refresh()
            target = self._cluster.parse_redirect(message, address)
            pending.redirect = redirect._replace(address=target, is_asking=error_code == "ASK")
        else:
            pending.set_result(self._make_error(pending, message))
            return
        self.send(pending)

    def _make_error(self, pending: PendingCommand, message: str) -> StoreUnavailable:
        if "TTLIMIT_DAMAGED" in message:
            return make_corrupt_record_error(self, pending)
        if "TTLIMIT_TOO_NEW" in message:
            return make_format_error(self, pending)
        if "TTLIMIT_CLOCK_SKEW" in message:
            cause = "its clock and this machine's differ by more than a calendar rate's period"
        elif pending.time_us is None and _FORBIDDEN_COMMAND_PATTERN.search(message):
            cause = (
                f"it forbids TIME in scripts, so pass clock=time.time to the limiter ({message})"
            )
        else:
            cause = self._config.format_server_error(message)
        error_type = TransientStoreError if is_transient_reply(message) else StoreUnavailable
        return error_type(self.format_error(cause))


class _RedisNode:
    """One server: a batcher for threads, and a connection for each event loop that uses it."""

    def __init__(self, backend: Backend, batcher: CommandBatcher) -> None:
        self._backend, self.batcher = backend, batcher
        self._connections_by_loop_id: WeakValueDictionary[int, AsyncConnection] = (
            WeakValueDictionary()
        )

    def get_async_connection(self, loop: AbstractEventLoop | None) -> AsyncConnection | None:
        """Return None if the command must go through `batcher`, which can block to connect."""
        if loop is None or not self.batcher.circuit_breaker.is_closed:
            return None
        connection = self._connections_by_loop_id.get(id(loop))
        return connection if connection and connection.is_running else self._attach_to_loop(loop)

    def _attach_to_loop(self, loop: AbstractEventLoop) -> AsyncConnection | None:
        for reference in self._connections_by_loop_id.valuerefs():
            # A loop can be closed without `shutdown_asyncgens`.
            if (other := reference()) and other.loop.is_closed() and other.is_running:
                other.close()
        idle_connection = self.batcher.get_idle_connection()
        if not isinstance(idle_connection, RedisConnection):
            return None
        if idle_connection.is_usable():
            try:
                connection = AsyncConnection(loop, self._backend, self.batcher, idle_connection)
            except NotImplementedError:  # Windows' default loop has no `add_reader`
                pass
            else:
                self._connections_by_loop_id[id(loop)] = connection
                return connection
        self.batcher.release_connection(idle_connection)
        return None
