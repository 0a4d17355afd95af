"""A forked child never uses its parent's connection, and cannot inherit a held import lock."""

import pytest

from tests.support.helpers import ROOT, run_python

# Like uWSGI, libc's fork runs none of Python's fork hooks. PyDLL holds the GIL across the call.
PREFORK_SCRIPT = """
import asyncio, ctypes, os, signal, sys, time, traceback, ttlimit

store, name, mode = sys.argv[1:]
limiter = ttlimit.CounterLimiter("201/3650d", store=store, name=name)

def acquire_many(key, call_count):
    async def main():
        return [await limiter.decide_async(key) for _ in range(call_count)]

    if mode == "async":
        return asyncio.run(main())
    return [limiter.decide(key) for _ in range(call_count)]

def assert_own_replies(key):
    assert [decision.remaining for decision in acquire_many(key, 100)] == list(range(200, 100, -1))

acquire_many("shared", 1)
# A raw fork deadlocks CPython itself if another thread is waiting for the GIL, so let the worker
# thread go idle, and keep it from requesting the GIL.
sys.setswitchinterval(60)
time.sleep(0.3)
process_ids = []
for index in range(4):
    if process_id := ctypes.PyDLL(None).fork():
        process_ids.append(process_id)
        continue
    signal.alarm(40)
    try:
        assert_own_replies(str(index))
        os._exit(sum(map(bool, acquire_many("shared", 100))))
    except BaseException:
        traceback.print_exc()
        os._exit(255)
allowed_counts = [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in process_ids]
assert all(0 <= count <= 100 for count in allowed_counts), allowed_counts
assert_own_replies("parent")
print(sum(allowed_counts))
"""

SQLITE_PARENT_EXIT_SCRIPT = """
import ctypes, os, sys, ttlimit
from tests.support.internals import close_sqlite_connection

store = sys.argv[1]
limiter = ttlimit.CounterLimiter("100/3650d", store=store, name="a")
limiter.try_acquire()
to_parent, to_child = os.pipe(), os.pipe()
if ctypes.PyDLL(None).fork() == 0:
    try:
        limiter.try_acquire()
        os.write(to_parent[1], b".")
        os.read(to_child[0], 1)
        limiter.try_acquire(cost=10)
    finally:
        os._exit(0)
os.close(to_parent[1])
os.read(to_parent[0], 1)
close_sqlite_connection(store)  # deletes the WAL, unless the child holds its own lock
os.write(to_child[1], b".")
os.wait()
print(limiter.peek().remaining)
"""

LAZY_IMPORT_SCRIPT = """
import asyncio, sys, ttlimit

limiter = ttlimit.CounterLimiter("9/h", store=sys.argv[1], name=sys.argv[2])

async def main():
    initial_modules = set(sys.modules)
    for _ in range(3):
        await limiter.acquire_async()
    limiter.acquire()
    print(sorted(set(sys.modules) - initial_modules))

asyncio.run(main())
"""


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_counts_are_exact_after_a_fork_that_runs_no_hooks(shared_store, name, mode):
    assert run_python("-c", PREFORK_SCRIPT, shared_store, name, mode, cwd=ROOT) == "200"


def test_sqlite_child_takes_its_own_file_locks_after_a_fork_that_runs_no_hooks(tmp_path):
    store = f"sqlite:///{tmp_path}/limits.db"
    assert run_python("-c", SQLITE_PARENT_EXIT_SCRIPT, store, cwd=ROOT) == "88"


def test_first_calls_import_no_module(shared_store, name):
    """A child forked during another thread's import deadlocks when it imports the same module."""
    assert run_python("-c", LAZY_IMPORT_SCRIPT, shared_store, name, cwd=ROOT) == "[]"
