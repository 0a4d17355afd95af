"""Parses and validates the command line."""

import argparse
from typing import NoReturn

from ..core.period import parse_timeout_us
from ..core.validation import validate_integer, validate_key_and_cost
from .exit_codes import ExitCode, exit_with_error

CONCURRENCY_KIND = "concurrency"
LIMITER_CLASS_NAMES = {
    "rolling": "RollingLimiter",
    "paced": "PacedLimiter",
    "ttl": "TTLLimiter",
    "counter": "CounterLimiter",
    CONCURRENCY_KIND: "ConcurrencyLimiter",
}
RATE_ALGORITHMS = LIMITER_CLASS_NAMES.keys() - {CONCURRENCY_KIND}
_QUOTA_OPTIONS = {"name", "key", "algorithm", "store"}
_CALL_OPTIONS = _QUOTA_OPTIONS | {"cost", "burst"}
_WAIT_OPTIONS = _CALL_OPTIONS | {"timeout", "margin", "priority"}
OPTIONS_BY_ACTION = {
    "run": _WAIT_OPTIONS | {"concurrency", "lease_timeout"},
    "wait": _WAIT_OPTIONS,
    "try": _CALL_OPTIONS,
    "pipe": _WAIT_OPTIONS,
    "status": _CALL_OPTIONS | {"concurrency", "json"},
    "list": _QUOTA_OPTIONS | {"json", "top"},
    "reset": _QUOTA_OPTIONS | {"all_keys", "all_names"},
    "pause": _QUOTA_OPTIONS,
}
_REQUIRED_OPTIONS = [("all_keys", "name"), ("all_names", "key"), ("lease_timeout", "concurrency")]
_CONFLICTING_OPTIONS = [("all_keys", "key"), ("all_names", "name")]
_RATE_OPTIONS = {"algorithm", "burst", "margin"}

EXAMPLES = """\
examples:
  ttlimit run 10/s --name api -- curl ...   wait for a permit, then run the command
  ttlimit run --concurrency 4 --name jobs -- make
                                            run at most 4 such commands at once
  ttlimit wait 10/s --name api              wait for a permit, then exit 0
  ttlimit try 1/h --name alert              exit 0 if allowed, 1 if rejected
  seq 1000 | ttlimit pipe 50/s              copy lines at that rate
  ttlimit pipe 1MB/s < big.tar              copy bytes at that rate
  ttlimit status 10/s --name api --json     show the remaining permits; acquire none
  ttlimit list --top 10                     show the 10 quotas with the highest usage
  ttlimit pause 10m --name api              reject or delay every call for 10 minutes
  ttlimit reset --name api                  clear a quota's usage and pause
  ttlimit reset --name login --key alice    unblock a client

exit status: 2 usage error, 69 store unavailable, 75 timed out; otherwise, for run,
the status of the command
"""


class Arguments(argparse.Namespace):
    action: str
    rate: str
    """None for `list`, unused by `pause`, and optional for `reset` and with `concurrency`."""
    duration: str
    """Only for `pause`."""
    name: str
    """Optional for `pipe`, `list` and `reset`."""
    key: str | None
    cost: int
    has_explicit_cost: bool
    timeout: float | None
    priority: int
    concurrency: int | None
    lease_timeout: str | None
    margin: float | None
    burst: int | str | None
    algorithm: str | None
    store: str | None
    json: bool | None
    top: int | None
    all_keys: bool | None
    all_names: bool | None
    command: list[str]


class _ArgumentParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        exit_with_error(ExitCode.USAGE, f"{message} (see ttlimit --help)")


def _parse_burst(text: str) -> int | str:
    if text.lower() == "full":
        return "full"
    try:
        return int(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"must be an integer or 'full', got {text!r}") from None


def _create_parser() -> _ArgumentParser:
    parser = _ArgumentParser(
        prog="ttlimit",
        usage=f"ttlimit {{{','.join(OPTIONS_BY_ACTION)}}} [RATE] [options] [-- COMMAND ...]",
        description="Share a rate limit between commands, scripts and machines.",
        epilog=EXAMPLES,
        formatter_class=lambda prog: argparse.RawDescriptionHelpFormatter(prog, width=88),
    )
    add_argument = parser.add_argument
    add_argument("action", type=str.lower, choices=OPTIONS_BY_ACTION)
    add_argument(
        "rate",
        metavar="RATE",
        nargs="?",
        help="such as 10/s, '10/s; 500/min' or '2500/day in Europe/Paris'; "
        "not needed for list and reset; "
        "for pause, a DURATION such as 90, 1h30m or 2030-01-31T09:00Z",
    )
    add_argument("--name", help="calls with the same name and algorithm share a quota")
    add_argument("--key", help="a separate quota within the name, such as a host or a user")
    add_argument("--cost", type=int, help="permits for each call or line (default: 1)")
    add_argument("--timeout", type=float, metavar="SECONDS", help="maximum wait for a permit")
    add_argument(
        "--priority",
        type=int,
        metavar="N",
        help="from -9 to 9; a higher one goes first (default: 0)",
    )
    add_argument(
        "--concurrency", type=int, metavar="N", help="maximum commands at once; RATE is optional"
    )
    add_argument(
        "--lease-timeout",
        metavar="DURATION",
        help="time until the slot of a killed ttlimit process is free (default: 30)",
    )
    add_argument(
        "--margin",
        type=float,
        metavar="SECONDS",
        help="time that a permit counts beyond the period",
    )
    add_argument(
        "--burst",
        type=_parse_burst,
        metavar="N",
        help="token bucket capacity, or 'full' for the whole limit; implies --algorithm paced",
    )
    add_argument(
        "--algorithm",
        type=str.lower,
        choices=LIMITER_CLASS_NAMES,
        help="default: rolling, or paced for bytes; status reads it from the store; "
        "list, reset and pause cover all",
    )
    add_argument(
        "--store",
        metavar="URL",
        help="sqlite:///file.db or redis://host (default: $TTLIMIT_STORE, or a per-user file)",
    )
    add_argument("--top", type=int, metavar="N", help="list the N quotas with the highest usage")
    for flag, help_text in [
        ("--json", "print JSON"),
        ("--all-keys", "reset every key of --name"),
        ("--all-names", "reset --key under every name"),
    ]:
        add_argument(flag, action="store_const", const=True, help=help_text)
    return parser


def _validate_positionals(parser: _ArgumentParser, args: Arguments) -> None:
    if args.action == "run" and not args.command:
        parser.error("run requires a COMMAND after --")
    if args.action != "run" and args.command:
        parser.error(f"{args.action} does not accept a COMMAND after --; only run does")
    if args.action == "list":
        if args.rate is not None:
            parser.error(
                f"list does not accept a RATE, got {args.rate!r}: filter with --name or --key"
            )
    elif args.action == "pause":
        if args.duration is None:
            parser.error("pause requires a DURATION, such as 90 or 1h30m")
    elif args.rate is None and args.concurrency is None and args.action != "reset":
        alternative = ", or --concurrency" * ("concurrency" in OPTIONS_BY_ACTION[args.action])
        parser.error(f"{args.action} requires a RATE, such as 10/s{alternative}")


def _format_flag(option: str) -> str:
    return "--" + option.replace("_", "-")


def _validate_options(parser: _ArgumentParser, args: Arguments) -> None:
    """Reject each option that would be ignored."""
    all_options = set().union(*OPTIONS_BY_ACTION.values())
    given_options = {option for option in all_options if getattr(args, option) is not None}
    for option in sorted(given_options - OPTIONS_BY_ACTION[args.action]):
        parser.error(f"{args.action} does not accept {_format_flag(option)}")
    for option, required_option in _REQUIRED_OPTIONS:
        if option in given_options and required_option not in given_options:
            parser.error(f"{_format_flag(option)} requires {_format_flag(required_option)}")
    for option, other_option in _CONFLICTING_OPTIONS:
        if {option, other_option} <= given_options:
            parser.error(f"{_format_flag(option)} conflicts with {_format_flag(other_option)}")
    if args.algorithm == CONCURRENCY_KIND and args.action not in ("list", "reset", "pause"):
        parser.error(
            "--algorithm concurrency is for list, reset and pause; "
            "run and status take --concurrency N"
        )
    if args.rate is None and args.concurrency is not None:
        for option in sorted(given_options & _RATE_OPTIONS):
            parser.error(f"{_format_flag(option)} requires a RATE")
    if args.burst is not None and args.algorithm not in (None, "paced"):
        parser.error(f"--burst requires --algorithm paced, got {args.algorithm}")


def _validate_missing_name(parser: _ArgumentParser, args: Arguments) -> None:
    if args.action == "reset":
        if args.key is None:
            parser.error("reset requires --name, or --key with --all-names")
    elif args.action == "pipe":
        if args.store is not None:
            parser.error("--store requires --name, which identifies the shared quota")
    elif args.action != "list":
        parser.error(f"{args.action} requires --name, which identifies the shared quota")


def parse_arguments(argv: list[str]) -> Arguments:
    parser = _create_parser()
    separator_index = argv.index("--") if "--" in argv else len(argv)
    args, unrecognized = parser.parse_known_intermixed_args(argv[:separator_index], Arguments())
    if unrecognized:
        hint = "" if unrecognized[0].startswith("-") else "quote a RATE that has spaces, and "
        parser.error(
            f"unrecognized arguments {' '.join(unrecognized)!r}: {hint}put a COMMAND after --"
        )
    args.command = argv[separator_index + 1 :]
    if args.action == "pause":
        args.duration = args.rate
    _validate_positionals(parser, args)
    _validate_options(parser, args)
    if args.name is None:
        _validate_missing_name(parser, args)
    if args.burst is not None:
        args.algorithm = "paced"
    args.store, args.priority = args.store or None, args.priority or 0
    args.has_explicit_cost = args.cost is not None
    args.cost = args.cost if args.has_explicit_cost else 1
    try:
        validate_key_and_cost(args.key, args.cost)
        parse_timeout_us(args.timeout)
        validate_integer(args.priority, "--priority", -9, 9)
        if args.top is not None:
            validate_integer(args.top, "--top", 1)
    except ValueError as error:
        exit_with_error(ExitCode.USAGE, error)
    return args
