"""Runs a POSIX child process whose signals and file descriptors behave as they do after `exec`."""

import os
import resource
import signal
import sys
import threading
from collections.abc import Iterable
from contextlib import suppress

from .exit_codes import exit_with_signal

FORWARDED_SIGNALS = {
    signal.SIGALRM,
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGPIPE,
    signal.SIGQUIT,
    signal.SIGTERM,
    signal.SIGUSR1,
    signal.SIGUSR2,
}
KEYBOARD_SIGNALS = {signal.SIGINT, signal.SIGQUIT}
LINUX_SI_KERNEL = 0x80
"""The `si_code` of a signal from a terminal, as opposed to one from `kill`."""


class Supervisor:
    """Receives signals in one thread, since a handler cannot tell who sent a signal.

    Every other thread must block them, so create it before any other thread starts. Until the
    child starts, a signal has its usual effect on this process.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._child_pid = 0
        self._has_child_exited = False
        self._inherited_fds = _list_inheritable_fds()
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # an inherited SIG_IGN discards the status
        self._inherited_mask = signal.pthread_sigmask(signal.SIG_BLOCK, FORWARDED_SIGNALS)
        threading.Thread(target=self._forward_signals, daemon=True).start()

    def start_child(self, executable: str, argv: list[str], default_signals: Iterable[int]) -> None:
        """In the child, `default_signals` have the disposition SIG_DFL."""
        with self._lock:
            self._child_pid = os.posix_spawn(
                executable,
                argv,
                os.environ,
                setsigmask=self._inherited_mask,
                setsigdef=default_signals,
            )

    def wait_for_child(self) -> int:
        """Return the child's exit code, or minus the signal that killed it."""
        # A pipe's other end must see it close when the child closes it. Warnings need stderr.
        with open(os.devnull, "r+b", buffering=0) as null_device:
            for fd in self._inherited_fds - {2}:
                os.dup2(null_device.fileno(), fd)
        _, wait_status = os.waitpid(self._child_pid, 0)
        self._has_child_exited = True
        # Exiting with the child's signal must not overwrite its core dump.
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        return os.waitstatus_to_exitcode(wait_status)

    def _forward_signals(self) -> None:
        while True:
            signal_number, is_from_keyboard = _wait_for_signal()
            had_child = self._child_pid != 0
            with self._lock, suppress(ProcessLookupError, PermissionError):
                if not self._child_pid:
                    if signal.getsignal(signal_number) != signal.SIG_IGN:  # as under `nohup`
                        exit_with_signal(signal_number)
                elif not self._has_child_exited:
                    # A terminal signals its whole foreground process group.
                    is_in_group = had_child and os.getpgid(self._child_pid) == os.getpgrp()
                    if not (is_from_keyboard and is_in_group):
                        os.kill(self._child_pid, signal_number)


def _wait_for_signal() -> tuple[int, bool]:
    """Return its number, and whether a key sent it. That is an assumption except on Linux."""
    if sys.platform == "linux":
        info = signal.sigwaitinfo(FORWARDED_SIGNALS)
        return info.si_signo, info.si_signo in KEYBOARD_SIGNALS and info.si_code == LINUX_SI_KERNEL
    signal_number = signal.sigwait(FORWARDED_SIGNALS)
    return signal_number, signal_number in KEYBOARD_SIGNALS


def _list_inheritable_fds() -> set[int]:
    fds = {0, 1, 2}
    with suppress(OSError):
        fds.update(map(int, os.listdir("/dev/fd")))
    return set(filter(_is_inheritable, fds))


def _is_inheritable(fd: int) -> bool:
    try:
        return os.get_inheritable(fd)
    except OSError:  # it is closed
        return False
