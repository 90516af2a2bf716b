"""Rotary position tables, and the longest context that a model can serve."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

_POSITIONS_AT_ONCE = 4096  # A million at once would take gigabytes in float64.


class _ExactPowers(TorchFunctionMode):
    """torch's float32 powers differ between processors in the last bit. Rounded from float64, they do not."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function.__name__ == "__rpow__":
            return function(args[0].double(), float(np.float32(args[1]))).to(args[0].dtype)
        return function(*args, **kwargs or {})


def rotary_table(config: PreTrainedConfig, head_dim: int, positions: int) -> Tensor:
    """[positions, head_dim]: cosines, then sines, of angles rounded to float32 as in transformers."""
    parameters: Any = config.rope_parameters
    with _ExactPowers():
        if parameters["rope_type"] == "default":
            exponents = torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim
            frequencies, scale = 1.0 / parameters["rope_theta"] ** exponents, 1.0
        else:
            frequencies, scale = ROPE_INIT_FUNCTIONS[parameters["rope_type"]](config)
    table = torch.empty(positions, head_dim, dtype=torch.float32)
    for some in torch.arange(positions).split(_POSITIONS_AT_ONCE):
        angles = (some[:, None].float() * frequencies).double()
        table[some] = (torch.cat(_cos_and_sin(angles), dim=1) * scale).float()
    return table


def _cos_and_sin(angles: Tensor) -> tuple[Tensor, Tensor]:
    """From sums and products alone, which every processor rounds alike. A library's functions promise no such thing."""
    quarter = (angles - (angles * (1 / math.tau)).round() * math.tau) * 0.25
    square = quarter * quarter
    cos = sin = torch.ones_like(square)
    for power in range(14, 0, -2):
        cos, sin = 1 - cos * square * (1 / (power * (power - 1))), 1 - sin * square * (1 / (power * (power + 1)))
    sin = sin * quarter
    for _ in range(2):
        cos, sin = cos * cos - sin * sin, 2 * sin * cos
    return cos, sin


def unknown_rope(config: PreTrainedConfig) -> str | None:
    kind = (getattr(config, "rope_parameters", None) or {}).get("rope_type", "default")
    return None if kind == "default" or kind in ROPE_INIT_FUNCTIONS else str(kind)


def context_limit(config: PreTrainedConfig) -> int:
    """Dynamic and LongRoPE scaling change all angles once a sequence passes a length, so they stop short of it."""
    limit: int = config.max_position_embeddings
    parameters = getattr(config, "rope_parameters", None) or {}
    original = parameters.get("original_max_position_embeddings", limit)
    if parameters.get("rope_type") == "longrope":
        return int(original)
    if parameters.get("rope_type") == "yarn":
        return max(limit, int(original * (parameters.get("factor") or 1)))
    return limit
