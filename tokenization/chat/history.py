"""Rewrites tools and earlier calls where a template would refuse or lose them as OpenAI's API has them."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

from logitd.tokenization.chat.markup import CallFormat
from logitd.tokenization.chat.probing import REASONING_KEYS, Message, Template, ToolDefinitions


def fit_calls(messages: list[Message], template: Template, form: CallFormat, *, for_reply: bool) -> list[Message]:
    """The messages are changed."""
    for message in messages:
        for call in message.get("tool_calls", ()):
            call.setdefault("type", "function")
            arguments = call["function"]["arguments"]
            if template.wants_arguments_as_text:
                text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
                call["function"]["arguments"] = text
            elif form.arguments != "json" and not isinstance(arguments, dict):
                call["function"]["arguments"] = {"arguments": arguments}  # Such a format can only write members.
        if (
            "tool_calls" in message
            and message["content"]
            and "thinking" in message
            and template.takes_one_text_per_call
        ):
            joined = f"{message['thinking']}\n\n{message['content']}"
            message |= dict.fromkeys(REASONING_KEYS, joined) | {"content": ""}
    if for_reply and template.writes_words_after_results:
        _keep_turn_open(messages)
    if form.short_ids:
        _shorten_call_ids(messages)
    return list(_one_call_per_turn(messages)) if template.takes_one_call_per_turn else messages


def fit_tools(tools: ToolDefinitions, template: Template) -> ToolDefinitions:
    return (
        [{**tool, "function": _whole(tool["function"])} for tool in tools or ()]
        if template.needs_whole_tools
        else tools
    )


def _whole(function: Mapping[str, Any]) -> dict[str, Any]:
    parameters = function.get("parameters") or {"type": "object", "properties": {}}
    return {**function, "description": function.get("description") or "", "parameters": parameters}


def _keep_turn_open(messages: list[Message]) -> None:
    """Give the last call's words a message of their own, or the model would be asked to go on after its end of turn."""
    last = max((index for index, message in enumerate(messages) if message["role"] != "tool"), default=0)
    if last < len(messages) - 1 and "tool_calls" in (asked := messages[last]) and asked["content"]:
        messages[last : last + 1] = [{"role": "assistant", "content": asked["content"]}, asked | {"content": ""}]


def _shorten_call_ids(messages: list[Message]) -> None:
    """Make every call id nine letters and digits, so that a conversation begun on another model can go on."""
    for message in messages:
        for holder, key in [(message, "tool_call_id"), *((call, "id") for call in message.get("tool_calls", ()))]:
            if key in holder and not (len(sent := str(holder[key])) == 9 and sent.isalnum()):
                holder[key] = hashlib.sha256(ascii(sent).encode()).hexdigest()[:9]


def _one_call_per_turn(messages: list[Message]) -> Iterator[Message]:
    """Each call is followed by its result: the one with its id, or else the next."""
    waiting = messages[::-1]
    while waiting:
        message = waiting.pop()
        if len(calls := message.get("tool_calls", ())) < 2:
            yield message
            continue
        results = []
        while waiting and waiting[-1]["role"] == "tool":
            results.append(waiting.pop())
        places = {str(call.get("id")): place for place, call in enumerate(calls)}
        answers: dict[int, list[Message]] = {}
        for place, result in enumerate(results):
            own = places.get(str(result.get("tool_call_id", "")), min(place, len(calls) - 1))
            answers.setdefault(own, []).append(result)
        for place, call in enumerate(calls):
            yield ({"role": "assistant", "content": ""} if place else message) | {"tool_calls": [call]}
            yield from answers.get(place, ())
