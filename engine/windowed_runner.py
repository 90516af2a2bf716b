"""Runs the steps of a model whose windowed layers have a smaller cache than its others."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from logitd.engine.backends.base import Backend
from logitd.engine.backends.layers import Attention, Batch
from logitd.engine.cache.windows import WindowCache, pinned_positions
from logitd.engine.models.decoder import Decoder
from logitd.engine.runner import RepeatingRunner, Room
from logitd.engine.step import Step

_SLOTS_PER_BERTH = 4  # More would favour long sequences, and fewer short ones.


class Division(NamedTuple):
    slots: int
    berths: int  # 0 if the windowed layers use the slots, as the others do.


class WindowedRunner(RepeatingRunner):
    _tables = 2

    def __init__(self, backend: Backend, model: Decoder, *, seats: int, max_rows: int) -> None:
        self.window = max(layer.window for layer in model.attention)
        super().__init__(backend, model, seats=seats, max_rows=max_rows)
        self._berths = backend.empty(max_rows, dtype=torch.int32)

    @property
    def repeated_rows(self) -> int:
        return self._cache.repeated_rows if self._cache else 0

    def divide(self, tokens: int, *, fewest_slots: int, most_slots: int, draft_slot_bytes: int) -> Division:
        """Share out the memory that so many tokens would take in all layers."""
        least_berths = pinned_positions(self.window) + self._max_rows
        windowed = {cache for cache, layer in zip(self._caches, self.layers, strict=True) if layer.window}
        berth = sum(cache.nbytes for cache in windowed)
        slot = self.slot_bytes + draft_slot_bytes - berth
        memory = tokens * (slot + berth)
        slots = max(fewest_slots, memory * _SLOTS_PER_BERTH // (_SLOTS_PER_BERTH * slot + berth))
        slots = min(slots, most_slots, (memory - least_berths * berth) // slot)
        if slots <= tokens or self.model.max_model_len <= _SLOTS_PER_BERTH * self.window <= tokens:
            return Division(tokens, 0)
        return Division(slots, (memory - slots * slot) // berth)

    def allocate(self, room: Room) -> None:
        super().allocate(room)
        self._berth_table = torch.zeros_like(self._slot_table) if room.berths else self._slot_table
        self._cache = (
            WindowCache(room.berths, self.window, room.slots, *self._slot_table.shape) if room.berths else None
        )

    def _enter_slots(self, step: Step) -> None:
        super()._enter_slots(step)
        if self._cache:
            self._cache.enter(step)

    def _forward(self, step: Step) -> None:
        self._keep_tokens(step)
        if not self._cache:
            super()._forward(step)
            return
        for rows, chunk_sizes, berths, entries in self._cache.plan(step, self._max_rows):
            self._enter(self._berth_table, entries)
            self._berths.copy_(self.backend.upload(np.pad(berths, (0, self._max_rows - len(berths)))))
            self._run_pass(rows, chunk_sizes)

    def _batch_of(self, layer: Attention, batch: Batch) -> Batch:
        if layer.window and self._cache:
            return replace(batch, slots=self._berths[: len(batch.slots)], slot_table=self._berth_table)
        return batch
