"""The disk cache of compiled kernels, as separate processes use it."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.llm import tiny_llm
from tests.support.models import tiny_model

ROOT = Path(__file__).parents[2]
PROGRAM = """
import sys
from pathlib import Path

import numpy as np
from numba import from_dtype, types

from constants import FACTOR
from logitd.compiled import Compiler

def first(values):
    return values[0] * FACTOR

compiler = Compiler(Path(__file__).parent)
for dtype in sys.argv[1:]:
    values = np.array([3, 0], dtype)
    kernel = compiler.cfunc(types.float64(types.CPointer(from_dtype(values.dtype))))(first)
    print(kernel.ctypes(values.ctypes.data_as(kernel.ctypes.argtypes[0])), kernel.cache_hits)
"""


@pytest.fixture
def start(tmp_path):
    """Run a small kernel for each dtype. Return each one's result and cache hits, and the log."""
    (tmp_path / "program.py").write_text(PROGRAM)

    def start(cache, *dtypes, factor=1, **env):
        (tmp_path / "constants.py").write_text(f"FACTOR = {factor}")
        env = os.environ | {"PYTHONPATH": str(ROOT), "NUMBA_CACHE_DIR": str(tmp_path / cache)} | env
        command = [sys.executable, "-B", tmp_path / "program.py", *dtypes]
        result = subprocess.run(command, env=env, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout.splitlines(), result.stderr

    return start


def test_first_starts_never_claim_the_same_file(start, tmp_path):
    # Each sees an empty cache, as starts at the same moment do.
    start("first", "float32")
    start("dtype", "int32")
    start("processor", "float32", NUMBA_CPU_NAME="generic")
    start("source", "float32", factor=2)
    names = [path.name for path in tmp_path.rglob("*.nb?")]
    assert len(set(names)) == len(names) == 8
    for cache in ("dtype", "processor", "source"):
        shutil.copytree(tmp_path / cache, tmp_path / "first", dirs_exist_ok=True)
    assert start("first", "float32", "int32") == (["3.0 1", "3.0 1"], "")


def test_a_damaged_cache_costs_only_time(start, tmp_path):
    start("cache", "float32", "int32")
    for path in tmp_path.rglob("*.nbc"):
        path.write_bytes(b"")
    results, log = start("cache", "float32", "int32")
    assert (results, log.count("NUMBA_CACHE_DIR")) == (["3.0 0", "3.0 0"], 1)


def test_a_read_only_install_with_no_home_scores(tmp_path):
    # Root ignores a file's mode until it gives up this capability.
    as_user = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"] if os.geteuid() == 0 else []
    site, scratch = tmp_path / "site", tmp_path / "scratch"
    shutil.copytree(ROOT / "logitd", site / "logitd", ignore=shutil.ignore_patterns("__pycache__"))
    (site / "in.jsonl").write_text('{"context": "The sky is", "continuations": [" blue"]}')
    scratch.mkdir()
    # Unoptimised code gives the same bits, and compiles sooner.
    env = {"PATH": os.environ["PATH"], "HOME": str(site), "TMPDIR": str(scratch), "NUMBA_OPT": "0"}
    command = [*as_user, sys.executable, "-m", "logitd", "score", "in.jsonl", "--model", tiny_model(), "--output", "-"]
    subprocess.run(["chmod", "-R", "a-w", site], check=True)
    try:
        before = set(site.rglob("*"))
        result = subprocess.run([*command, "--device", "cpu"], cwd=site, env=env, capture_output=True, text=True)
        assert set(site.rglob("*")) == before
    finally:
        subprocess.run(["chmod", "-R", "u+w", site], check=True)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("NUMBA_CACHE_DIR") == 1
    assert not [path for path in scratch.rglob("*") if path.is_file()]
    expected = tiny_llm().score("The sky is", [" blue"]).results[0].logprob
    assert json.loads(result.stdout)["results"][0]["logprob"] == expected
