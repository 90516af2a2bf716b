"""Rotary position tables, and the longest context that a model can serve."""

from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

_POSITIONS_AT_ONCE = 4096  # A million at once would take gigabytes in float64.


def rotary_table(config: PreTrainedConfig, head_dim: int, positions: int) -> Tensor:
    """[positions, head_dim]: cosines, then sines, of angles rounded to float32 as in transformers."""
    parameters: Any = config.rope_parameters
    if parameters["rope_type"] == "default":
        exponents = torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim
        frequencies, scale = 1.0 / parameters["rope_theta"] ** exponents, 1.0
    else:
        frequencies, scale = ROPE_INIT_FUNCTIONS[parameters["rope_type"]](config)
    table = torch.empty(positions, head_dim, dtype=torch.float32)
    for some in torch.arange(positions).split(_POSITIONS_AT_ONCE):
        angles = (some[:, None].float() * frequencies).double()
        table[some] = (torch.cat([angles.cos(), angles.sin()], dim=1) * scale).float()
    return table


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
