"""Puts tools into a conversation as plain text, for templates that would not show them."""

import json
from typing import Any

from logitd.tokenization.chat.markup import HERMES, CallFormat
from logitd.tokenization.chat.probing import Message, ToolDefinitions

_INSTRUCTIONS = """You can call these functions:
<tools>
{tools}
</tools>

To call one, write its name and arguments as JSON, like this:
{sample}"""


def describe_tools(messages: list[Message], tools: ToolDefinitions, form: CallFormat) -> list[Message]:
    """For a template that writes calls and their results, but not the tools."""
    first, *rest = messages if messages[0]["role"] == "system" else [{"role": "system", "content": ""}, *messages]
    return [first | {"content": "\n\n".join(filter(None, [first["content"], _instructions(tools, form)]))}, *rest]


def spell_out_tools(messages: list[Message], tools: ToolDefinitions) -> list[Message]:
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
        instructions = f"{_instructions(tools, HERMES)}\nIts result will come back in <tool_response> tags."
        first = turns[0]["content"]
        turns[0]["content"] = "\n\n".join(
            [first, instructions] if turns[0]["role"] == "system" else [instructions, first]
        )
    return turns


def _instructions(tools: ToolDefinitions, form: CallFormat) -> str:
    call = form.written_head.replace("NAME", "function_name") + '{"argument_name": "value"}' + form.written_tail
    sample = form.opener + form.written_lead + call + form.written_closer
    return _INSTRUCTIONS.format(tools="\n".join(map(_json, tools or ())), sample=sample)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
