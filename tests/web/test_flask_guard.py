"""Flask's app factories, blueprints, subdomains and streamed responses."""

from io import BytesIO

import flask
import pytest

from ttlimit import ConcurrencyLimiter
from ttlimit.web.flask import Guard


def collect_statuses(app, *paths, method="GET"):
    return [app.test_client().open(path, method=method).status_code for path in paths]


def create_app(view, **config):
    app = flask.Flask("site")
    app.config.update(config)
    app.get("/")(view)
    return app


def test_each_app_has_options_of_its_own_config():
    guard = Guard()
    view = guard("1/h")(lambda: "")
    apps = [
        create_app(view, TTLIMIT_STORE="memory://", TTLIMIT_ENABLED=is_enabled)
        for is_enabled in (True, True, False)
    ]
    for app in apps:
        guard.init_app(app)
    assert [collect_statuses(app, "/", "/")[1] for app in apps] == [429, 429, 200]


def test_guard_without_store_raises():
    guard = Guard()
    app = create_app(guard("1/h")(lambda: ""), TESTING=True)
    with pytest.raises(RuntimeError, match="init_app"):
        collect_statuses(app, "/")
    with pytest.raises(TypeError, match="TTLIMIT_STORE"):
        guard.init_app(app)


def test_blueprint_guard_runs_after_authentication_on_nested_routes():
    parent, child = flask.Blueprint("parent", "site"), flask.Blueprint("child", "site")
    Guard(store="memory://")("1/h", key=lambda request: flask.g.user)(parent)
    child.before_request(lambda: setattr(flask.g, "user", flask.request.args["user"]))
    child.get("/items")(lambda: "")
    parent.register_blueprint(child)
    app = create_app(lambda: "")
    app.register_blueprint(parent, url_prefix="/api")
    assert collect_statuses(app, "/api/items?user=a", method="OPTIONS") == [200]
    paths = [f"/api/items?user={user}" for user in "aab"]
    assert collect_statuses(app, *paths, "/", "/") == [200, 429, 200, 200, 200]


def test_guard_on_registered_blueprint_raises():
    blueprint = flask.Blueprint("api", "site")
    flask.Flask("site").register_blueprint(blueprint)
    with pytest.raises(AssertionError, match="already been registered"):
        Guard(store="memory://")("1/h")(blueprint)


def test_each_host_has_its_own_quota():
    app = flask.Flask("site", host_matching=True, static_folder=None)
    view = Guard(store="memory://")("1/h")(lambda: "")
    for host in ("a.test", "b.test"):
        app.get("/", host=host)(view)
    urls = "http://a.test/", "http://a.test/", "http://b.test/"
    assert collect_statuses(app, *urls) == [200, 429, 200]


@pytest.mark.parametrize(
    "view", [lambda: iter("abc"), lambda: flask.send_file(BytesIO(b"abc"), "text/plain")]
)
def test_streamed_response_holds_slot_until_it_is_closed(view):
    app = create_app(Guard(store="memory://")(1, limiter=ConcurrencyLimiter)(view))
    with app.test_client().get("/"):
        assert collect_statuses(app, "/") == [429]
    assert app.test_client().get("/").text == "abc"


def test_cost_is_settled_after_interrupted_stream():
    guard = Guard(store="memory://")

    def stream_tokens():
        permit = guard.get_permit(flask.request)

        def generate_tokens():
            try:
                yield from "abc"
            finally:
                permit.cost = 7

        return generate_tokens()

    app = create_app(guard("99/h", cost=50, name="tokens")(stream_tokens))
    app.test_client().get("/").close()
    assert guard.get_limiter("tokens", "99/h").get_usage()[0].used == 7


def test_slot_is_freed_if_exception_propagates():
    guard = Guard(store="memory://")
    app = create_app(guard(1, limiter=ConcurrencyLimiter)(lambda: 1 / 0), TESTING=True)
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            collect_statuses(app, "/")


def test_error_page_holds_no_slot():
    app = create_app(
        Guard(store="memory://")(1, limiter=ConcurrencyLimiter)(lambda: flask.abort(404))
    )
    responses = [app.test_client().get("/") for _ in range(2)]
    assert [response.status_code for response in responses] == [404, 404]


def test_guard_on_both_blueprint_and_lambda_view_charges_once():
    limit, app = Guard(store="memory://")("2/h", name="api"), flask.Flask("site")
    blueprint = limit(flask.Blueprint("api", "site"))
    blueprint.add_url_rule("/", "index", limit(lambda: ""))

    @blueprint.get("/about")
    def get_about():
        return ""

    app.register_blueprint(blueprint)
    assert collect_statuses(app, "/", "/", "/") == [200, 200, 429]
