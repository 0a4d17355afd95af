"""A loopback API that records each request, and enforces a quota on the test's clock."""

import json
import math
import threading
from collections import deque
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

TIMEOUT_SECONDS = 30
"""How long a test waits for an event before it fails."""


class Reply(NamedTuple):
    status: int | None = 200
    """None closes the connection without a response."""
    headers: dict | None = None
    body: bytes = b"{}"
    before_headers: object = bool
    before_body: object = bool


DISCONNECT = Reply(status=None)


def make_redirect(url):
    return Reply(302, {"Location": url})


def make_429_reply(seconds):
    return Reply(429, {"Retry-After": seconds})


def make_quota_headers(remaining, reset_after):
    return {"X-RateLimit-Remaining": remaining, "X-RateLimit-Reset-After": f"{reset_after:.6f}"}


class ResponseBlocker(threading.Event):
    """As a callback of a `Reply`, it blocks the response until the event is set."""

    def __call__(self):
        self.wait(TIMEOUT_SECONDS)


class ReceivedRequest(NamedTuple):
    time: float
    target: str
    headers: dict
    status: int | None


class RollingWindow:
    def __init__(self, limit, period):
        self.limit, self.period, self.expiry_times = limit, period, []

    def compute_expiry(self, now):
        return now + self.period

    def handle_request(self, now):
        self.expiry_times = [
            expires_at for expires_at in self.expiry_times if expires_at - now > 1e-6
        ]
        is_allowed = len(self.expiry_times) < self.limit
        if is_allowed:
            self.expiry_times.append(self.compute_expiry(now))
        headers = make_quota_headers(
            self.limit - len(self.expiry_times), self.expiry_times[0] - now
        )
        return Reply(200 if is_allowed else 429, headers)


class FixedWindow(RollingWindow):
    def compute_expiry(self, now):
        return self.expiry_times[0] if self.expiry_times else now + self.period


class TokenBucket:
    """With OpenAI's headers, whose reset is the time until the bucket is full."""

    def __init__(self, limit, period):
        self.limit, self.interval_seconds, self.full_at = limit, period / limit, 0

    def handle_request(self, now):
        refill_seconds = max(self.full_at - now, 0)
        token_count = math.floor(self.limit - refill_seconds / self.interval_seconds + 1e-6)
        is_allowed = token_count >= 1
        refill_seconds += self.interval_seconds * is_allowed
        self.full_at = now + refill_seconds
        headers = {
            "x-ratelimit-limit-requests": self.limit,
            "x-ratelimit-remaining-requests": token_count - is_allowed,
            "x-ratelimit-reset-requests": f"{refill_seconds:.6f}s",
        }
        return Reply(200 if is_allowed else 429, headers)


class ApiServer(ThreadingHTTPServer):
    """Sends its `queued_replies` first, and then the replies of its `quota`.

    It responds to any URL itself, so it can also act as a proxy.
    """

    request_queue_size = 128

    def __init__(self, clock):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.host = f"127.0.0.1:{self.server_port}"
        self.url = f"http://{self.host}/"
        self.queued_replies, self.quota, self.received_requests = deque(), None, []
        self._clock, self._started_at, self._lock = clock, clock(), threading.Lock()

    def queue_replies(self, *replies):
        self.queued_replies.extend(replies)

    @property
    def times(self):
        """The arrival time of each request, in seconds since the server started."""
        return [round(request.time, 2) for request in self.received_requests]

    @property
    def statuses(self):
        return [request.status for request in self.received_requests]

    def select_reply(self, target, headers):
        with self._lock:
            now = self._clock() - self._started_at
            if self.queued_replies:
                reply = self.queued_replies.popleft()
            else:
                reply = self.quota.handle_request(now) if self.quota else Reply()
            self.received_requests.append(ReceivedRequest(now, target, headers, reply.status))
            return reply

    def handle_error(self, request, address):
        """Ignore the error: a cancelled client disconnects before its response is written."""

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.002,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        reply = self.server.select_reply(self.path, self.headers)
        reply.before_headers()
        if reply.status is None:
            return
        self.send_response(reply.status)
        default_headers = {"Content-Type": "application/json", "Content-Length": len(reply.body)}
        for name, value in (
            default_headers | {"Connection": "close"} | (reply.headers or {})
        ).items():
            self.send_header(name, str(value))
        self.end_headers()
        reply.before_body()
        self.wfile.write(reply.body)

    do_POST = do_GET

    def log_message(self, *args):
        pass


def make_event_stream(name, data):
    body = f"event: {name}\ndata: {json.dumps(data)}\n\n".encode()
    return Reply(headers={"Content-Type": "text/event-stream"}, body=body)
