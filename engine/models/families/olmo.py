"""OLMo 1 to 3, and OLMoE."""

from dataclasses import replace

from logitd.engine.backends.layers import Activation
from logitd.engine.models.families.base import Family, unscaled_norm
from logitd.engine.models.spec import Block, Heads, Layer, Matrix, Normed, NormSpec


class Olmo(Family):
    def norm(self, name: str, width: int | None = None) -> NormSpec:
        return unscaled_norm(self.width, 1e-5, centered=True)

    def qkv(self, at: str, heads: Heads) -> Matrix:
        matrix, limit = super().qkv(at, heads), self.config.clip_qkv
        return matrix if limit is None else replace(matrix, activation=Activation("clip", limit))


class NormedAcrossHeads(Family):
    def heads(self, index: int, at: str) -> Heads:
        heads = super().heads(index, at)
        queries, keys = heads.count * heads.dim, heads.kv_count * heads.dim
        return replace(heads, query_norm=self.norm(f"{at}.q_norm", queries), key_norm=self.norm(f"{at}.k_norm", keys))


class Olmo2(NormedAcrossHeads):
    def layer(self, index: int, at: str) -> Layer:
        return Layer(
            (
                Normed(None, self.attention(index, f"{at}.self_attn"), self.norm(f"{at}.post_attention_layernorm")),
                Normed(None, self.feed_forward(index, f"{at}.mlp"), self.norm(f"{at}.post_feedforward_layernorm")),
            )
        )


class Olmo3(Olmo2):
    windowed_layers = "listed"


class Olmoe(NormedAcrossHeads):
    def feed_forward(self, index: int, at: str) -> Block:
        config = self.config
        count, picks = config.num_experts, config.num_experts_per_tok
        routing = self.routing(f"{at}.gate", count, picks, normalized=config.norm_topk_prob)
        return self.experts(f"{at}.experts", routing, config.intermediate_size)
