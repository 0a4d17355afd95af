"""The results of one run as Markdown tables. A ratio is the peer's time divided by ttlimit's."""

import platform
import sysconfig
from collections import defaultdict
from enum import Enum

from .harness import TTLIMIT_NAME


class Table(Enum):
    """The table headings, in output order."""

    WARM = "`TTLLimiter(100)` with window rollover and warm CPU caches"
    COLD = "`TTLLimiter(100)` with window rollover and cold CPU caches"
    TIGHT_LOOP = "`TTLLimiter` with no key, in a tight loop inside one window"
    TTL_KEYS = "`TTLLimiter` with keys, against each peer"
    KEYS = "`try_acquire` with keys, against the best Python peer"
    RATES = "Several rates, against the best Python peer"
    CALLS = "Other operations, against the best Python peer"
    WRAPPERS = "`TTLLimiter` against single-purpose libraries"
    FOOTPRINT = "Memory and latency with 1,000,000 keys"
    STARTUP = "Startup"
    WAITING = "Waiting"
    SCRIPTS = "`all_of` and `ttlimit pipe`"
    CLIENTS = "HTTP clients: rejected requests and quota utilization"
    CLIENT_POOL = "A stalled connection pool at 5/s: requests rejected, of 30"
    CLIENT_BACKOFF = "An unpublished limit of 12/s: share of requests rejected, and utilization"
    CLIENT_LLM_BATCH = "A streamed LLM batch on 3 processes: 429s, and utilization"
    CLIENT_EMPTY_BUCKET = "An emptied token bucket: 429s after the first, and share of the refill"
    CLIENT_OVERHEAD = "HTTP clients: overhead per request, without waiting"
    REDIS = "Redis, against the best peer"
    SQL = "SQLite and PostgreSQL, against pyrate-limiter"
    REDIS_WAITING = "Waiting on Redis: rate utilization"
    REDIS_ALL_OF = "`all_of` on Redis, 3 processes, 5 ms round trip: share of the lower rate"
    REDIS_CONTENTION = "Contention on one Redis key at 100/s"
    SLOTS = "An uncontended `ConcurrencyLimiter` in memory"
    SHARED_SLOTS = "Concurrency limits and priorities on shared stores"
    FEATURE_COST = "Time with a feature, against a plain fixed window; lower is better"
    STORES = "Scaling of shared stores"
    WEB = "Web"
    DRF_ADMITTED = "DRF on 2 workers and Redis: requests admitted, of 200 at a limit of 50"
    DRF_OVERHEAD = "DRF: overhead per request, against `UserRateThrottle` with 100 in its window"
    DRF_EXPORTS = "DRF on 2 workers and Redis: 20 streamed exports at a limit of 3"


def format_duration(seconds):
    for unit, unit_seconds in [("ns", 1e-9), ("µs", 1e-6), ("ms", 1e-3)]:
        if seconds < 999.5 * unit_seconds:
            return f"{seconds / unit_seconds:.3g} {unit}"
    return f"{seconds:.3g} s"


def format_factor(ttlimit_seconds, peer_seconds):
    speedup = peer_seconds / ttlimit_seconds
    decimals = 2 if speedup < 2 else 1 if speedup < 10 else 0
    return f"{speedup:.{decimals}f}×"


def format_ratio(ttlimit_seconds, peer_seconds):
    return f"{format_factor(ttlimit_seconds, peer_seconds)} ({format_duration(ttlimit_seconds)})"


def describe_interpreter():
    build = " free-threaded" if sysconfig.get_config_var("Py_GIL_DISABLED") else ""
    return f"{platform.python_implementation()} {platform.python_version()}{build}"


class Report:
    def __init__(self):
        self._cells = defaultdict(lambda: defaultdict(dict))  # text by table, row and column
        self.durations = {}
        """Each competitor's seconds per call, by (table, row), from `add_comparison_row`."""

    def add_cell(self, table, row, text, column="Result"):
        self._cells[table][row][column] = text

    def add_comparison_row(self, table, row, durations):
        """Add a row with ttlimit's time and one ratio column per peer."""
        self.durations[table, row] = durations
        self.add_cell(table, row, format_duration(durations[TTLIMIT_NAME]), TTLIMIT_NAME)
        for name, peer_seconds in _get_peer_durations(durations).items():
            self.add_cell(
                table, row, format_factor(durations[TTLIMIT_NAME], peer_seconds), f"against {name}"
            )

    def add_best_peer_cell(self, table, row, column, durations):
        """Add a cell with the ratio to the fastest peer, ttlimit's time and that peer's name."""
        text = format_duration(durations[TTLIMIT_NAME])
        if peer_durations := _get_peer_durations(durations):
            best_peer = min(peer_durations, key=peer_durations.get)
            text = f"{format_ratio(durations[TTLIMIT_NAME], peer_durations[best_peer])} {best_peer}"
        self.add_cell(table, row, text, column)

    def render_markdown(self):
        preface = (
            f"{describe_interpreter()}. A ratio is the peer's time divided by ttlimit's, "
            "so above 1× ttlimit is faster.\nTimes are ttlimit's. "
            "A time without a ratio means that no peer supports the operation.\n"
        )
        tables = [
            _render_table(table, self._cells[table]) for table in Table if table in self._cells
        ]
        return "\n".join([preface, *tables])


def _get_peer_durations(durations):
    return {name: seconds for name, seconds in durations.items() if name != TTLIMIT_NAME}


def _render_table(table, rows):
    columns = list(dict.fromkeys(column for cells in rows.values() for column in cells))
    lines = [["Case", *columns], ["---"] * (1 + len(columns))]
    lines += [[row, *(cells.get(column, "") for column in columns)] for row, cells in rows.items()]
    return f"### {table.value}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)
