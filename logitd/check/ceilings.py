"""The most that a device does with torch's own operations."""

import timeit
from collections.abc import Callable
from typing import NamedTuple

import torch


class Ceilings(NamedTuple):
    bytes_per_second: float
    flops: float


def measure_ceilings(device: torch.device, dtype: torch.dtype, size: int) -> Ceilings:
    """Of matrices of `size` squared. Zeros would flatter the matmul."""
    source, target = torch.empty(2, 8, size, size, device=device).uniform_(-1, 1)
    copy = 2 * source.nbytes / seconds_per_call(lambda: target.copy_(source), device)
    read = source.nbytes / seconds_per_call(source.sum, device)

    def flops(kind: torch.dtype, width: int) -> float:
        left, right = source[:2, :width, :width].to(kind).contiguous()
        return 2 * width**3 / seconds_per_call(lambda: left @ right, device)

    # Most processors have no 16-bit matmul, and torch's stand-in would take minutes at the full size.
    small = min(size, 256)
    slow = device.type == "cpu" and flops(torch.bfloat16, small) < flops(torch.float32, small)
    kind = torch.float32 if slow or dtype == torch.float32 else torch.bfloat16
    return Ceilings(max(copy, read), flops(kind, size))


def seconds_per_call(call: Callable[[], object], device: torch.device) -> float:
    if device.type == "cpu":
        return min(timeit.repeat(call, number=1, repeat=3))
    from triton.testing import do_bench_cudagraph

    with torch.cuda.device(device):
        return float(do_bench_cudagraph(call, rep=50, return_mode="median")) / 1000
