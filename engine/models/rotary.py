"""Rotary position tables, and the longest context that a model can serve."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from logitd.engine.models.settings import Settings, UnsupportedError
from logitd.engine.models.spec import QueryGrowth, Rope

_POSITIONS_AT_ONCE = 4096  # A million at once would take gigabytes in float64.


class _ExactPowers(TorchFunctionMode):
    """torch's float32 powers differ between processors in the last bit. Rounded from float64, they do not."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function.__name__ == "__rpow__":
            return function(args[0].double(), float(np.float32(args[1]))).to(args[0].dtype)
        return function(*args, **kwargs or {})


def read_rope(config: Settings, dim: int, layer: int, *, partial: bool) -> Rope:
    """That of one layer, whose heads have this size. `partial` says whether the family may turn only some of it."""
    parameters, layer_type = config.rope_parameters, None
    if "rope_type" not in parameters:
        parameters = parameters[layer_type := config.layer_types[layer]]
    kind, share = parameters["rope_type"], parameters.get("partial_rotary_factor", 1.0)
    if kind != "default" and kind not in ROPE_INIT_FUNCTIONS:
        raise UnsupportedError(
            f"transformers does not know its RoPE type, {kind}. Use the model's original config.json"
        )
    if share != 1 and not partial and kind != "proportional":  # That one gives the rest a frequency of 0.
        raise UnsupportedError(f"its config sets partial_rotary_factor to {share}, which is not understood")
    with _ExactPowers():
        if kind == "default":
            exponents = torch.arange(0, turned := int(dim * share), 2, dtype=torch.float32) / turned
            frequencies, scale = 1.0 / parameters["rope_theta"] ** exponents, 1.0
        else:
            frequencies, scale = ROPE_INIT_FUNCTIONS[kind](config.original, layer_type=layer_type)
    if 2 * len(frequencies) > dim:
        raise UnsupportedError(f"its RoPE turns {2 * len(frequencies)} values of a head that has {dim}")
    return Rope(tuple(frequencies.tolist()), scale)


def query_scales(growth: QueryGrowth, positions: int) -> Tensor:
    steps = [1 + growth.rate * math.log(1 + step) for step in range(positions // growth.period + 1)]
    return torch.tensor(steps, dtype=torch.float32)[torch.arange(positions) // growth.period]


def rotary_table(rope: Rope, positions: int) -> Tensor:
    """[positions, turned]: cosines, then sines, of angles rounded to float32 as in transformers."""
    frequencies, scale = torch.tensor(rope.frequencies, dtype=torch.float32), rope.scale
    table = torch.empty(positions, 2 * len(frequencies), dtype=torch.float32)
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


def context_limit(config: Settings) -> int:
    """Dynamic and LongRoPE scaling change all angles once a sequence passes a length, so they stop short of it."""
    limit: int = config.max_position_embeddings
    parameters = getattr(config, "rope_parameters", None) or {}
    parameters = parameters.get("full_attention") or parameters
    original = parameters.get("original_max_position_embeddings", limit)
    if parameters.get("rope_type") == "longrope":
        return int(original)
    if parameters.get("rope_type") == "yarn":
        return max(limit, int(original * (parameters.get("factor") or 1)))
    return limit
