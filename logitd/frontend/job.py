"""A job is one engine request on the caller's side: what was asked, and the updates that wait to be read."""

from collections.abc import Callable
from functools import cached_property
from hashlib import blake2b

from logitd.engine.request import PromptIds, Request
from logitd.engine.updates import Opening, Update, WeightsId
from logitd.errors import EngineError, InvalidRequestError, UnavailableError
from logitd.tokenization.text import TextPiece

# What Python holds for a sequence, and for an id in a list or a table, in the engine too.
_SEQUENCE_BYTES, _ID_BYTES = 2048, 56
_GENERATED_TOKEN_BYTES = 180  # Besides its score row.


class Prompt:
    """One input as the model sees it."""

    def __init__(self, ids: PromptIds, decode: Callable[[list[int]], str], echo: TextPiece | None = None) -> None:
        self.ids = ids
        self.echo = echo  # The prompt as it was sent, and where each token starts in it.
        self._decode = decode

    @cached_property
    def token_ids(self) -> list[int]:
        return self.ids.between()

    @property
    def text(self) -> str:
        return self._decode(self.ids.between())


def fingerprint(weights: WeightsId, text_settings: str) -> str:
    """Covers all that decides a result's bits: the engine's part, and how text becomes ids and ends."""
    return "fp_" + blake2b(f"{weights.fingerprint} {text_settings}".encode(), digest_size=6).hexdigest()


class Job:
    """`receive` runs on one thread. One reader at a time may work beside it, on any thread."""

    def __init__(self, request: Request, prompts: dict[int, Prompt], text_settings: str) -> None:
        """`prompts` has each prompt under the index of its first sequence."""
        self.request = request
        self.prompts = list(prompts.values())
        self.prompt_tokens = sum(len(prompt.ids) for prompt in self.prompts)
        self.prompt_bytes = sum(
            given.prompt_rows * given.prompt_scores.dtype.itemsize for given in request.sequences if given.prompt_scores
        )
        self.input_bytes = _input_bytes(request)
        self.completion_tokens = 0
        self.weights: list[WeightsId] = []  # Those that its results have come from.
        self._text_settings = text_settings
        self._leads = list(prompts)
        self._openings: dict[int, Opening] = {}
        self._unread: list[list[Update]] = [[] for _ in request.sequences]
        self._unfinished = len(request.sequences)
        self._error: object = None
        self._made_bytes = self._read_bytes = 0  # Two counters, so that each has one writing thread.

    @property
    def done(self) -> bool:
        return not self._unfinished

    @property
    def fingerprint(self) -> str:
        """That of the latest results."""
        return fingerprint(self.weights[-1], self._text_settings)

    @property
    def scheduled_at(self) -> float | None:
        return min(filter(None, (opening.scheduled_at for opening in self._openings.values())), default=None)

    @property
    def cached_tokens(self) -> int:
        return sum(self._openings[lead].cached_tokens for lead in self._leads if lead in self._openings)

    @property
    def held_bytes(self) -> int:
        """The input, the prompt rows that the engine will fill, and the generated tokens that wait to be read."""
        return self.input_bytes + self.prompt_bytes + self._made_bytes - self._read_bytes

    def receive(self, update: Update) -> None:
        if update.opening:
            self._openings[update.sequence] = update.opening
        if not self.weights or self.weights[-1] is not update.weights:
            self.weights.append(update.weights)
        if update.token_id is not None:
            self.completion_tokens += 1
            self._made_bytes += _GENERATED_TOKEN_BYTES + len(update.row)
        if update.finish_reason == "error":
            self._error = update.cause
        self._unread[update.sequence].append(update)
        self._unfinished -= update.finish_reason is not None

    def raise_failure(self) -> None:
        if isinstance(self._error, InvalidRequestError | UnavailableError):  # Such as bans that leave no token to draw.
            raise self._error
        if isinstance(self._error, Exception):
            raise EngineError(f"the engine failed on this request: {self._error}") from self._error

    def _take(self, sequence: int) -> list[Update]:
        unread = self._unread[sequence]
        updates = unread[:]
        del unread[: len(updates)]  # `receive` may have appended since the copy.
        self._read_bytes += sum(_GENERATED_TOKEN_BYTES + len(u.row) for u in updates if u.token_id is not None)
        return updates


def _input_bytes(request: Request) -> int:
    sampling, prompts = request.sampling, {given.prompt for given in request.sequences}
    contexts = {id(prompt.context): len(prompt.context) for prompt in prompts}
    ids = sum(contexts.values()) + sum(len(prompt.own) for prompt in prompts)
    ids += 2 * len(sampling.logit_bias) + len(sampling.allowed_token_ids or ()) + len(sampling.stop_ids)
    return len(request.sequences) * _SEQUENCE_BYTES + ids * _ID_BYTES
