"""ERNIE 4.5, dense and with experts."""

from dataclasses import replace
from typing import Any

from logitd.engine.models.families.base import Family, without_prediction_layers
from logitd.engine.models.spec import Block, Naming, Spec, Sum, Vector


class Ernie(Family):
    qkv_bias_key = output_bias_key = mlp_bias_key = "use_bias"
    neighbours_turn = True


class ErnieMoe(Ernie):
    keys_of_some_layers = (
        *("intermediate_size", "moe_intermediate_size", "moe_num_experts", "moe_num_shared_experts", "moe_k"),
        "moe_norm_min",
    )
    naming = Naming(renamed=(*Family.naming.renamed, (r"\.gate\.moe_statics\.", ".moe_statics.")))

    def spec(self) -> Spec:
        return replace(super().spec(), naming=without_prediction_layers(self.naming, self.config))

    def head_settings(self) -> dict[str, Any]:
        return {"bias": self.flag("use_bias")}

    def feed_forward(self, index: int, at: str) -> Block:
        config = self.config
        first, last = config.moe_layer_start_index, config.moe_layer_end_index
        if (index + 1) % config.moe_layer_interval or not first <= index <= last:
            return super().feed_forward(index, at)
        count, inner, shared = config.moe_num_experts, config.moe_intermediate_size, config.moe_num_shared_experts
        bias = Vector(f"{at}.moe_statics.e_score_correction_bias", (1, count))
        routing = self.routing(f"{at}.gate", count, config.moe_k, bias=bias, least_total=config.moe_norm_min)
        experts = self.experts(f"{at}.experts", routing, inner)
        return Sum((experts, self.mlp(f"{at}.shared_experts", inner * shared))) if shared else experts
