"""Builds a model from its files, and checks replacement weights."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig

from logitd.engine.backends.base import Backend
from logitd.engine.config import EngineConfig
from logitd.engine.models.architectures import model_class
from logitd.engine.models.base import FEWEST_ROWS, Model
from logitd.engine.models.checkpoint import Checked, CheckpointError, RandomWeights, Safetensors, has_own_head
from logitd.engine.models.rotary import context_limit
from logitd.engine.models.weight_record import WeightRecord
from logitd.engine.progress import Progress
from logitd.errors import InvalidRequestError, StartupError


def read_config(folder: Path, name: str) -> Any:
    if not (folder / "config.json").is_file():
        raise StartupError(f"{name} has no config.json. Give a model in the transformers format.")
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        reason = " ".join(str(error).split())[:200]
        raise StartupError(
            f"The config.json of {name} cannot be read, and remote code is never run: {reason}"
        ) from error
    if config.model_type == "gemma3":  # Served for its text.
        config.text_config.dtype = config.dtype
        config.text_config.quantization_config = getattr(config, "quantization_config", None)
        return config.text_config
    return config


def weight_dtype(settings: EngineConfig, config: Any) -> torch.dtype:
    dtype: torch.dtype = config.dtype if settings.dtype == "auto" else getattr(torch, settings.dtype)
    if dtype in (torch.bfloat16, torch.float16):
        return dtype
    if settings.quantization and settings.dtype == "float32":
        raise StartupError("--dtype float32 is reference precision, which --quantization would undo. Give one of them.")
    return torch.bfloat16 if settings.quantization else torch.float32


def load_model(
    settings: EngineConfig, config: Any, folder: Path, backend: Backend, max_rows: int
) -> tuple[Model, WeightRecord]:
    kind = model_class(config, settings.model)
    limit = context_limit(config)
    if (settings.max_model_len or 0) > limit:
        raise StartupError(f"--max-model-len is beyond the {limit} positions that this model can serve. Lower it.")
    try:
        files = None if settings.load_format == "dummy" else Safetensors(folder)
        # Fine-tuning can give a model its own head and leave the config tied. transformers follows the files too.
        if files and config.tie_word_embeddings:
            config.tie_word_embeddings = not has_own_head(files, "lm_head.weight", "model.embed_tokens.weight")
        model = kind(
            config, backend, max_model_len=settings.max_model_len or limit, max_rows=max(max_rows, FEWEST_ROWS)
        )
        if files is None:
            model.load(RandomWeights(model.shapes, backend.device, backend.dtype))
            return model, WeightRecord()
        with Progress(desc="Loading weights", total=len(model.shapes), unit=" tensors") as progress:
            model.load(checked := Checked(model.adapt(files), model.shapes, backend.dtype, progress.update))
    except CheckpointError as error:
        raise StartupError(f"{settings.model} cannot be loaded: {error}.") from error
    return model, checked.record


def stage_update(
    model: Model, source: str | Path | Mapping[str, Tensor], dtype: torch.dtype
) -> tuple[dict[str, Tensor], WeightRecord]:
    """Check new weights and bring them to host memory, so that loading cannot stop half way."""
    param = "weights" if isinstance(source, Mapping) else "weight_dir"
    try:
        weights = source if isinstance(source, Mapping) else Safetensors(Path(source))
        with torch.device("cpu"):  # This is the caller's thread, which may have another default.
            checked = Checked(model.adapt(weights), model.shapes, dtype)
            # A trainer may go on changing its own tensors.
            staged = {name: checked[name].to("cpu", copy=weights is source) for name in model.shapes}
    except CheckpointError as error:
        raise InvalidRequestError(f"{param} was not loaded: {error}.", param) from error
    return staged, checked.record
