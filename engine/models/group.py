"""The processes that each hold a share of one model, and what passes between them. All make the same calls in turn."""

from typing import TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


class Group:
    """A process on its own. `parallel/` has the kind with several."""

    rank = 0
    size = 1
    neighbours = 1  # The processes on this machine, this one included.

    def open(self, device: torch.device) -> None:
        """Meet the others."""

    def mirror(self, target: T) -> T:
        """Return a stand-in, for the first process's engine. Every process repeats the method calls made on it."""
        return target

    def check(self) -> None:
        """Raise EngineError if a process has been lost."""

    def close(self) -> None:
        """End the others."""

    def exchange(self, value: T) -> list[T]:
        """Every process's value, by rank."""
        return [value]

    def collect(self, value: T) -> list[T]:
        """The same, but only the first process gets any."""
        return [value]

    def gather(self, own: Tensor, out: Tensor, *, accumulate: bool = False) -> None:
        """Set every process's columns side by side. Those beyond the width of `out` are padding."""
        raise NotImplementedError

    def choose(self, rows: Tensor, ranks: Tensor) -> None:
        """Replace each float32 row by the one that the process of that rank has."""
        raise NotImplementedError


ALONE = Group()
