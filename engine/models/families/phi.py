"""Phi-1 and Phi-2, and Phi-3 and Phi-4."""

from dataclasses import replace
from typing import Any

from logitd.engine.models.families.base import Family
from logitd.engine.models.spec import Block, Heads, Layer, Matrix, Normed, SelfAttention, Sum


class Phi(Family):
    final_norm_name = "model.final_layernorm"
    eps_key, qkv_bias_key = "layer_norm_eps", None
    centered_norms = norm_biases = partial_rope = True

    def head_settings(self) -> dict[str, Any]:
        return {"bias": True}

    def layer(self, index: int, at: str) -> Layer:
        mlp = self.ungated_mlp(f"{at}.mlp.fc1", f"{at}.mlp.fc2", self.config.intermediate_size)
        both = Sum((self.attention(index, f"{at}.self_attn"), mlp))
        return Layer((Normed(self.norm(f"{at}.input_layernorm"), both),))

    def attention(self, index: int, at: str) -> Block:
        heads = self.heads(index, at)
        if self.config.qk_layernorm:
            query_norm, key_norm = (self.norm(f"{at}.{name}_layernorm", heads.dim) for name in "qk")
            heads = replace(heads, query_norm=query_norm, key_norm=key_norm)
        output = self.matrix(f"{at}.dense", self.width, heads.count * heads.dim, bias=True)
        return SelfAttention(replace(self.qkv(at, heads), bias=True), heads, output)


class Phi3(Family):
    output_bias_key = None
    partial_rope = True
    windowed_layers = "all"

    def qkv(self, at: str, heads: Heads) -> Matrix:
        return self.matrix(f"{at}.qkv_proj", (heads.count + 2 * heads.kv_count) * heads.dim, self.width)

    def feed_forward(self, index: int, at: str) -> Block:
        return self.mlp(at, self.config.intermediate_size, ("gate_up_proj",))
