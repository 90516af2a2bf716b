"""Guesses save steps, and change nothing else."""

import pytest

from logitd import LLM, SamplingParams, StartupError
from logitd.engine.scores import ScoreSpec
from tests.support.cuda import DEVICE, INTERPRETER_WARNINGS, cuda_backend
from tests.support.engine import Driver
from tests.support.files import model_with_bos
from tests.support.models import SMOL, tiny_model

pytestmark = INTERPRETER_WARNINGS
LIST = "\n".join(
    f"{n}. The {thing} is in the {place}." for n, (thing, place) in enumerate([("cat", "hall"), ("key", "box")] * 3)
)
PROMPT = f"Original:\n{LIST}\n\nAn exact copy:\n0."
SCHEMA = {"type": "array", "items": {"enum": ["The cat is in the hall.", "The key is in the box."]}, "minItems": 6}


@pytest.fixture(scope="module")
def plain():
    with LLM(SMOL, speculative_model="none") as llm:
        yield llm


@pytest.fixture(scope="module", params=["ngram", SMOL])
def guessing(request):
    with LLM(SMOL, speculative_model=request.param) as llm:
        yield llm


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 0},
        {"temperature": 0.7, "top_p": 0.9, "n": 2, "logprobs_mode": "processed_logprobs"},
        {"temperature": 0, "stop": ["3. The k"], "include_stop_str_in_output": True},
        {"temperature": 0.3, "repetition_penalty": 1.02, "frequency_penalty": 0.05, "bad_words": ["the box"]},
        {"temperature": 0.5, "guided_json": SCHEMA, "logprobs_mode": "processed_logits"},
    ],
    ids=["greedy", "sampled", "stop", "penalties", "grammar"],
)
def test_a_reply_keeps_its_bits(plain, guessing, fields, monkeypatch):
    # A draft as large as the model would never pay.
    if (guesser := guessing._engine._scheduler._guesser)._model:
        monkeypatch.setattr(guesser, "_model", guesser._model._replace(cost=0))
    params = SamplingParams(max_tokens=50, seed=3, logprobs=3, return_entropy=True, cache_salt=str(fields), **fields)
    before = guessing._engine.stats()
    [expected], [actual] = (llm.generate(PROMPT, params, use_tqdm=False) for llm in (plain, guessing))
    after = guessing._engine.stats()
    assert actual.outputs == expected.outputs
    assert after.accepted_guesses - before.accepted_guesses >= 5


def test_an_earlier_reply_is_a_guess_only_under_the_same_salt():
    request = {"prompt": [5, 6, 7], "max_tokens": 100, "seed": 0}
    with Driver(tiny_model()) as driver:
        steps = []
        for salt in ("", "", "other"):
            before = driver.engine.stats().steps
            driver.run(**request, cache_salt=salt)
            steps.append(driver.engine.stats().steps - before)
        assert steps[0] == steps[2] == 100 > 4 * steps[1]


def test_guessing_stops_where_it_does_not_pay():
    with Driver(tiny_model(vocab_size=30)) as driver:
        driver.run(prompt=[1], max_tokens=1000, seed=0, temperature=50.0)  # Short repeats abound, and predict nothing.
        assert driver.engine.stats().guessed_tokens < 100


@pytest.mark.parametrize("quantization", [None, "int8"])
def test_the_cuda_kernels_keep_their_bits_under_a_draft_model(quantization):
    model, request = tiny_model(vocab_size=60, num_hidden_layers=1), {"prompt": [1, 2, 3], "max_tokens": 7, "seed": 0}
    settings = {"device": DEVICE, "dtype": "float16", "kv_cache_tokens": 64, "max_model_len": 64}
    bits = []
    for draft in ("none", str(model)):
        with Driver(model, cuda_backend, speculative_model=draft, quantization=quantization, **settings) as driver:
            if guesser := driver.engine._scheduler._guesser:
                guesser._model = guesser._model._replace(cost=0)
            bits.append(driver.run(**request, scores=ScoreSpec(k=2)).bits)
            accepted = driver.engine.stats().accepted_guesses
    assert bits[0] == bits[1] and accepted >= 4


def test_a_draft_model_with_too_short_a_context_is_refused():
    with pytest.raises(StartupError, match="only 99 positions"):
        Driver(tiny_model(vocab_size=60), speculative_model=str(tiny_model(vocab_size=60, max_position_embeddings=99)))


@pytest.mark.parametrize(
    ("draft", "message"), [(model_with_bos, "has another tokenizer"), (lambda: "no such/", "ngram, none or a model")]
)
def test_a_draft_that_could_never_guess_right_is_refused(draft, message):
    with pytest.raises(StartupError, match=message):
        LLM(tiny_model(), speculative_model=str(draft()), max_model_len=16)
