import asyncio
import os
import random
import signal
import uuid
from collections import defaultdict

import pytest

from tests.support.helpers import LIMITER_CLASSES, START_SECONDS
from tests.support.internals import parse_rates
from tests.support.servers import PostgresServer, RedisServer
from ttlimit import ManualClock, PacedLimiter, RollingLimiter

SHARED_STORES = ["sqlite", "redis", "postgres"]
MATRIX_PARAMETERS = {"limiter_class", "store", "shared_store"}


def pytest_addoption(parser):
    parser.addoption(
        "--reduced-matrix",
        action="store_true",
        help="run each test on a covering subset of its limiter classes and stores",
    )


def list_coverage_targets(item):
    """Return the case's limiter class, its store, and the combination of its other parameters.

    Values are compared by identity, since some are unhashable and `1 == True`.
    """
    parameters = {(name, id(value)) for name, value in item.callspec.params.items()}
    matrix_parameters = {pair for pair in parameters if pair[0] in MATRIX_PARAMETERS}
    return {*matrix_parameters, frozenset(parameters - matrix_parameters)}


def select_covering_cases(cases, seed):
    """Greedily select cases until every coverage target occurs in one. `seed` breaks ties."""
    targets = {case: list_coverage_targets(case) for case in cases}
    uncovered = set().union(*targets.values())
    shuffled_cases = random.Random(seed).sample(cases, len(cases))
    while uncovered:
        case = max(shuffled_cases, key=lambda case: len(targets[case] & uncovered))
        uncovered -= targets[case]
        yield case


def pytest_collection_modifyitems(config, items):
    """With --reduced-matrix, run each test on every limiter class and store, not on every pair.

    The test's name seeds the selection, so it is repeatable and differs between tests. Cases on
    the memory store all run: they are cheap, and each limiter class has its own fast path there.
    """
    if not config.getoption("reduced_matrix"):
        return
    cases_by_test = defaultdict(list)
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        if parameters.get("store", parameters.get("shared_store")) in SHARED_STORES:
            cases_by_test[item.parent.nodeid, item.originalname].append(item)
    deselected = set()
    for (_, test_name), cases in cases_by_test.items():
        deselected |= set(cases) - set(select_covering_cases(cases, test_name))
    config.hook.pytest_deselected(items=list(deselected))
    items[:] = [item for item in items if item not in deselected]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("TTLIMIT_NO_SKIPS"):
        report.outcome, report.longrepr = "failed", f"TTLIMIT_NO_SKIPS is set: {report.longrepr}"
    return report


@pytest.fixture(scope="session")
def redis_server(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture(scope="session")
def postgres_server():
    with PostgresServer("max_connections=200") as server:
        yield server


@pytest.fixture
def server(tmp_path):
    """A Redis server that the test may stall, restart or reconfigure."""
    with RedisServer(tmp_path) as server:
        yield server


@pytest.fixture(params=["sync", "async"])
def attempt(request):
    """`try_acquire`, called directly, or as `try_acquire_async` on one event loop."""
    with asyncio.Runner() as runner:
        if request.param == "sync":
            yield lambda limiter, key=None: limiter.try_acquire(key)
        else:
            yield lambda limiter, key=None: runner.run(limiter.try_acquire_async(key))


@pytest.fixture(autouse=True)
def isolated_state_directory(tmp_path_factory, monkeypatch):
    """Isolate named limiters from the user's own state directory and TTLIMIT_STORE."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.getbasetemp() / uuid.uuid4().hex))
    monkeypatch.delenv("TTLIMIT_STORE", raising=False)


@pytest.fixture
def default_sigint_handler():
    """Install the default SIGINT handler, since a background job inherits SIG_IGN."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


@pytest.fixture
def clock():
    return ManualClock(START_SECONDS)


@pytest.fixture
def name():
    return uuid.uuid4().hex


@pytest.fixture(params=LIMITER_CLASSES, ids=lambda limiter_class: limiter_class.__name__)
def limiter_class(request):
    return request.param


def _get_store_url(request, tmp_path):
    if request.param in ("redis", "postgres"):
        return request.getfixturevalue(f"{request.param}_server").url
    return f"sqlite:///{tmp_path}/limits.db" if request.param == "sqlite" else "memory://"


@pytest.fixture(params=["memory", *SHARED_STORES])
def store(request, tmp_path):
    return _get_store_url(request, tmp_path)


@pytest.fixture(params=SHARED_STORES)
def shared_store(request, tmp_path):
    return _get_store_url(request, tmp_path)


@pytest.fixture
def store_options(store, name, clock):
    """Limiter options for each store, with a unique name and the manual clock."""
    return {"store": store, "name": name, "clock": clock}


@pytest.fixture
def make_memory_limiter(limiter_class, clock):
    """A factory for each limiter class in memory, with a burst equal to its limit and no margin."""

    def make_memory_limiter(rate, **options):
        if limiter_class is PacedLimiter:
            options.setdefault("burst", max(parse_rates(rate)[0].limit, 1))
        if limiter_class is RollingLimiter:
            options.setdefault("margin", 0)
        return limiter_class(rate, **{"clock": clock, **options})

    return make_memory_limiter


@pytest.fixture
def make_limiter(make_memory_limiter, store_options):
    """Like `make_memory_limiter`, for each store."""
    return lambda rate, **options: make_memory_limiter(rate, **store_options | options)
