"""Timings taken below the server: the matmul kernel, and the host's work in one step."""

import statistics
import threading
import time
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from itertools import pairwise
from tempfile import TemporaryDirectory

import torch
from torch.nn.functional import linear, silu

from benchmarks.gpu_workloads import matrices, write_model
from logitd.check.ceilings import seconds_per_call


def time_matmuls(model, row_counts, device):
    """By row count, what a layer's matmuls cost over the vendor's, to which torch adds the activation and the sums."""
    from logitd.engine.startup import tuned_backend

    backend = tuned_backend(device, torch.bfloat16)
    random = partial(torch.randn, dtype=torch.bfloat16, device=device)
    layers = []
    for _ in range(4):  # Together they outgrow the L2 cache, as a whole model does.
        for (outputs, inputs), form in zip(matrices(model), ("plain", "sum", "gated", "sum"), strict=False):
            weight, gated = random(outputs, inputs) / inputs**0.5, form == "gated"
            layer = backend.new_linear(outputs // (2 if gated else 1), inputs, gated=gated)
            layer = replace(layer, whole_outputs=layer.out_features)
            backend.load_linear(layer, weight)
            layers.append((layer, weight, form))

    def ours(work):
        for layer, _, form, x, out in work:
            backend.linear(x, layer, out, accumulate=form == "sum")

    def vendors(work):
        for _, weight, form, x, out in work:
            product = linear(x.to(weight.dtype), weight)
            if form == "gated":
                gate, up = product.chunk(2, dim=1)
                torch.mul(silu(gate), up, out=out)
            elif form == "sum":
                out += product

    costs = {}
    for rows in row_counts:
        work = []
        for layer, weight, form in layers:
            out = random(rows, layer.out_features).to(backend.activation_dtype if layer.gated else torch.float32)
            work.append((layer, weight, form, random(rows, layer.in_features).to(backend.activation_dtype), out))
        if not costs:
            backend.verify(partial(ours, work))  # This also has the tiles timed.
        costs[rows] = (
            seconds_per_call(partial(ours, work), device) / seconds_per_call(partial(vendors, work), device) - 1
        )
    return costs


def median_step_seconds(workload, on_card):
    """A whole step of the CUDA back end, with every request running and penalised. The model is a toy."""
    from logitd.engine.config import EngineConfig
    from logitd.engine.engine import Engine
    from logitd.engine.request import PromptIds, Request, Sampling, SequenceInput
    from logitd.engine.scores import ScoreSpec
    from logitd.engine.startup import tuned_backend
    from tests.support.phantom import Phantom

    moments, ended = [], threading.Event()

    def deliver(updates):
        if len(updates) >= workload.count:
            moments.append(time.perf_counter())
        if updates[-1].finish_reason:
            ended.set()

    spec = ScoreSpec(k=workload.options["logprobs"])
    sampling = Sampling(repetition_penalty=1.1, frequency_penalty=0.1, presence_penalty=0.1)
    with ExitStack() as stack:
        model = write_model(workload.model, stack.enter_context(TemporaryDirectory()))
        config = EngineConfig(
            model=model, load_format="dummy", device="cuda" if on_card else "cpu", kv_cache_tokens=1 << 17
        )
        factory = tuned_backend if on_card else stack.enter_context(Phantom("cpu").installed()).backend
        engine = stack.enter_context(closing(Engine(config, factory)))
        for ids, output in workload.requests():
            engine.submit(Request([SequenceInput(PromptIds.whole(ids), output)], sampling, spec), deliver)
        ended.wait(timeout=60)
    return statistics.median(after - before for before, after in pairwise(moments))
