"""TRL's own generation against `logitd.trl`, inside a real `GRPOTrainer`: `python benchmarks/grpo.py [lora|full]`.

Each rollout is 4 prompts with 8 samples of up to 64 tokens. logitd's time includes taking the trainer's weights.
Each figure is the better of two runs, of which logitd's first also loads the model.
"""

import sys
import tempfile
import time

import torch
from datasets import Dataset
from huggingface_hub import constants
from peft import LoraConfig
from trl import GRPOConfig, GRPOTrainer

from logitd.trl import Rollouts

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOPICS, SAMPLES, RUNS = ("rain", "cats", "trains", "bread"), 8, 2


def reward(completions, **_):
    return [0.0] * len(completions)


def main(kind="lora"):
    constants.HF_HUB_DISABLE_TELEMETRY = True
    prompts = [[{"role": "user", "content": f"Write a story about {topic}."}] for topic in TOPICS]
    with tempfile.TemporaryDirectory() as folder:
        trainer = GRPOTrainer(
            MODEL,
            reward,
            GRPOConfig(folder, num_generations=SAMPLES, max_completion_length=64, use_cpu=True, bf16=False),
            Dataset.from_dict({"prompt": prompts}),
            peft_config=LoraConfig(r=16, target_modules="all-linear") if kind == "lora" else None,
        )
    repeated, rollouts = [prompt for prompt in prompts for _ in range(SAMPLES)], Rollouts()

    def own():
        return trainer._generate_single_turn(*trainer._tokenize_prompts(repeated), SAMPLES)[0]

    def tokens_per_second(sample):
        trainer.state.global_step += 1
        began = time.perf_counter()
        return sum(map(len, sample())) / (time.perf_counter() - began)

    samplers = {
        "TRL in float32": own,
        "TRL under bfloat16 autocast": torch.autocast("cpu", torch.bfloat16)(own),
        "logitd": lambda: rollouts(repeated, trainer)["completion_ids"],
    }
    rates = {name: max(tokens_per_second(sample) for _ in range(RUNS)) for name, sample in samplers.items()}
    for name, rate in rates.items():
        print(f"{kind}, {name}: {rate:.0f} tokens/s; logitd is {rates['logitd'] / rate:.1f} times as fast")


if __name__ == "__main__":
    main(*sys.argv[1:])
