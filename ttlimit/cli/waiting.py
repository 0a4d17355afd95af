"""The actions that wait for permits: `wait`, `run` and `pipe`."""

from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedReader

from .. import all_of
from ..core.rate import has_byte_unit, parse_rates
from .arguments import Arguments
from .limiters import create_rate_limiter
from .progress import WaitReporter
from .requests import Request, create_requests

MAX_CHUNK_SIZE = 2**18
CHUNKS_PER_SECOND = 50


def _acquire_permits(args: Arguments, reporter: WaitReporter, request: Request) -> None:
    reporter.start([request])
    try:
        request.limiter.acquire(
            request.key, request.cost, timeout=args.timeout, priority=args.priority
        )
    finally:
        reporter.stop()


@contextmanager
def _hold_permits(args: Arguments) -> Iterator[None]:
    """Wait for the permits of a command, and hold any slots until the block ends."""
    options = {}
    if (
        args.rate is not None
        and args.algorithm in (None, "rolling")
        and not has_byte_unit(args.rate)
    ):
        # The default margin also covers the variable start-up time of the command that follows.
        min_period_seconds = min(rate.per for rate in parse_rates(args.rate))
        options["margin"] = min(min_period_seconds / 4, 1)
    requests, reporter = create_requests(args, **options), WaitReporter()
    permits = [limiter.limit(key, cost) for limiter, key, cost in requests]
    reporter.start(requests)
    try:
        with all_of(*permits, timeout=args.timeout, priority=args.priority):
            reporter.stop()
            yield
    finally:
        reporter.stop()


def run_wait_command(args: Arguments) -> None:
    with _hold_permits(args):
        pass


def run_external_command(args: Arguments) -> int:
    from .process import find_executable, replace_process, run_child

    executable = find_executable(args.command[0])  # first, so that a mistyped name costs no permit
    if args.concurrency is not None:
        return run_child(executable, args.command, _hold_permits(args))
    run_wait_command(args)
    return replace_process(executable, args.command)


def run_pipe_command(args: Arguments) -> None:
    throttle_input = _throttle_bytes if has_byte_unit(args.rate) else _throttle_lines
    with open(0, "rb", closefd=False) as source, open(1, "wb", closefd=False) as output:
        for chunk in throttle_input(args, source):
            output.write(chunk)
            output.flush()


def _throttle_lines(args: Arguments, source: BufferedReader) -> Iterator[bytes]:
    """Acquire permits at the start of each line. A long line is yielded in several chunks."""
    request = Request(create_rate_limiter(args), args.key, args.cost)
    reporter, is_line_start = WaitReporter(), True
    while chunk := source.readline(MAX_CHUNK_SIZE):
        if is_line_start:
            _acquire_permits(args, reporter, request)
        is_line_start = chunk.endswith(b"\n")
        yield chunk


def _throttle_bytes(args: Arguments, source: BufferedReader) -> Iterator[bytes]:
    if args.has_explicit_cost:
        raise ValueError(
            f"--cost {args.cost} is not allowed with the byte rate {args.rate!r}: each byte costs 1"
        )
    rates = parse_rates(args.rate)
    max_size = min(
        rate.limit / (1 if rate.calendar else max(rate.per * CHUNKS_PER_SECOND, 1))
        for rate in rates
    )
    if isinstance(args.burst, int):
        max_size = min(max_size, args.burst)
    chunk_size = int(min(max(max_size, 1), MAX_CHUNK_SIZE))
    options = {}
    if args.algorithm in (None, "paced"):
        options["burst"] = 2 * chunk_size  # compensates for a slow read or write
    elif args.algorithm == "rolling":
        options["margin"] = 0  # there is no network jitter to allow for
    limiter, reporter = create_rate_limiter(args, **options), WaitReporter()
    while chunk := source.read1(chunk_size):
        _acquire_permits(args, reporter, Request(limiter, args.key, len(chunk)))
        yield chunk
