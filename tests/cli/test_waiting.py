"""The order of waiting commands, and what they print on stderr."""

import signal
import time

import pytest

from tests.cli.helpers import read_until, run_ttlimit
from ttlimit import ConcurrencyLimiter, RollingLimiter


@pytest.fixture
def start_waiter(start_ttlimit, open_terminal):
    """A function that starts a command on a terminal, and returns once it shows a countdown."""

    def start_waiter(*arguments):
        primary_fd, secondary_fd = open_terminal()
        process = start_ttlimit(*arguments, stderr=secondary_fd)
        process.stdin.write(b"line\n")
        process.stdin.close()
        read_until(primary_fd, b"\r\033[K")
        return process

    return start_waiter


@pytest.mark.parametrize("action", ["wait", "pipe", "run"])
def test_higher_priority_takes_next_permit(action, start_waiter):
    command = "-- true" if action == "run" else ""
    with RollingLimiter("1/h", name="a").limit() as permit:
        low = start_waiter(f"{action} 1/h --name a --priority -1 {command}")
        high = start_waiter(f"{action} 1/h --name a {command}")
        permit.cost = 0  # a refund, since a reset also deletes the store's wait queue
    assert high.wait(60) == 0 and low.poll() is None


def test_slots_go_by_priority_and_then_by_arrival(start_waiter, tmp_path):
    with ConcurrencyLimiter(1, name="a"):
        waiters = [
            start_waiter(
                f"run --concurrency 1 --name a --priority {priority} -- sh -c",
                f"echo {index} >> $0",
                tmp_path / "log",
            )
            for index, priority in enumerate([0, 0, 5])
        ]
    assert [waiter.wait(60) for waiter in waiters] == [0, 0, 0]
    assert (tmp_path / "log").read_text().split() == ["2", "0", "1"]


def test_terminal_shows_one_warning_and_countdown_and_no_traceback(start_ttlimit, open_terminal):
    run_ttlimit("try 5/h --name a --cost 5")
    primary_fd, secondary_fd = open_terminal()
    process = start_ttlimit("wait 5/h --name a", stderr=secondary_fd)
    warning, countdown = read_until(primary_fd, b" s or more (rate)", count=3).split(b"\r\n")
    assert warning.startswith(b"ttlimit: ") and b"5/h" in warning
    assert countdown.startswith(b"ttlimit: waiting 3")
    process.send_signal(signal.SIGINT)
    assert process.wait(60) == -signal.SIGINT
    assert b"Traceback" not in read_until(primary_fd, b"\r\033[K")


def test_long_wait_prints_one_line_without_terminal(start_ttlimit):
    limiter = RollingLimiter("1/h", name="a")
    assert limiter.try_acquire()
    process = start_ttlimit("wait 1/h --name a")
    warning = process.stderr.readline()
    assert warning.startswith(b"ttlimit: ") and b"'a'" in warning and b"1/h" in warning
    limiter.reset()
    assert process.stderr.read() == b"" and process.wait(60) == 0


def test_pipe_does_not_repeat_warning_for_each_line(start_ttlimit):
    limiter = RollingLimiter("1/h", name="a")
    process = start_ttlimit("pipe 1/h --name a")
    process.stdin.write(b"line\n" * 3)
    process.stdin.close()
    for _ in range(2):
        assert process.stdout.readline() == b"line\n"
        time.sleep(0.5)  # for the next line's wait to start
        limiter.reset()
    assert process.wait(60) == 0 and len(process.stderr.readlines()) <= 1
