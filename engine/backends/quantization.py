"""Low-bit weights: whole-number codes, and a scale for each group of them along a row."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

GROUP = 64


class Quantized(NamedTuple):
    codes: Tensor  # int8 [rows, depth], padded with zeros to whole groups.
    scales: Tensor  # float32 [rows, groups]

    def values(self, depth: int) -> Tensor:
        return (torch.unflatten(self.codes, 1, (-1, GROUP)) * self.scales[:, :, None]).flatten(1)[:, :depth]


def quantize_int8(matrix: Tensor) -> Quantized:
    """Each step is one exactly rounded operation, so every device gets the same codes."""
    short = -matrix.shape[1] % GROUP
    groups = (pad(matrix, (0, short)) if short else matrix).float().unflatten(1, (-1, GROUP))
    scales = groups.abs().amax(2).clamp(min=1e-30) * (1 / 127)
    return Quantized((groups / scales[:, :, None]).round_().to(torch.int8).flatten(1), scales)
