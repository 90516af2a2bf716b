"""Where a sleeping model's tensors wait: in host memory for a card, and in a temporary file for a CPU."""

import ctypes
import tempfile

import numpy as np
import torch
from torch import Tensor


class Stash:
    def __init__(self, tensors: list[Tensor]) -> None:
        """The tensors are contiguous."""
        self._bytes = [tensor.view(-1).view(torch.uint8) for tensor in tensors if tensor.numel()]
        self._copies = [_host_copy(data) for data in self._bytes if not data.is_cpu]
        self._file = None if self._copies or not self._bytes else tempfile.TemporaryFile()  # noqa: SIM115
        if self._file:
            self._file.writelines(map(_memory, self._bytes))
            self._file.flush()

    def restore(self) -> None:
        """Fill the same tensors again."""
        if self._file:
            with self._file:
                self._file.seek(0)
                for data in self._bytes:
                    self._file.readinto(_memory(data))
        for data, copy in zip(self._bytes, self._copies, strict=False):
            data.copy_(copy)


def _host_copy(data: Tensor) -> Tensor:
    """NumPy reports a lack of memory as MemoryError, and torch only as RuntimeError."""
    return torch.from_numpy(np.empty(len(data), np.uint8)).copy_(data)


def _memory(data: Tensor) -> memoryview:
    """Once NumPy has viewed a tensor, torch refuses to free its memory."""
    return memoryview((ctypes.c_char * len(data)).from_address(data.data_ptr()))
