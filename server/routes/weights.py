"""The routes with which a trainer swaps in new weights."""

import logging
from functools import partial
from pathlib import Path
from typing import Any

from logitd.engine.updates import WeightsId
from logitd.engine.weights import WeightChange
from logitd.errors import InvalidRequestError
from logitd.frontend.open_params import Body
from logitd.server import schemas
from logitd.server.bodies import PauseBody, TensorsBody, UpdateWeightsBody
from logitd.server.exchange import Pending
from logitd.server.routes.router import Router

logger = logging.getLogger(__name__)

WEIGHT_PATHS = ("/pause", "/update_weights", "/resume", "/reset_prefix_cache")


def folder_of(body: TensorsBody, field: str, root: Path) -> Path:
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
        raise InvalidRequestError(f"{field} must be an existing folder under that of --enable-weight-updates", field)
    return Path(folder)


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
        folder = folder_of(body, "weight_dir", root)
        return Pending(engine.update_weights(folder, version=body.weight_version), updated)

    @router.post("/resume", Body, schemas.WeightState, control=True)
    def resume(body: Body) -> Pending:
        """Go on after /pause."""
        return Pending(engine.resume(), partial(state, "resumed"))

    @router.post("/reset_prefix_cache", Body, schemas.WeightState, control=True)
    def reset_prefix_cache(body: Body) -> Pending:
        """Drop all cached keys, values and scores."""
        return Pending(engine.reset_prefix_cache(), partial(state, "reset"))
