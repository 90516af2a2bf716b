"""Takes memory from the system, or gives it back, at addresses that stay."""

import ctypes
import mmap
from collections.abc import Iterable

from torch import Tensor

from logitd.engine.sizes import round_up

_POPULATE_WRITE = 23  # From Linux 5.14. Elsewhere it is refused, and pages come as they are used.
_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def populate(tensors: Iterable[Tensor]) -> None:
    """Their values stay."""
    for tensor in tensors:
        offset = tensor.data_ptr() % mmap.PAGESIZE
        _madvise(tensor.data_ptr() - offset, offset + tensor.nbytes, _POPULATE_WRITE)


def discard(tensors: Iterable[Tensor]) -> None:
    """Their values are lost. Neighbours go as one range, so that the huge pages across their borders go too."""
    ranges: list[list[int]] = []
    for start, size in sorted({(tensor.data_ptr(), tensor.nbytes) for tensor in tensors}):
        if ranges and start <= ranges[-1][1]:
            ranges[-1][1] = max(ranges[-1][1], start + size)
        else:
            ranges.append([start, start + size])
    for start, end in ranges:
        first = round_up(start, mmap.PAGESIZE)
        if (length := (end - first) // mmap.PAGESIZE * mmap.PAGESIZE) > 0:
            _madvise(first, length, mmap.MADV_DONTNEED)
