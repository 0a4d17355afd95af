"""A fake third-party API that enforces exact sliding-window limits, with random latency.

    python examples/strict_server.py [PORT]

`GET /page` counts against 10 requests per second. `GET /completion?tokens=N` also counts N against
2,000 tokens per second, and `POST /v1/messages` responds in the format of Anthropic's API, as
an event stream if the request asks for one. A request that exceeds a limit gets 429 with
Retry-After.
"""

import json
import random
import sys
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qs, urlsplit


class Response(NamedTuple):
    status: int
    headers: dict
    body: dict | str


def format_event_stream(text, usage):
    """Return a message of one text block as the server-sent events of Anthropic's API."""
    events = {
        "message_start": {"message": {"role": "assistant", "content": [], "usage": usage}},
        "content_block_start": {"index": 0, "content_block": {"type": "text", "text": ""}},
        "content_block_delta": {"index": 0, "delta": {"type": "text_delta", "text": text}},
        "content_block_stop": {"index": 0},
        "message_delta": {"delta": {"stop_reason": "end_turn"}, "usage": usage},
        "message_stop": {},
    }
    return "".join(
        f"event: {name}\ndata: {json.dumps({'type': name, **fields})}\n\n"
        for name, fields in events.items()
    )


class StrictServer(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, port=0, requests=10, tokens=2000, jitter=0.03):
        super().__init__(("127.0.0.1", port), RequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests, self.tokens, self.jitter = requests, tokens, jitter
        self.served = []  # (time, tokens)
        self.refused = 0
        self.lock = threading.Lock()

    def try_acquire(self, tokens):
        with self.lock:
            now = time.monotonic()
            recent_costs = [
                cost for served_at, cost in self.served[-self.requests :] if now - served_at < 1
            ]
            if len(recent_costs) == self.requests or sum(recent_costs) + tokens > self.tokens:
                self.refused += 1
                return False
            self.served.append((now, tokens))
            return True

    def build_response(self, path, body):
        tokens = int(parse_qs(urlsplit(path).query).get("tokens", ["0"])[0])
        if not self.try_acquire(tokens):
            return Response(429, {"Retry-After": 1}, {"tokens": 0})
        if path == "/v1/messages":
            usage = {"input_tokens": len(str(body["messages"])) // 4, "output_tokens": 2}
            if body.get("stream"):
                headers = {"Content-Type": "text/event-stream"}
                return Response(200, headers, format_event_stream("Hello.", usage))
            return Response(
                200, {}, {"content": [{"type": "text", "text": "Hello."}], "usage": usage}
            )
        return Response(200, {}, {"tokens": tokens})

    @contextmanager
    def running(self):
        threading.Thread(target=self.serve_forever, args=(0.01,)).start()
        try:
            yield self
        finally:
            self.shutdown()
            self.server_close()


class RequestHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        request_body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        time.sleep(random.uniform(0, self.server.jitter))  # simulates inbound network latency
        response = self.server.build_response(self.path, json.loads(request_body or "{}"))
        self.send_response(response.status)
        for name, value in {"Content-Type": "application/json", **response.headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        body = response.body if isinstance(response.body, str) else json.dumps(response.body)
        self.wfile.write(body.encode())

    do_POST = do_GET

    def log_message(self, *args):
        pass


if __name__ == "__main__":
    server = StrictServer(int(sys.argv[1]) if sys.argv[1:] else 8001)
    print("serving on", server.url, flush=True)
    server.serve_forever()
