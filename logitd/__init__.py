"""logitd: logprobs from language models."""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from logitd.errors import EngineError, InvalidRequestError, LogitdError, StartupError

if not all(Path(__file__).with_name(part).is_dir() for part in ("engine", "server", "tokenization")):
    raise ImportError(
        "logitd/engine, logitd/server and logitd/tokenization must be symbolic links, and this checkout lacks them. "
        "Clone with `git clone -c core.symlinks=true`; on Windows, clone inside WSL."
    )

if TYPE_CHECKING:
    from logitd.frontend.outputs import CompletionOutput, Logprob, Logprobs, RequestOutput, Score, ScoreOutput
    from logitd.frontend.params import SamplingParams
    from logitd.llm import LLM
    from logitd.packed import unpack

__all__ = [
    "LLM",
    "CompletionOutput",
    "EngineError",
    "InvalidRequestError",
    "LogitdError",
    "Logprob",
    "Logprobs",
    "RequestOutput",
    "SamplingParams",
    "Score",
    "ScoreOutput",
    "StartupError",
    "unpack",
]

# Loaded on first use, so that a client which only reads replies pays for neither pydantic nor torch.
_MODULES = {"LLM": "llm", "SamplingParams": "frontend.params", "unpack": "packed"}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'logitd' has no attribute {name!r}")
    return getattr(import_module("logitd." + _MODULES.get(name, "frontend.outputs")), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
