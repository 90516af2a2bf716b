"""Compiles the benchmark models' kernels for cards that need not be present, and prints one JSON line for each.

It is a program of its own because a process either interprets Triton or compiles it.
"""

import json
import re
import sys
from types import SimpleNamespace

import torch
import triton
from transformers import AutoConfig
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction

from benchmarks.gpu_workloads import LLAMA_8B, QWEN_06B
from logitd.engine.backends.cuda.backend import CudaBackend
from logitd.engine.backends.cuda.card import Card
from logitd.engine.backends.layers import Batch
from logitd.engine.backends.quantization import FLOAT4, FLOAT8, INT4, INT8
from logitd.engine.key_offsets import with_key_offsets
from logitd.engine.models.decoder import Decoder
from logitd.engine.models.families import describe
from logitd.engine.step import Controls

CARDS = {80: Card(108, 163 << 10, 80 << 30), 90: Card(132, 227 << 10, 80 << 30)}
BENCHMARKED = [
    ({**config, "num_hidden_layers": 1}, form)
    for config, form in ((LLAMA_8B, None), (QWEN_06B, None), (QWEN_06B, INT8))
]
# transformers' default sizes are those of published models. One layer of each kind is enough.
_TWO_KINDS = ["sliding_attention", "full_attention"]
FAMILIES = [
    ({"model_type": model_type, "num_hidden_layers": 1} | config, None)
    for model_type, config in {
        "deepseek_v3": {"first_k_dense_replace": 0},
        "gemma4_text": {"num_hidden_layers": 4, "layer_types": _TWO_KINDS * 2, "num_kv_shared_layers": 2},
        "gpt_neox": {},
        "gpt_oss": {},
        "ministral3": {},
        "qwen3_next": {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]},
    }.items()
] + [({**QWEN_06B, "num_hidden_layers": 1}, form) for form in (FLOAT8, INT4, FLOAT4)]


def step(backend, model, rows, tiles, slots, k):
    """The ids are views at odd offsets, as the runner's are."""
    columns = backend.empty(6, rows, dtype=torch.int32)
    table = backend.empty(4, model.max_model_len, dtype=torch.int32)
    caches = backend.new_caches(slots, model.attention)
    batch, layers = Batch(*columns[:4], *columns[4:, :tiles], table), with_key_offsets(model.attention, backend)
    model.forward(*columns[:2], lambda index, qkv, out: backend.attend(qkv, layers[index], caches[index], batch, out))
    logits = backend.empty(rows, model.vocab_size)
    model.project(model.hidden[:rows], logits)
    settings = backend.empty(3, rows)
    uniform = backend.empty(rows, dtype=torch.float64)
    backend.sample(logits, Controls(settings[0], settings[1], columns[1], settings[2], uniform))
    backend.summarize(logits, columns[3], k)


def compile_for(architecture, models):
    kernels, launch = {}, JITFunction.run

    def compile_only(self, *arguments, warmup, **options):
        kernel = launch(self, *arguments, warmup=True, **options)
        kernels[kernel.hash] = kernel

    JITFunction.run = compile_only
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: architecture,
            get_current_stream=lambda _: 0,
            get_current_target=lambda: GPUTarget("cuda", architecture, 32),
        )
    )
    late = set()
    for config, quantization in models:
        backend = CudaBackend(torch.device("meta"), torch.bfloat16)
        backend.card, backend.quantization = CARDS[architecture], quantization
        model = Decoder(describe(AutoConfig.for_model(**config), "it"), backend, max_model_len=4096, max_rows=8192)
        step(backend, model, rows=8192, tiles=512, slots=1, k=0)
        at_start = set(kernels)
        for rows in (1, 2, 16, 63, 65, 129, 256, 1000, 4097):
            step(backend, model, rows, tiles=-(-rows // 2), slots=400_000 + rows, k=min(rows, 20))
        late |= set(kernels) - at_start
    JITFunction.run = launch

    for key, kernel in kernels.items():
        ptx = kernel.asm["ptx"]
        record = {
            "triton": triton.__version__,
            "architecture": architecture,
            "name": kernel.name,
            "late": key in late,
            "spare_shared_bytes": CARDS[architecture].shared_bytes - kernel.metadata.shared,
            "products": sorted(set(re.findall(r"(wgmma|mma)\.(?:mma_async\.)?sync\.aligned\.m\d+n\d+(k\d+)", ptx))),
            "prefetches": "cp.async.cg" in ptx,
        }
        print(json.dumps(record))


if __name__ == "__main__":
    for architecture in CARDS:
        compile_for(architecture, FAMILIES if "families" in sys.argv else BENCHMARKED)
