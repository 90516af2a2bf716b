"""A tiny model of every family. The settings are those of a published model of it, but for sizes and windows."""

from tests.support.comparison import V
from tests.support.models import tiny_model


def rope(kind="default", theta=10000.0, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": theta, **parameters}}


def yarn(theta, factor, original, **parameters):
    return rope("yarn", theta, factor=factor, original_max_position_embeddings=original, **parameters)


SLIDING = {"sliding_window": 20}
MIXED = {**SLIDING, "layer_types": ["sliding_attention", "full_attention"]}
QWEN_WINDOW = {**SLIDING, "use_sliding_window": True, "max_window_layers": 1}
QWEN_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 24}
GRANITE = {"logits_scaling": 6.0, "embedding_multiplier": 12.0, "residual_multiplier": 0.22}
GRANITE |= {"attention_multiplier": 0.0625, "tie_word_embeddings": True, **rope(theta=1.5e6)}
GROUPED = {"n_routed_experts": 16, "num_experts_per_tok": 3, "moe_intermediate_size": 24, "first_k_dense_replace": 1}
LATENT = {**GROUPED, "num_key_value_heads": 4, "kv_lora_rank": 40, "qk_rope_head_dim": 8, "qk_nope_head_dim": 12}
LATENT |= {"v_head_dim": 20, "scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}
GEMMA3 = {**MIXED, "head_dim": 16, "query_pre_attn_scalar": 9, "rope_local_base_freq": 1e4, "rope_theta": 1e6}
GEMMA3 |= {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}
GEMMA4 = {**MIXED, "head_dim": 16, "global_head_dim": 32, "final_logit_softcapping": 30.0}
GEMMA4 |= {"vocab_size_per_layer_input": V}
MINISTRAL3 = {"head_dim": 16, **yarn(1e6, 256.0, 32, mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.1)}
DELTA = {"num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"]}
DELTA |= {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 20,
}
DELTA |= {"head_dim": 32, "attn_output_gate": True, **rope(theta=1e7, partial_rotary_factor=0.25)}
QWEN35 = {**DELTA, **rope(theta=1e7, partial_rotary_factor=0.25, mrope_section=[2, 1, 1], mrope_interleaved=True)}
SHARED_EXPERT = {**QWEN_EXPERTS, "shared_expert_intermediate_size": 40}

# A name is a `model_type`, and then a dash if the family has several.
CONFIGS = {
    "llama": {},
    "llama-biases-tied": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "llama-3": rope(
        "llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=32
    ),
    "llama-linear": {"hidden_act": "relu", **rope("linear", factor=4.0)},
    "llama-dynamic": rope("dynamic", factor=4.0),
    "cohere": {"logit_scale": 0.8333, "use_qk_norm": True, **rope(theta=7.5e7)},
    "cohere2": {**MIXED, "logit_scale": 0.25, **rope(theta=5e4)},
    "deepseek_v3": {
        **LATENT,
        "q_lora_rank": 24,
        "n_group": 4,
        "topk_group": 2,
        "routed_scaling_factor": 2.5,
        **yarn(1e4, 40.0, 4096, beta_fast=32.0, beta_slow=1.0, mscale=1.0, mscale_all_dim=1.0),
        "max_position_embeddings": 163840,
    },
    "deepseek_v3-moonlight": {
        **LATENT,
        "q_lora_rank": None,
        "n_group": 1,
        "topk_group": 1,
        "routed_scaling_factor": 2.446,
        "n_shared_experts": 2,
        "rms_norm_eps": 1e-5,
        **rope(theta=5e4),
    },
    "ernie4_5": {"head_dim": 16, "use_bias": True},
    "ernie4_5_moe": {"moe_num_experts": 6, "moe_k": 3, "moe_intermediate_size": 24, "use_bias": True},
    "gemma": {"head_dim": 16},
    "gemma2": {**MIXED, "head_dim": 16, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 3.0},
    "gemma3_text": GEMMA3,
    "gemma4_text": {
        **GEMMA4,
        "num_hidden_layers": 4,
        "layer_types": MIXED["layer_types"] * 2,
        "num_kv_shared_layers": 2,
        "hidden_size_per_layer_input": 8,
        "use_double_wide_mlp": True,
        "num_key_value_heads": 1,
    },
    "gemma4_text-experts": {
        **GEMMA4,
        "hidden_size_per_layer_input": 0,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "enable_moe_block": True,
        "num_experts": 6,
        "top_k_experts": 3,
        "moe_intermediate_size": 24,
        "use_bidirectional_attention": "vision",
    },
    "glm4": {"head_dim": 16},
    "glm4_moe": {**GROUPED, "head_dim": 24, "attention_bias": True, "use_qk_norm": True, "routed_scaling_factor": 2.5},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": {},
    "gpt_neox-serial": {"use_parallel_residual": False, "hidden_act": "gelu_fast", "rotary_pct": 1.0},
    "gpt_oss": {
        **MIXED,
        "head_dim": 16,
        "num_local_experts": 6,
        "intermediate_size": 40,
        "max_position_embeddings": 131072,
    },
    "granite": {**GRANITE, "attention_bias": True, "mlp_bias": True},
    "granitemoe": {**GRANITE, "num_local_experts": 6, "num_experts_per_tok": 3, "intermediate_size": 24},
    "ministral": {**MIXED, "head_dim": 16, **rope(theta=1e8)},
    "ministral3": MINISTRAL3,
    "mistral": {**SLIDING, "head_dim": 24},
    "mixtral": {**SLIDING, "num_local_experts": 4},
    "olmo": {"clip_qkv": 1.5},
    "olmo2": {},
    "olmo3": {**MIXED, "rope_scaling": yarn(5e5, 8.0, 1024, attention_factor=1.2079441541679836)["rope_parameters"]},
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2},
    "phi": {"partial_rotary_factor": 0.4},
    "phi-normed-tied": {"qk_layernorm": True, "tie_word_embeddings": True},
    "phi3": {**SLIDING, "partial_rotary_factor": 0.75},
    "qwen2": QWEN_WINDOW,
    "qwen2_moe": {**QWEN_WINDOW, **SHARED_EXPERT},
    "qwen3": {"head_dim": 16, **QWEN_WINDOW},
    "qwen3-yarn": {"head_dim": 32, **yarn(1e6, 4.0, 2048)},
    "qwen3_5_text": {**QWEN35, "tie_word_embeddings": True},
    "qwen3_next": {**DELTA, **SHARED_EXPERT},
    "qwen3_moe": {**QWEN_WINDOW, **QWEN_EXPERTS, "head_dim": 32, "norm_topk_prob": True, "mlp_only_layers": [0]},
    "smollm3": {**MIXED, "use_sliding_window": True, "no_rope_layers": [1, 0]},
    "starcoder2": SLIDING,
}

_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_VISION = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 64}
_THREE_AXES = {"mrope_section": [4, 2, 2], "mrope_interleaved": True}
# The type and settings of the text, and the other settings.
MULTIMODAL = {
    "gemma3": ("gemma3_text", GEMMA3, {"vision_config": _VISION}),
    "gemma4": ("gemma4_text", CONFIGS["gemma4_text"], {"vision_config": {**_VISION, "num_key_value_heads": 2}}),
    "mistral3": ("ministral3", MINISTRAL3, {"vision_config": _VISION, "image_token_index": V}),
    "qwen3_5": ("qwen3_5_text", QWEN35, {"vision_config": _QWEN_VISION, "tie_word_embeddings": True}),
    "qwen3_5_moe": ("qwen3_5_moe_text", {**QWEN35, **SHARED_EXPERT}, {"vision_config": _QWEN_VISION}),
    "qwen3_vl": (
        "qwen3_vl_text",
        {"head_dim": 16, **rope(theta=5e6, **_THREE_AXES)},
        {"vision_config": {**_QWEN_VISION, "deepstack_visual_indexes": [0]}, "tie_word_embeddings": True},
    ),
}
NAMES = [*CONFIGS, *MULTIMODAL]


def tiny_family(name, seed=0, **changes):
    if name in MULTIMODAL:
        text_type, config, outer = MULTIMODAL[name]
        return tiny_model(text_type, seed=seed, within={"model_type": name, **outer}, vocab_size=V, **config | changes)
    return tiny_model(name.split("-")[0], seed=seed, **{"vocab_size": V} | CONFIGS[name] | changes)
