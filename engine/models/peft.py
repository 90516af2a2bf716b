"""Reads LoRA adapters as PEFT saves and holds them, and checks them against a model."""

import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from xxhash import xxh3_128

from logitd.engine.models.checkpoint import CheckpointError, Safetensors
from logitd.engine.models.naming import spec_name
from logitd.engine.models.spec import Matrix, Part, Spec
from logitd.errors import InvalidRequestError

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"

_TENSOR = re.compile(r"(?:base_model\.model\.)?(?P<module>.+)\.(?P<role>lora_A|lora_B|base_layer)\.(weight|bias)")
# Options that are read below, or that only say how the adapter was trained or which tensors it has.
_UNDERSTOOD = frozenset(
    {
        *("r", "rank_pattern", "lora_alpha", "alpha_pattern", "use_rslora"),
        *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "fan_in_fan_out"),
        *("base_model_name_or_path", "revision", "auto_mapping", "peft_version", "inference_mode", "runtime_config"),
        *("lora_dropout", "eva_config", "megatron_core", "qalora_group_size", "ensure_weight_tying"),
    }
)
# Any other option must be off, or have one of these values. The other ways to start an adapter change its base too.
_ALLOWED: dict[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM",),
    "bias": ("none",),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),
}


class PeftTensors(NamedTuple):
    """An adapter as PEFT would save it."""

    config: Mapping[str, Any]
    tensors: Mapping[str, Tensor]


AdapterSource = Path | PeftTensors


class Pair(NamedTuple):
    """One module's output gains scale * x @ down.T @ up.T."""

    down: NDArray[np.float32]  # [rank, inputs]
    up: NDArray[np.float32]  # [outputs, rank]
    scale: float


class StagedAdapter(NamedTuple):
    pairs: dict[str, Pair]  # By the name of a `Part`.
    digest: str
    base: str  # The model that its config names, if any.


def is_peft_model(source: object) -> bool:
    return isinstance(source, torch.nn.Module) and bool(getattr(source, "peft_config", None))


def tensors_of(model: Any) -> PeftTensors:
    """The active adapter of a PEFT model, or of a transformers model that has adapters."""
    from peft import get_peft_model_state_dict  # Whoever has such a model has this package.

    active = model.active_adapters() if callable(model.active_adapters) else model.active_adapters
    if len(active) != 1:
        raise InvalidRequestError(f"the model has {len(active)} active adapters, and a name stands for one", "adapter")
    tensors = get_peft_model_state_dict(model, adapter_name=active[0], save_embedding_layers=False)
    return PeftTensors(json.loads(json.dumps(model.peft_config[active[0]].to_dict(), default=sorted)), tensors)


def base_weights_of(model: Any) -> dict[str, Tensor]:
    """All of a PEFT model but its adapters."""
    weights = {name: tensor for name, tensor in model.state_dict().items() if ".lora_" not in name}
    return {name.removeprefix("base_model.model.").replace(".base_layer.", "."): weights[name] for name in weights}


def read_adapter_config(folder: Path) -> dict[str, Any]:
    try:
        config = json.loads((folder / CONFIG_FILE).read_bytes())
    except FileNotFoundError:
        raise CheckpointError(f"there is no {CONFIG_FILE}") from None
    except (OSError, ValueError) as error:
        raise CheckpointError(f"{CONFIG_FILE} cannot be read: {error}") from error
    if not isinstance(config, dict):
        raise CheckpointError(f"{CONFIG_FILE} is not a JSON object")
    return config


def stage_adapter(source: AdapterSource, spec: Spec) -> StagedAdapter:
    """Check an adapter and copy it to host memory, so that loading cannot stop half way."""
    config = read_adapter_config(source) if isinstance(source, Path) else source.config
    _check_options(config)
    tensors = Safetensors(source, WEIGHTS_FILE) if isinstance(source, Path) else source.tensors
    parts, pairs, digest = _adaptable_parts(spec), {}, xxh3_128()
    base = str(config.get("base_model_name_or_path") or "")
    about_base = f"; it was trained on {base:.200}" if base else ""
    for module, names in sorted(_by_module(tensors).items()):
        name = spec_name(f"{module}.weight", spec).removesuffix(".weight")
        if name not in parts:
            raise CheckpointError(f"{module} is not a linear module of this model that can take an adapter{about_base}")
        if not _is_targeted(config.get("target_modules"), module):
            raise CheckpointError(f"it has tensors for {module}, which its target_modules leave out")
        if name in pairs:
            raise CheckpointError(f"{name} has two pairs of tensors")
        down, up = (_values(names[role], tensors[names[role]]) for role in ("lora_A", "lora_B"))
        rank, part = len(down), parts[name]
        if not rank or down.shape != (rank, part.inputs) or up.shape != (part.outputs, rank):
            raise CheckpointError(
                f"{module} has factors of shapes {down.shape} and {up.shape}, "
                f"where the model needs (r, {part.inputs}) and ({part.outputs}, r){about_base}"
            )
        pair = pairs[name] = Pair(down, up, _scale(config, module, rank))
        for piece in (repr((name, rank, pair.scale)).encode(), down.data, up.data):
            digest.update(piece)
    if not pairs:
        raise CheckpointError("there are no LoRA tensors")
    return StagedAdapter(pairs, digest.hexdigest(), base)


def _check_options(config: Mapping[str, Any]) -> None:
    for option, value in config.items():
        if value and option not in _UNDERSTOOD and value not in _ALLOWED.get(option, ()):
            raise CheckpointError(
                f"its option {option:.60}, which is {value!r:.80}, is not supported; "
                "merge the adapter into its base with PEFT, and load that"
            )


def _is_targeted(targets: object, module: str) -> bool:
    """PEFT would leave any other module's tensors out, so they mean that the two files do not belong together."""
    try:
        if isinstance(targets, str):
            return targets == "all-linear" or bool(re.fullmatch(targets, module))
    except re.error as error:
        raise CheckpointError(f"its target_modules cannot be read: {error}") from error
    return not isinstance(targets, list) or any(f".{module}".endswith(f".{target}") for target in targets)


def _adaptable_parts(spec: Spec) -> dict[str, Part]:
    """Not the tables, which no product reads, nor stacks of matrices, such as experts."""
    tables = (spec.embedding, spec.positions, spec.layer_embeddings and spec.layer_embeddings.table)
    plain = [matrix for matrix in spec.all(Matrix) if not (matrix.is_stack or matrix.recast)]
    return {part.name: part for matrix in plain if matrix not in tables for part in matrix.parts}


def _by_module(tensors: Mapping[str, Tensor]) -> dict[str, dict[str, str]]:
    """The names of each module's two factors. Beside an adapted head, PEFT also saves frozen tensors of the base."""
    modules: dict[str, dict[str, str]] = {}
    for name in tensors:
        if not (found := _TENSOR.fullmatch(name)) or (found["role"] != "base_layer" and name.endswith("bias")):
            raise CheckpointError(f"{name:.200} is not the lora_A or lora_B of a linear module")
        modules.setdefault(found["module"], {})[found["role"]] = name
    for module, names in modules.items():
        if missing := {"lora_A", "lora_B"} - names.keys():
            raise CheckpointError(f"{module:.200} lacks its {min(missing)}")
    return modules


def _values(name: str, tensor: Tensor) -> NDArray[np.float32]:
    if tensor.ndim != 2 or not tensor.is_floating_point():
        raise CheckpointError(f"{name} is not a matrix of floats")
    values = tensor.detach().to("cpu", torch.float32, copy=True).contiguous().numpy()
    if not np.isfinite(values).all():
        raise CheckpointError(f"{name} holds NaN or infinity")
    return values


def _scale(config: Mapping[str, Any], module: str, rank: int) -> float:
    if (listed := _setting(config, "r", "rank_pattern", module)) not in (None, rank):
        raise CheckpointError(f"{module} has rank {rank}, where the config says {listed!r:.40}")
    alpha = _setting(config, "lora_alpha", "alpha_pattern", module)
    if isinstance(alpha, bool) or not isinstance(alpha, int | float) or not abs(alpha) < 1e30:
        raise CheckpointError(f"its lora_alpha must be a number, and is {alpha!r:.40}")
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)


def _setting(config: Mapping[str, Any], option: str, exceptions: str, module: str) -> object:
    """As in PEFT, the first pattern that matches the end of a module's name wins."""
    try:
        for pattern, value in (config.get(exceptions) or {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                return value
    except (AttributeError, re.error) as error:
        raise CheckpointError(f"its {exceptions} cannot be read: {error}") from error
    return config.get(option)
