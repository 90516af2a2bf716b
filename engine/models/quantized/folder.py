"""A folder's weights, with each quantised matrix's tensors joined under its plain name."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from logitd.engine.backends.quantization import Form, Rows
from logitd.engine.models.checkpoint import CheckpointError, Safetensors, Unread, Weights
from logitd.engine.models.quantized.formats import Settings, entries

# Activations and the cache are not quantised, so their scales are not needed.
_UNUSED = re.compile(r"\.((input|output|activation|q|k|v|kv|prob)_(scale|zero_point)|input_scale_ub)$")


class FolderWeights(Weights):
    def __init__(self, folder: Path) -> None:
        self._files = Safetensors(folder)
        settings = _settings(folder / "config.json")
        with _blaming("quantization_config"):
            self._quantized = {entry.name: entry for entry in entries(self._files, settings)} if settings else {}
        joined = {source for entry in self._quantized.values() for source in entry.sources}
        plain = [name for name in self._files if name not in joined and not (settings and _UNUSED.search(name))]
        self._names = dict.fromkeys([*plain, *self._quantized])

    def forms(self) -> dict[str, Form | None]:
        """Of the quantised matrices. No codes are read."""
        forms = {}
        for name, entry in self._quantized.items():
            with _blaming(name):
                forms[name] = entry.describe().form
        return forms

    def __getitem__(self, name: str) -> Rows:
        if name not in self._quantized:
            return self._files[name]
        with _blaming(name):
            coded = self._quantized[name].describe()
            return coded.read(0, coded.shape[0])

    def unread(self, name: str) -> Unread | None:
        if name not in self._quantized:
            return self._files.unread(name)
        with _blaming(name):
            coded = self._quantized[name].describe()
        return Unread(coded.shape, lambda start, end: _blaming(name)(coded.read)(start, end))


def _settings(path: Path) -> Settings:
    with _blaming(path.name):
        config = json.loads(path.read_bytes()) if path.exists() else {}
        return config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config") or {}


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    """Files that do not fit their format can fail at any step of unpacking."""
    try:
        yield
    except CheckpointError:
        raise
    except KeyError as error:
        raise CheckpointError(f"{name} cannot be read without {error.args[0]}") from error
    except (AttributeError, IndexError, OSError, RuntimeError, TypeError, ValueError) as error:
        raise CheckpointError(f"{name} cannot be read: {error}") from error
