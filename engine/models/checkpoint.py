"""Finds a model's files, and reads and checks its weights."""

import json
import math
import time
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from huggingface_hub import snapshot_download, try_to_load_from_cache
from safetensors import SafetensorError, safe_open
from torch import Tensor

from logitd.engine.backends.quantization import Form, Quantized, Rows, as_floats
from logitd.engine.models.spec import Order
from logitd.engine.models.weight_record import BLOCK_ROWS, WeightRecord
from logitd.engine.progress import Progress
from logitd.errors import StartupError

_CLOCK_TICK = 0.02  # Seconds. File times advance at least this often.
_FLOATS = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float64}
_DTYPES = _FLOATS | {"F8_E4M3": torch.float8_e4m3fn, "I8": torch.int8, "U8": torch.uint8, "I32": torch.int32}


class CheckpointError(ValueError):
    """Weights that cannot be read, or that do not fit the model."""


class Unread(NamedTuple):
    """A tensor, of which any run of rows can be read alone. The rows of a stack are those of all its members."""

    shape: tuple[int, ...]
    read: Callable[[int, int], Rows]  # From the first row to before the second.


class Weights(Mapping[str, Rows]):
    """Tensors by name, from a source that may be able to read only some rows of one."""

    _names: Mapping[str, Any]  # With whatever a subclass needs to find each.

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def unread(self, name: str) -> Unread | None:
        """None if it can only be read whole."""
        return None

    def rows(self, name: str, order: tuple[int, ...]) -> Rows:
        return self[name][list(order)]


class Staged(dict[str, Rows]):
    """New weights, checked and in host memory. A mirrored call does not send them: each process asks for its rows."""


def unread(weights: Mapping[str, Rows], name: str) -> Unread | None:
    return weights.unread(name) if isinstance(weights, Weights) else None


def read_rows(weights: Mapping[str, Rows], name: str, order: Order) -> Rows:
    if order is None:
        return weights[name]
    return weights.rows(name, order) if isinstance(weights, Weights) else weights[name][list(order)]


def locate(model: str, revision: str | None, *, weights: bool) -> Path:
    if (folder := Path(model).expanduser()).is_dir():
        return folder
    patterns = [
        "*.json",
        "*.txt",
        "*.model",
        "*.jinja",
        *(["model*.safetensors", "adapter_model.safetensors"] if weights else []),
    ]
    try:
        snapshot = snapshot_download(
            model, revision=revision, allow_patterns=patterns, ignore_patterns=["onnx/*"], tqdm_class=Progress
        )
    except Exception as error:
        # Without the hub, the files that transformers once fetched will do, though they are not all of these.
        if isinstance(config := _cached_config(model, revision), str):
            return Path(config).parent
        raise StartupError(
            f"{model!r} is not a folder, and could not be fetched from the hub ({type(error).__name__}). "
            "Check the name, the network and, for a gated model, HF_TOKEN."
        ) from error
    return Path(snapshot)


def _cached_config(model: str, revision: str | None) -> object:
    with suppress(ValueError):  # Not a hub name.
        return try_to_load_from_cache(model, "config.json", revision=revision)
    return None


class Safetensors(Mapping[str, Tensor]):
    """A folder's tensors, read one at a time. Each is as it was when the files were opened, or raises."""

    def __init__(self, folder: Path, only: str | None = None) -> None:
        index = folder / "model.safetensors.index.json"
        try:
            if only:
                paths = [folder / only]
            elif (folder / "model.safetensors").exists():
                paths = [folder / "model.safetensors"]
            elif index.exists():
                paths = [folder / Path(name).name for name in {*json.loads(index.read_bytes())["weight_map"].values()}]
            else:
                paths = sorted(folder.glob("*.safetensors"))
            self._stamps = {path: _stamp(path) for path in paths}
            if any(abs(time.time() - path.stat().st_ctime) < _CLOCK_TICK for path in paths):
                time.sleep(_CLOCK_TICK)  # A write within the same tick would leave the stamp as it is.
            # A mapped file that shrinks would end the process.
            files: dict[Path, Any] = {path: safe_open(path, "pt", backend="pread") for path in paths}
            self._starts = {name: start for path in paths for name, start in _starts(path).items()}
        except (OSError, SafetensorError, ValueError, KeyError) as error:
            raise CheckpointError(f"a weight file cannot be read: {error}") from error
        if not files:
            raise CheckpointError("there are no .safetensors files")
        self._files = {name: (path, file) for path, file in files.items() for name in file.keys()}  # noqa: SIM118

    def header(self, name: str) -> tuple[str, tuple[Any, ...]]:
        """A tensor's type, as the file names it, and its shape."""
        part = self._files[name][1].get_slice(name)
        return part.get_dtype(), tuple(part.get_shape())

    def member(self, name: str, index: int) -> Tensor:
        """One along a tensor's first dimension."""
        shape = self.header(name)[1][1:]
        return self.rows(name, index * math.prod(shape[:-1]), (index + 1) * math.prod(shape[:-1])).view(shape)

    def rows(self, name: str, start: int, end: int) -> Tensor:
        """Some runs of its last dimension. To give a slice, safetensors would read all of the tensor."""
        kind, (*outer, width) = self.header(name)
        if kind not in _DTYPES or end > math.prod(outer):
            raise CheckpointError(f"{name} is {kind} of shape {(*outer, width)}, which does not fit the model")
        # torch's aligned allocations would fragment the heap, and leave hundreds of megabytes behind.
        rows = np.empty((end - start, width * _DTYPES[kind].itemsize), np.uint8)

        def read(_: object) -> Tensor:
            with self._files[name][0].open("rb") as file:
                file.seek(self._starts[name] + start * rows.shape[1])
                file.readinto(rows.data)  # If the file has shrunk, its stamp says so.
            return torch.from_numpy(rows).view(_DTYPES[kind])

        return self._read(name, read)

    def unread(self, name: str) -> Unread | None:
        kind, shape = self.header(name)
        return Unread(shape, partial(self.rows, name)) if kind in _FLOATS else None

    def __getitem__(self, name: str) -> Tensor:
        return self._read(name, lambda file: file.get_tensor(name))

    def _read(self, name: str, read: Callable[[Any], Tensor]) -> Tensor:
        path, file = self._files[name]
        try:
            tensor = read(file)
            if _stamp(path) == self._stamps[path]:
                return tensor
        except (OSError, SafetensorError) as error:
            raise CheckpointError(f"{path.name} cannot be read to its end: {error}") from error
        raise CheckpointError(f"{path.name} changed while it was read")

    def __contains__(self, name: object) -> bool:
        return name in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)


def _starts(path: Path) -> dict[str, int]:
    """Where each tensor's bytes start, in a file that safetensors has checked."""
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        header.pop("__metadata__", None)
        return {name: file.tell() + entry["data_offsets"][0] for name, entry in header.items()}


def _stamp(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


class Selection(Weights):
    """Some of a mapping's tensors, still unread. `names` gives each one's name in that mapping."""

    def __init__(self, weights: Mapping[str, Rows], names: dict[str, str]) -> None:
        self._weights, self._names = weights, names

    def __getitem__(self, name: str) -> Rows:
        tensor = self._weights[self._names[name]]
        is_float = isinstance(tensor, Tensor) and tensor.is_floating_point() and tensor.dtype.itemsize > 1
        if not (is_float or isinstance(tensor, Quantized)):
            raise CheckpointError(f"{name} is not a tensor of 16-bit or wider floats")
        return tensor

    def unread(self, name: str) -> Unread | None:
        return unread(self._weights, self._names[name])


class Checked(Selection):
    """Weights that match a model. Their names are checked at once, and each tensor as it is read to host memory."""

    def __init__(
        self,
        weights: Mapping[str, Rows],
        shapes: dict[str, tuple[int, ...]],
        forms: Mapping[str, Form],
        dtype: torch.dtype,
        on_read: Callable[[], object] = lambda: None,
    ) -> None:
        super().__init__(weights, {name: name for name in weights})
        self.record = WeightRecord()
        self._shapes, self._forms, self._dtype, self._on_read = shapes, forms, dtype, on_read
        if missing := shapes.keys() - self.keys():
            raise CheckpointError(f"{len(missing)} of the model's tensors are missing, such as {min(missing)}")
        # Some tools give every matrix a bias, of zeros where the model has none.
        unknown = [
            name for name in self.keys() - shapes.keys() if not (name.endswith(".bias") and _is_zero(weights[name]))
        ]
        if unknown:
            raise CheckpointError(f"{len(unknown)} tensors have no place in the model, such as {min(unknown)}")

    def __getitem__(self, name: str) -> Rows:
        tensor = super().__getitem__(name)
        self._check_shape(name, tuple(tensor.shape))
        return self._checked(name, tensor.detach().cpu() if isinstance(tensor, Tensor) else tensor, 0)

    def rows(self, name: str, order: tuple[int, ...]) -> Rows:
        """Some rows of a matrix. Only the blocks that hold them are read."""
        if (source := self.unread(name)) is None:
            return super().rows(name, order)
        self._check_shape(name, source.shape)
        blocks, places = np.divmod(order, BLOCK_ROWS)
        needed, numbers = np.unique(blocks, return_inverse=True)
        pieces = []
        for run in np.split(needed, np.flatnonzero(np.diff(needed) > 1) + 1):
            start, end = int(run[0]) * BLOCK_ROWS, min(int(run[-1] + 1) * BLOCK_ROWS, source.shape[0])
            pieces.append(self._checked(name, source.read(start, end), start))
        taken = numbers * BLOCK_ROWS + places
        return _joined(pieces)[slice(taken[0], taken[-1] + 1) if (np.diff(taken) == 1).all() else taken.tolist()]

    def _check_shape(self, name: str, shape: tuple[int, ...]) -> None:
        if shape != self._shapes[name]:
            raise CheckpointError(f"{name} has shape {shape}, where the model needs {self._shapes[name]}")

    def _checked(self, name: str, tensor: Rows, first_row: int) -> Rows:
        if (form := self._forms.get(name)) and not (isinstance(tensor, Quantized) and tensor.form is form):
            raise CheckpointError(f"{name} is served as {form.name}, so it must come quantised in the same way")
        if isinstance(tensor, Tensor) and not torch.stack(tensor.aminmax()).to(self._dtype).isfinite().all():
            kind = str(self._dtype).removeprefix("torch.")
            raise CheckpointError(f"{name} holds NaN, infinity or a value too large for {kind}")
        if name not in self.record:  # Some tensors fill two matrices.
            self._on_read()
        self.record.add(name, tensor, self._shapes[name], first_row)
        return tensor


def _joined(pieces: list[Any]) -> Rows:
    first: Rows = pieces[0]
    if len(pieces) == 1:
        return first
    if isinstance(first, Tensor):
        return torch.cat(pieces)
    parts = {name: torch.cat([getattr(piece, name) for piece in pieces]) for name in ("codes", "scales", "zeros")}
    return Quantized(first.form, first.depth, **parts)


def _is_zero(tensor: Rows) -> bool:
    return not as_floats(tensor).any()


class RandomWeights(Mapping[str, Tensor]):
    """The same small random values on every start, for benchmarks."""

    def __init__(self, shapes: dict[str, tuple[int, ...]], device: torch.device, dtype: torch.dtype) -> None:
        self._shapes, self._device, self._dtype = shapes, device, dtype

    def __getitem__(self, name: str) -> Tensor:
        tensor = torch.empty(self._shapes[name], device=self._device, dtype=self._dtype)
        if tensor.ndim == 1 and not name.endswith("bias"):
            return tensor.fill_(1)
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
        return tensor.uniform_(-0.035, 0.035, generator=generator)

    def __contains__(self, name: object) -> bool:
        return name in self._shapes

    def __iter__(self) -> Iterator[str]:
        return iter(self._shapes)

    def __len__(self) -> int:
        return len(self._shapes)
