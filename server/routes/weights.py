"""The routes with which a trainer swaps in new weights and adapters, and borrows the memory."""

import logging
from functools import partial
from pathlib import Path
from typing import Any

from logitd.engine.models.checkpoint import CheckpointError, Safetensors
from logitd.engine.models.peft import AdapterSource, PeftTensors
from logitd.engine.updates import WeightsId
from logitd.engine.weights import WeightChange
from logitd.errors import InvalidRequestError
from logitd.frontend.open_params import Body
from logitd.server import schemas
from logitd.server.bodies import (
    LoadAdapterBody,
    PauseBody,
    SleepBody,
    TensorsBody,
    UnloadAdapterBody,
    UpdateWeightsBody,
    WakeUpBody,
)
from logitd.server.exchange import Pending
from logitd.server.routes.router import Router

logger = logging.getLogger(__name__)

WEIGHT_PATHS = (
    *("/pause", "/update_weights", "/resume", "/reset_prefix_cache", "/sleep", "/wake_up"),
    *("/v1/load_lora_adapter", "/v1/unload_lora_adapter", "/load_lora_adapter", "/unload_lora_adapter"),
)


def _folder_of(body: TensorsBody, field: str, root: Path) -> Path:
    """Where the tensors are: in the body, or in the folder that a field names."""
    if (name := getattr(body, field)) is None and body.upload:
        return body.upload.parent
    if name is None or body.upload:
        raise InvalidRequestError(f"send either {field}, or a safetensors file as the body", field)
    try:
        folder = (root / name).resolve(strict=True)
    except (OSError, ValueError, RuntimeError):
        folder = None
    # One message for both, so that a caller learns nothing about files outside the folder.
    if not folder or not folder.is_relative_to(root.resolve()) or not folder.is_dir():
        raise InvalidRequestError(
            f"{field} must be an existing folder under that of --enable-weight-updates, where a relative path starts",
            field,
        )
    return Path(folder)


def _adapter_of(body: LoadAdapterBody, root: Path) -> AdapterSource:
    folder = _folder_of(body, "lora_path", root)
    if body.upload and body.adapter_config is None:
        raise InvalidRequestError("adapter_config is missing; put PEFT's config in the query", "adapter_config")
    if body.adapter_config is not None and not body.upload:
        raise InvalidRequestError("adapter_config goes only with a file as the body", "adapter_config")
    try:
        return folder if body.adapter_config is None else PeftTensors(body.adapter_config, Safetensors(folder))
    except CheckpointError as error:
        raise InvalidRequestError(f"the adapter was not loaded: {error}.", "lora_path") from error


def add_weight_routes(router: Router, root: Path) -> None:
    engine = router.service.engine

    def state(status: str, weights: WeightsId) -> dict[str, Any]:
        fingerprint = router.service.frontend.fingerprint(weights)
        return {"status": status, "weight_version": weights.version, "system_fingerprint": fingerprint}

    def updated(change: WeightChange) -> dict[str, Any]:
        if change.warning:
            logger.warning(change.warning)
        return state("updated", change.weights) | {"rounded_away": change.rounded_away}

    @router.post("/pause", PauseBody, schemas.WeightState, control=True)
    def pause(body: PauseBody) -> Pending:
        """Stop computing, and hold new requests until /resume."""
        return Pending(engine.pause(body.mode), partial(state, "paused"))

    @router.post("/update_weights", UpdateWeightsBody, schemas.WeightUpdate, control=True)
    def update_weights(body: UpdateWeightsBody) -> Pending:
        """Load a checkpoint, whole or not at all."""
        folder = _folder_of(body, "weight_dir", root)
        return Pending(engine.update_weights(folder, version=body.weight_version, subset=body.subset), updated)

    @router.post("/resume", Body, schemas.WeightState, control=True)
    def resume(body: Body) -> Pending:
        """Go on after /pause."""
        return Pending(engine.resume(), partial(state, "resumed"))

    @router.post("/reset_prefix_cache", Body, schemas.WeightState, control=True)
    def reset_prefix_cache(body: Body) -> Pending:
        """Drop all cached keys, values and scores."""
        return Pending(engine.reset_prefix_cache(), partial(state, "reset"))

    # Some trainers leave /v1 out.
    @router.post("/load_lora_adapter", LoadAdapterBody, schemas.WeightState, control=True)
    @router.post("/v1/load_lora_adapter", LoadAdapterBody, schemas.WeightState, control=True)
    def load_lora_adapter(body: LoadAdapterBody) -> Pending:
        """Load or replace an adapter, whole or not at all."""
        router.service.models.check_adapter_name(body.lora_name, replacing=body.load_inplace)
        loaded = engine.load_adapter(body.lora_name, _adapter_of(body, root), version=body.weight_version)
        return Pending(loaded, partial(state, "loaded"))

    @router.post("/unload_lora_adapter", UnloadAdapterBody, schemas.WeightState, control=True)
    @router.post("/v1/unload_lora_adapter", UnloadAdapterBody, schemas.WeightState, control=True)
    def unload_lora_adapter(body: UnloadAdapterBody) -> Pending:
        """Its running requests finish first."""
        return Pending(engine.unload_adapter(body.lora_name), partial(state, "unloaded"))

    @router.post("/sleep", SleepBody, schemas.WeightState, control=True)
    def sleep(body: SleepBody) -> Pending:
        """Give the memory of the weights and the cache back. Requests get 503 until /wake_up."""
        return Pending(engine.sleep(1 if body.level == 1 else 2, body.mode), partial(state, "asleep"))

    @router.post("/wake_up", WakeUpBody, schemas.WeightState, control=True)
    def wake_up(body: WakeUpBody) -> Pending:
        """Take the memory again."""
        return Pending(engine.wake_up(body.tags), partial(state, "woken"))

    @router.app.get("/is_sleeping")
    async def is_sleeping() -> schemas.Sleeping:
        """Whether the weights or the cache are still asleep."""
        return schemas.Sleeping(is_sleeping=bool(engine.sleep_state.asleep))
