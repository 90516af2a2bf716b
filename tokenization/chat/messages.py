"""OpenAI's messages, in the form that a chat template expects."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from logitd.errors import InvalidRequestError
from logitd.tokenization.chat.probing import REASONING_KEYS, Message, Template

_MOST_MESSAGES = 1 << 15  # A conversation is rendered whole before its length is known, and that cost needs a bound.
_LONGEST_ROLE = 64
_ROLES = ("system", "user", "assistant", "tool")
_INSTRUCTING = ("system", "developer")
_STAND_INS = {"developer": "system", "function": "tool"}  # For OpenAI's other roles, where a template lacks them.
_UNSUPPORTED_KEYS = ("audio", "function_call", "images")


def template_messages(messages: Sequence[Mapping[str, Any]], template: Template) -> list[Message]:
    """Return copies that the template shows whole: content is one string, and tool arguments are objects."""
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise InvalidRequestError("messages must be a list of at least one message.", "messages")
    if len(messages) > _MOST_MESSAGES:
        message = f"messages has {len(messages):,} entries; at most {_MOST_MESSAGES:,} are allowed."
        raise InvalidRequestError(message, "messages", "context_length_exceeded")
    copies = [_message(message, f"messages[{index}]", template) for index, message in enumerate(messages)]
    return _with_system_messages_shown(copies, template)


def _message(sent: Mapping[str, Any], where: str, template: Template) -> Message:
    if not isinstance(sent, Mapping) or not isinstance(sent.get("role"), str):
        raise InvalidRequestError(f"{where} must be an object with a role.", "messages")
    message = {key: value for key, value in sent.items() if value is not None}
    if unsupported := next(filter(message.get, _UNSUPPORTED_KEYS), None):
        raise InvalidRequestError(f"{where}.{unsupported} is not supported.", "messages")
    message["role"] = _role(message["role"], where, template)
    message["content"] = _text(message.get("content", message.get("refusal", "")), where)
    if reasoning := next(filter(None, map(message.get, REASONING_KEYS)), None):
        message = dict.fromkeys(REASONING_KEYS, reasoning) | message
    # Templates test for the key, so an empty list must not stay.
    if calls := message.pop("tool_calls", None):
        if not isinstance(calls, list | tuple):
            raise InvalidRequestError(f"{where}.tool_calls must be a list.", "messages")
        message["tool_calls"] = [_tool_call(call, where) for call in calls]
    return message


def _role(sent: str, where: str, template: Template) -> str:
    if (role := sent.lower()) in _ROLES:
        return role
    if 0 < len(sent) <= _LONGEST_ROLE and (known := next(filter(template.knows_role, (role, sent)), None)):
        return known
    if role in _STAND_INS:
        return _STAND_INS[role]
    message = f"{where}.role is {sent!r:.80}, which this model does not know; use {', '.join(_ROLES)} or developer."
    raise InvalidRequestError(message, "messages")


def _with_system_messages_shown(messages: list[Message], template: Template) -> list[Message]:
    """A system message that the template would drop joins the one before it, or else the user's next turn."""
    shown: list[Message] = []
    joins_next = False
    for message in messages:
        dropped = message["role"] in _INSTRUCTING and template.drops_role(message["role"], later=bool(shown))
        joins_system = dropped and shown and shown[-1]["role"] in _INSTRUCTING
        if joins_system or (joins_next and (dropped or message["role"] == "user")):
            shown[-1]["content"] += f"\n\n{message['content']}"
        else:
            shown.append(message | {"role": "user"} if dropped else message)
        joins_next = dropped and shown[-1]["role"] == "user"
    return shown


def _text(content: Any, where: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list | tuple):
        raise InvalidRequestError(f"{where}.content must be a string or a list of text parts.", "messages")
    texts = []
    for part in content:
        match part:
            case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
                texts.append(text)
            case _:
                message = f'{where}.content takes only text parts, as {{"type": "text", "text": "..."}}.'
                raise InvalidRequestError(message, "messages")
    return "\n".join(texts)


def _tool_call(call: Any, where: str) -> dict[str, Any]:
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise InvalidRequestError(f"Each of {where}.tool_calls needs a function with a name.", "messages")
    return {**call, "function": {"name": function["name"], "arguments": _arguments(function.get("arguments") or {})}}


def _arguments(sent: Any) -> Any:
    """A model's own call comes back here even if it was cut off, or was never JSON."""
    if isinstance(sent, str):
        with suppress(ValueError):
            return json.loads(sent)
        with suppress(ValueError):
            return from_json(sent, allow_partial="trailing-strings")
    return sent
