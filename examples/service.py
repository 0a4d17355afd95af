"""A paid API on Flask: plans, monthly token quotas, usage, concurrent exports and a login ban.

    python examples/service.py [PORT]

    curl -i localhost:8000/getMailInfo
    curl -i localhost:8000/reports -H 'X-API-Key: free-key'     # or paid-key
    curl -i localhost:8000/completions -H 'X-API-Key: free-key' -d prompt='one two three'
    curl localhost:8000/usage -H 'X-API-Key: free-key'
    curl -N localhost:8000/export -H 'X-API-Key: free-key'      # at most three at once
    curl -i localhost:8000/login -d username=demo -d password=wrong     # or password=sesame
    curl localhost:8000/metrics

`gunicorn --chdir examples --workers 2 --threads 4 service:app` serves it too. The limits are shared
by the workers, while the metrics are those of the worker that responds: docs/web-operations.md
shows how to aggregate them.
"""

import logging
import sys
import time
from collections import Counter
from dataclasses import dataclass
from hmac import compare_digest
from threading import Lock

from flask import Blueprint, Flask, g, request

from ttlimit import ConcurrencyLimiter
from ttlimit.web import Rule, WSGIMiddleware, client_ip
from ttlimit.web.flask import Guard


@dataclass(frozen=True)
class Customer:
    id: int
    plan: str
    first_billing_date: str


STORE = "sqlite:///service.db"
PASSWORD_BY_USERNAME = {"demo": b"sesame"}
CUSTOMER_BY_API_KEY = {
    "free-key": Customer(1, "free", "2026-01-15"),
    "paid-key": Customer(2, "paid", "2026-01-31"),
}
REPORT_RATE_BY_PLAN = {"free": "3/min", "paid": "100/min"}
MONTHLY_TOKENS_BY_PLAN = {"free": 1000, "paid": 1_000_000}
MAX_COMPLETION_TOKENS = 200
EXPORT_ROW_COUNT, EXPORT_SECONDS_PER_ROW = 10, 0.5


class Metrics:
    """Decisions by limit and outcome, in Prometheus's text format."""

    def __init__(self):
        self._counts = Counter()
        self._lock = Lock()

    def record_decision(self, event):
        outcome = "admitted" if event.decision.allowed else "refused"
        with self._lock:
            self._counts[event.name, outcome] += 1

    def render_text(self):
        with self._lock:
            counts = sorted(self._counts.items())
        return "# TYPE ttlimit_decisions_total counter\n" + "".join(
            f'ttlimit_decisions_total{{name="{name}",outcome="{outcome}"}} {count}\n'
            for (name, outcome), count in counts
        )


def get_customer_id(request):
    return g.customer.id


def get_report_rate(request):
    return REPORT_RATE_BY_PLAN[g.customer.plan]


def get_token_rate(request):
    return f"{MONTHLY_TOKENS_BY_PLAN[g.customer.plan]}/month from {g.customer.first_billing_date}"


def get_login_key(request):
    """Include the username, so that a login to one account cannot clear another's count."""
    return f"{client_ip(request)} {request.form.get('username', '')}"


def is_auth_error(status):
    return status == 401


def is_success(status):
    return status == 200


RULES = [
    # Without `key`, each of these limits is shared by all clients and all workers.
    Rule("/getMailInfo", "3/s", name="mail-info"),
    Rule("/getUserInfo", "5/2s", name="user-info"),
    # Wrong passwords and API keys from one address share a quota, which no login clears.
    Rule(
        ["/login", "/reports", "/completions", "/usage", "/export"],
        "20/15min",
        key=client_ip,
        count_if=is_auth_error,
        name="auth-errors",
    ),
    Rule("/{rest:path}", "60/min", key=client_ip, default=True, name="default"),
    Rule("/metrics", None),
]

logging.basicConfig(format="%(levelname)s %(name)s %(message)s")
metrics = Metrics()
guard = Guard(store=STORE, on_decision=metrics.record_decision)
app = Flask(__name__)
api = Blueprint("api", __name__)


@api.before_request
def authenticate_customer():
    g.customer = CUSTOMER_BY_API_KEY.get(request.headers.get("X-API-Key"))
    return None if g.customer else ("Unknown API key", 401)


@api.get("/reports")
@guard(get_report_rate, key=get_customer_id, name="reports")
def list_reports():
    return ["a report"]


@api.post("/completions")
@guard(get_token_rate, key=get_customer_id, cost=MAX_COMPLETION_TOKENS, name="tokens")
def create_completion():
    """The guard reserves `MAX_COMPLETION_TOKENS`, and refunds those that are not used."""
    tokens = request.form.get("prompt", "").upper().split()[:MAX_COMPLETION_TOKENS]
    guard.get_permit(request).cost = len(tokens)
    return {"text": " ".join(tokens), "tokens": len(tokens)}


@api.get("/usage")
def get_usage():
    (usage,) = guard.get_limiter("tokens", get_token_rate(request)).get_usage(g.customer.id)
    return {"used": usage.used, "remaining": usage.remaining, "reset_after": usage.reset_after}


@api.get("/export")
@guard(3, key=get_customer_id, limiter=ConcurrencyLimiter, name="exports")
def export_rows():
    def generate_rows():
        for index in range(EXPORT_ROW_COUNT):
            yield f"row {index}\n"
            time.sleep(EXPORT_SECONDS_PER_ROW)  # simulates a slow query

    return generate_rows(), {"Content-Type": "text/csv"}


@app.post("/login")
@guard(
    "5/15min",
    key=get_login_key,
    count_if=is_auth_error,
    reset_if=is_success,
    ban_duration="1h",
    name="login",
)
def log_in():
    expected_password = PASSWORD_BY_USERNAME.get(request.form.get("username"))
    password = request.form.get("password", "").encode()
    if expected_password is None or not compare_digest(password, expected_password):
        return "Wrong username or password", 401
    return "OK"


@app.get("/getMailInfo")
@app.get("/getUserInfo")
@app.get("/about")
def get_info():
    return "OK"


@app.get("/metrics")
def get_metrics():
    return metrics.render_text(), {"Content-Type": "text/plain; charset=utf-8"}


app.register_blueprint(api)
app.wsgi_app = WSGIMiddleware(
    app.wsgi_app, rules=RULES, store=STORE, on_decision=metrics.record_decision
)

if __name__ == "__main__":
    port = int(sys.argv[1]) if sys.argv[1:] else 8000
    print(f"try http://127.0.0.1:{port}/getMailInfo", flush=True)
    app.run("127.0.0.1", port)
