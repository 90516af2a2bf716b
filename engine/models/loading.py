"""Builds a model from its files, and checks replacement weights."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig

from logitd.engine.backends.base import Backend
from logitd.engine.config import EngineConfig
from logitd.engine.models.checkpoint import Checked, CheckpointError, RandomWeights, Safetensors
from logitd.engine.models.decoder import Decoder
from logitd.engine.models.families import MULTIMODAL
from logitd.engine.models.naming import has_own_head, in_spec_names
from logitd.engine.models.spec import Spec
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
    if config.model_type not in MULTIMODAL:
        return config
    text = config.text_config
    text.dtype = config.dtype or text.dtype
    text.quantization_config = getattr(config, "quantization_config", None) or getattr(
        text, "quantization_config", None
    )
    text.tie_word_embeddings = config.tie_word_embeddings or getattr(text, "tie_word_embeddings", False)
    return text


def weight_dtype(settings: EngineConfig, config: Any) -> torch.dtype:
    dtype: torch.dtype = config.dtype if settings.dtype == "auto" else getattr(torch, settings.dtype)
    if dtype in (torch.bfloat16, torch.float16):
        return dtype
    if settings.quantization and settings.dtype == "float32":
        raise StartupError("--dtype float32 is reference precision, which --quantization would undo. Give one of them.")
    return torch.bfloat16 if settings.quantization else torch.float32


def load_model(
    settings: EngineConfig, spec: Spec, folder: Path, backend: Backend, max_rows: int
) -> tuple[Decoder, WeightRecord]:
    limit = spec.max_positions
    if (settings.max_model_len or 0) > limit:
        raise StartupError(f"--max-model-len is beyond the {limit} positions that this model can serve. Lower it.")
    try:
        files = None if settings.load_format == "dummy" else Safetensors(folder)
        if files and spec.head.tied_to and has_own_head(files, spec):  # transformers follows the files too.
            spec = replace(spec, head=replace(spec.head, tied_to=None))
        model = Decoder(spec, backend, max_model_len=settings.max_model_len or limit, max_rows=max_rows)
        shapes = model.parameters.shapes
        if files is None:
            model.parameters.load(RandomWeights(shapes, backend.device, backend.dtype))
            return model, WeightRecord()
        with Progress(desc="Loading weights", total=len(shapes), unit=" tensors") as progress:
            checked = Checked(in_spec_names(files, spec), shapes, backend.dtype, progress.update)
            model.parameters.load(checked)
    except CheckpointError as error:
        raise StartupError(f"{settings.model} cannot be loaded: {error}.") from error
    return model, checked.record


def check_room(name: str, spec: Spec, backend: Backend) -> None:
    """Host memory is taken only as it is filled, so without this the system would end the process half way."""
    needed = spec.weight_count * (1 if backend.quantization else backend.dtype.itemsize)
    if needed > (free := backend.free_memory()):
        advice = "--dtype bfloat16" if backend.dtype == torch.float32 else "--quantization int8"
        advice = "choose a smaller model" if backend.quantization else f"halve that with {advice}"
        raise StartupError(
            f"{name} needs {needed / 2**30:.1f} GiB for its weights alone, and the {backend.device.type} device has "
            f"{free / 2**30:.1f} GiB free. Free some memory, or {advice}."
        )


def stage_update(
    model: Decoder, source: str | Path | Mapping[str, Tensor], dtype: torch.dtype
) -> tuple[dict[str, Tensor], WeightRecord]:
    """Check new weights and bring them to host memory, so that loading cannot stop half way."""
    param = "weights" if isinstance(source, Mapping) else "weight_dir"
    try:
        weights = source if isinstance(source, Mapping) else Safetensors(Path(source))
        with torch.device("cpu"):  # This is the caller's thread, which may have another default.
            checked = Checked(in_spec_names(weights, model.spec), shapes := model.parameters.shapes, dtype)
            # A trainer may go on changing its own tensors.
            staged = {name: checked[name].to("cpu", copy=weights is source) for name in shapes}
    except CheckpointError as error:
        raise InvalidRequestError(f"{param} was not loaded: {error}.", param) from error
    return staged, checked.record
