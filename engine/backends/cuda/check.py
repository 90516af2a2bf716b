"""The start-up check: on this card, do the kernels match the reference and keep their bits?"""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from logitd.engine.backends.base import Backend
from logitd.engine.backends.cuda.card import Card
from logitd.engine.backends.cuda.matmul import matmul
from logitd.engine.backends.cuda.tiles import Product, candidates
from logitd.engine.backends.layers import Attention, Batch, Delta, Groups, Linear, Norm, Router, Walk
from logitd.engine.backends.quantization import FORMS, Form, Quantized
from logitd.engine.backends.reference import ReferenceBackend
from logitd.engine.step import Controls
from logitd.errors import StartupError

_ROWS = 160  # More than one attention span, and more than a step that spreads its spans.
_DECODED = slice(137, 138)  # In prefill this row has tile mates on both sides.
_WIDTH = 256
_VOCAB = 5008


def check_kernels(backend: Backend, card: Card, layer: Attention | Delta) -> None:
    advice = "Try another Triton or torch release, or use --device cpu."
    try:
        fault = next(_faults(backend, card, layer), None)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        reason = " ".join(str(error).split())[-200:]
        raise StartupError(f"The GPU kernels cannot run ({type(error).__name__}: {reason}). {advice}") from error
    if fault:
        raise StartupError(f"On this GPU, {fault}. {advice}")


def _faults(backend: Backend, card: Card, layer: Attention | Delta) -> Iterator[str]:
    reference = ReferenceBackend(torch.device("cpu"), backend.dtype)
    reference.quantization = backend.quantization
    forms = [form for form in FORMS.values() if form in backend.forms]
    actual, expected = _Probe(backend).results(layer, forms), _Probe(reference).results(layer, forms)
    for name, result in actual.items():
        slack = 1e-4 + (4 * torch.finfo(result.dtype).eps if result.is_floating_point() else 0)
        if not torch.allclose(result.cpu().double(), expected[name].double(), rtol=slack, atol=slack):
            yield f"the {name} kernel differs from the reference"

    if isinstance(layer, Delta):
        if not torch.equal(*actual["delta rule"][-2:]):
            yield "a recurrent state that was saved gives other bits"
        return
    if not torch.equal(actual["decode attention"], actual["prefill attention"][_DECODED]):
        yield "decode and prefill attention give different bits"
    x, linear = _Probe(backend).product(gated=False)
    tiles = candidates(Product(x, linear, x), card)
    outs = backend.empty(len(tiles), _ROWS, _WIDTH)
    for tile, out in zip(tiles, outs, strict=True):
        matmul(Product(x, linear, out), tile, card)
    if not (outs == outs[0]).all():
        yield "a matmul's bits depend on the number of rows"


class _Probe:
    """Runs each operation on the same random inputs, whatever the back end."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._generator = torch.Generator().manual_seed(0)

    def results(self, layer: Attention | Delta, forms: list[Form]) -> dict[str, Tensor]:
        if isinstance(layer, Delta):
            return self._delta(layer)
        backend = self._backend
        normed, gated = (backend.empty(rows, _WIDTH, dtype=backend.activation_dtype) for rows in (3, _ROWS))
        backend.norm(self._random(3, _WIDTH), Norm(_WIDTH, 1e-6, self._random(_WIDTH)), normed)
        backend.linear(*self.product(gated=True), gated)
        residual = self._random(_ROWS, _WIDTH)
        backend.linear(*self.product(gated=False), residual, accumulate=True)
        dense = {"norm": normed, "gated matmul": gated, "matmul": residual}
        for form in forms:
            backend.linear(*self.product(gated=False, form=form), out := backend.empty(_ROWS, _WIDTH))
            dense[f"{form.name} matmul"] = out
        return dense | self._experts() | self._attention(layer) | self._head()

    def product(self, *, gated: bool, form: Form | None = None) -> tuple[Tensor, Linear]:
        linear = self._backend.new_linear(_WIDTH, _WIDTH, gated=gated, form=form)
        rows = len(linear.weight)
        weight = (
            Quantized.random(form, rows, _WIDTH, 1 / 8, self._generator) if form else self._random(rows, _WIDTH) / 16
        )
        self._backend.load_linear(linear, weight)
        return self._random(_ROWS, _WIDTH).to(self._backend.activation_dtype), linear

    def _experts(self) -> dict[str, Tensor]:
        backend, rows, count, picks, width = self._backend, 3, 4, 2, 32
        chosen, shares = backend.empty(rows, picks, dtype=torch.int32), backend.empty(rows, picks)
        backend.route(self._random(rows, count), Router(least_total=0.0), chosen, shares)
        groups = Groups(*(backend.empty(size, dtype=torch.int32) for size in (rows * picks, count + 1)))
        backend.group(chosen, groups)
        stack = backend.new_linear(width, _WIDTH, count=count)
        for index in range(count):
            backend.load_linear(stack.member(index), self._random(width, _WIDTH) / 16)
        results, mixed = backend.empty(rows * picks, width), backend.empty(rows, width)
        backend.linear(self._random(rows, _WIDTH).to(backend.activation_dtype), stack, results, groups=groups)
        backend.mix(results, shares, mixed)
        return {"routing": shares, "grouping": groups.order, "grouped matmul": results, "experts' sum": mixed}

    def _attention(self, layer: Attention) -> dict[str, Tensor]:
        backend, turned = self._backend, 0 if layer.rotary is None else layer.rotary.shape[1]
        angles, norm = self._random(_ROWS, turned // 2), 1 + self._random(layer.head_dim) / 8
        layer = replace(
            layer,
            scale=layer.head_dim**-0.5,
            rotary=None if layer.rotary is None else torch.cat([angles.cos(), angles.sin()], dim=1),
            query_norm=None if layer.query_norm is None else norm,
            key_norm=None if layer.key_norm is None else norm,
            key_offset=None if layer.key_offset is None else self._random(layer.kv_heads, layer.head_dim),
            query_scales=None if layer.query_scales is None else 1 + self._random(_ROWS) / 8,
            sinks=None if layer.sinks is None else self._random(layer.heads),
        )
        qkv = self._random(_ROWS, sum(layer.qkv_heads) * layer.head_dim)
        cache = backend.new_cache(_ROWS + 1, layer)
        positions = torch.arange(_ROWS, dtype=torch.int32, device=backend.device)
        slots, tile_rows = _ROWS - positions, backend.tile_rows(layer)
        results = {}
        for name, part in (("prefill attention", slice(0, _ROWS)), ("decode attention", _DECODED)):
            rows = part.stop - part.start
            zeros, starts = positions.new_zeros(rows), positions[:rows:tile_rows].contiguous()
            sizes = (rows - starts).clamp(max=tile_rows)
            batch = Batch(zeros, positions[part], slots[part], zeros, starts, sizes, slots[None])
            results[name] = backend.empty(rows, layer.heads * layer.value_dim, dtype=backend.activation_dtype)
            backend.attend(qkv[part].clone(), layer, cache, batch, results[name])
        return results

    def _delta(self, layer: Delta) -> dict[str, Tensor]:
        """The last of five rows repeats the fourth, from the state that the third saved."""
        backend, rows = self._backend, [0, 1, 2, 3, 3]
        layer = replace(layer, rate_logs=self._random(layer.heads), rate_biases=self._random(layer.heads))
        tails, states = backend.new_states(1, layer)
        columns = ([0, -1, -1, -1, 1], [0, 0, 1, 0, 0], [0], [5])
        walk = Walk(*(torch.tensor(column, dtype=torch.int32, device=backend.device) for column in columns))
        qkv, gates = (self._random(4, width)[rows] for width in (tails.shape[2], 2 * layer.heads))
        backend.convolve(qkv, self._random(4 * tails.shape[2]) / 8, tails, walk)
        backend.recur(qkv, gates, layer, states, walk, out := backend.empty(5, layer.heads * layer.value_dim))
        return {"convolution": qkv, "delta rule": out}

    def _head(self) -> dict[str, Tensor]:
        backend, logits = self._backend, self._random(3, _VOCAB) * 3
        top_k = logits.new_tensor([0, 0, 50], dtype=torch.int32)
        temperature, min_p, top_p = logits.new_tensor([[0, 1, 0.75], [0, 0, 0.001], [1, 1, 0.9]])
        uniform = logits.new_tensor([0.2, 0.5, 0.8], dtype=torch.float64)
        drawn, _ = backend.sample(logits, Controls(temperature, min_p, top_k, top_p, uniform))
        summary = backend.summarize(logits, drawn, 5, entropy=True)
        return {"sampling": drawn} | {f"head's {name}": value for name, value in summary._asdict().items()}

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float32).to(self._backend.device)
