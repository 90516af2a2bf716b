"""A draft model with other ids would cost time and memory, and never guess right."""

from logitd.engine.config import EngineConfig
from logitd.engine.models.checkpoint import locate
from logitd.errors import StartupError
from logitd.tokenization.loading import load_tokenizer
from logitd.tokenization.tokenizer import Tokenizer

_LEAST_SHARED = 0.9  # Models of one family may differ in their special tokens.


def check_draft_tokenizer(config: EngineConfig, served: Tokenizer) -> None:
    if (name := config.speculative_model) in ("ngram", "none") or config.load_format == "dummy":
        return
    own = served.backend.get_vocab().items()
    draft = load_tokenizer(locate(name, None, weights=False), allow_missing=False).backend.get_vocab().items()
    if len(own & draft) < _LEAST_SHARED * min(len(own), len(draft)):
        raise StartupError(f"The draft model {name} has another tokenizer. Choose one of the same family, or ngram.")
