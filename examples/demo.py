"""A burst on the Guava-style `TTLLimiter`, and a steady stream on `CounterLimiter`."""

import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from ttlimit import CounterLimiter, TTLLimiter


def run_burst():
    limiter = TTLLimiter(100)
    with ThreadPoolExecutor(16) as pool:
        time.sleep(1.01 - time.time() % 1)  # start 10 ms into the next window
        allowed_count = sum(pool.map(lambda _: limiter.try_acquire(), range(150)))
    rejected_count = 150 - allowed_count
    print(f"TTLLimiter(100), 150 calls at once: {allowed_count} passed, {rejected_count} refused")


def run_steady_stream(window_count=3):
    print("CounterLimiter(100), about 400 calls a second:")
    limiter, decision_counts, window_number = CounterLimiter(100), Counter(), 0
    while True:
        decision = limiter.decide()
        if decision.remaining == 99:  # the first call of a window
            if window_number:
                allowed_count, rejected_count = decision_counts[True], decision_counts[False]
                print(f"  window {window_number}: {allowed_count} passed, {rejected_count} refused")
            if window_number == window_count:
                return
            decision_counts, window_number = Counter(), window_number + 1
        decision_counts[decision.allowed] += 1
        time.sleep(0.0025)


if __name__ == "__main__":
    run_burst()
    run_steady_stream()
