"""Requests become jobs. Every mistake of the caller's is found here, before the engine sees anything."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from logitd.engine.config import EngineConfig
from logitd.engine.engine import Engine
from logitd.engine.request import Request, Sampling, SequenceInput
from logitd.engine.scores import ScoreSpec
from logitd.engine.updates import WeightsId
from logitd.errors import InvalidRequestError, StartupError
from logitd.frontend.draft_check import check_draft_tokenizer
from logitd.frontend.generation import Generation, Source
from logitd.frontend.inputs import Inputs, as_list, split_prompts
from logitd.frontend.job import Prompt, fingerprint
from logitd.frontend.limits import Limits, check_logprobs_enabled
from logitd.frontend.model_defaults import end_token_ids, sampling_defaults
from logitd.frontend.model_names import ModelNames
from logitd.frontend.params import ChatOptions, GenerationParams
from logitd.frontend.replay import hidden_width
from logitd.frontend.reporting import Reporting, count_spec
from logitd.frontend.score_inputs import ScoreInputs
from logitd.frontend.score_params import ScoreParams
from logitd.frontend.scoring import Scoring
from logitd.tokenization.chat.formats import OutputFormat
from logitd.tokenization.chat.reply import ReplyRules, RuleMaker
from logitd.tokenization.chat.tokenizer import ChatTokenizer
from logitd.tokenization.chat.tools import Tools
from logitd.tokenization.text import ReplyText

_FORMAT_FIELDS = (
    "response_format",
    "structured_outputs",
    *(f"guided_{k}" for k in ("json", "regex", "choice", "grammar")),
)


class Frontend:
    """Its methods block while they tokenise or compile a grammar, and may run on any thread."""

    def __init__(self, engine: Engine, config: EngineConfig, limits: Limits | None = None) -> None:
        if config.max_logprobs > engine.vocab_size:
            raise StartupError(f"--max-logprobs is above the vocabulary's {engine.vocab_size} ids; lower it, or use -1")
        self.engine = engine
        self.config = config
        self.models = ModelNames(engine)
        self.limits = limits or Limits()
        self.tokenizer = ChatTokenizer(
            engine.origin.tokenizer,
            engine.vocab_size,
            chat_template=_template_text(config.chat_template),
            trust_special_tokens=config.trust_special_tokens,
            allow_missing=config.load_format == "dummy",
        )
        check_draft_tokenizer(config, self.tokenizer)
        self.inputs = Inputs(self.tokenizer, engine.max_model_len)
        self._rule_maker = RuleMaker(self.tokenizer)
        self._end_ids = {*end_token_ids(engine.origin.folder), self.tokenizer.eos_token_id}
        self._defaults = sampling_defaults(engine.origin.folder) if config.generation_config == "auto" else {}
        ends = sorted(self._end_ids - {None}, key=str)
        self._text_settings = repr((self.tokenizer.digest, ends, self._defaults, config.logprobs_mode))

    def fingerprint(self, weights: WeightsId | None = None) -> str:
        return fingerprint(weights or self.models.default_weights, self._text_settings)

    def complete(
        self, prompt: Any, params: GenerationParams, *, field: str = "prompt", default_max_tokens: int | None = 16
    ) -> Generation:
        """Continue one prompt or several. A `field` that ends in `token_ids` takes no text."""
        prompts = split_prompts(prompt, field)
        self._check_fan_out(len(prompts), params, field)
        if field.endswith("token_ids") and any(isinstance(prompt, str) for prompt in prompts):
            raise InvalidRequestError(f"{field} must hold token ids, not text", field)
        length = self.inputs.length(field, params, self._defaults.get("max_tokens", default_max_tokens) or 0)
        batch = self.inputs.prompts(prompts, length, start=params.add_special_tokens is not False, echo=params.echo)
        rules = self._rule_maker.completion(_output_format(params), self._stop_ids(params))
        if params.thinking_token_budget >= 0:
            turns = [self.tokenizer.chat.turn_in(text, text) for text in (prompt.text for prompt in batch)]
            rules = self._rule_maker.with_budget(rules, params.thinking_token_budget, turns, None)
        return self._generation(batch, params, rules, default_max_tokens)

    def chat(
        self,
        messages: Any,
        params: GenerationParams,
        options: ChatOptions | None = None,
        *,
        prompt_token_ids: Any = None,
    ) -> Generation:
        """Answer one conversation. `ChatParams` are their own options."""
        options = options or (params if isinstance(params, ChatOptions) else ChatOptions())
        if params.echo:
            raise InvalidRequestError("echo is not supported on chat; use prompt_logprobs", "echo")
        self._check_fan_out(1, params, "messages")
        tools = Tools.from_request(options.tools, options.tool_choice, options.parallel_tool_calls)
        field = "messages" if prompt_token_ids is None else "prompt_token_ids"
        length = self.inputs.length(field, params, self._defaults.get("max_tokens", 0))
        if prompt_token_ids is None:
            rendered = self.inputs.render(messages, options)
            prompt, turn = self.inputs.chat(rendered, length, start=bool(params.add_special_tokens)), rendered.turn
        else:
            [prompt] = self.inputs.prompts([as_list(prompt_token_ids, field, "a list of token ids")], length)
            turn = self.tokenizer.chat.turn_in(prompt.text)
        stop_ids = self._stop_ids(params, self.tokenizer.end_of_turn_id, self.tokenizer.end_of_call_id)
        rules = self._rule_maker.chat(turn, _output_format(params), tools, stop_ids)
        if params.thinking_token_budget >= 0:
            rules = self._rule_maker.with_budget(rules, params.thinking_token_budget, [turn], tools)
        return self._generation([prompt], params, rules, None)

    def score(self, params: ScoreParams) -> Scoring:
        if params.top_logprobs is None:
            check_logprobs_enabled("continuations", self.config)
        spec = count_spec(params.top_logprobs or 0, "top_logprobs", params.packed, self.config, self.engine.vocab_size)
        spec = replace(spec, entropy=params.return_entropy, temperature=params.temperature)
        spec = replace(spec, hidden=hidden_width(params, self.config, self.engine.shape))
        adapter = self.models.adapter(params.model)
        items = ScoreInputs(params, spec, self.inputs, self.limits).items
        return Scoring(items, adapter, self._text_settings, params, self.tokenizer)

    def _check_fan_out(self, prompts: int, params: GenerationParams, field: str) -> None:
        self.limits.check("max_n", params.n, "n", "samples")
        self.limits.check("max_prompts", prompts, field, "prompts")
        self.limits.check("max_choices", prompts * params.n, "n", "choices over all prompts")

    def _stop_ids(self, params: GenerationParams, *ends_of_turn: int | None) -> frozenset[int]:
        ends = () if params.ignore_eos else (*self._end_ids, *ends_of_turn)
        known = [i for i in ends if i is not None and 0 <= i < self.engine.vocab_size]
        return frozenset(known + self.inputs.id_set(params.stop_token_ids, "stop_token_ids"))

    def _generation(
        self, batch: list[Prompt], params: GenerationParams, rules: ReplyRules, default_max_tokens: int | None
    ) -> Generation:
        defaults = {name: value for name, value in self._defaults.items() if name not in params.model_fields_set}
        default_max_tokens = defaults.pop("max_tokens", default_max_tokens)
        params = params.model_copy(update=defaults) if defaults else params
        selected = self.inputs.id_set(params.logprob_token_ids, "logprob_token_ids")
        reporting = Reporting(params, selected, self.config, self.tokenizer.token_strings, self.engine.shape)
        if params.min_tokens and rules.new_constraint:
            raise InvalidRequestError("min_tokens cannot be used with a grammar, which decides the end", "min_tokens")
        # A special token in a stop string has to be seen, though the text skips it.
        hidden = self.tokenizer.specials_in(params.stop if params.skip_special_tokens else []) - rules.keep
        table = self.tokenizer.text_table(params.skip_special_tokens, keep=rules.keep | hidden)
        text = ReplyText(table, params.stop, params.include_stop_str_in_output, hidden)
        sampling = self._sampling(params, rules, text)

        room = self.engine.max_model_len + 1  # The last token is sampled but never run.
        if (wanted := params.token_budget()) is None:
            wanted = max(default_max_tokens or room, params.min_tokens)
        lengths = [len(prompt.ids) for prompt in batch]
        budgets = reporting.fit(lengths, [min(wanted, room - size) for size in lengths], self.limits)
        sequences, sources = _fan_out(batch, budgets, params.n, reporting)
        request = Request(
            sequences,
            sampling,
            reporting.replay.spec,
            reporting.selected_ids,
            self.models.adapter(params.model),
            params.cache_salt,
            priority=params.priority,
        )
        return Generation(request, sources, self._text_settings, params, reporting, rules, text)

    def _sampling(self, params: GenerationParams, rules: ReplyRules, text: ReplyText) -> Sampling:
        stop_ids = rules.stop_ids
        bad_words = self.tokenizer.bad_word_ids(params.bad_words) if params.bad_words else ()
        allowed = None
        if params.allowed_token_ids is not None:
            allowed = tuple(dict.fromkeys(self.inputs.id_set(params.allowed_token_ids, "allowed_token_ids")))
            banned = {word[0] for word in bad_words if len(word) == 1} | (stop_ids if params.min_tokens else set())
            if banned.issuperset(allowed):
                raise InvalidRequestError("allowed_token_ids leaves no token that can be drawn", "allowed_token_ids")
        return Sampling(
            temperature=0.0 if params.greedy else params.temperature,
            top_k=params.top_k if 0 < params.top_k < self.engine.vocab_size else 0,
            top_p=params.nucleus,
            min_p=params.min_p,
            seed=None if params.seed is None or params.seed == -1 else params.seed % 2**63,
            repetition_penalty=params.repetition_penalty,
            frequency_penalty=params.frequency_penalty,
            presence_penalty=params.presence_penalty,
            logit_bias=self.inputs.bias(params.logit_bias),
            allowed_token_ids=allowed,
            bad_words=bad_words,
            min_tokens=min(params.min_tokens, self.engine.max_model_len),
            stop_ids=stop_ids,
            new_constraint=rules.constraint_maker,
            new_stop_hook=text.new_stop_matcher if params.stop else None,
        )


def _fan_out(
    batch: list[Prompt], budgets: list[int], samples: int, reporting: Reporting
) -> tuple[list[SequenceInput], list[Source]]:
    """Return the engine's sequences, and where among them each choice is."""

    def scored(prompt: Prompt, spec: ScoreSpec | None, max_tokens: int) -> SequenceInput:
        chosen = reporting.selected_ids if spec and spec.selected else None
        table = None if chosen is None else np.broadcast_to(chosen, (len(prompt.ids), len(chosen)))
        return SequenceInput(prompt.ids, max_tokens, prompt_scores=spec, prompt_selected_ids=table)

    sequences: list[SequenceInput] = []
    sources: list[Source] = []
    for prompt, budget in zip(batch, budgets, strict=True):
        lead = echo = routes = len(sequences)
        sequences.append(scored(prompt, reporting.prompt or reporting.echo, budget))
        sequences += [SequenceInput(prompt.ids, budget, sample) for sample in range(1, samples)]
        if reporting.echo and reporting.prompt not in (None, reporting.echo):
            echo = len(sequences)
            sequences.append(scored(prompt, reporting.echo, 0))
        if reporting.replay.experts:
            routes = len(sequences)
            sequences.append(reporting.replay.prompt_sequence(prompt.ids))
        sources += [Source(prompt, lead + sample, lead, echo, routes) for sample in range(samples)]
    return sequences, sources


def _output_format(params: GenerationParams) -> OutputFormat | None:
    return OutputFormat.from_request(**{name: getattr(params, name) for name in _FORMAT_FIELDS})


def _template_text(setting: str | None) -> str | None:
    if setting is None or "{" in setting:
        return setting
    try:
        return Path(setting).read_text("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise StartupError(f"--chat-template must be a Jinja template or a UTF-8 file with one: {error}") from None
