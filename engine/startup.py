"""From settings to a warm runner: picks the back end, loads the model and sizes the cache."""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from logitd.engine.backends.base import ARITHMETIC_VERSION, Backend
from logitd.engine.backends.quantization import INT8
from logitd.engine.cache.windows import pinned_positions
from logitd.engine.config import EngineConfig
from logitd.engine.devices import choose_device, device_name
from logitd.engine.drafting import Drafter
from logitd.engine.key_offsets import measure_key_offsets
from logitd.engine.models.checkpoint import locate
from logitd.engine.models.decoder import Decoder
from logitd.engine.models.families import describe
from logitd.engine.models.group import ALONE, Group
from logitd.engine.models.loading import load_model, read_config, weight_dtype
from logitd.engine.models.spec import Experts, Spec
from logitd.engine.models.splitting import possible_sizes
from logitd.engine.progress import Progress
from logitd.engine.recurrent_runner import RecurrentRunner
from logitd.engine.rehearsal import rehearse
from logitd.engine.runner import Room, Runner
from logitd.engine.scheduling.capacity import Capacity
from logitd.engine.scheduling.speculation import DraftModel, Speculation
from logitd.engine.scores import ScoreSpec
from logitd.engine.sizes import ceildiv
from logitd.engine.step import NO_PLACES, Controls, Draws, Edit, HeadRows, Penalties, Places, RowEdits, Step
from logitd.engine.weights import ServedWeights
from logitd.engine.windowed_runner import WindowedRunner
from logitd.errors import EngineError, StartupError

logger = logging.getLogger(__name__)

BackendFactory = Callable[[torch.device, torch.dtype], Backend]

# A slot also costs about 500 bytes of host memory, which would dominate for a very small model.
MOST_DEFAULT_SLOTS = 1 << 21
SPARE_STATES = 256  # Recurrent ones, for prefixes that later requests may share.
_LEAST_LONG_CONTEXT = 2048  # For toy models, whose steps would otherwise shrink to a few rows.


def tuned_backend(device: torch.device, dtype: torch.dtype) -> Backend:
    # Each import is slow, and the other device's libraries may be missing.
    if device.type == "cuda":
        from logitd.engine.backends.cuda.backend import CudaBackend

        return CudaBackend(device, dtype)
    from logitd.engine.backends.cpu.backend import CpuBackend

    return CpuBackend(device, dtype)


class Started(NamedTuple):
    runner: Runner
    weights: ServedWeights
    capacity: Capacity
    speculation: Speculation | None
    drafter: Drafter | None


def start(settings: EngineConfig, folder: Path, backend_factory: BackendFactory, group: Group = ALONE) -> Started:
    """Every process of the group runs this."""
    config = read_config(folder, settings.model)
    spec = describe(config, settings.model)
    if group.size not in (sizes := possible_sizes(spec)):
        raise StartupError(
            f"The heads of {settings.model} cannot be shared equally among {group.size} processes. "
            f"--tensor-parallel-size can be {', '.join(map(str, sizes))}."
        )
    if (device := choose_device(settings.device)).type == "cuda":
        torch.cuda.set_device(device)  # Triton launches on the thread's current device.
    backend = backend_factory(device, weight_dtype(settings, config))
    backend.quantization = INT8 if settings.quantization else None
    _join(group, backend, config_file := (folder / "config.json").read_bytes())
    seats = settings.max_num_seqs or backend.default_sequences
    rows = settings.max_num_batched_tokens or backend.default_batched_tokens
    try:
        backend.settle()
        model, record = load_model(settings, spec, folder, backend, rows, group)
        runner = _runner(model, seats, rows)
        draft = _draft_runner(settings, runner, seats, rows)
        runners = [runner, draft] if draft else [runner]
        for one in runners:
            backend.verify(partial(exercise, one, min(rows, 2)))
        if draft:
            measure_key_offsets(draft.model, draft.layers, backend)
        weights = ServedWeights(runner, record, config_file)
        budget, states = min(group.exchange(_cache_budget(settings, runner, rows))), 0
        if state_bytes := sum(one.state_bytes for one in runners):
            seats, states = _seats_and_states(settings, seats, int(budget * backend.default_cache_share) // state_bytes)
        slots = _cache_slots(settings, runner, draft, budget - states * state_bytes)
        berths = pinned = 0
        if isinstance(runner, WindowedRunner):
            limits = {"fewest_slots": settings.max_model_len or 0, "most_slots": MOST_DEFAULT_SLOTS}
            slots, berths = runner.divide(slots, draft_slot_bytes=draft.slot_bytes if draft else 0, **limits)
            pinned = berths and pinned_positions(runner.window)
        max_model_len = settings.max_model_len or min(model.max_model_len, slots)
        if max_model_len > slots:
            raise StartupError(f"The cache holds {slots} tokens. Lower --max-model-len to that, or give it more room.")
        room = group.exchange(Room(slots, states, berths))[0]  # Only the first process has a draft model to fit in.
        for one in runners:
            one.allocate(room if one is runner else room._replace(berths=0))
            _warm_up(one, rows, max_model_len=min(one.model.max_model_len, room.slots))
    except (MemoryError, torch.OutOfMemoryError) as error:
        raise StartupError(
            f"There is too little memory for {settings.model}. Free some, lower --max-num-batched-tokens, "
            "--max-num-seqs or --kv-cache-tokens, or choose a smaller model."
        ) from error
    group.check()  # Made-up steps ignore the engine's errors.
    if group.rank == 0:
        dtype = str(backend.dtype).removeprefix("torch.")
        logger.info(
            "Loaded %s on %s in %s, with a cache of %d tokens", settings.model, device_name(device), dtype, slots
        )
    entries = backend.head_chunk_bytes // 16
    capacity = Capacity(
        model.vocab_size,
        max_model_len,
        seats,
        slots,
        rows,
        entries,
        _long_context(model),
        pinned,
        max(0, berths - rows),
    )
    drafter = Drafter(draft, runner) if draft else None
    draft_model = None
    if drafter:
        draft_model = DraftModel(drafter.guess, _used_weights(drafter.runner.model.spec) / _used_weights(spec))
    guessing = settings.speculative_model != "none"
    speculation = Speculation(_free_rows(spec, backend), draft_model) if guessing else None
    return Started(group.mirror(runner), group.mirror(weights), capacity, speculation, drafter)


def _join(group: Group, backend: Backend, config_file: bytes) -> None:
    group.open(backend.device)
    backend.share_machine(group.neighbours)
    first, *others = group.exchange((ARITHMETIC_VERSION, backend.arithmetic, config_file))
    if any(other != first for other in others):
        raise StartupError("Every process needs the same kind of device, the same versions and the same config.json.")


def exercise(runner: Runner, rows: int, *, head_rows: int = 1, k: int = 1) -> None:
    """Run a made-up step through every part of the model and the head. It touches only slot 0 and seat 0."""
    model, zeros, head_zeros = runner.model, np.zeros(rows, np.int32), np.zeros(head_rows, np.int32)
    sizes = [min(rows - start, model.max_model_len) for start in range(0, rows, model.max_model_len)]
    places = Places(zeros, np.arange(rows, dtype=np.int32) % model.max_model_len, zeros)
    edit = Edit(np.zeros(1, np.int64), np.ones(1, np.float32))
    edits = [RowEdits(edit, np.zeros(ceildiv(model.vocab_size, 8), np.uint8))] * head_rows
    controls = Controls.nucleus(head_rows, top_p=0.5)
    penalties = Penalties(controls.uniform + 1, controls.uniform, controls.top_p, head_zeros, head_zeros + 1)
    draws = Draws(head_zeros, controls, edits, penalties)
    head = HeadRows(head_zeros, draws, ScoreSpec(k=k, entropy=True, top_p=0.5))
    with suppress(EngineError):  # That made-up input overflows says nothing about the device.
        runner.launch(Step(NO_PLACES, places, 0, sizes, zeros, [head]))()


def _warm_up(runner: Runner, rows: int, *, max_model_len: int) -> None:
    if runner.backend.slow_capture:
        buckets = {runner.bucket(count) or rows for count in range(1, rows + 1)}
        for bucket in Progress(sorted(buckets, reverse=True), desc="Warming up", unit=" sizes"):
            exercise(runner, bucket)
        rehearse(runner, {min(bucket, max_model_len) for bucket in buckets})
    exercise(runner, 1)


def _runner(model: Decoder, seats: int, rows: int) -> Runner:
    windowed = any(layer.window for layer in model.attention)
    kind = RecurrentRunner if model.deltas else WindowedRunner if windowed else Runner
    return kind(model.backend, model, seats=seats, max_rows=rows)


def _draft_runner(settings: EngineConfig, served: Runner, seats: int, rows: int) -> Runner | None:
    if settings.speculative_model in ("ngram", "none"):
        return None
    name, longest = settings.speculative_model, served.model.max_model_len
    try:
        folder = locate(name, None, weights=settings.load_format != "dummy")
    except StartupError as error:
        raise StartupError(f"--speculative-model takes ngram, none or a model. {error}") from error
    spec = describe(read_config(folder, name), name)
    if (limit := spec.max_positions) < longest:
        raise StartupError(f"The draft model {name} has only {limit} positions. Lower --max-model-len to that.")
    own = settings.model_copy(update={"model": name, "max_model_len": longest})
    return _runner(load_model(own, spec, folder, served.backend, rows)[0], seats, rows)


def _expert_weights(spec: Spec) -> list[tuple[int, float]]:
    """For each layer of experts: all their weights, and the share of them that one row uses."""
    return [
        (sum(stack.rows * stack.inputs for stack in (block.up, block.down)), block.routing.picks / block.up.count)
        for block in spec.all(Experts)
    ]


def _used_weights(spec: Spec) -> int:
    """By one row."""
    return spec.weight_count - round(sum(weights * (1 - share) for weights, share in _expert_weights(spec)))


def _free_rows(spec: Spec, backend: Backend) -> int:
    """Another row also makes a step read the experts that no earlier one picked."""
    newly_read = sum(weights * share * (1 - share) for weights, share in _expert_weights(spec)) / _used_weights(spec)
    return max(1, round(1 / (1 / backend.free_rows + newly_read)))


def _long_context(model: Decoder) -> int:
    """The position at which a row's attention costs as much as its matrix products."""
    weights = _used_weights(model.spec)
    per_position = sum(2 * layer.heads * layer.head_dim for layer in model.attention if not layer.window)
    return max(_LEAST_LONG_CONTEXT, weights // per_position if per_position else model.max_model_len)


def _cache_budget(settings: EngineConfig, runner: Runner, rows: int) -> int:
    def worst_step() -> None:
        exercise(runner, rows, head_rows=runner.head.chunk_rows, k=runner.model.vocab_size)

    return runner.backend.cache_budget(worst_step, settings.gpu_memory_utilization)


def _seats_and_states(settings: EngineConfig, seats: int, room: int) -> tuple[int, int]:
    """Recurrent states get up to half of the cache, which has `room` for so many. A running sequence may need two."""
    seats = settings.max_num_seqs or max(1, min(seats, room // 6))
    return seats, max(2 * seats, min(2 * seats + SPARE_STATES, room // 2))


def _cache_slots(settings: EngineConfig, runner: Runner, draft: Runner | None, budget: int) -> int:
    most = runner.slots_in(budget, draft)
    if most < 1:
        raise MemoryError
    if settings.kv_cache_tokens is None:
        return min(int(most * runner.backend.default_cache_share), MOST_DEFAULT_SLOTS)
    if settings.kv_cache_tokens > most:
        raise StartupError(f"Free memory holds {most} cached tokens at most. Lower --kv-cache-tokens.")
    return settings.kv_cache_tokens
