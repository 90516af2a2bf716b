"""Replays a captured function of rows, with one copy to the device for all its inputs and one back for its outputs."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from logitd.engine.backends.base import Backend

Columns = dict[str, NDArray[Any]]  # Each has an entry for every row.
Function = Callable[[dict[str, Tensor]], dict[str, Tensor]]  # Its outputs' values are 4 bytes wide.

_MOST_CAPTURES = 256  # Requests choose the keys, and each capture keeps some memory.


class _Capture(NamedTuple):
    replay: Callable[[], object]
    inputs: Tensor
    outputs: Tensor
    layout: np.dtype[Any]  # Of `outputs`, as one record.


class PackedCalls:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._captures: dict[object, _Capture] = {}

    def call(self, key: object, function: Function, columns: Columns, padded_rows: int) -> Callable[[], Columns] | None:
        """Equal keys promise the same function and columns. It must allow rows to repeat, and itself to run again.

        The returned call gives the outputs once a fence has passed. With None, nothing has run.
        """
        # The widest come first, so that each column is aligned.
        names = sorted(columns, key=lambda name: -columns[name].itemsize)
        rows = len(columns[names[0]])
        padding = slice(None) if rows == padded_rows else np.minimum(np.arange(padded_rows), rows - 1)
        packed = np.concatenate([columns[name][padding].view(np.int32) for name in names])
        if capture := self._captures.get((key, padded_rows)):
            capture.inputs.copy_(self._backend.upload(packed))
        elif len(self._captures) < _MOST_CAPTURES:
            types = {name: torch.from_numpy(columns[name]).dtype for name in names}
            capture = self._captures[key, padded_rows] = self._capture(function, packed, types, padded_rows)
        else:
            return None
        capture.replay()
        record = self._backend.download(capture.outputs).view(capture.layout)
        return lambda: {name: record[name][0, :rows] for name in record.dtype.names or ()}

    def _capture(self, function: Function, packed: NDArray[Any], types: dict[str, torch.dtype], rows: int) -> _Capture:
        inputs = self._backend.upload(packed).clone()
        pieces = inputs.split([rows * dtype.itemsize // 4 for dtype in types.values()])
        columns = {name: piece.view(dtype) for (name, dtype), piece in zip(types.items(), pieces, strict=True)}
        sample = function(columns)
        layout = np.dtype(
            [(name, "f4" if out.is_floating_point() else "i4", out.shape) for name, out in sample.items()]
        )
        outputs = self._backend.empty(layout.itemsize // 4, dtype=torch.int32)

        def step() -> None:
            torch.cat([out.view(torch.int32).flatten() for out in function(columns).values()], out=outputs)

        return _Capture(self._backend.capture(step), inputs, outputs, layout)
