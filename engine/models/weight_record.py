"""What is kept about a set of weights once it is loaded: enough to tell it from any other, and to size a change."""

import torch
from torch import Tensor
from xxhash import xxh3_128_digest, xxh3_128_hexdigest

_SAMPLED = 1024  # Values of each matrix.


class WeightRecord:
    def __init__(self) -> None:
        self._digests: dict[str, tuple[torch.dtype, bytes]] = {}
        self._samples: dict[str, Tensor] = {}

    def add(self, name: str, tensor: Tensor) -> None:
        """`tensor` is in host memory."""
        values = tensor.reshape(-1).contiguous()
        self._digests[name] = (tensor.dtype, xxh3_128_digest(values.view(torch.uint8).numpy().data))
        if tensor.ndim > 1:  # Norms and biases stay in float32.
            self._samples[name] = values[:: len(values) // _SAMPLED | 1].to(torch.float64, copy=True)

    @property
    def digest(self) -> str:
        """Of every byte, whichever files held them."""
        return xxh3_128_hexdigest(repr(sorted(self._digests.items())).encode())

    def rounded_away(self, earlier: "WeightRecord", dtype: torch.dtype) -> float:
        """How much of the change since `earlier` is lost in `dtype`: its squared error over its square, up to 1."""
        if not (names := sorted(self._samples.keys() & earlier._samples.keys())):
            return 0.0
        new, old = (torch.cat([record._samples[name] for name in names]) for record in (self, earlier))
        wanted, served = new - old, new.to(dtype).double() - old.to(dtype).double()
        return min(1.0, float((served - wanted).square().sum() / wanted.square().sum())) if wanted.any() else 0.0
