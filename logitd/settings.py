"""Flags given as keywords, dealt out to the settings models."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, ValidationError

from logitd.errors import StartupError


def split_settings(flags: Mapping[str, Any], *models: type[BaseModel]) -> list[Any]:
    """Return one instance of each model."""
    if unknown := set(flags).difference(*(model.model_fields for model in models)):
        raise StartupError(f"{min(unknown)} is not a setting; see `logitd serve --help`")
    try:
        return [model(**{name: flags[name] for name in model.model_fields if name in flags}) for model in models]
    except ValidationError as error:
        mistake = error.errors()[0]
        raise StartupError(f"{mistake['loc'][0]}: {mistake['msg']}") from None
