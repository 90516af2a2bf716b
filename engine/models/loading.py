"""Builds a model from its files, and checks replacement weights."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig

from logitd.engine.backends.base import Backend
from logitd.engine.backends.quantization import as_floats
from logitd.engine.config import EngineConfig
from logitd.engine.models.checkpoint import Checked, CheckpointError, RandomWeights, Staged
from logitd.engine.models.decoder import Decoder
from logitd.engine.models.families import MULTIMODAL
from logitd.engine.models.group import ALONE, Group
from logitd.engine.models.naming import has_own_head, in_spec_names, spec_name
from logitd.engine.models.quantized.folder import FolderWeights
from logitd.engine.models.spec import Matrix, Spec
from logitd.engine.models.splitting import split
from logitd.engine.models.weight_record import WeightRecord
from logitd.engine.progress import Progress
from logitd.errors import InvalidRequestError, StartupError

logger = logging.getLogger(__name__)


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
    published_small = settings.dtype == "auto" and getattr(config, "quantization_config", None)
    return torch.bfloat16 if settings.quantization or published_small else torch.float32


def load_model(
    settings: EngineConfig, spec: Spec, folder: Path, backend: Backend, max_rows: int, group: Group = ALONE
) -> tuple[Decoder, WeightRecord]:
    limit = spec.max_positions
    if (settings.max_model_len or 0) > limit:
        raise StartupError(f"--max-model-len is beyond the {limit} positions that this model can serve. Lower it.")
    try:
        files = None if settings.load_format == "dummy" else FolderWeights(folder)
        if files and spec.head.tied_to and has_own_head(files, spec):  # transformers follows the files too.
            spec = replace(spec, head=replace(spec.head, tied_to=None))
        if files:
            spec = _with_forms(spec, files, backend.dtype)
        spec = split(spec, group.rank, group.size)
        _check_room(settings.model, spec, backend, group)
        model = Decoder(spec, backend, max_model_len=settings.max_model_len or limit, max_rows=max_rows, group=group)
        shapes = model.parameters.shapes
        if files is None:
            model.parameters.load(RandomWeights(shapes, backend.device, backend.dtype))
            return model, WeightRecord()
        with Progress(desc="Loading weights", total=len(shapes), unit=" tensors") as progress:
            checked = Checked(in_spec_names(files, spec), shapes, spec.forms, backend.dtype, progress.update)
            model.parameters.load(checked)
        for rank, record in enumerate(group.collect(checked.record)):
            if rank and (name := checked.record.join(record)):
                raise CheckpointError(f"processes 0 and {rank} have different values for {name}")
    except CheckpointError as error:
        raise StartupError(f"{settings.model} cannot be loaded: {error}.") from error
    return model, checked.record


def _with_forms(spec: Spec, files: FolderWeights, dtype: torch.dtype) -> Spec:
    """In float32, quantised matrices are expanded as they load."""
    forms = {spec_name(name, spec): form for name, form in files.forms().items()}
    for matrix in spec.all(Matrix):
        if turned := [part.name for part in matrix.parts if part.transposed and f"{part.name}.weight" in forms]:
            raise CheckpointError(f"{turned[0]} is a Conv1D layer, and those cannot be read quantised")
    if expanded := [name for name, form in forms.items() if form is None]:
        logger.warning("%d matrices, such as %s, have a layout that is served at 16 bits", len(expanded), expanded[0])
    return replace(spec, forms={name: form for name, form in forms.items() if form and dtype != torch.float32})


def _check_room(name: str, spec: Spec, backend: Backend, group: Group) -> None:
    """Host memory is taken only as it is filled, so without this the system would end the process half way."""
    needed = 0.0
    for matrix in spec.all(Matrix):
        form = spec.form(matrix) or backend.quantization
        bits = form.bits + 16 / form.group if form else backend.dtype.itemsize * 8
        needed += 0 if matrix.tied_to else matrix.rows * matrix.inputs * bits / 8
    if needed > (free := min(group.exchange(backend.free_memory()))):
        advice = "--dtype bfloat16" if backend.dtype == torch.float32 else "--quantization int8"
        advice = "choose a smaller model" if backend.quantization or spec.forms else f"halve that with {advice}"
        advice += ", or raise --tensor-parallel-size" if backend.device.type == "cuda" else ""
        what = "its weights" if group.size == 1 else "each share of its weights"
        raise StartupError(
            f"{name} needs {needed / 2**30:.1f} GiB for {what} alone, and the {backend.device.type} device has "
            f"{free / 2**30:.1f} GiB free. Free some memory, or {advice}."
        )


def stage_update(
    model: Decoder, source: str | Path | Mapping[str, Tensor], dtype: torch.dtype, *, subset: bool, copy: bool
) -> tuple[Staged, WeightRecord]:
    """Check new weights and bring them to host memory, so that loading cannot stop half way."""
    param = "weights" if isinstance(source, Mapping) else "weight_dir"
    try:
        weights = source if isinstance(source, Mapping) else FolderWeights(Path(source))
        with torch.device("cpu"):  # This is the caller's thread, which may have another default.
            shapes, spec = model.parameters.shapes, model.spec
            named = in_spec_names(weights, spec)
            if any(".lora_" in name for name in named):
                raise CheckpointError("it holds an adapter's tensors; load the adapter, or give the PEFT model itself")
            if not named:
                raise CheckpointError("there are no tensors")
            if subset:
                shapes = {name: shape for name, shape in shapes.items() if name in named}
            checked = Checked(named, shapes, spec.forms, dtype)
            copy = copy and weights is source  # A trainer may go on changing its own tensors.
            staged = {name: as_floats(checked[name]).clone() if copy else checked[name] for name in shapes}
    except CheckpointError as error:
        raise InvalidRequestError(f"the weights were not loaded: {error}.", param) from error
    return Staged(staged), checked.record
