"""Puts a workload to logitd's server, or to transformers' continuous batching, and returns tokens per second."""

import asyncio
import gc
import io
import json
import resource
import time
from contextlib import ExitStack
from http.client import HTTPResponse
from itertools import count
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import torch

from benchmarks.gpu_workloads import write_model
from tests.support.server import Server

SECONDS = 45  # For one timed run.


class Servers:
    """Keeps the last server for as long as rows ask for the same model."""

    def __init__(self):
        self._stack, self._serving, self._seeds = ExitStack(), None, count(1)

    def rate(self, workload, device):
        if self._serving != (workload.model, device):
            self.close()
            most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
            resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # A thousand sockets at each end.
            folder = write_model(workload.model, self._stack.enter_context(TemporaryDirectory()))
            self._server = self._stack.enter_context(Server(folder, "--load-format", "dummy", "--device", device))
            self._serving = workload.model, device
        self._seconds(workload.warm_up())
        return workload.tokens / self._seconds(workload)

    def close(self):
        self._stack.close()
        self._serving = None

    def _seconds(self, workload):
        """The clock stops at the last byte. Replies are parsed afterwards, so the client costs next to nothing."""
        common = {"ignore_eos": True, **workload.options}
        requests = workload.requests(next(self._seeds))
        bodies = [json.dumps({"prompt": prompt, "max_tokens": output, **common}) for prompt, output in requests]
        began = time.perf_counter()
        replies = asyncio.run(_post_all(self._server.port, bodies, workload.clients))
        seconds = time.perf_counter() - began
        for (_, output), reply in zip(requests, replies, strict=True):
            _check(reply, output, workload.options)
        return seconds


async def _post_all(port, bodies, clients):
    """On bare sockets: with a thousand requests open, httpx is slower than the server."""
    gate = asyncio.Semaphore(clients)

    async def post(body):
        head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
        async with gate:
            reader, writer = await asyncio.open_connection("127.0.0.1", port, limit=1 << 24)
            try:
                writer.write(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
                return await reader.read()
            finally:
                writer.close()

    async with asyncio.timeout(SECONDS):
        return await asyncio.gather(*map(post, bodies))


def _check(raw, tokens, options):
    """A fast reply counts only if it holds all that was asked for."""
    reply = HTTPResponse(SimpleNamespace(makefile=lambda _: io.BytesIO(raw)))
    reply.begin()
    body = reply.read()
    assert reply.status == 200, body[:300]
    assert f'"completion_tokens":{tokens},'.encode() in body, f"a reply lacks some of its {tokens} tokens"
    assert "logprobs" not in options or b'"top_logprobs":[{' in body, "a reply has no logprobs"
    assert "prompt_logprobs" not in options or b'"prompt_logprobs":[null,{' in body, "a reply has no prompt logprobs"


def rival_rate(workload, device):
    """In process, and with no logprobs, both of which favour transformers. A run is cut off after SECONDS."""
    from transformers import AutoConfig, AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig

    with torch.device(device):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**workload.model)).eval()
    # On a CPU its cache would take most of the memory.
    settings = ContinuousBatchingConfig(**({"num_blocks": 16, "max_batch_tokens": 256} if device == "cpu" else {}))
    sampling = GenerationConfig(do_sample=True, top_k=0, eos_token_id=-1)
    with model.continuous_batching_context_manager(sampling, continuous_batching_config=settings) as manager:
        _generate(manager, workload.warm_up(), seed=1, seconds=SECONDS / 3)
        rate = _generate(manager, workload, seed=2, seconds=SECONDS)
    del model, manager
    gc.collect()
    torch.cuda.empty_cache()
    return rate


def _generate(manager, workload, seed, seconds):
    waiting = {f"{seed}-{index}": request for index, request in enumerate(workload.requests(seed))}
    running, tokens = set(), {}
    began = time.perf_counter()
    while (waiting or running) and time.perf_counter() < began + seconds:
        while waiting and len(running) < workload.clients:
            name, (prompt, output) = waiting.popitem()
            running.add(manager.add_request(prompt, name, max_new_tokens=output, streaming=True))
        result = manager.get_result(timeout=1)
        assert result or manager.is_running(), "transformers' generation thread has died"
        if result and result.request_id in running:
            assert not result.error, result.error
            tokens[result.request_id] = len(result.prompt_ids if workload.scores_prompts else result.generated_tokens)
            if result.is_finished():
                running.remove(result.request_id)
    rate = sum(tokens.values()) / (time.perf_counter() - began)
    for name in running:
        manager.cancel_request(name)
    return rate
