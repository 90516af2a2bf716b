"""Every mistake is found before anything runs, and names its field."""

import json
import shutil

import pytest

from logitd import InvalidRequestError, SamplingParams, StartupError
from logitd.engine.config import EngineConfig
from logitd.frontend.frontend import Frontend
from logitd.frontend.limits import Limits
from logitd.frontend.params import ChatParams
from logitd.frontend.score_params import ScoreParams
from logitd.server.bodies import CompletionBody
from tests.support.llm import tiny_llm

V = 49152
HELLO = [{"role": "user", "content": "Hello"}]


def variant(limits=None, **settings):
    """The shared frontend under other settings, without loading the tokenizer again."""
    frontend = object.__new__(Frontend)
    vars(frontend).update(vars(tiny_llm()._frontend), config=EngineConfig(**settings), limits=Limits(**limits or {}))
    return frontend


def complete(frontend=None, prompt="The sky", **fields):
    return (frontend or variant()).complete(prompt, SamplingParams(**fields))


def chat(frontend=None, messages=HELLO, prompt_token_ids=None, **fields):
    return (frontend or variant()).chat(messages, ChatParams(**fields), prompt_token_ids=prompt_token_ids)


def score(frontend=None, **fields):
    default = {} if "items" in fields else {"continuations": [" is blue"]}
    return (frontend or variant()).score(ScoreParams(**default | fields))


def refusal(request, *args, **fields):
    with pytest.raises(InvalidRequestError) as caught:
        request(*args, **fields)
    assert caught.value.param.rpartition(".")[2] in str(caught.value)
    return caught.value


@pytest.mark.parametrize(
    ("field", "values"),
    {
        "logprobs": [-2, V + 1, True, 1.5, "x"],
        "prompt_logprobs": [-2, V + 1, False],
        "prompt": ["", [], [[]], ["ok", ""], "\udc00", None, 7, [1, "a"], [1.0], [True], [[1], 2], [5] * 513, {}],
        "n": [0, 129, True],
        "best_of": [2],
        "max_tokens": [-1],
        "temperature": [-1, float("nan"), float("inf")],
        "top_p": [-0.1, 1.1],
        "seed": [2**64],
        "stop": ["", ["a"] * 65, [1], "\ud800"],
        "bad_words": [[""], "word", ["a" * 257]],
        "logit_bias": [{"a": 1}, {1: 101}, {1: "nan"}, {1: None}, {1.5: 1}, [1], dict.fromkeys(range(V + 1), 0)],
        "allowed_token_ids": [[], 3, "12"],
        "truncate_prompt_tokens": [0, -2],
        "logprobs_mode": ["cooked"],
        "guided_regex": ["[a-"],
        "temprature": [1],
    }.items(),
)
def test_a_bad_value_names_its_field(field, values):
    for value in values:
        assert refusal(complete, **{field: value}).param == field


@pytest.mark.parametrize("bad", [-1, V, 2**63])
def test_every_id_field_is_checked(bad):
    for field in ("prompt", "stop_token_ids", "allowed_token_ids", "logprob_token_ids"):
        assert refusal(complete, **{field: [5, bad]}).param == field
    assert refusal(complete, logit_bias={str(bad): 1}).param == "logit_bias"
    assert refusal(chat, prompt_token_ids=[bad]).param == "prompt_token_ids"
    assert refusal(score, context=[bad]).param == "context"
    assert refusal(score, continuations=[[5, bad]]).param == "continuations"
    assert refusal(score, logprob_token_ids=[bad]).param == "logprob_token_ids"
    assert refusal(score, context="A", logprob_token_ids=[[[1], [bad]]]).param == "logprob_token_ids"
    assert refusal(score, items=[{"continuations": [[5, bad]]}]).param == "items[0].continuations"


def test_the_three_counts_share_one_ceiling():
    capped, off = variant(max_logprobs=20), variant(enable_logprob=False)
    asks = [(complete, "logprobs", {}), (complete, "prompt_logprobs", {}), (score, "top_logprobs", {})]
    for request, field, more in [*asks, (chat, "top_logprobs", {"logprobs": True})]:
        request(capped, **{field: 20}, **more)
        assert str(refusal(request, capped, **{field: 21}, **more)).startswith(
            f"{field} is 21; this server allows 0 to 20"
        )
        assert f"whole vocabulary of {V}" in str(refusal(request, capped, **{field: -1}, **more))
        assert "--enable-logprob" in str(refusal(request, off, **{field: 0}, **more))
    assert refusal(chat, off, logprobs=True).param == "logprobs"
    assert refusal(complete, off, return_entropy=True).param == "return_entropy"
    assert refusal(chat, top_logprobs=1).param == "top_logprobs"
    assert chat(off, top_logprobs=0).request.scores is None
    assert chat(logprobs="true").request.scores.k == 0
    with pytest.raises(StartupError, match="--max-logprobs"):
        Frontend(tiny_llm()._engine, EngineConfig(max_logprobs=V + 1))


def test_null_means_omitted():
    assert SamplingParams(**dict.fromkeys(SamplingParams.model_fields)) == SamplingParams()


def test_token_budgets():
    assert complete().request.sequences[0].max_tokens == 16
    assert complete(prompt=[5] * 512, max_tokens=100).request.sequences[0].max_tokens == 1
    assert chat(max_tokens=9, max_completion_tokens=3).request.sequences[0].max_tokens == 3
    [given] = chat().request.sequences
    assert len(given.prompt) + given.max_tokens == 513
    assert refusal(complete, min_tokens=5, max_tokens=4).param == "min_tokens"
    assert complete(prompt=list(range(600)), truncate_prompt_tokens=3).prompts[0].token_ids == [597, 598, 599]
    assert len(complete(prompt="word " * 900, truncate_prompt_tokens=-1).request.sequences[0].prompt) == 512 - 16
    assert refusal(complete, prompt="word " * 900, truncate_prompt_tokens=600).code == "context_length_exceeded"


def test_limits():
    small = variant({"max_prompts": 3, "max_choices": 5, "max_logprob_entries": 1000})
    assert "--max-prompts" in str(refusal(complete, small, prompt=["a"] * 4))
    assert "--max-choices" in str(refusal(complete, small, prompt=["a"] * 3, n=2))
    assert "--max-choices" in str(refusal(score, small, continuations=["a b"] * 6))
    assert "base64" in str(refusal(complete, small, logprobs=100, max_tokens=11))
    assert refusal(score, small, context="A", top_logprobs=1001).param == "top_logprobs"
    assert complete(small, logprobs=100, max_tokens=11, logprobs_format="base64").request.sequences[0].max_tokens == 11
    assert chat(small, logprobs=True, top_logprobs=100, n=2).request.sequences[0].max_tokens == 5
    messages = {str(refusal(complete, prompt=[5] * 500, prompt_logprobs=k)) for k in (-1, V)}
    assert len(messages) == 1


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"context": "The", "continuations": [" sky", ""]}, "continuations"),
        ({"context": "The", "continuations": [[]]}, "continuations"),
        ({"continuations": []}, "continuations"),
        ({"continuations": [" yes", " no"]}, "continuations"),
        ({"continuations": "text"}, "continuations"),
        ({"continuations": None}, "continuations"),
        ({"continuations": [5, 6]}, "continuations"),
        ({"context": [5] * 512}, "continuations"),
        ({"context": "The", "continuations": ["re"]}, "context"),
        ({"context": "a", "messages": HELLO}, "context"),
        ({"items": [], "context": "a"}, "items"),
        ({"items": ["a"]}, "items"),
        ({"temperature": 0}, "temperature"),
        ({"context": "The sky", "logprob_token_ids": [[[1]]]}, "logprob_token_ids"),
    ],
)
def test_bad_scoring_requests(fields, param):
    assert refusal(score, **fields).param == param


def test_a_field_that_other_servers_honour_is_never_dropped():
    assert CompletionBody(colour="red", suffix="").model_extra == {"colour": "red", "suffix": ""}
    assert refusal(CompletionBody, suffix="x").param == "suffix"
    assert refusal(chat, echo=True).param == "echo"


def test_the_models_generation_config(tmp_path, monkeypatch):
    engine = tiny_llm()._engine
    shutil.copytree(engine.origin.folder, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors"))
    (tmp_path / "generation_config.json").write_text(json.dumps({"top_k": 1, "eos_token_id": [7, 8]}))
    monkeypatch.setattr(engine, "origin", engine.origin._replace(folder=tmp_path))
    sampling = complete(Frontend(engine, EngineConfig())).request.sampling
    assert (sampling.top_k, sampling.stop_ids) == (0, {2, 7, 8})
    opted_in = Frontend(engine, EngineConfig(generation_config="auto"))
    assert complete(opted_in).request.sampling.top_k == 1
    assert complete(opted_in, top_k=0).request.sampling.top_k == 0
