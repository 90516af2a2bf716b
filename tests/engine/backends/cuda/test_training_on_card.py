"""Adapters and sleep on the CUDA back end. A card that does no work shows what is recorded and what is freed."""

import pytest

pytest.importorskip("triton")

from logitd.engine.models.peft import tensors_of
from tests.engine.backends.cuda.test_on_card_branch import SMALL, no_host_sync
from tests.support.adapters import peft_model
from tests.support.comparison import greedy
from tests.support.cuda import DEVICE, INTERPRETER_WARNINGS, cuda_backend
from tests.support.engine import Driver
from tests.support.families import tiny_family
from tests.support.phantom import Phantom


def test_steps_with_adapters_are_captured_once_for_all_swaps(caplog):
    model = tiny_family("llama")
    with Phantom("meta").installed() as card, Driver(model, card.backend, **SMALL) as driver:
        card.while_recording, recordings = no_host_sync, []
        for seed in range(3):
            driver.engine.load_adapter("a", tensors_of(peft_model(model, seed=seed))).result()
            recordings.append(card.counts["recordings"])
            assert len(driver.run(prompt=[1, 2, 3], max_tokens=3, adapter="a").tokens) == 3
    assert recordings[0] < recordings[1] == recordings[2] and "could not be recorded" not in caplog.text


def test_sleep_frees_the_weights_and_records_the_steps_anew():
    with Phantom("cpu").installed() as card, Driver(tiny_family("llama"), card.backend, **SMALL) as driver:
        runner = driver.engine._runner
        driver.run(prompt=[1], max_tokens=2)
        weights, scratch = runner.model.large_tensors()
        held, copies = [*weights, *scratch, *runner.head.scratch, *runner._caches], [one.clone() for one in weights]
        driver.engine.sleep(1).result()
        assert not any(tensor.untyped_storage().nbytes() for tensor in held)
        driver.engine.wake_up().result()
        card.counts.clear()
        driver.run(prompt=[1], max_tokens=2)
        assert card.counts["recordings"] == 2  # The model and the head.
        assert all(tensor.equal(copy) for tensor, copy in zip(weights, copies, strict=True))


@pytest.mark.slow
@INTERPRETER_WARNINGS
def test_a_swap_and_a_sleep_keep_the_bits(caplog):
    """On a card both move the factors, and sleep moves the weights too. Most of these steps are then replayed."""

    def bits(salt):
        request = greedy([1, 2, 3], 3) | {"cache_salt": salt}
        return [driver.run(**request, adapter=name).bits for name in ("a", None)]

    model = tiny_family("llama", num_hidden_layers=1)
    with Driver(model, cuda_backend, **SMALL | {"device": DEVICE, "dtype": "bfloat16"}) as driver:
        found = []
        for seed in (0, 1, 0):
            driver.engine.load_adapter("a", tensors_of(peft_model(model, seed=seed))).result()
            found.append(bits(str(len(found))))
        driver.engine.sleep(1).result()
        driver.engine.wake_up().result()
        first, other, again = found
        assert first == again == bits("awake") and first[0][-1] == "length"
        assert first[1] != first[0] != other[0] and first[1] == other[1]
    assert "could not be recorded" not in caplog.text and "other bits" not in caplog.text
