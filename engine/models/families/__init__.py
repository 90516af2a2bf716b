"""Which architectures are served, and the family that describes each."""

from typing import Any

from logitd.engine.models.families import (
    cohere,
    deepseek,
    ernie,
    gemma,
    gemma4,
    glm,
    gpt2,
    gpt_neox,
    gpt_oss,
    granite,
    llama,
    mistral,
    olmo,
    phi,
    qwen,
    qwen3_next,
    starcoder2,
)
from logitd.engine.models.families.base import Family
from logitd.engine.models.settings import Settings, UnsupportedError
from logitd.engine.models.spec import Heads, Spec
from logitd.errors import StartupError

# By `model_type` in config.json.
FAMILIES: dict[str, type[Family]] = {
    "cohere": cohere.Cohere,
    "cohere2": cohere.Cohere2,
    "deepseek_v3": deepseek.DeepseekV3,
    "ernie4_5": ernie.Ernie,
    "ernie4_5_moe": ernie.ErnieMoe,
    "gemma": gemma.Gemma,
    "gemma2": gemma.Gemma2,
    "gemma3_text": gemma.Gemma3,
    "gemma4_text": gemma4.Gemma4,
    "glm4": glm.Glm4,
    "glm4_moe": glm.Glm4Moe,
    "gpt2": gpt2.Gpt2,
    "gpt_neox": gpt_neox.GptNeox,
    "gpt_oss": gpt_oss.GptOss,
    "granite": granite.Granite,
    "granitemoe": granite.GraniteMoe,
    "llama": llama.Llama,
    "ministral": mistral.Ministral,
    "ministral3": mistral.Ministral3,
    "mistral": mistral.Mistral,
    "mixtral": mistral.Mixtral,
    "olmo": olmo.Olmo,
    "olmo2": olmo.Olmo2,
    "olmo3": olmo.Olmo3,
    "olmoe": olmo.Olmoe,
    "phi": phi.Phi,
    "phi3": phi.Phi3,
    "qwen2": qwen.Qwen2,
    "qwen2_moe": qwen.Qwen2Moe,
    "qwen3": qwen.Qwen3,
    "qwen3_5_moe_text": qwen3_next.Qwen35Moe,
    "qwen3_5_text": qwen3_next.Qwen35,
    "qwen3_moe": qwen.Qwen3Moe,
    "qwen3_next": qwen3_next.Qwen3Next,
    "qwen3_vl_text": qwen.Qwen3VlText,
    "smollm3": llama.SmolLm3,
    "starcoder2": starcoder2.Starcoder2,
}
# Each is served as its `text_config`.
MULTIMODAL = ("gemma3", "gemma4", "mistral3", "qwen3_5", "qwen3_5_moe", "qwen3_vl")
_RECURRENT_SIGNS = ("mamba", "rwkv", "recurrent", "linear_attention", "conv", "hybrid", "lstm")


def describe(config: Any, name: str) -> Spec:
    """The spec of a transformers config, which for a multimodal model is that of its text."""
    try:
        spec = _family(config)(settings := Settings(config)).spec()
        settings.refuse_unread_keys()
        if not spec.all(Heads):
            raise UnsupportedError("it has no attention layer")
    except UnsupportedError as error:
        raise StartupError(f"{name} cannot be served: {error}.") from error
    return spec


def _family(config: Any) -> type[Family]:
    kind = config.model_type
    if config.is_encoder_decoder or getattr(config, "add_cross_attention", False):
        raise UnsupportedError("it is an encoder-decoder model. Use a decoder-only one")
    bidirectional = getattr(config, "use_bidirectional_attention", None)
    if (bidirectional and bidirectional != "vision") or getattr(config, "is_causal", True) is False:
        raise UnsupportedError("its attention is not causal. Use a language model")
    if kind in FAMILIES:
        return FAMILIES[kind]
    layer_kinds = " ".join([kind, *(getattr(config, "layer_types", None) or ())])
    if any(sign in layer_kinds for sign in _RECURRENT_SIGNS):
        raise UnsupportedError(
            "its kind of recurrent layer is not supported. Use Qwen3.5, or a model with attention alone"
        )
    served = ", ".join(sorted([*FAMILIES, *MULTIMODAL]))
    raise UnsupportedError(f"the {kind} architecture is not supported. Use one of {served}")
