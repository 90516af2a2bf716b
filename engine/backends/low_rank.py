"""Adapters on the device: what they add to a matrix product, and which rows of a step use which.

An adapter adds (x @ down.T * units) @ up.T to the columns of one part of a matrix. Both factors lie in panels:
[ceil(outputs / PANEL), inputs, PANEL], padded with zeros. Kernels find them by address, so a captured step serves
whichever adapters are loaded, of any rank.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from logitd.engine.sizes import ceildiv

PANEL = 16
DOWN, UP, UNITS, RANK = range(4)  # The fields of an entry in `LowRank.table`.
ENTRY = 4


class Factors(NamedTuple):
    down: Tensor  # Both have the back end's `factor_dtype`.
    up: Tensor
    units: Tensor  # float32 [rank, rounded up to whole panels]

    @property
    def rank(self) -> int:
        return self.up.shape[1]

    @property
    def entry(self) -> tuple[int, int, int, int]:
        return self.down.data_ptr(), self.up.data_ptr(), self.units.data_ptr(), self.rank


@dataclass(frozen=True)
class LowRank:
    """All adapters of one matrix. Adapter 0 is the base model, and adds nothing."""

    edges: tuple[int, ...]  # Part p is the matrix's rows from edges[p] to edges[p + 1].
    device_edges: Tensor  # The same, as int32.
    table: Tensor  # int64 [parts, adapters, ENTRY]. An entry of zeros adds nothing.
    factors: list[dict[int, Factors]]  # What the table points to: by part, and then by adapter.
    most_rank: int  # No entry has more.


class AdapterRows(NamedTuple):
    """A step's rows, sorted by adapter and cut into tiles of at most `Backend.adapter_tile_rows`."""

    order: Tensor  # [rows]
    tiles: Tensor  # [tiles, 3] An adapter, a place in `order` and a row count, which is 0 for padding.


def most_tiles(rows: int, adapters: int, tile_rows: int) -> int:
    """Each adapter in use may leave one tile short."""
    used = min(rows, adapters)
    return used + (rows - used) // tile_rows


def sort_rows(of_rows: NDArray[np.int32], adapters: int, tile_rows: int) -> NDArray[np.int32]:
    """From each row's adapter, `AdapterRows` as one flat array."""
    rows = len(of_rows)
    packed = np.zeros(rows + 3 * most_tiles(rows, adapters, tile_rows), np.int32)
    packed[:rows] = np.argsort(of_rows, kind="stable")
    ordered, places = of_rows[packed[:rows]], np.arange(rows)
    starts = np.flatnonzero((places - np.searchsorted(ordered, ordered)) % tile_rows == 0)
    tiles = packed[rows:].reshape(-1, 3)[: len(starts)]
    tiles[:, 0], tiles[:, 1], tiles[:, 2] = ordered[starts], starts, np.diff(starts, append=rows)
    return packed


def panel_shape(outputs: int, inputs: int) -> tuple[int, int, int]:
    return ceildiv(outputs, PANEL), inputs, PANEL


def fill_panels(panels: NDArray[np.generic], matrix: NDArray[np.float32]) -> None:
    """`panels` starts as zeros."""
    whole, rest = divmod(len(matrix), PANEL)
    by_output = panels.transpose(0, 2, 1)
    by_output[:whole] = matrix[: whole * PANEL].reshape(whole, PANEL, matrix.shape[1])
    if rest:
        by_output[whole, :rest] = matrix[whole * PANEL :]


def from_panels(panels: Tensor, outputs: int) -> Tensor:
    return panels.transpose(1, 2).flatten(0, 1)[:outputs].to(torch.float64)


def bias_stride(bias: Tensor | None) -> int:
    """From one row's bias to the next's. Only with adapters does each row have its own."""
    return bias.shape[1] if bias is not None and bias.ndim == 2 else 0
