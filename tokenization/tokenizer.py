"""A model's tokenizer: text and conversations to ids, and the tables that turn ids back."""

import inspect
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers
from jinja2 import TemplateSyntaxError
from transformers import AutoTokenizer, PreTrainedTokenizerFast
from transformers.utils.chat_template_utils import render_jinja_template

from logitd.errors import InvalidRequestError, StartupError
from logitd.tokenization.lengths import batches, needed_part, too_long
from logitd.tokenization.literal import LiteralSpecials
from logitd.tokenization.markup import CallFormat, find_call_format
from logitd.tokenization.messages import Message, template_messages
from logitd.tokenization.tool_prompt import (
    PROBE_DESCRIPTION,
    PROBE_MESSAGES,
    PROBE_QUESTION,
    PROBE_TOOLS,
    shorten_call_ids,
    spell_out_tools,
)
from logitd.tokenization.vocabulary import read_token_bytes, token_string

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")
_LONGEST_BAD_WORD = 256
_RESERVED_TEMPLATE_KWARGS = {
    *inspect.signature(PreTrainedTokenizerFast.apply_chat_template).parameters,
    "conversations",
    "messages",
} - {"documents"}


class Tokenizer:
    """Safe to share between threads. Encoding releases the GIL.

    `chat_template` is a template's text, in place of the model's. With `allow_missing`, a folder that has no tokenizer
    gets one with an id per byte, which serves random weights.
    """

    def __init__(
        self,
        folder: Path,
        vocab_size: int,
        *,
        chat_template: str | None = None,
        trust_special_tokens: bool = False,
        allow_missing: bool = False,
    ) -> None:
        self._source = _load(Path(folder), allow_missing)
        if chat_template is not None:
            self._source.chat_template = chat_template
            try:
                render_jinja_template([], chat_template=chat_template)  # With no conversation, it only compiles.
            except TemplateSyntaxError as error:
                raise StartupError(f"Fix line {error.lineno} of the chat template: {error.message}") from None
        self.backend: tokenizers.Tokenizer = self._source.backend_tokenizer
        self.backend.no_truncation()
        self.backend.no_padding()
        self._literal = None if trust_special_tokens else LiteralSpecials(self.backend)

        self.vocab_size = vocab_size
        self.bos_token: str | None = self._source.bos_token
        self.eos_token: str | None = self._source.eos_token
        self.pad_token: str | None = self._source.pad_token
        self.eos_token_id: int | None = self._source.eos_token_id
        added = {i: token for i, token in self.backend.get_added_tokens_decoder().items() if i < vocab_size}
        self.added_ids: dict[str, int] = {token.content: i for i, token in added.items()}
        self.special_ids = frozenset(i for i, token in added.items() if token.special)
        self.token_bytes = read_token_bytes(self.backend, vocab_size)
        self.token_strings = [token_string(i, data) for i, data in enumerate(self.token_bytes)]
        self._text_tables: dict[frozenset[int], list[bytes]] = {}

    def encode(
        self,
        texts: Sequence[str],
        *,
        add_special_tokens: bool = True,
        limit: int | None = None,
        keep: int | None = None,
        param: str = "prompt",
    ) -> list[list[int]]:
        """Encode raw texts, in which special tokens count.

        Of each, only the last `keep` tokens are returned. Without `keep`, one of over `limit` tokens is refused.
        """
        return self._encode(texts, add_special_tokens, limit, keep, param)

    def encode_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        continuations: Sequence[str] = ("",),
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        add_special_tokens: bool = False,
        limit: int | None = None,
        keep: int | None = None,
    ) -> list[list[int]]:
        """Encode a conversation jointly with each of `continuations`, which are raw texts."""
        if add_generation_prompt and continue_final_message:
            raise InvalidRequestError(
                "continue_final_message needs add_generation_prompt to be false.", "continue_final_message"
            )
        options = dict(chat_template_kwargs or {})
        if reserved := sorted(_RESERVED_TEMPLATE_KWARGS.intersection(options)):
            raise InvalidRequestError(f"chat_template_kwargs cannot set {reserved[0]}.", "chat_template_kwargs")
        options |= {"add_generation_prompt": add_generation_prompt, "continue_final_message": continue_final_message}
        template = self.template_for(tools)
        if template is None:
            raise InvalidRequestError(
                "This model has no chat template. Send a plain prompt, or start with --chat-template.", "messages"
            )
        conversation = template_messages(messages, template)
        try:
            if tools or any("tool_calls" in message or message["role"] == "tool" for message in conversation):
                if self.call_format is None:
                    conversation, tools = spell_out_tools(conversation, tools), None
                elif self.call_format.short_ids:
                    shorten_call_ids(conversation)
            hidden = self._literal.hide(conversation) if self._literal else conversation
        except RecursionError:
            raise InvalidRequestError("messages or tools are nested too deeply.", "messages") from None
        prompt = self._render(hidden, tools, options)
        texts = [prompt + continuation for continuation in continuations]
        literal = None if hidden == conversation else self._literal
        return self._encode(texts, add_special_tokens, limit, keep, "messages", literal)

    def decode(self, ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        """Undo `encode` for a whole text. Unlike `TextStream`, this drops the space that SentencePiece puts first."""
        text: str = self.backend.decode_batch([list(ids)], skip_special_tokens=skip_special_tokens)[0]
        return text

    def text_table(self, skip_special_tokens: bool, keep: Collection[int] = ()) -> list[bytes]:
        """Return the bytes that each id adds to a reply's text. The ids in `keep` are never skipped."""
        if not skip_special_tokens:
            return self.token_bytes
        key = frozenset(keep)
        if key not in self._text_tables:
            table = self.token_bytes.copy()
            for token_id in self.special_ids - key:
                table[token_id] = b""
            self._text_tables[key] = table
        return self._text_tables[key]

    def bad_word_ids(self, words: Sequence[str]) -> tuple[tuple[int, ...], ...]:
        """Return the id sequences that spell each word, bare and after a space."""
        if not all(word.strip() and len(word) <= _LONGEST_BAD_WORD for word in words):
            message = f"Each of bad_words must have 1 to {_LONGEST_BAD_WORD} characters, and not only spaces."
            raise InvalidRequestError(message, "bad_words")
        bare = [word.lstrip() for word in words]
        spellings = [lead + word for word in bare for lead in ("", " ", "\n")]
        batch = self.encode(spellings, add_special_tokens=False, param="bad_words")
        # SentencePiece puts a space before a text, so there the bare word shows only after a line break.
        for ids in batch[2::3]:
            del ids[: next((n for n, i in enumerate(ids) if self.token_bytes[i].strip()), 0)]
        return tuple(dict.fromkeys(tuple(ids) for ids in batch if ids))

    def template_for(self, tools: Sequence[Mapping[str, Any]] | None = None) -> str | None:
        """Return the chat template's text. A few models keep a second one for requests with tools."""
        templates: str | dict[str, str] | None = self._source.chat_template
        if isinstance(templates, dict):
            return (templates.get("tool_use") if tools else None) or templates.get("default")
        return templates

    @property
    def chat_template(self) -> str | None:
        return self.template_for()

    @cached_property
    def end_of_turn_id(self) -> int | None:
        """The token with which the template closes an assistant's turn, or else the end of text."""
        turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "LAST WORDS"}]
        try:
            closing = self._render(turns, None, {}).partition("LAST WORDS")[2]
        except InvalidRequestError:
            return self.eos_token_id
        ids = self.encode([closing], add_special_tokens=False)[0]
        return next((i for i in ids if i in self.special_ids), self.eos_token_id)

    @cached_property
    def call_format(self) -> CallFormat | None:
        """The format in which the template writes tool calls; None if it writes none, or one that we cannot read."""
        try:
            before, _, after = self._render(PROBE_MESSAGES, PROBE_TOOLS, {}).partition(PROBE_QUESTION)
        except InvalidRequestError:
            return None
        return find_call_format(after) if PROBE_DESCRIPTION in before + after else None

    @cached_property
    def _start_ids(self) -> list[int]:
        return [i for i in self.encode([""])[0][:1] if i == self._source.bos_token_id]

    def _render(
        self, messages: list[Message], tools: Sequence[Mapping[str, Any]] | None, options: dict[str, Any]
    ) -> str:
        try:
            text: str = self._source.apply_chat_template(
                messages,
                tools=[dict(tool) for tool in tools] if tools else None,
                chat_template=self.template_for(tools),
                tokenize=False,
                **options,
            )
        except Exception as error:  # A template is a program, and can raise anything.
            raise InvalidRequestError(f"The chat template refused these messages: {error!s:.300}", "messages") from None
        return text

    def _encode(
        self,
        texts: Sequence[str],
        add_special_tokens: bool,
        limit: int | None,
        keep: int | None,
        param: str,
        literal: LiteralSpecials | None = None,
    ) -> list[list[int]]:
        encoder, model_ids = literal.encoder if literal else (self.backend, {})
        results: list[list[int]] = [[] for _ in texts]
        for batch in batches(texts):
            parts = [literal.swap(texts[index]) if literal else texts[index] for index in batch]
            parts = [needed_part(encoder, part, limit, keep, param) for part in parts]
            encodings = encoder.encode_batch_fast(parts, add_special_tokens=add_special_tokens)
            for index, encoding in zip(batch, encodings, strict=True):
                ids = encoding.ids
                if literal:  # Its encoder adds no tokens, and numbers the special ones in its own way.
                    ids = (self._start_ids if add_special_tokens else []) + [model_ids.get(i, i) for i in ids]
                if add_special_tokens and len(ids) > 1 and ids[0] == ids[1] and ids[:1] == self._start_ids:
                    del ids[0]  # The text had its own BOS.
                results[index] = self._checked(ids[-keep:] if keep else ids, limit, param)
        return results

    def _checked(self, ids: list[int], limit: int | None, param: str) -> list[int]:
        if limit is not None and len(ids) > limit:
            raise too_long(str(len(ids)), limit, param)
        if ids and max(ids) >= self.vocab_size:
            token = self.backend.id_to_token(max(ids))
            raise InvalidRequestError(f"{param} holds the token {token!r}, which this model's weights lack.", param)
        return ids


def _load(folder: Path, allow_missing: bool) -> Any:
    if not any((folder / name).exists() for name in _TOKENIZER_FILES):
        if not allow_missing:
            raise StartupError(f"{folder} has no tokenizer; put the model's tokenizer.json there.")
        alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        backend = tokenizers.Tokenizer(tokenizers.models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = tokenizers.decoders.ByteLevel()
        return PreTrainedTokenizerFast(tokenizer_object=backend)
    try:
        source = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        reason = " ".join(str(error).split())
        raise StartupError(f"The tokenizer in {folder} cannot be read; fetch it again ({reason:.200}).") from error
    if not hasattr(source, "backend_tokenizer"):
        raise StartupError(f"The tokenizer in {folder} has no fast form; put a tokenizer.json there.")
    return source
