"""What the engine needs of a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from logitd.engine.backends.base import Attention, Backend

FEWEST_ROWS = 16  # Every model can run this many rows and positions at once, whatever the settings.

# attend(layer's index, qkv, out), as in `Backend.attend`. The caller has the caches, and knows each row's sequence.
Attend = Callable[[int, Tensor, Tensor], None]


class Model(ABC):
    vocab_size: int
    hidden_size: int
    max_model_len: int
    attention: list[Attention]  # One per cache.
    hidden: Tensor  # [max rows, hidden_size] `forward` leaves the final hidden states here.
    capturable: bool  # `forward` issues only the back end's operations, on static buffers.
    shapes: dict[str, tuple[int, ...]]  # The weights that `load` reads.
    arithmetic: object  # What decides its bits, besides its config, its weights and the back end.

    @abstractmethod
    def __init__(self, config: Any, backend: Backend, *, max_model_len: int, max_rows: int) -> None:
        """Allocate the weights of a transformers config, to be filled by `load`."""

    @abstractmethod
    def forward(self, token_ids: Tensor, positions: Tensor, attend: Attend) -> None: ...

    @abstractmethod
    def project(self, hidden: Tensor, logits: Tensor) -> None:
        """Write the float32 logits of final hidden states."""

    @abstractmethod
    def load(self, weights: Mapping[str, Tensor]) -> None:
        """Replace all weights in place, from a mapping that holds `shapes`."""

    @abstractmethod
    def adapt(self, weights: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """Bring a checkpoint's tensors to the names in `shapes`, without those that are copies of others."""
