import os
import select
import subprocess
import sys

COMMAND = [sys.executable, "-m", "ttlimit"]

# Windows lacks these signals, and its `execv` exits with status 0 while the command still runs.
WINDOWS_SIMULATION = """
import os, runpy, signal
del signal.SIGPIPE, signal.SIGXFSZ
os.execv = lambda executable, argv: os._exit(0)
runpy.run_module("ttlimit", run_name="__main__")
"""


def run_ttlimit(arguments, *extra_arguments, **options):
    return subprocess.run(
        [*COMMAND, *arguments.split(), *extra_arguments], capture_output=True, **options
    )


def read_until(fd, expected, count=1):
    """Return the output from `fd` up to the read in which `expected` occurs `count` times."""
    output = b""
    while output.count(expected) < count:
        assert select.select([fd], [], [], 60)[0], f"no {expected!r} after {output!r}"
        chunk = os.read(fd, 999)
        assert chunk, f"no {expected!r} in {output!r}"
        output += chunk
    return output
