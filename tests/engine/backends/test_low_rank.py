"""Adapters' part of a matrix product, on every back end, against plain float64."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from logitd.engine.backends.layers import SILU
from logitd.engine.backends.low_rank import AdapterRows, sort_rows
from logitd.engine.models.adapters import Adapters
from logitd.engine.models.peft import Pair
from logitd.engine.models.spec import Matrix, Part
from tests.support.cuda import INTERPRETER_WARNINGS

pytestmark = INTERPRETER_WARNINGS

INPUTS, OUTPUTS = 71, 139
RANKS = {1: {"gate": 3, "up": 35}, 2: {"up": 16}}  # By adapter and part.


class OneMatrix:
    def __init__(self, bias):
        parts = tuple(Part(name, OUTPUTS, INPUTS) for name in ("gate", "up"))
        self.matrix = Matrix(parts, bias=bias, gated=True, activation=SILU)

    def all(self, _):
        return [self.matrix]


@pytest.mark.parametrize("bias", [False, True])
def test_values_and_that_a_row_depends_on_nothing_else(backend, bias):
    rng, spec = np.random.default_rng(0), OneMatrix(bias)

    def normal(*shape):
        return rng.standard_normal(shape, np.float32) * 0.2

    pairs = {
        index: {name: Pair(normal(rank, INPUTS), normal(OUTPUTS, rank), 1.5) for name, rank in ranks.items()}
        for index, ranks in RANKS.items()
    }
    adapters = Adapters(spec, backend)
    for index, own in pairs.items():
        adapters.load(index, own)
    weight, offsets = torch.tensor(normal(2 * OUTPUTS, INPUTS)), torch.tensor(normal(2 * OUTPUTS) * bias)
    linear = backend.new_linear(OUTPUTS, INPUTS, bias=bias, gated=True)
    backend.load_linear(linear, weight, offsets)
    x = torch.tensor(normal(27, INPUTS)).to(backend.device, backend.activation_dtype)
    of_rows = rng.permutation(np.repeat(np.arange(3, dtype=np.int32), [3, 19, 5]))

    def run(rows):
        packed = backend.upload(sort_rows(of_rows[rows], adapters.shape.adapters, backend.adapter_tile_rows))
        inputs, count = x[rows], len(of_rows[rows])
        biases, out = (backend.empty(count, width).fill_(torch.nan) for width in (2 * OUTPUTS, OUTPUTS))
        sorted_rows = AdapterRows(packed[:count], packed[count:].view(-1, 3))
        backend.low_rank(inputs, adapters.layers[spec.matrix], linear.bias, sorted_rows, biases)
        backend.linear(inputs, replace(linear, bias=biases), out)
        return biases.cpu(), out.cpu()

    biases, out = run(slice(None))
    wanted = offsets.double().repeat(len(x), 1)
    for row, index in enumerate(of_rows):
        for name, (down, up, scale) in pairs.get(index, {}).items():
            wanted[row].chunk(2)[name == "up"].add_(torch.tensor(scale * up @ (down @ x[row].cpu().double().numpy())))
    torch.testing.assert_close(biases.double(), wanted, atol=1e-4, rtol=0)
    gate, up = (x.cpu().double() @ weight.double().T + wanted).chunk(2, dim=1)
    torch.testing.assert_close(out.double(), torch.nn.functional.silu(gate) * up, atol=2e-2, rtol=0)

    for rows in (slice(0, 1), slice(5, 11)):
        assert torch.equal(run(rows)[1], out[rows])
    backend.linear(x, linear, plain := backend.empty(len(x), OUTPUTS))
    assert torch.equal(plain.cpu()[of_rows == 0], out[of_rows == 0])
