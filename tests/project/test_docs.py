"""The docs' examples run, their links resolve, and they list every public name."""

import os
import re
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import pytest

import ttlimit
import ttlimit.clients
import ttlimit.web
from benchmarks.picture import draw_picture
from examples.strict_server import StrictServer
from tests.project.code_blocks import extract_code_blocks
from tests.support.helpers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
WEB, OPERATIONS = ROOT / "docs" / "web.md", ROOT / "docs" / "web-operations.md"
BILLING = ROOT / "docs" / "web-billing.md"
RECIPES = ROOT / "docs" / "recipes.md"
"""Its sections are independent, and tests/clients/test_recipes.py runs each one."""
DJANGO_SETTINGS = """
SECRET_KEY = "test"
ALLOWED_HOSTS = ["testserver"]
ROOT_URLCONF = "__main__"
INSTALLED_APPS = ["django.contrib.auth", "django.contrib.contenttypes"]
"""


@pytest.fixture
def strict_server():
    with StrictServer().running() as server:
        yield server


@pytest.fixture
def run_page(tmp_path, request):
    """A function that runs a page's Python examples, followed by `extra_code`."""

    def run(page, extra_code="", arguments=()):
        code = extract_code_blocks(page, "python") + dedent(extra_code)
        for url, server in [
            ("redis://localhost", "redis_server"),
            ("postgresql://localhost/app", "postgres_server"),
            ("http://127.0.0.1:8001", "strict_server"),
        ]:
            if url in code:
                code = code.replace(url, request.getfixturevalue(server).url)
        (tmp_path / "settings.py").write_text(DJANGO_SETTINGS)
        environment = os.environ | {"DJANGO_SETTINGS_MODULE": "settings"}
        (tmp_path / "page.py").write_text(code, "utf-8")  # a file, for a pool's workers to import
        command = [sys.executable, *arguments, "page.py"]
        result = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    return run


def run_shell(page, directory):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = {"PATH": path, "HOME": directory, "PYTHONPATH": ROOT}
    return subprocess.check_output(
        ["sh", "-ec", extract_code_blocks(page, "sh")], cwd=directory, env=environment
    )


@pytest.mark.parametrize(
    "page",
    [p for p in PAGES if p != RECIPES and extract_code_blocks(p, "python")],
    ids=lambda p: p.name,
)
def test_python_examples_run(page, run_page):
    run_page(page)


def test_command_line_examples_run(tmp_path):
    output = run_shell(ROOT / "docs" / "command-line.md", tmp_path)
    assert output.startswith(b'hello\nsend it\n1\n2\n3\n4\n5\n{"allowed": true')


def test_guard_examples_apply_rate_per_user(run_page):
    extra_code = """
        from types import SimpleNamespace

        import django
        from django.test import Client, RequestFactory
        from django.urls import path
        from fastapi.testclient import TestClient
        from rest_framework.test import force_authenticate

        django.setup()
        urlpatterns = [path("ninja/", ninja_api.urls)]

        def in_fastapi(name):
            return TestClient(api).get("/reports", headers={"X-User": name})

        def in_flask(name):
            return app.test_client().get("/reports", headers={"X-User": name})

        def in_django(name):
            request, user = RequestFactory().get("/reports"), USERS[name]
            request.user = SimpleNamespace(pk=user["id"], plan=user["plan"], is_authenticated=True)
            return django_reports(request)

        def in_drf(name):
            request, user = RequestFactory().get("/reports"), USERS[name]
            force_authenticate(request, SimpleNamespace(pk=user["id"], plan=user["plan"]))
            return Reports.as_view()(request)

        def in_ninja(name):
            return Client().get("/ninja/reports", headers={"X-User": name})

        for get in in_fastapi, in_flask, in_django, in_drf, in_ninja:
            ann = [get("ann").status_code for _ in range(4)]
            print(*ann, get("bob").headers["X-RateLimit-Remaining"])
    """
    assert run_page(WEB, extra_code).splitlines() == ["200 200 200 429 999"] * 5


def test_blueprint_ietf_header_and_websocket_examples(run_page):
    extra_code = """
        from fastapi.testclient import TestClient

        from ttlimit.testing import fake_time

        user_headers = {"X-User": next(iter(USERS))}
        with fake_time():
            client = create_app().test_client()
            assert [client.get("/search").status_code for _ in range(3)] == [200, 200, 429]
            with TestClient(api).websocket_connect("/chat", headers=dict(user_headers)) as chat:
                for expected in [{"text": "hi"}] * 20 + [{"retry_after": 60}]:
                    chat.send_text("hi")
                    assert chat.receive_json() == expected
            headers = app.test_client().get("/status", headers=user_headers).headers
        for name in "RateLimit", "RateLimit-Policy":
            print(f"{name}: {headers[name]}")
    """
    assert run_page(WEB, extra_code).strip() == extract_code_blocks(WEB, "text").strip()


def test_billing_examples_settle_costs_hold_slots_and_ban(run_page):
    extra_code = """
        client = app.test_client()
        client.post("/completions", data={"prompt": "one two three"})
        print(client.get("/usage").json["remaining"])
        exports = [client.get("/export") for _ in range(4)]
        print(*[response.status_code for response in exports])
        for response in exports:
            response.close()
        passwords = ["wrong", "sesame", *["wrong"] * 5, "sesame"]
        logins = [client.post("/login", data={"password": password}) for password in passwords]
        print(*[response.status_code for response in logins], logins[-1].headers["Retry-After"])
    """
    assert run_page(BILLING, extra_code).splitlines() == [
        "997",
        "200 200 200 429",
        "401 200 401 401 401 401 401 429 3600",
    ]


def test_testing_recipe_passes_twice(run_page):
    for _ in range(2):
        assert "2 passed" in run_page(OPERATIONS, arguments=["-m", "pytest"])


def test_metrics_recipes_count_admissions_and_rejections(run_page, tmp_path, monkeypatch):
    (tmp_path / "metrics").mkdir()
    monkeypatch.setenv("PROMETHEUS_MULTIPROC_DIR", str(tmp_path / "metrics"))
    extra_code = """
        from opentelemetry.sdk.metrics import MeterProvider
        from opentelemetry.sdk.metrics.export import InMemoryMetricReader

        reader = InMemoryMetricReader()
        metrics.set_meter_provider(MeterProvider([reader]))
        guards = {"a": prometheus_guard, "b": opentelemetry_guard}
        for name, watched in guards.items():
            app.add_url_rule(f"/{name}", name, watched("2/h", name=name)(lambda: "OK"))
        for name in [*guards] * 3:
            app.test_client().get(f"/{name}")

        print(app.test_client().get("/metrics").text)
        (metric,) = reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
        for point in metric.data.data_points:
            print(metric.name, *point.attributes.values(), point.value)
    """
    assert set(run_page(OPERATIONS, extra_code).splitlines()) >= {
        'ttlimit_decisions_total{name="a",outcome="admitted"} 2.0',
        'ttlimit_decisions_total{name="a",outcome="refused"} 1.0',
        "ttlimit.decisions b True 2",
        "ttlimit.decisions b False 1",
    }
    assert set(run_page(OPERATIONS, extra_code).splitlines()) >= {  # the sum of both processes
        'ttlimit_decisions_total{name="a",outcome="admitted"} 2.0',
        'ttlimit_decisions_total{name="a",outcome="refused"} 4.0',
    }


def test_unblocking_recipe_finds_and_resets_client(run_page, tmp_path):
    extra_code = """
        for _ in range(4):
            reply = app.test_client().post("/export", headers={"X-Forwarded-For": "192.0.2.1"})
            print(reply.status_code)
    """
    assert run_page(OPERATIONS, extra_code).split() == ["200", "200", "200", "429"]
    assert b"'exports' counter '192.0.2.1': 3 used" in run_shell(OPERATIONS, tmp_path)
    assert run_page(OPERATIONS, extra_code).split() == ["200", "200", "200", "429"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        text = (page.parent / file if file else page).read_text("utf-8")
        headings = [line.lower().replace(" ", "-") for line in re.findall(r"(?m)^#+ (.*)", text)]
        assert not anchor or anchor in headings


def test_reference_lists_every_public_name():
    reference = (ROOT / "docs" / "reference.md").read_text("utf-8")
    calls = [name for name in dir(ttlimit.Limiter) if not name.startswith("_")]
    names = [*ttlimit.__all__, *ttlimit.clients.__all__, *ttlimit.web.__all__, *calls]
    assert [name for name in names if not re.search(rf"[`.]{name}\b", reference)] == []


def test_picture_matches_limiter_behaviour():
    assert (ROOT / "docs" / "limiters.svg").read_text("utf-8") == draw_picture()
