"""Every family, as a tiny model: right, with the same bits however it is run, and with replaceable weights."""

import numpy as np
import pytest

from logitd.engine.models import families
from logitd.engine.scores import ScoreSpec
from tests.support.comparison import assert_matches_transformers, greedy, random_prompts
from tests.support.cuda import DEVICE, INTERPRETER_WARNINGS, cuda_backend
from tests.support.engine import Driver
from tests.support.families import CONFIGS, MULTIMODAL, NAMES, tiny_family
from tests.support.models import reference_logprobs, reference_model

pytestmark = INTERPRETER_WARNINGS
SMALL = {"kv_cache_tokens": 600, "max_model_len": 300}
# Between them, these have every block and every kernel.
MECHANISMS = ["deepseek_v3", "gemma4_text", "gpt_oss", "qwen3_next"]


def test_every_served_architecture_is_tested():
    tested = {name.split("-")[0] for name in CONFIGS} | {text for text, *_ in MULTIMODAL.values()}
    assert (tested, set(MULTIMODAL)) == (set(families.FAMILIES), set(families.MULTIMODAL))


@pytest.mark.parametrize("name", NAMES)
def test_it_matches_transformers_batched_chunked_and_from_the_cache(name):
    model, prompts = tiny_family(name), random_prompts(1, 7, 150, 66)
    with Driver(model, max_num_batched_tokens=48, **SMALL) as driver:
        outcomes = driver.run_all(*map(greedy, prompts))
        fork = driver.run(**greedy(prompts[2][:90] + prompts[1]))
    assert fork.opening.cached_tokens == 90
    for outcome in (*outcomes, fork):
        assert_matches_transformers(model, outcome)


@pytest.mark.parametrize("name", NAMES)
def test_a_trainers_weights_in_a_batch_have_the_bits_of_a_fresh_start_alone(name):
    """A state dict has other names than the files, and holds all of a layer's experts in one tensor."""
    old, new = tiny_family(name, seed=1), tiny_family(name)
    requests = [greedy(prompt) for prompt in random_prompts(1, 70, 9, 33)]
    with Driver(old, dtype="bfloat16", max_num_batched_tokens=24, **SMALL) as driver:
        change = driver.engine.update_weights(reference_model(str(new)).state_dict()).result()
        together = [outcome.bits for outcome in driver.run_all(*requests)]
    with Driver(new, dtype="bfloat16", enable_prefix_caching=False, speculative_model="none", **SMALL) as driver:
        assert [driver.run(**request).bits for request in requests] == together
        assert driver.engine.weights.fingerprint == change.weights.fingerprint


@pytest.mark.parametrize("name", MECHANISMS)
@pytest.mark.parametrize(("quantization", "most"), [(None, 0.002), ("int8", 0.1)])
def test_the_error_at_lower_precision(name, quantization, most):
    model, [ids] = tiny_family(name), random_prompts(100)
    with Driver(model, dtype="bfloat16", quantization=quantization, device="cpu", **SMALL) as driver:
        actual = driver.run(prompt=ids, prompt_scores=ScoreSpec()).prompt_rows["logprob"][1:]
    assert np.median(abs(actual - reference_logprobs(model, ids[:-1])[np.arange(99), ids[1:]])) < most


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *((name, "float32") for name in (*MECHANISMS, "cohere", "gpt2", "gpt_neox", "ministral3", "qwen2_moe")),
        *((name, "float16") for name in (*MECHANISMS, "gemma4_text-experts", "olmo2")),
        *((name, "bfloat16") for name in ("deepseek_v3", "gpt_oss")),
    ],
)
def test_on_the_cuda_kernels(name, dtype, monkeypatch):
    monkeypatch.setattr("logitd.engine.backends.cuda.backend.check_kernels", lambda *_: None)  # It is slow.
    model, [prompt] = tiny_family(name), random_prompts(35)
    with Driver(model, cuda_backend, device=DEVICE, dtype=dtype, max_num_batched_tokens=32, **SMALL) as driver:
        outcome, _ = driver.run_all(greedy(prompt, 3), greedy(prompt[5:8], 2))
        ids, spec = prompt + outcome.tokens, outcome.request.scores
        rescored = driver.run(prompt=ids, prompt_scores=spec, cache_salt="cold").prompt_rows[1:]
    assert rescored.tobytes() == outcome.prompt_rows[1:].tobytes() + outcome.records
    errors = abs(rescored["logprob"] - reference_logprobs(model, ids[:-1])[np.arange(len(ids) - 1), ids[1:]])
    assert errors.max() < 1e-3 if dtype == "float32" else np.median(errors) < (0.01 if dtype == "float16" else 0.08)
