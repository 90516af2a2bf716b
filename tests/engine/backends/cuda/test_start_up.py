"""At start-up, a wrong kernel stops the engine, and a wrong fast path gives way."""

from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton")

from logitd.engine.backends.cpu.backend import CpuBackend
from logitd.engine.backends.cuda import check, low_rank
from logitd.engine.backends.layers import Attention, Batch, Delta, Groups, Norm, Router, Walk
from logitd.engine.backends.quantization import FORMS, Quantized
from logitd.engine.models.peft import tensors_of
from logitd.engine.scores import ScoreSpec
from logitd.engine.step import Controls
from logitd.errors import StartupError
from tests.support.adapters import peft_model
from tests.support.cuda import DEVICE, INTERPRETER_WARNINGS, cuda_backend
from tests.support.engine import Driver
from tests.support.families import tiny_family

pytestmark = INTERPRETER_WARNINGS
SMALL = {"kv_cache_tokens": 100, "max_num_batched_tokens": 20, "max_model_len": 50}


@pytest.fixture
def backend():
    torch.manual_seed(0)
    return cuda_backend(torch.device(DEVICE), torch.bfloat16)


def floats(*shape, dtype=torch.float32):
    return torch.randn(shape).to(DEVICE, dtype)


def zeros(*shape):
    return torch.zeros(shape, dtype=torch.int32, device=DEVICE)


def product(backend, form=None, count=1):
    layer = backend.new_linear(24, 128, form=form, count=count)
    for index in range(count):
        weight = Quantized.random(form, 24, 128, 0.1, torch.Generator()) if form else torch.randn(24, 128) / 8
        backend.load_linear(layer.member(index), weight)
    groups = Groups(zeros(2), zeros(count + 1)) if count > 1 else None
    x, out = floats(1 if groups else 2, 128, dtype=backend.dtype), floats(2, 24)
    return lambda: backend.linear(x, layer, out, groups=groups)


def attention(backend, **settings):
    layer, zero = Attention(2, 1, 16, 0.25, **settings), zeros(1)
    batch, out = Batch(zero, zero, zero, zero, zero, zero, zero[None]), floats(1, 32, dtype=backend.dtype)
    return lambda: backend.attend(floats(1, 64), layer, backend.new_cache(1, layer), batch, out)


def recurrence(backend):
    layer, zero = Delta(1, 2, 16, 16, floats(2), floats(2)), zeros(1)
    (tails, states), walk, qkv = backend.new_states(1, layer), Walk(*[zero] * 4), floats(1, 64)
    return lambda: [
        backend.convolve(qkv, floats(256), tails, walk),
        backend.recur(qkv, floats(1, 4), layer, states, walk, floats(1, 32)),
    ]


def routing(backend):
    return lambda: backend.route(floats(1, 6), Router(), zeros(1, 2), floats(1, 2))


def norm(backend):
    return lambda: backend.norm(floats(2, 8), Norm(8, 1e-6, floats(8)), floats(2, 8))


@pytest.mark.parametrize(
    ("step", "operation", "place", "spoil", "message"),
    [
        (norm, "norm", 1, lambda layer: replace(layer, weight=layer.weight * 1.01), "norm"),
        (routing, "route", 1, lambda router: replace(router, scale=1.01), "routing"),
        (recurrence, "convolve", 1, lambda taps: taps * 1.01, "convolution"),
        (recurrence, "recur", 2, lambda layer: replace(layer, rate_logs=layer.rate_logs + 0.01), "delta rule"),
        (lambda b: attention(b, sinks=floats(2)), "attend", 1, lambda layer: replace(layer, sinks=None), "attention"),
        (lambda b: attention(b, window=99), "attend", 1, lambda layer: replace(layer, window=100), "attention"),
    ],
)
def test_a_wrong_kernel_is_named(backend, monkeypatch, step, operation, place, spoil, message):
    def wrong(*arguments, right=getattr(backend, operation)):  # noqa: B008
        right(*arguments[:place], spoil(arguments[place]), *arguments[place + 1 :])

    backend.verify(step(backend))
    monkeypatch.setattr(backend, operation, wrong)
    with pytest.raises(StartupError, match=f"the {message} kernel differs from the reference"):
        backend.verify(step(backend))


def plant_in_matmul(monkeypatch, applies, factor):
    def wrong(product, tile, card, right=check.matmul):
        right(product, tile, card)
        if applies(tile):
            product.out.mul_(factor)

    monkeypatch.setattr(check, "matmul", wrong)


@pytest.mark.parametrize(("form", "count"), [*((form, 1) for form in FORMS), ("float4", 3)])
def test_a_wrong_form_of_matmul_is_named(backend, monkeypatch, caplog, form, count):
    backend.verify(step := product(backend, FORMS[form], count))
    assert not caplog.text
    plant_in_matmul(monkeypatch, lambda _: True, 1.01)
    with pytest.raises(StartupError, match=f"the {form} {'grouped ' * (count > 1)}matmul kernel differs"):
        backend.verify(step)


@pytest.mark.parametrize(
    ("factor", "fault"), [(1.01, "differs from the reference"), (1 + 2e-7, "gives other bits than")]
)
def test_a_tile_that_disagrees_never_serves(backend, monkeypatch, caplog, factor, fault):
    plant_in_matmul(monkeypatch, lambda tile: tile.columns == 32, factor)
    backend.verify(step := product(backend))
    assert f"the plain 64x32x128 tile of a 24x128 matmul {fault}" in caplog.text
    served = []
    monkeypatch.setattr("logitd.engine.backends.cuda.backend.matmul", lambda _, tile, __: served.append(tile))
    step()
    assert served[0].columns > 32


def test_the_engine_checks_its_head(backend, monkeypatch):
    monkeypatch.setattr(backend, "penalize", lambda *_: None)
    with pytest.raises(StartupError, match="the penalty kernel differs from the reference"):
        Driver(tiny_family("llama", num_hidden_layers=1, vocab_size=40), lambda *_: backend, device=DEVICE, **SMALL)


def test_a_draw_may_round_over_the_edge_between_two_tokens_and_no_further(backend, monkeypatch):
    """Among 40 equal logits, each of the check's draws lies on such an edge."""

    def shifted(logits, controls, right=backend.sample):
        return right(logits, controls._replace(uniform=controls.uniform - shift))

    def step():
        backend.sample(floats(1, 40), Controls(*map(backend.upload, Controls.nucleus(1, top_p=1))))

    monkeypatch.setattr(check._Probes, "_random", lambda _, *shape: torch.zeros(shape, device=DEVICE))
    monkeypatch.setattr(backend, "sample", shifted)
    shift = 1e-7
    backend.verify(step)
    shift = 0.03
    with pytest.raises(StartupError, match="the sampling kernel differs"):
        backend.verify(step)


def test_a_wrong_adapter_kernel_fails_only_the_requests_that_use_it(backend, monkeypatch):
    """The adapter is new, so it adds nothing, and cannot itself show the fault."""

    def wrong(*arguments, right=low_rank.low_rank):
        right(*arguments)
        arguments[-1].mul_(1.01)

    model = tiny_family("llama", num_hidden_layers=1, vocab_size=40)
    monkeypatch.setattr(backend, "verify", lambda _: None)  # It is slow.
    monkeypatch.setattr(low_rank, "low_rank", wrong)
    with Driver(model, lambda *_: backend, device=DEVICE, **SMALL) as driver:
        driver.engine.load_adapter("a", tensors_of(peft_model(model, size=0))).result()
        adapted, plain = (driver.run(prompt=[1], max_tokens=1, adapter=name) for name in ("a", None))
    assert "the adapter kernel differs" in str(adapted.cause) and plain.finish_reason == "length"


def test_start_up_says_why_a_kernel_cannot_run(backend, monkeypatch):
    def without_compiler(*_, **__):
        raise RuntimeError("Failed to find C compiler.\nPlease specify one.")

    monkeypatch.setattr(backend, "norm", without_compiler)
    with pytest.raises(StartupError, match=r"cannot run \(RuntimeError: Failed to find C compiler\. Please"):
        Driver(tiny_family("llama"), lambda *_: backend, device=DEVICE)


def test_the_check_ignores_the_default_dtype(backend, caplog):
    steps = attention(backend), product(backend)
    torch.set_default_dtype(torch.float64)
    try:
        backend.verify(lambda: [step() for step in steps])
    finally:
        torch.set_default_dtype(torch.float32)
    assert not caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("name", ["deepseek_v3", "gemma4_text", "gpt_oss", "qwen3_next"])
def test_every_mechanism_passes_with_all_its_tiles(backend, caplog, name):
    Driver(tiny_family(name, vocab_size=40), lambda *_: backend, device=DEVICE, **SMALL).engine.close()
    assert "On this GPU" not in caplog.text


class StaleReplays(CpuBackend):
    """Its captured steps of 4 rows do nothing, as if they read memory that had moved."""

    slow_capture = True

    def bucket(self, rows):
        return next((bucket for bucket in (1, 4, 16) if rows <= bucket), None)

    def capture(self, step):
        replay = super().capture(step)
        return lambda: (step.args[2] == 4 or replay()) if self.replaying else step()


def test_captured_steps_that_differ_from_eager_ones_are_given_up(caplog):
    request = {"prompt": [5, 6, 7], "max_tokens": 3, "seed": 1, "scores": ScoreSpec(k=2)}
    model = tiny_family("llama")
    with Driver(model, device="cpu", **SMALL) as sound, Driver(model, StaleReplays, device="cpu", **SMALL) as driver:
        assert driver.run(**request).bits == sound.run(**request).bits
    assert "Captured steps give other bits" in caplog.text


def test_a_model_whose_decode_differs_from_its_prefill_does_not_serve():
    class Inexact(CpuBackend):
        slow_capture = True

        def norm(self, x, layer, out, **options):
            super().norm(x, replace(layer, eps=layer.eps * (1.5 if len(x) == 1 else 1)), out, **options)

    with pytest.raises(StartupError, match="the model's bits depend on the size of a step"):
        Driver(tiny_family("llama"), Inexact, device="cpu", **SMALL)
