"""Windowed layers keep only the keys that they still need."""

import pytest

from logitd.engine.scores import ScoreSpec
from tests.support.comparison import assert_matches_transformers, greedy, random_prompts
from tests.support.cuda import DEVICE, INTERPRETER_WARNINGS, cuda_backend
from tests.support.engine import Driver
from tests.support.families import tiny_family

pytestmark = INTERPRETER_WARNINGS
WINDOW = 64
# Like Gemma's: most layers have a window.
LAYERS = {"num_hidden_layers": 4, "layer_types": ["sliding_attention"] * 3 + ["full_attention"]}
MODELS = {
    "mistral": {},
    "gemma3_text": LAYERS,
    "gpt_oss": LAYERS,
    "gemma4_text": {"num_hidden_layers": 5, "layer_types": ["sliding_attention"] * 4 + ["full_attention"]}
    | {"num_kv_shared_layers": 0, "global_head_dim": 16, "num_key_value_heads": 4},
}
TIGHT = {"kv_cache_tokens": 5 * WINDOW, "max_model_len": 8 * WINDOW, "max_num_batched_tokens": 32}


@pytest.mark.parametrize("name", MODELS)
def test_eight_windows_run_in_a_cache_for_five(name):
    model, [prompt] = tiny_family(name, sliding_window=WINDOW, **MODELS[name]), random_prompts(8 * WINDOW - 6)
    with Driver(model, **TIGHT) as driver:
        assert_matches_transformers(model, driver.run(**greedy(prompt)))
        runner = driver.engine._runner
        assert runner.repeated_rows == 0
        taken = sum(cache.nbytes for cache in (*set(runner._caches), runner._hidden_cache))
        assert taken <= (5 * WINDOW + 1) * runner.slot_bytes


def fork_early(driver, prompt):
    driver.run(prompt=prompt, prompt_scores=ScoreSpec())
    fork = driver.run(**greedy([*prompt[:90], 7, 8], 3))
    assert (fork.opening.cached_tokens, driver.engine._runner.repeated_rows) == (90, 90)
    return fork


@pytest.mark.parametrize("name", ["mistral", "gemma4_text"])
def test_a_fork_whose_window_is_gone_has_the_same_bits(name):
    model, [prompt] = tiny_family(name, sliding_window=WINDOW, **MODELS[name]), random_prompts(7 * WINDOW)
    with Driver(model, dtype="bfloat16", **TIGHT) as driver:
        fork = fork_early(driver, prompt)
    with Driver(model, dtype="bfloat16", max_model_len=200) as driver:
        assert driver.run(**greedy(fork.prompt, 3)).bits == fork.bits


@pytest.mark.slow
def test_on_the_cuda_kernels():
    model, [prompt] = tiny_family("gemma3_text", sliding_window=WINDOW, **LAYERS), random_prompts(5 * WINDOW)
    with Driver(model, cuda_backend, device=DEVICE, **TIGHT) as driver:
        assert_matches_transformers(model, fork_early(driver, prompt))
