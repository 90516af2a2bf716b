"""Llama, and SmolLM3."""

from logitd.engine.models.families.base import Family
from logitd.engine.models.spec import Rope


class Llama(Family):
    mlp_bias_key = "mlp_bias"


class SmolLm3(Llama):
    windowed_layers = "listed"

    def rope(self, index: int, dim: int) -> Rope | None:
        return super().rope(index, dim) if self.config.no_rope_layers[index] else None
