"""What the engine needs of a model."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from logitd.engine.backends.base import Attention, Backend, Batch


class Model(ABC):
    vocab_size: int
    hidden_size: int
    max_model_len: int
    attention: list[Attention]  # One per cache.
    hidden: Tensor  # [max rows, hidden_size] `forward` leaves the final hidden states here.
    capturable: bool  # `forward` issues only the back end's operations, on static buffers.
    shapes: dict[str, tuple[int, ...]]  # The weights that `load` reads.

    @abstractmethod
    def __init__(self, config: Any, backend: Backend, *, max_model_len: int, max_rows: int) -> None:
        """Allocate the weights of a transformers config, to be filled by `load`."""

    @abstractmethod
    def forward(self, batch: Batch, caches: list[Tensor]) -> None: ...

    @abstractmethod
    def project(self, hidden: Tensor, logits: Tensor) -> None:
        """Write the float32 logits of final hidden states."""

    @abstractmethod
    def load(self, weights: Mapping[str, Tensor]) -> None:
        """Replace all weights in place, from a mapping that holds `shapes`."""

    @abstractmethod
    def adapt(self, weights: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """Bring a checkpoint's tensors to the names in `shapes`, without those that are copies of others."""
