import json
import os
import shlex
import signal
import subprocess
import sys
import time
from datetime import date, timedelta
from subprocess import PIPE

import pytest

from examples.strict_server import StrictServer
from tests.cli.helpers import COMMAND, WINDOWS_SIMULATION, run_ttlimit
from tests.support.helpers import run_concurrently
from tests.support.servers import find_free_port
from ttlimit import PacedLimiter, RollingLimiter


@pytest.fixture(autouse=True)
def isolated_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_STATE_HOME")
    monkeypatch.chdir(tmp_path)


def get_remaining(name="a"):
    return json.loads(run_ttlimit(f"status 5/h --name {name} --json").stdout)["remaining"]


def test_commands_share_quota_in_private_file_by_default(tmp_path):
    statuses = run_concurrently(lambda _: run_ttlimit("try 5/h --name a").returncode)
    assert sorted(statuses) == [0] * 5 + [1] * 3
    (file,) = tmp_path.rglob("limits.db")
    assert file.stat().st_mode & 0o777 == 0o600
    assert run_ttlimit("status 5/h --name a").stdout.startswith(b"0 of 5 left; next call in 3")
    assert run_ttlimit("reset 5/h --name a").returncode == 0 and get_remaining() == 5


def test_command_shares_quota_with_python(shared_store, name, monkeypatch):
    monkeypatch.setenv("TTLIMIT_STORE", shared_store)
    assert run_ttlimit(f"wait 5/h --name {name} --key k --cost 3").returncode == 0
    assert RollingLimiter("5/h", store=shared_store, name=name).peek("k").remaining == 2


def test_each_algorithm_has_separate_quota():
    for algorithm in ("rolling", "Paced", "TTL", "counter"):
        arguments = f"try --name a --algorithm {algorithm}"
        assert [run_ttlimit(arguments, "1 per 3650 Days").returncode for _ in "12"] == [0, 1]


@pytest.mark.parametrize(("burst", "capacity"), [("2", 2), ("Full", 3)])
def test_burst_sets_capacity_of_token_bucket(burst, capacity):
    options = f"3/3650d --name a --burst {burst}"
    assert json.loads(run_ttlimit(f"status {options} --json").stdout)["remaining"] == capacity
    exit_codes = [run_ttlimit(f"try {options}").returncode for _ in range(capacity + 1)]
    assert exit_codes == [0] * capacity + [1]
    assert not PacedLimiter("3/3650d", name="a", burst=capacity).peek()


def test_burst_overrides_default_of_byte_pipe():
    data = b"x" * 300
    assert run_ttlimit("pipe 1kB/h --burst 300 --timeout 0", input=data).stdout == data
    assert run_ttlimit("pipe 1kB/h --burst 200 --timeout 0", input=data).returncode == 75


def test_status_shows_reason_and_usage_of_each_rate():
    rates = "9/h; 2/d"
    run_ttlimit("try --name a --cost 2", rates, check=True)
    summary, *rate_lines = run_ttlimit("status --name a", rates, text=True).stdout.splitlines()
    assert summary.startswith("0 of 2 left; next call in 8") and "(reason: rate 2/d)" in summary
    assert [line.partition(", free in ")[0] for line in rate_lines] == [
        "  9/h: 2 used, 7 left",
        "  2/d: 2 used, 0 left",
    ]
    status = json.loads(run_ttlimit("status --name a --json", rates).stdout)
    assert " ".join(status) == "allowed limit remaining retry_after reset_after rate reason usage"
    assert (status["rate"], status["reason"]) == ("2/d", "rate")
    assert status["usage"][0] == {
        "rate": "9/h",
        "used": 2,
        "remaining": 7,
        "reset_after": pytest.approx(3600, abs=120),
    }


def test_status_json_has_null_for_infinite_retry_after():
    assert (
        json.loads(run_ttlimit("status 5/h --name a --cost 6 --json").stdout)["retry_after"] is None
    )


@pytest.mark.parametrize("algorithm", ["rolling", "paced", "ttl", "counter"])
def test_calendar_rate_works_in_every_action(algorithm):
    anchor = date.today() - timedelta(days=10)  # so that no boundary falls inside the test
    rate = f"4/month in America/Los_Angeles from {anchor}"

    def run_action(action, *arguments):
        options = f"--name a --algorithm {algorithm}"
        return run_ttlimit(f"{action} {options}", rate, *arguments, input="line\n", text=True)

    for arguments in [["try"], ["wait"], ["pipe"], ["run", "--", "true"]]:
        assert run_action(*arguments).returncode == 0
    assert run_action("try").returncode == 1 and run_action("wait --timeout 9").returncode == 75
    status = json.loads(run_ttlimit("status --name a --json", rate).stdout)
    assert status["rate"].startswith("4/month") and 16 < status["retry_after"] / 86_400 < 23
    assert run_ttlimit("list", text=True).stdout.startswith(f"'a' {algorithm}: 4 used")
    assert run_action("reset").stdout.startswith("removed") and run_action("try").returncode == 0


def test_pipe_does_not_pace_calendar_byte_rate():
    data = b"x" * 3_000_000
    assert run_ttlimit("pipe 10MB/year --name a --timeout 0", input=data).stdout == data


def test_run_forwards_arguments_stdin_and_exit_code():
    script = 'cat; printf "%s" "$@"; exit 7'
    result = run_ttlimit(
        "run 5/h --name a -- sh -c", script, "sh", "--name", "--", "$x", input=b"in"
    )
    assert (result.returncode, result.stdout, get_remaining()) == (7, b"in--name--$x", 4)


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGPIPE])
def test_run_forwards_signals(signal_number):
    command = [*COMMAND, "run", "5/h", "--name", "a", "--", "sh", "-c", "echo up; exec cat"]
    with subprocess.Popen(command, stdin=PIPE, stdout=PIPE) as process:
        process.stdout.readline()
        process.send_signal(signal_number)
        assert process.wait(20) == -signal_number


WINDOWS_RUN_COMMAND = [sys.executable, "-c", WINDOWS_SIMULATION, "run", "5/h", "--name", "a", "--"]


def test_run_without_sigpipe_forwards_arguments_stdin_and_exit_code():
    command = [*WINDOWS_RUN_COMMAND, "sh", "-c", 'cat; printf "%s" "$@"; exit 7', "sh", "a b"]
    result = subprocess.run(command, input=b"in ", capture_output=True)
    assert (result.returncode, result.stdout, result.stderr) == (7, b"in a b", b"")
    assert get_remaining() == 4


def test_run_without_sigpipe_lets_command_handle_ctrl_c(default_sigint_handler):
    script = "trap 'exit 9' INT; echo started; while :; do sleep 0.01; done"
    command = [*WINDOWS_RUN_COMMAND, "sh", "-c", script]
    with subprocess.Popen(command, stdout=PIPE, start_new_session=True) as process:
        assert process.stdout.readline() == b"started\n"
        os.killpg(process.pid, signal.SIGINT)  # a console signals the whole process group
        assert process.wait(20) == 9


def test_run_does_not_grow_write_ahead_log(tmp_path):
    sizes = []
    for _ in range(12):
        run_ttlimit("run 99/h --name a --store sqlite:///a.db -- true", check=True)
        sizes.append((tmp_path / "a.db-wal").stat().st_size)
    assert sizes[-1] == sizes[0]


def test_pipe_copies_bytes_unchanged_and_creates_no_file(tmp_path):
    data = b"a\r\n\xff\x00\n\nlast"
    assert run_ttlimit("pipe 2/10ms", input=data).stdout == data and not list(tmp_path.iterdir())


def test_pipe_is_unbuffered_and_exits_0_on_broken_pipe():
    with subprocess.Popen([*COMMAND, "pipe", "99/s"], 0, None, PIPE, PIPE, PIPE) as process:
        process.stdin.write(b"one\n")
        assert process.stdout.readline() == b"one\n"
        process.stdout.close()
        process.stdin.write(b"two\n")
        assert process.wait(20) == 0 and process.stderr.read() == b""


@pytest.mark.parametrize("rate", ["10/s", "100GB/s"])
def test_pipe_copies_line_larger_than_memory_limit(rate):
    pipe = f"ulimit -v 200000; exec {shlex.join(COMMAND)} pipe {rate}"
    script = f"head -c 300000000 /dev/zero | ({pipe}) | wc -c"
    assert int(subprocess.check_output(script, shell=True)) == 300_000_000


def test_pipe_charges_long_line_once():
    data = b"x" * 3_000_000 + b"\n\nlast"
    assert (
        run_ttlimit("pipe 5/h --name a --timeout 0", input=data).stdout == data
        and get_remaining() == 2
    )


def test_pipe_with_byte_rate_charges_each_byte():
    data, options = b"a\n\xff" * 100, "1kB/h --name a --algorithm rolling"
    assert run_ttlimit(f"pipe {options}", input=data).stdout == data
    assert json.loads(run_ttlimit(f"status {options} --json").stdout)["remaining"] == 700


@pytest.mark.parametrize("algorithm", ["rolling", "paced", "ttl", "counter"])
def test_pipe_splits_input_larger_than_byte_limit(algorithm):
    data = bytes(range(256)) * 20
    assert run_ttlimit(f"pipe 1kB/10ms --algorithm {algorithm}", input=data).stdout == data


@pytest.mark.parametrize(
    ("arguments", "hold_seconds"), [("1/2s", 2.5), ("1/min", 61), ("1/min --margin 30", 90)]
)
def test_wait_adds_margin_for_command_start_up(arguments, hold_seconds):
    started_at = time.time()
    run_ttlimit(f"wait {arguments} --name a", check=True)
    retry_after = RollingLimiter(arguments.split()[0], name="a").peek().retry_after
    assert started_at + hold_seconds <= time.time() + retry_after and retry_after <= hold_seconds


def test_parallel_runs_get_no_429():
    client = "exec 3<>/dev/tcp/127.0.0.1/$0; printf 'GET / HTTP/1.0\\r\\n\\r\\n' >&3; cat <&3"
    with StrictServer(requests=4).running() as server:
        port = str(server.server_port)
        run_concurrently(
            lambda _: run_ttlimit("run 4/s --name a -- bash -c", client, port, check=True)
        )
    assert (len(server.served), server.refused) == (8, 0)


@pytest.mark.parametrize(
    ("arguments", "exit_code", "expected_text"),
    [
        ("", 2, "required"),
        ("go 5/h", 2, "invalid choice"),
        ("try 5/mn --name a", 2, "unknown unit 'mn'"),
        ("try 5/h", 2, "requires --name"),
        ("try --name a", 2, "requires a RATE"),
        ("reset", 2, "requires --name, or --key"),
        ("reset alice --name a", 2, "'alice'"),
        ("reset --all-keys", 2, "--all-keys requires --name"),
        ("reset --name a --key k --all-keys", 2, "--all-keys conflicts with --key"),
        ("reset --all-names", 2, "--all-names requires --key"),
        ("reset --name a --key k --all-names", 2, "--all-names conflicts with --name"),
        ("reset --key unused", 2, "--all-names"),
        ("list --all-keys", 2, "does not accept --all-keys"),
        ("list --top 0", 2, "--top must be 1 or more"),
        ("pause --name a", 2, "requires a DURATION"),
        ("pause 1h", 2, "requires --name"),
        ("pause 5/h --name a", 2, "'5/h'"),
        ("pause 1h --name a --burst 2", 2, "--burst"),
        ("pause 1h --name a --store memory://", 2, "memory://"),
        ("try 5/h --name a --burst 2 --algorithm rolling", 2, "--algorithm paced"),
        ("try 5/h --name a --burst half", 2, "'half'"),
        ("try 5/h --name a --burst 0", 2, "burst must be 1 or more"),
        ("run --name a -- true", 2, "or --concurrency"),
        ("wait 5/h --name a --concurrency 2", 2, "does not accept --concurrency"),
        ("run 5/h --name a --lease-timeout 9 -- true", 2, "requires --concurrency"),
        ("run 5/h --name a --concurrency -1 -- true", 2, "-1"),
        ("run 5/h --name a --concurrency 1 --lease-timeout 0 -- true", 2, "lease_timeout"),
        ("run --name a --concurrency 2 --cost 3 -- true", 2, "never"),
        ("run --name a --concurrency 2 --burst 2 -- true", 2, "--burst requires a RATE"),
        ("run --name a --concurrency 2 --margin 2 -- true", 2, "--margin requires a RATE"),
        ("try 5/h --name a --algorithm concurrency", 2, "--concurrency N"),
        ("pipe 5/h --name a --priority 10", 2, "--priority"),
        ("try 5/h --name a --priority 1", 2, "does not accept --priority"),
        ("try 5/month --name a --burst 2", 2, "calendar"),
        ("wait 5/month --name a --margin 2", 2, "calendar"),
        ("list a", 2, "filter with --name"),
        ("list --cost 2", 2, "--cost"),
        ("list --store sqlite:///no/such/a.db", 69, "No such file"),
        ("list --store redis://:hunter2@127.0.0.1:{port}", 69, "refused"),
        ("list --store redis+cluster://:hunter2@127.0.0.1:{port}", 69, "refused"),
        ("list --store postgresql://me:hunter2@127.0.0.1:{port}/a", 69, "refused"),
        ("pipe 5/h --store sqlite:///a.db", 2, "requires --name"),
        ("run 5/h --name a", 2, "after --"),
        ("run 5/h --name a true", 2, "after --"),
        ("wait 5/h --name a -- true", 2, "only run"),
        ("try 5/h --name a --cost -1", 2, "-1"),
        ("wait 5/h --name a --cost 6", 2, "never"),
        ("wait 5/h --name a --timeout nan", 2, "nan"),
        ("try 5/h --name a --store mongo://127.0.0.1", 2, "unknown store"),
        ("wait 5/h --name a --cost 5 --timeout 9", 75, "retry"),
        ("try 5/h --name a --store sqlite:///no/such/a.db", 69, "No such file"),
        ("try 5/h --name a --store redis://:hunter2@127.0.0.1:{port}", 69, "refused"),
        ("try 5/h --name a redis://:hunter2@127.0.0.1", 2, "unrecognized arguments"),
        ("wait 5/h --name a --margin -1", 2, "margin"),
        ("wait 5/h --name a --margin 1 --algorithm counter", 2, "margin"),
        ("try 5/h --name a --margin 1", 2, "--margin"),
        ("try 5/h --name a --timeout 1", 2, "--timeout"),
        ("wait 5/h --name a --json", 2, "--json"),
        ("reset 5/h --name a --cost 2", 2, "--cost"),
        ("pipe 1Mb/s", 2, "bits"),
        ("pipe 1MB/s --cost 2", 2, "--cost"),
        ("run 5/h --name a -- no-such-command", 127, "not found"),
        ("run 5/h --name a -- ./", 126, "not an executable"),
    ],
)
def test_error_is_one_line_and_charges_nothing(arguments, exit_code, expected_text):
    run_ttlimit("try 5/h --name a")
    result = run_ttlimit(arguments.format(port=find_free_port()), text=True, input="")
    (line,) = result.stderr.splitlines()
    assert result.returncode == exit_code and expected_text in line and "hunter2" not in line
    assert get_remaining() == 4


def test_help_shows_examples():
    assert b"seq 1000 | ttlimit pipe 50/s" in run_ttlimit("--help").stdout
