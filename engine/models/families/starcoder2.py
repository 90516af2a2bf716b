"""StarCoder2."""

from logitd.engine.models.families.base import Family
from logitd.engine.models.spec import Block


class Starcoder2(Family):
    eps_key = "norm_epsilon"
    qkv_bias_key = output_bias_key = "use_bias"
    centered_norms = norm_biases = True
    windowed_layers = "all"

    def feed_forward(self, index: int, at: str) -> Block:
        return self.ungated_mlp(f"{at}.c_fc", f"{at}.c_proj", self.config.intermediate_size, bias=self.flag("use_bias"))
