"""Command R and Command A. Attention and the MLP read one norm, side by side."""

from dataclasses import replace
from typing import Any

from logitd.engine.models.families.base import Family
from logitd.engine.models.spec import Heads, Layer, Normed, NormSpec, Rope, Sum, Vector


class Cohere(Family):
    eps_key = "layer_norm_eps"
    centered_norms = neighbours_turn = True

    def head_settings(self) -> dict[str, Any]:
        return {"scale": self.config.logit_scale}

    def layer(self, index: int, at: str) -> Layer:
        both = Sum((self.attention(index, f"{at}.self_attn"), self.feed_forward(index, f"{at}.mlp")))
        return Layer((Normed(self.norm(f"{at}.input_layernorm"), both),))

    def heads(self, index: int, at: str) -> Heads:
        heads = super().heads(index, at)
        if not getattr(self.config, "use_qk_norm", False):
            return heads

        def norm(name: str, count: int) -> NormSpec:
            weight = Vector(f"{at}.{name}.weight", (count, heads.dim), self.turning_order(heads, count))
            return NormSpec(heads.dim, self.config.layer_norm_eps, weight, centered=True)

        return replace(heads, query_norm=norm("q_norm", heads.count), key_norm=norm("k_norm", heads.kv_count))


class Cohere2(Cohere):
    windowed_layers = "listed"

    def rope(self, index: int, dim: int) -> Rope | None:
        return super().rope(index, dim) if self.window(index) else None
