"""Time the HTTP layer on servers of its own: streams, large replies, refusals, and /health beside them.

python -m benchmarks.serving [ROW ...] [--model NAME]
"""

import argparse
import asyncio
import json
import random
import statistics
import tempfile
import threading
import time
from contextlib import contextmanager

import psutil
import uvloop

from benchmarks.gpu_workloads import WEIGHTLESS, write_model
from tests.support.server import Server, reply_on

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"


def ids(count):
    return random.choices(range(300, 40_000), k=count)


def timed(server, status=200, **body):
    """Return the seconds to the last byte and the reply's size. A bare socket keeps the client's cost out."""
    buffer, size = bytearray(2**20), 0
    with server.send(COMPLETIONS, small_buffer=False, **body) as connection:
        start = time.perf_counter()
        with reply_on(connection) as reply:
            assert reply.status == status, reply.read(300)
            while count := reply.readinto(buffer):
                size += count
    return time.perf_counter() - start, size


@contextmanager
def sampling(measure):
    """Call `measure` every few milliseconds, and give the list of its values."""
    values, stop = [measure()], threading.Event()

    def sample():
        while not stop.wait(0.005):
            values.append(measure())

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield values
    finally:
        stop.set()
        thread.join()


def watching_memory(server):
    process = psutil.Process(server.process.pid)
    return sampling(lambda: process.memory_info().rss / 1e6)


async def read_streams(server, path, clients, body):
    async def read():
        reader, writer = await asyncio.open_connection(sock=server.send(path, small_buffer=False, stream=True, **body))
        tail = b""
        while not tail.endswith(b"\r\n0\r\n\r\n"):
            data = await reader.read(2**20)
            assert data and b'data: {"error"' not in data, data
            tail = tail[-8:] + data
        writer.close()

    start = time.perf_counter()
    await asyncio.gather(*(read() for _ in range(clients)))
    return time.perf_counter() - start


def streams(server):
    """On a model that costs next to nothing. 256 completion streams are the host-stream row of benchmarks.gpu."""
    completion = {"prompt": "a", "logprobs": 5}
    chat = {"prompt_token_ids": [5], "logprobs": True, "top_logprobs": 5}
    for path, body, clients, tokens in (
        (COMPLETIONS, completion, 26, 256),
        (CHAT, chat, 256, 256),
        (COMPLETIONS, {**completion, "logprobs": 20}, 1, 200),
        (COMPLETIONS, {**completion, "logprobs": 20}, 1, 2000),
    ):
        seconds = uvloop.run(read_streams(server, path, clients, {**body, "max_tokens": tokens, "ignore_eos": True}))
        print(f"{path}, {clients} clients, {tokens} tokens each: {clients * tokens / seconds:,.0f} tokens/s")
    seconds = statistics.median(timed(server, prompt="a", max_tokens=1, logprobs=5)[0] for _ in range(300))
    print(f"a one-token request: {seconds * 1e3:.2f} ms")


def health(server):
    for name, status, body in (
        ("prompt_logprobs=2000 on 256 tokens", 200, {"prompt": ids(256), "prompt_logprobs": 2000, "max_tokens": 1}),
        ("refusing 15 MiB of text", 400, {"prompt": "word " * (3 * 2**20)}),
        ("refusing 15 MiB of escaped text", 400, {"prompt": "天" * (5 * 2**19)}),
        ("refusing 15 MiB of ids", 400, {"prompt": ids(2_300_000)}),
        ("refusing 15 MiB of empty lists", 400, {"prompt": [[]] * 3_900_000}),
        ("refusing 900 over-long texts", 400, {"prompt": ["a " * 8500] * 900}),
        ("truncating 15 MiB of text", 200, {"prompt": "word " * (3 * 2**20), "truncate_prompt_tokens": 10}),
    ):
        data = json.dumps(body).encode()
        with sampling(lambda: server.http.get("/health").elapsed.total_seconds()) as waits:
            reply = server.http.post(COMPLETIONS, content=data)
        assert reply.status_code == status
        print(f"{name}: {reply.elapsed.total_seconds():.2f} s; slowest /health {max(waits):.3f} s")


def packed(server):
    body = {"logprobs_format": "base64", "max_tokens": 0}
    pairs = [[timed(server, prompt=ids(512), prompt_logprobs=k, **body)[0] for k in (0, 100)] for _ in range(9)]
    none, hundred = map(statistics.median, zip(*pairs, strict=True))
    print(f"512 tokens, packed: k=0 {none:.3f} s, k=100 {hundred:.3f} s ({hundred / none - 1:+.1%})")
    with watching_memory(server) as memory:
        seconds, size = timed(server, prompt=ids(2000), prompt_logprobs=-1, **body)
    print(f"2,000 tokens, packed, k=-1: {seconds:.2f} s, {size / 1e6:.0f} MB, peak +{max(memory) - memory[0]:.0f} MB")


def growth(server):
    for tokens, k in ((256, 100), (2560, 100), (256, 1000), (256, 10_000), (32, -1)):
        with watching_memory(server) as memory:
            seconds, size = timed(server, prompt=ids(tokens), prompt_logprobs=k, max_tokens=0)
        print(f"{tokens} tokens, k={k}: {seconds:.2f} s, {size / 1e6:.0f} MB, peak +{max(memory) - memory[0]:.0f} MB")
    for clients in (16, 160):
        with watching_memory(server) as memory:
            body = {"prompt": ids(32), "max_tokens": 16, "ignore_eos": True, "logprobs": 20}
            seconds = uvloop.run(read_streams(server, COMPLETIONS, clients, body))
        print(f"{clients} clients, 16 tokens each: {seconds:.2f} s, peak +{max(memory) - memory[0]:.0f} MB")


def main():
    rows = {row.__name__: row for row in (streams, health, packed, growth)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rows", nargs="*", default=list(rows), metavar="ROW", help=", ".join(rows))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = parser.parse_args()
    chosen = [rows[name] for name in args.rows]
    if streams in chosen:
        chosen.remove(streams)
        with tempfile.TemporaryDirectory() as folder:
            write_model(WEIGHTLESS, folder)
            with Server(folder, "--load-format", "dummy", "--max-num-seqs", 256) as server:
                streams(server)
    if chosen:
        with Server(args.model) as server:
            timed(server, prompt=ids(512), prompt_logprobs=100)
            for row in chosen:
                row(server)


if __name__ == "__main__":
    main()
