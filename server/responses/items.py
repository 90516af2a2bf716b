"""The three kinds of output item, and the stream events that open, extend and close each."""

import secrets
from abc import ABC, abstractmethod
from typing import ClassVar

from logitd.encoding.logprobs import Json
from logitd.encoding.rows import RowList
from logitd.server.responses import carried_reasoning
from logitd.tokenization.chat.reading import json_object

Entries = RowList | list[Json]  # A list is empty.


class Item(ABC):
    id_prefix: ClassVar[str]

    def __init__(self, index: int) -> None:
        self._id = f"{self.id_prefix}_{secrets.token_hex(16)}"
        self._index = index
        self._pieces: list[str] = []
        self.status = "in_progress"
        self.logprobs: Entries = []

    def open(self) -> list[Json]:
        return [{"type": "response.output_item.added", "output_index": self._index, "item": self.json()}]

    def extend(self, piece: str) -> Json:
        self._pieces.append(piece)
        return self._event("delta", delta=piece)

    def close(self, status: str) -> list[Json]:
        self.status = status
        return [{"type": "response.output_item.done", "output_index": self._index, "item": self.json()}]

    def json(self) -> Json:
        return {"id": self._id, "status": self.status, **self._fields()}

    @abstractmethod
    def _fields(self) -> Json: ...

    @abstractmethod
    def _event(self, stage: str, **fields: object) -> Json:
        """An event about the item's text."""

    def _place(self) -> Json:
        return {"item_id": self._id, "output_index": self._index}

    def _own_logprobs(self) -> Json:
        """OpenAI has logprobs only on messages. On other items the field is left out unless it holds some."""
        return {"logprobs": self.logprobs} if self.logprobs else {}


class Call(Item):
    id_prefix = "fc"

    def __init__(self, index: int, call_id: str, name: str) -> None:
        super().__init__(index)
        self._call_id, self._name = call_id, name

    def finish(self) -> list[Json]:
        """A call is complete if its arguments are, however the reply goes on."""
        arguments = "".join(self._pieces)
        status = "incomplete" if json_object(arguments) is None else "completed"
        return [self._event("done", name=self._name, arguments=arguments), *self.close(status)]

    def _fields(self) -> Json:
        call = {"call_id": self._call_id, "name": self._name, "arguments": "".join(self._pieces)}
        return {"type": "function_call", **call, **self._own_logprobs()}

    def _event(self, stage: str, **fields: object) -> Json:
        return {"type": f"response.function_call_arguments.{stage}", **self._place(), **fields}


class _WithPart(Item):
    """An item whose text is its one content part."""

    part_type: ClassVar[str]

    def open(self) -> list[Json]:
        return [*super().open(), {"type": "response.content_part.added", **self._place(), "part": self._part()}]

    def close(self, status: str) -> list[Json]:
        part = self._part()
        text_done = self._event("done", **{name: part[name] for name in ("text", "logprobs") if name in part})
        part_done = {"type": "response.content_part.done", **self._place(), "part": part}
        return [text_done, part_done, *super().close(status)]

    def _content(self) -> list[Json]:
        return [] if self.status == "in_progress" else [self._part()]

    def _part(self) -> Json:
        return {"type": self.part_type, "text": "".join(self._pieces)}

    def _event(self, stage: str, **fields: object) -> Json:
        return {"type": f"response.{self.part_type}.{stage}", **self._place(), **fields}

    def _place(self) -> Json:
        return super()._place() | {"content_index": 0}


class Reasoning(_WithPart):
    id_prefix, part_type = "rs", "reasoning_text"

    def __init__(self, index: int, carried: bool) -> None:
        super().__init__(index)
        self._carried = carried

    def _fields(self) -> Json:
        fields = {"type": "reasoning", "summary": [], "content": self._content(), **self._own_logprobs()}
        if self._carried and self._pieces:
            fields["encrypted_content"] = carried_reasoning.pack("".join(self._pieces))
        return fields


class Message(_WithPart):
    id_prefix, part_type = "msg", "output_text"

    def _fields(self) -> Json:
        return {"type": "message", "role": "assistant", "content": self._content()}

    def _part(self) -> Json:
        return super()._part() | {"annotations": [], "logprobs": self.logprobs}
