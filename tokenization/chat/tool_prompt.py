"""Puts tools into a conversation: through the template where it writes a known format, and as plain text otherwise."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from logitd.tokenization.chat.probing import Message

_INSTRUCTIONS = """You can call these functions:
<tools>
{tools}
</tools>

To call one, write its name and arguments as JSON, like this:
<tool_call>
{{"name": "function_name", "arguments": {{"argument_name": "value"}}}}
</tool_call>
Its result will come back in <tool_response> tags."""


def spell_out_tools(messages: list[Message], tools: Sequence[Mapping[str, Any]] | None) -> list[Message]:
    """Rewrite tools, calls and results as ordinary turns in the Hermes format, which any template can render."""
    turns: list[Message] = []
    previous_role = None
    for message in messages:
        turn = {key: value for key, value in message.items() if key != "tool_calls"}
        if message["role"] == "tool":
            turn = {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
            if previous_role == "tool":  # Many templates insist that roles alternate.
                turn["content"] = f"{turns.pop()['content']}\n{turn['content']}"
        elif "tool_calls" in message:
            calls = [f"<tool_call>\n{_json(call['function'])}\n</tool_call>" for call in message["tool_calls"]]
            turn["content"] = "\n".join(filter(None, [message["content"], *calls]))
        turns.append(turn)
        previous_role = message["role"]
    if tools:
        # They join the first turn, whatever its role, because some templates refuse a system turn.
        instructions, first = _INSTRUCTIONS.format(tools="\n".join(map(_json, tools))), turns[0]["content"]
        turns[0]["content"] = "\n\n".join(
            [first, instructions] if turns[0]["role"] == "system" else [instructions, first]
        )
    return turns


def shorten_call_ids(messages: list[Message]) -> None:
    """Make every call id nine letters and digits, so that a conversation begun on another model can go on."""
    for message in messages:
        for holder, key in [(message, "tool_call_id"), *((call, "id") for call in message.get("tool_calls", ()))]:
            if key in holder and not (len(sent := str(holder[key])) == 9 and sent.isalnum()):
                holder[key] = hashlib.sha256(ascii(sent).encode()).hexdigest()[:9]


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
