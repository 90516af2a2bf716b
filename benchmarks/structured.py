"""Times sampled replies under a nested schema against free replies of the same lengths, on a running server.

python benchmarks/structured.py http://127.0.0.1:8000
"""

import argparse
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Literal

import httpx
from pydantic import BaseModel, Field

Short = Annotated[str, Field(max_length=24)]


class Pet(BaseModel, extra="forbid"):
    name: Short
    kind: Literal["cat", "dog", "fish"]


class Owner(BaseModel, extra="forbid"):
    name: Short
    age: Annotated[int, Field(ge=0, le=120)]
    pets: Annotated[list[Pet], Field(min_length=1, max_length=3)]


def timed(client: httpx.Client, bodies: list[dict], concurrency: int) -> tuple[float, list[dict]]:
    def send(body: dict) -> dict:
        messages = [{"role": "user", "content": "Invent a person and their pets, as JSON."}]
        return client.post("/v1/chat/completions", json={"messages": messages, **body}).raise_for_status().json()

    start = time.perf_counter()
    with ThreadPoolExecutor(concurrency) as pool:
        replies = list(pool.map(send, bodies))
    return time.perf_counter() - start, replies


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("--replies", type=int, default=100)
    parser.add_argument("--concurrency", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    client = httpx.Client(base_url=args.url, timeout=600)
    wanted = {"type": "json_schema", "json_schema": {"name": "owner", "schema": Owner.model_json_schema()}}
    timed(client, [{"max_tokens": 1}], 1)  # Both kinds then find the prompt cached.

    shares = []
    for first in range(0, args.rounds * args.replies, args.replies):
        seeds = range(first, first + args.replies)
        bound, replies = timed(client, [{"seed": seed, "response_format": wanted} for seed in seeds], args.concurrency)
        for reply in replies:
            Owner.model_validate_json(reply["choices"][0]["message"]["content"])
        lengths = [reply["usage"]["completion_tokens"] for reply in replies]
        bodies = [{"seed": s, "max_tokens": n, "ignore_eos": True} for s, n in zip(seeds, lengths, strict=True)]
        free, _ = timed(client, bodies, args.concurrency)
        shares.append(free / bound)
        print(f"{len(replies)} valid: {sum(lengths) / bound:.0f} tokens/s, against {sum(lengths) / free:.0f} free")
    print(f"median: {statistics.median(shares):.0%} of the free speed")


if __name__ == "__main__":
    main()
