import os
import pty
import signal
import subprocess
from contextlib import ExitStack, suppress
from subprocess import PIPE

import pytest

from tests.cli.helpers import COMMAND


@pytest.fixture
def open_terminal():
    """A function that returns the primary and secondary descriptors of a new pseudo-terminal."""
    with ExitStack() as stack:

        def open_terminal():
            fds = pty.openpty()
            for fd in fds:
                stack.callback(os.close, fd)
            return fds

        yield open_terminal


@pytest.fixture
def start_ttlimit(default_sigint_handler):
    """A function that starts the command in a new session, which is killed after the test."""

    def kill_session(process):
        if process.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

    with ExitStack() as stack:

        def start_ttlimit(arguments, *extra_arguments, prefix=(), **options):
            command = [*prefix, *COMMAND, *arguments.split(), *extra_arguments]
            options = {"stdin": PIPE, "stdout": PIPE, "stderr": PIPE, **options}
            process = subprocess.Popen(command, bufsize=0, start_new_session=True, **options)
            stack.enter_context(process)
            stack.callback(kill_session, process)
            return process

        yield start_ttlimit
