import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from logitd.errors import StartupError
from tests.support.comparison import V, assert_matches_transformers, greedy, random_prompts
from tests.support.engine import Driver
from tests.support.families import rope
from tests.support.models import SMOL, edited_model, real_text, tiny_model


def test_chunked_and_preempted_prompts_keep_every_row():
    model = tiny_model(vocab_size=V)
    with Driver(model, max_num_batched_tokens=16, kv_cache_tokens=240) as driver:
        prompts = random_prompts(15, 16, 17, 33, 200, 15, 16)
        for outcome in driver.run_all(*(greedy(prompt, 40) for prompt in prompts)):
            assert_matches_transformers(model, outcome)
        assert driver.engine.stats().preemptions > 0


def test_smollm2_in_float32_matches_transformers():
    with Driver(SMOL, dtype="float32") as driver:
        assert_matches_transformers(SMOL, driver.run(**greedy(real_text(SMOL, 200), 24)))


def test_gpt2_matches_transformers_on_a_full_context():
    name = "openai-community/gpt2"
    with Driver(name) as driver:
        assert driver.engine.max_model_len == 1024
        assert_matches_transformers(name, driver.run(**greedy(real_text(name, 1024), 1)))


def test_sharded_weights_load(tmp_path):
    model = tiny_model(vocab_size=V)
    AutoModelForCausalLM.from_pretrained(model).save_pretrained(tmp_path, max_shard_size="100KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    with Driver(tmp_path) as driver:
        assert_matches_transformers(model, driver.run(**greedy(*random_prompts(9))))


def test_longrope_stops_where_its_angles_would_change():
    factors = {"short_factor": [1.5] * 8, "long_factor": [4.0] * 8, "original_max_position_embeddings": 64}
    model = tiny_model("phi3", vocab_size=V, original_max_position_embeddings=64, **rope("longrope", **factors))
    with Driver(model) as driver:
        assert driver.engine.max_model_len == 64
        assert_matches_transformers(model, driver.run(**greedy(*random_prompts(64), 1)))


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"model_type": "mamba"}, "recurrent"),
        ({"model_type": "jamba"}, "recurrent"),
        ({"model_type": "qwen3_next", "linear_conv_kernel_dim": 3}, "linear_conv_kernel_dim"),
        ({"model_type": "t5"}, "encoder-decoder"),
        ({"model_type": "llama", "hidden_act": "xielu"}, "activation is xielu"),
        ({"model_type": "llama", "is_causal": False}, "not causal"),
        ({"model_type": "falcon"}, "falcon architecture is not supported"),
        ({"model_type": "gemma4_text", "use_bidirectional_attention": "all"}, "not causal"),
        ({"model_type": "gemma3_text", "attn_logit_softcapping": 50.0}, "sets attn_logit_softcapping to 50.0"),
        ({"model_type": "deepseek_v3", "scoring_func": "softmax"}, "sets scoring_func to 'softmax'"),
        ({"model_type": "llama", "partial_rotary_factor": 0.5}, "sets partial_rotary_factor"),
        ({"model_type": "qwen3", "layer_types": ["chunked_attention"] * 32}, "layer_types has chunked_attention"),
        ({"model_type": "mixtral", "num_experts_per_tok": 9}, "cannot pick 9 of 8"),
        ({"model_type": "deepseek_v3", "dtype": "bfloat16"}, r"needs 12\d\d\.\d GiB .* free"),
        ({"model_type": "homemade", "auto_map": {"AutoConfig": "code.Config"}}, "remote code"),
    ],
)
def test_a_model_that_cannot_be_served_right_is_refused(tmp_path, config, reason):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(StartupError, match=reason):
        Driver(tmp_path, load_format="dummy")


@pytest.mark.parametrize("model_type", ["llama", "olmo2"])
@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda weights: weights.pop("model.norm.weight"), "missing, such as model.norm.weight"),
        (lambda weights: weights.update({"model.norm.weight": torch.ones(3)}), "shape"),
        (lambda weights: weights.update({"model.lora_A.weight": torch.ones(3)}), "no place"),
    ],
)
def test_weights_that_do_not_fit_are_refused(model_type, change, reason):
    with pytest.raises(StartupError, match=reason):
        Driver(edited_model(tiny_model(model_type, vocab_size=V), change))
