"""Qwen2 and Qwen3, dense and with experts."""

from dataclasses import replace

from logitd.engine.backends.layers import Activation
from logitd.engine.models.families.base import Family
from logitd.engine.models.spec import Block, Heads, Matrix, Sum


class Qwen2(Family):
    qkv_bias_key = output_bias_key = None
    windowed_layers = "listed"

    def qkv(self, at: str, heads: Heads) -> Matrix:
        return replace(super().qkv(at, heads), bias=True)


class Qwen3(Family):
    head_norms = True
    windowed_layers = "listed"


class Qwen3VlText(Family):
    """Its RoPE has three axes, but text has the same position on all of them."""

    head_norms = True


class WithExperts(Family):
    keys_of_some_layers = (
        *("intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size", "num_experts"),
        *("num_experts_per_tok", "norm_topk_prob", "decoder_sparse_step"),
    )

    def feed_forward(self, index: int, at: str) -> Block:
        config = self.config
        if index in config.mlp_only_layers or not config.num_experts or (index + 1) % config.decoder_sparse_step:
            return super().feed_forward(index, at)
        return self.mixture(at, normalized=config.norm_topk_prob)

    def mixture(self, at: str, *, normalized: bool) -> Block:
        config = self.config
        routing = self.routing(f"{at}.gate", config.num_experts, config.num_experts_per_tok, normalized=normalized)
        return self.experts(f"{at}.experts", routing, config.moe_intermediate_size)


class WithSharedExpert(WithExperts):
    def mixture(self, at: str, *, normalized: bool) -> Block:
        shared = self.mlp(f"{at}.shared_expert", self.config.shared_expert_intermediate_size)
        gate = self.matrix(f"{at}.shared_expert_gate", 1, self.width, activation=Activation("sigmoid"))
        return Sum((super().mixture(at, normalized=normalized), replace(shared, gate=gate)))


class Qwen2Moe(WithSharedExpert):
    qkv_bias_key, output_bias_key = "qkv_bias", None
    windowed_layers = "listed"


class Qwen3Moe(WithExperts):
    head_norms = True
    windowed_layers = "all"
