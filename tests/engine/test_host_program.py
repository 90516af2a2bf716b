"""The engine as a guest in another program: its torch settings, its Ctrl-C, its other engines and its stderr."""

import signal
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file

from logitd.engine import progress
from logitd.engine.models import checkpoint
from logitd.engine.scores import ScoreSpec
from logitd.engine.startup import tuned_backend
from logitd.errors import EngineError
from tests.support.engine import Driver
from tests.support.models import SMOL, locate_smol, tiny_model

REQUEST = {"prompt": list(range(400)), "prompt_scores": ScoreSpec(k=3), "max_tokens": 4, "seed": 0}


def bits(model, weights=None):
    with Driver(model) as driver:
        if weights:
            driver.engine.update_weights(weights).result()
        return driver.run(**REQUEST).bits


@pytest.mark.parametrize("model_type", ["llama", "olmo2"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_torch_defaults_change_nothing(model_type, dtype):
    model = tiny_model(model_type, vocab_size=500)
    expected, weights = bits(model), load_file(model / "model.safetensors")
    torch.set_default_dtype(dtype)
    try:
        with torch.device("meta"):
            assert bits(model) == bits(model, weights) == expected
        assert torch.get_default_dtype() == dtype
    finally:
        torch.set_default_dtype(torch.float32)


def test_engines_that_start_together_leave_torch_as_it_was():
    model, initializer = tiny_model("olmo2", vocab_size=500), torch.nn.init.normal_
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(bits, [model] * 8))
    assert torch.nn.init.normal_ is initializer
    assert results == [bits(model)] * 8


def test_ctrl_c_ends_the_start_up():
    threads = []

    def slow_backend(device, dtype):
        threads.append(threading.current_thread())
        time.sleep(0.1)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        for _ in range(1000):
            time.sleep(0.01)
        threads.clear()
        return tuned_backend(device, dtype)

    with pytest.raises(KeyboardInterrupt):
        Driver(tiny_model(vocab_size=500), slow_backend)
    assert [thread.is_alive() for thread in threads] == [False]


def test_aborted_requests_are_let_go_without_another_step():
    with Driver(tiny_model(vocab_size=500), max_num_seqs=1) as driver:
        outcomes = driver.submit(*[{"prompt": [1], "max_tokens": 8000}] * 3)
        driver.engine.pause("abort").result()
        assert {outcome.finish_reason for outcome in driver.wait(outcomes)} == {"abort"}
        assert not driver.engine._scheduler.requests and not driver.engine._consumers


def test_a_closed_engine_frees_its_model_and_refuses_an_update():
    model = tiny_model(vocab_size=500)
    with Driver(model) as driver:
        driver.run(**REQUEST)
        loaded = weakref.ref(driver.engine._runner.model)
    assert loaded() is None
    with pytest.raises(EngineError, match="closed"):
        driver.engine.update_weights(model).result()


def test_a_model_on_disk_starts_without_progress_bars(capfd, monkeypatch):
    model = tiny_model("olmo2", vocab_size=500)
    locate_smol()
    capfd.readouterr()
    monkeypatch.setattr(progress, "DELAY_SECONDS", 60)
    checkpoint.locate(SMOL, None, weights=True)
    bits(model, model)
    assert capfd.readouterr().err == ""
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    checkpoint.locate(SMOL, None, weights=True)
    bits(model)
    assert "Fetching" in (shown := capfd.readouterr().err) and "Loading weights" in shown
