import asyncio
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import pytest

from tests.conftest import postgres_server, pytest_runtest_makereport, redis_server  # noqa: F401
from tests.support.proxy import run_latency_proxy

from . import harness
from .chart import draw_chart, list_missing_panels
from .report import Report

REPORT = Report()


def pytest_addoption(parser):
    parser.addoption("--chart", type=Path, help="write the headline chart to this SVG file")
    parser.addoption("--tables", type=Path, help="write the tables to this Markdown file")


@pytest.fixture(scope="session")
def select_size(request):
    """Return a function that selects `full_size`, or `smoke_size` under `--benchmark-disable`."""
    return lambda full_size, smoke_size: (
        smoke_size if request.config.getoption("benchmark_disable") else full_size
    )


@pytest.fixture
def runner():
    with asyncio.Runner() as runner:
        yield runner


@pytest.fixture
def make_delayed_redis_url(redis_server):  # noqa: F811
    """Return a function that makes a Redis URL with `round_trip_ms` of added latency."""
    with ExitStack() as proxies:

        def make_url(round_trip_ms):
            port = proxies.enter_context(run_latency_proxy(redis_server.port, round_trip_ms / 1000))
            return f"redis://127.0.0.1:{port}"

        yield make_url


@pytest.fixture
def run_interleaved(benchmark):
    return partial(harness.run_interleaved, benchmark)


@pytest.fixture
def report():
    return REPORT


def pytest_terminal_summary(terminalreporter, config):
    if config.getoption("benchmark_disable"):
        return
    tables = REPORT.render_markdown()
    terminalreporter.section("results")
    terminalreporter.write_line(tables)
    if path := config.getoption("--tables", None):
        path.write_text(tables, encoding="utf-8")
    if path := config.getoption("--chart", None):
        if missing_titles := list_missing_panels(REPORT):
            terminalreporter.write_line(
                f"{path} is unchanged. Not run: {'; '.join(missing_titles)}"
            )
        else:
            path.write_text(draw_chart(REPORT), encoding="utf-8")
