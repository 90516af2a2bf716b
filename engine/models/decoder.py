"""Runs any spec. A pass issues only the back end's operations, on buffers that never move, so it can be captured."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple, assert_never

import torch
from torch import Tensor

from logitd.engine.backends.base import Backend
from logitd.engine.backends.layers import Attention, Delta, Groups, Linear, States, Walk
from logitd.engine.backends.low_rank import AdapterRows
from logitd.engine.models.adapters import Adapters
from logitd.engine.models.group import ALONE, Group
from logitd.engine.models.parameters import Parameters
from logitd.engine.models.rotary import query_scales, rotary_table
from logitd.engine.models.spec import (
    AcrossHeads,
    Block,
    Experts,
    GatedDelta,
    Heads,
    LatentAttention,
    LayerEmbedding,
    Matrix,
    Mlp,
    Normed,
    NormSpec,
    SelfAttention,
    Spec,
    Sum,
)
from logitd.engine.scores import ModelShape

FEWEST_ROWS = 16  # Every model can run this many rows and positions at once, whatever the settings.

# attend(index in `Decoder.attention`, qkv, out), as in `Backend.attend`. The caller has the caches and the batch.
Attend = Callable[[int, Tensor, Tensor], None]


class Memory(NamedTuple):
    """What a pass needs for recurrent layers."""

    states: list[States]  # From `Decoder.new_states`.
    walk: Walk


class Decoder:
    def __init__(
        self, spec: Spec, backend: Backend, *, max_model_len: int, max_rows: int, group: Group = ALONE
    ) -> None:
        """With several processes in the group, `spec` is this one's share."""
        self.spec, self.backend, self.max_model_len, self.group = spec, backend, max_model_len, group
        self.vocab_size, self.hidden_size = spec.head.split_from or spec.head.outputs, spec.head.inputs
        self.parameters, self.adapters = Parameters(spec, backend), Adapters(spec, backend)
        self.max_rows, positions = max(max_rows, FEWEST_ROWS), max(max_model_len, FEWEST_ROWS)
        self.indices = {heads: index for index, heads in enumerate(spec.all(Heads))}
        self._buffers: dict[tuple[object, ...], Tensor] = {}
        self.hidden = self.buffer("hidden", self.hidden_size, backend.activation_dtype)  # Where `forward` ends.

        self.expert_layers = {block: index for index, block in enumerate(spec.all(Experts))}
        picks, count = next(((one.routing.picks, one.routing.logits.outputs) for one in self.expert_layers), (0, 0))
        self.shape = ModelShape(self.vocab_size, self.hidden_size, len(self.expert_layers), picks, count)
        self.routes = backend.empty(
            len(self.expert_layers), self.max_rows, picks, dtype=torch.int32
        )  # The last pass's.

        ropes = dict.fromkeys(heads.rope for heads in self.indices if heads.rope)
        # What decides its bits, besides its config, its weights and the back end: transformers gave the frequencies.
        self.arithmetic = [value for rope in ropes for value in rotary_table(rope, FEWEST_ROWS)[-1].tolist()]
        tables = {rope: rotary_table(rope, positions).to(backend.device) for rope in ropes}
        growths = {heads.query_growth for heads in self.indices}
        scales = {growth: query_scales(growth, positions).to(backend.device) for growth in growths if growth}
        self.attention = [
            self._attention(
                heads,
                tables[heads.rope] if heads.rope else None,
                scales[heads.query_growth] if heads.query_growth else None,
            )
            for heads in self.indices
        ]
        vectors = self.parameters.vectors
        self.deltas = {
            block: Delta(*block.shape, vectors[block.rate_logs], vectors[block.rate_biases])
            for block in spec.all(GatedDelta)
        }
        # Each row's products with a stack that has a matrix for each head.
        self.head_numbers = {
            count: torch.arange(count, dtype=torch.int32, device=backend.device).repeat(self.max_rows, 1)
            for count in {block.heads.count for block in spec.all(LatentAttention)}
        }

    def new_states(self, count: int) -> list[States]:
        return [self.backend.new_states(count, layer) for layer in self.deltas.values()]

    def forward(
        self,
        token_ids: Tensor,
        positions: Tensor,
        attend: Attend,
        memory: Memory | None = None,
        adapted: AdapterRows | None = None,
    ) -> None:
        """Without `memory`, the rows are the start of one sequence, and the pass cannot be captured."""
        if self.deltas and memory is None:
            walk = torch.zeros(4, len(token_ids), dtype=torch.int32)
            walk[0, 1:], walk[3, 0] = -1, len(token_ids)
            memory = Memory(self.new_states(0), Walk(*walk.to(self.backend.device)))
        _Pass(self, len(token_ids), attend, memory, adapted).run(token_ids, positions)

    def project(self, hidden: Tensor, logits: Tensor, adapted: AdapterRows | None = None) -> None:
        """Write the float32 logits of final hidden states."""
        head = self.spec.head
        own = self.backend.empty(len(logits), head.outputs) if head.split_from else logits
        biases = partial(self.backend.empty, len(logits))
        self.backend.linear(hidden, self.linear_for(hidden, head, adapted, biases), own)
        if head.split_from:
            self.backend.interject(partial(self.group.gather, own, logits))

    def linear_for(
        self, x: Tensor, matrix: Matrix, adapted: AdapterRows | None, new_biases: Callable[[int], Tensor]
    ) -> Linear:
        """What adapters add becomes each row's own bias, so it comes before the activation and is never rounded."""
        linear = self.parameters.linears[matrix]
        if adapted is None or matrix not in self.adapters.layers:
            return linear
        self.backend.low_rank(x, self.adapters.layers[matrix], linear.bias, adapted, biases := new_biases(matrix.rows))
        return replace(linear, bias=biases)

    def large_tensors(self) -> tuple[list[Tensor], list[Tensor]]:
        """Those that hold weights, and those whose values no pass needs from an earlier one."""
        pairs = ((linear.weight, linear.scales) for linear in self.parameters.linears.values())
        weights = dict.fromkeys(tensor for pair in pairs for tensor in pair if tensor is not None)
        return [*weights, *self.adapters.tensors()], list(self._buffers.values())

    def buffer(self, use: object, width: int, dtype: torch.dtype, rows: int | None = None) -> Tensor:
        """The same memory for every layer and pass. The first pass makes it, which is never one that a card records."""
        if (key := (use, width, dtype)) not in self._buffers:
            self._buffers[key] = self.backend.empty(rows or self.max_rows, width, dtype=dtype)
        return self._buffers[key]

    def _attention(self, heads: Heads, rotary: Tensor | None, scales: Tensor | None) -> Attention:
        layer = Attention(
            heads=heads.count,
            kv_heads=heads.kv_count,
            head_dim=heads.dim,
            scale=heads.scale,
            window=heads.window,
            softcap=heads.softcap,
            rotary=rotary,
            query_scales=scales,
            sinks=self.parameters.optional(heads.sinks),
            latent=heads.latent,
            keys_from=heads.keys_from,
        )
        # The attention kernel applies the commonest kind of norm itself.
        if (norm := heads.query_norm) and norm.weight.shape == (heads.dim,) == (norm.width,) and not norm.centered:
            query, key = (self.parameters.vectors[each.weight] if each else None for each in (norm, heads.key_norm))
            return replace(layer, query_norm=query, key_norm=key, norm_eps=norm.eps)
        return layer


class _Pass:
    """One pass over some rows. Each block's method reads `x` and writes `out`, or adds to it; the two may be one."""

    def __init__(
        self, model: Decoder, rows: int, attend: Attend, memory: Memory | None, adapted: AdapterRows | None
    ) -> None:
        self._model, self._rows, self._attend, self._memory = model, rows, attend, memory
        self._backend, self._parameters = model.backend, model.parameters
        self._adapted = adapted
        self._operand = model.backend.activation_dtype
        self._views: dict[tuple[object, ...], Tensor] = {}

    def run(self, token_ids: Tensor, positions: Tensor) -> None:
        backend, spec, parameters = self._backend, self._model.spec, self._parameters
        stream = self._embed("stream", spec.embedding, token_ids, spec.embedding_scale)
        if spec.positions:
            backend.multiply(self._embed("positions", spec.positions, positions), 1.0, stream, accumulate=True)
        if extra := spec.layer_embeddings:
            self._layer_embeddings = self._embed("layer embeddings", extra.table, token_ids, extra.table_scale)
            projected = self._product("projected", self._as_operand(stream), extra.projection)
            projected = self._whole(projected, extra.table.inputs)
            backend.norm(projected, parameters.norms[extra.norm], self._layer_embeddings, accumulate=True)
        for layer in spec.layers:
            for block in layer.blocks:
                self._block(block, stream, stream, True, 0)
            if layer.scale:
                backend.multiply(stream, parameters.vectors[layer.scale][None], stream)
        backend.norm(stream, parameters.norms[spec.final_norm], self._model.hidden[: self._rows])

    def _block(self, block: Block, x: Tensor, out: Tensor, add: bool, depth: int) -> None:
        """Blocks at different depths of nesting keep their values in different buffers."""
        match block:
            case Normed():
                x = self._normed(("normed", depth), x, block.before) if block.before else x
                inner = self._buffer(("inner", depth), out.shape[1]) if block.after else out
                self._block(block.block, x, inner, add and inner is out, depth + 1)
                if block.after:
                    self._backend.norm(inner, self._parameters.norms[block.after], out, accumulate=add)
            case Sum():
                total = self._buffer(("inner", depth), out.shape[1]) if x is out else out
                for index, term in enumerate(block.blocks):
                    self._block(term, x, total, index > 0 or (add and total is out), depth + 1)
                if total is not out:
                    self._backend.multiply(total, 1.0, out, accumulate=add)
            case SelfAttention():
                self._self_attention(block, self._as_operand(x), out, add)
            case GatedDelta():
                self._gated_delta(block, self._as_operand(x), out, add)
            case LatentAttention():
                self._latent_attention(block, self._as_operand(x), out, add)
            case Mlp():
                self._mlp(block, self._as_operand(x), out, add)
            case Experts():
                self._experts(block, x, out, add)
            case LayerEmbedding():
                inner = self._product("up", self._as_operand(x), block.up)
                width = inner.shape[1]
                gated = self._buffer("gated", width, self._operand)
                self._backend.multiply(inner, self._layer_embeddings[:, block.index * width :][:, :width], gated)
                self._linear(gated, block.down, out, add)
            case _:
                assert_never(block)

    def _self_attention(self, block: SelfAttention, x: Tensor, out: Tensor, add: bool) -> None:
        qkv = self._product("qkv", x, block.qkv)
        if block.across:
            qkv = self._own_heads(self._whole(qkv, block.qkv.split_from), block.across)
        attended = self._attended(qkv, block.heads)
        if block.gate:
            self._backend.multiply(attended, self._product("gate", x, block.gate), attended)
        self._linear(attended, block.output, out, add)

    def _own_heads(self, qkv: Tensor, across: AcrossHeads) -> Tensor:
        first = 0
        for norm in across.norms:
            columns = qkv[:, first : (first := first + norm.width)]
            self._backend.norm(columns, self._parameters.norms[norm], columns)
        own, first = self._buffer("own heads", sum(map(len, across.own))), 0
        for run in across.own:
            self._backend.multiply(qkv[:, run.start : run.stop], 1.0, own[:, first : (first := first + len(run))])
        return own

    def _gated_delta(self, block: GatedDelta, x: Tensor, out: Tensor, add: bool) -> None:
        assert self._memory
        backend, layer, norms = self._backend, self._model.deltas[block], self._parameters.norms
        states, walk = self._memory.states[list(self._model.deltas).index(block)], self._memory.walk
        qkv, size = self._product("qkv", x, block.qkv), layer.key_heads * layer.key_dim
        backend.convolve(qkv, self._parameters.vectors[block.convolution], states.tails, walk)
        for columns, norm in ((qkv[:, :size], block.query_norm), (qkv[:, size : 2 * size], block.key_norm)):
            backend.norm(columns, norms[norm], columns)
        results, gated = (self._buffer("attended", block.gate.outputs, kind) for kind in (torch.float32, self._operand))
        backend.recur(qkv, self._product("gates", x, block.gates), layer, states.matrices, walk, results)
        backend.norm(results, norms[block.norm], results)
        backend.multiply(results, self._product("gate", x, block.gate), gated)
        self._linear(gated, block.output, out, add)

    def _attended(self, qkv: Tensor, heads: Heads) -> Tensor:
        layer, first = self._model.attention[index := self._model.indices[heads]], 0
        norms = (heads.query_norm, heads.key_norm) if layer.query_norm is None else (None, None)
        for norm, count in zip((*norms, heads.value_norm), layer.qkv_heads, strict=True):
            if norm:
                columns = qkv[:, first * heads.dim : (first + count) * heads.dim]
                self._backend.norm(columns, self._parameters.norms[norm], columns)
            first += count
        self._attend(index, qkv, attended := self._buffer("attended", layer.heads * layer.value_dim, self._operand))
        return attended

    def _latent_attention(self, block: LatentAttention, x: Tensor, out: Tensor, add: bool) -> None:
        backend, heads, source = self._backend, block.heads, x
        if block.query_down and block.query_norm:
            source = self._normed("query", self._product("query down", x, block.query_down), block.query_norm)
        groups = self._groups(self._model.head_numbers[heads.count][: self._rows], heads.count)

        def by_head(use: str, values: Tensor, stack: Matrix, dtype: torch.dtype) -> Tensor:
            return self._product(use, values.view(-1, stack.inputs), stack, dtype, groups).view(self._rows, -1)

        queries = self._product("queries", source, block.queries, self._operand)
        queries = by_head("latent queries", queries, block.into_latent, torch.float32)
        key = self._product("key", x, block.key)
        latent = key[:, : heads.latent]
        backend.norm(latent, self._parameters.norms[block.latent_norm], latent)
        qkv = self._buffer("qkv", (heads.count + 1) * heads.dim)
        backend.multiply(queries, 1.0, qkv[:, : -heads.dim])
        backend.multiply(key, 1.0, qkv[:, -heads.dim :])
        values = by_head("values", self._attended(qkv, heads), block.from_latent, self._operand)
        self._linear(values, block.output, out, add)

    def _mlp(self, block: Mlp, x: Tensor, out: Tensor, add: bool) -> None:
        inner = self._product("up", x, block.up, self._operand)
        if block.gate:
            gate, down = self._product("gate", x, block.gate), self._product("down", inner, block.down)
            self._backend.multiply(self._whole(down, out.shape[1]), gate, out, accumulate=add)
        else:
            self._linear(inner, block.down, out, add)

    def _experts(self, block: Experts, x: Tensor, out: Tensor, add: bool) -> None:
        routing = block.routing
        logits = self._product("logits", self._normed("routed", x, routing.norm), routing.logits)
        chosen = self._model.routes[self._model.expert_layers[block], : self._rows]
        shares = self._buffer("shares", routing.picks)
        self._backend.route(logits, self._parameters.routers[routing], chosen, shares)
        groups = self._groups(chosen, block.up.count)
        inner = self._product("up", self._normed("routed", x, block.norm), block.up, self._operand, groups)
        results = self._product("down", inner, block.down, torch.float32, groups)
        if block.down.split_from:
            self._backend.mix(results, shares, own := self._buffer("own", block.down.outputs))
            self._gather(own, out, add)
        else:
            self._backend.mix(results, shares, out, accumulate=add)

    def _groups(self, chosen: Tensor, matrices: int) -> Groups:
        order = self._buffer("order", chosen.shape[1], torch.int32).view(-1)
        groups = Groups(order, self._model.buffer("starts", matrices + 1, torch.int32, rows=1)[0])
        self._backend.group(chosen, groups)
        return groups

    def _embed(self, use: str, table: Matrix, indices: Tensor, scale: float = 1.0) -> Tensor:
        backend, linear, rows = self._backend, self._parameters.linears[table], self._buffer(use, table.inputs)
        if table.split_from:
            places = self._buffer("places", 1, torch.int32).view(-1)
            backend.interject(partial(torch.remainder, indices, table.outputs, out=places))
            backend.embed(linear, places, rows)
            backend.interject(lambda: self._model.group.choose(rows, indices // table.outputs))
        else:
            backend.embed(linear, indices, rows)
        if scale != 1:
            self._backend.multiply(rows, scale, rows)
        return rows

    def _normed(self, use: object, x: Tensor, norm: NormSpec | None) -> Tensor:
        """As the input of a matmul."""
        if norm is None:
            return self._as_operand(x)
        self._backend.norm(x, self._parameters.norms[norm], normed := self._buffer(use, x.shape[1], self._operand))
        return normed

    def _as_operand(self, x: Tensor) -> Tensor:
        if x.dtype == self._operand:
            return x
        self._backend.multiply(x, 1.0, rounded := self._buffer("operand", x.shape[1], self._operand))
        return rounded

    def _linear(self, x: Tensor, matrix: Matrix, out: Tensor, add: bool) -> None:
        """`out` gets all of the result, though the matrix may be split."""
        if matrix.split_from:
            self._gather(self._product("own", x, matrix), out, add)
        else:
            x = self._whole(x, matrix.inputs)
            self._backend.linear(x, self._linear_for(x, matrix), out, accumulate=add)

    def _product(
        self, use: str, x: Tensor, matrix: Matrix, dtype: torch.dtype = torch.float32, groups: Groups | None = None
    ) -> Tensor:
        """Of a split matrix, this gives only this process's columns."""
        linear = self._linear_for(x := self._whole(x, matrix.inputs), matrix)
        if groups is None:
            out = self._buffer(use, linear.out_features, dtype)
        else:
            per_row = len(groups.order) // self._rows
            out = self._buffer(use, per_row * linear.out_features, dtype).view(-1, linear.out_features)
        self._backend.linear(x, linear, out, groups=groups)
        return out

    def _linear_for(self, x: Tensor, matrix: Matrix) -> Linear:
        return self._model.linear_for(x, matrix, self._adapted, partial(self._buffer, "biases"))

    def _whole(self, x: Tensor, width: int) -> Tensor:
        """A value that is narrower than this is spread over the processes."""
        if x.shape[1] == width:
            return x
        self._gather(x, whole := self._buffer("whole", len(x) // self._rows * width, x.dtype).view(-1, width), False)
        return whole

    def _gather(self, own: Tensor, out: Tensor, add: bool) -> None:
        self._backend.interject(partial(self._model.group.gather, own, out, accumulate=add))

    def _buffer(self, use: object, width: int, dtype: torch.dtype = torch.float32) -> Tensor:
        if (key := (use, width, dtype)) not in self._views:
            self._views[key] = self._model.buffer(*key)[: self._rows]
        return self._views[key]
