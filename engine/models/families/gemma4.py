"""Gemma 4: layers that share keys, an embedding for each layer, and experts beside the MLP."""

from dataclasses import replace

from logitd.engine.models.families.base import unscaled_norm
from logitd.engine.models.families.gemma import NormedOnBothSides
from logitd.engine.models.settings import UnsupportedError
from logitd.engine.models.spec import (
    Block,
    Experts,
    Heads,
    Layer,
    LayerEmbedding,
    LayerEmbeddings,
    Matrix,
    Normed,
    NormSpec,
    Spec,
    Sum,
    Vector,
)


class Gemma4(NormedOnBothSides):
    norm_plus = 0.0
    head_norms = True
    keys_of_some_layers = (
        *("num_experts", "top_k_experts", "moe_intermediate_size", "attention_k_eq_v", "vocab_size_per_layer_input"),
        *("head_dim", "num_key_value_heads", "use_bidirectional_attention"),
    )

    def spec(self) -> Spec:
        config, spec = self.config, super().spec()
        sharers = range(self._first_sharer(), len(spec.layers))
        unused = tuple(rf"^model\.layers\.{index}\.self_attn\.[kv]_" for index in sharers)
        spec = replace(spec, naming=spec.naming._replace(ignored=unused))
        if not (size := config.hidden_size_per_layer_input):
            return spec
        if config.vocab_size_per_layer_input < config.vocab_size:
            raise UnsupportedError("its vocab_size_per_layer_input leaves some tokens without an embedding")
        columns = size * len(spec.layers)
        embeddings = LayerEmbeddings(
            table=self.matrix("model.embed_tokens_per_layer", config.vocab_size_per_layer_input, columns),
            table_scale=size**0.5,
            projection=self.matrix("model.per_layer_model_projection", columns, self.width, scale=self.width**-0.5),
            norm=self.norm("model.per_layer_projection_norm", size),
        )
        return replace(spec, layer_embeddings=embeddings)

    def layer(self, index: int, at: str) -> Layer:
        blocks = list(super().layer(index, at).blocks)
        if self.config.enable_moe_block:
            mlp = self.feed_forward(index, f"{at}.mlp")
            before, after = (
                self.norm(f"{at}.{name}") for name in ("pre_feedforward_layernorm", "post_feedforward_layernorm_1")
            )
            experts = Normed(None, self._experts(at), self.norm(f"{at}.post_feedforward_layernorm_2"))
            both = Sum((Normed(before, mlp, after), experts))
            blocks[1] = Normed(None, both, self.norm(f"{at}.post_feedforward_layernorm"))
        if size := self.config.hidden_size_per_layer_input:
            up = self.matrix(f"{at}.per_layer_input_gate", size, self.width, activation=self.activation())
            down = self.matrix(f"{at}.per_layer_projection", self.width, size, scale=0.5**0.5)
            blocks.append(Normed(None, LayerEmbedding(index, up, down), self.norm(f"{at}.post_per_layer_input_norm")))
        return Layer(tuple(blocks), Vector(f"{at}.layer_scalar", (1,)))

    def head_shape(self, index: int) -> tuple[int, int, int]:
        own = self.config.per_layer_config[index]
        return self.config.num_attention_heads, own.num_key_value_heads, own.head_dim

    def heads(self, index: int, at: str) -> Heads:
        heads, first = replace(super().heads(index, at), scale=1.0), self._first_sharer()
        if index < first:
            return replace(heads, value_norm=unscaled_norm(heads.dim, self.config.rms_norm_eps))
        alike = [earlier for earlier in range(first) if self.layer_type(earlier) == self.layer_type(index)]
        if not alike:
            raise UnsupportedError("its num_kv_shared_layers leaves a layer with no keys to read")
        return replace(heads, key_norm=None, keys_from=alike[-1])

    def qkv(self, at: str, heads: Heads) -> Matrix:
        matrix = super().qkv(at, heads)
        queries, keys, _ = matrix.parts
        if heads.keys_from is not None:
            return replace(matrix, parts=(queries,))
        if self.config.attention_k_eq_v and not heads.window:
            return replace(matrix, parts=(queries, keys, keys))
        return matrix

    def feed_forward(self, index: int, at: str) -> Block:
        double = self.config.use_double_wide_mlp and index >= self._first_sharer()
        return self.mlp(at, self.config.intermediate_size * (2 if double else 1))

    def _first_sharer(self) -> int:
        return int(self.config.num_hidden_layers - self.config.num_kv_shared_layers)

    def _experts(self, at: str) -> Experts:
        config = self.config
        routing = self.routing(
            f"{at}.router.proj",
            config.num_experts,
            config.top_k_experts,
            expert_scales=Vector(f"{at}.router.per_expert_scale", (config.num_experts,)),
            norm=NormSpec(self.width, config.rms_norm_eps, Vector(f"{at}.router.scale", (self.width,))),
        )
        routing = replace(routing, logits=replace(routing.logits, scale=self.width**-0.5))
        experts = self.experts(f"{at}.experts", routing, config.moe_intermediate_size)
        return replace(experts, norm=self.norm(f"{at}.pre_feedforward_layernorm_2"))
