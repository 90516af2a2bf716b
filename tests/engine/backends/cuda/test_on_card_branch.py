"""The code that runs only on a card, on a card that does no work."""

import logging
import weakref
from contextlib import contextmanager
from threading import current_thread, main_thread
from unittest.mock import Mock

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

pytest.importorskip("triton")

from logitd.engine.backends.cuda.graphs import Graphs
from logitd.engine.backends.quantization import FORMS
from logitd.engine.devices import choose_device
from logitd.engine.parallel.collectives import DeviceGroup
from logitd.engine.request import Sampling
from logitd.engine.scores import ScoreSpec
from logitd.errors import StartupError
from tests.support.engine import Driver
from tests.support.families import tiny_family
from tests.support.parallel import follow_in_threads
from tests.support.phantom import Phantom

SMALL = {
    "device": "cpu",
    "dtype": "bfloat16",
    "max_num_batched_tokens": 4,
    "kv_cache_tokens": 200,
    "max_model_len": 100,
}
PENALIZED = Sampling(top_p=0.9, repetition_penalty=1.1, frequency_penalty=0.1)


class OnlyOnTheCard(TorchDispatchMode):
    """The meta device refuses to give a value or a shape that depends on one. This also refuses the host's tensors."""

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        for leaf in tree_leaves((arguments, options, result)):
            assert not (torch.is_tensor(leaf) and leaf.ndim) or leaf.is_meta, f"{function} uses host memory"
        return result


class NoLiterals(TorchFunctionMode):
    """A card copies these from the host and waits, which the meta device skips."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        assert function not in (torch.tensor, torch.as_tensor, torch.Tensor.new_tensor), f"{function} copies a literal"
        return function(*arguments, **options or {})


@contextmanager
def no_host_sync():
    with OnlyOnTheCard(), NoLiterals():
        yield


@pytest.fixture
def phantom(caplog):
    caplog.set_level(logging.INFO, "logitd")
    with Phantom("meta").installed() as phantom:
        phantom.while_recording = no_host_sync
        yield phantom


@pytest.mark.parametrize(
    ("name", "quantization"),
    [
        ("qwen3", "int8"),
        ("gpt2", None),
        ("deepseek_v3", None),
        ("gemma4_text", None),
        ("gpt_oss", None),
        ("qwen3_next", None),
    ],
)
def test_no_capture_waits_for_the_card(phantom, caplog, name, quantization):
    with Driver(tiny_family(name), phantom.backend, quantization=quantization, **SMALL) as driver:
        at_start = phantom.counts["recordings"]
        for spec in (None, ScoreSpec(k=3, temperature=0.5), ScoreSpec(processed=True)):
            assert len(driver.run(prompt=[1, 2, 3, 4, 5], max_tokens=2, sampling=PENALIZED, scores=spec).tokens) == 2
    assert at_start >= 3 and phantom.counts["recordings"] >= at_start + 3
    assert "could not be recorded" not in caplog.text
    assert "in bfloat16, with a cache of" in caplog.text


def test_a_closed_engines_graphs_do_not_keep_its_model():
    with Phantom("cpu").installed() as card, Driver(tiny_family("llama"), card.backend, **SMALL) as driver:
        driver.run(prompt=[1], max_tokens=2)
        loaded = weakref.ref(driver.engine._runner.model)
    assert loaded() is None


@pytest.mark.slow
def test_a_split_models_gathers_are_captured_too(phantom, caplog, monkeypatch):
    def connect(group, *_, **__):
        group._devices = group._gathering = group._reducing = Mock()

    follow_in_threads(monkeypatch)
    monkeypatch.setattr(DeviceGroup, "_connect", connect)
    model = tiny_family("llama", vocab_size=501)  # The head's columns are padded, and the others are not.
    with Driver(model, phantom.backend, tensor_parallel_size=2, **SMALL) as driver:
        assert len(driver.run(prompt=[1, 2, 3], max_tokens=2).tokens) == 2
        assert driver.engine._group._devices._allgather_base.called
    assert phantom.counts["recordings"] >= 6 and "could not be recorded" not in caplog.text


@pytest.mark.parametrize("form", FORMS.values(), ids=list(FORMS))
def test_a_low_bit_embedding_can_be_captured(phantom, caplog, form):
    backend = phantom.backend(None, torch.bfloat16)
    table, ids, out = backend.new_linear(9, 64, form=form), backend.empty(2, dtype=torch.int32), backend.empty(2, 64)
    backend.capture(lambda: backend.embed(table, ids, out))()
    assert phantom.counts["recordings"] == 1 and not caplog.text


@pytest.mark.parametrize(
    "wait",
    [lambda x: x.sum().item(), lambda x: x[x > 0], lambda x: x.copy_(torch.ones(3)), lambda x: x.new_tensor([1])],
)
def test_a_planted_wait_is_caught(phantom, caplog, wait):
    runs, x = iter([lambda _: None, wait]), torch.ones(3, device="meta")
    Graphs().run(lambda: next(runs)(x))
    assert "could not be recorded" in caplog.text


def test_a_penalised_decode_step_replays_two_graphs_and_overlaps(phantom):
    def counts(tokens):
        phantom.counts.clear()
        driver.run(prompt=[1], max_tokens=tokens, sampling=PENALIZED, scores=ScoreSpec(k=5), cache_salt=str(tokens))
        return phantom.counts.copy()

    with Driver(tiny_family("llama"), phantom.backend, speculative_model="none", **SMALL) as driver:
        scheduler, commits = driver.engine._scheduler, []
        scheduler.commit = lambda *both, commit=scheduler.commit: [
            commits.append(len(driver.engine._in_flight)),
            commit(*both),
        ]
        counts(2)
        assert counts(5) - counts(4) == {"replays": 2, "uploads": 4, "downloads": 1}
    assert commits[-4:] == [1, 1, 1, 0]  # Steps launched since the one that is read.


@pytest.mark.parametrize(
    ("name", "expected"), [("auto", "cuda:2"), ("cuda", "cuda:2"), ("cuda:0", "cuda:0"), ("cpu", "cpu")]
)
def test_a_card_without_a_number_is_the_callers_current_one(monkeypatch, name, expected):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 2)
    assert str(choose_device(name)) == expected


def test_the_engine_asks_on_the_callers_thread(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3 if current_thread() is main_thread() else 0)
    monkeypatch.setattr(torch.cuda, "set_device", chosen := Mock(side_effect=StartupError("far enough")))
    with pytest.raises(StartupError, match="far enough"):
        Driver(tiny_family("llama"))
    chosen.assert_called_once_with(torch.device("cuda:3"))


def test_a_card_that_torch_cannot_use_stops_start_up(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "current_device", Mock(side_effect=RuntimeError("The NVIDIA driver is too old")))
    with pytest.raises(StartupError, match=r"There is a GPU.*The NVIDIA driver is too old.*--device cpu"):
        Driver(tiny_family("llama"))
