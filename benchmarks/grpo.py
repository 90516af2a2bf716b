"""TRL's own generation against `logitd.trl`, in a real `GRPOTrainer`.

    python benchmarks/grpo.py lora|full autocast|float32|bfloat16

The second argument is the trainer's precision. TRL's default is float32 weights under bfloat16 autocast.
Each rollout is 4 prompts with 8 samples of up to 64 tokens. logitd's time includes taking the trainer's weights.
The two take turns, and each figure is the median of three runs after a first one.
"""

import statistics
import sys
import tempfile
import time

from datasets import Dataset
from huggingface_hub import constants
from peft import LoraConfig
from trl import GRPOConfig, GRPOTrainer

from logitd.trl import Rollouts

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOPICS, SAMPLES, RUNS = ("rain", "cats", "trains", "bread"), 8, 3


def reward(completions, **_):
    return [0.0] * len(completions)


def main(kind="lora", precision="autocast"):
    constants.HF_HUB_DISABLE_TELEMETRY = True
    prompts = [[{"role": "user", "content": f"Write a story about {topic}."}] for topic in TOPICS]
    settings = {"num_generations": SAMPLES, "max_completion_length": 64, "use_cpu": True}
    weights = "bfloat16" if precision == "bfloat16" else "float32"
    settings |= {"bf16": precision == "autocast", "model_init_kwargs": {"dtype": weights}}
    with tempfile.TemporaryDirectory() as folder:
        trainer = GRPOTrainer(
            MODEL,
            reward,
            GRPOConfig(folder, **settings),
            Dataset.from_dict({"prompt": prompts}),
            peft_config=LoraConfig(r=16, target_modules="all-linear") if kind == "lora" else None,
        )
    trainer.accelerator.prepare(trainer.model)  # As training does. It puts the model's passes under autocast.
    repeated, rollouts = [prompt for prompt in prompts for _ in range(SAMPLES)], Rollouts()

    def own():
        return trainer._generate_single_turn(*trainer._tokenize_prompts(repeated), SAMPLES)[0]

    def ours():
        return rollouts(repeated, trainer)["completion_ids"]

    def tokens_per_second(sample):
        trainer.state.global_step += 1
        began = time.perf_counter()
        return sum(map(len, sample())) / (time.perf_counter() - began)

    runs = [(tokens_per_second(own), tokens_per_second(ours)) for _ in range(1 + RUNS)]
    trl, logitd = map(statistics.median, zip(*runs[1:], strict=True))
    print(f"{kind}, {precision}: TRL {trl:.0f} tokens/s, logitd {logitd:.0f}, {logitd / trl:.1f} times as fast")


if __name__ == "__main__":
    main(*sys.argv[1:])
