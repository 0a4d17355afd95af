"""Reports waits on stderr: the library's warnings and, on a terminal, a countdown."""

import logging
import math
import os
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress

from .. import StoreUnavailable
from .requests import Request, select_longest_wait

COUNTDOWN_INTERVAL_SECONDS = 1
ERASE_LINE = "\r\033[K"


class WaitReporter(logging.Handler):
    """Handles the library's log records, and shows a countdown from `start` until `stop`.

    The countdown peeks from its own thread, so the caller waits in one uninterrupted call, and
    keeps its position in the wait queue. The handler's lock serializes all output.
    """

    lock: threading.RLock

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._requests: Sequence[Request] = ()
        self._started_at_seconds = math.inf
        self._is_countdown_visible = False
        self._last_warning: list[object] = []
        logging.getLogger("ttlimit").addHandler(self)
        if os.isatty(2):
            threading.Thread(target=self._update_countdown, daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        """Skip a warning that differs from the last only in seconds: `pipe` waits repeatedly."""
        text_arguments = [str(each) for each in record.args or () if not isinstance(each, float)]
        if (warning := [record.msg, *text_arguments]) != self._last_warning:
            self._last_warning = warning
            self._erase_countdown()
            _write_stderr(f"ttlimit: {record.getMessage()}\n")

    def start(self, requests: Sequence[Request]) -> None:
        self._requests, self._started_at_seconds = requests, time.monotonic()

    def stop(self) -> None:
        with self.lock:
            self._started_at_seconds = math.inf
            self._erase_countdown()

    def _erase_countdown(self) -> None:
        if self._is_countdown_visible:
            self._is_countdown_visible = False
            _write_stderr(ERASE_LINE)

    def _update_countdown(self) -> None:
        while True:
            time.sleep(COUNTDOWN_INTERVAL_SECONDS)
            started_at_seconds = self._started_at_seconds
            if time.monotonic() - started_at_seconds < COUNTDOWN_INTERVAL_SECONDS / 2:
                continue
            text = _format_wait(self._requests)
            with self.lock:
                if self._started_at_seconds == started_at_seconds:
                    self._erase_countdown()
                    self._is_countdown_visible = True
                    _write_stderr(f"ttlimit: waiting {text}")


def _format_wait(requests: Sequence[Request]) -> str:
    """A peek does not count the calls ahead in the wait queue, so its delay is a minimum."""
    try:
        decision = select_longest_wait(map(Request.peek, requests))
    except StoreUnavailable:
        return "for the store"
    if decision.allowed or decision.retry_after == math.inf:
        return "in the queue"
    if decision.reason == "concurrency":
        return f"for a slot ({decision.limit - decision.remaining} of {decision.limit} held)"
    return f"{math.ceil(decision.retry_after)} s or more ({decision.reason})"


def _write_stderr(text: str) -> None:
    """Bypass `sys.stderr`, whose lock a daemon thread must not hold at exit."""
    if sys.stderr:
        with suppress(OSError):
            os.write(2, text.encode(sys.stderr.encoding, "backslashreplace"))
