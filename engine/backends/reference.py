"""The back-end interface in plain torch: the definition that the tuned kernels are checked against."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import linear, rms_norm, silu

from logitd.engine.backends.base import Attention, Backend, Batch, Linear, Summary
from logitd.engine.step import Controls


class ReferenceBackend(Backend):
    """Sums in float64, so that its own rounding stays out of a comparison. It is slow, and never serves."""

    def embed(self, table: Linear, token_ids: Tensor, out: Tensor) -> None:
        out.copy_(table.rows(token_ids))

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, out: Tensor) -> None:
        out.copy_(rms_norm(x.double(), weight.shape, weight.double(), eps))

    def linear(self, x: Tensor, layer: Linear, out: Tensor, *, accumulate: bool = False) -> None:
        result = linear(
            x.double(), layer.rows().to(self.dtype).double(), None if layer.bias is None else layer.bias.double()
        )
        if layer.gated:
            gate, up = result.chunk(2, dim=-1)
            result = silu(gate) * up
        out.copy_(out + result if accumulate else result)

    def attend(self, qkv: Tensor, layer: Attention, cache: Tensor, batch: Batch, out: Tensor) -> None:
        heads = qkv.double().unflatten(1, (-1, layer.head_dim))
        queries, keys, values = heads.split([layer.heads, layer.kv_heads, layer.kv_heads], dim=1)
        queries = placed(queries, layer.query_norm, layer, batch.positions)
        keys = placed(keys, layer.key_norm, layer, batch.positions)
        if layer.key_offset is not None:
            keys = keys - layer.key_offset
        cache[:, batch.slots] = torch.stack([keys, values], dim=2).transpose(0, 1).to(cache.dtype)
        for start, size in zip(batch.tile_starts.tolist(), batch.tile_sizes.tolist(), strict=True):
            if size:
                rows = slice(start, start + size)
                positions = batch.positions[rows]
                slots = batch.slot_table[batch.seats[start], : positions[-1] + 1]
                out[rows] = _attend_tile(queries[rows], positions, cache[:, slots].double(), layer).flatten(1)

    def summarize(self, logits: Tensor, targets: Tensor, k: int, *, entropy: bool = False) -> Summary:
        ordered, order = logits.sort(descending=True, stable=True)
        targets = torch.where(targets < 0, order[:, 0], targets)[:, None]
        peak = ordered[:, 0]
        shifted = logits.double() - peak[:, None]
        return Summary(
            peak=peak,
            log_sum=shifted.logsumexp(-1).float(),
            entropy=torch.special.entr(shifted.softmax(-1)).sum(-1).float(),
            logit=logits.gather(1, targets)[:, 0],
            rank=(order == targets).int().argmax(-1).int() + 1,
            top_ids=order[:, :k].int(),
            top_logits=ordered[:, :k],
        )

    def sample(self, logits: Tensor, controls: Controls[Tensor]) -> tuple[Tensor, Tensor]:
        temperature, min_p, top_k, top_p, uniform = (column[:, None] for column in controls)
        ordered = logits.sort(descending=True).values
        peak = ordered[:, :1].double()
        weights = ((ordered - peak) / temperature).exp()
        kth = ordered.gather(1, (top_k.long() - 1).clamp(0, logits.shape[1] - 1))
        kept = (weights >= min_p) & ((top_k == 0) | (ordered >= kth))
        weights = weights * kept
        kept &= (top_p >= 1) | (weights.cumsum(-1) - weights < top_p * weights.sum(-1, keepdim=True))
        cutoffs = ordered.gather(1, (kept.sum(-1, keepdim=True) - 1).clamp(min=0))
        running = (((logits - peak) / temperature).exp() * (logits >= cutoffs)).cumsum(-1)
        drawn = (running > uniform * running[:, -1:]).int().argmax(-1)
        greedy = controls.temperature == 0
        cutoffs = cutoffs[:, 0].masked_fill(greedy, -torch.inf).masked_fill(~(logits < torch.inf).all(-1), torch.nan)
        return torch.where(greedy, logits.argmax(-1), drawn).int(), cutoffs

    def cache_budget(self, worst_step: Callable[[], object], utilization: float) -> int:
        return 1 << 28


def placed(heads: Tensor, norm: Tensor | None, layer: Attention, positions: Tensor) -> Tensor:
    """Normalise and rotate [rows, heads, head_dim]."""
    if norm is not None:
        heads = rms_norm(heads, norm.shape, norm.double(), layer.norm_eps)
    if layer.rotary is None:
        return heads
    cos, sin = layer.rotary[positions, None].chunk(2, dim=-1)
    low, high = heads.chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)


def _attend_tile(queries: Tensor, positions: Tensor, cached: Tensor, layer: Attention) -> Tensor:
    keys, values = cached.repeat_interleave(layer.heads // layer.kv_heads, dim=0).unbind(2)
    scores = torch.einsum("qhd,hkd->hqk", queries, keys) * layer.scale
    if layer.softcap:
        scores = (scores / layer.softcap).tanh() * layer.softcap
    distance = positions[:, None] - torch.arange(keys.shape[1], device=positions.device)
    hidden = (distance < 0) | (distance >= (layer.window or keys.shape[1]))
    return torch.einsum("hqk,hkd->qhd", scores.masked_fill(hidden, -torch.inf).softmax(-1), values)
