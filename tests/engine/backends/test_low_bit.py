"""Matrices of low-bit codes, against their values."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from logitd.engine.backends.quantization import FLOAT8, FORMS, INT4, Quantized
from tests.support.cuda import INTERPRETER_WARNINGS

pytestmark = [INTERPRETER_WARNINGS, pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)]


def random_matrix(form, rows, depth):
    return Quantized.random(form, rows, depth, 0.1, torch.Generator().manual_seed(0))


def product(backend, x, matrix):
    layer = backend.new_linear(len(matrix), matrix.depth, form=matrix.form)
    for part in (slice(7, len(matrix)), slice(0, 7)):
        backend.load_linear(layer, matrix[part], first=part.start)
    out = backend.empty(len(x), len(matrix)).fill_(torch.nan)
    backend.linear(x.to(backend.device, backend.activation_dtype), layer, out)
    return out.cpu()


def assert_holds(backend, matrix):
    """To within the rounding of a 16-bit weight, as a share of its row's largest."""
    expected = matrix.values()
    tallest = expected.abs().amax(1, keepdim=True)
    actual = product(backend, torch.eye(matrix.depth), matrix).T
    rounding = torch.finfo(backend.dtype).eps if hasattr(backend, "card") else 0
    assert_close(actual / tallest, expected / tallest, rtol=rounding, atol=3e-3 if matrix.form is INT4 else 5e-4)


def test_every_code_keeps_its_value(half_backend, form):
    matrix = random_matrix(form, 70, 200)
    assert len(matrix.codes.unique()) >= len(form.levels) - 2
    assert_holds(half_backend, replace(matrix, scales=matrix.scales * torch.tensor([1, -1]).repeat(35)[:, None]))


def test_scales_far_above_the_values_cost_no_precision(half_backend, form):
    """One scale for a whole tensor leaves most rows only small codes, and an empty group can have any scale."""
    matrix = random_matrix(form, 20, 128)
    codes, scales, zeros = matrix.codes & (0x9F if form is FLOAT8 else 1), matrix.scales * 1024, matrix.zeros * 0
    codes[:, 0], scales[:, 0] = 0, 1e6
    matrix = replace(matrix, codes=codes | (0x10 if form is FLOAT8 else 0) * (scales < 1e6)[:, :, None].byte())
    assert_holds(half_backend, replace(matrix, scales=scales, zeros=zeros))


def test_same_bits_at_any_row_count(half_backend, form):
    matrix, x = random_matrix(form, 70, 1200), torch.randn(70, 1200, generator=torch.Generator().manual_seed(1))
    whole = product(half_backend, x, matrix)
    assert_close(whole, x @ matrix.values().T, rtol=0, atol=0.05)
    for rows in (1, 5, 11, 14):
        assert torch.equal(product(half_backend, x[-rows:], matrix), whole[-rows:])
