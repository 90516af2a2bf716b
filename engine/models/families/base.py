"""Builds a spec from a transformers config. As it stands it is a plain Llama; a family overrides what differs."""

from dataclasses import replace
from functools import cache
from itertools import accumulate, pairwise
from typing import Any, Literal

from logitd.engine.backends.layers import Activation, ActivationKind
from logitd.engine.models.rotary import context_limit, read_rope
from logitd.engine.models.settings import Settings, UnsupportedError
from logitd.engine.models.spec import (
    Block,
    Experts,
    Heads,
    Layer,
    Matrix,
    Mlp,
    Naming,
    Normed,
    NormSpec,
    Order,
    Part,
    Rope,
    Routing,
    SelfAttention,
    Spec,
    Vector,
)

_ACTIVATIONS: dict[str, ActivationKind] = {"silu": "silu", "swish": "silu", "gelu": "gelu", "relu": "relu"}
_ACTIVATIONS |= dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh")


class Family:
    # The checkpoint's names. Those of a layer's tensors start with the `at` that its methods are given.
    layers_name = "model.layers"
    embedding_name = "model.embed_tokens"
    final_norm_name = "model.norm"
    head_name = "lm_head"
    output_name = "o_proj"
    naming = Naming(renamed=((r"^(?=(layers|embed_tokens|norm)\.)", "model."),))  # Saved without its head.

    # The config's keys. None means that the family has no such bias.
    eps_key = "rms_norm_eps"
    activation_key = "hidden_act"
    qkv_bias_key: str | None = "attention_bias"
    output_bias_key: str | None = "attention_bias"
    mlp_bias_key: str | None = None
    keys_of_some_layers: tuple[str, ...] = ()  # They are understood, though a model may have no layer that reads them.

    centered_norms = False
    norm_biases = False
    norm_plus = 0.0  # Is added to each stored weight of a norm.
    head_norms = False  # Each head's query and key is normed.
    windowed_layers: Literal["none", "all", "listed"] = "none"  # The list is `layer_types` in the config.
    partial_rope = False
    neighbours_turn = False  # RoPE pairs value 2i with 2i + 1, and not i with i + half.

    def __init__(self, config: Settings) -> None:
        self.config: Any = config
        self.width: int = config.hidden_size
        config.accept(*self.keys_of_some_layers)

    def spec(self) -> Spec:
        config = self.config
        embedding = Matrix((Part(self.embedding_name, config.vocab_size, self.width),))
        head = (Part(self.head_name, config.vocab_size, self.width),)
        return Spec(
            embedding=embedding,
            layers=tuple(self.layer(index, f"{self.layers_name}.{index}") for index in range(config.num_hidden_layers)),
            final_norm=self.norm(self.final_norm_name),
            head=Matrix(head, tied_to=embedding if config.tie_word_embeddings else None, **self.head_settings()),
            max_positions=context_limit(config),
            naming=self.naming,
            embedding_scale=self.embedding_scale(),
        )

    def embedding_scale(self) -> float:
        return 1.0

    def head_settings(self) -> dict[str, Any]:
        """Fields of its `Matrix`."""
        return {}

    def layer(self, index: int, at: str) -> Layer:
        return Layer(
            (
                Normed(self.norm(f"{at}.input_layernorm"), self.attention(index, f"{at}.self_attn")),
                Normed(self.norm(f"{at}.post_attention_layernorm"), self.feed_forward(index, f"{at}.mlp")),
            )
        )

    def norm(self, name: str, width: int | None = None) -> NormSpec:
        shape = (width or self.width,)
        bias = Vector(f"{name}.bias", shape) if self.norm_biases else None
        weight = Vector(f"{name}.weight", shape, plus=self.norm_plus)
        return NormSpec(shape[0], getattr(self.config, self.eps_key), weight, bias, self.centered_norms)

    def matrix(self, name: str, outputs: int, inputs: int, **settings: Any) -> Matrix:
        return Matrix((Part(name, outputs, inputs),), **settings)

    def to_stream(self, name: str, inputs: int, bias_key: str | None) -> Matrix:
        """The last matrix of a block."""
        return self.matrix(name, self.width, inputs, bias=self.flag(bias_key))

    def flag(self, key: str | None) -> bool:
        return key is not None and bool(getattr(self.config, key))

    # Attention

    def attention(self, index: int, at: str) -> Block:
        heads = self.heads(index, at)
        output = self.to_stream(f"{at}.{self.output_name}", heads.count * heads.dim, self.output_bias_key)
        return SelfAttention(self.qkv(at, heads), heads, output)

    def head_shape(self, index: int) -> tuple[int, int, int]:
        """The number of query heads, that of key heads, and their size."""
        count = self.config.num_attention_heads
        kv_count = getattr(self.config, "num_key_value_heads", count)
        return count, kv_count, getattr(self.config, "head_dim", None) or self.width // count

    def heads(self, index: int, at: str) -> Heads:
        count, kv_count, dim = self.head_shape(index)
        if count % kv_count:
            raise UnsupportedError(f"its num_key_value_heads, {kv_count}, does not divide its {count} heads")
        heads = Heads(count, kv_count, dim, dim**-0.5, self.window(index), rope=self.rope(index, dim))
        if self.has_head_norms():
            return replace(heads, query_norm=self.norm(f"{at}.q_norm", dim), key_norm=self.norm(f"{at}.k_norm", dim))
        return heads

    def has_head_norms(self) -> bool:
        return self.head_norms

    def window(self, index: int) -> int:
        if self.windowed_layers == "none":
            return 0
        window = self.config.sliding_window or 0
        return window if self.windowed_layers == "all" or self.layer_type(index) == "sliding_attention" else 0

    def layer_type(self, index: int, known: tuple[str, ...] = ("full_attention", "sliding_attention")) -> str:
        if (kind := self.config.layer_types[index]) not in known:
            raise UnsupportedError(f"its layer_types has {kind}, which is not understood")
        return str(kind)

    def rope(self, index: int, dim: int) -> Rope | None:
        return read_rope(self.config, dim, index, partial=self.partial_rope)

    def qkv(self, at: str, heads: Heads) -> Matrix:
        queries, keys = heads.count * heads.dim, heads.kv_count * heads.dim
        parts = (
            Part(f"{at}.q_proj", queries, self.width, self.turning_order(heads, heads.count)),
            Part(f"{at}.k_proj", keys, self.width, self.turning_order(heads, heads.kv_count)),
            Part(f"{at}.v_proj", keys, self.width),
        )
        return Matrix(parts, bias=self.flag(self.qkv_bias_key))

    def turning_order(self, heads: Heads, count: int) -> Order:
        """Reordering queries and keys alike leaves their products unchanged, so the kernels need one kind of RoPE."""
        if self.neighbours_turn and heads.rope:
            return neighbours_apart(count, heads.dim, 0, 2 * len(heads.rope.frequencies))
        return None

    # Feed-forward blocks

    def feed_forward(self, index: int, at: str) -> Block:
        return self.mlp(at, self.config.intermediate_size)

    def activation(self) -> Activation:
        if (name := getattr(self.config, self.activation_key)) not in _ACTIVATIONS:
            raise UnsupportedError(f"its activation is {name}. Use a model with one of {', '.join(_ACTIVATIONS)}")
        return Activation(_ACTIVATIONS[name])

    def mlp(self, at: str, inner: int, names: tuple[str, ...] = ("gate_proj", "up_proj")) -> Mlp:
        """A gated one. A single name holds both the gates and the ups."""
        parts = tuple(Part(f"{at}.{name}", 2 * inner // len(names), self.width) for name in names)
        up = Matrix(parts, bias=self.flag(self.mlp_bias_key), gated=True, activation=self.activation())
        return Mlp(up, self.to_stream(f"{at}.down_proj", inner, self.mlp_bias_key))

    def ungated_mlp(self, up: str, down: str, inner: int, *, bias: bool = True) -> Mlp:
        first = self.matrix(up, inner, self.width, bias=bias, activation=self.activation())
        return Mlp(first, self.matrix(down, self.width, inner, bias=bias))

    def routing(self, name: str, count: int, picks: int, *, normalized: bool = True, **settings: Any) -> Routing:
        settings.setdefault("least_total", 1e-20 if normalized else None)
        routing = Routing(self.matrix(name, count, self.width), picks, **settings)
        within_reach = count // routing.groups * min(routing.groups, routing.kept_groups)
        if count % routing.groups or not 0 < picks <= within_reach:
            raise UnsupportedError(f"its router cannot pick {picks} of {count} experts in {routing.groups} group(s)")
        return routing

    def experts(self, at: str, routing: Routing, inner: int, *, bias: bool = False) -> Experts:
        count = routing.logits.outputs
        ups = [Part(f"{at}.{n}.{name}_proj", inner, self.width) for n in range(count) for name in ("gate", "up")]
        downs = [Part(f"{at}.{n}.down_proj", self.width, inner) for n in range(count)]
        up = Matrix(tuple(ups), bias=bias, gated=True, count=count, activation=self.activation())
        return Experts(routing, up, Matrix(tuple(downs), bias=bias, count=count))


@cache
def neighbours_apart(count: int, dim: int, start: int, end: int) -> Order:
    """For `count` heads: between `start` and `end`, the even places and then the odd ones."""
    one = [*range(start), *range(start, end, 2), *range(start + 1, end, 2), *range(end, dim)]
    return tuple(head * dim + place for head in range(count) for place in one)


@cache
def by_kind(count: int, sizes: tuple[int, ...], kinds: tuple[int, ...] | None = None) -> Order:
    """Where `count` heads each hold runs of these sizes: all heads' runs of one kind, and then those of the next."""
    runs = list(pairwise(accumulate(sizes, initial=0)))
    chosen = runs if kinds is None else [runs[kind] for kind in kinds]
    return tuple(head * sum(sizes) + place for run in chosen for head in range(count) for place in range(*run))


def unscaled_norm(width: int, eps: float, *, centered: bool = False) -> NormSpec:
    return NormSpec(width, eps, Vector(None, (width,), plus=1.0), None, centered)


def without_prediction_layers(naming: Naming, config: Settings) -> Naming:
    """Layers that guess a further token follow the model's own, and change none of its results."""
    layers, extra = config.num_hidden_layers, getattr(config, "num_nextn_predict_layers", 1)
    numbered = (rf"^model\.layers\.{layers + index}\." for index in range(extra or 0))
    return naming._replace(ignored=(*naming.ignored, r"^(model\.)?mtp[._]", *numbered))
