"""`name=` shares a quota across the machine, and an inherited unnamed limiter raises."""

import asyncio
import logging
import os
import pickle
import shutil
import subprocess
import sys
from contextlib import contextmanager

import pytest

from tests.support.helpers import ROOT, enter, fetch, run_in_forked_process, run_python
from tests.support.servers import RedisServer, find_free_port, run_server
from ttlimit import RollingLimiter, StoreUnavailable, all_of

EXPECTED_WORKER_OUTCOMES = str(
    {
        "unnamed": ["inherited"] * 2,
        "named": ["admitted"] * 3 + ["rejected"] * 3,
        "separate": ["admitted"] * 2,
        "own": ["admitted"] * 2,
    }
)
TRY_ACQUIRE_SCRIPT = (
    "import ttlimit; print(ttlimit.RollingLimiter('1/h', name='api').try_acquire())"
)


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A working directory that contains the application module."""
    shutil.copy(ROOT / "tests/support/workers.py", tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@contextmanager
def start_python(*args):
    with subprocess.Popen([sys.executable, *args]) as process:
        try:
            yield
        finally:
            process.terminate()


def test_name_shares_quota_across_runs_and_cli():
    assert [run_python("-c", TRY_ACQUIRE_SCRIPT) for _ in "12"] == ["True", "False"]
    assert run_python("-m", "ttlimit", "status", "1/h", "--name", "api").startswith("0 of 1")


def test_named_limiter_of_every_class_is_shared_and_picklable(limiter_class, clock):
    first = limiter_class("1/h", name="api", clock=clock)
    assert first.try_acquire() and not pickle.loads(pickle.dumps(first)).try_acquire()
    assert limiter_class("1/h", name="other", clock=clock).try_acquire()


def test_named_limiter_uses_store_from_environment(shared_store, name, monkeypatch):
    RollingLimiter("5/h", store=shared_store, name=name).acquire()
    monkeypatch.setenv("TTLIMIT_STORE", shared_store)
    assert RollingLimiter("5/h", name=name).peek().remaining == 4


def test_memory_limiter_writes_no_file():
    RollingLimiter("1/h").acquire()
    RollingLimiter("1/h", name="api", store="memory://").acquire()
    assert not os.path.exists(os.environ["XDG_STATE_HOME"])


def test_relative_state_directory_is_ignored(tmp_path):
    environment = os.environ | {"HOME": str(tmp_path), "XDG_STATE_HOME": "state"}
    directories = [tmp_path / "a", tmp_path / "b"]
    for directory in directories:
        directory.mkdir()
    assert [
        run_python("-c", TRY_ACQUIRE_SCRIPT, cwd=path, env=environment) for path in directories
    ] == ["True", "False"]
    assert list(tmp_path.rglob("limits.db")) == [tmp_path / ".local/state/ttlimit/limits.db"]


def test_uncreatable_state_directory_raises_store_unavailable(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "file"))
    with pytest.raises(StoreUnavailable, match="store"):
        RollingLimiter("1/h", name="api")


BLOCKING_CALLS = {
    "acquire": lambda limiter: limiter.acquire(),
    "acquire_async": lambda limiter: asyncio.run(limiter.acquire_async()),
    "decorator": lambda limiter: limiter(abs)(1),
    "limit": lambda limiter: limiter.limit("key")(abs)(1),
    "with": lambda limiter: limiter.__enter__(),
    "async with": lambda limiter: asyncio.run(enter(limiter)),
    "async with limit": lambda limiter: asyncio.run(enter(limiter.limit())),
    "throttle": lambda limiter: list(limiter.throttle("a")),
    "all_of": lambda limiter: all_of(RollingLimiter(5), limiter)(abs)(1),
    "with_rate": lambda limiter: limiter.with_rate("9/h").acquire(),
    "a new rate": lambda limiter: (setattr(limiter, "rate", "9/h"), limiter.acquire()),
}


@pytest.mark.parametrize("style", BLOCKING_CALLS)
def test_blocking_call_on_inherited_limiter_raises_with_both_hints(make_memory_limiter, style):
    limiter = make_memory_limiter("5/h")
    limiter.acquire()

    def get_error_message():
        try:
            BLOCKING_CALLS[style](limiter)
        except RuntimeError as error:
            return str(error)
        return "no error"

    message = run_in_forked_process(get_error_message)
    assert "name=" in message and "memory://" in message
    assert get_error_message() == "no error"


def test_nonblocking_calls_on_inherited_limiter_log_one_warning(make_memory_limiter, caplog):
    limiter = make_memory_limiter("2/h")

    def call_nonblocking():
        results = [limiter.try_acquire(), limiter.decide().allowed, limiter.try_acquire()]
        return results, [record.levelno for record in caplog.records]

    assert run_in_forked_process(call_nonblocking) == ([True, True, False], [logging.WARNING])


def test_explicit_memory_store_logs_no_warning_in_child(make_memory_limiter, caplog):
    limiter = make_memory_limiter("2/h", store="memory://")
    limiter.acquire()
    result = run_in_forked_process(lambda: (limiter.acquire().allowed, len(caplog.records)))
    assert result == (True, 0)


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
@pytest.mark.parametrize("pool", ["Pool", "ProcessPoolExecutor"])
@pytest.mark.parametrize("defined_in", ["script", "module"])
def test_process_pool_does_not_multiply_quota(project, defined_in, pool, method):
    importer = f"import workers; workers.print_from_pool({pool!r}, {method!r})"
    command = ["workers.py", pool, method] if defined_in == "script" else ["-c", importer]
    assert run_python(*command) == EXPECTED_WORKER_OUTCOMES


LATE_IMPORT_SCRIPT = """
import multiprocessing

def call():
    import workers
    return workers.call_limiter("unnamed")

with multiprocessing.get_context("fork").Pool(1) as pool:
    print(pool.apply(call))
"""


def test_limiter_imported_only_in_worker_is_detected(project):
    assert run_python("-c", LATE_IMPORT_SCRIPT) == "inherited"


CELERY_TEMPLATE = """
from celery import Celery
{at_top}

app = Celery("tasks", broker="{url}", backend="{url}")

@app.task
def call(limiter_id):
    import workers
    return workers.call_limiter(limiter_id)

def map(_, calls):
    return [result.get(40) for result in [call.delay(limiter_id) for limiter_id in calls]]
"""


@pytest.mark.parametrize("at_top", ["import workers", ""], ids=["inherited", "imported late"])
def test_celery_worker_does_not_multiply_quota(project, at_top):
    with RedisServer(project) as broker:
        (project / "tasks.py").write_text(CELERY_TEMPLATE.format(url=broker.url, at_top=at_top))
        worker = "-m celery -q -A tasks worker -c 2 --without-mingle --without-gossip"
        with start_python(*worker.split()):
            script = "import tasks, workers; print(workers.collect_outcomes(tasks.map))"
            outcomes = run_python("-c", script)
    assert outcomes == EXPECTED_WORKER_OUTCOMES


RQ_SCRIPT = """
import redis, rq, sys

queue = rq.Queue(connection=redis.from_url(sys.argv[1]))
limiter_ids = ["unnamed", "own", *["named"] * 4]
jobs = [queue.enqueue("workers.call_limiter", limiter_id) for limiter_id in limiter_ids]
worker = rq.Worker([queue], connection=queue.connection)
worker.subscribe = worker.unsubscribe = lambda: None  # its command thread can take a minute to stop
worker.work(burst=True, logging_level="ERROR")
print(*[job.return_value() for job in jobs])
"""


def test_rq_worker_does_not_multiply_quota(project):
    with RedisServer(project) as broker:
        outcomes = run_python("-c", RQ_SCRIPT, broker.url)
        assert outcomes == "inherited admitted admitted admitted admitted rejected"


def test_uvicorn_reload_worker_is_not_flagged(project):
    port = find_free_port()
    arguments = f"-m uvicorn workers:app --reload --lifespan off --log-level error --port {port}"
    with run_server([sys.executable, *arguments.split()], port):
        assert [fetch(port, "/").body for _ in range(4)] == [b"admitted"] * 3 + [b"rejected"]
