"""The forms in which a trainer hands `LLM` its weights."""

import numpy as np
import pytest
import torch

from logitd import LLM, InvalidRequestError, SamplingParams, StartupError
from tests.support.models import reference_logprobs, reference_model, tiny_model

IDS = [1, 504, 6376, 314, 4461]


def scores(llm):
    return llm.score(IDS[:1], [IDS[1:]]).results[0].logprobs


def expected(folder):
    return reference_logprobs(folder, IDS)[range(len(IDS) - 1), IDS[1:]]


@pytest.fixture(scope="module")
def llm():
    with LLM(tiny_model(tie_word_embeddings=True), max_model_len=64) as llm:
        yield llm


@pytest.mark.parametrize(
    "form", [lambda m: m, lambda m: m.named_parameters(), lambda m: m.state_dict(), lambda m: torch.compile(m)]
)
def test_each_form_of_a_model(llm, form):
    llm.update_weights(tiny_model(tie_word_embeddings=True))
    trained = tiny_model(seed=1, tie_word_embeddings=True)
    llm.update_weights(form(reference_model(str(trained))), weight_version=7)
    np.testing.assert_allclose(scores(llm), expected(trained), atol=1e-4)
    [result] = llm.generate(IDS, SamplingParams(max_tokens=2), use_tqdm=False)
    assert result.outputs[0].weight_versions == [(0, 7)]


@pytest.mark.parametrize("weights", [None, 3, [torch.zeros(3)], {1: torch.zeros(1)}])
def test_other_things_are_refused(llm, weights):
    with pytest.raises(InvalidRequestError, match="weights must be"):
        llm.update_weights(weights)


def test_a_checkpoint_without_a_tokenizer(tmp_path):
    reference_model(str(tiny_model())).save_pretrained(tmp_path)
    with pytest.raises(StartupError, match="--tokenizer"):
        LLM(tmp_path, max_model_len=64)
    with LLM(tmp_path, tokenizer=str(tiny_model()), max_model_len=64) as llm:
        assert llm.score("The sky", [" is"]).results[0].token_ids.tolist() == [314]
