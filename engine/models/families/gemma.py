"""Gemma 1 to 3."""

from dataclasses import replace
from typing import Any

from logitd.engine.backends.layers import Activation
from logitd.engine.models.families.base import Family
from logitd.engine.models.spec import Heads, Layer, Normed


class Gemma(Family):
    norm_plus = 1.0

    def embedding_scale(self) -> float:
        return float(self.width**0.5)


class NormedOnBothSides(Gemma):
    activation_key = "hidden_activation"
    windowed_layers = "listed"

    def head_settings(self) -> dict[str, Any]:
        cap = self.config.final_logit_softcapping
        return {"activation": Activation("softcap", cap)} if cap else {}

    def layer(self, index: int, at: str) -> Layer:
        attention, mlp = self.attention(index, f"{at}.self_attn"), self.feed_forward(index, f"{at}.mlp")
        return Layer(
            (
                Normed(self.norm(f"{at}.input_layernorm"), attention, self.norm(f"{at}.post_attention_layernorm")),
                Normed(
                    self.norm(f"{at}.pre_feedforward_layernorm"), mlp, self.norm(f"{at}.post_feedforward_layernorm")
                ),
            )
        )


class Gemma2(NormedOnBothSides):
    def heads(self, index: int, at: str) -> Heads:
        scale, cap = self.config.query_pre_attn_scalar**-0.5, self.config.attn_logit_softcapping
        return replace(super().heads(index, at), scale=scale, softcap=cap or 0.0)


class Gemma3(NormedOnBothSides):
    head_norms = True

    def heads(self, index: int, at: str) -> Heads:
        return replace(super().heads(index, at), scale=self.config.query_pre_attn_scalar**-0.5)
