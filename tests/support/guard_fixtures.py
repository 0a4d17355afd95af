"""Fixtures to import with `*`, which run a test on a guard in each framework."""

from functools import partial

import pytest

from .guarded_sites import SITES

__all__ = ["guard", "make_guard", "site"]


@pytest.fixture(params=SITES)
def site(request):
    with SITES[request.param]() as site:
        yield site


@pytest.fixture
def make_guard(site, clock):
    return partial(site.Guard, store="memory://", clock=clock)


@pytest.fixture
def guard(make_guard):
    return make_guard()
