"""What one request may ask for. A field's description is its help text."""

from pydantic import BaseModel, ConfigDict, Field

from logitd.engine.config import EngineConfig
from logitd.errors import InvalidRequestError


class Limits(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    max_n: int = Field(default=128, ge=1, description="samples per prompt")
    max_prompts: int = Field(default=1024, ge=1, description="prompts, or items to score, in one request")
    max_choices: int = Field(default=4096, ge=1, description="prompts times n, or continuations, in one request")
    max_logprob_entries: int = Field(default=20_000_000, ge=1, description="positions x k x choices in one JSON reply")
    max_packed_logprob_entries: int = Field(default=250_000_000, ge=1, description="the same in one packed reply")

    def check(self, limit: str, count: int, field: str, what: str) -> None:
        if count > (allowed := getattr(self, limit)):
            flag = "--" + limit.replace("_", "-")
            raise InvalidRequestError(f"{field} asks for {count:,} {what}; the limit is {allowed:,} ({flag})", field)

    def entries(self, packed: bool) -> int:
        return self.max_packed_logprob_entries if packed else self.max_logprob_entries

    def check_entries(self, count: int, packed: bool, field: str) -> None:
        if packed:
            self.check("max_packed_logprob_entries", count, field, "logprob entries")
        else:
            hint = 'logprob entries as JSON (logprobs_format: "base64" allows more)'
            self.check("max_logprob_entries", count, field, hint)


def check_logprobs_enabled(field: str, config: EngineConfig) -> None:
    if not config.enable_logprob:
        raise InvalidRequestError(f"{field} needs logprobs, which are switched off; see --enable-logprob", field)


def resolve_count(count: int, field: str, config: EngineConfig, vocab_size: int) -> int:
    """Check `logprobs`, `top_logprobs` or `prompt_logprobs`, and return how many alternatives it means."""
    check_logprobs_enabled(field, config)
    ceiling = vocab_size if config.max_logprobs == -1 else config.max_logprobs
    k = vocab_size if count == -1 else count
    if 0 <= k <= ceiling:
        return k
    value = f"-1, which means the whole vocabulary of {vocab_size}" if count == -1 else count
    allowed = f"0 to {ceiling}, or -1 for all" if ceiling == vocab_size else f"0 to {ceiling} (--max-logprobs)"
    raise InvalidRequestError(f"{field} is {value}; this server allows {allowed}", field)
