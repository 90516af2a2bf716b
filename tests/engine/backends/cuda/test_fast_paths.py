"""Each fast path gives the bits of the plain one, and a weak one gives way."""

from dataclasses import replace
from functools import partial

import pytest
import torch

pytest.importorskip("triton")

from logitd.engine.backends.cuda import attention, tuning
from logitd.engine.backends.cuda.card import Card
from logitd.engine.backends.cuda.graphs import Graphs
from logitd.engine.backends.cuda.matmul import matmul
from logitd.engine.backends.cuda.tiles import Product, candidates, depth_span
from logitd.engine.backends.layers import Batch
from logitd.engine.backends.quantization import INT4, Quantized
from tests.support.cuda import DEVICE, INTERPRETER_WARNINGS, cuda_backend
from tests.support.phantom import Phantom

pytestmark = INTERPRETER_WARNINGS
RTX_4090 = Card("RTX 4090", 89, 128, 99 << 10, 24 << 30)


@pytest.fixture
def backend():
    torch.manual_seed(0)
    return cuda_backend(torch.device(DEVICE), torch.bfloat16)


def random_product(backend, rows, outputs, inputs, *, gated=False, form=None, whole_outputs=0):
    layer = backend.new_linear(outputs, inputs, bias=True, gated=gated, form=form)
    height = len(layer.weight)
    weight = (
        Quantized.random(form, height, inputs, 0.05, torch.Generator()) if form else torch.randn(height, inputs) / 32
    )
    backend.load_linear(layer, weight, torch.randn(height))
    x, out = torch.randn(rows, inputs).to(DEVICE, backend.dtype), torch.randn(rows, outputs).to(DEVICE)
    return Product(x, replace(layer, whole_outputs=whole_outputs), out, accumulate=True)


def result(product, tile, card):
    matmul(product._replace(out=(out := product.out.clone())), tile, card)
    return out


@pytest.mark.parametrize(
    ("shape", "options", "schedule"),
    [
        ((3, 20, 1100), {"whole_outputs": 40}, "spread"),
        ((3, 9, 1024), {"whole_outputs": 9, "gated": True, "form": INT4}, "spread"),
        ((130, 150, 72), {"gated": True}, "persistent"),
        ((2, 300, 72), {}, "persistent"),
    ],
)
def test_all_tiles_are_right_and_give_the_same_bits(backend, shape, options, schedule):
    product, card = random_product(backend, *shape, **options), backend.card._replace(multiprocessors=3)
    layer, tiles = product.layer, candidates(product, card)
    if schedule == "persistent" and not card.hopper_like:
        pytest.skip("needs TMA")
    assert schedule in {tile.schedule for tile in tiles}
    exact = product.x.double() @ layer.rows().to(backend.dtype).double().T + layer.bias
    if layer.gated:
        exact = torch.nn.functional.silu(exact.chunk(2, 1)[0]) * exact.chunk(2, 1)[1]
    first = result(product, tiles[-1], card)
    torch.testing.assert_close(first.double(), product.out + exact, rtol=1e-4, atol=1e-4)
    assert all(torch.equal(result(product, tile, card), first) for tile in tiles[2:-1])
    smaller = card._replace(capability=89, shared_bytes=RTX_4090.shared_bytes)  # It loads, adds and stores.
    assert torch.equal(result(product, candidates(product, smaller)[3], smaller), first)


def test_a_split_of_depth_follows_the_whole_matrix_and_not_a_share_of_it(backend):
    def span(outputs, whole_outputs):
        return depth_span(replace(backend.new_linear(outputs, 3072), whole_outputs=whole_outputs), backend.dtype)

    assert (span(1024, 1024), span(128, 1024), span(4096, 4096), span(512, 4096)) == (768, 768, 0, 0)


def test_tiles_are_timed_once_and_the_fastest_serves(backend, monkeypatch, tmp_path):
    def made_up_time(call):
        product, tile, _ = call.args
        timed.append(tile)
        return abs(tile.rows * tile.columns - 64 * len(product.out)) - (tile.schedule != "plain")

    timed, product = [], random_product(backend, 1, 8, 1024, whole_outputs=8)
    monkeypatch.setattr(tuning, "milliseconds", made_up_time)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    for expected_timings in (True, False):
        timed.clear()
        (chooser := tuning.TileChooser(backend.card)).time(product)
        chosen = [chooser.choose(product._replace(out=torch.empty(rows, 8))) for rows in (3, 17, 65, 9000)]
        assert [(tile.schedule, tile.rows, tile.columns) for tile in chosen] == [
            ("spread", 64, 32),
            ("plain", 64, 64),
            ("plain", 64, 128),
            ("plain", 128, 128),
        ]
        assert bool(timed) == expected_timings


def test_timing_with_adapters_has_a_bias_for_every_row(backend, monkeypatch, tmp_path):
    product, shapes = random_product(backend, 3, 8, 16), set()
    product = product._replace(layer=replace(product.layer, bias=backend.empty(3, 8)))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tuning, "milliseconds", lambda call: shapes.add(call.args[0].layer.bias.shape) or 0)
    tuning.TileChooser(backend.card).time(product)
    assert shapes == {(rows, 8) for rows in (16, 64, 128, 256, 512, 1024, 2048, 4096)}


def test_a_tile_that_cannot_be_compiled_is_dropped(backend, monkeypatch, caplog):
    def fussy(product, tile, card):
        if tile.columns == 32:
            raise RuntimeError("out of resource: shared memory")

    product = random_product(backend, 1, 8, 16)
    assert backend.tiles.choose(product).columns == 32
    monkeypatch.setattr(tuning, "matmul", fussy)
    assert tuning.TileChooser(backend.card).choose(product).columns == 64
    assert "64x32x128 tile of a 8x16 matmul cannot be compiled (RuntimeError: out of resource" in caplog.text


def plan_of(contexts, sizes, *, window=1 << 20, helpers=66, places=128):
    """Each tile's programs, the (tile, turn) of each helper that has work, and the parked rows."""
    sizes = torch.tensor(sizes, dtype=torch.int32, device=DEVICE)
    positions = torch.tensor(contexts, dtype=torch.int32, device=DEVICE).repeat_interleave(sizes)
    batch = Batch(None, positions, None, None, (sizes.cumsum(0) - sizes).int(), sizes, None)
    sharers, _, helped, turns, parked = attention.Plans().of(batch, window, helpers, places).tolist()
    work = [pair for pair in zip(helped, turns, strict=True) if pair[0] >= 0]
    return sharers[: len(sizes)], work, [row for row in parked if row >= 0]


def test_a_long_context_gets_helpers_in_a_large_batch(backend):
    """It has 100,001 of the 355,001 keys, so it gets 18 of the 66."""
    sharers, work, parked = plan_of([999] * 200 + [100_000] + [999] * 55, [1] * 256)
    assert sharers == [1] * 200 + [19] + [1] * 55
    assert (work, parked) == ([(200, turn) for turn in range(1, 19)], [200])
    assert plan_of([999] * 200 + [100_000], [1] * 201, window=1000)[1:] == ([], [])


def test_helpers_are_limited_by_spans_and_by_places(backend):
    """Spans start at 0, 128, 384 and 768."""
    sharers, work, parked = plan_of([400, 0, 127, 800, 130], [2, 0, 1, 3, 1], places=5)
    assert (sharers, parked) == ([3, 1, 1, 4, 1], [0, 1, 3, 4, 5])
    assert work == [(0, 1), (0, 2), (3, 1), (3, 2), (3, 3)]


def test_a_captured_step_runs_once_for_each_call():
    with Phantom("cpu").installed() as phantom:
        runs, recording = [], []
        phantom.while_recording = lambda: recording.append(True) or torch.no_grad()
        replay = partial(Graphs().run, lambda: runs.append(len(recording)))
        replay()
        assert (runs, phantom.counts["replays"]) == ([0, 1], 0)  # Run, and then only recorded.
        replay()
        assert (runs, phantom.counts["replays"]) == ([0, 1], 1)


def test_no_graph_is_replayed_once_memory_has_been_released():
    """A draft model's sleep frees the scratch memory of the served model's head too, which may then stay awake."""
    with Phantom("cpu").installed() as phantom:
        backend = phantom.backend(None, torch.bfloat16)
        replay = backend.capture(lambda: None)
        replay()
        backend.release([])
        replay()
        assert phantom.counts == {"recordings": 2}
        replay()
        assert phantom.counts == {"recordings": 2, "replays": 1}


def test_a_step_that_cannot_be_recorded_runs_eagerly(caplog):
    def refuse():
        raise RuntimeError("operation not permitted when stream is capturing")

    with Phantom("cpu").installed() as phantom:
        phantom.while_recording, runs, graphs = refuse, [], Graphs()
        for step in [lambda: runs.append(1), lambda: runs.append(2)] * 2:
            graphs.run(step)
    assert runs == [1, 2, 1, 2] and caplog.text.count("could not be recorded (RuntimeError: operation not") == 1
