"""The gated delta rule, and the short convolution before it.

A task takes all of a pass's rows in order, so chains do not matter here.
"""

from logitd.engine.backends.cpu.activations import times_sigmoid
from logitd.engine.backends.cpu.lowering import LANES, inlined
from logitd.engine.backends.cpu.vectors import (
    LOG2_E,
    Pointer,
    Vector,
    exp2,
    fma,
    largest,
    load,
    load_part,
    log,
    minimum,
    splat,
    store,
    store_part,
)

CHANNELS_PER_TASK = 16 * LANES


def convolve(
    task: int,
    scratch: Pointer,
    x: Pointer,
    weight: Pointer,
    tails: Pointer,
    sources: Pointer,
    targets: Pointer,
    rows: int,
    width: int,
) -> None:
    """`scratch` is [3, CHANNELS_PER_TASK]: the tail, between two rows that do not save it."""
    first = task * CHANNELS_PER_TASK
    tail, stride = scratch, CHANNELS_PER_TASK
    for row in range(rows):
        if sources[row] >= 0:
            tail, stride = tails + (sources[row] * 3 * width + first), width
        after, after_stride = scratch, CHANNELS_PER_TASK
        if targets[row]:
            after, after_stride = tails + (targets[row] * 3 * width + first), width
        for index in range(0, min(CHANNELS_PER_TASK, width - first), LANES):
            left, own = width - first - index, x + (row * width + first + index)
            total = splat(0.0)
            for tap in range(4):
                value = load_part(tail + (tap * stride + index) if tap < 3 else own, left)
                total = fma(value, load_part(weight + (tap * width + first + index), left), total)
                if tap:
                    store_part(after + ((tap - 1) * after_stride + index), value, left)
            store_part(own, times_sigmoid(total, total), left)
        tail, stride = after, after_stride


@inlined
def _exp(x: float) -> float:
    return float(largest(exp2(minimum(126.0, splat(x) * LOG2_E))))


@inlined
def recur_scratch(key_dim: int, rows: int) -> tuple[int, int]:
    """LANES columns of a state come first. Return where each row's decay and strength start, and the end."""
    return key_dim * LANES, key_dim * LANES + 2 * rows


@inlined
def _read(state: Pointer, by: Pointer, key_dim: int) -> Vector:
    """Four sums side by side, since one would wait for each of its terms."""
    a = b = c = d = splat(0.0)
    for index in range(0, key_dim, 4):
        at = state + index * LANES
        a, b = fma(load(at), by[index], a), fma(load(at + LANES), by[index + 1], b)
        c, d = fma(load(at + 2 * LANES), by[index + 2], c), fma(load(at + 3 * LANES), by[index + 3], d)
    return (a + b) + (c + d)


def recur(
    head: int,
    scratch: Pointer,
    qkv: Pointer,
    gates: Pointer,
    rate_logs: Pointer,
    rate_biases: Pointer,
    states: Pointer,
    sources: Pointer,
    targets: Pointer,
    out: Pointer,
    rows: int,
    key_heads: int,
    heads: int,
    key_dim: int,
    value_dim: int,
    state_size: int,
) -> None:
    """A head's state is [columns / LANES, key_dim, LANES]. Its columns are independent."""
    factors, rate = scratch + recur_scratch(key_dim, rows)[0], _exp(rate_logs[head])
    for row in range(rows):
        own = gates + (2 * row * heads + head)
        time = float(own[heads]) + rate_biases[head]
        factors[2 * row] = _exp(-rate * (time if time > 20.0 else log(1.0 + _exp(time)))) + 0.0 * time
        factors[2 * row + 1] = 1.0 / (1.0 + _exp(-own[0])) + 0.0 * own[0]

    width, first_query = 2 * key_heads * key_dim + heads * value_dim, head // (heads // key_heads) * key_dim
    for column in range(0, value_dim, LANES):
        own_states, state = states + (head * state_size + column * key_dim), scratch
        for row in range(rows):
            if sources[row] >= 0:
                state = own_states + sources[row] * heads * state_size
            after = own_states + targets[row] * heads * state_size if targets[row] else scratch
            query, left = qkv + (row * width + first_query), value_dim - column
            key, decay = query + key_heads * key_dim, splat(factors[2 * row])
            value = load_part(qkv + (row * width + 2 * key_heads * key_dim + head * value_dim + column), left)
            change = (value - _read(state, key, key_dim) * decay) * factors[2 * row + 1]
            for index in range(key_dim):
                store(after + index * LANES, fma(change, key[index], load(state + index * LANES) * decay))
            store_part(out + ((row * heads + head) * value_dim + column), _read(after, query, key_dim), left)
            state = after
