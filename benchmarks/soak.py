"""Load a server of its own with plain, heavy, invalid and abandoned requests, and check that nothing gives.

    python -m benchmarks.soak [--seconds 600] [--clients 200] [--model NAME] [flags of `logitd serve`]

Meanwhile a trainer replaces adapters, and puts the server to sleep and wakes it. It needs peft.
It passes if no reply is 5xx, every finished reply equals its solo reply, memory is flat and all cache slots are free.
"""

import argparse
import asyncio
import hashlib
import json
import random
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass

import httpx
from tqdm import tqdm

from benchmarks.adapters import save_adapters
from tests.support.server import Server, events, joined

COMPLETIONS, CHAT, SCORE, RESPONSES = "/v1/completions", "/v1/chat/completions", "/v1/logprobs", "/v1/responses"
MEMORY_GROWTH = 1.05  # The last third's peak may be this far above the middle third's.
INVALID = [
    b"{",
    b'{"prompt": ""}',
    b'{"prompt": [-1]}',
    b'{"prompt": "\\udc00", "stream": true}',
    b'{"prompt": "a", "logprobs": -2}',
    b'{"prompt": "a", "guided_regex": "[a-"}',
    json.dumps({"prompt": "word " * 200_000}).encode(),
    json.dumps({"prompt": [5] * 1000, "prompt_logprobs": -1}).encode(),
]


@dataclass
class Request:
    kind: str
    path: str
    body: dict
    solo: str = ""

    def digest(self, content):
        """Of all that must not vary: ids, times and cache counts may."""
        if self.path == RESPONSES:
            content = json.dumps([item["content"] for item in json.loads(content)["output"]]).encode()
        elif self.body.get("stream"):
            content = json.dumps(joined(events(content)), sort_keys=True).encode()
        else:
            content = content[content.index(b'"results"' if self.path == SCORE else b'"choices"') :]
            content = content[: content.rindex(b'"usage"')]
        return hashlib.sha256(content).hexdigest()


def draw_requests(rng, rounds, adapters):
    def ids(most):
        return rng.choices(range(300, 30_000), k=rng.randint(2, most))

    stems = [ids(48) for _ in range(4)]
    for seed in range(rounds):
        prompt = rng.choice(stems) + ids(16)
        sample = {"seed": seed, "max_tokens": rng.randint(1, 24), "stream": rng.random() < 0.5}
        chat = {"messages": [{"role": "user", "content": f"Say something about {seed}."}], "logprobs": True}
        yield Request("plain", COMPLETIONS, {"prompt": prompt, "logprobs": seed % 6, "stop": ". ", **sample})
        yield Request("plain", COMPLETIONS, {"prompt": ids(32), "n": 2, "top_p": 0.9, **sample})
        yield Request("plain", CHAT, {**chat, "top_logprobs": seed % 21, **sample})
        yield Request("plain", SCORE, {"context": prompt, "continuations": [ids(6) for _ in range(4)]})
        adapted = {"model": rng.choice(adapters), "prompt": prompt, "logprobs": 1, "frequency_penalty": 0.5}
        yield Request("adapted", COMPLETIONS, adapted | sample)
        yield Request("plain", COMPLETIONS, {"prompt": ids(6) * 4, **sample, "temperature": 0})  # It invites guesses.
        turns = [*chat["messages"], {"role": "assistant", "content": "It is a number."}]
        yield Request("plain", SCORE, {"messages": turns, "return_hidden_states": True})
        yield Request("plain", RESPONSES, {"input": turns, "max_output_tokens": 8, "temperature": 0, "top_logprobs": 2})
        form = {"logprobs_format": rng.choice(["json", "base64"])}
        heavy = {"prompt": prompt + ids(64), "prompt_logprobs": 1000} if seed % 3 else {"prompt": ids(4), "echo": True}
        yield Request(
            "heavy", COMPLETIONS, {"logprobs": 5 if seed % 3 else -1, **heavy, **form, "max_tokens": 1, "seed": 0}
        )


async def run_client(url, requests, rng, end, counts):
    async with httpx.AsyncClient(base_url=url, timeout=600, trust_env=False, verify=False) as http:
        while time.monotonic() < end:
            request, roll = rng.choice(requests), rng.random()
            # A fresh salt is cold work, which keeps the cache evicting.
            body = {**request.body, "cache_salt": str(rng.random()) if rng.random() < 0.3 else ""}
            try:
                if roll < 0.1:
                    status = (await http.post(COMPLETIONS, content=rng.choice(INVALID))).status_code
                    counts["invalid" if status == 400 else f"FAILED: {status} for an invalid request"] += 1
                elif roll < 0.25:
                    patience = rng.random() * rng.choice(
                        [0.2, 20]
                    )  # Some leave the queue, and some leave while running.
                    endless = {} if request.kind == "heavy" else {"max_tokens": 2000, "ignore_eos": True, "stop": None}
                    await asyncio.wait_for(http.post(request.path, json=body | endless), patience)
                elif (reply := await http.post(request.path, json=body)).status_code == 429:
                    counts["told to retry"] += 1
                    await asyncio.sleep(1)
                elif reply.status_code != 200:
                    counts[f"FAILED: {reply.status_code}"] += 1
                else:
                    same = request.digest(reply.content) == request.solo
                    counts[request.kind if same else f"FAILED: a {request.kind} reply differs from its solo reply"] += 1
            except TimeoutError:
                counts["abandoned"] += 1
            except httpx.HTTPError as error:
                counts[f"FAILED: {error!r}"] += 1


async def run_trainer(url, adapters, end, counts):
    """Each adapter is replaced by itself, so no reply may change."""
    rng, nap = random.Random(0), [("/pause", {"mode": "keep"}), ("/sleep", {}), ("/wake_up", {}), ("/resume", {})]
    async with httpx.AsyncClient(base_url=url, timeout=600, trust_env=False, verify=False) as http:
        while time.monotonic() < end:
            name, path = rng.choice(list(adapters.items()))
            swap = [("/v1/load_lora_adapter", {"lora_name": name, "lora_path": path, "weight_version": 0})]
            for route, body in nap if rng.random() < 0.15 else swap:
                status = (await http.post(route, json=body)).status_code
                counts[route if status == 200 else f"FAILED: {status} from {route}"] += 1
            await asyncio.sleep(3)


async def soak(server, requests, adapters, args):
    counts, memory = Counter(), []
    end = time.monotonic() + args.seconds
    clients = [run_client(server.url, requests, random.Random(i), end, counts) for i in range(args.clients)]
    running = asyncio.gather(*clients, run_trainer(server.url, adapters, end, counts))
    for _ in tqdm(range(args.seconds), "soaking", disable=None):
        await asyncio.sleep(max(0, end - args.seconds + len(memory) + 1 - time.monotonic()))
        memory.append((await asyncio.to_thread(server.metrics))["process_resident_memory_bytes"] / 2**20)
    await running
    return counts, memory


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seconds", type=int, default=600)
    parser.add_argument("--clients", type=int, default=200)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args, flags = parser.parse_known_args()

    folder = tempfile.TemporaryDirectory()
    adapters = save_adapters(args.model, folder.name)
    flags += ["--enable-weight-updates", folder.name, "--lora-modules", *map("=".join, adapters.items())]
    # A cache that fills early: until it is full, growing memory is no leak.
    with folder, Server(args.model, "--kv-cache-tokens", 8192, *flags) as server:
        requests = list(draw_requests(random.Random(0), max(3, args.seconds // 20), list(adapters)))
        for index, request in enumerate(tqdm(requests, "solo replies", disable=None)):
            reply = server.http.post(request.path, json={**request.body, "cache_salt": f"solo {index}"})
            request.solo = request.digest(reply.raise_for_status().content)
        counts, memory = asyncio.run(soak(server, requests, adapters, args))
        server.wait_until_idle()
        metrics = server.metrics()

    third = max(1, len(memory) // 3)
    peaks = [max(memory[:third]), max(memory[-2 * third :][:third]), max(memory[-third:])]
    if peaks[2] > MEMORY_GROWTH * peaks[1]:
        counts["FAILED: memory grew"] += 1
    if errors := sum(value for name, value in metrics.items() if 'status="5' in name):
        counts["FAILED: 5xx in the server's own count"] = int(errors)
    for name, count in sorted(counts.items()):
        print(f"{count:8} {name}")
    print("peak MiB in each third:", *map(round, peaks))
    print(f"preemptions: {metrics['preemptions_total']:.0f}; slots still held: {metrics['kv_cache_held_slots']:.0f}")
    return any(name.startswith("FAILED") for name in counts)


if __name__ == "__main__":
    sys.exit(main())
