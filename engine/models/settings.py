"""A config that notes which keys a family reads, so that no other can change the result unnoticed."""

from dataclasses import fields
from typing import Any

from transformers import PreTrainedConfig

# These act only in training or generation, or transformers has already turned them into other keys.
_HARMLESS_ENDINGS = ("dropout", "pdrop", "_token_id", "_loss_coef")
_HARMLESS = {
    *(field.name for field in fields(PreTrainedConfig)),
    *("initializer_range", "use_cache", "pretraining_tp", "output_router_logits", "router_jitter_noise", "is_decoder"),
    *("use_sliding_window", "max_window_layers", "no_rope_layer_interval", "original_max_position_embeddings"),
    *("summary_type", "summary_use_proj", "summary_activation", "summary_proj_to_labels", "reorder_and_upcast_attn"),
}
# transformers ignores these, but the code that a model was published with does not. They may have only this value.
_FIXED = {
    "rope_interleaved": False,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "moe_layer_freq": 1,
    "moe_gate_act": "softmax",
    "attn_output_gate": True,
    "output_gate_type": "swish",
    "alibi": False,
}


class UnsupportedError(ValueError):
    """A model that cannot be served right. The message completes "It cannot be served: "."""


class Settings:
    def __init__(self, config: PreTrainedConfig) -> None:
        self.original: Any = config
        self._read: set[str] = set()

    def __getattr__(self, key: str) -> Any:
        self.accept(key)
        return getattr(self.original, key)

    def accept(self, *keys: str) -> None:
        """Note keys that are understood, though they are not read through this object."""
        self._read.update(keys, (self.original.attribute_map.get(key, key) for key in keys))

    def refuse_unread_keys(self) -> None:
        """Keys that transformers does not know are let through: published configs are full of notes and leftovers."""
        given, aliases = vars(self.original), self.original.attribute_map
        defaults = {aliases.get(field.name, field.name): field.default for field in fields(self.original)}
        for key, usual in (_FIXED | defaults).items():
            understood = key in self._read or key in _HARMLESS or key.endswith(_HARMLESS_ENDINGS)
            if not understood and (value := given.get(key)) not in (usual, None) and (value or usual):
                raise UnsupportedError(f"its config sets {key} to {value!r}, which is not understood")
