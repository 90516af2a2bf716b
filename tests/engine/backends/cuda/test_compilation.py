"""Every kernel, compiled to machine code for the A100, the RTX 4090, the H100 and the B200."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

OLDEST_TRITON = Path(sys.prefix, "triton-oldest")  # `make test` installs it.
DENSE = {"_matmul", "_norm", "_place", "_plan", "_attend", "_fold_spans", "_summarize", "_sample", "_penalize"}
OTHERS = {"families": {"_multiply", "_route", "_group", "_mix", "_convolve", "_recur"}, "adapters": {"_down", "_up"}}
INSTRUCTIONS = {80: "mma k16", 89: "mma k16", 90: "wgmma k16", 100: "tcgen05 f16"}
QUICK = [("installed", "qwen", 89), ("installed", "qwen", 90), ("oldest", "qwen", 90)]
SWEEP = [
    *(("installed", "qwen", capability) for capability in (80, 100)),
    ("oldest", "qwen", 80),
    ("installed", "llama", 90),
    *(("installed", models, capability) for models in ("float32", "forms", "families") for capability in (89, 90)),
    ("oldest", "adapters", 90),
]
CASES = [*QUICK, *(pytest.param(case, marks=pytest.mark.slow) for case in SWEEP)]


@pytest.fixture(scope="module", params=CASES, ids=lambda case: "-".join(map(str, case)))
def case(request):
    return request.param


@pytest.fixture(scope="module")
def kernels(case):
    release, models, capability = case
    if release == "oldest" and not OLDEST_TRITON.is_dir():
        pytest.skip(f"{OLDEST_TRITON} is missing")
    path = [*[OLDEST_TRITON] * (release == "oldest"), Path(__file__).parents[4], *sys.path]
    env = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(map(str, path))}
    command = [sys.executable, Path(__file__).with_name("compile_models.py"), models, str(capability)]
    records = [json.loads(line) for line in subprocess.check_output(command, env=env).splitlines()]
    assert release == "installed" or records[0]["triton"] == "3.6.0"
    return records


def test_every_kernel_compiles_at_the_first_step_and_within_shared_memory(case, kernels):
    assert {kernel["name"] for kernel in kernels} >= DENSE | OTHERS.get(case[1], set())
    assert [kernel for kernel in kernels if kernel["spare_shared_bytes"] < 0 or kernel["late"]] == []


def test_no_kernel_lets_the_compiler_fuse_products_or_has_scalar_atomics(kernels):
    assert [kernel for kernel in kernels if kernel["fuses"] or kernel["scalar_atomics"]] == []


def test_all_tiles_use_one_tensor_core_instruction_and_prefetch(case, kernels):
    _, models, capability = case
    expected = INSTRUCTIONS[capability]
    if models == "float32":
        expected = expected.replace("k16", "k8").replace("f16", "tf32")
    for kernel in kernels:
        multiplies = kernel["name"].endswith("_matmul") and kernel.get("STAGE") != "sum"
        if multiplies or (kernel["name"] == "_attend" and models in ("qwen", "llama")):
            assert kernel["products"] == [expected] and kernel["prefetches"], kernel


def test_the_benchmarked_models_keep_their_values_in_registers(case, kernels):
    """A few words may spill. On the B200 the tiles have not been fitted, and other models' wide heads spill more."""
    _, models, capability = case
    most = (256 if capability == 100 else 64) if models in ("qwen", "llama") else 4096
    assert [kernel for kernel in kernels if kernel["spilled_bytes"] > most] == []


def test_attention_has_few_barriers_for_each_block_of_keys(case, kernels):
    most = 8 if case[2] == 100 else 3 if case[1] in ("qwen", "llama") else 16
    assert all(0 < kernel["inner_barriers"] <= most for kernel in kernels if kernel["name"] == "_attend")
