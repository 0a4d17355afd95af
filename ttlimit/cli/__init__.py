"""The `ttlimit` command."""

import math
import os
import signal
import sys

from .. import RateLimitExceeded, StoreUnavailable
from .arguments import parse_arguments
from .commands import COMMANDS
from .exit_codes import ExitCode, exit_with_error, exit_with_signal


def main(argv: list[str] | None = None) -> int:
    args = parse_arguments(sys.argv[1:] if argv is None else argv)
    try:
        exit_code = COMMANDS[args.action](args) or ExitCode.OK
        return exit_code if exit_code >= 0 else exit_with_signal(-exit_code)
    except RateLimitExceeded as error:
        exceeds_limit = error.decision.retry_after == math.inf
        exit_with_error(ExitCode.USAGE if exceeds_limit else ExitCode.TIMED_OUT, error)
    except (StoreUnavailable, ImportError) as error:
        exit_with_error(ExitCode.UNAVAILABLE, error)
    except ValueError as error:
        exit_with_error(ExitCode.USAGE, error)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or flushing stdout at exit would fail again
        if not isinstance(error, BrokenPipeError):  # the reader may close the pipe at any time
            exit_with_error(ExitCode.IO_ERROR, error)
    except KeyboardInterrupt:
        exit_with_signal(signal.SIGINT)
    return ExitCode.OK
