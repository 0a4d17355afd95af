"""The function of each action. It returns an exit code, minus a signal, or None for success."""

from collections.abc import Callable
from importlib import import_module

from .arguments import Arguments
from .exit_codes import ExitCode
from .limiters import create_rate_limiter

Command = Callable[[Arguments], int | None]


def run_try_command(args: Arguments) -> ExitCode:
    is_allowed = create_rate_limiter(args).try_acquire(args.key, args.cost)
    return ExitCode.OK if is_allowed else ExitCode.REJECTED


def _import_command(module_name: str, function_name: str) -> Command:
    """Return a command that imports its module when it runs, to keep start-up short."""
    return lambda args: getattr(import_module(module_name, __package__), function_name)(args)


COMMANDS: dict[str, Command] = {
    "try": run_try_command,
    "run": _import_command(".waiting", "run_external_command"),
    "wait": _import_command(".waiting", "run_wait_command"),
    "pipe": _import_command(".waiting", "run_pipe_command"),
    "status": _import_command(".status", "run_status_command"),
    "list": _import_command(".administration", "run_list_command"),
    "reset": _import_command(".administration", "run_reset_command"),
    "pause": _import_command(".administration", "run_pause_command"),
}
