"""A small SentencePiece-style tokenizer, and a chat template in the manner of each tool-calling family."""

import json
from functools import cache

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from logitd.tokenization.chat.tokenizer import ChatTokenizer
from logitd.tokenization.lengths import Length
from tests.support.models import locate_smol, scratch_folder

PIECES_VOCAB_SIZE = 512  # A little more than the tokenizer has.
PIECES_SPECIALS = ["[INST]", "[/INST]", "[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]", "<|python_tag|>"]

WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "Report the weather in a city.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "maxLength": 12}, "unit": {"enum": ["C", "F"]}},
            "required": ["city"],
        },
    },
}
CLOCK = {"type": "function", "function": {"name": "clock", "description": "Tell the time."}}


def _template(call="", *, block="@", between="", opening=""):
    """`block` surrounds the calls of a turn, which go in place of its @."""
    calls = (
        "{% for c in m.tool_calls %}{% set f = c.function %}" + call + "{{ '' if loop.last else BETWEEN }}{% endfor %}"
    ).replace("BETWEEN", repr(between))
    return (
        "{{ bos_token }}" + ("{{ tools | tojson if tools }}" if call else "") + "{% for m in messages %}"
        "{% if m.role != 'assistant' %}[INST] {{ m.content }}[/INST]{% else %}{{ m.content }}"
        "{% if m.tool_calls %}" + block.replace("@", calls) + "{% endif %}{{ eos_token }}{% endif %}"
        "{% endfor %}" + opening
    )


_HERMES_CALL = "<tool_call>\n{{ f | tojson }}\n</tool_call>"
TEMPLATES = {
    "plain": _template(),
    "hermes": _template(_HERMES_CALL, between="\n"),
    "llama": _template('{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}'),
    "mistral list": _template("{{ dict(f, id=c.id) | tojson }}", block="[TOOL_CALLS][@]", between=", "),
    "mistral args": _template(
        "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}", opening="{{ '[THINK]' if enable_thinking }}"
    ),
    "thinking": _template(
        _HERMES_CALL,
        opening="{{ {true: '<think>', false: '<think></think>'}.get(enable_thinking, '') }}",
    ),
}


def chat_ids(tokenizer, messages, length=None, start=False, **options):
    prompt = tokenizer.chat.render(messages, **options)
    return prompt.encoder.encode([prompt.text], length or Length("messages"), start=start)[0].ids


@cache
def smol_tokenizer():
    return ChatTokenizer(locate_smol(), 49152)


@cache
def pieces_tokenizer(template="plain"):
    return ChatTokenizer(pieces_folder(), PIECES_VOCAB_SIZE, chat_template=TEMPLATES[template])


@cache
def pieces_folder():
    """It has byte fallback, adds BOS and a leading space, and was saved with truncation and padding switched on."""
    learner = tokenizers.Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    corpus = ["a cat and a dog sat on the mat in the city", "name arguments banana café 東京", json.dumps(WEATHER)]
    learner.train_from_iterator(corpus, trainers.BpeTrainer(vocab_size=200, show_progress=False))
    learnt = json.loads(learner.to_str())["model"]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *learnt["vocab"]]
    vocabulary, merges = {piece: i for i, piece in enumerate(pieces)}, [tuple(pair) for pair in learnt["merges"]]

    backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    backend.pre_tokenizer = learner.pre_tokenizer
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    backend.add_special_tokens(["<unk>", "<s>", "</s>", *PIECES_SPECIALS])
    tags = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
    backend.add_tokens([tokenizers.AddedToken(tag, normalized=False) for tag in tags])
    backend.enable_truncation(4)
    backend.enable_padding(length=64)

    folder = scratch_folder("pieces")
    PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", unk_token="<unk>"
    ).save_pretrained(folder)
    return folder
