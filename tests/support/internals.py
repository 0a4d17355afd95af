"""The tests' only access to private names of ttlimit. A refactoring changes only this module."""

import gc
import os
import signal
import time

from ttlimit import Permit
from ttlimit.algorithms.sliding_log import pack_entries, pack_entry
from ttlimit.cli import main as run_cli_main
from ttlimit.clients.attempt import RequestAttempt
from ttlimit.clients.client_limit import ClientLimit, LimitOptions
from ttlimit.clients.tracker import MIN_EVICTION_SIZE as TRACKER_EVICTION_SIZE
from ttlimit.core import rate
from ttlimit.core.errors import TransientStoreError
from ttlimit.limiter import binding, wait_queue, waiter
from ttlimit.storage.commands import (
    Acquire,
    Adjust,
    AdjustMode,
    Dequeue,
    Pause,
    Peek,
    QueuePosition,
    ReadUsage,
    Renew,
    Reset,
    get_decision,
)
from ttlimit.storage.factory import find_backend
from ttlimit.storage.memory import table_set
from ttlimit.storage.remote import batcher, codec
from ttlimit.storage.remote.backend import PendingCommand
from ttlimit.storage.remote.record import PRIORITY_SPAN_US
from ttlimit.storage.remote.scan import PAGE_SIZE
from ttlimit.storage.sql import row_cache, sqlite
from ttlimit.storage.sql.batch import apply_commands
from ttlimit.storage.wrappers import rejection_cache
from ttlimit.web import keys
from ttlimit.web.keys import _log_untrusted_proxy_once, hash_key, normalize_ip_address
from ttlimit.web.routing import RoutePattern, RouteTrie, list_path_variants

__all__ = [
    "PAGE_SIZE",
    "TRACKER_EVICTION_SIZE",
    "Acquire",
    "Adjust",
    "AdjustMode",
    "Dequeue",
    "Pause",
    "Peek",
    "QueuePosition",
    "ReadUsage",
    "Renew",
    "RequestAttempt",
    "Reset",
    "RoutePattern",
    "RouteTrie",
    "get_decision",
    "hash_key",
    "list_path_variants",
    "normalize_ip_address",
    "run_cli_main",
]


def parse_rates(rate_spec):
    """Return the list of `Rate`s that a limiter's `rate` argument specifies."""
    return rate.parse_rates(rate_spec)


def get_queue_length(limiter, key=None):
    """Return the number of waiters on `key`, or 0 until the storage has rejected the head."""
    queue = limiter._binding.queues.get(key)
    return len(queue.waiters) if queue and queue.rejection is not None else 0


def is_queue_empty(limiter):
    """Return True if no wait queue of `limiter` holds a waiter."""
    return not any(queue.waiters or queue.admitted for queue in limiter._binding.queues.values())


def get_log_size_bytes(limiter):
    """Return the size of the sliding log of key None, for a single rate in memory."""
    [(_, table)] = limiter._binding.fast_path.algorithm_tables
    return len(pack_entries(table.get_state(None)))


def count_stored_keys(limiter):
    """Return the number of keys that have a state, for a single rate in memory."""
    [(_, table)] = limiter._binding.fast_path.algorithm_tables
    return len(table.list_keys())


def get_backing_cache(limiter):
    """Return the cachetools cache inside a `TTLLimiter`'s `LoadingCache`."""
    return limiter.cache._entries


class _NoOpLock:
    def acquire(self, *_):
        return True

    release = __enter__ = __exit__ = acquire


def disable_memory_lock(limiter):
    """Replace the lock that guards keyed calls in memory with one that excludes nothing."""
    limiter._binding.quota.storage.lock = _NoOpLock()


def _count_calls(monkeypatch, target, method_name):
    method, calls = getattr(target, method_name), []
    monkeypatch.setattr(target, method_name, lambda *args: calls.append(None) or method(*args))
    return calls.__len__


def count_memory_acquires(monkeypatch, limiter):
    """Return a function that gives the number of acquire commands that waiters have executed."""
    return _count_calls(monkeypatch, limiter._binding.waiting_fast_path, "consume")


def count_locked_acquires(monkeypatch, limiter):
    """Return a function that gives the number of a `TTLLimiter`'s unkeyed calls that locked."""
    return _count_calls(monkeypatch, limiter._binding.fast_path, "renew_batch")


def get_max_retry_seconds():
    """Return how long a waiter retries during a store outage."""
    return waiter.MAX_RETRY_DURATION_SECONDS


def set_max_retry_seconds(monkeypatch, seconds):
    monkeypatch.setattr(waiter, "MAX_RETRY_DURATION_SECONDS", seconds)


def set_stalled_task_timeout(monkeypatch, seconds):
    """Set how long a task on a blocked event loop may stay at the head of a wait queue."""
    monkeypatch.setattr(wait_queue, "STALLED_TASK_TIMEOUT_SECONDS", seconds)


def set_max_cached_bindings(monkeypatch, count):
    """Set how many rates a quota caches. It applies to limiters that are created afterwards."""
    monkeypatch.setattr(binding, "MAX_CACHED_BINDINGS", count)


def set_max_periods(monkeypatch, count):
    """Set how many periods may have usage at once in one memory storage."""
    monkeypatch.setattr(table_set, "MAX_PERIODS", count)


def set_rejection_cache_clock(monkeypatch, clock):
    """Make cached rejections expire by `clock`, which returns seconds."""
    monkeypatch.setattr(rejection_cache, "monotonic", clock)


def list_rate_sets(limiter):
    """Return the limiter's rate sets: for calls that do not wait, that wait, and that woke late."""
    bound = limiter._binding
    return [bound.rate_set, bound.waiting_rate_set, bound.catch_up_rate_set]


def build_migrated_adjustments(limiter, command):
    """Return the commands that adjust a reservation under the limiter's current rate."""
    return [update for _, _, update in reversed(binding.build_adjustments(limiter, None, command))]


class CommandRunner:
    """Executes commands on the key None of a Redis limiter that has its own `clock`."""

    def __init__(self, limiter):
        storage = limiter._binding.quota.storage
        self._storage = getattr(storage, "inner", storage)  # without lease renewal
        self.storage_key, self.kind = self._storage.prefix, self._storage.kind

    def _create_pending(self, command):
        return PendingCommand(self._storage, None, self.storage_key, command, False)

    def execute_in_python(self, command, record):
        """Return the result, and the record after the command."""
        batch, key = [self._create_pending(command)], self.storage_key
        [result], writes = apply_commands(self._storage.backend, batch, {key: record}, 0)
        return result, (writes[key].record or None) if writes else record

    def send_to_lua(self, command):
        """Return an object whose `result` is set once Redis has replied."""
        self._storage.backend.send_from_thread(pending := self._create_pending(command))
        return pending


MAX_WORKERS = batcher.MAX_WORKERS
MAX_BATCH_SIZE = batcher.MAX_BATCH_SIZE
RECORD_HEADER_SIZE = codec.HEADER.size


def is_transient(error):
    return isinstance(error, TransientStoreError)


def add_redis_py_tls_option(monkeypatch, option_name):
    """Simulate a redis-py release whose `SSLConnection` has another parameter."""
    from ttlimit.storage.redis import config

    monkeypatch.setattr(config, "TLS_OPTIONS", {*config.TLS_OPTIONS, option_name})


def close_sqlite_connection(path):
    find_backend(path, "any").close()


def get_sqlite_lock(path):
    """Return the lock that a batch holds during its transaction."""
    return find_backend(path, "any").lock


def replace_sqlite_transaction(monkeypatch, path, replacement):
    monkeypatch.setattr(find_backend(path, "any"), "_run_transaction", replacement)


def check_sqlite_file_on_every_call(monkeypatch):
    monkeypatch.setattr(sqlite, "FILE_CHECK_INTERVAL_SECONDS", 0)


def stop_process_inside_next_transaction():
    """Make this process send itself SIGSTOP between reading a row and writing it."""
    from ttlimit.storage.sql.postgres import queries

    apply_commands = sqlite.apply_commands

    def stop_and_apply_commands(*args):
        os.kill(os.getpid(), signal.SIGSTOP)
        return apply_commands(*args)

    sqlite.apply_commands = queries.apply_commands = stop_and_apply_commands
    row_cache.RowCache.prepare_swap = lambda *args: None


def drop_postgres_write_replies(monkeypatch, message):
    """Make each statement that writes a record succeed, and then raise a transient error."""
    from ttlimit.storage.sql.postgres.connection import PostgresConnection

    execute_sql = PostgresConnection.execute_sql

    def execute_and_drop_reply(connection, statements):
        result = execute_sql(connection, statements)
        if b"record = " in statements:
            raise TransientStoreError(message)
        return result

    monkeypatch.setattr(PostgresConnection, "execute_sql", execute_and_drop_reply)


def slow_down_sqlite_batches(monkeypatch, clock, seconds_per_batch):
    """Time the batcher by `clock`, which each SQLite batch advances."""
    apply_commands = sqlite.apply_commands

    def advance_and_apply_commands(*args):
        clock.advance(seconds_per_batch)
        return apply_commands(*args)

    monkeypatch.setattr(batcher, "monotonic", clock)
    monkeypatch.setattr(sqlite, "apply_commands", advance_and_apply_commands)


CLI_COMMANDS_MODULE = "ttlimit.cli.commands"
LISTING_MODULE = "ttlimit.storage.remote.listing"


def clear_proxy_warning():
    _log_untrusted_proxy_once.cache_clear()


def _list_key_states(limiter):
    limit = ClientLimit(limiter, LimitOptions(None, 1, None, None, 0, True, None))
    return list(limit.get_tracker()._states.values())


def count_waiting_for_server(limiter):
    return sum(state.queued_count for state in _list_key_states(limiter))


def count_in_flight(limiter):
    """Return the number of unreleased permits, plus the requests that are tracked as incomplete."""
    states = _list_key_states(limiter)
    permits = [each for each in gc.get_referrers(limiter) if isinstance(each, Permit)]
    counts = [state.in_flight_count + state.queued_count + state.reserved_count for state in states]
    return sum(permit.is_held for permit in permits) + sum(counts)


def encode_format_1_record(algorithm, now_us, period_us, expires_at_us, used_count):
    log = pack_entry(expires_at_us, used_count) if algorithm == "rolling" else b""
    state = codec.STATE_HEADER_V1.pack(period_us, expires_at_us, used_count, len(log)) + log
    return codec.HEADER_V1.pack(1, now_us, 0) + state


def reset_missing_address_log():
    """Make `client_ip` log its once-per-process error again."""
    keys._log_missing_address_once.cache_clear()


def set_system_clock(monkeypatch, clock):
    """Make the clock that advances during a suspend return `clock`, for limiters created later."""
    real_read_ns = time.clock_gettime_ns

    def read_ns(clock_id):
        return round(clock() * 10**9) if clock_id == time.CLOCK_BOOTTIME else real_read_ns(clock_id)

    monkeypatch.setattr(time, "clock_gettime_ns", read_ns)


def list_queue_priorities(record):
    """Return the priority of each queue entry of `record`, in the queue's order."""
    data = codec.decode_record(record, "counter")
    return [
        round((data.written_at_us - each.ticket) / PRIORITY_SPAN_US) for each in data.queue_entries
    ]


def rewrite_states(record, rewrite_state):
    """Replace each state's `(id, data)` with the result of `rewrite_state(id, data)`."""
    record_data, states = codec.decode_record(record, "counter"), {}
    for number, (expires_at_us, data) in record_data.states.items():
        number, data = rewrite_state(number, data)
        states[number] = expires_at_us, data
    return codec.encode_record(record_data._replace(states=states))


def count_composite_queues():
    return len(wait_queue.COMPOSITE_QUEUES)


def count_queue_entries(record):
    return len(codec.decode_record(record, "counter").queue_entries)
