"""Finds the files that the settings name: the model's, its adapters' and its tokenizer's."""

from pathlib import Path
from typing import NamedTuple

from logitd.engine.config import EngineConfig
from logitd.engine.models.checkpoint import CheckpointError, locate
from logitd.engine.models.peft import CONFIG_FILE, read_adapter_config
from logitd.engine.request import DEFAULT_ADAPTER
from logitd.errors import StartupError


class Origin(NamedTuple):
    settings: EngineConfig  # If the model that was given is an adapter, these name its base.
    folder: Path
    adapters: dict[str, Path]
    tokenizer: Path


def find_origin(given: EngineConfig) -> Origin:
    weights = given.load_format != "dummy"
    settings, adapters = given, {}
    folder = tokenizer = locate(given.model, given.revision, weights=weights)
    if (folder / CONFIG_FILE).exists() and not any(folder.glob("model*.safetensors")):
        adapters[DEFAULT_ADAPTER], settings = folder, _with_base(given, folder)
        folder = locate(settings.model, settings.revision, weights=weights)
        tokenizer = tokenizer if (tokenizer / "tokenizer_config.json").exists() else folder
    for name, _, path in (module.partition("=") for module in given.lora_modules):
        if name in adapters:
            raise StartupError(f"--lora-modules gives the name {name} to a second adapter. Choose another.")
        adapters[name] = locate(path, None, weights=True)
    if given.tokenizer:
        tokenizer = locate(given.tokenizer, None, weights=False)
    return Origin(settings, folder, adapters, tokenizer)


def _with_base(given: EngineConfig, adapter: Path) -> EngineConfig:
    try:
        config = read_adapter_config(adapter)
    except CheckpointError as error:
        raise StartupError(f"{given.model} cannot be loaded: {error}.") from error
    if not isinstance(base := config.get("base_model_name_or_path"), str) or not base:
        raise StartupError(f"The adapter {given.model} names no base. Give the base as the model, with --lora-modules.")
    return given.model_copy(update={"model": base, "revision": config.get("revision")})
