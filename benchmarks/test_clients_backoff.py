"""HTTP clients: a limit that is configured too high, and 429 responses without headers."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from itertools import product

from tests.support.client_servers import FixedWindow, RollingWindow, TokenBucket

from .api_servers import UnpublishedLimitApi
from .http_clients import ALL_COMPETITORS, ClientConfig, Workload, fetch_with_default_library
from .report import Table

SERVER_LIMIT, DURATION_SECONDS = 12, 60
QUOTA_CLASSES = {
    "Sliding window": RollingWindow,
    "Token bucket": TokenBucket,
    "Fixed window": FixedWindow,
}
CASES = list(product(QUOTA_CLASSES, [2, 3]))
"""The server's algorithm, and the client's limit as a multiple of `SERVER_LIMIT`."""


def run_case(competitor, workload, case):
    algorithm, factor = case
    server = UnpublishedLimitApi(QUOTA_CLASSES[algorithm](SERVER_LIMIT, 1))
    fetch_with_default_library(competitor, server, ClientConfig(factor * SERVER_LIMIT), workload)
    rejected_share = server.refused / (server.refused + len(server.served))
    return f"{rejected_share:.1%}, at {server.compute_utilization(DURATION_SECONDS):.0%}"


def run_all_cases(workload, competitor):
    with ThreadPoolExecutor(len(CASES)) as pool:
        return list(pool.map(partial(run_case, competitor, workload), CASES))


def test_unpublished_limit(report, select_size):
    """Each competitor has a process, so that one's rejected requests do not hold another's GIL."""
    page_count = select_size(4 * SERVER_LIMIT * DURATION_SECONDS, 2)
    workload = Workload(page_count, duration_seconds=DURATION_SECONDS)
    with ProcessPoolExecutor(len(ALL_COMPETITORS), multiprocessing.get_context("fork")) as pool:
        columns = pool.map(partial(run_all_cases, workload), ALL_COMPETITORS)
        for competitor, results in zip(ALL_COMPETITORS, columns):
            for (algorithm, factor), result in zip(CASES, results):
                case = f"{algorithm}, client at {factor}× the limit"
                report.add_cell(Table.CLIENT_BACKOFF, case, result, competitor)
