"""Digests of exact results, kept for the present arithmetic version. They are the same on every processor with FMA.

After raising ARITHMETIC_VERSION, record them with `python -m tests.golden.digests`. It never replaces one of the
same version.
"""

import json
import os
import subprocess
import sys
from hashlib import blake2b
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from logitd import LLM, SamplingParams
from logitd.engine.backends.base import ARITHMETIC_VERSION
from tests.support.families import CONFIGS
from tests.support.models import SMOL, scratch_folder, tiny_model
from tests.support.processors import pinned_to
from tests.support.server import ROOT

FILE = Path(__file__).with_name("digests.json")
V = 300
# These take long, so only a slow test has them. Between them, the tiny ones have every kernel and activation.
TINY_FAMILIES = ("deepseek_v3", "gemma4_text", "gpt_oss", "ministral3", "qwen3_next")
REAL_FAMILIES = ("EleutherAI/pythia-160m", "openai-community/gpt2")
SAMPLINGS = [
    {"temperature": 0, "logprobs": 5, "prompt_logprobs": 20},
    {"n": 3, "logprobs": 50, "return_entropy": True, "prompt_logprobs": 0},
    {
        "temperature": 0.7,
        "top_p": 0.9,
        "top_k": 40,
        "min_p": 0.01,
        "logprobs": 3,
        "logprobs_mode": "processed_logprobs",
    },
    {"repetition_penalty": 1.3, "frequency_penalty": 0.4, "presence_penalty": 0.2, "logit_bias": {7: 3}, "logprobs": 1},
    {
        "allowed_token_ids": list(range(5, 90)),
        "min_tokens": 4,
        "logprob_token_ids": [5, 9],
        "logprobs_mode": "raw_logits",
    },
]


def stored(families=False):
    digests = json.loads(FILE.read_text()).get(str(ARITHMETIC_VERSION), {}) if FILE.exists() else {}
    return {name: digest for name, digest in digests.items() if (name in TINY_FAMILIES + REAL_FAMILIES) == families}


def computed(processor=None, python=(sys.executable,), families=False):
    command = [*python, "-c", f"from tests.golden.digests import _print_digests; _print_digests({families})"]
    run = subprocess.run(
        command, cwd=ROOT, env=os.environ | (pinned_to(processor) if processor else {}), capture_output=True
    )
    assert run.returncode == 0, run.stderr.decode()[-3000:]
    return json.loads(run.stdout)


def _made_model(model_type, **config):
    """Its weights come from whole numbers, since random floats depend on the processor."""
    source, folder = tiny_model(model_type, vocab_size=V, **config), scratch_folder("golden")
    weights = {}
    for seed, (name, tensor) in enumerate(sorted(load_file(source / "model.safetensors").items())):
        values = (np.random.PCG64(seed).random_raw(tensor.numel()) % 4001).astype(np.float32) / 10000 - 0.2
        weights[name] = torch.from_numpy(values).view(tensor.shape) + ("norm" in name)
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").symlink_to(source / "config.json")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).symlink_to(tiny_model() / name)
    return folder


def _digest(model, dtype, quantization=None):
    prompts = [
        [(7 * place * place + start) % V for place in range(length)] for start, length in enumerate((1, 9, 150, 1100))
    ]
    prompts = prompts[:3] if isinstance(model, str) else prompts
    with LLM(model, device="cpu", dtype=dtype, quantization=quantization) as llm:
        # With this in the digest, equal digests also mean one fingerprint.
        arithmetic = repr((llm._engine._runner.backend.arithmetic, llm._engine._runner.model.arithmetic))
        results = [llm.score(prompts[2], prompts[:3], top_logprobs=4, temperature=2.0, return_entropy=True)]
        for fields in SAMPLINGS:
            results += llm.generate(prompts, SamplingParams(max_tokens=12, seed=5, **fields), use_tqdm=False)
    # How much was cached is no part of a result.
    plain = [result.to_dict() | {"num_cached_tokens": None} for result in results]
    return blake2b(json.dumps([arithmetic, plain]).encode(), digest_size=12).hexdigest()


def _print_digests(families):
    print(
        json.dumps({name: _digest(*case) for name, case in (_family_cases() if families else _llama_cases()).items()})
    )


def _family_cases():
    tiny = {name: _made_model(name, **CONFIGS[name]) for name in TINY_FAMILIES}
    return {name: (model, "bfloat16") for name, model in tiny.items()} | {
        name: (name, "auto") for name in REAL_FAMILIES
    }


def _llama_cases():
    llama = _made_model("llama", attention_bias=True, mlp_bias=True)
    yarn = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 4.0, "original_max_position_embeddings": 2048}
    qwen = _made_model(
        "qwen3", rope_parameters=yarn, head_dim=32, use_sliding_window=True, sliding_window=70, max_window_layers=1
    )
    cases = {f"llama {dtype}": (llama, dtype) for dtype in ("bfloat16", "float32")}
    cases["llama int8"] = (llama, "bfloat16", "int8")
    return cases | {"qwen3 bfloat16": (qwen, "bfloat16"), "SmolLM2-135M": (SMOL, "auto")}


if __name__ == "__main__":
    digests = computed() | stored() | computed(families=True) | stored(families=True)
    FILE.write_text(json.dumps({ARITHMETIC_VERSION: digests}, indent=2) + "\n")
