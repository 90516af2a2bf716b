"""The adapters that are being served: their names, their versions, and when their memory can go."""

import logging
from collections.abc import Collection
from hashlib import blake2b
from itertools import count
from pathlib import PurePath

import torch

from logitd.engine.models.checkpoint import CheckpointError
from logitd.engine.models.peft import AdapterSource, StagedAdapter, stage_adapter
from logitd.engine.runner import Runner
from logitd.engine.updates import Adapter, WeightsId
from logitd.errors import InvalidRequestError, UnavailableError

logger = logging.getLogger(__name__)


class ServedAdapters:
    """An adapter never changes once loaded. One that is replaced or unloaded stays until its requests have ended."""

    def __init__(self, runner: Runner, base: WeightsId, base_name: str) -> None:
        self.by_name: dict[str, Adapter] = {}  # Replaced and never edited, so that any thread may read it.
        self.retired: list[Adapter] = []
        self._runner, self._base, self._base_name = runner, base, base_name
        self._serials = count(1)

    def stage(self, source: AdapterSource, subject: str) -> StagedAdapter:
        """Read and check an adapter. Unlike the rest, this may run on any thread."""
        try:
            staged = stage_adapter(source, self._runner.model.spec)
        except CheckpointError as error:
            raise InvalidRequestError(f"{subject} was not loaded: {error}.", "lora_path") from error
        # Only a warning, since one model has many names: on the hub, and in each folder that holds it.
        if staged.base and PurePath(staged.base).name != PurePath(self._base_name).name:
            logger.warning("an adapter was trained on %.200r, and is served on %r", staged.base, self._base_name)
        return staged

    def load(self, name: str, staged: StagedAdapter, version: int | None = None) -> WeightsId:
        taken = {adapter.index for adapter in self._all()}
        index = next(index for index in count(1) if index not in taken)
        try:
            self._runner.load_adapter(index, staged.pairs)
        except (MemoryError, torch.OutOfMemoryError):
            self._runner.abandon_adapter(index)
            raise UnavailableError("the device has too little free memory for this adapter; unload others") from None
        if earlier := self.by_name.get(name):
            self.retired.append(earlier)
        if version is None:
            version = earlier.weights.version + 1 if earlier else 0
        adapter = Adapter(index, next(self._serials), staged.digest, self._weights(staged.digest, version))
        self.by_name = self.by_name | {name: adapter}
        return adapter.weights

    def unload(self, name: str) -> None:
        self.retired += [adapter for own, adapter in self.by_name.items() if own == name]
        self.by_name = {own: adapter for own, adapter in self.by_name.items() if own != name}

    def free_all_but(self, in_use: Collection[Adapter | None]) -> None:
        """Of the retired ones."""
        for adapter in self.retired:
            if adapter not in in_use:
                self._runner.unload_adapter(adapter.index)
        self.retired = [adapter for adapter in self.retired if adapter in in_use]

    def change_base(self, base: WeightsId) -> None:
        self._base = base
        for adapter in self._all():
            adapter.weights = self._weights(adapter.digest, adapter.weights.version)

    def _all(self) -> list[Adapter]:
        return [*self.by_name.values(), *self.retired]

    def _weights(self, digest: str, version: int) -> WeightsId:
        return WeightsId(version, blake2b(f"{self._base.fingerprint} {digest}".encode(), digest_size=16).hexdigest())
