"""`run --concurrency`: its slots, its child process, and how the other actions show them."""

import json
import os
import signal
import subprocess
import sys
import time
from itertools import accumulate

import pytest

from tests.cli.helpers import WINDOWS_SIMULATION, read_until, run_ttlimit
from tests.support.helpers import run_concurrently
from tests.support.servers import wait_until
from ttlimit import ConcurrencyLimiter, RollingLimiter

RUN = "run --concurrency 1 --name a --lease-timeout 600"
HOLD_SCRIPT = "echo started; exec cat"

# Prints each signal's name, and exits with status 9 after SIGTERM.
SIGNAL_PRINTER = """
import os, signal, sys
signals = {signal.SIGINT, signal.SIGHUP, signal.SIGTERM}
signal.pthread_sigmask(signal.SIG_BLOCK, signals)
if sys.argv[1:]:
    os.setpgid(0, 0)
print("started", flush=True)
while (number := signal.sigwait(signals)) != signal.SIGTERM:
    print(number.name, flush=True)
sys.exit(9)
"""


def create_prefix(statement):
    """Return the arguments that run a Python statement, and then execute the following ones."""
    script = f"import fcntl, os, signal, sys, termios; {statement}"
    return [sys.executable, "-c", f"{script}; os.execv(sys.argv[1], sys.argv[1:])"]


def count_held_slots(key=None, name="a", **options):
    (usage,) = ConcurrencyLimiter(9, name=name, **options).get_usage(key)
    return usage.used


@pytest.fixture
def start_holder(start_ttlimit):
    """A function that returns once the command runs. By default, it runs until stdin closes."""

    def start_holder(arguments=RUN, command=("sh", "-c", HOLD_SCRIPT), **options):
        process = start_ttlimit(arguments, "--", *command, **options)
        assert process.stdout.readline() == b"started\n"
        return process

    return start_holder


def test_parallel_commands_never_exceed_concurrency(shared_store, name, tmp_path):
    arguments = f"run --concurrency 2 --name {name} --store {shared_store} -- sh -c"
    script = "echo 1 >> $0; sleep 0.3; echo -1 >> $0"
    run_concurrently(lambda _: run_ttlimit(arguments, script, tmp_path / "log", check=True), 6)
    changes = list(map(int, (tmp_path / "log").read_text().split()))
    assert len(changes) == 12 and max(accumulate(changes)) <= 2
    assert count_held_slots(name=name, store=shared_store) == 0


def test_slot_is_held_for_its_key_until_command_exits(start_holder):
    holder = start_holder(f"{RUN} --key k")
    assert (count_held_slots("k"), count_held_slots()) == (1, 0)
    result = run_ttlimit(f"{RUN} --key k --timeout 0.2 -- echo ran")
    assert (result.returncode, result.stdout) == (75, b"") and b"retry_after" not in result.stderr
    holder.stdin.close()
    assert holder.wait(60) == 0 and count_held_slots("k") == 0


def test_waiting_for_slot_spends_no_rate_permit(start_holder):
    start_holder(f"{RUN} 5/h --cost 2")
    assert run_ttlimit(f"{RUN} 5/h --timeout 0.5 -- true").returncode == 75
    assert (RollingLimiter("5/h", name="a").peek().remaining, count_held_slots()) == (3, 1)


def test_cost_without_rate_takes_several_slots(start_holder):
    start_holder("run --concurrency 4 --name a --cost 3")
    assert count_held_slots() == 3


@pytest.mark.parametrize("python_arguments", [["-m", "ttlimit"], ["-c", WINDOWS_SIMULATION]])
def test_child_gets_arguments_and_stdin_and_sets_exit_code(python_arguments):
    script = 'cat; printf "%s" "$@"; echo error >&2; exit 7'
    command = [sys.executable, *python_arguments, *RUN.split(), "--", "sh", "-c", script]
    result = subprocess.run([*command, "sh", "--", "a b"], input=b"in", capture_output=True)
    assert (result.returncode, result.stdout, result.stderr) == (7, b"in--a b", b"error\n")
    assert count_held_slots() == 0


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_child_has_same_descriptors_and_signal_state_as_with_exec(shared_store, name):
    def inspect_command(limit, *command):
        arguments = f"run {limit} --name {name} --store {shared_store} --"
        return run_ttlimit(arguments, *command, check=True).stdout

    def read_signal_masks(limit):
        lines = inspect_command(limit, "grep", "^Sig[BI]", "/proc/self/status").splitlines()
        return [int(line.split()[1], 16) % 2**31 for line in lines]  # libc reserves higher ones

    assert read_signal_masks("--concurrency 1") == read_signal_masks("9/s")
    list_fds = "ls", "/proc/self/fd"
    assert inspect_command("--concurrency 1", *list_fds) == inspect_command("9/s", *list_fds)


def test_pipes_close_when_child_closes_them(start_holder):
    read_fd, write_fd = os.pipe()
    script = f"echo started; echo extra >&{write_fd}; exec cat >/dev/null {write_fd}>&-"
    holder = start_holder(command=["bash", "-c", script], pass_fds=[write_fd])
    os.close(write_fd)
    with open(read_fd, "rb") as reader:
        assert reader.read() == b"extra\n"
    assert holder.stdout.read() == b"" and holder.poll() is None


@pytest.mark.parametrize("signal_name", ["TERM", "INT", "HUP", "QUIT", "USR1", "PIPE"])
def test_signal_is_forwarded_and_ends_both_processes(signal_name, start_holder, tmp_path):
    signal_number = signal.Signals[f"SIG{signal_name}"]
    prefix = create_prefix(
        f"signal.signal({signal_number}, signal.SIG_DFL); os.chdir({str(tmp_path)!r})"
    )
    holder = start_holder(prefix=prefix)
    holder.send_signal(signal_number)
    assert holder.wait(60) == -signal_number and holder.stderr.read() == b""
    assert count_held_slots() == 0


def test_child_killed_by_sigkill_releases_slot():
    result = run_ttlimit(f"{RUN} -- sh -c", "kill -KILL $$")
    assert (result.returncode, result.stderr, count_held_slots()) == (-signal.SIGKILL, b"", 0)


def test_slot_is_held_while_child_handles_signal(start_holder):
    holder = start_holder(command=[sys.executable, "-c", SIGNAL_PRINTER])
    holder.send_signal(signal.SIGHUP)
    assert holder.stdout.readline() == b"SIGHUP\n" and count_held_slots() == 1
    holder.terminate()
    assert holder.wait(60) == 9 and count_held_slots() == 0


@pytest.mark.parametrize("child_arguments", [[], ["new process group"]])
def test_ctrl_c_reaches_child_once(child_arguments, start_holder, open_terminal):
    primary_fd, secondary_fd = open_terminal()
    holder = start_holder(
        command=[sys.executable, "-c", SIGNAL_PRINTER, *child_arguments],
        prefix=create_prefix("fcntl.ioctl(0, termios.TIOCSCTTY, 0)"),
        stdin=secondary_fd,
    )
    # Pending signals merge, so a duplicate shows only if the child has handled the first.
    holder.send_signal(signal.SIGSTOP)
    os.waitpid(holder.pid, os.WUNTRACED)
    os.write(primary_fd, b"\x03")
    if not child_arguments:
        assert holder.stdout.readline() == b"SIGINT\n"
    holder.send_signal(signal.SIGCONT)
    if child_arguments:
        assert holder.stdout.readline() == b"SIGINT\n"
    holder.terminate()
    assert holder.stdout.read() == b"" and holder.wait(60) == 9


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_ends_wait_for_slot(signal_number, start_holder, start_ttlimit, open_terminal):
    start_holder()
    primary_fd, secondary_fd = open_terminal()
    waiter = start_ttlimit(f"{RUN} -- echo ran", stderr=secondary_fd)
    assert read_until(primary_fd, b")") == b"ttlimit: waiting for a slot (1 of 1 held)"
    waiter.send_signal(signal_number)
    assert waiter.wait(60) == -signal_number and waiter.stdout.read() == b""


def test_inherited_ignored_signals_do_not_end_wait_or_lose_status(
    start_holder, start_ttlimit, open_terminal
):
    holder = start_holder()
    primary_fd, secondary_fd = open_terminal()
    prefix = create_prefix(
        "[signal.signal(each, signal.SIG_IGN) for each in (signal.SIGHUP, signal.SIGCHLD)]"
    )
    script = "kill -HUP $$; exit 7"
    waiter = start_ttlimit(f"{RUN} -- sh -c", script, prefix=prefix, stderr=secondary_fd)
    read_until(primary_fd, b"waiting")
    waiter.send_signal(signal.SIGHUP)
    read_until(primary_fd, b"waiting")
    holder.stdin.close()
    assert waiter.wait(60) == 7


def test_command_that_cannot_start_releases_slot(tmp_path):
    program = tmp_path / "program"
    program.write_text("#!/no/such/interpreter\n")
    program.chmod(0o755)
    result = run_ttlimit(f"{RUN} --", program)
    assert result.returncode == 126 and b"cannot run" in result.stderr and count_held_slots() == 0


def test_lease_is_renewed_while_command_runs_and_expires_after_sigkill(start_holder):
    holder = start_holder("run --concurrency 1 --name a --lease-timeout 4")
    time.sleep(5)
    assert count_held_slots() == 1
    holder.kill()
    wait_until(lambda: count_held_slots() == 0, seconds=20)
    holder.stdin.write(b"still running\n")
    assert holder.stdout.readline() == b"still running\n"


def test_store_outage_at_release_keeps_exit_code(start_holder, server):
    holder = start_holder(f"{RUN} --store {server.url}", ["sh", "-c", "echo started; cat; exit 7"])
    server.kill()
    holder.stdin.close()
    assert holder.wait(60) == 7 and holder.stderr.read().startswith(b"ttlimit: ")


def test_list_status_pause_and_reset_cover_slots(shared_store, name, start_holder):
    def get_output(arguments):
        options = f"--name {name} --store {shared_store}"
        return run_ttlimit(f"{arguments} {options}", check=True, text=True).stdout

    start_holder(f"run --concurrency 2 --cost 2 --name {name} --store {shared_store}")
    assert get_output("list") == f"{name!r} concurrency: 2 slots held\n"
    assert get_output("status --concurrency 3") == "2 of 3 slots held; next call now\n"
    assert get_output("status --concurrency 2") == (
        "2 of 2 slots held; next call when a slot is released (reason: concurrency)\n"
    )
    assert get_output("status 5/h").startswith("5 of 5 left; next call now")
    assert "(in use: concurrency)" in get_output("pause 1h")
    assert "2 slots held, paused for 3" in get_output("list --algorithm concurrency")
    assert get_output("status --concurrency 3").endswith(" s (reason: pause)\n")
    assert f"removed {name!r} concurrency: 2 slots held" in get_output("reset")
    assert get_output("status --concurrency 2") == "0 of 2 slots held; next call now\n"


def test_status_with_rate_and_concurrency_reports_both(start_holder):
    start_holder(f"{RUN} 5/h")
    arguments = "status 5/h --concurrency 1 --name a"
    rate_line, slot_line = run_ttlimit(arguments, text=True).stdout.splitlines()
    assert rate_line.startswith("4 of 5 left") and slot_line.startswith("1 of 1 slots held")
    status = json.loads(run_ttlimit(f"{arguments} --json").stdout)
    assert status["reason"] == "concurrency"
    assert [(usage["used"], usage["remaining"]) for usage in status["usage"]] == [(1, 4), (1, 0)]
