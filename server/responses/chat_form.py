"""Input items, tools and formats, as chat spells them. Whatever chat checks anyway is left to it."""

import re
import reprlib
from typing import Any

from logitd.encoding.logprobs import Json
from logitd.errors import InvalidRequestError
from logitd.server.responses import carried_reasoning
from logitd.tokenization.chat.tools import NAME_PATTERN

NO_STATE = "needs stored state, and logitd keeps none; send the whole conversation in input"
_FUNCTION = '{"type": "function", "name": ...}'
_FUNCTION_KEYS = ("name", "description", "parameters", "strict")
_ITEM_KEYS = ("type", "id", "status", "phase")  # They say nothing to the model.


def messages(instructions: str | None, items: Any) -> list[Json]:
    """The reasoning, text and calls of one turn are separate items, and become one message."""
    if not isinstance(items, str | list):
        raise InvalidRequestError(f"input must be a text or a list of items, got {reprlib.repr(items)}", "input")
    turns: list[Json] = [{"role": "system", "content": instructions}] if instructions else []
    for index, item in enumerate([{"role": "user", "content": items}] if isinstance(items, str) else items):
        message = _message(item, f"input[{index}]")
        if turns and _continues(turns[-1], message):
            turns[-1].setdefault("tool_calls", []).extend(message.pop("tool_calls", ()))
            turns[-1].update(message)
        elif message:
            turns.append(message)
    return turns


def _continues(turn: Json, message: Json) -> bool:
    if not turn["role"] == message.get("role") == "assistant":
        return False
    return "reasoning" not in message and not ("content" in turn and "content" in message)


def _message(item: Any, where: str) -> Json:
    """Empty for an item that says nothing."""
    match item:
        case {"role": str(), "content": content} if item.get("type") in (None, "message"):
            if item.get("tool_calls"):
                raise InvalidRequestError(f"{where} has tool_calls; send each as a function_call item", "input")
            fields = {key: value for key, value in item.items() if key not in (*_ITEM_KEYS, "tool_calls")}
            return fields | {"content": _parts(content, f"{where}.content")}
        case {"type": "function_call", "call_id": str(call_id), "name": str(name), "arguments": arguments}:
            call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
            return {"role": "assistant", "tool_calls": [call]}
        case {"type": "function_call_output", "call_id": str(call_id), "output": output}:
            return {"role": "tool", "tool_call_id": call_id, "content": _parts(output, f"{where}.output")}
        case {"type": "reasoning"}:
            text = _reasoning(item, where)
            return {"role": "assistant", "reasoning": text} if text else {}
        case {"id": _} if item.get("type") in (None, "item_reference"):
            raise InvalidRequestError(f"{where} refers to an earlier item, which {NO_STATE}", "input")
    raise InvalidRequestError(
        f"{where} must be a message (with role and content), reasoning, a function_call (with call_id, name and "
        f"arguments) or a function_call_output (with call_id and output), got {reprlib.repr(item)}",
        "input",
    )


def _reasoning(item: Json, where: str) -> str:
    if item.get("content") or not item.get("encrypted_content"):
        parts = _parts(item.get("content") or item.get("summary") or [], f"{where}.content")
        return "\n".join(part["text"] for part in parts)
    try:
        return carried_reasoning.unpack(item["encrypted_content"])
    except ValueError:
        raise InvalidRequestError(f"{where}.encrypted_content is not from logitd; leave it out", "input") from None


def _parts(content: Any, where: str) -> list[Json]:
    texts = []
    for part in content if isinstance(content, list) else [content]:
        match part:
            case str(text) | {"type": "refusal", "refusal": str(text)}:
                texts.append(text)
            case {"type": "input_text" | "output_text" | "reasoning_text" | "summary_text" | "text", "text": str(text)}:
                texts.append(text)
            case _:
                raise InvalidRequestError(f"{where} takes only text, got {reprlib.repr(part)}", "input")
    return [{"type": "text", "text": text} for text in texts]


def tool(sent: Json) -> Json:
    match sent:
        case {"type": "function", "name": str(name)} if re.fullmatch(NAME_PATTERN, name):
            if sent.get("defer_loading") or sent.get("allowed_callers") not in (None, ["direct"]):
                raise InvalidRequestError(f"{name} must be a tool that the model sees and calls directly", "tools")
            function = {key: value for key, value in sent.items() if key in _FUNCTION_KEYS and value is not None}
            return {"type": "function", "function": function}
    raise InvalidRequestError(
        f"each of tools must be {_FUNCTION}, with a name of up to 128 letters, digits and _.:/- signs; "
        f"logitd runs no tools of its own. Got {reprlib.repr(sent)}",
        "tools",
    )


def tool_choice(sent: str | Json) -> str | Json:
    match sent:
        case str():
            return sent
        case {"type": "allowed_tools", "mode": "auto" | "required" as mode, "tools": [*tools]}:
            return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [*map(_chosen, tools)]}}
    return _chosen(sent)


def _chosen(sent: Any) -> Json:
    match sent:
        case {"type": "function", "name": str(name)}:
            return {"type": "function", "function": {"name": name}}
    raise InvalidRequestError(
        f"tool_choice must be none, auto, required, {_FUNCTION} or "
        '{"type": "allowed_tools", "mode": "auto" or "required", "tools": [...]}',
        "tool_choice",
    )


def response_format(text_format: Json) -> Json:
    match text_format:
        case {"type": "json_schema", "schema": {**schema}}:
            return {"type": "json_schema", "json_schema": {"schema": schema}}
        case {"type": "text" | "json_object"}:
            return text_format
    raise InvalidRequestError(
        'text.format must be of type text or json_object, or {"type": "json_schema", "name": ..., "schema": {...}}',
        "text.format",
    )
