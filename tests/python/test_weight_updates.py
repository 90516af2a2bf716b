"""The forms in which a trainer hands `LLM` its weights."""

import threading

import numpy as np
import pytest
import torch

from logitd import LLM, InvalidRequestError, SamplingParams, StartupError
from tests.support import adapters
from tests.support.models import reference_logprobs, reference_model, tiny_model

IDS = [1, 504, 6376, 314, 4461]


def scores(llm, **fields):
    return llm.score(IDS[:1], [IDS[1:]], **fields).results[0].logprobs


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


def test_tensors_that_are_read_in_place_may_change_afterwards(llm):
    trained = tiny_model(seed=2, tie_word_embeddings=True)
    tensors = {name: tensor.clone() for name, tensor in reference_model(str(trained)).state_dict().items()}
    llm.update_weights(tensors, copy=False)
    for tensor in tensors.values():
        tensor.zero_()
    np.testing.assert_allclose(scores(llm), expected(trained), atol=1e-4)


@pytest.mark.parametrize("weights", [None, 3, [torch.zeros(3)], {1: torch.zeros(1)}])
def test_other_things_are_refused(llm, weights):
    with pytest.raises(InvalidRequestError, match="weights must be"):
        llm.update_weights(weights)


def test_a_bad_adapter_name_leaves_the_engine_alive():
    with LLM(tiny_model(), max_model_len=64) as llm:
        with pytest.raises(InvalidRequestError, match="lora_name"):
            llm.unload_lora_adapter(["tuned"])
        np.testing.assert_allclose(scores(llm), expected(tiny_model()), atol=1e-4)


def test_a_start_that_fails_late_frees_the_model_while_its_error_is_held():
    before = set(threading.enumerate())
    with pytest.raises(StartupError, match="--chat-template") as held:
        LLM(tiny_model(), max_model_len=64, chat_template="no/such/file")
    assert held.traceback and "logitd-engine" not in {thread.name for thread in set(threading.enumerate()) - before}


def test_a_subset_equals_a_full_update(llm):
    old, new = (reference_model(str(tiny_model(seed=s, tie_word_embeddings=True))).state_dict() for s in (0, 1))
    some = {name: tensor for name, tensor in new.items() if "1.self_attn.k_proj" in name or "0.input_layernorm" in name}
    llm.update_weights(old | some)
    wanted = scores(llm).tobytes(), llm._frontend.fingerprint()
    llm.update_weights(old)
    with pytest.raises(InvalidRequestError, match="missing"):
        llm.update_weights(some)
    with pytest.raises(InvalidRequestError, match="no tensors"):
        llm.update_weights({}, subset=True)
    with pytest.raises(InvalidRequestError, match="no place"):
        llm.update_weights(some | {"model.layers.9.mlp.up_proj.weight": torch.ones(1)}, subset=True)
    assert scores(llm).tobytes() != wanted[0]
    llm.update_weights(some, subset=True)
    assert (scores(llm).tobytes(), llm._frontend.fingerprint()) == wanted


def test_a_peft_model_becomes_the_default_until_a_full_update(llm):
    llm.update_weights(base := tiny_model(tie_word_embeddings=True))
    llm.update_weights(adapted := adapters.peft_model(base))
    np.testing.assert_allclose(scores(llm), adapters.expected(adapted, IDS), atol=1e-4)
    np.testing.assert_allclose(scores(llm, model=str(base)), expected(base), atol=1e-4)
    with pytest.raises(InvalidRequestError, match="PEFT model itself"):
        llm.update_weights(adapted.named_parameters())

    llm.sleep(level=2)
    llm.wake_up()
    llm.update_weights(adapted)
    np.testing.assert_allclose(scores(llm), adapters.expected(adapted, IDS), atol=1e-4)
    llm.update_weights(base)
    np.testing.assert_allclose(scores(llm), expected(base), atol=1e-4)


def test_an_adapter_given_as_the_model_loads_its_base():
    adapted = adapters.peft_model(base := tiny_model())
    with LLM(adapters.saved(adapted), max_model_len=64) as llm:
        np.testing.assert_allclose(scores(llm), adapters.expected(adapted, IDS), atol=1e-4)
        np.testing.assert_allclose(scores(llm, model=str(base)), expected(base), atol=1e-4)
        assert llm.tokenizer.encode("The sky") == [504, 6376]


def test_a_checkpoint_without_a_tokenizer(tmp_path):
    reference_model(str(tiny_model())).save_pretrained(tmp_path)
    with pytest.raises(StartupError, match="--tokenizer"):
        LLM(tmp_path, max_model_len=64)
    with LLM(tmp_path, tokenizer=str(tiny_model()), max_model_len=64) as llm:
        assert llm.score("The sky", [" is"]).results[0].token_ids.tolist() == [314]
