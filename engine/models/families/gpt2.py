"""GPT-2: learned positions, and matrices that are stored transposed."""

from dataclasses import replace
from typing import Any

from logitd.engine.models.families.base import Family
from logitd.engine.models.spec import Heads, Layer, Matrix, Naming, Normed, Part, SelfAttention, Spec


class Gpt2(Family):
    layers_name, embedding_name, final_norm_name = "transformer.h", "transformer.wte", "transformer.ln_f"
    naming = Naming(renamed=((r"^(?=(h|wte|wpe|ln_f)\.)", "transformer."),))
    eps_key, activation_key = "layer_norm_epsilon", "activation_function"
    centered_norms = norm_biases = True

    def spec(self) -> Spec:
        positions = Matrix((Part("transformer.wpe", self.config.n_positions, self.width),))
        return replace(super().spec(), positions=positions)

    def layer(self, index: int, at: str) -> Layer:
        config, width = self.config, self.width
        count, dim = config.n_head, width // config.n_head
        scale = dim**-0.5 if config.scale_attn_weights else 1.0
        if config.scale_attn_by_inverse_layer_idx:
            scale /= index + 1
        qkv = self.matrix(f"{at}.attn.c_attn", 3 * width, width, bias=True)
        output = self.matrix(f"{at}.attn.c_proj", width, width, bias=True)
        attention = SelfAttention(qkv, Heads(count, count, dim, scale), output)
        mlp = self.ungated_mlp(f"{at}.mlp.c_fc", f"{at}.mlp.c_proj", config.n_inner or 4 * width)
        return Layer((Normed(self.norm(f"{at}.ln_1"), attention), Normed(self.norm(f"{at}.ln_2"), mlp)))

    def matrix(self, name: str, outputs: int, inputs: int, **settings: Any) -> Matrix:
        return Matrix((Part(name, outputs, inputs, transposed=True),), **settings)
