"""Timings taken below the server: the matmul kernel, and the host's work in one step."""

import statistics
import threading
import time
from contextlib import closing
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
        costs[rows] = (
            seconds_per_call(partial(ours, work), device) / seconds_per_call(partial(vendors, work), device) - 1
        )
    return costs


def median_step_seconds(workload):
    """A whole step on the CPU with every request running, the toy model's arithmetic included."""
    from logitd.engine.config import EngineConfig
    from logitd.engine.engine import Engine
    from logitd.engine.request import PromptIds, Request, SequenceInput
    from logitd.engine.scores import ScoreSpec

    moments, ended = [], threading.Event()

    def deliver(updates):
        if len(updates) == workload.count:
            moments.append(time.perf_counter())
        if updates[0].finish_reason:
            ended.set()

    spec = ScoreSpec(k=workload.options["logprobs"])
    with TemporaryDirectory() as folder:
        config = EngineConfig(model=write_model(workload.model, folder), load_format="dummy", device="cpu")
        with closing(Engine(config)) as engine:
            for ids, output in workload.requests():
                engine.submit(Request([SequenceInput(PromptIds.whole(ids), output)], scores=spec), deliver)
            ended.wait(timeout=60)
    return statistics.median(after - before for before, after in pairwise(moments))
