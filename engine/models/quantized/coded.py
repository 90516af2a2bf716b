"""A matrix as a file describes it, and its way into the back ends' form."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from logitd.engine.backends.quantization import FLOAT8, INT4, Form, Quantized, Rows
from logitd.engine.sizes import ceildiv


@dataclass(frozen=True)
class Coded:
    """Its values are (level - zero point) * scale. One scale serves a block of `block` rows and columns."""

    levels: Form
    shape: tuple[int, int]
    read_codes: Callable[[int, int], Tensor]  # A run of rows, as uint8. They are nearly all of the file.
    block: tuple[int, int]
    scales: Tensor
    zeros: Tensor | None = None  # Like the scales.
    groups: Tensor | None = None  # Each column's block, where the blocks' columns need not be neighbours.

    def __post_init__(self) -> None:
        grid = tuple(map(ceildiv, self.shape, self.block))
        for kind, given in (("scales", self.scales), ("zero points", self.zeros)):
            if given is not None and given.shape != grid:
                raise ValueError(f"it has {tuple(given.shape)} {kind}, where its blocks need {grid}")

    @property
    def form(self) -> Form | None:
        """None where no low-bit form can hold it."""
        whole_groups = self.block[1] % self.levels.group == 0 or self.block[1] >= self.shape[1]
        in_order = self.groups is None or torch.equal(self.groups.long(), self._neighbours())
        limit = 15 if self.levels is INT4 else 0
        zeros_fit = self.zeros is None or bool(((self.zeros >= 0) & (self.zeros <= limit)).all())
        return self.levels if whole_groups and in_order and zeros_fit else None

    def read(self, start: int, end: int) -> Rows:
        """A run of rows."""
        rows, depth, codes, size = end - start, self.shape[1], self.read_codes(start, end), self.levels.group
        if codes.shape != (rows, depth):
            raise ValueError(f"its codes have shape {tuple(codes.shape)}, not {(rows, depth)}")
        if not self.scales.float().isfinite().all() or (self.levels is FLOAT8 and (codes | 0x80).max() == 0xFF):
            raise ValueError("it holds NaN or infinity")
        zeros = torch.zeros(self.scales.shape, dtype=torch.uint8) if self.zeros is None else self.zeros
        columns = self._neighbours() if self.groups is None else self.groups.long()
        row_blocks = torch.arange(start, end) // self.block[0]
        if self.form is None:
            levels = torch.tensor(self.levels.levels)[codes.int()]
            return (levels - zeros[:, columns][row_blocks]) * self.scales.float()[:, columns][row_blocks]
        scales, zeros = (each[:, columns[::size]][row_blocks] for each in (self.scales.float(), zeros.byte()))
        codes = pad(codes, (0, -depth % size)).reshape(rows, -1, size)
        codes[:, -1, (depth - 1) % size + 1 :] = zeros[:, -1:]
        return Quantized(self.levels, depth, codes, scales, zeros)

    def _neighbours(self) -> Tensor:
        return torch.arange(self.shape[1]) // self.block[1]
