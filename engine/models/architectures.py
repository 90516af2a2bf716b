"""Which architectures are served, and by which kind of model."""

from typing import Any

from logitd.engine.models.base import Model
from logitd.engine.models.decoder import Decoder
from logitd.engine.models.rotary import unknown_rope
from logitd.errors import StartupError

NATIVE = ("ernie4_5", "llama", "mistral", "qwen2", "qwen3")
# Each is tested against transformers. A model that mixes tokens outside the attention hook, or that keeps its
# window only in a mask, would run here without an error and give wrong values, so there is no trying one's luck.
HOSTED = (
    *("cohere", "cohere2", "gemma", "gemma2", "gemma3_text", "glm4", "gpt2", "gpt_neox", "granite", "mixtral", "olmo"),
    *("olmo2", "olmo3", "olmoe", "phi", "phi3", "qwen3_moe", "smollm3", "starcoder2"),
)
_RECURRENT_SIGNS = ("mamba", "rwkv", "recurrent", "linear_attention", "conv", "hybrid", "lstm")


def model_class(config: Any, name: str) -> type[Model]:
    kind = config.model_type
    layer_kinds = " ".join([kind, *(getattr(config, "layer_types", None) or ())])
    has_experts = hasattr(config, "num_experts_per_tok")
    if getattr(config, "quantization_config", None):
        reason = "its weights are quantised. Use its 16-bit or float32 checkpoint"
    elif config.is_encoder_decoder or getattr(config, "add_cross_attention", False):
        reason = "it is an encoder-decoder model. Use a decoder-only one"
    elif any(sign in layer_kinds for sign in _RECURRENT_SIGNS):
        reason = "it has recurrent layers, whose state the cache cannot hold. Use a model with attention alone"
    elif getattr(config, "use_bidirectional_attention", False) or getattr(config, "is_causal", True) is False:
        reason = "its attention is not causal. Use a language model"
    elif kind not in NATIVE + HOSTED:
        reason = f"the {kind} architecture is not supported. Use one of {', '.join(sorted(NATIVE + HOSTED))}"
    elif (kind in NATIVE or has_experts) and config.hidden_act not in ("silu", "swish"):
        reason = f"its activation is {config.hidden_act}, and {kind} is served only with silu"
    elif rope := unknown_rope(config):
        reason = f"transformers does not know its RoPE type, {rope}. Use the model's original config.json"
    elif kind in NATIVE:
        return Decoder
    else:
        from logitd.engine.models.hosted import HostedModel  # Importing transformers' models takes seconds.

        return HostedModel
    raise StartupError(f"{name} cannot be served: {reason}.")
