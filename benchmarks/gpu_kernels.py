"""Times kernels one at a time, at published models' shapes, as a share of the card's ceilings."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from logitd.check.ceilings import seconds_per_call
from logitd.engine.backends.layers import Attention, Batch, Delta, Groups, History, Router, Walk
from logitd.engine.backends.quantization import FORMS, Quantized
from logitd.engine.startup import tuned_backend
from logitd.engine.step import Controls, Penalties


class Case(NamedTuple):
    name: str
    call: object
    bytes: float  # The least that it must read and write,
    flops: float = 0  # and compute on tensor cores.


class Kernels:
    """Each public method yields the cases of one row. `tiny` shrinks every large size."""

    def __init__(self, device, tiny):
        self._backend, self._device = tuned_backend(device, torch.bfloat16), device
        self._size = (lambda size: max(1, size // 64)) if tiny else int

    def shares(self, row, ceilings):
        figures = {}
        for case in getattr(self, row)():
            self._backend.verify(case.call)  # This also has its matmul tiles timed.
            least = max(case.bytes / ceilings.bytes_per_second, case.flops / ceilings.flops)
            figures[f"% of ceiling, {case.name}"] = 100 * least / seconds_per_call(case.call, self._device)
        return figures

    def low_bit(self):
        """Llama-3.1-8B's gated matrix. Four of them outgrow the L2 cache."""
        backend, outputs, inputs = self._backend, self._size(14336), self._size(4096)
        for form in FORMS.values():
            layers = [backend.new_linear(outputs, inputs, gated=True, form=form) for _ in range(4)]
            weight = Quantized.random(form, 2 * outputs, inputs, 0.03, torch.Generator(self._device))
            for layer in layers:
                backend.load_linear(layer, weight)
            for rows in (1, self._size(4096)):
                x, out = self._operand(rows, inputs), self._operand(rows, outputs)
                call = partial(_each, [partial(self._linear, x, layer, out) for layer in layers])
                weights = len(layers) * 2 * outputs * inputs
                yield Case(f"{form.name} at {rows} rows", call, weights * form.bits / 8, 2 * rows * weights)

    def experts(self):
        """A layer of Qwen3-30B-A3B, from its router's logits to its sum."""
        backend, count, picks, width, inner = self._backend, 128, 8, self._size(2048), self._size(768)
        up = self._filled(backend.new_linear(inner, width, gated=True, count=count), 2 * inner)
        down = self._filled(backend.new_linear(width, inner, count=count), width)

        def run(logits, x, chosen, shares, groups, hidden, results, out):
            backend.route(logits, Router(least_total=0.0), chosen, shares)
            backend.group(chosen, groups)
            backend.linear(x, up, hidden, groups=groups)
            backend.linear(hidden, down, results, groups=groups)
            backend.mix(results, shares, out)

        for rows in (16, self._size(256), self._size(8192)):
            logits, products = self._floats(rows, count), rows * picks
            routing = self._ints(np.zeros((rows, picks))), self._floats(rows, picks)
            groups = Groups(self._ints(np.zeros(products)), self._ints(np.zeros(count + 1)))
            buffers = self._operand(products, inner), self._floats(products, width), self._floats(rows, width)
            used, weights = len(logits.topk(picks).indices.unique()), 3 * width * inner
            call = partial(run, logits, self._operand(rows, width), *routing, groups, *buffers)
            yield Case(f"{rows} rows", call, 2 * used * weights, 2 * products * weights)

    def attention(self):
        """A layer of Llama-3.1-8B. Each sequence is its new rows and its length."""
        backend, layer, size = self._backend, Attention(32, 8, 128, 0.1), self._size
        steps = {
            "one long decode": [(1, size(65536))],
            "even decode": [(1, size(1024))] * size(256),
            "uneven decode": [(1, size(1024))] * size(255) + [(1, size(65536))],
            "prefill": [(size(8192), size(8192))],
        }
        for name, sequences in steps.items():
            new, lengths = map(np.array, zip(*sequences, strict=True))
            table = np.minimum(lengths.cumsum()[:, None] - lengths[:, None] + np.arange(lengths.max()), lengths.sum())
            seats = np.repeat(np.arange(len(new)), new)
            positions = np.concatenate([np.arange(length - rows, length) for rows, length in sequences])
            starts = np.flatnonzero((positions - (lengths - new)[seats]) % backend.tile_rows(layer) == 0)
            columns = (seats, positions, table[seats, positions], seats, starts, np.diff(starts, append=len(seats)))
            batch, cache = Batch(*map(self._ints, (*columns, table))), backend.new_cache(lengths.sum() + 1, layer)
            cache.normal_() if cache.is_floating_point() else cache.zero_()
            qkv, out = self._floats(len(seats), 48 * 128), self._operand(len(seats), 32 * 128)
            call = partial(self._attend, qkv, layer, cache, batch, out)
            yield Case(name, call, lengths.sum() * 8 * 128 * 4, (positions + 1).sum() * 32 * 128 * 4)

    def delta(self):
        """A layer of Qwen3-Next. The ceiling is only that of moving its states and rows."""
        backend, layer = self._backend, Delta(16, 32, 128, 128, self._floats(32), self._floats(32))

        def run(qkv, gates, taps, states, walk, out):
            backend.convolve(qkv, taps, states.tails, walk)
            backend.recur(qkv, gates, layer, states.matrices, walk, out)

        for name, chains, length in (("decode", self._size(256), 1), ("prefill", 4, self._size(2048))):
            states, rows = backend.new_states(chains, layer), chains * length
            for tensor in states:
                tensor.zero_()
            sources, targets = np.full((chains, length), -1), np.zeros((chains, length))
            sources[:, 0] = targets[:, -1] = np.arange(1, chains + 1)
            columns = sources.flatten(), targets.flatten(), np.arange(chains) * length, np.full(chains, length)
            qkv, out = self._floats(rows, 8192), self._floats(rows, 4096)
            inputs = qkv, self._floats(rows, 64), self._floats(4 * 8192) / 64
            call = partial(run, *inputs, states, Walk(*map(self._ints, columns)), out)
            yield Case(name, call, 2 * states.matrices[1:].nbytes + qkv.nbytes + out.nbytes)

    def head(self):
        """256 rows of Qwen3's logits, each after 1,024 tokens."""
        backend, rows, vocab, length = self._backend, self._size(256), self._size(151936), self._size(1024)
        logits, zeros = self._floats(rows, vocab) * 3, self._ints(np.zeros(rows))
        for name, top_p in (("sampling", 1), ("top_p", 0.9)):
            controls = Controls(*map(backend.upload, Controls.nucleus(rows, top_p=top_p)))
            yield Case(name, partial(backend.sample, logits, controls), logits.nbytes)
        yield Case("best 20", partial(backend.summarize, logits, zeros, 20), logits.nbytes)
        history = History(self._ints(np.arange(length) * 61 % vocab), self._ints(np.arange(length)[None]))
        penalties = Penalties(controls.uniform + 0.1, controls.uniform, controls.top_p, zeros, zeros + length)
        yield Case("penalties", partial(backend.penalize, logits, zeros, penalties, history), rows * length * 16)

    def _linear(self, *arguments):
        """The operation is looked up at each call, which lets `verify` see it."""
        self._backend.linear(*arguments)

    def _attend(self, qkv, layer, cache, batch, out):
        """As the first layer of a pass, which makes the plan."""
        self._backend.attend(qkv, layer, cache, replace(batch, positions=batch.positions[:]), out)

    def _filled(self, stack, height):
        for index in range(stack.count):
            self._backend.load_linear(stack.member(index), self._floats(height, stack.in_features) / 64)
        return stack

    def _floats(self, *shape):
        return torch.randn(shape, device=self._device)

    def _operand(self, *shape):
        return self._floats(*shape).to(self._backend.activation_dtype)

    def _ints(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self._device)


def _each(calls):
    for call in calls:
        call()
