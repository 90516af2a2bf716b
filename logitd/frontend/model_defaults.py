"""What a model's own files say about generating."""

import json
from pathlib import Path
from typing import Any

from logitd.errors import InvalidRequestError, StartupError
from logitd.frontend.params import SamplingParams

_SAMPLING_FIELDS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


def end_token_ids(folder: Path) -> set[int]:
    ids: set[int] = set()
    for name in ("config.json", "generation_config.json"):
        value = _read(folder / name).get("eos_token_id")
        ids.update(value if isinstance(value, list) else [] if value is None else [value])
    return ids


def sampling_defaults(folder: Path) -> dict[str, Any]:
    """Return request fields for `--generation-config auto`."""
    config = _read(path := folder / "generation_config.json")
    values: dict[str, Any] = {name: config.get(name) for name in _SAMPLING_FIELDS}
    values["max_tokens"] = config.get("max_new_tokens")
    try:
        return SamplingParams(**values).model_dump(exclude_unset=True)
    except InvalidRequestError as error:
        raise StartupError(f"Correct {path}, or drop --generation-config auto: {error}") from None


def _read(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (ValueError, TypeError) as error:
        raise StartupError(f"Correct {path}, which is not a JSON object: {error}") from None
