"""Fetch pages on 8 threads, at 10 requests per second per host. Needs requests.

python examples/strict_server.py &
python examples/scraper.py http://127.0.0.1:8001/page/{1..30}
"""

import sys
from concurrent.futures import ThreadPoolExecutor

import requests

from ttlimit import RollingLimiter
from ttlimit.clients import limit_client

session = limit_client(requests.Session(), RollingLimiter("10/s"))


def fetch_status_line(url):
    return f"{session.get(url, timeout=10).status_code} {url}"


if __name__ == "__main__":
    with ThreadPoolExecutor(8) as pool:
        for line in pool.map(fetch_status_line, sys.argv[1:]):
            print(line)
