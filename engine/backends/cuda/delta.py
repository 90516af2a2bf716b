"""The gated delta rule, and the short convolution before it. A program takes one chain's rows, one at a time.

Decode and prefill run the same compiled kernel, and a state is float32 both in registers and in memory.
"""

import triton
import triton.language as tl
from torch import Tensor

from logitd.engine.backends.cuda.activations import times_sigmoid
from logitd.engine.backends.layers import Delta, Walk
from logitd.engine.sizes import ceildiv

_CHANNELS, _COLUMNS = 256, 16  # For one program.


@triton.jit(do_not_specialize=Walk._fields)
def _convolve(
    x: tl.tensor,
    weight: tl.tensor,
    tails: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    chain_starts: tl.tensor,
    chain_sizes: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    start, size = tl.load(chain_starts + tl.program_id(0)), tl.load(chain_sizes + tl.program_id(0))
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    real = channel < WIDTH
    oldest, older, old = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for row in range(start, start + size):
        source, target = tl.load(sources + row).to(tl.int64), tl.load(targets + row).to(tl.int64)
        if source >= 0:
            tl.debug_barrier()  # An earlier row of this chain may have stored it.
            tail = tails + source * (3 * WIDTH) + channel
            oldest, older = tl.load(tail, mask=real), tl.load(tail + WIDTH, mask=real)
            old = tl.load(tail + 2 * WIDTH, mask=real)
        own, taps = x + tl.cast(row, tl.int64) * WIDTH + channel, weight + channel
        new = tl.load(own, mask=real)
        total = oldest * tl.load(taps, mask=real) + older * tl.load(taps + WIDTH, mask=real)
        total += old * tl.load(taps + 2 * WIDTH, mask=real) + new * tl.load(taps + 3 * WIDTH, mask=real)
        tl.store(own, times_sigmoid(total, total), mask=real)
        oldest, older, old = older, old, new
        if target > 0:
            saved = tails + target * (3 * WIDTH) + channel
            tl.store(saved, oldest, mask=real)
            tl.store(saved + WIDTH, older, mask=real)
            tl.store(saved + 2 * WIDTH, old, mask=real)


def convolve(x: Tensor, weight: Tensor, tails: Tensor, walk: Walk) -> None:
    grid = (len(walk.chain_starts), ceildiv(x.shape[1], _CHANNELS))
    _convolve[grid](x, weight, tails, *walk, WIDTH=x.shape[1], BLOCK=_CHANNELS, enable_fp_fusion=False)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """Adding 1 would round a small exponential away."""
    small = tl.exp(-tl.abs(x))
    return tl.maximum(x, 0.0) + tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))


@triton.jit(do_not_specialize=Walk._fields)
def _recur(
    qkv: tl.tensor,
    gates: tl.tensor,
    rate_logs: tl.tensor,
    rate_biases: tl.tensor,
    states: tl.tensor,
    out: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    chain_starts: tl.tensor,
    chain_sizes: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    STATE_SIZE: tl.constexpr,
    DIMS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A head's state is [value_dim, key_dim]."""
    KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    start, size = tl.load(chain_starts + tl.program_id(0)), tl.load(chain_sizes + tl.program_id(0))
    head, column, dim = tl.program_id(1), tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, DIMS)
    real_column, real_dim = column < VALUE_DIM, dim < KEY_DIM
    real = real_column[:, None] & real_dim[None, :]
    own_states = states + head * STATE_SIZE + column[:, None] * KEY_DIM + dim[None, :]
    rate, rate_bias = tl.exp(tl.load(rate_logs + head)), tl.load(rate_biases + head)

    state = tl.zeros((COLUMNS, DIMS), tl.float32)
    for index in range(start, start + size):
        row = tl.cast(index, tl.int64)
        source, target = tl.load(sources + row).to(tl.int64), tl.load(targets + row).to(tl.int64)
        if source >= 0:
            tl.debug_barrier()  # An earlier row of this chain may have stored it.
            state = tl.load(own_states + source * (HEADS * STATE_SIZE), mask=real, other=0.0)
        first = qkv + row * (2 * KEYS + HEADS * VALUE_DIM)
        queries = first + head // (HEADS // KEY_HEADS) * KEY_DIM + dim
        query, key = tl.load(queries, mask=real_dim, other=0.0), tl.load(queries + KEYS, mask=real_dim, other=0.0)
        value = tl.load(first + 2 * KEYS + head * VALUE_DIM + column, mask=real_column, other=0.0)
        strength = tl.load(gates + 2 * row * HEADS + head)
        time = tl.load(gates + (2 * row + 1) * HEADS + head) + rate_bias

        state *= tl.exp(-rate * _softplus(time)) + 0.0 * (time + strength)
        change = times_sigmoid(value - tl.sum(state * key[None, :], 1), strength)
        state += change[:, None] * key[None, :]
        tl.store(out + (row * HEADS + head) * VALUE_DIM + column, tl.sum(state * query[None, :], 1), mask=real_column)
        if target > 0:
            tl.store(own_states + target * (HEADS * STATE_SIZE), state, mask=real)


def recur(qkv: Tensor, gates: Tensor, layer: Delta, states: Tensor, walk: Walk, out: Tensor) -> None:
    _recur[(len(walk.chain_starts), layer.heads, ceildiv(layer.value_dim, _COLUMNS))](
        qkv,
        gates,
        layer.rate_logs,
        layer.rate_biases,
        states,
        out,
        *walk,
        KEY_HEADS=layer.key_heads,
        HEADS=layer.heads,
        KEY_DIM=layer.key_dim,
        VALUE_DIM=layer.value_dim,
        STATE_SIZE=states.shape[2],
        DIMS=triton.next_power_of_2(layer.key_dim),
        COLUMNS=_COLUMNS,
        enable_fp_fusion=False,
    )
