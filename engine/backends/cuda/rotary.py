"""Head norm, rotation and the cache write, in one kernel."""

import triton
import triton.language as tl
from torch import Tensor

from logitd.engine.backends.base import Attention, Batch
from logitd.engine.sizes import ceildiv

_HEADS_PER_PROGRAM = 16


@triton.jit
def _normalize(
    low: tl.tensor,
    high: tl.tensor,
    chosen: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    dim: tl.tensor,
    HEAD_DIM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    HALF: tl.constexpr = (HEAD_DIM + 1) // 2
    squares = tl.sum(low * low + high * high, 1)
    scale = (tl.rsqrt(squares / HEAD_DIM + eps) + 0.0 * squares)[:, None]
    low_weight = tl.load(weight + dim, mask=dim < HALF, other=0.0)
    high_weight = tl.load(weight + HALF + dim, mask=dim < HEAD_DIM - HALF, other=0.0)
    return tl.where(chosen, low * scale * low_weight, low), tl.where(chosen, high * scale * high_weight, high)


@triton.jit(do_not_specialize=["positions", "slots", "slot_count"])
def _place(
    qkv: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    rotary: tl.tensor | None,
    query_norm: tl.tensor | None,
    key_norm: tl.tensor | None,
    key_offset: tl.tensor | None,
    queries: tl.tensor,
    cache: tl.tensor,
    eps: tl.float32,
    qkv_stride: tl.int32,
    slot_count: tl.int32,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
) -> None:
    HALF: tl.constexpr = (HEAD_DIM + 1) // 2
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]  # Queries, keys, then values.
    dim = tl.arange(0, BLOCK_HALF)[None, :]
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS
    real_low = (head < HEADS + 2 * KV_HEADS) & (dim < HALF)
    real_high = real_low & (dim < HEAD_DIM - HALF)

    source = qkv + row * qkv_stride + head * HEAD_DIM + dim
    low = tl.load(source, mask=real_low, other=0.0)
    high = tl.load(source + HALF, mask=real_high, other=0.0)
    if query_norm is not None:
        low, high = _normalize(low, high, is_query, query_norm, eps, dim, HEAD_DIM)
    if key_norm is not None:
        low, high = _normalize(low, high, ~is_query & ~is_value, key_norm, eps, dim, HEAD_DIM)
    if rotary is not None:
        angles = rotary + tl.load(positions + row).to(tl.int64) * HEAD_DIM + dim
        cos, sin = tl.load(angles, mask=dim < HALF), tl.load(angles + HALF, mask=dim < HALF)
        low, high = tl.where(is_value, low, low * cos - high * sin), tl.where(is_value, high, high * cos + low * sin)
    if key_offset is not None:
        offset, is_key = key_offset + (head - HEADS) * HEAD_DIM + dim, ~is_query & ~is_value
        low -= tl.load(offset, mask=real_low & is_key, other=0.0)
        high -= tl.load(offset + HALF, mask=real_high & is_key, other=0.0)

    query = queries + (row * HEADS + head) * HEAD_DIM + dim
    tl.store(query, low, mask=real_low & is_query)
    tl.store(query + HALF, high, mask=real_high & is_query)
    kv_head = (head - HEADS - tl.where(is_value, KV_HEADS, 0)).to(tl.int64)
    cached = cache + ((kv_head * slot_count + tl.load(slots + row)) * 2 + is_value.to(tl.int64)) * HEAD_DIM + dim
    tl.store(cached, low, mask=real_low & ~is_query)
    tl.store(cached + HALF, high, mask=real_high & ~is_query)


def rotate_and_store(qkv: Tensor, layer: Attention, cache: Tensor, batch: Batch) -> Tensor:
    """Write each row's key and value, and return its queries in the cache's type."""
    rows = qkv.shape[0]
    queries = cache.new_empty(rows, layer.heads * layer.head_dim)
    _place[(rows, ceildiv(layer.heads + 2 * layer.kv_heads, _HEADS_PER_PROGRAM))](
        qkv,
        batch.positions,
        batch.slots,
        layer.rotary,
        layer.query_norm,
        layer.key_norm,
        layer.key_offset,
        queries,
        cache,
        layer.norm_eps,
        qkv.stride(0),
        cache.shape[1],
        HEADS=layer.heads,
        KV_HEADS=layer.kv_heads,
        HEAD_DIM=layer.head_dim,
        BLOCK_HEADS=_HEADS_PER_PROGRAM,
        BLOCK_HALF=triton.next_power_of_2((layer.head_dim + 1) // 2),
    )
    return queries
