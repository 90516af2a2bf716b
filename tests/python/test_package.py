import base64
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np

import logitd

ROOT = Path(__file__).parents[2]


def python(code, cwd=ROOT):
    return subprocess.run([sys.executable, "-c", code], cwd=cwd, capture_output=True, text=True)


def test_the_export_list():
    exported = {name: getattr(logitd, name).__name__ for name in logitd.__all__}
    names = "LLM SamplingParams RequestOutput CompletionOutput Logprob Logprobs ScoreOutput Score unpack"
    errors = "LogitdError InvalidRequestError StartupError EngineError"
    assert exported == {name: name for name in f"{names} {errors}".split()}
    assert not hasattr(logitd, "Engine")


def test_imports_load_only_what_they_need():
    loaded = "print(*[name for name in ('torch', 'fastapi', 'ray') if name in sys.modules], end='|')"
    code = f"import sys; from logitd import SamplingParams, unpack; {loaded}; from logitd import LLM; {loaded}"
    assert python(code).stdout == "|torch|"


def test_a_checkout_without_symlinks_says_so(tmp_path):
    package = tmp_path / "logitd"
    package.mkdir()
    for name in ("__init__.py", "errors.py"):
        shutil.copy(ROOT / "logitd" / name, package)
    (package / "engine").write_text("../engine")
    assert "core.symlinks=true" in python("import logitd", tmp_path).stderr


def test_unpack():
    values = np.array([[np.nan, -np.inf], [-1.5, 0]], "<f4")
    packed = {"dtype": "float32", "shape": [2, 2], "data": base64.b64encode(values.tobytes()).decode()}
    reply = logitd.unpack({"choices": [{"text": "a", "logprobs": {"top_logprobs": packed, "top_token_ids": None}}]})
    [choice] = reply["choices"]
    np.testing.assert_array_equal(choice["logprobs"]["top_logprobs"], values, strict=True)
    assert choice["logprobs"]["top_logprobs"].flags.writeable
    assert (choice["text"], choice["logprobs"]["top_token_ids"]) == ("a", None)
