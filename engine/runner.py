"""Runs plans on the device: it owns the static input buffers, the caches and the captured steps."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from logitd.engine.backends.base import Backend, Batch
from logitd.engine.head import Head
from logitd.engine.key_offsets import with_key_offsets
from logitd.engine.models.base import Model
from logitd.engine.plan import Chunk, Ints, Plan

# The rows of the input buffer, in the order of `Batch`'s fields.
TOKEN, POSITION, SLOT, LANE, TILE_START, TILE_SIZE = range(6)


class Runner:
    def __init__(self, backend: Backend, model: Model, *, lanes: int, max_rows: int) -> None:
        self.backend = backend
        self.head = Head(backend, model, lanes)
        self._model = model
        self.layers = with_key_offsets(model.attention, backend)
        self._tile_rows = min(backend.tile_rows(layer.heads // layer.kv_heads) for layer in model.attention)
        self._inputs = backend.empty(6 * max_rows, dtype=torch.int32)
        self._lanes, self._max_rows = lanes, max_rows
        self.allocate(0)
        # The back end chooses the caches' form, so it is read from the padding slot.
        self._slot_bytes = sum(cache.nbytes for cache in (*self._caches, self._hidden_cache))

    def slots_in(self, memory: int) -> int:
        """How many slots fit in this many bytes, with the table that lists them."""
        slot, column = self._slot_bytes, 4 * self._lanes
        return max(memory // (slot + column), (memory - column * self._model.max_model_len) // slot)

    def allocate(self, slots: int) -> None:
        """Make the caches, with the padding slot besides. Final hidden states are kept too: they answer any later k."""
        backend, model = self.backend, self._model
        self._replays: dict[int, Callable[[], object]] = {}
        self._caches = [backend.new_cache(slots + 1, layer.kv_heads, layer.head_dim) for layer in model.attention]
        self._hidden_cache = backend.empty(slots + 1, model.hidden_size, dtype=backend.activation_dtype)
        longest = min(model.max_model_len, max(slots, self._max_rows))  # No sequence outgrows the cache.
        self._slot_table = backend.empty(self._lanes, longest, dtype=torch.int32)

    def bucket(self, rows: int) -> int | None:
        bucket = self.backend.bucket(rows) if self._model.capturable else None
        return bucket and min(bucket, self._max_rows)

    def launch(self, plan: Plan) -> Callable[[], None]:
        """Start a step without waiting for the device. The returned call waits, and fills the plan's jobs."""
        self._enter_slots(plan)
        if rows := plan.forward_rows:
            self._forward(plan, rows)
        collectors = self.head.launch(plan.jobs, self._hidden_cache)
        wait = self.backend.fence()

        def collect() -> None:
            wait()
            for collector in collectors:
                collector()

        return collect

    def _enter_slots(self, plan: Plan) -> None:
        width = self._slot_table.shape[1]
        places = [plan.decode_lanes.astype(np.int64) * width + plan.decode_positions]
        places += [chunk.lane * width + _positions(chunk) for chunk in plan.chunks]
        slots = np.concatenate([plan.decode_slots, *(chunk.slots for chunk in plan.chunks)])
        self._slot_table.view(-1)[self.backend.upload(np.concatenate(places))] = self.backend.upload(slots)

    def _forward(self, plan: Plan, rows: int) -> None:
        bucket = self.bucket(rows)
        packed, tiles = self._pack(plan, bucket or rows)
        inputs = self._inputs[: packed.size].view(packed.shape)
        inputs.copy_(self.backend.upload(packed))
        if decoding := len(plan.decode_lanes):
            torch.index_select(self.head.last_draws, 0, inputs[LANE, :decoding], out=inputs[TOKEN, :decoding])
        if bucket is None:
            self._run_model(inputs, tiles)
        else:
            if bucket not in self._replays:
                self._replays[bucket] = self.backend.capture(partial(self._run_model, inputs, bucket))
            self._replays[bucket]()
        self._hidden_cache[inputs[SLOT, :rows]] = self._model.hidden[:rows]

    def _run_model(self, inputs: Tensor, tiles: int) -> None:
        token_ids, positions, slots, lanes, starts, sizes = inputs
        batch = Batch(token_ids, positions, slots, lanes, starts[:tiles], sizes[:tiles], self._slot_table)

        def attend(index: int, qkv: Tensor, out: Tensor) -> None:
            self.backend.attend(qkv, self.layers[index], self._caches[index], batch, out)

        self._model.forward(token_ids, positions, attend)

    def _pack(self, plan: Plan, width: int) -> tuple[Ints, int]:
        """Lay the step's rows and tiles out in one array, for one copy. Zeros are padding."""
        packed = np.zeros((6, width), np.int32)
        row = tile = len(plan.decode_lanes)
        packed[POSITION : LANE + 1, :row] = plan.decode_positions, plan.decode_slots, plan.decode_lanes
        packed[TILE_START, :tile], packed[TILE_SIZE, :tile] = np.arange(row), 1
        for chunk in plan.chunks:
            if chunk.tokens:
                end = row + len(chunk.tokens)
                packed[TOKEN : SLOT + 1, row:end] = chunk.tokens, _positions(chunk), chunk.slots
                packed[LANE, row:end] = chunk.lane
                for start in range(row, end, self._tile_rows):
                    packed[TILE_START:, tile] = start, min(self._tile_rows, end - start)
                    tile += 1
                row = end
        return packed, tile


def _positions(chunk: Chunk) -> np.ndarray[tuple[int], np.dtype[np.int64]]:
    return np.arange(chunk.start, chunk.start + len(chunk.slots), dtype=np.int64)
