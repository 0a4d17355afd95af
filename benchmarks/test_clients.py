"""HTTP clients: requests rejected by local servers whose limits are published."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from .api_servers import (
    CrawlSite,
    EmptyBucketApi,
    FixedWindowApi,
    StallingSite,
    compute_quota_utilization,
)
from .http_clients import (
    ALL_COMPETITORS,
    COMPETITORS_BY_LIBRARY,
    ClientConfig,
    Workload,
    fetch_all,
    fetch_with_default_library,
    report_concurrent_runs,
)
from .report import Table


@pytest.mark.parametrize("library", COMPETITORS_BY_LIBRARY)
def test_crawl_with_redirects_and_retries(report, select_size, library):
    def crawl(competitor):
        limit = select_size(10, 2)
        sites = [CrawlSite(limit) for _ in range(3)]
        for site, redirect_target in zip(sites, sites[1:] + sites[:1]):
            site.redirect_target = redirect_target
        workload = Workload(select_size(120, 9), worker_count=24)
        fetch_all(library, competitor, sites, ClientConfig(limit), workload)
        if rejected_count := sum(site.refused for site in sites):
            return str(rejected_count)
        return f"0, at {sum(map(compute_quota_utilization, sites)) / len(sites):.0%}"

    report_concurrent_runs(
        report,
        Table.CLIENTS,
        f"120 URLs on three strict hosts, {library}",
        COMPETITORS_BY_LIBRARY[library],
        crawl,
    )


def test_partially_used_server_quota(report, select_size):
    def run_competitor(competitor):
        server = FixedWindowApi(50, period_seconds=5, initial_used_count=30)
        config = ClientConfig(50, period_seconds=5)
        fetch_with_default_library(competitor, server, config, Workload(select_size(40, 4)))
        return str(server.refused)

    report_concurrent_runs(
        report,
        Table.CLIENTS,
        "40 calls, when another program has used 30 of 50",
        ALL_COMPETITORS,
        run_competitor,
    )


def test_client_limit_above_server_limit(report, select_size):
    def run_competitor(competitor):
        server = FixedWindowApi(20, period_seconds=2)
        config = ClientConfig(40, period_seconds=2)
        fetch_with_default_library(competitor, server, config, Workload(select_size(160, 4)))
        return f"{server.rejected_after_first_window} ({server.refused} in all)"

    case = "160 calls at twice the server's limit, after the first window"
    report_concurrent_runs(report, Table.CLIENTS, case, ALL_COMPETITORS, run_competitor)


def test_stalled_connection_pool(report, select_size):
    config, workload = ClientConfig(5, pool_size=2), Workload(select_size(30, 4), worker_count=30)

    def count_rejections(library, competitor):
        server = StallingSite(config.limit, config.pool_size, stall_seconds=select_size(4, 0.1))
        fetch_all(library, competitor, [server], config, workload)
        return server.refused

    cells = [(library, name) for library, names in COMPETITORS_BY_LIBRARY.items() for name in names]
    with ThreadPoolExecutor(len(cells)) as pool:
        for (library, competitor), count in zip(cells, pool.map(count_rejections, *zip(*cells))):
            report.add_cell(Table.CLIENT_POOL, library, str(count), competitor)


@pytest.mark.parametrize(("unit", "cost"), [("requests", 1), ("tokens", 200)])
def test_emptied_token_bucket(report, select_size, unit, cost):
    config = ClientConfig(300, period_seconds=60, is_token_bucket=True, cost=cost)
    workload = Workload(select_size(500, 2), duration_seconds=12, sequential_count=1)

    def run_competitor(competitor):
        server = EmptyBucketApi(unit, config.limit * cost, config.period_seconds, cost)
        fetch_with_default_library(competitor, server, config, workload)
        utilization = server.compute_refill_utilization(workload.duration_seconds)
        return f"{server.refused - 1}, at {utilization:.0%}"

    case = f"{config.limit * cost:,} {unit} per minute" + f", {cost} per request" * (cost > 1)
    report_concurrent_runs(report, Table.CLIENT_EMPTY_BUCKET, case, ALL_COMPETITORS, run_competitor)
