"""The CPU kernels, compiled for older x86-64 processors than this one."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

from logitd.engine.backends.cpu.lowering import FEATURES

PROCESSORS = {"x86-64": ["sse2"], "haswell": ["avx", "avx2", "f16c", "fma"]}


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 processor")
@pytest.mark.parametrize("name", PROCESSORS)
def test_kernels_match_the_reference(name):
    if not FEATURES.issuperset(PROCESSORS[name]):
        pytest.skip(f"this processor is older than {name}")
    target = {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": ",".join(f"+{flag}" for flag in PROCESSORS[name])}
    chosen = "cpu-bfloat16 or (cpu-float16 and test_linear) or test_summarize or test_sample"
    tests = [str(Path(__file__).with_name("test_kernels.py")), "-q", "-k", f"({chosen}) and not cuda"]
    run = subprocess.run(
        [sys.executable, "-m", "pytest", *tests], env=os.environ | target, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout[-3000:] + run.stderr[-3000:]
