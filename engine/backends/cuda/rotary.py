"""Head norm, rotation and the cache write, in one kernel."""

import triton
import triton.language as tl
from torch import Tensor

from logitd.engine.backends.cuda.rowwise import inverse_rms
from logitd.engine.backends.layers import Attention, Batch
from logitd.engine.sizes import ceildiv

_VALUES_PER_PROGRAM = 2048


@triton.jit
def _weighted(values: tl.tensor, chosen: tl.tensor, scale: tl.tensor, weights: tl.tensor, real: tl.tensor) -> tl.tensor:
    return tl.where(chosen, values * scale * tl.load(weights, mask=real, other=0.0), values)


@triton.jit(do_not_specialize=["positions", "slots", "slot_count"])
def _place(
    qkv: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    rotary: tl.tensor | None,
    query_norm: tl.tensor | None,
    key_norm: tl.tensor | None,
    key_offset: tl.tensor | None,
    query_scales: tl.tensor | None,
    queries: tl.tensor,
    cache: tl.tensor,
    eps: tl.float32,
    qkv_stride: tl.int32,
    slot_count: tl.int32,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    FIRST_TURNED: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    DIMS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    position = tl.load(positions + row).to(tl.int64)
    head = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]  # Queries, keys, then values.
    dim = tl.arange(0, DIMS)[None, :]
    is_query, is_value = head < HEADS, head >= HEADS + KEYS
    is_key = ~is_query & ~is_value
    real = (head < HEADS + KEYS + VALUES) & (dim < HEAD_DIM)
    # Each number that turns is mixed with one partner, half of the turned numbers away.
    turns, is_low = (dim >= FIRST_TURNED) & (dim < FIRST_TURNED + 2 * HALF), dim < FIRST_TURNED + HALF
    other = tl.where(is_low, dim + HALF, dim - HALF)

    source = qkv + row * qkv_stride + head * HEAD_DIM
    x = tl.load(source + dim, mask=real, other=0.0)
    partner = tl.load(source + other, mask=real & turns, other=0.0)
    if query_norm is not None:
        scale = inverse_rms(tl.sum(x * x, 1), HEAD_DIM, eps)[:, None]
        x = _weighted(x, is_query, scale, query_norm + dim, dim < HEAD_DIM)
        partner = _weighted(partner, is_query, scale, query_norm + other, turns)
        if key_norm is not None:
            x = _weighted(x, is_key, scale, key_norm + dim, dim < HEAD_DIM)
            partner = _weighted(partner, is_key, scale, key_norm + other, turns)
    if rotary is not None:
        angles = rotary + position * (2 * HALF) + tl.minimum(dim, other) - FIRST_TURNED
        cos, sin = tl.load(angles, mask=turns), tl.load(angles + HALF, mask=turns)
        x = tl.where(turns & ~is_value, x * cos + tl.where(is_low, -partner, partner) * sin, x)
    if key_offset is not None:
        x -= tl.load(key_offset + (head - HEADS) * HEAD_DIM + dim, mask=real & is_key, other=0.0)
    if query_scales is not None:
        x = tl.where(is_query, x * tl.load(query_scales + position), x)

    tl.store(queries + (row * HEADS + head) * HEAD_DIM + dim, x, mask=real & is_query)
    kv_head = (head - HEADS - tl.where(is_value, KEYS, 0)).to(tl.int64)
    vector = (kv_head * slot_count + tl.load(slots + row)) * (2 if VALUES else 1) + is_value.to(tl.int64)
    tl.store(cache + vector * HEAD_DIM + dim, x, mask=real & ~is_query)


def rotate_and_store(qkv: Tensor, layer: Attention, cache: Tensor, batch: Batch) -> Tensor:
    """Write each row's key and value, and return its queries in the cache's type."""
    rows, dims = qkv.shape[0], triton.next_power_of_2(layer.head_dim)
    queries, block_heads = cache.new_empty(rows, layer.heads * layer.head_dim), min(16, _VALUES_PER_PROGRAM // dims)
    _place[(rows, ceildiv(sum(layer.qkv_heads), block_heads))](
        qkv,
        batch.positions,
        batch.slots,
        layer.rotary,
        layer.query_norm,
        layer.key_norm,
        layer.key_offset,
        layer.query_scales,
        queries,
        cache,
        layer.norm_eps,
        qkv.stride(0),
        cache.shape[1],
        *layer.qkv_heads,
        HEAD_DIM=layer.head_dim,
        FIRST_TURNED=layer.latent,
        HALF=0 if layer.rotary is None else layer.rotary.shape[1] // 2,
        BLOCK_HEADS=block_heads,
        DIMS=dims,
        enable_fp_fusion=False,
    )
    return queries
