"""Flags, from keywords or the command line, dealt out to the settings models."""

import os
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from logitd.errors import StartupError

Settings = TypeVar("Settings", bound=BaseModel)


def split_settings(flags: Mapping[str, Any], *models: type[BaseModel]) -> list[Any]:
    """Return one instance of each model."""
    if unknown := set(flags).difference(*(model.model_fields for model in models)):
        raise StartupError(f"{min(unknown)} is not a setting; see `logitd serve --help`")
    return [read_settings(model, flags) for model in models]


def read_settings(
    model: type[Settings], flags: Mapping[str, Any], spell: Callable[[str], str] = str, advice: str = ""
) -> Settings:
    """Build a model from those flags that are its fields. A mistake names its field as `spell` writes it."""
    try:
        return model(**{name: flags[name] for name in model.model_fields if name in flags})
    except ValidationError as error:
        mistake = error.errors()[0]  # Its input is left out, since that may be a key.
        where = spell(str(mistake["loc"][0])) + ": " if mistake["loc"] else ""
        raise StartupError(f"{where}{mistake['msg']}{advice}") from None


def keys_in_environment() -> list[str]:
    return os.environ.get("LOGITD_API_KEY", "").replace(",", " ").split()
