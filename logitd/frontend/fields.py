"""The base of every request model, and the field types that they share."""

import reprlib
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, SkipValidation, ValidationError

from logitd.errors import InvalidRequestError


def check_text(text: str) -> str:
    """JSON and Python can both hold half of a surrogate pair, which no tokenizer or log can take."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidRequestError(f"the text holds a lone surrogate at {error.start}") from None
    return text


def _refuse_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise InvalidRequestError(f"expected an integer, got {str(value).lower()}")
    return value


Text = Annotated[str, AfterValidator(check_text)]
Int = Annotated[int, BeforeValidator(_refuse_boolean)]
Count = Annotated[Int, Field(description="null is off, 0 the actual token alone, k adds the best k, -1 all")]
Objects = Annotated[list[dict[str, Any]], Field(fail_fast=True)]
LogprobsFormat = Literal["json", "base64"]

# These can hold millions of values, so they are checked where they are used, length first. These make the schema.
TokenIds = SkipValidation[list[int]]
TextOrIds = SkipValidation[str | list[int]]
Prompts = SkipValidation[str | list[int] | list[str] | list[list[int]] | None]
Messages = SkipValidation[list[dict[str, Any]]]


class RequestModel(BaseModel):
    """Null means omitted, and a bad value raises `InvalidRequestError` naming its field."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    def __init__(self, /, **fields: Any) -> None:
        try:
            super().__init__(**{name: value for name, value in fields.items() if value is not None})
        except ValidationError as error:
            raise _first_mistake(error) from None

    def refuse_extra(self, fields: Mapping[str, Any], reason: str) -> None:
        """Where unknown fields are ignored, these may only be empty, off, or the harmless value given with them."""
        for name, value in (self.model_extra or {}).items():
            if name in fields and value != fields[name]:
                off = value is False and fields[name] is not True
                if not (off or value in ("", [], {})):
                    raise InvalidRequestError(f"{name} {reason}", name)


def defaults_of(model: type[BaseModel], *names: str) -> dict[str, Any]:
    """The default of each of these fields, or of all."""
    return {
        name: model.model_fields[name].get_default(call_default_factory=True) for name in names or model.model_fields
    }


def _first_mistake(error: ValidationError) -> InvalidRequestError:
    detail = error.errors(include_url=False)[0]
    # Pydantic's path also has list indices and the names of union members.
    field = str(detail["loc"][0]) if detail["loc"] else None
    cause = detail.get("ctx", {}).get("error")
    if not isinstance(cause, InvalidRequestError):
        got = "" if detail["type"] == "missing" else f", got {reprlib.repr(detail['input'])}"
        return InvalidRequestError(f"{field or 'request'}: {detail['msg']}{got}", field)
    if field is None:
        return cause
    return InvalidRequestError(f"{field}: {cause}", f"{field}.{cause.param}" if cause.param else field)
