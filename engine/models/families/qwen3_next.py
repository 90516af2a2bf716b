"""Qwen3-Next and Qwen3.5: gated delta layers, with gated attention in every few."""

from dataclasses import replace

from logitd.engine.backends.layers import SILU, Activation
from logitd.engine.models.families.base import Family, by_kind
from logitd.engine.models.families.qwen import WithSharedExpert
from logitd.engine.models.settings import UnsupportedError
from logitd.engine.models.spec import Block, GatedDelta, Matrix, NormSpec, Part, SelfAttention, Vector

_TAPS = 4  # The kernels know no other number.
_UNIT_LENGTH_EPS = 1e-6


class Qwen35(Family):
    naming = Family.naming._replace(ignored=(r"^(model\.)?mtp\.",))
    norm_plus = 1.0
    head_norms = partial_rope = True

    def attention(self, index: int, at: str) -> Block:
        if self.layer_type(index, ("full_attention", "linear_attention")) == "linear_attention":
            return self._delta(at.replace(".self_attn", ".linear_attn"))
        heads = self.heads(index, at)
        qkv, size = self.qkv(at, heads), heads.count * heads.dim
        # Each head's query is stored with its gate.
        queries, gates = (
            Part(f"{at}.q_proj", 2 * size, self.width, by_kind(heads.count, (heads.dim,) * 2, (kind,)))
            for kind in (0, 1)
        )
        gate = Matrix((gates,), bias=qkv.bias, activation=Activation("sigmoid"))
        output = self.to_stream(f"{at}.o_proj", size, self.output_bias_key)
        return SelfAttention(replace(qkv, parts=(queries, *qkv.parts[1:])), heads, output, gate)

    def _delta(self, at: str) -> GatedDelta:
        config = self.config
        key_heads, heads = config.linear_num_key_heads, config.linear_num_value_heads
        key_dim, value_dim = config.linear_key_head_dim, config.linear_value_head_dim
        if config.linear_conv_kernel_dim != _TAPS or self.activation() != SILU or key_dim % 4 or heads % key_heads:
            raise UnsupportedError(
                f"its delta layers need a linear_conv_kernel_dim of {_TAPS}, silu, a linear_key_head_dim that 4 "
                "divides, and a whole number of value heads for each key head"
            )
        qkv, gate, rates = self.delta_parts(at, key_heads * key_dim, heads * value_dim, key_heads, heads)

        def with_length(length: float) -> NormSpec:
            return NormSpec(key_dim, _UNIT_LENGTH_EPS / key_dim, Vector(None, (key_dim,), plus=length * key_dim**-0.5))

        return GatedDelta(
            qkv=Matrix((qkv,)),
            convolution=Vector(f"{at}.conv1d.weight", (qkv.rows, 1, _TAPS), by_kind(qkv.rows, (1,) * _TAPS)),
            query_norm=with_length(key_dim**-0.5),
            key_norm=with_length(1.0),
            gates=Matrix(rates),
            rate_logs=Vector(f"{at}.A_log", (heads,)),
            rate_biases=Vector(f"{at}.dt_bias", (heads,)),
            shape=(key_heads, heads, key_dim, value_dim),
            norm=NormSpec(value_dim, config.rms_norm_eps, Vector(f"{at}.norm.weight", (value_dim,))),
            gate=Matrix((gate,), activation=SILU),
            output=self.to_stream(f"{at}.out_proj", heads * value_dim, None),
        )

    def delta_parts(
        self, at: str, keys: int, values: int, key_heads: int, heads: int
    ) -> tuple[Part, Part, tuple[Part, ...]]:
        """Those of `GatedDelta`'s qkv, gate and gates."""
        sizes = {"qkv": 2 * keys + values, "z": values, "b": heads, "a": heads}
        qkv, gate, *rates = (Part(f"{at}.in_proj_{name}", size, self.width) for name, size in sizes.items())
        return qkv, gate, tuple(rates)


class Qwen35Moe(Qwen35, WithSharedExpert):
    def feed_forward(self, index: int, at: str) -> Block:
        return self.mixture(at, normalized=True)


class Qwen3Next(Qwen35, WithSharedExpert):
    def delta_parts(
        self, at: str, keys: int, values: int, key_heads: int, heads: int
    ) -> tuple[Part, Part, tuple[Part, ...]]:
        """All that belongs to one key head is stored together."""
        sizes = tuple(size // key_heads for size in (keys, keys, values, values))
        qkv, gate = (
            Part(f"{at}.in_proj_qkvz", 2 * (keys + values), self.width, by_kind(key_heads, sizes, kinds))
            for kinds in ((0, 1, 2), (3,))
        )
        rates = Part(f"{at}.in_proj_ba", 2 * heads, self.width, by_kind(key_heads, (heads // key_heads,) * 2))
        return qkv, gate, (rates,)
