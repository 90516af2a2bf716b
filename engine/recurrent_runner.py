"""Runs the steps of a model that has recurrent layers."""

import numpy as np
import torch
from torch import Tensor

from logitd.engine.backends.base import Backend
from logitd.engine.backends.layers import Walk
from logitd.engine.cache.states import StateCache
from logitd.engine.models.decoder import Decoder, Memory
from logitd.engine.runner import SLOT, TOKEN, Runner
from logitd.engine.step import NO_PLACES, Step


class RecurrentRunner(Runner):
    """Rows may run again, so it keeps each slot's token. Only the device knows those that were drawn last."""

    def __init__(self, backend: Backend, model: Decoder, *, seats: int, max_rows: int) -> None:
        super().__init__(backend, model, seats=seats, max_rows=max_rows)
        self._walk = backend.empty(4, max_rows, dtype=torch.int32)
        self.state_bytes = sum(tensor[0].nbytes for states in self._states for tensor in states)

    @property
    def repeated_rows(self) -> int:
        return self._cache.repeated_rows

    def allocate(self, slots: int, states: int = 1) -> None:
        super().allocate(slots)
        self._states = self.model.new_states(states)
        self._tokens = self.backend.empty(slots + 1, dtype=torch.int32).zero_()
        self._cache = StateCache(states, slots, *self._slot_table.shape)

    def _enter_slots(self, step: Step) -> None:
        super()._enter_slots(step)
        self._cache.enter(step.reused)
        self._cache.enter(step.rows)

    def _forward(self, step: Step) -> None:
        upload, decoding = self.backend.upload, step.decode_rows
        drawn = self.head.last_draws[upload(step.rows.seats[:decoding])]
        self._tokens[upload(step.rows.slots)] = torch.cat([drawn, upload(step.chunk_tokens)])
        for rows, chunk_sizes, walk in self._cache.plan(step, self._max_rows):
            count = len(rows.slots)
            self._walk.zero_()[:, :count] = upload(walk)
            super()._forward(Step(NO_PLACES, rows, 0, chunk_sizes, np.zeros(count, np.int32), []))

    def _fill_in_tokens(self, step: Step, inputs: Tensor) -> None:
        torch.index_select(self._tokens, 0, inputs[SLOT], out=inputs[TOKEN])

    def _memory(self, rows: int, tiles: int) -> Memory:
        sources, targets, starts, sizes = self._walk
        return Memory(self._states, Walk(sources[:rows], targets[:rows], starts[:tiles], sizes[:tiles]))
