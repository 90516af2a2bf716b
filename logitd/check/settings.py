"""The flags of `logitd check`. A field's description is its help text."""

from pydantic import BaseModel, ConfigDict, Field


class CheckSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    layers: int | None = Field(
        None, ge=1, description="compare only the first so many layers with transformers; by default as many as fit"
    )
