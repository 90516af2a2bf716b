"""GPT-NeoX and Pythia."""

from logitd.engine.models.families.base import Family, by_kind
from logitd.engine.models.spec import Heads, Layer, Matrix, Naming, Normed, Part, Sum


class GptNeox(Family):
    layers_name, embedding_name, final_norm_name = "gpt_neox.layers", "gpt_neox.embed_in", "gpt_neox.final_layer_norm"
    head_name, output_name = "embed_out", "dense"
    naming = Naming(
        renamed=((r"^lm_head\.", "embed_out."), (r"^(?=(layers|embed_in|final_layer_norm)\.)", "gpt_neox."))
    )
    eps_key = "layer_norm_eps"
    centered_norms = norm_biases = partial_rope = True

    def layer(self, index: int, at: str) -> Layer:
        mlp = self.ungated_mlp(f"{at}.mlp.dense_h_to_4h", f"{at}.mlp.dense_4h_to_h", self.config.intermediate_size)
        blocks = (
            Normed(self.norm(f"{at}.input_layernorm"), self.attention(index, f"{at}.attention")),
            Normed(self.norm(f"{at}.post_attention_layernorm"), mlp),
        )
        return Layer((Sum(blocks),) if self.config.use_parallel_residual else blocks)

    def head_shape(self, index: int) -> tuple[int, int, int]:
        count = self.config.num_attention_heads
        return count, count, self.width // count

    def qkv(self, at: str, heads: Heads) -> Matrix:
        """Each head's query, key and value are stored together."""
        order = by_kind(heads.count, (heads.dim,) * 3)
        part = Part(f"{at}.query_key_value", 3 * self.width, self.width, order)
        return Matrix((part,), bias=self.flag("attention_bias"))
