"""What is kept about a set of weights once it is loaded: enough to tell it from any other, and to size a change."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from xxhash import xxh3_64_intdigest, xxh3_128

from logitd.engine.backends.quantization import Quantized, Rows, as_floats
from logitd.engine.sizes import ceildiv

BLOCK_ROWS = 64  # Each block of a matrix has its own digest, so processes that read different ones can join theirs.
_SAMPLED_ROWS = 4  # Of each matrix.


class WeightRecord:
    def __init__(self) -> None:
        self._digests: dict[str, NDArray[np.uint64]] = {}  # 0 for a block that has not been read.
        # Not tensors: small ones that last keep the freed memory of large ones from being used again.
        self._samples: dict[str, NDArray[np.float32]] = {}  # NaN for such a row.

    def __contains__(self, name: str) -> bool:
        return name in self._digests

    def add(self, name: str, tensor: Rows, shape: tuple[int, ...], first_row: int = 0) -> None:
        """`tensor` is in host memory. It is all of that `shape`, or whole blocks of it from `first_row` on."""
        if len(shape) != 2:  # Norms, biases and the like, which stay in float32.
            self._digests[name] = _digests(as_floats(tensor).reshape(1, -1))
            return
        digests = self._digests.setdefault(name, np.zeros(ceildiv(shape[0], BLOCK_ROWS), np.uint64))
        digests[first_row // BLOCK_ROWS :][: ceildiv(len(tensor), BLOCK_ROWS)] = _digests(tensor)
        if isinstance(tensor, Tensor):
            stride = ceildiv(shape[0], _SAMPLED_ROWS)
            samples = self._samples.setdefault(name, np.full((ceildiv(shape[0], stride), shape[1]), np.nan, np.float32))
            rows = tensor[-first_row % stride :: stride].float().numpy()
            samples[ceildiv(first_row, stride) :][: len(rows)] = rows

    def join(self, other: "WeightRecord") -> str | None:
        """Take in what another process has read. Return the name of a tensor in which the two differ, if any."""
        for name, theirs in other._digests.items():
            ours = self._digests.get(name, theirs)
            if ((ours != theirs) & (np.minimum(ours, theirs) > 0)).any():
                return name
            self._digests[name] = ours | theirs
        for name, rows in other._samples.items():
            self._samples[name] = np.fmax(self._samples.get(name, rows), rows)
        return None

    def with_rest_of(self, earlier: "WeightRecord") -> "WeightRecord":
        """The record of `earlier`'s weights, once these have replaced some of them."""
        whole = WeightRecord()
        whole._digests, whole._samples = earlier._digests | self._digests, earlier._samples | self._samples
        return whole

    @property
    def digest(self) -> str:
        """Of every byte, whichever files held them and however many processes read them."""
        total = xxh3_128()
        for name in sorted(self._digests):
            total.update(name.encode() + self._digests[name].tobytes())
        return total.hexdigest()

    def rounded_away(self, earlier: "WeightRecord", as_served: Callable[[Tensor], Tensor]) -> float:
        """How much of the change since `earlier` is lost in storing it: its squared error over its square, up to 1."""
        by_width: dict[int, list[str]] = {}  # Rows are rounded one by one, so those of one width can go together.
        for name in sorted(self._samples.keys() & earlier._samples.keys()):
            by_width.setdefault(self._samples[name].shape[1], []).append(name)
        change = error = 0.0
        for names in by_width.values():
            new, old = (torch.from_numpy(np.concatenate([one._samples[n] for n in names])) for one in (self, earlier))
            served_new, served_old = as_served(torch.cat([new, old])).double().chunk(2)
            wanted = new.double() - old.double()
            change += float(wanted.square().sum())
            error += float((served_new - served_old - wanted).square().sum())
        return min(1.0, error / change) if change else 0.0


def _digests(tensor: Rows) -> NDArray[np.uint64]:
    if isinstance(tensor, Quantized):
        kind, parts = tensor.form.name, [tensor.codes, tensor.scales, tensor.zeros]
    else:
        kind, parts = str(tensor.dtype), [tensor]
    digests = [xxh3_64_intdigest(kind.encode())] * ceildiv(len(tensor), BLOCK_ROWS)
    for part in parts:
        rows = part.flatten().contiguous().view(torch.uint8).numpy().reshape(len(part), -1)
        digests = [
            xxh3_64_intdigest(rows[block * BLOCK_ROWS :][:BLOCK_ROWS].data, seed) for block, seed in enumerate(digests)
        ]
    return np.array(digests, np.uint64)
