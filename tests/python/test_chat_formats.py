"""A tool loop on a random model under each family's template: the reply ends, streams and goes back as history."""

import json
import shutil

import jsonschema
import pytest

from logitd import LLM, SamplingParams
from tests.support.models import tiny_model
from tests.support.real_templates import VOCAB_SIZE, folder_for, template_text
from tests.support.tokenizers import WEATHER


@pytest.mark.parametrize(
    ("name", "end", "favoured"),
    [
        ("gptoss", "<|call|>", ["<|end|>"]),
        ("glm4moe", "<|observation|>", []),
        ("gemma4_v10", "<|tool_response>", []),
        ("qwen3_5_nothink", "<|im_end|>", []),
        ("deepseekv3_v5", "<｜end▁of▁sentence｜>", []),
    ],
)
def test_a_call_is_made_scored_and_answered(tmp_path, name, end, favoured):
    for source in (tiny_model(vocab_size=VOCAB_SIZE), folder_for(template_text(name), False)):
        shutil.copytree(source, tmp_path, dirs_exist_ok=True)
    messages = [{"role": "user", "content": "Is it cold in Oslo?"}]
    options = {"tools": [WEATHER], "chat_template_kwargs": {"enable_thinking": False}}
    forced = options | {"tool_choice": {"type": "function", "function": {"name": "weather"}}, "use_tqdm": False}
    with LLM(tmp_path, max_model_len=2048) as llm:
        bias = {llm.tokenizer.added_ids[token]: 100 for token in (end, *favoured)}
        params = SamplingParams(seed=0, max_tokens=300, logit_bias=bias)
        [reply] = llm.chat(messages, params, **forced)[0].outputs
        [call] = reply.tool_calls
        assert (reply.text, reply.finish_reason, llm.tokenizer.decode(reply.token_ids[-1:])) == ("", "tool_calls", end)
        jsonschema.validate(json.loads(call.arguments), WEATHER["function"]["parameters"])
        deltas = [delta.outputs[0] for delta in llm.chat(messages, params, stream=True, **forced)]
        assert "".join(piece.arguments for delta in deltas for piece in delta.tool_calls) == call.arguments

        made = {"id": call.id, "function": {"name": call.name, "arguments": call.arguments}}
        messages += [
            {"role": "assistant", "content": None, "reasoning": reply.reasoning, "tool_calls": [made]},
            {"role": "tool", "tool_call_id": call.id, "content": "-3 C"},
        ]
        [score] = llm.score(messages=messages, **options).results
        own, rest = (llm.tokenizer.decode(score.token_ids[mask]) for mask in (score.loss_mask, ~score.loss_mask))
        assert ("weather" in own, own.endswith(end), "-3 C" in rest) == (True, True, True)
