"""Call an API with request and token limits, settling each cost from the response. Needs httpx.

python examples/strict_server.py &
python examples/token_client.py http://127.0.0.1:8001
"""

import asyncio
import sys

import httpx

from ttlimit import RollingLimiter
from ttlimit.clients import limit_client

ESTIMATED_TOKENS = 400
request_limiter, token_limiter = RollingLimiter("10/s"), RollingLimiter("2000/s")


async def request_completion(client, path):
    async with token_limiter.limit(cost=ESTIMATED_TOKENS, from_exit=True) as permit:
        response = await client.get(path)
        while response.status_code == 429:
            response = await client.get(path)  # waits until Retry-After has elapsed
        permit.cost = response.raise_for_status().json()["tokens"]
        return permit.cost


async def main(base_url):
    async with limit_client(httpx.AsyncClient(base_url=base_url), request_limiter) as client:
        paths = [f"/completion?tokens={100 + 10 * index}" for index in range(15)]
        token_counts = await asyncio.gather(*(request_completion(client, path) for path in paths))
    print(f"{len(token_counts)} answers, {sum(token_counts)} tokens")


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
