"""Lines become records, in order, with a bounded window of them in the engine."""

from collections import deque
from collections.abc import Generator, Iterable
from typing import Any, NamedTuple

from logitd.batch import jsonl, parquet
from logitd.batch.lines import parse
from logitd.batch.records import Line, Record
from logitd.engine.config import EngineConfig
from logitd.engine.engine import Engine
from logitd.errors import EngineError, InvalidRequestError, LogitdError
from logitd.frontend.dispatch import BlockingDispatcher
from logitd.frontend.frontend import Frontend
from logitd.frontend.limits import Limits
from logitd.frontend.open_params import ANY_MODEL, ScoreBody
from logitd.frontend.scoring import Scoring

# The window is full at any of these. Each is several steps' worth for the largest card.
_LINES, _TOKENS, _RESULT_BYTES = 1024, 1 << 18, 1 << 28


class _Pending(NamedTuple):
    line: Line
    id: Any
    outcome: Scoring | LogitdError
    share: float  # Of the window.


class Scorer:
    def __init__(self, config: EngineConfig, limits: Limits, as_parquet: bool) -> None:
        self.engine = Engine(config)
        self._frontend = Frontend(self.engine, config, limits)
        self.fingerprint = self._frontend.fingerprint()
        self._encoder = (parquet.Encoder if as_parquet else jsonl.Encoder)(self._frontend.tokenizer)

    def records(self, lines: Iterable[Line]) -> Generator[Record, None, None]:
        window: deque[_Pending] = deque()
        with BlockingDispatcher(self.engine) as dispatcher:
            filled = 0.0
            for line in lines:
                window.append(pending := self._start(line, dispatcher))
                filled += pending.share
                while window and filled >= 1:
                    filled -= window[0].share
                    yield self._finish(window.popleft(), dispatcher)
            while window:
                yield self._finish(window.popleft(), dispatcher)

    def _start(self, line: Line, dispatcher: BlockingDispatcher) -> _Pending:
        given_id, share = None, max(1 / _LINES, len(line.data or b"") / _RESULT_BYTES)
        try:
            fields = parse(line)
            given_id = fields.pop("id", None)
            request = ScoreBody(**fields)
            request.log_unknown_fields()
            if request.model not in (*ANY_MODEL, model := self._frontend.config.model):
                raise InvalidRequestError(f"model is {request.model!r:.200}, but --model is {model!r}", "model")
            job = self._frontend.score(request)
        except InvalidRequestError as error:
            return _Pending(line, given_id, error.with_traceback(None), share)
        dispatcher.start(job)
        return _Pending(line, given_id, job, max(share, job.prompt_tokens / _TOKENS, job.held_bytes / _RESULT_BYTES))

    def _finish(self, pending: _Pending, dispatcher: BlockingDispatcher) -> Record:
        line, outcome, fingerprint = pending.line, pending.outcome, self.fingerprint
        head = {"line": line.number, "digest": line.digest, "system_fingerprint": fingerprint, "id": pending.id}
        if isinstance(outcome, Scoring):
            while not outcome.done:
                dispatcher.wait()
            try:
                return Record(line, fingerprint, False, self._encoder.result(head, outcome))
            except EngineError as error:
                if self.engine.failure:  # No fault of this line's, so a later run must score it.
                    raise
                outcome = error
        return Record(line, fingerprint, True, self._encoder.error(head, outcome))
