"""LoRA adapters on the device. They stay beside the model's matrices, and are never merged into them."""

import math
from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from logitd.engine.backends.base import Backend
from logitd.engine.backends.low_rank import ENTRY, PANEL, Factors, LowRank, fill_panels, panel_shape
from logitd.engine.models.peft import Pair
from logitd.engine.models.spec import Matrix, Part, Spec
from logitd.engine.sizes import round_up

_LARGEST_CODE = 32767
_ADAPTERS_AT_ONCE = 16  # The tables grow by this many, since growing costs the captured steps.


class _Shape(NamedTuple):
    """All that a captured step depends on."""

    matrices: tuple[Matrix, ...] = ()
    adapters: int = 0
    most_rank: int = 0


class Adapters:
    def __init__(self, spec: Spec, backend: Backend) -> None:
        self.layers: dict[Matrix, LowRank] = {}
        self.shape = _Shape()
        self._backend, self._matrices = backend, spec.all(Matrix)
        self._table = backend.empty(0, 0, ENTRY, dtype=torch.int64)
        self._memory: dict[int, list[Tensor]] = {}
        self._loaded: dict[int, dict[Part, Factors]] = {}

    def load(self, index: int, pairs: Mapping[str, Pair]) -> None:
        """`index` is from 1, and not in use. If memory runs out, nothing has changed."""
        # A process may hold none of a part's rows, but it still takes part in a pass that the others capture anew.
        parts = [part for matrix in self._matrices for part in matrix.parts if part.name in pairs]
        shapes = [shape for part in parts for shape in _panel_shapes(part, len(pairs[part.name].down))]
        sizes, ranks = list(map(math.prod, shapes)), [round_up(shape[1], PANEL) for shape in shapes[1::2]]
        values = torch.zeros(sum(sizes), dtype=self._backend.factor_dtype, device="cpu")
        units = torch.zeros(sum(ranks), dtype=torch.float32, device="cpu")

        def views(values: Tensor, units: Tensor) -> Iterator[Factors]:
            panels = [run.view(shape) for run, shape in zip(values.split(sizes), shapes, strict=True)]
            return map(Factors, panels[::2], panels[1::2], units.split(ranks))

        for part, factors in zip(parts, views(values, units), strict=True):
            _fill(factors, pairs[part.name], part)
        memory = [self._backend.empty(len(host), dtype=host.dtype).copy_(host) for host in (values, units)]
        self._memory[index], self._loaded[index] = memory, dict(zip(parts, views(*memory), strict=True))
        self.relink()

    def unload(self, index: int) -> None:
        self._memory.pop(index, None)
        self._loaded.pop(index, None)
        self.relink()

    def tensors(self) -> list[Tensor]:
        return [tensor for memory in self._memory.values() for tensor in memory]

    def relink(self) -> None:
        """Point the tables to where the factors now lie."""
        loaded = self._loaded
        if loaded:
            adapted = {part for own in loaded.values() for part in own}
            most_rank = max(factors.rank for own in loaded.values() for factors in own.values())
            matrices = tuple(matrix for matrix in self._matrices if not adapted.isdisjoint(matrix.parts))
            shape = _Shape(matrices, round_up(max(loaded) + 1, _ADAPTERS_AT_ONCE), round_up(most_rank, PANEL))
            if shape != self.shape:
                self._reshape(shape)
        entries, row = np.zeros(self._table.shape, np.int64), 0
        for matrix, layer in self.layers.items():
            for part, by_adapter in zip(matrix.parts, layer.factors, strict=True):
                by_adapter.clear()
                by_adapter.update({index: own[part] for index, own in loaded.items() if part in own})
                for index, factors in by_adapter.items():
                    entries[row, index] = factors.entry
                row += 1
        self._table.copy_(self._backend.upload(entries))

    def _reshape(self, shape: _Shape) -> None:
        backend, counts = self._backend, [len(matrix.parts) for matrix in shape.matrices]
        self._table = backend.empty(sum(counts), shape.adapters, ENTRY, dtype=torch.int64)
        self.shape, self.layers = shape, {}
        for matrix, table in zip(shape.matrices, self._table.split(counts), strict=True):
            edges = tuple(accumulate((part.rows for part in matrix.parts), initial=0))
            device_edges = backend.upload(np.array(edges, np.int32))
            self.layers[matrix] = LowRank(edges, device_edges, table, [{} for _ in matrix.parts], shape.most_rank)


def _panel_shapes(part: Part, rank: int) -> tuple[tuple[int, int, int], ...]:
    return panel_shape(rank, part.inputs), panel_shape(part.rows, rank)


def _fill(factors: Factors, pair: Pair, part: Part) -> None:
    down, up, units = pair.down, pair.up, np.full(len(pair.down), pair.scale)
    if factors.down.dtype == torch.int16:
        # Before any rows are left to other processes, so that the bits do not depend on their number.
        (down, down_units), (up, up_units) = _whole_numbers(down, axis=1), _whole_numbers(up, axis=0)
        units = units * down_units * up_units
    fill_panels(factors.down.numpy(), down)
    fill_panels(factors.up.numpy(), up if part.order is None else up[list(part.order)])
    factors.units.numpy()[: len(units)] = units


def _whole_numbers(matrix: NDArray[np.float32], axis: int) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """With a unit for each of the rank's vectors, which run along `axis`."""
    units = np.maximum(np.abs(matrix).max(axis, keepdims=True), np.float32(1e-30)) / np.float32(_LARGEST_CODE)
    return np.rint(matrix / units), units.ravel()
