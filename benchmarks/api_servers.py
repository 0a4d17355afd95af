"""Local fakes of third-party APIs. Each enforces its limit and counts rejected requests."""

import json
import random
import time
from math import ceil
from typing import NamedTuple

from examples.strict_server import RequestHandler, Response, StrictServer
from tests.support.client_servers import TokenBucket


def compute_quota_utilization(server):
    """Return a `StrictServer`'s throughput over its limit, between its first and last period."""
    request_times, limit = [served_at for served_at, _ in server.served], server.requests
    elapsed_seconds = (sum(request_times[-limit:]) - sum(request_times[:limit])) / limit
    return (len(request_times) - limit) / limit / elapsed_seconds


def list_served_costs(server, start_time, duration_seconds):
    return [cost for served_at, cost in server.served if served_at - start_time < duration_seconds]


class CrawlSite(StrictServer):
    """Redirects every fourth page to `redirect_target`, and fails every tenth once with 503."""

    def __init__(self, requests):
        super().__init__(requests=requests, jitter=0.15)
        self.redirect_target = self
        self._failed_paths = set()

    def build_response(self, path, body):
        response = super().build_response(path, body)
        _, directory, page_number = path.split("/")
        if response.status == 429 or directory == "moved":
            return response
        if int(page_number) % 4 == 1:
            return Response(
                302, {"Location": f"{self.redirect_target.url}/moved/{page_number}"}, {}
            )
        if int(page_number) % 10 == 0 and path not in self._failed_paths:
            self._failed_paths.add(path)
            return Response(503, {}, {})
        return response


class StallingSite(StrictServer):
    """Counts every request on arrival, and delays its first `stall_count` responses."""

    def __init__(self, requests, stall_count, stall_seconds):
        super().__init__(requests=requests)
        self._delays_seconds = iter([stall_seconds] * stall_count)

    def build_response(self, path, body):
        response = super().build_response(path, body)
        with self.lock:
            delay_seconds = next(self._delays_seconds, 0)
        time.sleep(delay_seconds)
        return response


class UnpublishedLimitApi(StrictServer):
    """Enforces `quota`, whose period is one second, and sends no rate limit headers."""

    def __init__(self, quota):
        super().__init__(requests=quota.limit)
        self._quota = quota

    def build_response(self, path, body):
        with self.lock:
            now = time.monotonic()
            status = self._quota.handle_request(now).status
            if status == 429:
                self.refused += 1
            else:
                self.served.append((now, 1))
        return Response(status, {}, {})

    def compute_utilization(self, duration_seconds):
        """Return the requests served in `duration_seconds` over the most that `quota` allows."""
        initial_count = self.requests if isinstance(self._quota, TokenBucket) else 0
        served_count = sum(list_served_costs(self, self.served[0][0], duration_seconds))
        return served_count / (initial_count + self.requests * duration_seconds)


class FixedWindowApi(StrictServer):
    """A fixed window with GitHub's headers. The first window starts at `initial_used_count`."""

    def __init__(self, requests, period_seconds, initial_used_count=0):
        super().__init__(requests=requests)
        self.rejected_after_first_window = 0
        self._period_seconds, self._used_count = period_seconds, initial_used_count
        self._window_end = self._first_window_end = None

    def build_response(self, path, body):
        with self.lock:
            now = time.time()
            if self._window_end is None:
                self._window_end = self._first_window_end = int(now) + self._period_seconds
            elif now >= self._window_end:
                self._window_end, self._used_count = int(now) + self._period_seconds, 0
            is_allowed = self._used_count < self.requests
            if is_allowed:
                self._used_count += 1
            else:
                self.refused += 1
                self.rejected_after_first_window += now >= self._first_window_end
            headers = {
                "X-RateLimit-Remaining": self.requests - self._used_count,
                "X-RateLimit-Reset": self._window_end,
            }
        return Response(200 if is_allowed else 429, headers, {})


class OpenAiBucket:
    """A token bucket of `unit`, "requests" or "tokens". The server's lock guards it."""

    def __init__(self, unit, capacity, period_seconds):
        self.unit, self.capacity, self.refill_per_second = unit, capacity, capacity / period_seconds
        self._available, self._updated_at = capacity, time.monotonic()

    def add_tokens(self, count):
        """Refill the bucket, and then add `count`, which is negative for a charge."""
        now = time.monotonic()
        refilled = min(
            self.capacity, self._available + (now - self._updated_at) * self.refill_per_second
        )
        self._available, self._updated_at = min(self.capacity, refilled + count), now

    def compute_wait_seconds(self, cost):
        self.add_tokens(0)
        return max(cost - self._available, 0) / self.refill_per_second

    def compute_utilization(self, used_count, duration_seconds):
        """Return `used_count` over the capacity plus the refill in `duration_seconds`."""
        return used_count / (self.capacity + self.refill_per_second * duration_seconds)

    def build_headers(self):
        reset_seconds = (self.capacity - self._available) / self.refill_per_second
        return {
            f"x-ratelimit-limit-{self.unit}": self.capacity,
            f"x-ratelimit-remaining-{self.unit}": int(self._available),
            f"x-ratelimit-reset-{self.unit}": f"{reset_seconds:.3f}s",
        }


class OpenAiServer(StrictServer):
    """Token buckets with OpenAI's headers. The caller of each method holds `lock`."""

    def __init__(self, *buckets):
        super().__init__()
        self.buckets = buckets

    def charge_buckets(self, *costs):
        """Charge each bucket its cost and return a 200, or charge none and return a 429."""
        charges = list(zip(self.buckets, costs))
        if wait_seconds := max(bucket.compute_wait_seconds(cost) for bucket, cost in charges):
            self.refused += 1
            headers = {"retry-after-ms": ceil(1000 * wait_seconds), **self.build_headers()}
            return Response(429, headers, {})
        for bucket, cost in charges:
            bucket.add_tokens(-cost)
        return Response(200, self.build_headers(), {})

    def build_headers(self):
        return dict(item for bucket in self.buckets for item in bucket.build_headers().items())


class EmptyBucketApi(OpenAiServer):
    """Its bucket is emptied when the first request arrives. Each request is charged `cost`."""

    def __init__(self, unit, capacity, period_seconds, cost):
        self._bucket = OpenAiBucket(unit, capacity, period_seconds)
        super().__init__(self._bucket)
        self._cost, self._emptied_at = cost, None

    def build_response(self, path, body):
        with self.lock:
            if self._emptied_at is None:
                self._emptied_at = time.monotonic()
                self._bucket.add_tokens(-self._bucket.capacity)
            response = self.charge_buckets(self._cost)
            if response.status == 200:
                self.served.append((time.monotonic(), self._cost))
            return response

    def compute_refill_utilization(self, duration_seconds):
        used_count = sum(list_served_costs(self, self._emptied_at, duration_seconds))
        return used_count / (self._bucket.refill_per_second * duration_seconds)


class LlmApi(OpenAiServer):
    """Reserves `max_tokens` until it responds.

    The prompt is the number of tokens that the response uses.
    """

    RESPONSE_DELAY_SECONDS = 0.1

    def __init__(self, tokens, period_seconds):
        self._bucket = OpenAiBucket("tokens", tokens, period_seconds)
        super().__init__(self._bucket)

    def build_response(self, path, body):
        reserved_tokens, used_tokens = body["max_tokens"], int(body["messages"][0]["content"])
        with self.lock:
            response = self.charge_buckets(reserved_tokens)
            if response.status == 429:
                return response
            self.served.append((time.monotonic(), used_tokens))
        time.sleep(self.RESPONSE_DELAY_SECONDS)
        with self.lock:
            self._bucket.add_tokens(reserved_tokens - used_tokens)
            return Response(200, self.build_headers(), {"usage": {"total_tokens": used_tokens}})

    def compute_token_utilization(self):
        """Return the bucket's utilization from the first to the last request."""
        request_times, used_tokens = zip(*self.served)
        elapsed_seconds = request_times[-1] - request_times[0]
        return self._bucket.compute_utilization(sum(used_tokens), elapsed_seconds)


class LlmLimits(NamedTuple):
    requests: int
    tokens: int
    period_seconds: int = 2
    in_flight: int = 8


class StreamingLlmApi(OpenAiServer):
    """Charges one request and `max_tokens`, and holds a slot while it streams the response.

    A request that finds no free slot gets a 429 without headers.
    """

    CHUNK_COUNT, SECONDS_PER_TOKEN = 4, 0.001

    def __init__(self, limits):
        super().__init__(
            OpenAiBucket("requests", limits.requests, limits.period_seconds),
            OpenAiBucket("tokens", limits.tokens, limits.period_seconds),
        )
        self.RequestHandlerClass = StreamingHandler
        self._slot_count, self._in_flight_count = limits.in_flight, 0
        self._stream_intervals = []

    def build_response(self, path, body):
        with self.lock:
            if self._in_flight_count == self._slot_count:
                self.refused += 1
                return Response(429, {}, {})
            response = self.charge_buckets(1, body["max_tokens"])
            if response.status == 200:
                self._in_flight_count += 1
                self.served.append((time.monotonic(), body["max_tokens"]))
            return response

    def generate_events(self, token_count):
        """The slot is released before the last event, and so before a client can reuse it."""
        started_at, chunk = time.monotonic(), {"choices": [{"delta": {"content": "text"}}]}
        try:
            for _ in range(self.CHUNK_COUNT):
                time.sleep(token_count * self.SECONDS_PER_TOKEN / self.CHUNK_COUNT)
                yield json.dumps(chunk)
        finally:
            with self.lock:
                self._in_flight_count -= 1
                self._stream_intervals.append((started_at, time.monotonic()))
        yield "[DONE]"

    def compute_utilization(self, duration_seconds):
        """Return the highest utilization of the three limits in the first `duration_seconds`."""
        start_time, (request_bucket, token_bucket) = self.served[0][0], self.buckets
        token_counts = list_served_costs(self, start_time, duration_seconds)
        busy_seconds = sum(
            max(min(ended_at, start_time + duration_seconds) - started_at, 0)
            for started_at, ended_at in self._stream_intervals
        )
        return max(
            request_bucket.compute_utilization(len(token_counts), duration_seconds),
            token_bucket.compute_utilization(sum(token_counts), duration_seconds),
            busy_seconds / duration_seconds / self._slot_count,
        )


class StreamingHandler(RequestHandler):
    """Sends a `StreamingLlmApi`'s response as server-sent events."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        time.sleep(random.uniform(0, self.server.jitter))
        response = self.server.build_response(self.path, body)
        self.send_response(response.status)
        for name, value in {"Content-Type": "text/event-stream", **response.headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if response.status == 200:
            for event in self.server.generate_events(body["max_tokens"]):
                self.wfile.write(f"data: {event}\n\n".encode())
