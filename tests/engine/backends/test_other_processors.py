"""The CPU kernels, compiled for older x86-64 processors than this one."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.processors import AVX2, SSE2, can_run, pinned_to


@pytest.mark.parametrize("processor", [SSE2, pytest.param(AVX2, marks=pytest.mark.slow)], ids=["sse2", "avx2"])
def test_kernels_match_the_reference(processor):
    if not can_run(processor):
        pytest.skip(f"this processor is not a {processor[0]} or later")
    chosen = "cpu-bfloat16 or (cpu-float32 and test_linear) or test_summarize or test_sample"
    files = ["test_kernels.py", *(["test_low_bit.py"] if processor == AVX2 else [])]
    tests = [*(str(Path(__file__).with_name(name)) for name in files), "-q", "-k", f"({chosen}) and not cuda"]
    run = subprocess.run(
        [sys.executable, "-m", "pytest", *tests], env=os.environ | pinned_to(processor), capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout[-3000:] + run.stderr[-3000:]
