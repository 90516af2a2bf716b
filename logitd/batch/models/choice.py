"""From flags to a model."""

from dataclasses import dataclass, field

from logitd.batch.models.base import Model
from logitd.engine.config import EngineConfig
from logitd.errors import StartupError
from logitd.frontend.limits import Limits

# The engine's settings that change a result. The others may differ between a run and its resumption.
DECISIVE = {"model", "revision", "load_format", "dtype", "chat_template", "trust_special_tokens"}
DECISIVE_IF_SET = {"quantization", "tokenizer", "lora_modules"}


@dataclass(frozen=True)
class ModelChoice:
    config: EngineConfig
    limits: Limits = field(default_factory=Limits)
    url: str | None = None
    api_key: str = field(default="", repr=False)

    def __post_init__(self) -> None:
        if self.url and (unused := self._flags() or sorted(self.limits.model_fields_set)):
            flag = unused[0].replace("_", "-")
            raise StartupError(f"--{flag} has no effect on a running server; give it to `logitd serve`")

    @property
    def title(self) -> str:
        flags = (
            f"--{name.replace('_', '-')} {getattr(self.config, name)}"
            for name in self._flags()
            if name in DECISIVE | DECISIVE_IF_SET
        )
        if not self.url:
            return " ".join([self.config.model, *flags])
        address = self.url.rpartition("@")[2]
        return f"{self._name} at {address}" if self._name else address

    def open(self, *, forgets: bool) -> Model:
        # Each import is slow, and a mistake in the input need not wait for either.
        if self.url:
            from logitd.batch.models.remote import RemoteModel

            return RemoteModel(self.url, self.api_key, self._name)
        from logitd.batch.models.local import LocalModel

        return LocalModel(self.config, self.limits, forgets=forgets)

    @property
    def _name(self) -> str | None:
        return self.config.model if "model" in self.config.model_fields_set else None

    def _flags(self) -> list[str]:
        return sorted(self.config.model_fields_set - {"model"})
