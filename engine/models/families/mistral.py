"""Mistral, Ministral and Mixtral."""

from dataclasses import replace

from logitd.engine.models.families.base import Family
from logitd.engine.models.spec import Block, Heads, Naming, QueryGrowth


class Mistral(Family):
    qkv_bias_key = output_bias_key = None
    windowed_layers = "all"


class Ministral(Family):
    qkv_bias_key = output_bias_key = None
    windowed_layers = "listed"


class Ministral3(Mistral):
    def heads(self, index: int, at: str) -> Heads:
        heads, rope = super().heads(index, at), self.config.rope_parameters
        if rate := rope.get("llama_4_scaling_beta"):
            return replace(heads, query_growth=QueryGrowth(rate, rope["original_max_position_embeddings"]))
        return heads


class Mixtral(Mistral):
    naming = Naming(
        renamed=(
            *Family.naming.renamed,
            (r"\.block_sparse_moe\.", ".mlp."),
            (r"\.w1\.", ".gate_proj."),
            (r"\.w2\.", ".down_proj."),
            (r"\.w3\.", ".up_proj."),
        )
    )

    def feed_forward(self, index: int, at: str) -> Block:
        routing = self.routing(f"{at}.gate", self.config.num_local_experts, self.config.num_experts_per_tok)
        return self.experts(f"{at}.experts", routing, self.config.intermediate_size)
