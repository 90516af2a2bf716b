"""gpt-oss: attention sinks, and experts with biases and a clipped activation."""

from dataclasses import replace

from logitd.engine.backends.layers import Activation
from logitd.engine.models.families.base import Family
from logitd.engine.models.spec import Block, Heads, Vector


class GptOss(Family):
    naming = Family.naming._replace(interleaved_experts=True)
    windowed_layers = "listed"

    def heads(self, index: int, at: str) -> Heads:
        heads = super().heads(index, at)
        return replace(heads, sinks=Vector(f"{at}.sinks", (heads.count,)))

    def activation(self) -> Activation:
        limit, slope = getattr(self.config, "swiglu_limit", 7.0), getattr(self.config, "swiglu_alpha", 1.702)
        return Activation("clipped_swiglu", limit, slope)

    def feed_forward(self, index: int, at: str) -> Block:
        routing = self.routing(f"{at}.router", self.config.num_local_experts, self.config.num_experts_per_tok)
        routing = replace(routing, logits=replace(routing.logits, bias=True))
        return self.experts(f"{at}.experts", routing, self.config.intermediate_size, bias=True)
