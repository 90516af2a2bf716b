import random

import numpy as np
import pytest

from logitd.engine.scores import ScoreSpec
from logitd.engine.task import Sampling
from tests.support.engine import Driver
from tests.support.models import reference_logprobs, tiny_model

V = 500


def rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 10000.0, **parameters}}


WINDOWED = {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}
NATIVE = {
    "llama": ("llama", {}),
    "llama-biases-tied": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "llama3-rope": (
        "llama",
        rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=32),
    ),
    "linear-rope": ("llama", rope("linear", factor=4.0)),
    "dynamic-rope": ("llama", rope("dynamic", factor=4.0)),
    "mistral-window": ("mistral", {"sliding_window": 20, "head_dim": 24}),
    "qwen2-window": ("qwen2", WINDOWED),
    "qwen3-yarn": ("qwen3", {"head_dim": 32, **rope("yarn", factor=4.0, original_max_position_embeddings=2048)}),
    "qwen3-window": ("qwen3", {"head_dim": 16, **WINDOWED}),
    "ernie": ("ernie4_5", {"head_dim": 16, "use_bias": True}),
}


def assert_matches_transformers(model, outcome, tolerance=1e-3):
    prompt, k = outcome.task.prompt, outcome.task.scores.k
    ids = prompt + outcome.tokens
    expected = reference_logprobs(model, ids[:-1])
    rows = np.concatenate([outcome.task.prompt_rows[1:], outcome.rows])
    assert rows["token_id"].tolist() == ids[1:]
    assert outcome.tokens == expected[len(prompt) - 1 :].argmax(-1).tolist()
    np.testing.assert_allclose(rows["logprob"], expected[np.arange(len(rows)), ids[1:]], atol=tolerance, rtol=0)
    np.testing.assert_allclose(rows["top_logprobs"], -np.sort(-expected)[:, :k], atol=tolerance, rtol=0)
    chosen = np.take_along_axis(expected, rows["top_ids"], 1)
    np.testing.assert_allclose(rows["top_logprobs"], chosen, atol=tolerance, rtol=0)


def greedy(prompt, max_tokens=6):
    spec = ScoreSpec(k=5)
    return {"prompt": prompt, "max_tokens": max_tokens, "sampling": Sampling(0), "prompt_scores": spec, "scores": spec}


def random_prompts(*lengths):
    rng = random.Random(0)
    return [[rng.randrange(3, V) for _ in range(length)] for length in lengths]


@pytest.mark.parametrize("name", NATIVE)
def test_tiny_model_matches_transformers_batched_and_chunked(name):
    model_type, config = NATIVE[name]
    model = tiny_model(model_type, vocab_size=V, **config)
    with Driver(model, max_num_batched_tokens=48) as driver:
        for outcome in driver.run_all(*map(greedy, random_prompts(1, 7, 150, 66))):
            assert_matches_transformers(model, outcome)


def test_chunked_and_preempted_prompts_keep_every_row():
    model = tiny_model(vocab_size=V)
    with Driver(model, max_num_batched_tokens=16, kv_cache_tokens=240) as driver:
        prompts = random_prompts(15, 16, 17, 33, 200, 15, 16)
        for outcome in driver.run_all(*(greedy(prompt, 40) for prompt in prompts)):
            assert_matches_transformers(model, outcome)
        assert driver.engine.stats().preemptions > 0
