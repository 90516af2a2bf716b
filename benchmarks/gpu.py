"""Run the CUDA tests, then time logitd on this card. It needs no network: the weights are random.

    python -m benchmarks.gpu                    every row, in the order below
    python -m benchmarks.gpu 'test-*' single    some rows
    python -m benchmarks.gpu --tiny             the same code on the CPU, with a toy model

Each result is printed, and added to --output, as soon as it is known.
"""

import argparse
import json
import os
import subprocess
import sys
import time
import traceback
from contextlib import closing
from fnmatch import fnmatch
from functools import cached_property, partial
from pathlib import Path

import torch

from benchmarks.gpu_clients import Servers, rival_rate
from benchmarks.gpu_kernels import Kernels
from benchmarks.gpu_probes import median_step_seconds, time_matmuls
from benchmarks.gpu_workloads import LLAMA_8B, QWEN_06B, STREAMING, WEIGHTLESS, WORKLOADS
from logitd.check.ceilings import measure_ceilings

ROOT = Path(__file__).parents[1]
TEST_SECONDS = 180
# Rates are in tokens/s on one H100. The host's rows hold on any CPU.
TARGETS = {"single": 165, "batch": 17_000, "score": 36_000, "mixed": 20_000}
KERNELS = ("low_bit", "experts", "attention", "delta", "head")
# Files under tests/engine, and which of their tests.
TESTS = {
    **{f"test-{dtype}": ("backends/test_kernels.py", f"cuda-{dtype}") for dtype in ("bfloat16", "float16", "float32")},
    "test-engine": ("backends/cuda/test_backend.py", ""),
    "test-start-up": ("backends/cuda/test_start_up.py", ""),
    "test-fast-paths": ("backends/cuda/test_fast_paths.py", ""),
    "test-low-bit": ("backends/test_low_bit.py", "cuda"),
    "test-training": ("backends/test_low_rank.py backends/cuda/test_training_on_card.py", "cuda"),
    "test-families": ("test_families.py test_windows.py test_speculation.py", "cuda_kernels"),
    "test-split": ("parallel/test_processes.py", "cuda_kernels"),
    "test-compile": ("backends/cuda/test_compilation.py", "installed-qwen-90"),
}


class Run:
    """Each method is a kind of row, and returns its figures by name."""

    def __init__(self, tiny):
        self.tiny = tiny
        self.device = "cpu" if tiny else "cuda"
        self.servers = Servers()
        self.rates = {}

    @cached_property
    def ceilings(self):
        return measure_ceilings(torch.device(self.device), torch.bfloat16, size=128 if self.tiny else 8192)

    def card(self):
        bytes_per_second, flops = self.ceilings
        name = "cpu" if self.tiny else torch.cuda.get_device_name()
        return {"device": name, "torch": torch.__version__, "GB/s": bytes_per_second / 1e9, "TFLOP/s": flops / 1e12}

    def test(self, files, selection):
        """Most of the time goes to compiling, so several processes share the card."""
        paths = [f"tests/engine/{file}" for file in files.split()]
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short", *paths, "-k", selection]
        command += ["--collect-only"] if self.tiny else ["--numprocesses", "4"]
        # Interrupted, pytest still reports what has failed so far.
        command = ["timeout", "--signal=INT", "--kill-after=15", str(TEST_SECONDS), *command]
        result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
        if result.returncode:
            raise RuntimeError(result.stdout[-6000:] + result.stderr[-2000:])
        return {"pytest": result.stdout.splitlines()[-1]}

    def serve(self, name):
        workload = self._sized(WORKLOADS[name])
        least_seconds = workload.least_seconds(*self.ceilings)
        rate = self.rates[name] = self.servers.rate(workload, self.device)
        ceiling = workload.tokens / least_seconds
        figures = {"tokens/s": rate, "ceiling": ceiling, "% of ceiling": 100 * rate / ceiling}
        if name in TARGETS:
            return figures | {"target": TARGETS[name]}
        plain = self.rates.get("mixed") or self.serve("mixed")["tokens/s"]
        return figures | {"% cost": 100 * (1 - rate / plain), "target % cost": 5}

    def matmul(self, model):
        self.servers.close()
        row_counts = (1, 16) if self.tiny else (1, 16, 64, 256, 1024, 8192)
        costs = time_matmuls(WEIGHTLESS if self.tiny else model, row_counts, torch.device(self.device))
        return {f"% cost at {rows} rows": 100 * cost for rows, cost in costs.items()} | {"target % cost": 10}

    def kernels(self, row):
        self.servers.close()
        return Kernels(torch.device(self.device), self.tiny).shares(row, self.ceilings)

    def rival(self, name):
        self.servers.close()
        rate = rival_rate(self._sized(WORKLOADS[name]), self.device)
        return {"tokens/s": rate} | (
            {"logitd's lead": self.rates[name] / rate, "target": 2} if name in self.rates else {}
        )

    def host_step(self):
        on_card = torch.cuda.is_available() and not self.tiny
        seconds = median_step_seconds(self._sized(STREAMING), on_card)
        return {"ms": 1000 * seconds, "target": 2, "card": "real" if on_card else "stand-in"}

    def host_stream(self):
        return {"tokens/s": self.servers.rate(self._sized(STREAMING), "cpu"), "target": 20_000}

    def _sized(self, workload):
        return workload.shrunk() if self.tiny else workload


ROWS = {
    **{name: partial(Run.test, files=files, selection=selection) for name, (files, selection) in TESTS.items()},
    "card": Run.card,
    **{name: partial(Run.serve, name=name) for name in WORKLOADS},
    "host-stream": Run.host_stream,
    "host-step": Run.host_step,
    "matmul-llama": partial(Run.matmul, model=LLAMA_8B),
    "matmul-qwen": partial(Run.matmul, model=QWEN_06B),
    **{f"kernel-{row.replace('_', '-')}": partial(Run.kernels, row=row) for row in KERNELS},
    **{f"transformers-{name}": partial(Run.rival, name=name) for name in TARGETS},
}


def describe(value):
    return f"{value:,.{0 if abs(value) >= 100 else 2}f}" if isinstance(value, float) else str(value)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", default=["*"], help=", ".join(ROWS))
    parser.add_argument("--tiny", action="store_true", help="check the command itself; its figures mean nothing")
    parser.add_argument("--output", type=Path, default=Path("gpu-results.jsonl"))
    options = parser.parse_args(arguments)
    for pattern in options.rows:
        if not any(fnmatch(name, pattern) for name in ROWS):
            parser.error(f"no row is called {pattern}")
    names = [name for name in ROWS if any(fnmatch(name, pattern) for pattern in options.rows)]
    if not (options.tiny or torch.cuda.is_available() or all(name.startswith("host-") for name in names)):
        parser.error("torch finds no GPU. Without one, use --tiny or the rows host-step and host-stream")

    run, failed = Run(options.tiny), False
    with closing(run.servers), options.output.open("a") as output:
        for name in names:
            began = time.monotonic()
            try:
                figures = ROWS[name](run)
            except Exception as error:
                traceback.print_exc()
                figures, failed = {"failed": type(error).__name__}, True
            figures["row seconds"] = time.monotonic() - began
            print(json.dumps({"row": name, **figures}), file=output, flush=True)
            print(f"{name:22}", ", ".join(f"{key}: {describe(value)}" for key, value in figures.items()), flush=True)
    return int(failed)


if __name__ == "__main__":
    os.environ["HF_HUB_OFFLINE"] = "1"  # Or transformers would look for attention kernels on the hub.
    sys.exit(main())
