"""Compiles models' kernels for cards that need not be present, and prints one JSON line of statistics for each.

    python -m tests.engine.backends.cuda.compile_models MODELS CAPABILITY...

It is a program of its own because a process either interprets Triton or compiles it.
"""

import json
import re
import subprocess
import sys
from tempfile import NamedTemporaryFile
from types import SimpleNamespace

import numpy as np
import torch
import triton
from transformers import AutoConfig
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction

from benchmarks.gpu_workloads import LLAMA_8B, QWEN_06B
from logitd.engine.backends.cuda.backend import CudaBackend
from logitd.engine.backends.cuda.card import Card
from logitd.engine.backends.cuda.tuning import TileChooser
from logitd.engine.backends.layers import Batch, History
from logitd.engine.backends.low_rank import AdapterRows
from logitd.engine.backends.quantization import FLOAT4, FLOAT8, INT4, INT8
from logitd.engine.key_offsets import with_key_offsets
from logitd.engine.models.decoder import Decoder
from logitd.engine.models.families import describe
from logitd.engine.models.peft import Pair
from logitd.engine.models.spec import Matrix
from logitd.engine.step import Controls, Penalties

CARDS = {
    80: Card("A100", 80, 108, 163 << 10, 80 << 30),
    89: Card("RTX 4090", 89, 128, 99 << 10, 24 << 30),
    90: Card("H100", 90, 132, 227 << 10, 80 << 30),
    100: Card("B200", 100, 148, 227 << 10, 180 << 30),
}
# transformers' default sizes are those of published models. One layer of each kind is enough.
_TWO_KINDS = ["sliding_attention", "full_attention"]
_FAMILIES = {
    "deepseek_v3": {"first_k_dense_replace": 0},
    "gemma4_text": {"num_hidden_layers": 4, "layer_types": _TWO_KINDS * 2, "num_kv_shared_layers": 2},
    "gpt_neox": {},
    "gpt_oss": {},
    "ministral3": {},
    "qwen3_next": {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]},
}
_CONFIGS = {name: {"model_type": name, "num_hidden_layers": 1} | config for name, config in _FAMILIES.items()}
_QWEN = QWEN_06B | {"num_hidden_layers": 1}
# Each is a config, its weights' form, their type, and the rank of any adapter.
MODELS = {
    "qwen": [(_QWEN, None, torch.bfloat16)],
    "llama": [(LLAMA_8B | {"num_hidden_layers": 1}, None, torch.bfloat16)],
    # The last two have the widest heads.
    "float32": [(config, None, torch.float32) for config in (_QWEN, _CONFIGS["deepseek_v3"], _CONFIGS["gemma4_text"])],
    "adapters": [(_QWEN, None, torch.bfloat16, 24)],
    "forms": [(_QWEN, form, torch.bfloat16) for form in (INT8, FLOAT8, INT4, FLOAT4)],
    "families": [(config, None, torch.bfloat16) for config in _CONFIGS.values()],
}


def step(backend, model, rows, tiles, slots, k):
    """The ids are views at odd offsets, as the runner's are."""
    columns = backend.empty(6, rows, dtype=torch.int32)
    table = backend.empty(4, model.max_model_len, dtype=torch.int32)
    caches = backend.new_caches(slots, model.attention)
    batch, layers = Batch(*columns[:4], *columns[4:, :tiles], table), with_key_offsets(model.attention, backend)
    adapted = AdapterRows(
        backend.empty(rows, dtype=torch.int32), backend.empty(4 * rows, dtype=torch.int32)[rows:].view(-1, 3)
    )

    def attend(index, qkv, out):
        backend.attend(qkv, layers[index], caches[index], batch, out)

    model.forward(*columns[:2], attend, None, adapted)
    logits = backend.empty(rows, model.vocab_size)
    model.project(model.hidden[:rows], logits)
    settings = backend.empty(3, rows)
    uniform = backend.empty(rows, dtype=torch.float64)
    backend.sample(logits, Controls(settings[0], settings[1], columns[1], settings[2], uniform))
    penalties = Penalties(uniform, uniform, settings[1], columns[1], columns[2])
    backend.penalize(logits, columns[3], penalties, History(columns[0], table))
    backend.summarize(logits, columns[3], k)


def load_adapter(model, rank):
    model.backend.upload = lambda array: torch.from_numpy(array).to("meta")
    parts = [part for matrix in model.spec.all(Matrix) for part in matrix.parts if ".layers." in part.name]
    pairs = {part.name: Pair(np.zeros((rank, part.inputs)), np.zeros((part.outputs, rank)), 1.0) for part in parts}
    model.adapters.load(1, pairs)


def compile_for(card, models):
    kernels, constants, launch = {}, {}, JITFunction.run

    def compile_only(self, *arguments, warmup, **options):
        kernel = launch(self, *arguments, warmup=True, **options)
        kernels[kernel.hash] = kernel
        constants[kernel.hash] = {name: value for name, value in options.items() if name.isupper()}

    JITFunction.run = compile_only
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: card.capability,
            get_current_stream=lambda _: 0,
            get_current_target=lambda: GPUTarget("cuda", card.capability, 32),
        )
    )
    late = set()
    for config, quantization, dtype, *ranks in models:
        backend = CudaBackend(torch.device("meta"), dtype)
        backend.card, backend.tiles, backend.quantization = card, TileChooser(card), quantization
        backend.tiles.drop, backend._verify_once = fail, lambda *_, **__: None
        model = Decoder(describe(AutoConfig.for_model(**config), "it"), backend, max_model_len=4096, max_rows=8192)
        for rank in ranks:
            load_adapter(model, rank)
        step(backend, model, rows=8192, tiles=512, slots=1, k=0)
        at_start = set(kernels)
        for rows in (1, 2, 16, 63, 65, 129, 256, 1000, 4097):
            step(backend, model, rows, tiles=-(-rows // 2), slots=400_000 + rows, k=min(rows, 20))
        late |= set(kernels) - at_start
    JITFunction.run = launch
    for key, kernel in kernels.items():
        print(json.dumps({"late": key in late, **statistics(kernel, card), **constants[key]}))


def fail(_, tile, fault):
    sys.exit(f"The {tile} tile {fault}")


def statistics(kernel, card):
    ptx = kernel.asm["ptx"]
    with NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    blocks = re.split(r"\n(?=\$L__BB|// %bb)", ptx)  # Each begins with a comment on the loop that it is in.
    products = re.findall(r"(wgmma|mma)\.(?:mma_async\.)?sync\.aligned\.m\d+n\d+(k\d+)", ptx)
    products += re.findall(r"(tcgen05)\.mma\.\S*kind::(\w+)", ptx)
    return {
        "triton": triton.__version__,
        "capability": card.capability,
        "name": kernel.name,
        "spare_shared_bytes": card.shared_bytes - kernel.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled_bytes": int(re.search(r"STACK:(\d+)", usage)[1]),
        "inner_barriers": sum(
            block.count("bar.sync") for block in blocks if "Depth=2" in block.split(";")[0].split("Child")[0]
        ),
        "scalar_atomics": len(re.findall(r"\b(?:atom|red)\.global\.(?:gpu\.|relaxed\.)*add\.f32", ptx)),
        "products": sorted({" ".join(product) for product in products}),
        "prefetches": "cp.async.cg" in ptx or "cp.async.bulk" in ptx,
        "fuses": kernel.metadata.enable_fp_fusion,
    }


if __name__ == "__main__":
    for capability in sys.argv[2:]:
        compile_for(CARDS[int(capability)], [model for name in sys.argv[1].split(",") for model in MODELS[name]])
