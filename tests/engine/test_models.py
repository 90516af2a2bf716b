import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from logitd.engine.models import architectures
from logitd.errors import StartupError
from tests.support.comparison import V, assert_matches_transformers, greedy, random_prompts
from tests.support.engine import Driver
from tests.support.models import SMOL, edited_model, real_text, tiny_model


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
SLIDING = {"sliding_window": 20}
MIXED = {**SLIDING, "layer_types": ["sliding_attention", "full_attention"]}
HOSTED = {
    "cohere": {"logit_scale": 0.5},
    "cohere2": MIXED,
    "gemma": {"head_dim": 16},
    "gemma2": {**MIXED, "head_dim": 16, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 3.0},
    "gemma3_text": {**MIXED, "head_dim": 16, "query_pre_attn_scalar": 9},
    "glm4": {"head_dim": 16},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": {},
    "granite": {"logits_scaling": 2.0, "embedding_multiplier": 3.0, "attention_multiplier": 0.3},
    "mixtral": {**SLIDING, "num_local_experts": 4},
    "olmo": {"clip_qkv": 1.5},
    "olmo2": {},
    "olmo3": MIXED,
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2},
    "phi": {},
    "phi3": SLIDING,
    "qwen3_moe": {**WINDOWED, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24},
    "smollm3": {**MIXED, "use_sliding_window": True, "no_rope_layers": [1, 0]},
    "starcoder2": SLIDING,
}
MODELS = NATIVE | {name: (name, config) for name, config in HOSTED.items()}


@pytest.mark.parametrize("name", MODELS)
def test_tiny_model_matches_transformers_batched_and_chunked(name):
    model_type, config = MODELS[name]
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


def test_every_served_architecture_is_tested():
    assert {kind for kind, _ in MODELS.values()} == {*architectures.NATIVE, *architectures.HOSTED}


def test_smollm2_in_float32_matches_transformers():
    with Driver(SMOL, dtype="float32") as driver:
        assert_matches_transformers(SMOL, driver.run(**greedy(real_text(SMOL, 200), 24)))


def test_gpt2_matches_transformers_on_a_full_context():
    name = "openai-community/gpt2"
    with Driver(name) as driver:
        assert driver.engine.max_model_len == 1024
        assert_matches_transformers(name, driver.run(**greedy(real_text(name, 1024), 1)))


def test_a_multimodal_gemma_3_is_served_for_its_text(tmp_path):
    text = AutoConfig.from_pretrained(tiny_model("gemma3_text", vocab_size=V, **HOSTED["gemma3_text"]))
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    torch.manual_seed(0)
    config = AutoConfig.for_model("gemma3", text_config=text.to_dict(), vision_config=vision)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    with Driver(tmp_path) as driver:
        assert_matches_transformers(tmp_path, driver.run(**greedy(*random_prompts(40))))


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
        ({"model_type": "qwen3_next"}, "recurrent"),
        ({"model_type": "t5"}, "encoder-decoder"),
        ({"model_type": "llama", "quantization_config": {"quant_method": "awq"}}, "quantised"),
        ({"model_type": "llama", "hidden_act": "gelu"}, "activation"),
        ({"model_type": "llama", "is_causal": False}, "not causal"),
        ({"model_type": "gpt_oss"}, "gpt_oss architecture is not supported"),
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
