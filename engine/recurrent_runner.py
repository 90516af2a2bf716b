"""Runs the steps of a model that has recurrent layers."""

import torch
from torch import Tensor

from logitd.engine.backends.base import Backend
from logitd.engine.backends.layers import Walk
from logitd.engine.cache.states import StateCache
from logitd.engine.models.decoder import Decoder, Memory
from logitd.engine.runner import RepeatingRunner, Room
from logitd.engine.step import Step


class RecurrentRunner(RepeatingRunner):
    def __init__(self, backend: Backend, model: Decoder, *, seats: int, max_rows: int) -> None:
        super().__init__(backend, model, seats=seats, max_rows=max_rows)
        self._walk = backend.empty(4, max_rows, dtype=torch.int32)
        self.state_bytes = sum(tensor[0].nbytes for states in self._states for tensor in states)

    @property
    def repeated_rows(self) -> int:
        return self._cache.repeated_rows

    def allocate(self, room: Room) -> None:
        super().allocate(room)
        self._states = self.model.new_states(room.states)
        self._cache = StateCache(room.states, room.slots, *self._slot_table.shape)

    def _cache_tensors(self) -> list[Tensor]:
        return [*super()._cache_tensors(), *(tensor for states in self._states for tensor in states)]

    def _enter_slots(self, step: Step) -> None:
        super()._enter_slots(step)
        self._cache.enter(step.reused)
        self._cache.enter(step.rows)

    def _forward(self, step: Step) -> None:
        self._keep_tokens(step)
        for rows, chunk_sizes, walk in self._cache.plan(step, self._max_rows):
            self._walk.zero_()[:, : len(rows.slots)] = self.backend.upload(walk)
            self._run_pass(rows, chunk_sizes)

    def _memory(self, rows: int, tiles: int) -> Memory:
        sources, targets, starts, sizes = self._walk
        return Memory(self._states, Walk(sources[:rows], targets[:rows], starts[:tiles], sizes[:tiles]))
