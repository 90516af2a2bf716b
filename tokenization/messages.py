"""OpenAI's messages, in the form that chat templates expect."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from logitd.errors import InvalidRequestError

Message = dict[str, Any]

_MOST_MESSAGES = 1 << 15  # A conversation is rendered whole before its length is known, and that cost needs a bound.


def template_messages(messages: Sequence[Mapping[str, Any]], template: str) -> list[Message]:
    """Return copies whose content is one string and whose tool arguments are objects."""
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise InvalidRequestError("messages must be a list of at least one message.", "messages")
    if len(messages) > _MOST_MESSAGES:
        message = f"messages has {len(messages):,} entries; at most {_MOST_MESSAGES:,} are allowed."
        raise InvalidRequestError(message, "messages", "context_length_exceeded")
    return [_message(message, f"messages[{index}]", template) for index, message in enumerate(messages)]


def _message(sent: Mapping[str, Any], where: str, template: str) -> Message:
    if not isinstance(sent, Mapping) or not isinstance(sent.get("role"), str):
        raise InvalidRequestError(f"{where} must be an object with a role.", "messages")
    message = {key: value for key, value in sent.items() if value is not None}
    message["content"] = _text(message.get("content", ""), where)
    if message["role"] == "developer" and "developer" not in template:
        message["role"] = "system"
    # Templates test for the key, so an empty list must not stay.
    if calls := message.pop("tool_calls", None):
        if not isinstance(calls, list | tuple):
            raise InvalidRequestError(f"{where}.tool_calls must be a list.", "messages")
        message["tool_calls"] = [_tool_call(call, where) for call in calls]
    return message


def _text(content: Any, where: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list | tuple):
        raise InvalidRequestError(f"{where}.content must be a string or a list of text parts.", "messages")
    for part in content:
        if not isinstance(part, Mapping) or part.get("type") != "text" or not isinstance(part.get("text"), str):
            raise InvalidRequestError(
                f'{where}.content takes only text parts, as {{"type": "text", "text": "..."}}.', "messages"
            )
    return "\n".join(part["text"] for part in content)


def _tool_call(call: Any, where: str) -> dict[str, Any]:
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise InvalidRequestError(f"Each of {where}.tool_calls needs a function with a name.", "messages")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError) as error:
            raise InvalidRequestError(
                f"The arguments in {where}.tool_calls are not JSON: {error}", "messages"
            ) from None
    return {**call, "function": {"name": function["name"], "arguments": arguments}}
