"""Checkpoints as they are published and as trainers save them."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from logitd.errors import InvalidRequestError, StartupError
from tests.support.comparison import V, assert_matches_transformers, greedy, random_prompts
from tests.support.engine import Driver
from tests.support.models import tiny_model


def variant(model, folder, *, weights=None, **fields):
    """A copy with other tensors, or other config fields. None removes a field."""
    config = json.loads((model / "config.json").read_text()) | fields
    (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if fields.get(k, 1) is not None}))
    if weights:
        save_file(weights, folder / "model.safetensors")
    else:
        shutil.copy(model / "model.safetensors", folder)
    return folder


def assert_serves(folder, like=None, **settings):
    with Driver(folder, **settings) as driver:
        assert_matches_transformers(like or folder, driver.run(**greedy(*random_prompts(40))))
        return driver.engine.max_model_len


@pytest.mark.parametrize("model_type", ["llama", "olmo2"])
def test_a_head_of_its_own_wins_over_a_config_that_ties_it(tmp_path, model_type):
    model = tiny_model(model_type, vocab_size=V)
    assert_serves(variant(model, tmp_path, tie_word_embeddings=True), like=model)


@pytest.mark.parametrize("model_type", ["llama", "olmo2"])
def test_a_tied_matrix_may_be_saved_as_the_head_alone(tmp_path, model_type):
    model = tiny_model(model_type, vocab_size=V, tie_word_embeddings=True)
    weights = load_file(model / "model.safetensors")
    weights["lm_head.weight"] = weights.pop("model.embed_tokens.weight")
    assert_serves(variant(model, tmp_path, weights=weights), like=model)


@pytest.mark.parametrize("model_type", ["llama", "olmo2"])
@pytest.mark.parametrize("head", [torch.ones(V, 64), torch.ones(V, 64).int(), "text"])
def test_an_update_cannot_untie_the_head(model_type, head):
    model = tiny_model(model_type, vocab_size=V, tie_word_embeddings=True)
    with Driver(model) as driver, pytest.raises(InvalidRequestError):
        driver.engine.update_weights({**load_file(model / "model.safetensors"), "lm_head.weight": head}).result()


@pytest.mark.parametrize("model_type", ["llama", "olmo2"])
def test_float32_weights_are_not_rounded_to_the_configs_type(tmp_path, model_type):
    model = tiny_model(model_type, vocab_size=V)
    assert_serves(variant(model, tmp_path, dtype="bfloat16"), like=model, dtype="float32")


FACTORS = {"short_factor": [1.5] * 8, "long_factor": [4.0] * 8}


@pytest.mark.parametrize(
    ("model_type", "scaling", "fields", "limit"),
    [
        ("qwen2", {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8192}, {}, 32768),
        ("llama", {"type": "linear", "factor": 2.0}, {}, 8192),
        ("phi3", {"type": "longrope", **FACTORS}, {"original_max_position_embeddings": 64}, 64),
    ],
)
def test_older_rope_fields_are_read(tmp_path, model_type, scaling, fields, limit):
    model = tiny_model(model_type, vocab_size=V)
    folder = variant(model, tmp_path, rope_parameters=None, rope_theta=5e5, rope_scaling=scaling, **fields)
    assert assert_serves(folder) == limit


@pytest.mark.parametrize("model_type", ["llama", "olmo2"])
def test_an_unknown_rope_is_refused(tmp_path, model_type):
    rope = {"rope_type": "homemade", "rope_theta": 1e4}
    with pytest.raises(StartupError, match="homemade"):
        Driver(variant(tiny_model(model_type, vocab_size=V), tmp_path, rope_parameters=rope))


def test_a_million_positions_cost_no_more_slot_table_than_the_cache_can_fill(tmp_path):
    folder = variant(tiny_model(vocab_size=V), tmp_path, max_position_embeddings=1 << 20)
    with Driver(folder, kv_cache_tokens=20_000, max_num_batched_tokens=512) as driver:
        assert driver.engine._runner._slot_table.shape[1] == driver.engine.max_model_len == 20_000
        assert_matches_transformers(folder, driver.run(**greedy(*random_prompts(40))))
