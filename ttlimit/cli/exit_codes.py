"""The exit codes of the `ttlimit` command."""

import os
import signal
import sys
from enum import IntEnum
from typing import NoReturn

from ..core.errors import redact_credentials


class ExitCode(IntEnum):
    OK = 0
    REJECTED = 1
    USAGE = 2
    UNAVAILABLE = 69
    IO_ERROR = 74
    TIMED_OUT = 75
    NOT_EXECUTABLE = 126
    NOT_FOUND = 127


def exit_with_error(exit_code: ExitCode, message: object) -> NoReturn:
    """Print `message` to stderr as one line, without credentials, and exit."""
    print("ttlimit:", *redact_credentials(str(message)).splitlines(), file=sys.stderr)
    sys.exit(exit_code)


def exit_with_signal(signal_number: int) -> NoReturn:
    """Terminate by the signal, so that the parent sees it: a shell loop stops on SIGINT.

    Outside the main thread, the signal's disposition must already be SIG_DFL.
    """
    if signal.getsignal(signal_number) != signal.SIG_DFL:  # setting it for SIGKILL would raise
        signal.signal(signal_number, signal.SIG_DFL)
    if hasattr(signal, "pthread_sigmask"):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal_number])
    signal.raise_signal(signal_number)
    os._exit(128 + signal_number)  # a container's init process cannot signal itself
