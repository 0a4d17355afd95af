"""The programs in examples/, run as a user runs them."""

import re
import runpy
import subprocess
import sys
from datetime import UTC, datetime

import pytest

from examples.strict_server import StrictServer
from tests.support.helpers import ROOT, fetch
from tests.support.servers import find_free_port, run_server
from ttlimit.testing import fake_time

DAY_SECONDS = 86400
FREE_PLAN, PAID_PLAN = {"X-API-Key": "free-key"}, {"X-API-Key": "paid-key"}


def run_example(name, *args):
    command = [sys.executable, ROOT / "examples" / name, *args]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def test_demo_prints_burst_and_window_counts():
    output = run_example("demo.py")
    assert "150 calls at once: 100 passed, 50 refused" in output
    assert re.findall(r"window \d: (\d+) passed", output) == ["100"] * 3


def test_scraper_gets_no_429_from_either_host():
    with StrictServer().running() as first, StrictServer().running() as second:
        output = run_example(
            "scraper.py", *[f"{s.url}/page/{n}" for n in range(25) for s in (first, second)]
        )
    assert output.count("200 ") == 50 and first.refused == second.refused == 0


def test_token_client_gets_no_429():
    with StrictServer().running() as server:
        assert run_example("token_client.py", server.url) == "15 answers, 2550 tokens\n"
    assert server.refused == 0


def test_token_client_respects_retry_after():
    with StrictServer(requests=8).running() as server:
        assert run_example("token_client.py", server.url) == "15 answers, 2550 tokens\n"
    assert 1 <= server.refused <= 4


@pytest.fixture
def service(tmp_path):
    """The process of the example service, with a `port` attribute."""
    port = find_free_port()
    command = [sys.executable, ROOT / "examples" / "service.py", str(port)]
    with run_server(command, port, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as server:
        server.port = port
        yield server


def fetch_statuses(service, count, path, **options):
    return [fetch(service.port, path, **options).status for _ in range(count)]


def test_service_limits_each_endpoint(service):
    for path, limit in [("/getMailInfo", 3), ("/getUserInfo", 5)]:
        responses = [fetch(service.port, path) for _ in range(limit + 1)]
        assert [response.body for response in responses[:-1]] == [b"OK"] * limit
        assert responses[-1].status == 429
        assert b"too frequent, try again later" in responses[-1].body
    service.terminate()
    log = service.stderr.read()
    assert "WARNING ttlimit path=/getMailInfo period=1s limit=3 count=3 refused=1" in log
    assert "WARNING ttlimit path=/getUserInfo period=2s limit=5 count=5 refused=1" in log


def test_service_limits_each_api_key_by_plan(service):
    assert fetch_statuses(service, 4, "/reports", **FREE_PLAN) == [200] * 3 + [429]
    assert fetch_statuses(service, 25, "/reports", **PAID_PLAN) == [200] * 25
    assert fetch_statuses(service, 21, "/reports", **{"X-API-Key": "unknown"}) == [401] * 20 + [429]


def test_service_default_limit_appears_in_metrics_and_exempts_metrics_endpoint(service):
    assert fetch_statuses(service, 61, "/about") == [200] * 60 + [429]
    assert fetch(service.port, "/metrics").body.decode().splitlines()[1:] == [
        'ttlimit_decisions_total{name="default",outcome="admitted"} 60',
        'ttlimit_decisions_total{name="default",outcome="refused"} 1',
    ]


@pytest.fixture
def clock():
    with fake_time(start=datetime(2027, 2, 10, tzinfo=UTC)) as clock:
        yield clock


@pytest.fixture
def client(clock, tmp_path, monkeypatch):
    """A test client of the example service, in this process and on `clock`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("logging.basicConfig", lambda **options: None)
    return runpy.run_path(str(ROOT / "examples" / "service.py"))["app"].test_client()


def request_completion(client, token_count, headers=FREE_PLAN):
    form = {"prompt": "word " * token_count}
    return client.post("/completions", data=form, headers=headers, buffered=True)


def get_usage(client, headers=FREE_PLAN):
    return client.get("/usage", headers=headers, buffered=True).json


def attempt_logins(client, count, password, username="demo"):
    form = {"username": username, "password": password}
    return [client.post("/login", data=form, buffered=True).status_code for _ in range(count)]


def test_service_reports_settled_token_cost_for_each_customer(client):
    assert request_completion(client, 3).json["tokens"] == 3
    assert [get_usage(client)[field] for field in ("used", "remaining")] == [3, 997]
    assert get_usage(client, PAID_PLAN)["used"] == 0


def test_service_resets_monthly_quota_on_each_billing_day(client, clock):
    assert [request_completion(client, 200).status_code for _ in range(6)] == [200] * 5 + [429]
    request_completion(client, 7, PAID_PLAN)
    assert get_usage(client)["reset_after"] == pytest.approx(5 * DAY_SECONDS)  # February 15
    assert get_usage(client, PAID_PLAN)["reset_after"] == pytest.approx(18 * DAY_SECONDS)
    clock.advance(5 * DAY_SECONDS - 1)
    assert request_completion(client, 1).status_code == 429
    clock.advance(1)
    assert request_completion(client, 1).status_code == 200
    assert (get_usage(client)["used"], get_usage(client, PAID_PLAN)["used"]) == (1, 7)


def test_service_streams_three_exports_per_customer_and_frees_slot_on_disconnect(client):
    responses = [client.get("/export", headers=FREE_PLAN) for _ in range(4)]
    assert responses[3].json["reason"] == "concurrency"
    responses.append(client.get("/export", headers=PAID_PLAN))
    responses[0].close()
    responses += [client.get("/export", headers=FREE_PLAN) for _ in range(2)]
    assert [response.status_code for response in responses] == [200, 200, 200, 429, 200, 200, 429]
    for response in responses:
        response.close()


def test_service_bans_login_for_an_hour_after_five_failures(client, clock):
    assert attempt_logins(client, 6, "wrong") == [401] * 5 + [429]
    clock.advance(3599)
    assert attempt_logins(client, 1, "sesame") == [429]
    clock.advance(1)
    assert attempt_logins(client, 6, "sesame") == [200] * 6


def test_service_login_clears_failure_count_of_its_username_only(client):
    assert attempt_logins(client, 4, "wrong") == [401] * 4
    assert attempt_logins(client, 5, "wrong", username="other") == [401] * 5
    assert attempt_logins(client, 1, "sesame") == [200]
    assert attempt_logins(client, 6, "wrong") == [401] * 5 + [429]
    assert attempt_logins(client, 1, "wrong", username="other") == [429]
