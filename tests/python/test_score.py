import json

import numpy as np
import pytest
from transformers import AutoTokenizer

from logitd import InvalidRequestError, SamplingParams
from tests.support.llm import tiny_llm
from tests.support.models import reference_logprobs, tiny_model


@pytest.fixture
def llm():
    return tiny_llm()


def encode(llm, text):
    return llm.tokenizer.encode(text)


def truth(ids, start):
    return reference_logprobs(tiny_model(), ids)[start - 1 : -1]


def test_continuations_are_scored_from_one_position(llm):
    context, endings = "The sky is bl", ["ue", " ack and white"]
    output = llm.score(context, endings, top_logprobs=2)
    assert output.context_tokens == 3  # " bl" and "ue" merge into one token.
    for result, ending in zip(output.results, endings, strict=True):
        ids = encode(llm, context + ending)
        expected = truth(ids, 3)
        assert result.token_ids.tolist() == ids[3:]
        assert "".join(result.tokens) == " bl" + ending
        assert result.logprobs == pytest.approx(expected[range(len(ids) - 3), ids[3:]], abs=1e-3)
        assert result.logprob == pytest.approx(result.logprobs.sum())
        assert result.top_token_ids.tolist() == np.argsort(-expected)[:, :2].tolist()
    first, second = output.results
    assert second.probability / first.probability == pytest.approx(np.exp(second.logprob - first.logprob))
    assert first.probability + second.probability == pytest.approx(1)


def test_a_sample_scored_again_has_the_same_bits(llm):
    [result] = llm.generate("Once", SamplingParams(temperature=0, logprobs=0, max_tokens=5), use_tqdm=False)
    [sample] = result.outputs
    llm.reset_prefix_cache()
    same, other = llm.score("Once", [sample.token_ids, [*sample.token_ids, 3]]).results
    assert same.logprobs.tolist() == sample.logprobs.logprobs.tolist()
    assert (same.is_greedy, other.is_greedy) == (True, False)


def test_without_a_context_the_first_token_has_no_prediction(llm):
    output = llm.score(continuations=["The sky is"])
    [text] = output.results
    assert (output.context_tokens, text.ranks[0]) == (0, -1)
    assert text.logprob == pytest.approx(llm.score("The", [" sky is"]).results[0].logprob)
    assert json.loads(json.dumps(output.to_dict(), allow_nan=False))["results"][0]["logprobs"][0] is None


def test_chosen_ids_temperature_and_entropy(llm):
    expected = truth([5, 6, 7], 1).astype(np.float64) / 2
    expected -= np.logaddexp.reduce(expected, axis=1, keepdims=True)
    [flat] = llm.score([5], [[6, 7]], logprob_token_ids=[9, 8], temperature=2, return_entropy=True).results
    assert flat.selected_logprobs == pytest.approx(expected[:, [9, 8]], abs=1e-3)
    assert flat.entropy == pytest.approx(-(np.exp(expected) * expected).sum(1), abs=1e-3)
    [ragged] = llm.score([5], [[6, 7]], logprob_token_ids=[[[8], [8, 9]]], temperature=2).results
    wanted = [[expected[0, 8], np.nan], expected[1, [8, 9]]]
    np.testing.assert_allclose(ragged.selected_logprobs, wanted, atol=1e-3)
    [arrays] = llm.score(
        np.array([5]), np.array([[6, 7]]), logprob_token_ids=np.array([[[9], [8]]]), temperature=2
    ).results
    assert arrays.selected_logprobs[:, 0].tolist() == flat.selected_logprobs.diagonal().tolist()


def test_messages_items_and_the_end_token(llm):
    messages = [{"role": "user", "content": "Well?"}]
    items = [{"messages": messages, "continuations": ["yes", "yes, but"]}, {"context": "A", "continuations": [" b"]}]
    chat, plain = llm.score(items=items, score_end_token=True, use_tqdm=False)
    assert [result.tokens for result in chat.results] == [["yes", "<|im_end|>"], ["yes", ",", " but", "<|im_end|>"]]
    assert chat.context_tokens == len(llm.chat(messages, SamplingParams(max_tokens=0))[0].prompt_token_ids)
    assert plain.results[0].logprob == llm.score("A", [" b<|im_end|>"]).results[0].logprob
    with pytest.raises(InvalidRequestError, match=r"input 1: continuations\[0\] is empty"):
        llm.score(items=[items[0], {"continuations": [""]}])


def test_messages_alone_score_the_assistant(llm):
    roles = ["user", "assistant"] * 2
    messages = [{"role": role, "content": text} for role, text in zip(roles, ["Hi", "Hello!", "Go", "No"], strict=True)]
    output = llm.score(messages=messages, top_logprobs=2)
    [result] = output.results
    ids = AutoTokenizer.from_pretrained(tiny_model()).apply_chat_template(messages)["input_ids"]
    assert (output.context_tokens, result.token_ids.tolist(), result.top_logprobs.shape) == (0, ids, (len(ids), 2))
    assert np.array(result.tokens)[result.loss_mask].tolist() == ["Hello", "!", "<|im_end|>", "No", "<|im_end|>"]
    expected = truth(ids, 1)[range(len(ids) - 1), ids[1:]]
    assert result.logprobs[1:] == pytest.approx(expected, abs=1e-3)
    assert result.logprob == pytest.approx(expected[result.loss_mask[1:]].sum(), abs=1e-3)
    assert output.to_dict()["results"][0]["loss_mask"] == result.loss_mask.tolist()

    whole, last = llm.score(
        items=[{"messages": messages[:2]}, {"messages": messages[:1], "continuations": ["Hello!"]}],
        score_end_token=True,
        use_tqdm=False,
    )
    assert (whole.results[0].logprob, last.results[0].loss_mask) == (last.results[0].logprob, None)
    with pytest.raises(InvalidRequestError, match="no assistant turn"):
        llm.score(messages=messages[:1])
