"""The routes with which a trainer swaps in new weights."""

from pathlib import Path
from typing import Any

from logitd.errors import InvalidRequestError
from logitd.server import schemas
from logitd.server.bodies import Body, PauseBody, UpdateWeightsBody
from logitd.server.routes.router import Router

WEIGHT_PATHS = ("/pause", "/update_weights", "/resume", "/reset_prefix_cache")


def add_weight_routes(router: Router, root: Path) -> None:
    engine = router.service.engine
    root = root.resolve()

    def state(status: str) -> dict[str, Any]:
        return {"status": status, "weight_version": engine.weight_version, "system_fingerprint": engine.fingerprint}

    @router.post("/pause", PauseBody, schemas.WeightState, control=True)
    def pause(body: PauseBody) -> dict[str, Any]:
        """Stop computing, and hold new requests until /resume."""
        engine.pause(body.mode)
        return state("paused")

    @router.post("/update_weights", UpdateWeightsBody, schemas.WeightState, control=True)
    def update_weights(body: UpdateWeightsBody) -> dict[str, Any]:
        """Load a checkpoint, whole or not at all."""
        try:
            folder = (root / body.weight_dir).resolve(strict=True)
        except (OSError, ValueError, RuntimeError):
            folder = None
        # One message for both, so that a caller learns nothing about files outside the folder.
        if not folder or not folder.is_relative_to(root) or not folder.is_dir():
            raise InvalidRequestError("weight_dir must be a folder under that of --enable-weight-updates", "weight_dir")
        engine.update_weights(folder)
        return state("updated")

    @router.post("/resume", Body, schemas.WeightState, control=True)
    def resume(body: Body) -> dict[str, Any]:
        """Go on after /pause."""
        engine.resume()
        return state("resumed")

    @router.post("/reset_prefix_cache", Body, schemas.WeightState, control=True)
    def reset_prefix_cache(body: Body) -> dict[str, Any]:
        """Drop all cached keys, values and scores."""
        engine.reset_prefix_cache()
        return state("reset")
