"""Time any OpenAI-compatible server, by URL. Needs only httpx.

    python benchmarks/workloads.py URL [NAME ...] [--runs 3] [--pause 0] [--save FILE]

Without names it runs the ten reference workloads; `wider` names all the rest. Prompts are fresh random ids on
every run, so nothing is cached beforehand. The clock stops at the last byte, and replies are checked after that.
"""

import argparse
import asyncio
import json
import random
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import httpx

TLS = httpx.create_ssl_context()
SCHEMA = {
    "type": "array",
    "minItems": 100,
    "items": {
        "type": "object",
        "properties": {"name": {"type": "string"}, "sizes": {"type": "array", "items": {"type": "integer"}}},
        "required": ["name", "sizes"],
    },
}


class Workload(NamedTuple):
    clients: int
    bodies: Callable[[], list[dict]]
    route: str = "/v1/completions"


def ids(count):
    return random.choices(range(300, 40_000), k=count)


def generation(clients, requests, given, made, **fields):
    fields = {"max_tokens": made, "ignore_eos": True, "temperature": 1.0, **fields}
    return Workload(clients, lambda: [{"prompt": ids(given), **fields} for _ in range(requests)])


def scoring(clients, requests, given, k, **fields):
    return generation(clients, requests, given, 1, temperature=0, prompt_logprobs=k, **fields)


def chat(clients, requests, made, **fields):
    def body():
        message = {"role": "user", "content": f"Write a story about the number {random.randrange(10**6)}."}
        return {"messages": [message], "max_tokens": made, "ignore_eos": True, "temperature": 1.0, **fields}

    return Workload(clients, lambda: [body() for _ in range(requests)], "/v1/chat/completions")


def questions():
    """Eight questions after the same examples, with four endings each."""
    examples = ids(384)
    return [(examples + ids(48), [ids(8) for _ in range(4)]) for _ in range(8)]


def echoed_choices():
    fields = {"max_tokens": 1, "temperature": 0, "echo": True, "logprobs": 1}
    return [{"prompt": context + ending, **fields} for context, endings in questions() for ending in endings]


def scored_choices():
    return [{"context": context, "continuations": endings} for context, endings in questions()]


REFERENCE = {
    "single": generation(1, 2, 32, 128),
    "batch": generation(16, 16, 128, 64),
    "prefill": generation(4, 4, 1024, 1),
    "rollout": generation(2, 2, 256, 64, n=8, logprobs=1),
    "top20": generation(16, 16, 32, 64, logprobs=20),
    "top1000": generation(16, 16, 32, 32, logprobs=1000),
    "score20": scoring(4, 8, 512, 20),
    "score1000": scoring(4, 4, 256, 1000),
    "scoreall": scoring(1, 1, 32, -1),
    "choice": Workload(8, echoed_choices),
}
WIDER = {
    "plain": generation(16, 16, 32, 64),
    "top-p": generation(16, 16, 32, 64, top_p=0.9),
    "penalties": generation(16, 16, 32, 64, repetition_penalty=1.1, frequency_penalty=0.3),
    "stream": generation(16, 16, 32, 64, logprobs=20, stream=True),
    "chat": chat(16, 16, 64),
    "chat-stream": chat(16, 16, 64, logprobs=True, top_logprobs=20, stream=True),
    "grammar": chat(
        16, 16, 64, response_format={"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA}}
    ),
    "undecoded": scoring(4, 4, 256, 1000, include_logprobs_decode_token=False),
    "packed": scoring(4, 4, 256, 1000, logprobs_format="base64"),
    "logprobs-route": Workload(8, scored_choices, "/v1/logprobs"),
    "long-prompt": scoring(1, 1, 7000, 1),
    "long-decode": generation(1, 1, 7000, 256),
    "crowd": generation(200, 200, 16, 32, logprobs=5, stream=True),
}


def check(body, reply):
    """A reply counts only if it holds all that was asked for."""
    if body.get("stream"):
        assert reply.text.endswith("[DONE]\n\n") and 'data: {"error"' not in reply.text, "the stream failed"
        return
    answer, samples = reply.json(), body.get("n", 1)
    if "continuations" in body:
        assert len(answer["results"]) == len(body["continuations"]), "results are missing"
        return
    assert answer["usage"]["completion_tokens"] == samples * body["max_tokens"], "tokens are missing"
    for choice in [] if "logprobs_format" in body else answer["choices"]:
        if k := body.get("prompt_logprobs"):
            sizes = [len(row) for row in choice["prompt_logprobs"][1:]]
            assert len(sizes) == len(body["prompt"]) - 1, "prompt rows are missing"
            assert min(sizes) >= (30_000 if k < 0 else k), "prompt rows are short"
        if body.get("logprobs"):
            rows = body["max_tokens"] + (len(body["prompt"]) if body.get("echo") else 0)
            assert len(choice["logprobs"]["top_logprobs"]) == rows, "logprob rows are missing"


async def run_once(url, model, workload, checked):
    bodies = workload.bodies()
    replies, unsent = [None] * len(bodies), enumerate(bodies)

    async def work(client):
        async with client:
            for index, body in unsent:
                replies[index] = await client.post(workload.route, json={"model": model, **body})

    # A connection pool each: one large pool would cost more processor time than some servers do.
    clients = [
        httpx.AsyncClient(base_url=url, timeout=900, verify=TLS, trust_env=False) for _ in range(workload.clients)
    ]
    began = time.perf_counter()
    await asyncio.gather(*map(work, clients))
    seconds = time.perf_counter() - began
    for body, reply in zip(bodies, replies, strict=True):
        assert reply.status_code == 200, reply.text[:120]
        if checked:
            check(body, reply)
    return seconds


async def main():
    workloads = REFERENCE | WIDER
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("url")
    parser.add_argument("names", nargs="*", default=list(REFERENCE), metavar="NAME", help=" ".join(workloads))
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--pause", type=float, default=0, help="seconds of quiet before each run")
    parser.add_argument("--unchecked", action="store_true", help="for llama.cpp, whose logprobs have another shape")
    parser.add_argument("--save", type=Path, help="write each workload's median seconds to this JSON file")
    args = parser.parse_args()

    model, medians = httpx.get(f"{args.url}/v1/models", trust_env=False).json()["data"][0]["id"], {}
    for name in (each for given in args.names for each in (WIDER if given == "wider" else [given])):
        try:
            times = []
            for _ in range(args.runs):
                await asyncio.sleep(args.pause)
                times.append(await run_once(args.url, model, workloads[name], not args.unchecked))
        except (AssertionError, KeyError, TypeError, httpx.HTTPError) as error:
            print(f"{name:15} failed: {error!r}", flush=True)
        else:
            medians[name] = round(statistics.median(times), 3)
            print(f"{name:15} {medians[name]:7.3f} s  ({min(times):.3f} to {max(times):.3f})", flush=True)
    if args.save:
        args.save.write_text(json.dumps(medians, indent=2) + "\n")


if __name__ == "__main__":
    asyncio.run(main())
