"""Low-bit weights: a code for each value, and a scale for each group of them along a row."""

from dataclasses import dataclass, field, replace
from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import pad

from logitd.engine.sizes import ceildiv


@dataclass(frozen=True, eq=False)
class Form:
    name: str
    bits: int
    group: int  # Values that share a scale. A file's larger groups repeat theirs.
    levels: tuple[float, ...] = field(repr=False)  # What each code stands for.


def _byte_levels(dtype: torch.dtype) -> tuple[float, ...]:
    return tuple(torch.arange(256, dtype=torch.uint8).view(dtype).float().tolist())


_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
INT8 = Form("int8", 8, 64, _byte_levels(torch.int8))
FLOAT8 = Form("float8", 8, 64, _byte_levels(torch.float8_e4m3fn))
INT4 = Form("int4", 4, 32, tuple(map(float, range(16))))  # The only one with zero points.
FLOAT4 = Form("float4", 4, 32, (*_E2M1, *(-level for level in _E2M1)))
FORMS = {form.name: form for form in (INT8, FLOAT8, INT4, FLOAT4)}


@cache
def _levels(form: Form, device: torch.device) -> Tensor:
    """Kept, because a captured step cannot copy them to a card."""
    return torch.tensor(form.levels, dtype=torch.float32, device=device)


@dataclass(frozen=True)
class Quantized:
    """A matrix whose values are (level - zero point) * scale. Its rows can be taken as a tensor's can."""

    form: Form
    depth: int
    codes: Tensor  # uint8 [rows, groups, form.group]. Padding beyond `depth` stands for 0.
    scales: Tensor  # float32 [rows, groups]
    zeros: Tensor  # uint8 [rows, groups]

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.depth

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: slice | list[int]) -> "Quantized":
        return replace(self, codes=self.codes[rows], scales=self.scales[rows], zeros=self.zeros[rows])

    def to(self, device: torch.device) -> "Quantized":
        return Quantized(self.form, self.depth, *(part.to(device) for part in (self.codes, self.scales, self.zeros)))

    def values(self) -> Tensor:
        """As float32 [rows, depth]."""
        if self.form is INT8:  # The same as below, several times faster.
            levels = self.codes.view(torch.int8)
        else:
            levels = _levels(self.form, self.scales.device)[self.codes.int()] - self.zeros[:, :, None]
        return (levels * self.scales[:, :, None]).flatten(1)[:, : self.depth]

    def packed(self) -> tuple[Tensor, Tensor]:
        """The default layout: uint8 [rows, bytes], with a byte's low half first, and the scales.

        An INT4 scale gives up its last four bits to the zero point. One that came from a 16-bit float has none set.
        """
        codes = self.codes.flatten(1)
        if self.form.bits == 4:
            codes = codes[:, ::2] | codes[:, 1::2] << 4
        if self.form is INT4:
            return codes, (self.scales.view(torch.int32) & ~15 | self.zeros).view(torch.float32)
        return codes, self.scales

    @staticmethod
    def unpack(form: Form, depth: int, codes: Tensor, scales: Tensor) -> "Quantized":
        zeros = scales.view(torch.int32) & (15 if form is INT4 else 0)
        codes = (nibbles(codes) if form.bits == 4 else codes).view(len(codes), -1, form.group)
        return Quantized(form, depth, codes, (scales.view(torch.int32) ^ zeros).view(torch.float32), zeros.byte())

    @staticmethod
    def random(form: Form, rows: int, depth: int, largest: float, generator: torch.Generator) -> "Quantized":
        """No value is beyond `largest`."""

        def below(end: int, *shape: int) -> Tensor:
            return torch.randint(end, shape, generator=generator, dtype=torch.uint8, device=generator.device)

        groups = ceildiv(depth, form.group)
        codes, zeros = below(len(form.levels), rows, groups, form.group), below(16 if form is INT4 else 1, rows, groups)
        if form is FLOAT8:
            codes -= (codes & 0x7F == 0x7F).byte()  # NaN.
        codes[:, -1, depth - (groups - 1) * form.group :] = zeros[:, -1:]
        step = largest / max(abs(level) for level in form.levels if level == level)
        return Quantized(
            form, depth, codes, ((below(128, rows, groups) + 128) * (step / 256)).bfloat16().float(), zeros
        )


Rows = Tensor | Quantized


def nibbles(packed: Tensor) -> Tensor:
    """The 4-bit codes in the bytes of the last dimension, lowest first."""
    each = packed.contiguous().view(torch.uint8)
    return torch.stack([each & 15, each >> 4], -1).flatten(-2)


def as_floats(rows: Rows) -> Tensor:
    return rows.values() if isinstance(rows, Quantized) else rows


def in_form(rows: Rows, form: Form) -> Quantized:
    """Only INT8 is made here. Each step is one exactly rounded operation, so every device gets the same codes."""
    if isinstance(rows, Quantized) and rows.form is form:
        return rows
    assert form is INT8
    matrix = as_floats(rows)
    short = -matrix.shape[1] % form.group
    groups = (pad(matrix, (0, short)) if short else matrix).float().unflatten(1, (-1, form.group))
    scales = groups.abs().amax(2).clamp(min=1e-30) * (1 / 127)
    codes = (groups / scales[:, :, None]).round_().to(torch.int8).view(torch.uint8)
    return Quantized(form, matrix.shape[1], codes, scales, codes.new_zeros(scales.shape))
