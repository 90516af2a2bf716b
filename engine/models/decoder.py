"""The native decoder: Llama and the architectures that differ from it only in details."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from logitd.engine.backends.base import Attention, Backend, Linear
from logitd.engine.models.base import FEWEST_ROWS, Attend, Model
from logitd.engine.models.checkpoint import without_constants, without_tied_head
from logitd.engine.models.rotary import rotary_table


@dataclass(frozen=True)
class Layer:
    input_norm: Tensor
    qkv: Linear
    attention: Attention
    output: Linear
    mlp_norm: Tensor
    gate_up: Linear
    down: Linear


class Decoder(Model):
    capturable = True

    def __init__(self, config: Any, backend: Backend, *, max_model_len: int, max_rows: int) -> None:
        self.vocab_size, self.hidden_size, self.max_model_len = config.vocab_size, config.hidden_size, max_model_len
        self.shapes = {}
        self._config, self._backend = config, backend
        self._head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        self._norms: dict[str, Tensor] = {}
        self._linears: list[tuple[Linear, list[str]]] = []  # With the checkpoint's matrices that each one stacks.

        rotary = rotary_table(config, self._head_dim, max(max_model_len, FEWEST_ROWS))
        self.arithmetic = rotary[FEWEST_ROWS - 1].tolist()  # The frequencies come from torch and transformers.
        rotary = rotary.to(backend.device)
        self._embedding = self._linear({"model.embed_tokens": self.vocab_size}, self.hidden_size)
        self._layers = [self._layer(index, rotary) for index in range(config.num_hidden_layers)]
        self._final_norm = self._norm("model.norm", self.hidden_size)
        self._head = self._embedding
        if not config.tie_word_embeddings:
            self._head = self._linear({"lm_head": self.vocab_size}, self.hidden_size)
        self.attention = [layer.attention for layer in self._layers]

        first, activation = self._layers[0], backend.activation_dtype
        self.hidden = backend.empty(max_rows, self.hidden_size, dtype=activation)
        self._buffers = (
            backend.empty(max_rows, self.hidden_size),
            self.hidden,
            backend.empty(max_rows, first.qkv.out_features),
            backend.empty(max_rows, first.output.in_features, dtype=activation),
            backend.empty(max_rows, first.down.in_features, dtype=activation),
        )

    def forward(self, token_ids: Tensor, positions: Tensor, attend: Attend) -> None:
        backend, eps = self._backend, self._config.rms_norm_eps
        residual, normed, qkv, attended, gated = (buffer[: len(token_ids)] for buffer in self._buffers)
        backend.embed(self._embedding, token_ids, residual)
        for index, layer in enumerate(self._layers):
            backend.rms_norm(residual, layer.input_norm, eps, normed)
            backend.linear(normed, layer.qkv, qkv)
            attend(index, qkv, attended)
            backend.linear(attended, layer.output, residual, accumulate=True)
            backend.rms_norm(residual, layer.mlp_norm, eps, normed)
            backend.linear(normed, layer.gate_up, gated)
            backend.linear(gated, layer.down, residual, accumulate=True)
        backend.rms_norm(residual, self._final_norm, eps, normed)

    def project(self, hidden: Tensor, logits: Tensor) -> None:
        self._backend.linear(hidden, self._head, logits)

    def adapt(self, weights: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        return without_tied_head(without_constants(weights), self.shapes, "lm_head.weight", "model.embed_tokens.weight")

    def load(self, weights: Mapping[str, Tensor]) -> None:
        for name, norm in self._norms.items():
            norm.copy_(weights[name])
        for linear, names in self._linears:
            first = 0
            for name in names:
                weight = self._in_rotary_order(name, weights[f"{name}.weight"])
                bias = None if linear.bias is None else self._in_rotary_order(name, weights[f"{name}.bias"])
                self._backend.load_linear(linear, weight, bias, first=first)
                first += len(weight)

    def _in_rotary_order(self, name: str, tensor: Tensor) -> Tensor:
        """ERNIE rotates neighbouring pairs. Reordering queries and keys alike leaves their products unchanged."""
        if self._config.model_type == "ernie4_5" and name.endswith(("q_proj", "k_proj")):
            return torch.unflatten(tensor, 0, (-1, self._head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)
        return tensor

    def _layer(self, index: int, rotary: Tensor) -> Layer:
        config, width, head_dim = self._config, self.hidden_size, self._head_dim
        heads, kv_heads, inner = config.num_attention_heads, config.num_key_value_heads, config.intermediate_size
        qkv_bias, output_bias, mlp_bias = _biases(config)
        prefix = f"model.layers.{index}"
        attn, mlp = f"{prefix}.self_attn", f"{prefix}.mlp"
        query_norm = key_norm = None
        if config.model_type == "qwen3":
            query_norm, key_norm = self._norm(f"{attn}.q_norm", head_dim), self._norm(f"{attn}.k_norm", head_dim)
        qkv = {f"{attn}.{name}_proj": n * head_dim for name, n in (("q", heads), ("k", kv_heads), ("v", kv_heads))}
        return Layer(
            input_norm=self._norm(f"{prefix}.input_layernorm", width),
            qkv=self._linear(qkv, width, qkv_bias),
            attention=Attention(
                heads=heads,
                kv_heads=kv_heads,
                head_dim=head_dim,
                scale=head_dim**-0.5,
                window=_window(config, index),
                rotary=rotary,
                query_norm=query_norm,
                key_norm=key_norm,
                norm_eps=config.rms_norm_eps,
            ),
            output=self._linear({f"{attn}.o_proj": width}, heads * head_dim, output_bias),
            mlp_norm=self._norm(f"{prefix}.post_attention_layernorm", width),
            gate_up=self._linear({f"{mlp}.gate_proj": inner, f"{mlp}.up_proj": inner}, width, mlp_bias, gated=True),
            down=self._linear({f"{mlp}.down_proj": width}, inner, mlp_bias),
        )

    def _norm(self, name: str, width: int) -> Tensor:
        self.shapes[f"{name}.weight"] = (width,)
        return self._norms.setdefault(f"{name}.weight", self._backend.empty(width))

    def _linear(self, parts: dict[str, int], inputs: int, bias: bool = False, *, gated: bool = False) -> Linear:
        for name, outputs in parts.items():
            self.shapes[f"{name}.weight"] = (outputs, inputs)
            if bias:
                self.shapes[f"{name}.bias"] = (outputs,)
        linear = self._backend.new_linear(sum(parts.values()) // (2 if gated else 1), inputs, bias=bias, gated=gated)
        self._linears.append((linear, list(parts)))
        return linear


def _biases(config: Any) -> tuple[bool, bool, bool]:
    """Whether the query, key and value projections, the output projection and the MLP have biases."""
    match config.model_type:
        case "llama":
            return config.attention_bias, config.attention_bias, config.mlp_bias
        case "qwen2":
            return True, False, False
        case "qwen3":
            return config.attention_bias, config.attention_bias, False
        case "ernie4_5":
            return config.use_bias, config.use_bias, config.use_bias
    return False, False, False


def _window(config: Any, layer: int) -> int:
    qwen = config.model_type in ("qwen2", "qwen3")
    sliding = config.layer_types[layer] == "sliding_attention" if qwen else config.model_type == "mistral"
    return (config.sliding_window or 0) if sliding else 0
