"""What is kept about a set of weights once it is loaded: enough to tell it from any other, and to size a change."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from xxhash import xxh3_128_digest, xxh3_128_hexdigest

from logitd.engine.backends.quantization import Quantized, Rows
from logitd.engine.sizes import ceildiv

_SAMPLED_ROWS = 4  # Of each matrix.


class WeightRecord:
    def __init__(self) -> None:
        self._digests: dict[str, tuple[object, bytes]] = {}
        # Not tensors: small ones that last keep the freed memory of large ones from being used again.
        self._samples: dict[str, NDArray[np.float32]] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._digests

    def add(self, name: str, tensor: Rows) -> None:
        """`tensor` is in host memory."""
        if isinstance(tensor, Quantized):
            self._digests[name] = (
                tensor.form.name,
                b"".join(map(_digest, (tensor.codes, tensor.scales, tensor.zeros))),
            )
            return
        self._digests[name] = (tensor.dtype, _digest(tensor))
        if tensor.ndim > 1:  # Norms and biases stay in float32.
            rows = tensor.flatten(0, -2)
            self._samples[name] = rows[:: ceildiv(len(rows), _SAMPLED_ROWS)].float().numpy().copy()

    @property
    def digest(self) -> str:
        """Of every byte, whichever files held them."""
        return xxh3_128_hexdigest(repr(sorted(self._digests.items())).encode())

    def rounded_away(self, earlier: "WeightRecord", as_served: Callable[[Tensor], Tensor]) -> float:
        """How much of the change since `earlier` is lost in storing it: its squared error over its square, up to 1."""
        change = error = 0.0
        for name in self._samples.keys() & earlier._samples.keys():
            new, old = (torch.from_numpy(record._samples[name]) for record in (self, earlier))
            served_new, served_old = as_served(torch.cat([new, old])).double().chunk(2)
            wanted = new.double() - old.double()
            change += float(wanted.square().sum())
            error += float((served_new - served_old - wanted).square().sum())
        return min(1.0, error / change) if change else 0.0


def _digest(tensor: Tensor) -> bytes:
    return xxh3_128_digest(tensor.reshape(-1).contiguous().view(torch.uint8).numpy().data)
