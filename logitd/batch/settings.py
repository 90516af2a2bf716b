"""The flags of `logitd score`. A field's description is its help text."""

from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field


class ScoreSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    file: Path = Field(description="JSON Lines, with one /v1/logprobs request on each line")
    output: Path | None = Field(
        default=None,
        description="a JSON Lines file, a folder whose name ends in .parquet, or - for standard output; "
        "by default NAME.scores.jsonl beside FILE",
    )
    part_seconds: float = Field(default=60, ge=0, description="how often a Parquet part is finished")
    ray_workers: int | None = Field(default=None, ge=1, description="score on this many Ray Data workers")

    @property
    def destination(self) -> Path:
        return self.output or self.file.with_suffix(".scores.jsonl")

    @property
    def parquet(self) -> bool:
        return self.destination.suffix == ".parquet"
