"""Finds and runs the COMMAND of `ttlimit run`."""

import os
import signal
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from shutil import which

from .exit_codes import ExitCode, exit_with_error

IS_POSIX = hasattr(signal, "SIGPIPE")


def find_executable(name: str) -> str:
    executable = which(name)
    if executable is None:
        if os.path.dirname(name) and os.path.exists(name):
            exit_with_error(ExitCode.NOT_EXECUTABLE, f"cannot run {name!r}: not an executable file")
        exit_with_error(ExitCode.NOT_FOUND, f"cannot run {name!r}: command not found")
    return executable


def replace_process(executable: str, argv: list[str]) -> int:
    """Windows' `execv` does not wait for the new process, so there this returns its exit code."""
    with _report_start_error(argv):
        if IS_POSIX:
            for signal_number in _list_signals_ignored_by_python():
                signal.signal(signal_number, signal.SIG_DFL)
            os.execv(executable, argv)
        return _run_child_on_windows(executable, argv)


def run_child(executable: str, argv: list[str], permits: AbstractContextManager[object]) -> int:
    """Run a child process inside `with permits`. Return its exit code, or minus its signal.

    Call it before any thread starts.
    """
    if not IS_POSIX:
        with permits, _report_start_error(argv):
            return _run_child_on_windows(executable, argv)
    from .supervisor import Supervisor

    supervisor = Supervisor()
    with permits:
        with _report_start_error(argv):
            supervisor.start_child(executable, argv, _list_signals_ignored_by_python())
        return supervisor.wait_for_child()


def _list_signals_ignored_by_python() -> list[int]:
    """A new program would inherit SIG_IGN for these."""
    return [signal.SIGPIPE, signal.SIGXFSZ]


@contextmanager
def _report_start_error(argv: list[str]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        exit_with_error(ExitCode.NOT_EXECUTABLE, f"cannot run {argv[0]!r}: {error.strerror}")


def _run_child_on_windows(executable: str, argv: list[str]) -> int:
    import subprocess

    # The console sends Ctrl-C to the child too, which decides whether to exit. It would inherit
    # SIG_IGN, but it does not inherit a handler.
    signal.signal(signal.SIGINT, lambda signal_number, frame: None)
    return subprocess.call([executable, *argv[1:]])
