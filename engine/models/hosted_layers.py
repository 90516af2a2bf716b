"""Stand-ins for the heavy modules of a transformers model, on the back end's kernels. All take and give float32."""

from collections.abc import Iterator, Mapping
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn

from logitd.engine.backends.base import Backend, Linear


class StandIn(nn.Module):
    def load(self, weights: Mapping[str, Tensor], name: str) -> None:
        """Take the weights of the module that this replaced, which was called `name`."""


def _product(backend: Backend, x: Tensor, layer: Linear, out: Tensor | None = None) -> Tensor:
    if out is None:
        out = backend.empty(
            len(x), layer.out_features, dtype=backend.activation_dtype if layer.gated else torch.float32
        )
    backend.linear(x.to(backend.activation_dtype).contiguous(), layer, out)
    return out


class Projection(StandIn):
    """For nn.Linear, and for GPT-2's Conv1D, whose matrix is stored transposed."""

    def __init__(self, backend: Backend, original: Any, shared: Linear | None = None) -> None:
        super().__init__()
        self._backend, self._shared = backend, shared is not None
        self._transposed = not isinstance(original, nn.Linear)
        outputs, inputs = original.weight.shape[:: -1 if self._transposed else 1]
        self.layer = shared or backend.new_linear(outputs, inputs, bias=original.bias is not None)
        self.out: Tensor | None = None  # Where the next result goes, if not in a new tensor.

    def load(self, weights: Mapping[str, Tensor], name: str) -> None:
        if not self._shared:
            weight, bias = weights[f"{name}.weight"], None if self.layer.bias is None else weights[f"{name}.bias"]
            self._backend.load_linear(self.layer, weight.T if self._transposed else weight, bias)

    def forward(self, x: Tensor) -> Tensor:
        return _product(self._backend, x.reshape(-1, x.shape[-1]), self.layer, self.out).view(*x.shape[:-1], -1)


class Embedding(StandIn):
    def __init__(self, backend: Backend, original: Any) -> None:
        super().__init__()
        self._backend = backend
        self._scale = float(getattr(original, "embed_scale", 1))  # Gemma's.
        self.table = backend.new_linear(*original.weight.shape)

    def load(self, weights: Mapping[str, Tensor], name: str) -> None:
        self._backend.load_linear(self.table, weights[f"{name}.weight"])

    def forward(self, token_ids: Tensor) -> Tensor:
        out = self._backend.empty(token_ids.numel(), self.table.in_features)
        self._backend.embed(self.table, token_ids.view(-1), out)
        return out.mul_(self._scale).view(*token_ids.shape, -1)


class TanhGelu(StandIn):
    """GPT-2's activation in one pass, where transformers spells it out in eight."""

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.gelu(x, approximate="tanh")


class Experts(StandIn):
    """A mixture of SiLU-gated experts."""

    def __init__(self, backend: Backend, original: Any) -> None:
        super().__init__()
        self._backend = backend
        count, width, inner = original.down_proj.shape
        self._gate_ups = [backend.new_linear(inner, width, gated=True) for _ in range(count)]
        self._downs = [backend.new_linear(width, inner) for _ in range(count)]

    def load(self, weights: Mapping[str, Tensor], name: str) -> None:
        for layers, kind in ((self._gate_ups, "gate_up_proj"), (self._downs, "down_proj")):
            for layer, weight in zip(layers, weights[f"{name}.{kind}"], strict=True):
                self._backend.load_linear(layer, weight)

    def forward(self, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        """`chosen` and `shares` are [rows, experts per row]."""
        order = chosen.flatten().argsort()
        inputs = x.to(self._backend.activation_dtype)[order // chosen.shape[1]]
        outputs = self._backend.empty(*inputs.shape)
        for expert, rows in self._runs(chosen):
            gated = _product(self._backend, inputs[rows], self._gate_ups[expert])
            _product(self._backend, gated, self._downs[expert], outputs[rows])
        return (outputs[order.argsort()].view(*chosen.shape, -1) * shares[..., None]).sum(1)

    def _runs(self, chosen: Tensor) -> Iterator[tuple[int, slice]]:
        ends = accumulate(chosen.flatten().bincount().tolist(), initial=0)
        return ((expert, slice(start, end)) for expert, (start, end) in enumerate(pairwise(ends)) if end > start)
