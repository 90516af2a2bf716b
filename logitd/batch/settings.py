"""The flags of the file commands. A field's description is its help text."""

import os
from pathlib import Path
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, Field, Json

from logitd.frontend.params import MAX_TEMPERATURE, MIN_TEMPERATURE
from logitd.settings import keys_in_environment

_TABLES = "CSV, TSV, JSON, JSON Lines or Parquet, gzipped or not; - is standard input"


class FileSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    default_name: ClassVar[str]

    files: tuple[Path] = Field(description=_TABLES)
    output: Path | None = Field(
        default=None,
        description="a .jsonl, .csv or .tsv file, a .parquet folder, or - for standard output; "
        "by default JSON Lines beside FILE",
    )
    part_seconds: float = Field(default=60, ge=0, description="how often a Parquet part is finished")
    url: str | None = Field(default=None, description="use this running server, and load no model")
    api_key: str = Field(
        default_factory=lambda: next(iter(keys_in_environment()), ""),
        pattern=r"^[!-~]*$",
        repr=False,
        description="that server's key, in place of the first in LOGITD_API_KEY",
    )

    @property
    def destination(self) -> Path:
        if self.output or (file := self.files[0]) == Path("-"):
            return self.output or Path("-")
        file = Path(os.path.abspath(file)) if file.name in ("", "..") else file
        return (file.with_suffix("") if file.suffix.lower() == ".gz" else file).with_suffix(self.default_name)


class ScoreSettings(FileSettings):
    default_name = ".scores.jsonl"

    columns: tuple[str, ...] = Field(
        default=(), max_length=2, description="the column of texts or of messages, or the prompt's and the completion's"
    )
    top_logprobs: int | None = Field(default=None, ge=-1, description="also report the best k; -1 is all")
    temperature: float | None = Field(
        default=None, ge=MIN_TEMPERATURE, le=MAX_TEMPERATURE, description="divides the logits"
    )
    return_entropy: bool = Field(default=False, description="also report each position's entropy")
    score_end_token: bool = Field(default=False, description="score the end token after each text or completion")
    chat_template_kwargs: Json[dict[str, Any]] | None = Field(default=None, description="a JSON object")
    ray_workers: int | None = Field(default=None, ge=1, description="score on this many Ray Data workers")


class ClassifySettings(FileSettings):
    default_name = ".classified.jsonl"

    template: str = Field(description="the prompt, with {name} for a column's value, and {{ and }} for braces")
    labels: tuple[str, ...] = Field(description="two or more, each as it would follow the prompt, with any space")
    chat: bool = Field(default=False, description="make the prompt a user's turn; the labels start the reply")
    system: str | None = Field(default=None, description="a system message before that turn; implies --chat")
    chat_template_kwargs: Json[dict[str, Any]] | None = Field(default=None, description="a JSON object")


class DocumentSettings(FileSettings):
    files: tuple[Path, ...] = Field(  # type: ignore[assignment]
        min_length=1, description=f"text files, each of them one document; or one file of {_TABLES}"
    )
    column: str = Field(default="text", description="the column that holds the documents")
    text: bool = Field(default=False, description="read FILE as one document, whatever its name")
    stride: int | None = Field(default=None, ge=1, description="new tokens in each window; by default the context")


class PerplexitySettings(DocumentSettings):
    default_name = ".perplexity.jsonl"


class CompareSettings(DocumentSettings):
    default_name = ".compared.jsonl"

    b_url: str | None = Field(default=None, description="as --url is for A; B is then a name on that server")
    html: Path | None = Field(default=None, description="also write a page that shows where the two differ most")
