"""Finds a model's files, and reads and checks its weights."""

import json
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from hashlib import blake2b
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from safetensors import SafetensorError, safe_open
from torch import Tensor

from logitd.engine.progress import Progress
from logitd.errors import StartupError


class CheckpointError(ValueError):
    """Weights that cannot be read, or that do not fit the model."""


def locate(model: str, revision: str | None, *, weights: bool) -> Path:
    if (folder := Path(model).expanduser()).is_dir():
        return folder
    patterns = ["*.json", "*.txt", "*.model", "*.jinja", *(["model*.safetensors"] if weights else [])]
    try:
        snapshot = snapshot_download(
            model, revision=revision, allow_patterns=patterns, ignore_patterns=["onnx/*"], tqdm_class=Progress
        )
    except Exception as error:
        raise StartupError(
            f"{model!r} is not a folder, and could not be fetched from the hub ({type(error).__name__}). "
            "Check the name, the network and, for a gated model, HF_TOKEN."
        ) from error
    return Path(snapshot)


def sample_of_files(folder: Path) -> str:
    """A digest that tells checkpoints apart wherever they lie, from pieces of each file since the whole is slow."""
    digest = blake2b((folder / "config.json").read_bytes(), digest_size=16)
    for path in sorted(folder.glob("*.safetensors")):
        with path.open("rb", buffering=0) as file:
            for piece in range(512):
                file.seek(path.stat().st_size * piece // 512)
                digest.update(file.read(256))
    return digest.hexdigest()


class Safetensors(Mapping[str, Tensor]):
    """A folder's tensors, read one at a time."""

    def __init__(self, folder: Path) -> None:
        index = folder / "model.safetensors.index.json"
        try:
            if (folder / "model.safetensors").exists():
                paths = [folder / "model.safetensors"]
            elif index.exists():
                paths = [folder / Path(name).name for name in {*json.loads(index.read_bytes())["weight_map"].values()}]
            else:
                paths = sorted(folder.glob("*.safetensors"))
            files: list[Any] = [safe_open(path, "pt") for path in paths]
        except (OSError, SafetensorError, ValueError, KeyError) as error:
            raise CheckpointError(f"a weight file cannot be read: {error}") from error
        if not files:
            raise CheckpointError("there are no .safetensors files")
        self._files = {name: file for file in files for name in file.keys()}  # noqa: SIM118

    def __getitem__(self, name: str) -> Tensor:
        tensor: Tensor = self._files[name].get_tensor(name)
        return tensor

    def __contains__(self, name: object) -> bool:
        return name in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)


class Selection(Mapping[str, Tensor]):
    """Some of a mapping's tensors, still unread. `names` gives each one's name in that mapping."""

    def __init__(self, weights: Mapping[str, Tensor], names: dict[str, str]) -> None:
        self._weights, self._names = weights, names

    def __getitem__(self, name: str) -> Tensor:
        tensor = self._weights[self._names[name]]
        if not (isinstance(tensor, Tensor) and tensor.is_floating_point() and tensor.dtype.itemsize > 1):
            raise CheckpointError(f"{name} is not a tensor of 16-bit or wider floats")
        return tensor

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def without_constants(weights: Mapping[str, Tensor]) -> Selection:
    """Old checkpoints hold causal masks and rotary frequencies."""
    constants = (".attn.bias", ".attention.bias", ".masked_bias", ".inv_freq")
    return Selection(weights, {name: name for name in weights if not name.endswith(constants)})


def has_own_head(weights: Mapping[str, Tensor], head: str, embedding: str) -> bool:
    return head in weights and embedding in weights and not torch.equal(weights[head], weights[embedding])


def without_tied_head(
    weights: Mapping[str, Tensor], needed: Collection[str], head: str, embedding: str
) -> Mapping[str, Tensor]:
    """A tied model's checkpoint may hold its one matrix as the embedding, as the head or as both."""
    if head in needed or head not in weights or has_own_head(weights, head, embedding):
        return weights
    return Selection(weights, {name: name for name in weights if name != head} | {embedding: head})


class Checked(Selection):
    """Weights that match a model: their names are checked at once, and each shape as it is read."""

    def __init__(
        self, weights: Mapping[str, Tensor], shapes: dict[str, tuple[int, ...]], on_read: Callable[[], object]
    ) -> None:
        super().__init__(weights, {name: name for name in weights})
        self._shapes, self._on_read = shapes, on_read
        if missing := shapes.keys() - self._names:
            raise CheckpointError(f"{len(missing)} of the model's tensors are missing, such as {min(missing)}")
        if unknown := self._names - shapes.keys():
            raise CheckpointError(f"{len(unknown)} tensors have no place in the model, such as {min(unknown)}")

    def __getitem__(self, name: str) -> Tensor:
        tensor, shape = super().__getitem__(name), self._shapes[name]
        if tensor.shape != shape:
            raise CheckpointError(f"{name} has shape {tuple(tensor.shape)}, where the model needs {shape}")
        self._on_read()
        return tensor.detach()


class RandomWeights(Mapping[str, Tensor]):
    """The same small random values on every start, for benchmarks."""

    def __init__(self, shapes: dict[str, tuple[int, ...]], device: torch.device, dtype: torch.dtype) -> None:
        self._shapes, self._device, self._dtype = shapes, device, dtype

    def __getitem__(self, name: str) -> Tensor:
        tensor = torch.empty(self._shapes[name], device=self._device, dtype=self._dtype)
        if tensor.ndim == 1 and name.endswith("weight"):
            return tensor.fill_(1)
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
        return tensor.uniform_(-0.035, 0.035, generator=generator)

    def __iter__(self) -> Iterator[str]:
        return iter(self._shapes)

    def __len__(self) -> int:
        return len(self._shapes)
