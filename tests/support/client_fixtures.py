"""Fixtures to import with `*`. In conftest.py, they would make every test import the clients."""

import os
from contextlib import ExitStack, closing

import pytest

from ttlimit import RollingLimiter

from .client_drivers import DRIVERS, BackgroundLoop
from .client_servers import ApiServer

__all__ = ["api", "client", "library", "limiter", "loop", "make_client", "no_proxies", "other_api"]


@pytest.fixture(autouse=True)
def no_proxies(monkeypatch):
    for variable in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(variable)


@pytest.fixture
def api(clock):
    with ApiServer(clock) as api:
        yield api


@pytest.fixture
def other_api(clock):
    with ApiServer(clock) as api:
        yield api


@pytest.fixture
def loop():
    with BackgroundLoop() as loop:
        yield loop


@pytest.fixture(params=DRIVERS)
def library(request):
    return request.param


@pytest.fixture
def make_client(library, loop):
    with ExitStack() as stack:
        yield lambda **options: stack.enter_context(closing(DRIVERS[library](loop, **options)))


@pytest.fixture
def client(make_client):
    return make_client()


@pytest.fixture
def limiter(clock):
    """A limiter whose rate is high enough that it only counts requests."""
    return RollingLimiter("100/min", margin=0, clock=clock)
