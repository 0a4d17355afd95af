"""Fails commands immediately after a timeout, so that each does not wait for its own."""

from time import monotonic

CIRCUIT_OPEN_SECONDS = 1.0


class CircuitBreaker:
    """Closed, open for `CIRCUIT_OPEN_SECONDS`, then half-open: one batch probes the store."""

    def __init__(self, timeout_seconds: float) -> None:
        self._timeout_seconds = timeout_seconds
        self._open_until_seconds = 0.0
        self.is_closed = True
        self.failure_message = ""

    @property
    def is_open(self) -> bool:
        return not self.is_closed and monotonic() < self._open_until_seconds

    def try_start_probe(self) -> bool:
        """If the circuit is half-open, reopen it for all other batches and return True."""
        if self.is_open:
            return False
        self._open_until_seconds = monotonic() + self._timeout_seconds + CIRCUIT_OPEN_SECONDS
        return True

    def record_success(self) -> None:
        self.is_closed = True

    def record_failure(self, message: str, elapsed_seconds: float) -> None:
        """Open the circuit, unless the failure was fast, like a refused connection."""
        self.failure_message = message
        self._open_until_seconds = monotonic() + CIRCUIT_OPEN_SECONDS
        self.is_closed = elapsed_seconds <= self._timeout_seconds / 2
