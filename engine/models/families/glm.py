"""GLM-4, and GLM-4.5 with its experts."""

from logitd.engine.models.families.base import Family
from logitd.engine.models.families.deepseek import WithGroupedExperts
from logitd.engine.models.spec import Layer, Normed


class Glm4(Family):
    output_bias_key = None
    partial_rope = neighbours_turn = True

    def layer(self, index: int, at: str) -> Layer:
        attention = self.attention(index, f"{at}.self_attn")
        mlp = self.mlp(f"{at}.mlp", self.config.intermediate_size, ("gate_up_proj",))
        return Layer(
            (
                Normed(self.norm(f"{at}.input_layernorm"), attention, self.norm(f"{at}.post_self_attn_layernorm")),
                Normed(self.norm(f"{at}.post_attention_layernorm"), mlp, self.norm(f"{at}.post_mlp_layernorm")),
            )
        )


class Glm4Moe(WithGroupedExperts):
    output_bias_key = None
    partial_rope = True

    def has_head_norms(self) -> bool:
        return self.flag("use_qk_norm")
