"""Each back end's operations against the reference, and the same bits whatever the batch."""

from dataclasses import replace
from itertools import pairwise
from math import inf, nan

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from logitd.engine.backends.layers import Activation, Attention, Batch, Delta, Groups, History, Norm, Router, Walk
from logitd.engine.backends.reference import ReferenceBackend
from logitd.engine.step import Controls, Penalties
from tests.support.cuda import INTERPRETER_WARNINGS, interpreted

pytestmark = INTERPRETER_WARNINGS


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


STEP = 1 / 32000  # Of 16-bit whole numbers, at most, as a share of their vector's length.


def in_integers(backend):
    return not hasattr(backend, "card") and backend.dtype != torch.float32


def reference_for(backend):
    """Whole numbers are compared with unrounded values."""
    reference = ReferenceBackend(torch.device("cpu"), torch.float32 if in_integers(backend) else backend.dtype)
    reference.quantization = backend.quantization
    return reference


def product_slack(backend):
    """For unit variance. Whole numbers round weights and inputs, each by up to half a step of a length of 20."""
    return 2 * 20 * STEP if in_integers(backend) else 2e-5


def poisoned(backend, *shape, dtype=torch.float32):
    return backend.empty(*shape, dtype=dtype).fill_(nan)


def integers(backend, values):
    return torch.as_tensor(values, dtype=torch.int32).to(backend.device)


def assert_rounded(actual, expected, slack=2e-5):
    """Equal but for one rounding to the result's type, and `slack` for the float32 sums before it."""
    assert_close(actual.float(), expected.float(), rtol=torch.finfo(actual.dtype).eps + slack, atol=slack)


def assert_same(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0)


# Embedding, norm and matmul


def test_embed(matrix_backend):
    backend = matrix_backend
    weight, ids = torch.randn(1003, 72), [0, 1002, 17, 17, 500]
    table = backend.new_linear(*weight.shape)
    backend.load_linear(table, weight)
    out = poisoned(backend, len(ids), 72)
    backend.embed(table, integers(backend, ids), out)
    expected = reference_for(backend).as_served(weight[ids])
    assert_close(out.cpu(), expected, rtol=0, atol=STEP * weight.norm(dim=1).max() if in_integers(backend) else 0)


def run_norm(backend, x, weight, dtype):
    out = poisoned(backend, *x.shape, dtype=dtype)
    backend.norm(x.to(backend.device), Norm(len(weight), 1e-5, weight.to(backend.device)), out)
    return out.cpu()


@pytest.mark.parametrize("width", [8, 100, 576, 5000])
def test_rms_norm(backend, width):
    x, weight = torch.randn(5, width) * torch.tensor([0, 1e-3, 1, 30, 1e5])[:, None], torch.randn(width)
    whole = run_norm(backend, x, weight, backend.activation_dtype)
    assert_rounded(whole, run_norm(reference_for(backend), x, weight, torch.float32))
    assert_same(run_norm(backend, x[3:4].clone(), weight, backend.activation_dtype), whole[3:4])


def moved(layer, backend):
    return replace(
        layer, **{name: value.to(backend.device) for name, value in vars(layer).items() if torch.is_tensor(value)}
    )


def on_some_columns(backend, operation, x, argument, accumulate):
    """In place, and only in the middle of each row."""
    whole = x.to(backend.device, copy=True)
    getattr(backend, operation)(whole[:, 5:-3], argument, whole[:, 5:-3], accumulate=accumulate)
    return whole.cpu()


@pytest.mark.parametrize(
    ("weights", "centered", "accumulate"), [(24, False, True), (24, True, False), (72, True, True)]
)
def test_norm_of_each_run(head_backend, weights, centered, accumulate):
    layer = Norm(24, 1e-5, torch.randn(weights), torch.randn(weights) if centered else None, centered)
    x = torch.randn(9, 80) + 3
    actual, expected = (
        on_some_columns(backend, "norm", x, moved(layer, backend), accumulate)
        for backend in (head_backend, reference_for(head_backend))
    )
    assert_rounded(actual, expected)


@pytest.mark.parametrize(("shape", "accumulate"), [(None, True), ((1, 1), False), ((9, 1), True), ((9, 1100), False)])
def test_multiply(head_backend, shape, accumulate):
    x, by = torch.randn(9, 1108), torch.randn(shape) if shape else 0.3
    actual, expected = (
        on_some_columns(backend, "multiply", x, by.to(backend.device) if shape else by, accumulate)
        for backend in (head_backend, reference_for(head_backend))
    )
    assert_rounded(actual, expected)


def random_linear(backends, out_features, in_features, bias=False, gated=False):
    rows = out_features * (2 if gated else 1)
    weight, offsets = torch.randn(rows, in_features) / in_features**0.5, torch.randn(rows) if bias else None
    layers = [backend.new_linear(out_features, in_features, bias=bias, gated=gated) for backend in backends]
    for backend, layer in zip(backends, layers, strict=True):
        backend.load_linear(layer, weight, offsets)
    return layers


def run_linear(backend, x, layer, residual=None):
    """The last row of the buffer is a guard: nothing may write there."""
    dtype = backend.activation_dtype if layer.gated else torch.float32
    buffer = poisoned(backend, len(x) + 1, layer.out_features, dtype=dtype)
    if residual is not None:
        buffer[:-1] = residual
    backend.linear(x.to(backend.device, copy=True), layer, buffer[:-1], accumulate=residual is not None)
    assert buffer[-1].isnan().all()
    return buffer[:-1].cpu()


@pytest.mark.parametrize("form", ["plain", "bias", "accumulate", "bias accumulate", "gated", "gated bias"])
@pytest.mark.parametrize(("rows", "out_features", "in_features"), [(1, 64, 64), (7, 37, 51), (70, 200, 264)])
def test_linear(matrix_backend, form, rows, out_features, in_features):
    backend = matrix_backend
    reference = reference_for(backend)
    layer, plain = random_linear([backend, reference], out_features, in_features, "bias" in form, "gated" in form)
    x = torch.randn(rows, in_features).to(backend.activation_dtype)
    residual = torch.randn(rows, out_features) if "accumulate" in form else None
    reference.activation_dtype = torch.float32
    expected = run_linear(reference, x, plain, residual)
    assert_rounded(run_linear(backend, x, layer, residual), expected, product_slack(backend))


@pytest.mark.parametrize(("out_features", "in_features"), [(50257, 8), (24, 4100)])
def test_linear_wide_and_deep(matrix_backend, out_features, in_features):
    backend = matrix_backend
    out_features = min(out_features, 2257) if interpreted(backend) else out_features
    reference = reference_for(backend)
    layer, plain = random_linear([backend, reference], out_features, in_features)
    x = torch.randn(3, in_features).to(backend.activation_dtype)
    assert_rounded(run_linear(backend, x, layer), run_linear(reference, x, plain), product_slack(backend))


@pytest.mark.parametrize("depth", [2, 576, 577, 4096])
def test_no_sum_overflows_whatever_the_vectors(matrix_backend, depth):
    """Equal vectors give the largest products: flat, alternating, one spike, and two.

    Spikes at neighbouring places give the largest sums in Winograd's form, which takes this many rows.
    """
    backend, vectors = matrix_backend, -torch.eye(40, depth)
    vectors[:5] = 0
    vectors[0], vectors[1], vectors[2, 1], vectors[3, :2], vectors[4] = 1, -1, -1, 1, (-1) ** torch.arange(depth)
    layer = backend.new_linear(40, depth)
    backend.load_linear(layer, vectors)
    actual = run_linear(backend, vectors.to(backend.activation_dtype), layer)
    assert_close(actual, vectors @ vectors.T, rtol=1e-3, atol=1e-3)


def test_a_matrix_may_be_loaded_in_parts(matrix_backend):
    backend, weight, bias = matrix_backend, torch.randn(2 * 75, 40), torch.randn(2 * 75)
    whole, in_parts = (backend.new_linear(75, 40, bias=True, gated=True) for _ in range(2))
    backend.load_linear(whole, weight, bias)
    for first, end in ((100, 150), (0, 7), (7, 100)):
        backend.load_linear(in_parts, weight[first:end], bias[first:end], first=first)
    x = torch.randn(3, 40).to(backend.activation_dtype)
    assert_same(run_linear(backend, x, in_parts), run_linear(backend, x, whole))


@pytest.mark.parametrize("form", ["bias accumulate", "gated"])
@pytest.mark.parametrize(("out_features", "in_features"), [(136, 200), (64, 1024)])
def test_linear_same_bits(matrix_backend, form, out_features, in_features):
    backend = matrix_backend
    (layer,) = random_linear([backend], out_features, in_features, "bias" in form, "gated" in form)
    x = torch.randn(600, in_features).to(backend.activation_dtype)
    residual = torch.randn(600, out_features) if "accumulate" in form else None
    whole = run_linear(backend, x, layer, residual)
    for start, count in [(599, 1), (3, 2), (11, 17), (100, 33), (5, 65), (301, 130), (1, 257)]:
        rows = slice(start, start + count)
        assert_same(run_linear(backend, x[rows], layer, None if residual is None else residual[rows]), whole[rows])


def test_linear_keeps_a_nan_row_to_itself(matrix_backend):
    backend = matrix_backend
    (layer,) = random_linear([backend], 40, 50)
    x = torch.randn(5, 50).to(backend.activation_dtype)
    clean = run_linear(backend, x, layer)
    x[[1, 3]] = nan
    assert_same(run_linear(backend, x, layer)[::2], clean[::2])


@pytest.mark.parametrize(
    ("activation", "gated"),
    [
        *((Activation(kind, 2.5), False) for kind in ("silu", "gelu", "relu", "sigmoid", "clip", "softcap")),
        (Activation("gelu_tanh"), True),
        (Activation("clipped_swiglu", 2.5, 1.702), True),
    ],
    ids=str,
)
def test_an_activation_is_right_and_hides_no_overflow(head_backend, activation, gated):
    backends = [head_backend, reference_for(head_backend)]
    layers = [replace(layer, activation=activation, scale=3.0) for layer in random_linear(backends, 70, 8, True, gated)]
    x = torch.randn(9, 8)
    x[8, 0] = inf
    actual, expected = map(run_linear, backends, [x, x], layers)
    assert_rounded(actual[:8], expected[:8])
    assert not actual[8].isfinite().any()


# Experts


def run_route(backend, logits, router, picks):
    chosen, shares = integers(backend, [[-1] * picks] * len(logits)), poisoned(backend, len(logits), picks)
    backend.route(logits.to(backend.device), moved(router, backend), chosen, shares)
    return chosen.cpu(), shares.cpu()


@pytest.mark.parametrize("form", ["plain", "normalized", "grouped"])
def test_route(head_backend, form):
    router = {
        "plain": Router(scale=0.22),
        "normalized": Router(bias=torch.randn(60) / 50, least_total=0.3, expert_scales=torch.rand(60)),
        "grouped": Router(True, torch.randn(60) / 3, groups=6, kept_groups=2, least_total=1e-20, scale=2.5),
    }[form]
    logits = torch.randn(12, 60)
    logits[0], logits[10], logits[11, 7] = 1.0, nan, inf
    chosen, shares = run_route(head_backend, logits, router, 5)
    expected = run_route(reference_for(head_backend), logits[:10], router, 5)
    assert_same(chosen[:10], expected[0])
    assert_rounded(shares[:10], expected[1], slack=1e-6)
    assert ((chosen >= 0) & (chosen < 60)).all() and shares[10].isnan().all()
    assert_same(run_route(head_backend, logits[9:10].clone(), router, 5)[1], shares[9:10])


def test_a_grouped_matmul_has_the_bits_of_each_matrix_alone(matrix_backend):
    """Matrix 1 gets no row, and matrix 3 all of them: more than one block or tile."""
    backend, rows, count = matrix_backend, 70 if interpreted(matrix_backend) else 900, 5
    stack = backend.new_linear(40, 264, bias=True, gated=True, count=count)
    for index in range(count):
        backend.load_linear(stack.member(index), torch.randn(80, 264) / 16, torch.randn(80))
    x = torch.randn(rows, 264).to(backend.activation_dtype)
    chosen = torch.stack([torch.full((rows,), 3), torch.randint(3, (rows,)) * 2], dim=1)
    alone = torch.stack([run_linear(backend, x, stack.member(index)) for index in range(count)], dim=1)
    for some in (slice(None), slice(7, 8)):
        picks, out = chosen[some], poisoned(backend, 2 * len(x[some]) + 1, 40, dtype=backend.activation_dtype)
        groups = Groups(integers(backend, [0] * picks.numel()), integers(backend, [0] * (count + 1)))
        backend.group(integers(backend, picks).clone(), groups)
        assert groups.order.tolist() == picks.flatten().argsort(stable=True).tolist()
        backend.linear(x[some].to(backend.device, copy=True), stack, out[:-1], groups=groups)
        assert_same(out[:-1].cpu(), alone[some].gather(1, picks[:, :, None].expand(-1, -1, 40)).flatten(0, 1))
        assert out[-1].isnan().all()


@pytest.mark.parametrize("accumulate", [False, True])
def test_mix(head_backend, accumulate):
    results, shares, before = torch.randn(9 * 3, 1100), torch.rand(9, 3), torch.randn(9, 1100)
    outs = []
    for backend in (head_backend, reference_for(head_backend)):
        outs.append(before.to(backend.device, copy=True))
        backend.mix(results.to(backend.device), shares.to(backend.device), outs[-1], accumulate=accumulate)
    assert_rounded(outs[0].cpu(), outs[1])


# Attention


def attention(heads, kv_heads, head_dim, *, rotary=True, turned=None, norm=False, **settings):
    angles = torch.rand(2048, (turned or head_dim) // 2) * 7
    return Attention(
        heads,
        kv_heads,
        head_dim,
        scale=head_dim**-0.5,
        rotary=torch.cat([angles.cos(), angles.sin()], dim=1) if rotary else None,
        query_norm=torch.rand(head_dim) + 0.5 if norm else None,
        key_norm=torch.rand(head_dim) + 0.5 if norm else None,
        norm_eps=1e-6,
        **settings,
    )


def random_qkv(layer, *lengths):
    return [torch.randn(length, sum(layer.qkv_heads) * layer.head_dim) for length in lengths]


def scattered_slots(sequences):
    longest = max(map(len, sequences))
    return torch.randperm(len(sequences) * longest).view(-1, longest) + 1


def run_attention(backend, layer, sequences, steps, *, table=None, padding=0):
    """Each step is a list of (seat, first position, end). Returns each sequence's output, NaN where not run."""
    table = scattered_slots(sequences) if table is None else table
    layer = moved(layer, backend)
    cache = backend.new_cache(table.numel() + 1, layer)
    cache.view(torch.uint8).fill_(255)  # NaN in every float type.
    tile_rows, width = backend.tile_rows(layer), layer.heads * layer.value_dim
    results = [torch.full((len(sequence), width), nan, dtype=backend.activation_dtype) for sequence in sequences]
    for step in steps:
        rows, starts, sizes = [], [], []
        for seat, first, end in step:
            for position in range(first, end, tile_rows):
                starts.append(len(rows) + position - first)
                sizes.append(min(tile_rows, end - position))
            rows += [(seat, position) for position in range(first, end)]
        seats, positions = map(list, zip(*rows, strict=True))
        columns = [[0] * len(rows), positions, table[seats, positions].tolist(), seats, starts, sizes]
        batch = Batch(*(integers(backend, column + [0] * padding) for column in columns), integers(backend, table))
        qkv = torch.stack([sequences[seat][position] for seat, position in rows])
        qkv = torch.cat([qkv, torch.full((padding, qkv.shape[1]), nan)])
        out = poisoned(backend, len(qkv), width, dtype=backend.activation_dtype)
        backend.attend(qkv.to(backend.device), layer, cache, batch, out)
        for (seat, position), row in zip(rows, out.cpu(), strict=False):
            results[seat][position] = row
    return results


def assert_attention_matches(backend, layer, sequences, steps, **options):
    reference = reference_for(backend)
    reference.activation_dtype = torch.float32
    actual = torch.cat(run_attention(backend, layer, sequences, steps, **options))
    expected = torch.cat(run_attention(reference, layer, sequences, steps, **options))
    # Queries and softmax weights may be rounded to the cache's type.
    assert_rounded(actual, expected, slack=2e-5 + 3 * torch.finfo(backend.cache_dtype).eps)
    return actual


@pytest.mark.parametrize(
    ("shape", "settings"),
    [
        ((2, 2, 8), {"rotary": False}),
        ((6, 2, 24), {"norm": True}),
        ((7, 1, 80), {"window": 20}),
        ((2, 1, 64), {"softcap": 1.5, "window": 1000}),
        ((4, 1, 128), {"norm": True}),
        ((1, 1, 256), {"window": 1}),
        ((4, 2, 40), {"turned": 12, "norm": True, "query_scales": torch.linspace(1, 2, 71)}),
        ((2, 1, 512), {"sinks": torch.tensor([-3.0, 200.0])}),
        ((3, 1, 56), {"turned": 8, "latent": 48}),
    ],
    ids=lambda value: " ".join(map(str, value)),
)
def test_attention(backend, shape, settings):
    layer = attention(*shape, **settings)
    steps = [[(0, 0, 70), (1, 0, 1)], [(2, 0, 5), (1, 1, 3), (0, 70, 71)]]
    assert_attention_matches(backend, layer, random_qkv(layer, 71, 3, 5), steps, padding=2)


def test_latent_attention_with_more_heads_than_a_program_takes(backend):
    layer = attention(40, 1, 576, turned=64, latent=512)
    assert_attention_matches(backend, layer, random_qkv(layer, 3), [[(0, 0, 2)], [(0, 2, 3)]])
    assert backend.new_cache(1, layer).nbytes <= 576 * backend.cache_dtype.itemsize + 8


def test_attention_reads_slots_that_a_later_row_fills(backend):
    layer = attention(2, 1, 16)
    first, second = random_qkv(layer, 12, 12)
    second[:9] = first[:9]
    table = scattered_slots([first, second])
    (alone,) = run_attention(backend, layer, [second], [[(0, 0, 12)]])
    table[1, :9] = table[0, :9]
    _, forked = run_attention(backend, layer, [first, second], [[(1, 9, 12), (0, 0, 12)]], table=table)
    assert_same(forked[9:], alone[9:])


@pytest.mark.parametrize("scale", [1e6, inf, nan])
@pytest.mark.parametrize("part", [slice(16, 32), slice(32, 48)], ids=["key", "value"])
def test_attention_is_right_or_not_finite_beyond_the_caches_range(backend, part, scale):
    layer = attention(1, 1, 16, rotary=False)
    (qkv,) = random_qkv(layer, 1)
    qkv[0, part] *= scale
    (actual,) = run_attention(backend, layer, [qkv], [[(0, 0, 1)]])
    if actual.isfinite().all():
        assert scale == 1e6
        assert_close(actual.float(), qkv[:, 32:], rtol=0, atol=0.01 * qkv[:, 32:].abs().max())


def test_attention_takes_an_offset_off_the_keys(backend):
    layer = attention(4, 2, 24, norm=True)
    layer = replace(layer, key_offset=torch.randn(2, 24))
    assert_attention_matches(backend, layer, random_qkv(layer, 9), [[(0, 0, 9)]])


@pytest.mark.parametrize("window", [0, 300])
def test_attention_same_bits_in_a_long_sequence(backend, window):
    layer, length = attention(2, 1, 16, norm=True, window=window), 450 if interpreted(backend) else 2000
    layer = replace(layer, sinks=torch.randn(2) + 4 if window else None)
    sequences = random_qkv(layer, length, 3)
    whole = assert_attention_matches(backend, layer, sequences, [[(0, 0, length)], [(1, 0, 3)]])
    cuts = [cut for cut in [0, 1, 63, 65, 255, 256, 257, 383, 385, 510, 514, 1023, 1024, 1025] if cut < length]
    pieces = [[(0, first, end)] for first, end in pairwise([*cuts, length - 1, length])]
    for position, step in enumerate(pieces[-3:]):
        step.insert(0, (1, position, position + 1))
    assert_same(torch.cat(run_attention(backend, layer, sequences, pieces, padding=1)), whole)


# Recurrent layers


def run_delta(backend, layer, taps, rows, passes):
    """Each pass is (rows, sources, targets, chain sizes). Returns their results, one after the other."""
    layer, results = moved(layer, backend), []
    states = backend.new_states(3, layer)
    states.tails[1:], states.matrices[1:] = nan, nan
    for chosen, sources, targets, sizes in passes:
        walk = Walk(*(integers(backend, column) for column in (sources, targets, np.cumsum([0, *sizes[:-1]]), sizes)))
        qkv, gates = (part[chosen].to(backend.device) for part in rows)
        results.append(out := poisoned(backend, len(chosen), layer.heads * layer.value_dim))
        backend.convolve(qkv, taps.to(backend.device), states.tails, walk)
        backend.recur(qkv, gates, layer, states.matrices, walk, out)
    return torch.cat(results).cpu()


def test_the_delta_rule_has_the_same_bits_from_any_saved_state(head_backend):
    layer, taps = Delta(1, 2, 124, 20, torch.tensor([-3.0, 1.0]), torch.tensor([1.0, -7.0])), torch.randn(4 * 288) / 8
    inputs = (layer, taps, (torch.randn(6, 288), torch.randn(6, 4) * 2))
    at_once = [([0, 1, 2, 3, 4, 5], [0] + [-1] * 5, [0] * 6, [6])]
    whole = run_delta(head_backend, *inputs, at_once)
    assert_rounded(whole, run_delta(reference_for(head_backend), *inputs, at_once), slack=2e-6)
    # A fork within a chain, and another chain; then a state that is replaced in place, beside one that is copied.
    passes = [([0, 1, 2, 2, 3, 0], [0, -1, -1, 1, -1, 0], [0, 1, 0, 0, 2, 0], [5, 1, 0])]
    passes += [([4, 2], [2, 1], [2, 3], [1, 1]), ([5, 3], [2, 3], [0, 0], [1, 1])]
    assert_same(run_delta(head_backend, *inputs, passes), whole[[row for rows, *_ in passes for row in rows]])


# The head


def awkward_logits(vocab):
    """Rows that are plain, full of ties, flat, nearly all -inf, rising, and far from zero."""
    logits = torch.randn(6, vocab) * 3
    logits[1] = logits[1].round()  # Holds both 0.0 and -0.0, which tie.
    logits[2] = -2.5
    logits[3, torch.randperm(vocab)[3:]] = -inf
    logits[4] = logits[4].sort().values
    logits[5] = logits[5] * 10 - 500
    return logits


def run_summarize(backend, logits, targets, k):
    on_device = logits.to(backend.device, copy=True)
    summary = backend.summarize(on_device, integers(backend, targets), k, entropy=True)
    assert_close(on_device.cpu(), logits, rtol=0, atol=0, equal_nan=True)
    return {name: value.cpu() for name, value in summary._asdict().items()}


@pytest.mark.parametrize(
    ("vocab", "k"),
    [(5, 0), (5, 1), (5, 5), (1003, 7), (1003, 64), (1003, 1003), (50257, 0), (50257, 20), (50257, 1000)],
)
def test_summarize(head_backend, vocab, k):
    logits, targets = awkward_logits(vocab), [-1, vocab // 2, vocab - 1, 0, 1, -1]
    actual = run_summarize(head_backend, logits, targets, k)
    expected = run_summarize(reference_for(head_backend), logits, targets, k)
    for name in ["log_sum", "entropy"]:
        assert_rounded(actual.pop(name), expected.pop(name), slack=5e-6)
    assert_same(actual, expected)


def test_summarize_same_bits_for_any_batch_and_k(head_backend):
    logits, targets = awkward_logits(9001), [3] * 6
    whole = run_summarize(head_backend, logits, targets, 100)
    for row, k in enumerate([0, 1, 5, 20, 100, 9001]):
        alone = run_summarize(head_backend, logits[row : row + 1], [3], k)
        for name, value in alone.items():
            cut = (..., slice(min(k, 100))) if name.startswith("top") else ...
            assert_same(value[0][cut], whole[name][row][cut])
    plain = head_backend.summarize(logits.to(head_backend.device), integers(head_backend, targets), 0)
    assert_same(plain.log_sum.cpu(), whole["log_sum"])


@pytest.mark.parametrize("vocab", [5, 16, 25, 50257])
def test_ban(head_backend, vocab):
    logits, banned = torch.randn(3, vocab), torch.rand(3, vocab) < 0.5
    on_device = logits.to(head_backend.device, copy=True)
    head_backend.ban(on_device, head_backend.upload(np.packbits(banned.numpy(), axis=1, bitorder="little")))
    assert_same(on_device.cpu(), logits.masked_fill(banned, -inf))


def run_penalize(backend, logits, sequences, settings):
    """`settings` holds (frequency, presence, repetition, prompt length, length) per row. The seats are reversed."""
    tokens = torch.tensor(sequences).flip(0)
    slots = torch.randperm(tokens.numel())
    history = History(integers(backend, tokens.flatten()[slots.argsort()]), integers(backend, slots.view(tokens.shape)))
    columns = zip(zip(*settings, strict=True), [torch.float64] * 2 + [torch.float32] + [torch.int32] * 2, strict=True)
    penalties = Penalties(*(torch.tensor(column, dtype=dtype, device=backend.device) for column, dtype in columns))
    on_device = logits.to(backend.device, copy=True)
    backend.penalize(on_device, integers(backend, range(len(logits))[::-1]), penalties, history)
    return on_device.cpu()


def test_penalties_worked_by_hand(head_backend):
    """The prompt is 0 and 1, the reply is 1, 2 and 2, and 3 is a guess that lies beyond the row."""
    logits, most = torch.tensor([[4.0, -4, 6, 8]] * 3 + [[3e38, inf, nan, 3e38]]), torch.finfo(torch.float32).max
    settings = [(0.5, 0.25, 2, 2, 5), (0.5, 0, 1, 2, 5), (0, 0, 1, 2, 5), (1, 1, 0.5, 2, 5)]
    expected = torch.tensor([[2, -8.75, 1.75, 8], [4, -4.5, 5, 8], [4, -4, 6, 8], [most, inf, nan, 3e38]])
    for backend in (head_backend, reference_for(head_backend)):
        actual = run_penalize(backend, logits, [[0, 1, 1, 2, 2, 3]] * 4, settings)
        assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def test_penalties_of_long_sequences_are_exact(head_backend):
    settings = [(0.3, -0.7, 1.3, 700, 2500), (-0.1, 0, 1, 1100, 2300), (0, 0, 0.8, 5, 1024), (0, 2, 1, 9, 9)]
    arguments = torch.randn(4, 1003) * 5, torch.randint(1003, (4, 2500)).tolist(), settings
    assert_same(run_penalize(head_backend, *arguments), run_penalize(reference_for(head_backend), *arguments))


def run_sample(backend, logits, settings, uniform):
    """`settings` holds one (temperature, min_p, top_k, top_p) per row."""
    types = [torch.float32, torch.float32, torch.int32, torch.float32, torch.float64]
    columns = zip([*zip(*settings, strict=True), uniform], types, strict=True)
    controls = Controls(*(torch.tensor(column, dtype=dtype, device=backend.device) for column, dtype in columns))
    on_device = logits.to(backend.device, copy=True)
    ids, cutoffs = backend.sample(on_device, controls)
    assert_close(on_device.cpu(), logits, rtol=0, atol=0, equal_nan=True)
    return ids.cpu(), logits >= cutoffs.cpu()[:, None]


SETTINGS = [
    (0, 0.5, 2, 0.5),
    (1, 0, 0, 1),
    (1e-4, 0, 0, 1),
    (0.7, 0, 1, 1),
    (1.5, 0, 40, 1),
    (1, 0, 10**6, 1),
    (0.8, 0, 0, 0.83),
    (1, 0, 0, 1e-9),
    (1, 0.02, 0, 1),
    (1, 1, 0, 1),
    (2, 0.001, 300, 0.67),
]


@pytest.mark.parametrize("setting", SETTINGS, ids=str)
@pytest.mark.parametrize("vocab", [5, 9001])
def test_sample(head_backend, vocab, setting):
    logits = awkward_logits(vocab)
    arguments = (logits, [setting] * 6, torch.rand(6, dtype=torch.float64).tolist())
    assert_same(run_sample(head_backend, *arguments), run_sample(reference_for(head_backend), *arguments))


def test_sample_draws_only_kept_tokens_at_the_ends_of_the_range(head_backend):
    logits = torch.full((2, 50257), -inf)
    logits[:, [70, 9000, 41000]] = torch.tensor([1.0, 2.0, 0.5])
    ids, _ = run_sample(head_backend, logits, [(1, 0, 0, 1)] * 2, [0.0, 1 - 2**-53])
    assert ids.tolist() == [70, 41000]


def test_a_tie_at_top_k_counts_towards_top_p(head_backend):
    logits = torch.tensor([[2.0, 1, 1, 1, 1]])
    for backend in (head_backend, reference_for(head_backend)):
        assert run_sample(backend, logits, [(1, 0, 2, 0.7)], [0.5])[1].all()


@pytest.mark.parametrize("place", [0, 77, 1002])
@pytest.mark.parametrize("value", [nan, inf])
def test_one_logit_that_is_not_finite_shows_in_the_cutoff_and_the_sum(head_backend, place, value):
    logits = torch.randn(2, 1003)
    logits[1, place] = value
    for setting in SETTINGS[:2]:
        assert run_sample(head_backend, logits, [setting] * 2, [0.5] * 2)[1].any(1).tolist() == [True, False]
    assert run_summarize(head_backend, logits, [3, 3], 0)["log_sum"].isnan().tolist() == [False, True]


def test_sample_same_bits(head_backend):
    logits, uniform = torch.randn(len(SETTINGS), 3001) * 2, torch.rand(len(SETTINGS)).tolist()
    ids, kept = run_sample(head_backend, logits, SETTINGS, uniform)
    for row in range(len(SETTINGS)):
        rows = slice(row, row + 1)
        assert_same(run_sample(head_backend, logits[rows], SETTINGS[rows], uniform[rows]), (ids[rows], kept[rows]))


@pytest.mark.parametrize("k", [3, 1003])
def test_broken_logits_give_ids_in_the_vocabulary(head_backend, k):
    logits = torch.randn(5, 1003)
    logits[0], logits[1], logits[2, ::3], logits[3, 5], logits[4, 7] = nan, -inf, nan, inf, -nan
    top_ids = run_summarize(head_backend, logits, [-1, -1, 3, 5, 0], k)["top_ids"]
    drawn = [run_sample(head_backend, logits, [setting] * 5, [0.6] * 5)[0] for setting in SETTINGS[:2] + SETTINGS[-1:]]
    for ids in [top_ids, *drawn]:
        assert ((ids >= 0) & (ids < 1003)).all()
