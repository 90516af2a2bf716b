"""What LoRA adapters cost, and what sleep gives back: `python benchmarks/adapters.py [MODEL]`. It needs peft."""

import statistics
import sys
import tempfile
import time

import numpy as np
import psutil
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from logitd import LLM, SamplingParams

ADAPTERS, RANK, RUNS = 8, 16, 9
# Sequences, prompt tokens and new tokens.
WORKLOADS = {"8 streams": (8, 16, 48), "32 streams": (32, 64, 48), "prefill": (8, 256, 1)}


def save_adapters(model, folder):
    adapted = get_peft_model(
        AutoModelForCausalLM.from_pretrained(model), LoraConfig(r=RANK, target_modules="all-linear")
    )
    for number in range(ADAPTERS):
        for name, parameter in adapted.named_parameters():
            if "lora_B" in name:
                torch.nn.init.normal_(parameter, std=0.002)
        adapted.save_pretrained(f"{folder}/{number}", save_embedding_layers=False)
    return {f"adapter-{number}": f"{folder}/{number}" for number in range(ADAPTERS)}


def seconds(call, *arguments, **keywords):
    began = time.perf_counter()
    call(*arguments, **keywords)
    return time.perf_counter() - began


def run(llm, names, sequences, prompt_tokens, new_tokens):
    prompts = np.random.default_rng().integers(100, 10_000, (sequences, prompt_tokens)).tolist()
    params = [
        SamplingParams(model=names[n % len(names)], max_tokens=new_tokens, ignore_eos=True) for n in range(sequences)
    ]
    return seconds(llm.generate, prompts, params, use_tqdm=False)


def main(model="HuggingFaceTB/SmolLM2-135M-Instruct"):
    with tempfile.TemporaryDirectory() as folder:
        adapters = save_adapters(model, folder)
        llm = LLM(model, lora_modules=adapters, speculative_model="none")
        for name, shape in WORKLOADS.items():
            times = [[run(llm, names, *shape) for names in ([None], list(adapters))] for _ in range(1 + RUNS)]
            base, adapted = map(statistics.median, zip(*times[1:], strict=True))
            print(f"{name}: base {base:.2f} s, {ADAPTERS} adapters {adapted:.2f} s, {base / adapted:.0%} of the speed")
        swaps = [seconds(llm.load_lora_adapter, "adapter-0", path) for path in adapters.values()]
        print(f"swap from a folder: {statistics.median(swaps):.3f} s, at most {max(swaps):.3f} s")

    awake = psutil.Process().memory_info().rss
    sleeping = seconds(llm.sleep)
    asleep = psutil.Process().memory_info().rss
    print(
        f"sleep: {awake / 1e6:.0f} MB to {asleep / 1e6:.0f} MB in {sleeping:.2f} s; wake: {seconds(llm.wake_up):.2f} s"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
