"""Every kernel that Llama-3.1-8B and Qwen3-0.6B use, compiled to machine code for the A100 and the H100."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

pytest.importorskip("triton")

OLDEST_TRITON = Path(sys.prefix, "triton-oldest")  # `make test` installs it.
NAMES = {"_matmul", "_norm", "_place", "_attend", "_fold_spans", "_summarize", "_sample"}


def compile_with(first_on_path, *arguments):
    path = [*first_on_path, Path(__file__).parents[4], *sys.path]
    env = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(map(str, path))}
    return subprocess.check_output([sys.executable, Path(__file__).with_name("compile_models.py"), *arguments], env=env)


@pytest.fixture(scope="module")
def outputs():
    """By release of Triton. The two compile side by side."""
    paths = {"installed": []} | ({"oldest": [OLDEST_TRITON]} if OLDEST_TRITON.is_dir() else {})
    with ThreadPoolExecutor() as pool:
        return dict(zip(paths, pool.map(compile_with, paths.values()), strict=True))


@pytest.fixture(params=["installed", "oldest"])
def kernels(request, outputs):
    if request.param not in outputs:
        pytest.skip(f"{OLDEST_TRITON} is missing")
    records = [json.loads(line) for line in outputs[request.param].splitlines()]
    assert request.param == "installed" or records[0]["triton"] == "3.6.0"
    return records


@pytest.mark.parametrize("architecture", [80, 90])
def test_every_kernel_compiles_within_shared_memory(kernels, architecture):
    kernels = [kernel for kernel in kernels if kernel["architecture"] == architecture]
    assert {kernel["name"] for kernel in kernels} == NAMES
    assert [kernel for kernel in kernels if kernel["spare_shared_bytes"] < 0] == []


@pytest.mark.slow
def test_the_other_families_kernels_compile_at_their_real_shapes():
    kernels = [json.loads(line) for line in compile_with([], "families").splitlines()]
    assert {kernel["name"] for kernel in kernels} == NAMES | {
        "_multiply",
        "_route",
        "_group",
        "_mix",
        "_convolve",
        "_recur",
    }
    assert [kernel for kernel in kernels if kernel["spare_shared_bytes"] < 0 or kernel["late"]] == []


def test_nothing_is_compiled_after_the_first_step(kernels):
    assert [kernel for kernel in kernels if kernel["late"]] == []


def test_all_tiles_use_one_tensor_core_instruction_and_prefetch(kernels):
    for kernel in kernels:
        if kernel["name"] in ("_matmul", "_attend"):
            assert kernel["products"] == [["wgmma" if kernel["architecture"] == 90 else "mma", "k16"]]
            assert kernel["prefetches"]
