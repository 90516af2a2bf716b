"""From settings to a warm runner: picks the back end, loads the model and sizes the cache."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from logitd.engine.backends.base import Backend
from logitd.engine.config import EngineConfig
from logitd.engine.key_offsets import measure_key_offsets
from logitd.engine.models.base import Model
from logitd.engine.models.loading import load_model, read_config, weight_dtype
from logitd.engine.models.weight_record import WeightRecord
from logitd.engine.plan import CONTROLS, Chunk, Draws, HeadJob, Plan
from logitd.engine.progress import Progress
from logitd.engine.runner import Runner
from logitd.engine.scheduling.scheduler import Capacity
from logitd.engine.scores import ScoreSpec
from logitd.engine.shaping import Shaper
from logitd.engine.task import Sampling, Task
from logitd.errors import StartupError

BackendFactory = Callable[[torch.device, torch.dtype], Backend]

# A slot also costs about 500 bytes of host memory, which would dominate for a very small model.
MOST_DEFAULT_SLOTS = 1 << 21


def tuned_backend(device: torch.device, dtype: torch.dtype) -> Backend:
    # Each import is slow, and the other device's libraries may be missing.
    if device.type == "cuda":
        from logitd.engine.backends.cuda.backend import CudaBackend

        return CudaBackend(device, dtype)
    from logitd.engine.backends.cpu.backend import CpuBackend

    return CpuBackend(device, dtype)


def start(
    settings: EngineConfig, folder: Path, backend_factory: BackendFactory
) -> tuple[Model, WeightRecord, Runner, Capacity]:
    config = read_config(folder, settings.model)
    backend = backend_factory(_device(settings.device), weight_dtype(settings, config))
    lanes = settings.max_num_seqs or backend.default_sequences
    rows = settings.max_num_batched_tokens or backend.default_batched_tokens
    try:
        model, weights = load_model(settings, config, folder, backend, rows)
        runner = Runner(backend, model, lanes=lanes, max_rows=rows)
        for layer in {(layer.head_dim, layer.window): layer for layer in runner.layers}.values():
            backend.verify(layer)
        backend.settle()
        measure_key_offsets(model, runner.layers, backend)
        slots = _cache_slots(settings, model, runner, rows)
        max_model_len = settings.max_model_len or min(model.max_model_len, slots)
        if max_model_len > slots:
            raise StartupError(f"The cache holds {slots} tokens. Lower --max-model-len to that, or give it more room.")
        runner.allocate(slots)
        _warm_up(runner, model, rows)
    except (MemoryError, torch.OutOfMemoryError) as error:
        raise StartupError(
            f"There is too little memory for {settings.model}. Free some, lower --max-num-batched-tokens, "
            "--max-num-seqs or --kv-cache-tokens, or choose a smaller model."
        ) from error
    return model, weights, runner, Capacity(model.vocab_size, max_model_len, lanes, rows, slots)


def exercise(runner: Runner, model: Model, rows: int, *, head_rows: int = 1, k: int = 1) -> None:
    """Run a made-up step through every part of the model and the head. It touches only slot 0 and lane 0."""
    plan = Plan()
    for start in range(0, rows, model.max_model_len):
        count = min(rows - start, model.max_model_len)
        plan.chunks.append(Chunk(0, 0, np.zeros(count, np.int32), [0] * count))
    zeros = np.zeros(head_rows, np.int32)
    sampling = Sampling(repetition_penalty=2, logit_bias={0: 1}, allowed_token_ids=(0,))
    shape = Shaper(Task([0], print, sampling=sampling), model.vocab_size).shape(0)
    controls = np.full(head_rows, np.array((1, 0, 0, 0.5, 0.5), CONTROLS))
    spec = ScoreSpec(k=k, entropy=True, top_p=0.5)
    draws = Draws(zeros, controls, [shape] * head_rows)
    plan.jobs.append(HeadJob(zeros, zeros.copy(), spec, np.empty(head_rows, spec.dtype), draws=draws))
    runner.launch(plan)()


def _warm_up(runner: Runner, model: Model, rows: int) -> None:
    if runner.backend.slow_capture:
        buckets = {runner.bucket(count) or rows for count in range(1, rows + 1)}
        for bucket in Progress(sorted(buckets, reverse=True), desc="Warming up", unit=" sizes"):
            exercise(runner, model, bucket)
    exercise(runner, model, 1)


def _device(name: str) -> torch.device:
    device = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if name == "auto" else name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise StartupError(f"torch finds no device {name}. Use --device cpu, or install torch's CUDA build.")
    if device.type == "cuda":
        torch.cuda.set_device(device.index or 0)  # Triton launches on the thread's current device.
    return device


def _cache_slots(settings: EngineConfig, model: Model, runner: Runner, rows: int) -> int:
    def worst_step() -> None:
        exercise(runner, model, rows, head_rows=runner.head.chunk_rows, k=model.vocab_size)

    most = runner.slots_in(runner.backend.cache_budget(worst_step, settings.gpu_memory_utilization))
    if most < 1:
        raise MemoryError
    if settings.kv_cache_tokens is None:
        return min(int(most * runner.backend.default_cache_share), MOST_DEFAULT_SLOTS)
    if settings.kv_cache_tokens > most:
        raise StartupError(f"Free memory holds {most} cached tokens at most. Lower --kv-cache-tokens.")
    return settings.kv_cache_tokens
