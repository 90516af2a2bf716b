"""Time `LLM` and `logitd score` on the same inputs as the HTTP workloads of the same names.

python -m benchmarks.in_process [MODEL]
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.workloads import REFERENCE, scored_choices
from logitd import LLM, SamplingParams


def median_seconds(make_input, run):
    times = []
    for _ in range(3):
        given, began = make_input(), time.perf_counter()
        run(given)
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def time_llm(model):
    def generate(bodies):
        prompts = [body.pop("prompt") for body in bodies]
        llm.generate(prompts, SamplingParams(**bodies[0]), use_tqdm=False)

    with LLM(model) as llm:
        for name in ("batch", "rollout", "top1000", "score1000", "scoreall"):
            print(f"LLM.generate, {name}: {median_seconds(REFERENCE[name].bodies, generate):.3f} s")
        seconds = median_seconds(scored_choices, lambda items: llm.score(items=items, use_tqdm=False))
        print(f"LLM.score, choice: {seconds:.3f} s")


def time_score_command(model):
    for repeats in (1, 20):
        with tempfile.TemporaryDirectory() as folder:
            lines = [json.dumps(item) for _ in range(repeats) for item in scored_choices()]
            (path := Path(folder) / "input.jsonl").write_text("\n".join(lines))
            began = time.perf_counter()
            subprocess.run(
                [sys.executable, "-m", "logitd", "score", path, "--model", model], check=True, capture_output=True
            )
            print(f"logitd score, choice {repeats} times, start-up included: {time.perf_counter() - began:.1f} s")


if __name__ == "__main__":
    [model] = sys.argv[1:] or ["HuggingFaceTB/SmolLM2-135M-Instruct"]
    time_llm(model)
    time_score_command(model)
