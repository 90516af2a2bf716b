"""Runs steps on the device: it owns the static input buffers, the caches and the captured steps."""

import weakref
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from logitd.engine import slot_values
from logitd.engine.backends.base import Backend
from logitd.engine.backends.layers import Attention, Batch, History
from logitd.engine.backends.low_rank import AdapterRows, sort_rows
from logitd.engine.head import Head
from logitd.engine.key_offsets import with_key_offsets
from logitd.engine.models.decoder import Decoder, Memory
from logitd.engine.models.peft import Pair
from logitd.engine.sizes import ceildiv
from logitd.engine.stash import Stash
from logitd.engine.step import NO_PLACES, Ints, Places, Step, StepResult

# The rows of the input buffer, in the order of `Batch`'s fields.
TOKEN, POSITION, SLOT, SEAT, TILE_START, TILE_SIZE = range(6)
# Of the cache's memory. A virtual machine's first touch of it can take a tenth as long as the tokens that fill it.
_READY_SLOTS, _READY_BYTES, _BYTES_AT_ONCE = 8192, 256 << 20, 1 << 20


class Room(NamedTuple):
    """The sizes of the caches."""

    slots: int
    states: int = 1  # Of recurrent layers.
    berths: int = 0  # Of windowed layers, if they have a cache of their own.


class Runner:
    state_bytes = 0  # Of all recurrent layers, for one position of one sequence.
    _tables = 1  # That have an int32 for each position of each seat.

    def __init__(self, backend: Backend, model: Decoder, *, seats: int, max_rows: int) -> None:
        self.backend = backend
        self.head = Head(backend, model, seats)
        self.model = model
        self.layers = with_key_offsets(model.attention, backend)
        self._tile_rows = min(map(backend.tile_rows, model.attention))
        self._inputs = backend.empty(6 * max_rows, dtype=torch.int32)
        self._adapter_rows = backend.empty(4 * max_rows, dtype=torch.int32)
        self._regain_weights: Callable[[], object] | None = None  # While they are released.
        self._stash: Stash | None = None
        self._released_room: Room | None = None
        self._seats, self._max_rows = seats, max_rows
        self.allocate(Room(0))
        # The back end chooses the caches' form, so it is read from the padding slot.
        self.slot_bytes = sum(cache.nbytes for cache in (*set(self._caches), self._hidden_cache, self._route_cache))

    @property
    def repeated_rows(self) -> int:
        """Those that have run again, only for the recurrent states or the window that they leave."""
        return 0

    def slots_in(self, memory: int, draft: "Runner | None") -> int:
        """How many slots fit in this many bytes, with the tables that list them and a draft model's share."""
        slot = self.slot_bytes + (draft.slot_bytes if draft else 0)
        column = 4 * self._seats * (self._tables + bool(draft))
        return max(memory // (slot + column), (memory - column * self.model.max_model_len) // slot)

    def allocate(self, room: Room) -> None:
        """Make the caches, with the padding slot besides. Final hidden states are kept too: they answer any later k."""
        backend, model, slots = self.backend, self.model, room.slots
        self._room, self._populated = room, 0
        self._replays: dict[tuple[int, bool], Callable[[], object]] = {}  # By bucket, and whether adapters take part.
        self._slot_adapters = np.zeros(slots + 1, np.int32)
        self._caches = backend.new_caches(slots + 1, model.attention, windowed=room.berths and room.berths + 1)
        self._hidden_cache = backend.empty(slots + 1, model.hidden_size, dtype=backend.activation_dtype)
        self._route_cache = backend.empty(slots + 1, model.routes[:, 0].numel(), dtype=torch.int16)
        longest = min(model.max_model_len, max(slots, self._max_rows))  # No sequence outgrows the cache.
        self._slot_table = backend.empty(self._seats, longest, dtype=torch.int32)
        self._tokens = backend.empty(slots + 1, dtype=torch.int32).zero_()  # Only the device knows the last draws.
        self.head.attach(self._hidden_cache, History(self._tokens, self._slot_table))

    def populate_ahead(self, used_slots: int) -> bool:
        """Take a little of the memory that the next slots will need. Return False once enough is ready."""
        start = max(self._populated, used_slots)  # The lowest slots are used first.
        goal = min(used_slots + min(_READY_SLOTS, _READY_BYTES // self.slot_bytes), self._room.slots)
        if start < goal:
            self._populated = start + ceildiv(_BYTES_AT_ONCE, self.slot_bytes)
            self.backend.populate([*self._caches, self._hidden_cache[None]], slice(start, self._populated))
        return start < goal

    def load_adapter(self, index: int, pairs: Mapping[str, Pair]) -> None:
        self._change_adapters(partial(self.model.adapters.load, index, pairs))

    def unload_adapter(self, index: int) -> None:
        self._change_adapters(partial(self.model.adapters.unload, index))

    def abandon_adapter(self, index: int) -> None:
        """After a load has failed. Other processes may have succeeded, and all must capture the same steps anew."""
        self.model.adapters.unload(index)
        self._drop_adapted_replays()

    def release_cache(self) -> None:
        """This and the next three do nothing if it is done already."""
        if not self._released_room:
            self._released_room = self._room
            self.backend.release(self._cache_tensors())
            self.allocate(Room(0))

    def regain_cache(self) -> None:
        if self._released_room:
            try:
                self.allocate(self._released_room)
            except (MemoryError, torch.OutOfMemoryError):
                self.allocate(Room(0))  # The part that did fit would stand in the way of the next try.
                raise
            self._released_room = None

    def release_weights(self, *, keep: bool) -> None:
        if not self._regain_weights:
            weights, scratch = self.model.large_tensors()
            self._stash = Stash(weights) if keep else None
            self._replays.clear()
            self.head.forget_captures()
            self._regain_weights = self.backend.release(weights + scratch + self.head.scratch)
        elif not keep:
            self._stash = None

    def regain_weights(self) -> None:
        if self._regain_weights:
            self._regain_weights()
            if self._stash:
                self._stash.restore()
            self._regain_weights = self._stash = None
            self.model.adapters.relink()

    def bucket(self, rows: int) -> int | None:
        bucket = self.backend.bucket(rows)
        return bucket and min(bucket, self._max_rows)

    def launch(self, step: Step) -> Callable[[], StepResult]:
        """Start a step without waiting for the device. The returned call waits, and gives the result."""
        self._enter_slots(step)
        self._slot_adapters[step.rows.slots] = step.adapters
        if len(step.rows.slots):
            self._forward(step)
        caches = {"hidden": self._hidden_cache, "experts": self._route_cache}
        parts, completions = slot_values.fetch(self.backend, step.head, caches)
        has_adapters = self.model.spec.head in self.model.adapters.layers
        result, collectors = self.head.launch(parts, self._adapted if has_adapters else None)
        wait = self.backend.fence()

        def collect() -> StepResult:
            wait()
            for collector in collectors:
                collector()
            for index, complete in completions.items():
                result[index] = complete(result[index])
            return result

        return collect

    def _change_adapters(self, change: Callable[[], None]) -> None:
        before = self.model.adapters.shape
        change()
        if self.model.adapters.shape != before:
            self._drop_adapted_replays()

    def _drop_adapted_replays(self) -> None:
        self._replays = {key: replay for key, replay in self._replays.items() if not key[1]}

    def _adapted(self, slots: Ints, place: Tensor | None = None) -> AdapterRows | None:
        """For rows that have these slots; None if all are the base model's. A captured step needs a fixed `place`."""
        if not (of_rows := self._slot_adapters[slots]).any():
            return None
        count, tile_rows = self.model.adapters.shape.adapters, self.backend.adapter_tile_rows
        packed = self.backend.upload(sort_rows(of_rows, count, tile_rows))
        packed = packed if place is None else place[: len(packed)].copy_(packed)
        return AdapterRows(packed[: len(slots)], packed[len(slots) :].view(-1, 3))

    def _cache_tensors(self) -> list[Tensor]:
        return [*self._caches, self._hidden_cache, self._route_cache, self._slot_table]

    def _enter_slots(self, step: Step) -> None:
        self._enter(self._slot_table, Places(*map(np.concatenate, zip(step.reused, step.rows, strict=True))))

    def _enter(self, table: Tensor, entries: Places) -> None:
        places = entries.seats.astype(np.int64) * table.shape[1] + entries.positions
        self.backend.put(table.view(-1), self.backend.upload(places), self.backend.upload(entries.slots))

    def _forward(self, step: Step) -> None:
        rows = len(step.rows.slots)
        bucket = self.bucket(rows)
        packed, tiles = self._pack(step, bucket or rows)
        inputs = self._inputs[: packed.size].view(packed.shape)
        inputs.copy_(self.backend.upload(packed))
        self._fill_in_tokens(step, inputs)
        adapted = self._adapted(packed[SLOT], self._adapter_rows) if self.model.adapters.layers else None
        if bucket is None:
            self._run_model(inputs, tiles, adapted)
        else:
            if (key := (bucket, adapted is not None)) not in self._replays:
                # A back end may keep the step, and a cycle would hold the device's memory after the engine closes.
                run = partial(Runner._run_model, weakref.proxy(self), inputs, bucket, adapted)
                self._replays[key] = self.backend.capture(run)
            self._replays[key]()
        slots = inputs[SLOT, :rows]
        self.backend.put(self._hidden_cache, slots, self.model.hidden[:rows])
        self.backend.put(self._tokens, slots, inputs[TOKEN, :rows])
        if self.model.expert_layers:
            self._route_cache[slots] = self.model.routes[:, :rows].transpose(0, 1).flatten(1).short()

    def _fill_in_tokens(self, step: Step, inputs: Tensor) -> None:
        if decoding := step.decode_rows:
            inputs[TOKEN, :decoding] = self.backend.take(self.head.last_draws, inputs[SEAT, :decoding])

    def _memory(self, rows: int, tiles: int) -> Memory | None:
        return None

    def _batch_of(self, layer: Attention, batch: Batch) -> Batch:
        return batch

    def _run_model(self, inputs: Tensor, tiles: int, adapted: AdapterRows | None) -> None:
        token_ids, positions, slots, seats, starts, sizes = inputs
        batch = Batch(token_ids, positions, slots, seats, starts[:tiles], sizes[:tiles], self._slot_table)

        def attend(index: int, qkv: Tensor, out: Tensor) -> None:
            layer = self.layers[index]
            self.backend.attend(qkv, layer, self._caches[index], self._batch_of(layer, batch), out)

        self.model.forward(token_ids, positions, attend, self._memory(len(token_ids), tiles), adapted)

    def _pack(self, step: Step, width: int) -> tuple[Ints, int]:
        """Lay the step's rows and tiles out in one array, for one copy. Zeros are padding."""
        packed, (seats, positions, slots) = np.zeros((6, width), np.int32), step.rows
        row = tile = step.decode_rows
        packed[TOKEN, row : len(slots)] = step.chunk_tokens
        packed[POSITION : SEAT + 1, : len(slots)] = positions, slots, seats
        packed[TILE_START, :tile], packed[TILE_SIZE, :tile] = np.arange(row), 1
        for size in step.chunk_sizes:
            for start in range(row, row + size, self._tile_rows):
                packed[TILE_START:, tile] = start, min(self._tile_rows, row + size - start)
                tile += 1
            row += size
        return packed, tile


class RepeatingRunner(Runner):
    """Rows may run again, so their tokens are entered first, and each pass reads them by slot."""

    def _keep_tokens(self, step: Step) -> None:
        upload = self.backend.upload
        drawn = self.head.last_draws[upload(step.rows.seats[: step.decode_rows])]
        self._tokens[upload(step.rows.slots)] = torch.cat([drawn, upload(step.chunk_tokens)])

    def _run_pass(self, rows: Places, chunk_sizes: list[int]) -> None:
        super()._forward(Step(NO_PLACES, rows, 0, chunk_sizes, np.zeros(len(rows.slots), np.int32), []))

    def _fill_in_tokens(self, step: Step, inputs: Tensor) -> None:
        torch.index_select(self._tokens, 0, inputs[SLOT], out=inputs[TOKEN])
