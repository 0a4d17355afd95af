"""The slot map of a Redis Cluster. redis-py's `RedisCluster` would need `COMMAND` in the ACL."""

import threading
from collections.abc import Sequence
from contextlib import closing
from time import monotonic
from typing import Any

from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot

from ...core.errors import StoreUnavailable, TransientStoreError
from ...runtime.fork import ProcessLocal
from ..remote.backend import Backend, PendingCommand
from ..remote.batcher import CommandBatcher, Connection
from .config import Address, RedisConfig
from .transport import ErrorReply, RedisTransport, is_transient_reply, make_socket_error

MAX_REDIRECTS = 5
SLOT_REFRESH_INTERVAL_SECONDS = 0.25


class ClusterRouter(Connection):
    """As a `Connection`, it refreshes the map and resends the commands whose slot was unknown."""

    def __init__(self, backend: Backend, config: RedisConfig) -> None:
        self._backend, self._config = backend, config
        self.masters: set[Address] = set()
        self._addresses_by_slot: list[Address | None] = [None] * REDIS_CLUSTER_HASH_SLOTS
        self._last_failure_seconds = dict.fromkeys(config.cluster_seeds, 0.0)  # of each known node
        self._next_refresh_seconds = 0.0
        self._refresh_lock = ProcessLocal(threading.Lock)
        self._refresh_batcher = ProcessLocal(lambda: CommandBatcher(backend, lambda: self))

    def find_address(self, pending: PendingCommand) -> Address | None:
        if pending.redirect and pending.redirect.address:
            return Address(*pending.redirect.address)
        return self._addresses_by_slot[key_slot(pending.storage_key)]

    def parse_redirect(self, message: str, current_address: Address) -> Address:
        """Return the target of a MOVED or ASK error from the node at `current_address`."""
        host, _, port = message.rpartition(" ")[2].rpartition(":")
        return self._resolve_endpoint(host, int(port), current_address)

    def _resolve_endpoint(self, host: str, port: int, current_address: Address) -> Address:
        """An empty `host` means the host of the node that sent the reply."""
        address = self._config.remap_address(Address(host or current_address.host, port))
        self._last_failure_seconds.setdefault(address, 0.0)
        return address

    def send_after_refresh(self, pending: PendingCommand) -> None:
        self._refresh_batcher.get().send(pending)

    def execute_batch(self, batch: Sequence[PendingCommand]) -> None:
        self.refresh_slots()
        for pending in batch:
            if self.find_address(pending):
                self._backend.send(pending)
            else:
                message = self._backend.format_error("no node serves the key's hash slot")
                pending.set_result(TransientStoreError(message))

    def close(self) -> None:
        """A refresh keeps no connection open."""

    def on_node_failure(self, address: Address | None) -> None:
        if address:
            self._last_failure_seconds[address] = monotonic()
        self.schedule_slot_refresh()

    def schedule_slot_refresh(self) -> None:
        """Refresh the map in a background thread. Until then, commands use the old map."""
        if monotonic() > self._next_refresh_seconds:
            self._next_refresh_seconds = monotonic() + SLOT_REFRESH_INTERVAL_SECONDS
            threading.Thread(target=self._try_refresh_slots, name="ttlimit", daemon=True).start()

    def _try_refresh_slots(self) -> None:
        lock = self._refresh_lock.get()
        if lock.acquire(blocking=False):
            try:
                self.refresh_slots()
            except StoreUnavailable:
                pass  # the next failure or redirect schedules another refresh
            finally:
                lock.release()

    def refresh_slots(self) -> None:
        """Read the map from the first node that replies, trying recently failed nodes last."""
        last_failure_seconds = self._last_failure_seconds.copy()
        for address in sorted(last_failure_seconds, key=last_failure_seconds.__getitem__):
            try:
                with closing(RedisTransport(self._config.resolve_options(address))) as transport:
                    return self._apply_slot_ranges(address, transport.execute("CLUSTER", "SLOTS"))
            except ErrorReply as error:
                if "cluster support disabled" in str(error):
                    raise StoreUnavailable(
                        "cluster mode is disabled on the server, so write redis:// in the URL"
                    ) from None
                if not is_transient_reply(str(error)):
                    raise StoreUnavailable(self._config.format_server_error(str(error))) from None
                failure: StoreUnavailable = TransientStoreError(error)
            except OSError as error:
                failure = make_socket_error(error, self._backend.timeout_seconds)
            self._last_failure_seconds[address] = monotonic()
        raise failure

    def _apply_slot_ranges(self, current_address: Address, slot_ranges: list[list[Any]]) -> None:
        masters = set()
        for min_slot, max_slot, (host, port, *_), *_ in slot_ranges:
            address = self._resolve_endpoint((host or b"").decode(), port, current_address)
            self._addresses_by_slot[min_slot : max_slot + 1] = [address] * (max_slot + 1 - min_slot)
            masters.add(address)
        self.masters = masters
