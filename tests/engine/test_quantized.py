"""Quantised checkpoints mean their dequantised weights, and stay small."""

import json

import numpy as np
import pytest
import torch

from logitd.engine.scores import ScoreSpec
from logitd.errors import InvalidRequestError, StartupError
from tests.support.comparison import assert_matches_transformers, greedy, random_prompts
from tests.support.cuda import DEVICE, INTERPRETER_WARNINGS, cuda_backend
from tests.support.engine import Driver
from tests.support.models import edited_model, reference_logprobs
from tests.support.quantized import CASES, quantized_and_plain

pytestmark = INTERPRETER_WARNINGS
SMALL = {"kv_cache_tokens": 300, "max_num_batched_tokens": 48}
[PROMPT] = random_prompts(70)
EXPANDED = {"gptq-8-zeros", "gptq-act-order"}


def median_error(driver, plain, ids=PROMPT):
    actual = driver.run(prompt=ids, prompt_scores=ScoreSpec()).prompt_rows["logprob"][1:]
    return np.median(abs(actual - reference_logprobs(plain, ids[:-1])[np.arange(len(ids) - 1), ids[1:]]))


@pytest.mark.parametrize("case", CASES)
def test_in_float32_it_matches_transformers(case):
    model, plain = quantized_and_plain(case)
    with Driver(model, dtype="float32", **SMALL) as driver:
        assert_matches_transformers(plain, driver.run(**greedy(PROMPT)))


@pytest.mark.parametrize("case", CASES)
def test_by_default_it_stays_small_and_near(case):
    model, plain = quantized_and_plain(case)
    with Driver(model, device="cpu", **SMALL) as driver:
        assert median_error(driver, plain) < 0.002
        linears = driver.engine._runner.model.parameters.linears
    for matrix, linear in linears.items():
        if any(word in matrix.parts[0].name for word in ("o_proj", "down_proj")) and case not in EXPANDED:
            is_attention_beside_experts = case == "mxfp4" and matrix.count == 1
            bits = 8 * linear.weight.nbytes / (matrix.rows * matrix.inputs)
            assert is_attention_beside_experts or bits < (12 if "8" in case else 5.6), matrix.parts[0].name


@pytest.mark.slow
@pytest.mark.parametrize("case", ["fp8-block", "int8-packed", "int4-zeros", "mxfp4"])
@pytest.mark.parametrize(("dtype", "most"), [("float16", 0.01), ("bfloat16", 0.08)])
def test_on_the_cuda_kernels(case, dtype, most):
    model, plain = quantized_and_plain(case)
    with Driver(model, cuda_backend, device=DEVICE, dtype=dtype, **SMALL) as driver:
        assert median_error(driver, plain, PROMPT[:20]) < most


def test_an_update_must_be_quantised_alike():
    (old, _), (new, plain) = quantized_and_plain("fp8-block", seed=1), quantized_and_plain("fp8-block")
    with Driver(new, **SMALL) as fresh, Driver(old, **SMALL) as driver:
        with pytest.raises(InvalidRequestError, match="is served as float8, so it must come quantised"):
            driver.engine.update_weights(plain).result()
        assert driver.engine.weights.fingerprint != fresh.engine.weights.fingerprint
        assert driver.engine.update_weights(new).result().weights.fingerprint == fresh.engine.weights.fingerprint
        assert driver.run(**greedy(PROMPT)).bits == fresh.run(**greedy(PROMPT)).bits


UP = "model.layers.0.mlp.up_proj"


@pytest.mark.parametrize(
    ("case", "settings", "edit", "message"),
    [
        ("awq", {"quant_method": "bitsandbytes"}, None, "quant_method is 'bitsandbytes'"),
        ("awq", {"version": "GEMV"}, None, "sets version to 'gemv'"),
        ("gptq", {"bits": 3}, None, "sets bits to 3"),
        ("gptq", {"checkpoint_format": "marlin"}, None, "sets checkpoint_format to 'marlin'"),
        ("gptq", {"group_size": 64}, None, "scales, where its blocks need"),
        ("gptq", {}, lambda weights: weights.pop(f"{UP}.qzeros"), f"without {UP}.qzeros"),
        ("gptq", {}, lambda weights: weights[f"{UP}.bias"].add_(1), f"no place in the model, such as {UP}.bias"),
        ("int4", {"format": "nvfp4-pack-quantized"}, None, "sets format to 'nvfp4"),
        ("int4", {"transform_config": {"config_groups": {}}}, None, "sets transform_config"),
        ("int4", {}, lambda weights: weights[f"{UP}.weight_scale"].fill_(torch.inf), "NaN or infinity"),
        ("fp8-tensor", {}, lambda weights: weights[f"{UP}.weight"][3].fill_(torch.nan), "NaN or infinity"),
        ("fp8-tensor", {}, lambda weights: weights.pop(f"{UP}.weight_scale"), "not a tensor of 16-bit or wider"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(case, settings, edit, message):
    model = edited_model(quantized_and_plain(case)[0], edit or len)
    config = json.loads((model / "config.json").read_text())
    config["quantization_config"] |= settings
    (model / "config.json").write_text(json.dumps(config))
    with pytest.raises(StartupError, match=message):
        Driver(model, **SMALL)
