"""DeepSeek-V3, and the models that take its experts or its latent attention."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from logitd.engine.models.families.base import Family, by_kind, neighbours_apart, without_prediction_layers
from logitd.engine.models.spec import Block, Heads, LatentAttention, Matrix, Part, Recast, Spec, Sum, Vector

_LATENT_EPS = 1e-6  # Whatever the config says, as in transformers.


class WithGroupedExperts(Family):
    keys_of_some_layers = (
        *("intermediate_size", "moe_intermediate_size", "n_routed_experts", "n_shared_experts", "num_experts_per_tok"),
        *("norm_topk_prob", "n_group", "topk_group", "routed_scaling_factor"),
    )

    def spec(self) -> Spec:
        return replace(super().spec(), naming=without_prediction_layers(self.naming, self.config))

    def feed_forward(self, index: int, at: str) -> Block:
        config = self.config
        if index < config.first_k_dense_replace:
            return super().feed_forward(index, at)
        count, inner, shared = config.n_routed_experts, config.moe_intermediate_size, config.n_shared_experts
        routing = self.routing(
            f"{at}.gate",
            count,
            config.num_experts_per_tok,
            normalized=config.norm_topk_prob,
            sigmoid=True,
            bias=Vector(f"{at}.gate.e_score_correction_bias", (count,)),
            groups=config.n_group or 1,
            kept_groups=config.topk_group or 1,
            scale=config.routed_scaling_factor,
        )
        experts = self.experts(f"{at}.experts", routing, inner)
        return Sum((experts, self.mlp(f"{at}.shared_experts", inner * shared))) if shared else experts


class DeepseekV3(WithGroupedExperts):
    def attention(self, index: int, at: str) -> Block:
        config, bias = self.config, self.flag("attention_bias")
        config.accept("num_key_value_heads")  # Each head has keys of its own, whatever this says.
        count, rank, latent = config.num_attention_heads, config.q_lora_rank, config.kv_lora_rank
        plain, turned, value = config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim

        def with_turned(name: str, heads: int, first_turned: int, inputs: int) -> Part:
            dim = first_turned + turned
            order = neighbours_apart(heads, dim, first_turned, dim) if config.rope_interleave else None
            return Part(f"{at}.{name}", heads * dim, inputs, order)

        def of_each_head(kind: int) -> Part:
            order = by_kind(count, (plain, value), (kind,))
            return Part(f"{at}.kv_b_proj", count * (plain + value), latent, order)

        scale = (plain + turned) ** -0.5 * _sharpening(config.rope_parameters) ** 2
        recast = Recast(partial(_into_latent, turned), latent + turned, plain + turned)
        return LatentAttention(
            query_down=self.matrix(f"{at}.q_a_proj", rank, self.width, bias=bias) if rank else None,
            query_norm=replace(self.norm(f"{at}.q_a_layernorm", rank), eps=_LATENT_EPS) if rank else None,
            queries=Matrix((with_turned("q_b_proj" if rank else "q_proj", count, plain, rank or self.width),)),
            into_latent=Matrix((of_each_head(0),), count=count, recast=recast),
            key=Matrix((with_turned("kv_a_proj_with_mqa", 1, latent, self.width),), bias=bias),
            latent_norm=replace(self.norm(f"{at}.kv_a_layernorm", latent), eps=_LATENT_EPS),
            heads=Heads(count, 1, latent + turned, scale, rope=self.rope(index, turned), latent=latent),
            from_latent=Matrix((of_each_head(1),), count=count),
            output=self.to_stream(f"{at}.o_proj", count * value, "attention_bias"),
        )


def _sharpening(rope: dict[str, Any]) -> float:
    """YaRN's factor on queries and keys, which this family puts on the part that does not turn too."""
    if rope["rope_type"] == "default" or not rope.get("mscale_all_dim"):
        return 1.0
    return 1 + 0.1 * float(rope["mscale_all_dim"]) * math.log(max(1, rope["factor"]))


def _into_latent(turned: int, keys: Tensor) -> Tensor:
    """q · (K c) is (Kᵀ q) · c. So each head's query is multiplied by its own Kᵀ, and keeps its turned part."""
    matrix: Tensor = torch.block_diag(keys.t(), torch.eye(turned, dtype=keys.dtype, device=keys.device))
    return matrix
