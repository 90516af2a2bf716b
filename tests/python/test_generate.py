import gc
import json
import signal
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.torch import load_file

from logitd import LLM, EngineError, InvalidRequestError, Logprob, SamplingParams, StartupError
from logitd.frontend.dispatch import BlockingDispatcher
from tests.support.llm import tiny_llm, wait_until_idle
from tests.support.models import reference_logprobs, tiny_model

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture
def llm():
    return tiny_llm()


def one(llm, prompt="The sky is", **fields):
    return llm.generate(prompt, SamplingParams(**{"seed": 1, "max_tokens": 6, **fields}), use_tqdm=False)[0]


def test_logprobs_match_transformers(llm):
    result = one(llm, logprobs=3, prompt_logprobs=2)
    [sample] = result.outputs
    ids = result.prompt_token_ids + sample.token_ids
    expected = reference_logprobs(tiny_model(), ids)
    rows = [*result.prompt_logprobs, *sample.logprobs]
    assert rows[0] is None
    for position, (row, truth) in enumerate(zip(rows[1:], expected[:-1], strict=True), 1):
        best = np.argsort(-truth)[: 2 if position < len(result.prompt_token_ids) else 3].tolist()
        assert list(row) == list(dict.fromkeys([ids[position], *best]))
        for i, entry in row.items():
            rank = pytest.approx((truth > truth[i]).sum() + 1, rel=1e-3)
            assert entry == Logprob(pytest.approx(truth[i], abs=1e-3), rank, llm.tokenizer.token_strings[i])
    assert sample.cumulative_logprob == pytest.approx(sample.logprobs.logprobs.sum())
    assert sample.logprobs.top_logprobs.shape == sample.logprobs.top_token_ids.shape == (6, 3)
    assert list(sample.logprobs[-2:]) == list(sample.logprobs)[-2:]


def test_many_inputs_equal_each_alone(llm):
    prompts = ["One", {"prompt_token_ids": [5, 6, 7]}, np.array([8, 9]), "Four score"]
    params = [SamplingParams(seed=i, n=i + 1, logprobs=i, prompt_logprobs=0, max_tokens=9 - 2 * i) for i in range(4)]
    together = llm.generate(prompts, params, use_tqdm=False)
    with ThreadPoolExecutor(4) as threads:
        alone = list(threads.map(lambda p, q: llm.generate([p], q, use_tqdm=False)[0], prompts, params))
    assert [result.index for result in together] == [0, 1, 2, 3]
    assert [(r.outputs, r.prompt_logprobs) for r in together] == [(r.outputs, r.prompt_logprobs) for r in alone]
    assert len({sample.text for sample in together[3].outputs}) == 4
    assert all(len(row) == 1 for row in together[0].outputs[0].logprobs)
    assert llm.generate([]) == []
    with pytest.raises(InvalidRequestError, match="input 1: prompt cannot be empty"):
        llm.generate(["ok", ""])
    with pytest.raises(ValueError, match="3 entries for 4 inputs"):
        llm.generate(prompts, params[:3])


def test_a_joined_stream_equals_the_whole(llm):
    text = one(llm, max_tokens=20).outputs[0].text
    near_miss, stop = text[5:15] + "\0", text[30:42]
    params = SamplingParams(seed=1, max_tokens=20, n=2, logprobs=2, prompt_logprobs=1, stop=[near_miss, stop])
    [whole] = llm.generate("The sky is", params, use_tqdm=False)
    assert (whole.outputs[0].text, whole.outputs[0].stop_reason) == (text[:30], stop)
    deltas = list(llm.generate("The sky is", params, use_tqdm=False, stream=True))
    assert [d.prompt_logprobs for d in deltas] == [whole.prompt_logprobs] + [None] * (len(deltas) - 1)
    assert [d.finished for d in deltas] == [False] * (len(deltas) - 1) + [True]
    for sample in whole.outputs:
        parts = [part for delta in deltas for part in delta.outputs if part.index == sample.index]
        assert "".join(part.text for part in parts) == sample.text
        assert [row for part in parts for row in part.logprobs] == list(sample.logprobs)
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [sample.finish_reason]


def test_stop_ids_and_the_end_token(llm):
    ended = one(llm, logit_bias={2: 100}, logprobs=0, skip_special_tokens=False).outputs[0]
    assert (ended.text, ended.token_ids, ended.finish_reason, ended.stop_reason) == ("", [2], "stop", None)
    assert len(ended.logprobs) == 1
    assert one(llm, logit_bias={2: 100}, ignore_eos=True).outputs[0].token_ids == [2] * 6
    assert len(one(llm, logit_bias={2: 100}, min_tokens=3).outputs[0].token_ids) == 4
    assert one(llm, logit_bias={500: 100}, stop_token_ids=np.array([9, 500])).outputs[0].stop_reason == 500


@pytest.mark.parametrize("max_tokens", [0, 2])
@pytest.mark.parametrize("prompt_logprobs", [None, 1, 4])
def test_echo_covers_the_prompt(llm, max_tokens, prompt_logprobs):
    plain = one(llm, logprobs=1, prompt_logprobs=1, max_tokens=max_tokens, n=2)
    echoed = one(llm, logprobs=1, prompt_logprobs=prompt_logprobs, max_tokens=max_tokens, n=2, echo=True)
    assert echoed.prompt_logprobs == one(llm, prompt_logprobs=prompt_logprobs).prompt_logprobs
    for ours, theirs in zip(echoed.outputs, plain.outputs, strict=True):
        assert ours.text == "The sky is" + theirs.text
        assert list(ours.logprobs) == [*plain.prompt_logprobs, *theirs.logprobs]
        assert ours.cumulative_logprob == theirs.cumulative_logprob


def test_modes_chosen_ids_and_entropy(llm):
    truth = reference_logprobs(tiny_model(), [5, 6])[-1].astype(np.float64)

    def first(**fields):
        return one(llm, [5, 6], max_tokens=1, **fields).outputs[0].logprobs

    chosen = first(logprob_token_ids=[900, 7], return_entropy=True, logprobs=5)
    assert chosen.top_token_ids.tolist() == [[900, 7]]
    assert chosen[0][7].rank is None
    assert chosen.top_logprobs[0] == pytest.approx(truth[[900, 7]], abs=1e-3)
    assert chosen.entropy[0] == pytest.approx(-(np.exp(truth) * truth).sum(), abs=1e-3)
    assert first(logprobs=-1, logprobs_format="base64").top_logprobs[0] == pytest.approx(truth, abs=1e-3)
    by_id, by_rank = first(logprobs=-1, logprobs_format="base64")[0], first(logprobs=-1)[0]
    assert {i: entry.logprob for i, entry in by_id.items()} == {i: entry.logprob for i, entry in by_rank.items()}

    halved = (2 * truth - np.logaddexp.reduce(2 * truth)).max()
    for fields in ({"temp_scaled_logprobs": True}, {"logprobs_mode": "processed_logprobs"}):
        assert first(logprobs=1, temperature=0.5, **fields).top_logprobs[0, 0] == pytest.approx(halved, abs=1e-3)
    assert first(logprobs=1, temperature=0.5).top_logprobs[0, 0] == pytest.approx(truth.max(), abs=1e-3)
    assert first(logprobs=0, top_p=1e-6, top_p_normalized_logprobs=True).logprobs[0] == 0


def test_to_dict_is_strict_json(llm):
    fields = {"logprobs_mode": "processed_logprobs", "top_k": 1, "include_logprobs_decode_token": False}
    result = one(llm, logprobs=2, prompt_logprobs=0, **fields)
    assert result.outputs[0].logprobs.top_logprobs[0, 1] == -np.inf
    plain = result.to_dict()
    assert json.loads(json.dumps(plain, allow_nan=False)) == plain
    assert list(plain["outputs"][0]["logprobs"][0].values()) == [
        {"logprob": 0.0, "rank": 1, "decoded_token": None},
        {"logprob": -9999.0, "rank": 2, "decoded_token": None},
    ]


def test_chat(llm):
    params = SamplingParams(seed=1, max_tokens=30, guided_choice=["yes", "no"])
    first, second = llm.chat([HELLO, HELLO * 2], params, use_tqdm=False)
    assert llm.tokenizer.decode(first.prompt_token_ids).endswith("Hello<|im_end|>\n<|im_start|>assistant\n")
    assert {first.outputs[0].text, second.outputs[0].text} <= {"yes", "no"}
    assert llm.chat(HELLO, params, use_tqdm=False)[0].outputs == first.outputs
    [continued] = llm.chat(HELLO, params, use_tqdm=False, continue_final_message=True)
    assert llm.tokenizer.decode(continued.prompt_token_ids).endswith("Hello")


def test_an_abandoned_stream_and_ctrl_c_abort_their_work(llm, monkeypatch):
    long = SamplingParams(max_tokens=500, ignore_eos=True, n=8)
    before = wait_until_idle(llm).generated_tokens
    for _ in llm.generate(["a", "b"], long, stream=True, use_tqdm=False):
        break
    monkeypatch.setattr(BlockingDispatcher, "wait", lambda _: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        llm.generate(["a", "b"], long, use_tqdm=False)
    monkeypatch.undo()
    assert wait_until_idle(llm).generated_tokens - before < 4000  # Of 16,000.
    assert one(llm).finished


def test_results_are_freed_without_the_cycle_collector(llm):
    gc.disable()
    try:
        rows = weakref.ref(one(llm, prompt_logprobs=5, n=2).prompt_logprobs.rows)
        one(llm)
        assert rows() is None
    finally:
        gc.enable()


def test_new_weights_and_closing():
    def total(llm):
        return llm.score([5], [[6]]).results[0].logprob

    def expected(model):
        return pytest.approx(reference_logprobs(model, [5])[0, 6], abs=1e-3)

    with LLM(tiny_model(), max_model_len=64) as llm:
        before = total(llm)
        llm.update_weights(tiny_model(seed=1))
        assert total(llm) == expected(tiny_model(seed=1)) != before
        assert one(llm).outputs[0].weight_versions == [(0, 1)]
        llm.update_weights(load_file(tiny_model() / "model.safetensors"))
        assert total(llm) == before
    with pytest.raises(EngineError, match="closed"):
        total(llm)
    with pytest.raises(StartupError, match="max_model_length"):
        LLM(tiny_model(), max_model_length=64)
