"""The back-end interface in plain torch: the definition that the tuned kernels are checked against."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import gelu, linear, rms_norm, silu, softplus

from logitd.engine.backends.base import Backend, Summary
from logitd.engine.backends.layers import (
    Activation,
    Attention,
    Batch,
    Delta,
    Groups,
    History,
    Linear,
    Norm,
    Router,
    Walk,
)
from logitd.engine.backends.low_rank import AdapterRows, LowRank, from_panels
from logitd.engine.step import Controls, Penalties


class ReferenceBackend(Backend):
    """Sums in float64, so that its own rounding stays out of a comparison. It is slow, and never serves."""

    def embed(self, table: Linear, token_ids: Tensor, out: Tensor) -> None:
        out.copy_(table.rows(token_ids))

    def norm(self, x: Tensor, layer: Norm, out: Tensor, *, accumulate: bool = False) -> None:
        runs = x.double().unflatten(1, (-1, layer.width))
        if layer.centered:
            runs = runs - runs.mean(2, keepdim=True)
        runs = rms_norm(runs, [layer.width], None, layer.eps) * layer.weight.view(-1, layer.width)
        if layer.bias is not None:
            runs = runs + layer.bias.view(-1, layer.width)
        _write(runs.flatten(1), out, accumulate)

    def multiply(self, x: Tensor, by: Tensor | float, out: Tensor, *, accumulate: bool = False) -> None:
        _write(x.double() * by, out, accumulate)

    def linear(
        self, x: Tensor, layer: Linear, out: Tensor, *, accumulate: bool = False, groups: Groups | None = None
    ) -> None:
        if groups is None:
            _write(self._product(x, layer), out, accumulate)
            return
        result, x = torch.empty_like(out, dtype=torch.float64), x.repeat_interleave(len(out) // len(x), dim=0)
        for index, (start, end) in enumerate(pairwise(groups.starts.tolist())):
            products = groups.order[start:end]
            result[products] = self._product(x[products], layer.member(index))
        _write(result, out, accumulate)

    def _product(self, x: Tensor, layer: Linear) -> Tensor:
        bias = None if layer.bias is None else layer.bias.double()
        result = linear(x.double(), layer.rows().to(self.dtype).double(), bias) * layer.scale
        return activate(layer.activation, *result.chunk(2 if layer.gated else 1, dim=-1))

    def low_rank(self, x: Tensor, layer: LowRank, bias: Tensor | None, rows: AdapterRows, out: Tensor) -> None:
        result = torch.full(out.shape, -0.0, dtype=torch.float64, device=out.device)
        for adapter, first, count in rows.tiles.tolist():
            own = rows.order[first : first + count]
            for (start, end), by_adapter in zip(pairwise(layer.edges), layer.factors, strict=True):
                if factors := by_adapter.get(adapter):
                    inner = linear(x[own].double(), from_panels(factors.down, factors.rank))
                    up = from_panels(factors.up, end - start)
                    result[own, start:end] = linear(inner * factors.units[: factors.rank], up)
        out.copy_(result if bias is None else result + bias)

    def route(self, logits: Tensor, router: Router, chosen: Tensor, shares: Tensor) -> None:
        scores = logits.double().sigmoid() if router.sigmoid else logits.double().softmax(1)
        merits = scores if router.bias is None else scores + router.bias
        if router.kept_groups < router.groups:
            merits = merits.unflatten(1, (router.groups, -1))
            dropped = merits.topk(2).values.sum(2).argsort(descending=True, stable=True)[:, router.kept_groups :]
            merits = merits.scatter(1, dropped[:, :, None].expand(-1, -1, merits.shape[2]), -torch.inf).flatten(1)
        picks = merits.argsort(descending=True, stable=True)[:, : chosen.shape[1]]
        picked = scores.gather(1, picks)
        if router.least_total is not None:
            picked = picked / picked.sum(1, keepdim=True).clamp(min=router.least_total)
        chosen.copy_(picks)
        shares.copy_(picked * router.scale * (1 if router.expert_scales is None else router.expert_scales[picks]))

    def group(self, chosen: Tensor, groups: Groups) -> None:
        matrices, order = chosen.flatten().sort(stable=True)
        groups.order.copy_(order)
        groups.starts.copy_(torch.searchsorted(matrices, torch.arange(len(groups.starts))))

    def mix(self, results: Tensor, shares: Tensor, out: Tensor, *, accumulate: bool = False) -> None:
        _write((results.double().unflatten(0, shares.shape) * shares[:, :, None]).sum(1), out, accumulate)

    def attend(self, qkv: Tensor, layer: Attention, cache: Tensor, batch: Batch, out: Tensor) -> None:
        queries, keys, values = qkv.double().unflatten(1, (-1, layer.head_dim)).split(layer.qkv_heads, dim=1)
        queries = placed(queries, layer.query_norm, layer, batch.positions)
        if layer.query_scales is not None:
            queries = queries * layer.query_scales[batch.positions, None, None]
        if layer.keys_from is None:
            keys = placed(keys, layer.key_norm, layer, batch.positions)
            if layer.key_offset is not None:
                keys = keys - layer.key_offset
            stored = torch.stack([keys] if layer.latent else [keys, values], dim=2)
            cache[:, batch.slots] = stored.transpose(0, 1).to(cache.dtype)
        for start, size in zip(batch.tile_starts.tolist(), batch.tile_sizes.tolist(), strict=True):
            if size:
                rows = slice(start, start + size)
                positions = batch.positions[rows]
                slots = batch.slot_table[batch.seats[start], : positions[-1] + 1]
                out[rows] = _attend_tile(queries[rows], positions, cache[:, slots].double(), layer).flatten(1)

    def convolve(self, x: Tensor, weight: Tensor, tails: Tensor, walk: Walk) -> None:
        def advance(row: int, tail: Tensor) -> Tensor:
            inputs = torch.cat([tail, x[row : row + 1]])
            x[row] = silu((inputs * weight.view(4, -1)).sum(0))
            return inputs[1:]

        _follow(walk, tails, advance)

    def recur(self, qkv: Tensor, gates: Tensor, layer: Delta, states: Tensor, walk: Walk, out: Tensor) -> None:
        *both, values = qkv.double().tensor_split([n * layer.key_heads * layer.key_dim for n in (1, 2)], dim=1)
        group = layer.heads // layer.key_heads
        queries, keys = (part.unflatten(1, (-1, layer.key_dim, 1)).repeat_interleave(group, dim=1) for part in both)
        b, a = gates.double().chunk(2, dim=1)
        decays = (-layer.rate_logs.double().exp() * softplus(a + layer.rate_biases)).exp()

        def advance(row: int, flat: Tensor) -> Tensor:
            state: Tensor = flat.unflatten(1, (layer.key_dim, -1)) * decays[row, :, None, None]
            used = state[:, :, : layer.value_dim]
            change = (values[row].view(layer.heads, -1) - (keys[row] * used).sum(1)) * b[row, :, None].sigmoid()
            used += keys[row] * change[:, None]
            out[row] = (queries[row] * used).sum(1).flatten()
            return state.flatten(1)

        _follow(walk, states, advance)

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

    def penalize(self, logits: Tensor, seats: Tensor, penalties: Penalties[Tensor], history: History) -> None:
        def edited(before: Tensor, after: Tensor) -> Tensor:
            return torch.where(before < torch.inf, after.nan_to_num(), before)

        for row, seat, *own in zip(logits, seats, *penalties, strict=True):
            frequency, presence, repetition, prompt_length, length = own
            tokens = history.tokens[history.slot_table[seat, :length]]
            if repetition != 1:
                before = row[tokens]
                row[tokens] = edited(before, torch.where(before > 0, before / repetition, before * repetition))
            if frequency or presence:
                ids, counts = tokens[prompt_length:].unique(return_counts=True)
                row[ids] = edited(row[ids], row[ids] - (frequency * counts.double() + presence).float())

    def free_memory(self) -> int:
        return 1 << 34

    def cache_budget(self, worst_step: Callable[[], object], utilization: float) -> int:
        return 1 << 28


def _write(result: Tensor, out: Tensor, accumulate: bool) -> None:
    out.copy_(out + result if accumulate else result)


def _follow(walk: Walk, states: Tensor, advance: Callable[[int, Tensor], Tensor]) -> None:
    sources, targets, starts, sizes = (column.tolist() for column in walk)
    state = states[0]
    for start, size in zip(starts, sizes, strict=True):
        for row in range(start, start + size):
            state = advance(row, state if sources[row] < 0 else states[sources[row]].double())
            if targets[row]:
                states[targets[row]] = state


def activate(activation: Activation, x: Tensor, up: Tensor | None = None) -> Tensor:
    kind, limit, slope = activation
    match kind:
        case "silu":
            x = silu(x)
        case "gelu" | "gelu_tanh":
            x = gelu(x, approximate="none" if kind == "gelu" else "tanh")
        case "relu":
            x = x.relu()
        case "sigmoid":
            x = x.sigmoid()
        case "clip":
            x = x.clamp(-limit, limit)
        case "softcap":
            x = (x / limit).tanh() * limit
        case "clipped_swiglu" if up is not None:
            x, up = x.clamp(max=limit), up.clamp(-limit, limit) + 1
            x = x * (x * slope).sigmoid()
    return x if up is None else x * up


def placed(heads: Tensor, norm: Tensor | None, layer: Attention, positions: Tensor) -> Tensor:
    """Normalise and rotate [rows, heads, head_dim]."""
    if norm is not None:
        heads = rms_norm(heads, norm.shape, norm.double(), layer.norm_eps)
    if layer.rotary is None:
        return heads
    cos, sin = layer.rotary[positions, None].chunk(2, dim=-1)
    half = cos.shape[-1]
    before, low, high, after = heads.tensor_split([layer.latent + n * half for n in range(3)], dim=-1)
    return torch.cat([before, low * cos - high * sin, high * cos + low * sin, after], dim=-1)


def _attend_tile(queries: Tensor, positions: Tensor, cached: Tensor, layer: Attention) -> Tensor:
    cached = cached.repeat_interleave(layer.heads // layer.kv_heads, dim=0)
    keys, values = cached[:, :, 0], cached[:, :, -1, : layer.value_dim]
    scores = torch.einsum("qhd,hkd->hqk", queries, keys) * layer.scale
    if layer.softcap:
        scores = (scores / layer.softcap).tanh() * layer.softcap
    distance = positions[:, None] - torch.arange(keys.shape[1], device=positions.device)
    hidden = (distance < 0) | (distance >= (layer.window or keys.shape[1]))
    scores = scores.masked_fill(hidden, -torch.inf)
    total = scores.logsumexp(-1, keepdim=True)
    if layer.sinks is not None:
        total = total.logaddexp(layer.sinks[:, None, None].double())
    return torch.einsum("hqk,hkd->qhd", (scores - total).exp(), values)
