"""Granite, dense and with experts: a Llama with four multipliers."""

from dataclasses import replace
from typing import Any

from logitd.engine.models.families.base import Family
from logitd.engine.models.spec import Block, Heads, Matrix, Naming


class Granite(Family):
    mlp_bias_key = "mlp_bias"

    def embedding_scale(self) -> float:
        return float(self.config.embedding_multiplier)

    def head_settings(self) -> dict[str, Any]:
        return {"scale": 1 / self.config.logits_scaling}

    def heads(self, index: int, at: str) -> Heads:
        return replace(super().heads(index, at), scale=float(self.config.attention_multiplier))

    def to_stream(self, name: str, inputs: int, bias_key: str | None) -> Matrix:
        return replace(super().to_stream(name, inputs, bias_key), scale=float(self.config.residual_multiplier))


class GraniteMoe(Granite):
    naming = Naming(
        renamed=(
            *Family.naming.renamed,
            (r"\.input_linear\.weight", ".experts.gate_up_proj"),
            (r"\.output_linear\.weight", ".experts.down_proj"),
            (r"\.router\.layer\.", ".router."),
        )
    )

    def feed_forward(self, index: int, at: str) -> Block:
        config, at = self.config, at.replace(".mlp", ".block_sparse_moe")
        count, picks, scale = config.num_local_experts, config.num_experts_per_tok, config.residual_multiplier
        routing = self.routing(f"{at}.router", count, picks, scale=scale)
        return self.experts(f"{at}.experts", routing, config.intermediate_size)
