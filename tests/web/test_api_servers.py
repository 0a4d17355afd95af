"""Guards of a paid API on real servers: exact limits, and the slots of streamed exports."""

from collections import Counter
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection

import pytest

from tests.support.helpers import fetch, run_concurrently
from tests.support.servers import wait_until
from tests.web.test_servers import run_web_server
from ttlimit import ConcurrencyLimiter

APPS = "tests.support.api_apps"
GUNICORN = f"gunicorn --log-level error --preload --threads 6 --bind 127.0.0.1:{{port}} {APPS}:"
UVICORN = f"uvicorn --log-level error --port {{port}} --factory {APPS}:"
ALICE_HEADERS = {"Authorization": "Token alice-token"}
EXPORT_LIMIT, EXPORT_COUNT = 3, 20


class APIServer:
    def __init__(self, port, signal_directory, export_limiter):
        self.port, self._signal_directory = port, signal_directory
        self._export_limiter = export_limiter

    def get_free_slot_count(self):
        return self._export_limiter.get_usage("1")[0].remaining

    def check_exports(self, prefix):
        """Request all pending exports in parallel, until each has been admitted once."""
        pending_ids = list(range(EXPORT_COUNT))
        while pending_ids:
            with ExitStack() as stack:
                expected_count = min(EXPORT_LIMIT, len(pending_ids))
                streams = self._start_exports(stack, prefix, pending_ids, expected_count)
                assert len(streams) == expected_count
                assert self.get_free_slot_count() == EXPORT_LIMIT - expected_count
                for export_id, stream in streams.items():
                    pending_ids.remove(export_id)
                    assert stream.readline() == b"row\n"
                    if export_id % 2:  # the other clients disconnect when `stack` closes
                        self._finish_export(export_id, stream)
            wait_until(lambda: self.get_free_slot_count() == EXPORT_LIMIT)

    def _start_exports(self, stack, prefix, export_ids, minimum_count):
        """Return the admitted responses by ID. It retries, since a worker caches a rejection."""
        streams = {}

        def request_remaining_exports():
            remaining_ids = [each for each in export_ids if each not in streams]
            for export_id, response in self._request_exports(stack, prefix, remaining_ids).items():
                if response.status == 200:
                    streams[export_id] = response
                else:
                    assert response.status == 429
            return len(streams) >= minimum_count

        wait_until(request_remaining_exports)
        return streams

    def _request_exports(self, stack, prefix, export_ids):
        connections = [
            stack.enter_context(closing(HTTPConnection("127.0.0.1", self.port, timeout=30)))
            for _ in export_ids
        ]

        def request_export(index):
            path = f"{prefix}/export/{export_ids[index]}"
            connections[index].request("GET", path, headers=ALICE_HEADERS | {"Connection": "close"})
            response = connections[index].getresponse()
            if response.status != 200:
                response.close()  # gunicorn's lingering close delays its other connections
            return response

        responses = run_concurrently(request_export, threads=len(export_ids))
        for response in responses:
            stack.callback(response.close)
        return dict(zip(export_ids, responses))

    def _finish_export(self, export_id, response):
        signal_file = self._signal_directory / str(export_id)
        signal_file.touch()
        assert response.read().endswith(b"end\n")
        signal_file.unlink()


@contextmanager
def run_api_server(command, store, signal_directory, name, workers=2, **environment):
    environment |= {"SIGNAL_DIRECTORY": str(signal_directory), "EXPORT_QUOTA_NAME": name}
    with run_web_server(command, store, workers, **environment) as port:
        export_limiter = ConcurrencyLimiter(
            EXPORT_LIMIT, lease_timeout=3600, store=store, name=name
        )
        yield APIServer(port, signal_directory, export_limiter)


@pytest.fixture(scope="module", params=["redis", "postgres"])
def django_server(request, postgres_server, redis_server, tmp_path_factory):
    redis_server.client.flushall()
    store = redis_server.url if request.param == "redis" else postgres_server.create_schema()
    with run_api_server(
        GUNICORN + "create_django_wsgi_app()",
        store,
        tmp_path_factory.mktemp("signals"),
        "exports",
        DATABASE_URL=postgres_server.create_schema(),
    ) as server:
        yield server


@pytest.mark.parametrize("framework", ["drf", "ninja"])
def test_parallel_requests_admit_exactly_the_limit(django_server, framework):
    port, path = django_server.port, f"/{framework}/reports"
    batches = run_concurrently(
        lambda _: [fetch(port, path, **ALICE_HEADERS).status for _ in range(5)], threads=40
    )
    assert Counter(status for batch in batches for status in batch) == {200: 50, 429: 150}
    assert fetch(port, path, Authorization="Token unknown").status == 401
    response = fetch(port, path, Authorization="Token bob-token")
    assert (response.body, response.headers["X-RateLimit-Remaining"]) == (b'"bob"', "49")


@pytest.mark.parametrize("framework", ["drf", "ninja"])
def test_exports_of_token_user_hold_and_return_slots(django_server, framework):
    django_server.check_exports(f"/{framework}")


@pytest.mark.parametrize(
    ("command", "prefixes"),
    [
        (UVICORN + "create_django_asgi_app", ["", "/ninja"]),
        (UVICORN + "create_fastapi_app", [""]),
        (GUNICORN + "create_flask_app()", [""]),
    ],
    ids=["django-asgi", "fastapi", "flask"],
)
def test_exports_hold_and_return_slots(command, prefixes, redis_server, tmp_path, name):
    with run_api_server(command, redis_server.url, tmp_path, name, workers=1) as server:
        for prefix in prefixes:
            server.check_exports(prefix)
