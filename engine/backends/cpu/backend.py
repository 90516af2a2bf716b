"""The CPU back end: turns each operation into kernel tasks."""

import math
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from logitd.engine.backends.base import Backend, Summary
from logitd.engine.backends.cpu import (
    activations,
    attention,
    delta,
    dense,
    experts,
    head,
    low_rank,
    pages,
    panels,
    products,
    resources,
    rowwise,
)
from logitd.engine.backends.cpu.cache import rotate_and_store, slot_size
from logitd.engine.backends.cpu.codes import DTYPES, codes_and_spans
from logitd.engine.backends.cpu.integers import INPUT_RANGE, LOW_BIT_INPUT_RANGE
from logitd.engine.backends.cpu.launcher import Launcher
from logitd.engine.backends.cpu.lowering import HAS_FMA, LANES
from logitd.engine.backends.cpu.operations import RIDES
from logitd.engine.backends.cpu.tiles import PANEL
from logitd.engine.backends.layers import Attention, Batch, Delta, Groups, History, Linear, Norm, Router, Walk
from logitd.engine.backends.low_rank import AdapterRows, LowRank, bias_stride
from logitd.engine.backends.quantization import Form, Rows, as_floats, in_form
from logitd.engine.sizes import ceildiv, round_up
from logitd.engine.step import Controls, Penalties

_HUGE_PAGE = 2 << 20
_SLAB_BYTES = 64 << 20
_MOST_BLOCK_ROWS = 128  # Of a matmul task. Its inputs and sums stay in the second-level cache.
_QUERIES_PER_TILE = 192
_LOADED_AT_ONCE = 1 << 20  # Weights. Their float32 copy stays in the processor's cache.


class CpuBackend(Backend):
    """Either 16-bit `dtype` means 16-bit whole numbers, rounded once from the checkpoint's own values."""

    lazy_memory = True
    default_cache_share = 0.25
    adapter_tile_rows = low_rank.TILE_ROWS

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self._integers = dtype != torch.float32
        self.activation_dtype = torch.float32
        self.factor_dtype = torch.int16 if self._integers else torch.float32
        self._launcher = Launcher(resources.cores())
        self._processes = 1
        self._slab = self._nothing = torch.empty(0, dtype=torch.float32)
        self._no_indices = self._nothing.view(torch.int32)
        self._buffers = [self._nothing]  # Captured steps point into the earlier ones.

    @property
    def arithmetic(self) -> tuple[object, ...]:
        return "cpu", self._integers, self.quantization, HAS_FMA

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Large tensors come from NumPy, which asks the system for huge pages. Either way, pages are touched on use."""
        size = math.prod(shape) * dtype.itemsize
        if size < _HUGE_PAGE:
            return torch.empty(shape, dtype=dtype)
        memory = np.empty(size + 2 * _HUGE_PAGE, np.uint8)
        return torch.from_numpy(memory[-memory.ctypes.data % _HUGE_PAGE :][:size]).view(dtype).view(shape)

    def _new_matrices(
        self, out_features: int, in_features: int, gated: bool, count: int, form: Form | None
    ) -> tuple[Tensor, Tensor | None]:
        count *= ceildiv(out_features, PANEL // 2 if gated else PANEL)
        dtype = DTYPES[form] if form else torch.int32 if self._integers else torch.float32
        words = count * panels.geometry(in_features, self._integers, form).panel_size * dtype.itemsize // 4
        # Matrices share slabs, so that small ones get huge pages too.
        if words > len(self._slab):
            self._slab = self.empty(max(words, _SLAB_BYTES // 4))
        weight, self._slab = self._slab[:words].view(count, -1).view(dtype), self._slab[words:]
        return weight, None

    def load_rows(self, layer: Linear, first: int, matrix: Rows) -> None:
        depth, geometry = layer.in_features, self._geometry(layer)
        at_once = round_up(ceildiv(_LOADED_AT_ONCE, depth), PANEL)
        for start in range(0, len(matrix), at_once):
            part = matrix[start : start + at_once].to(self.device)
            codes, spans, zeros = self._nothing.view(torch.uint8), self._nothing, self._nothing.view(torch.uint8)
            if layer.form:
                part = in_form(part, layer.form)
                (codes, spans), zeros = codes_and_spans(part), part.zeros
            self._launcher.issue(
                panels.fill,
                ceildiv(len(part), panels.ROWS_PER_FILL),
                geometry.steps,
                source=as_floats(part).float().contiguous(),
                codes=codes.contiguous(),
                spans=spans.contiguous(),
                zeros=zeros.contiguous(),
                weight=layer.weight,
                first_row=first + start,
                rows=len(part),
                depth=depth,
                width=layer.out_features,
                gated=layer.gated,
                **geometry._asdict(),
            )

    def new_cache(self, slots: int, layer: Attention) -> Tensor:
        shape = (layer.kv_heads, slots, slot_size(layer.head_dim, 1 if layer.latent else 2, self._integers))
        # Small pages: every head of every layer grows at once, and huge ones would all be faulted in by one step.
        return torch.empty(math.prod(shape) + PANEL, dtype=torch.int32 if self._integers else torch.float32)[
            :-PANEL
        ].view(shape)

    def populate(self, caches: list[Tensor], slots: slice) -> None:
        pages.populate(run for cache in caches for run in cache[:, slots] if len(run))

    def release(self, tensors: list[Tensor]) -> Callable[[], object]:
        pages.discard(tensors)
        return lambda: None  # Pages come back as they are touched.

    def embed(self, table: Linear, token_ids: Tensor, out: Tensor) -> None:
        steps, _, panel_size = self._geometry(table)
        layout = {"depth": table.in_features, "steps": steps, "panel_size": panel_size}
        scratch = steps * PANEL if table.form else 0
        self._launcher.issue(
            panels.embed, len(out), scratch, weight=table.weight, token_ids=token_ids, out=out, **layout
        )

    def norm(self, x: Tensor, layer: Norm, out: Tensor, *, accumulate: bool = False) -> None:
        self._launcher.issue(
            rowwise.norm,
            _row_tasks(len(x)),
            layer.width,
            weight=layer.weight,
            bias=self._or_nothing(layer.bias),
            run=layer.width,
            weights=len(layer.weight),
            biased=layer.bias is not None,
            centered=layer.centered,
            eps=layer.eps,
            **_row_by_row(x, out, accumulate),
        )
        self._launcher.offer_ride(out)

    def multiply(self, x: Tensor, by: Tensor | float, out: Tensor, *, accumulate: bool = False) -> None:
        if isinstance(by, Tensor):
            factors = {"by": by[0], "by_width": by.shape[1], "by_stride": by.stride(0) * (len(by) > 1), "number": 1.0}
        else:
            factors = {"by": self._nothing, "by_width": 0, "by_stride": 0, "number": by}
        self._launcher.issue(rowwise.multiply, _row_tasks(len(x)), 0, **factors, **_row_by_row(x, out, accumulate))

    def linear(
        self, x: Tensor, layer: Linear, out: Tensor, *, accumulate: bool = False, groups: Groups | None = None
    ) -> None:
        rows, depth, panel_count = len(out), layer.in_features, len(layer.weight) // layer.count
        steps, block_steps, panel_size = self._geometry(layer)
        layout = {"rows": rows, "steps": steps, "block_steps": block_steps, "stride": depth}
        if self._integers:
            layout["stride"] = steps + round_up(2 * ceildiv(steps, block_steps), LANES)
        block_rows = ceildiv(rows, ceildiv(rows, _MOST_BLOCK_ROWS))
        block_count, size = ceildiv(rows, block_rows), rows * layout["stride"]
        blocks = order = self._no_indices
        rounding = {"depth": depth, "limit": LOW_BIT_INPUT_RANGE if layer.form else INPUT_RANGE}
        if groups is not None:
            # Each matrix in use may leave one block short.
            block_count = min(layer.count, rows) + (rows - min(layer.count, rows)) // block_rows
            memory, order = self._buffer(size + 3 * (block_count + 1)), groups.order
            inputs, blocks = (
                memory.view(torch.int32 if self._integers else torch.float32),
                memory[size:].view(torch.int32),
            )
            sizes = {"matrices": layer.count, "block_rows": block_rows, "block_count": block_count}
            self._launcher.issue(experts.list_blocks, 1, 0, starts=groups.starts, blocks=blocks, **sizes)
            source = {"x": x, "order": order, "repeats": rows // len(x), **rounding}
            self._launcher.issue(experts.gather_inputs, _row_tasks(rows), 0, inputs=inputs, **source, **layout)
            x = inputs
        elif self._integers:
            words = self._buffer(size).view(torch.int32)
            # Right after their norm, each worker rounds its own rows without waiting for the others.
            tasks = RIDES if self._launcher.may_ride(x) else _row_tasks(rows)
            self._launcher.issue(dense.round_inputs, tasks, 0, x=x, words=words, **rounding, **layout)
            x = words
        self._launcher.issue(
            dense.linear,
            block_count * panel_count,
            products.scratch_layout(block_rows, block_steps if layer.form else 0).end,
            x=x,
            weight=layer.weight,
            bias=self._or_nothing(layer.bias),
            out=out,
            width=layer.out_features,
            blocks=blocks,
            order=order,
            panels=panel_count,
            workers=self._launcher.cores,
            panel_size=panel_size,
            block_rows=block_rows,
            biased=layer.bias is not None,
            bias_stride=bias_stride(layer.bias),
            gated=layer.gated,
            accumulate=accumulate,
            grouped=groups is not None,
            activation=activations.CODES[layer.activation.kind],
            scale=layer.scale,
            limit=layer.activation.limit,
            slope=layer.activation.slope,
            **layout,
        )

    def low_rank(self, x: Tensor, layer: LowRank, bias: Tensor | None, rows: AdapterRows, out: Tensor) -> None:
        parts, adapters, _ = layer.table.shape
        self._launcher.issue(
            low_rank.low_rank,
            len(rows.tiles) * parts,
            low_rank.TILE_ROWS * layer.most_rank,
            x=x,
            like_factors=self._nothing.view(self.factor_dtype),
            table=layer.table,
            edges=layer.device_edges,
            bias=self._or_nothing(bias),
            out=out,
            parts=parts,
            adapters=adapters,
            depth=x.shape[1],
            width=out.shape[1],
            inner_stride=layer.most_rank,
            biased=bias is not None,
            **rows._asdict(),
        )

    def route(self, logits: Tensor, router: Router, chosen: Tensor, shares: Tensor) -> None:
        rows, count = logits.shape
        self._launcher.issue(
            experts.route,
            _row_tasks(rows),
            experts.route_scratch(count, router.groups)[-1],
            logits=logits,
            bias=self._or_nothing(router.bias),
            expert_scales=self._or_nothing(router.expert_scales),
            chosen=chosen,
            shares=shares,
            rows=rows,
            count=count,
            picks=chosen.shape[1],
            groups=router.groups,
            kept_groups=router.kept_groups,
            sigmoid=router.sigmoid,
            biased=router.bias is not None,
            normalized=router.least_total is not None,
            scaled=router.expert_scales is not None,
            least_total=router.least_total or 0.0,
            scale=router.scale,
        )

    def group(self, chosen: Tensor, groups: Groups) -> None:
        sizes = {"products": len(groups.order), "matrices": len(groups.starts) - 1}
        self._launcher.issue(experts.group, 1, len(groups.starts), chosen=chosen, **groups._asdict(), **sizes)

    def mix(self, results: Tensor, shares: Tensor, out: Tensor, *, accumulate: bool = False) -> None:
        sizes = {"rows": len(out), "width": out.shape[1], "picks": shares.shape[1], "accumulate": accumulate}
        self._launcher.issue(experts.mix, _row_tasks(len(out)), 0, results=results, shares=shares, out=out, **sizes)

    def attend(self, qkv: Tensor, layer: Attention, cache: Tensor, batch: Batch, out: Tensor) -> None:
        rows, tiles, table_width = len(qkv), len(batch.tile_starts), batch.slot_table.shape[1]
        group, reach = layer.heads // layer.kv_heads, layer.window or table_width
        common = {"positions": batch.positions, "heads": layer.heads, "dim": layer.head_dim}
        cached = {"qkv": qkv, "cache": cache, "slot_size": cache.shape[2], "head_size": math.prod(cache.shape[1:])}
        _, keys, values = layer.qkv_heads
        self._launcher.issue(
            rotate_and_store,
            _row_tasks(rows),
            0,
            slots=batch.slots,
            rotary=self._or_nothing(layer.rotary),
            query_norm=self._or_nothing(layer.query_norm),
            key_norm=self._or_nothing(layer.key_norm),
            key_offset=self._or_nothing(layer.key_offset),
            query_scales=self._or_nothing(layer.query_scales),
            rows=rows,
            keys=keys,
            values=values,
            first_turned=layer.latent,
            turned=0 if layer.rotary is None else layer.rotary.shape[1],
            normed=layer.query_norm is not None,
            offset=layer.key_offset is not None,
            scaled=layer.query_scales is not None,
            eps=layer.norm_eps,
            **common | cached,
        )
        # A few rows would leave cores idle, so their spans are shared out.
        most_spans = attention.span_count(table_width)
        ways = min(most_spans, self._launcher.cores) if rows * layer.kv_heads < 4 * self._launcher.cores else 1
        states = rows * layer.heads * most_spans * attention.state_size(layer.head_dim)
        common |= {
            "spans": self._buffer(states if ways > 1 else 0),
            "sinks": self._or_nothing(layer.sinks),
            "has_sinks": layer.sinks is not None,
            "out": out,
            "value_dim": layer.value_dim,
            "table_width": table_width,
            "reach": reach,
        }
        self._launcher.issue(
            attention.attend,
            tiles * layer.kv_heads * ways,
            attention.scratch_layout(self.tile_rows(layer) * group, layer.head_dim).end,
            seats=batch.seats,
            tile_starts=batch.tile_starts,
            tile_sizes=batch.tile_sizes,
            slot_table=batch.slot_table,
            tiles=tiles,
            ways=ways,
            kv_heads=layer.kv_heads,
            qkv_heads=sum(layer.qkv_heads),
            scale=layer.scale,
            softcap=layer.softcap,
            **common | cached,
        )
        if ways > 1:
            self._launcher.issue(attention.fold_spans, rows, 0, **common)

    def convolve(self, x: Tensor, weight: Tensor, tails: Tensor, walk: Walk) -> None:
        (rows, width), each = x.shape, delta.CHANNELS_PER_TASK
        path = {"sources": walk.sources, "targets": walk.targets, "rows": rows}
        self._launcher.issue(
            delta.convolve, ceildiv(width, each), 3 * each, x=x, weight=weight, tails=tails, width=width, **path
        )

    def recur(self, qkv: Tensor, gates: Tensor, layer: Delta, states: Tensor, walk: Walk, out: Tensor) -> None:
        tensors = {"qkv": qkv, "gates": gates, "states": states, "out": out, "state_size": states.shape[2]}
        path = {"sources": walk.sources, "targets": walk.targets, "rows": len(qkv)}
        scratch = delta.recur_scratch(layer.key_dim, len(qkv))[-1]
        self._launcher.issue(delta.recur, layer.heads, scratch, **tensors, **path, **vars(layer))

    def summarize(self, logits: Tensor, targets: Tensor, k: int, *, entropy: bool = False) -> Summary:
        rows, width = logits.shape
        statistics, ranks = _output(np.float32, 4, rows), _output(np.int32, rows)
        top_ids, top_logits = _output(np.int32, rows, k), _output(np.float32, rows, k)
        outputs = {"statistics": statistics, "ranks": ranks, "top_ids": top_ids, "top_logits": top_logits}
        inputs = {"logits": logits, "targets": targets, "rows": rows, "width": width, "k": k, "entropy": entropy}
        self._launcher.issue(head.summarize, rows, head.scratch_layout(width).end, **inputs, **outputs)
        peak, log_sum, entropies, logit = statistics.unbind()
        return Summary(peak, log_sum, entropies, logit, ranks, top_ids, top_logits)

    def sample(self, logits: Tensor, controls: Controls[Tensor]) -> tuple[Tensor, Tensor]:
        rows, width = logits.shape
        token_ids, cutoffs = _output(np.int32, rows), _output(np.float32, rows)
        inputs = {"logits": logits, "width": width} | {f"{name}s": row for name, row in controls._asdict().items()}
        self._launcher.issue(
            head.sample, rows, head.scratch_layout(width).end, token_ids=token_ids, cutoffs=cutoffs, **inputs
        )
        return token_ids, cutoffs

    def penalize(self, logits: Tensor, seats: Tensor, penalties: Penalties[Tensor], history: History) -> None:
        (rows, width), sequences = logits.shape, {"seats": seats, **penalties._asdict(), **history._asdict()}
        stride = history.slot_table.stride(0)
        self._launcher.issue(head.penalize, rows, width, logits=logits, width=width, table_stride=stride, **sequences)

    def ban(self, logits: Tensor, bits: Tensor) -> None:
        self._launcher.issue(head.ban, len(logits), 0, logits=logits, bits=bits, width=logits.shape[1])

    def tile_rows(self, layer: Attention) -> int:
        return min(64, max(1, _QUERIES_PER_TILE * layer.kv_heads // layer.heads))

    def bucket(self, rows: int) -> int:
        return rows  # A recording is cheap, so each size gets its own and nothing is padded.

    def capture(self, step: Callable[[], object]) -> Callable[[], object]:
        return self._launcher.capture(step)

    def interject(self, work: Callable[[], object]) -> None:
        self._launcher.interject(work)

    def share_machine(self, processes: int) -> None:
        if processes > 1:
            self._processes, self._launcher = processes, Launcher(max(1, self._launcher.cores // processes))

    # After a pass, the processor's caches hold only weights. NumPy's indexing then has far less code to fetch.

    def take(self, table: Tensor, indices: Tensor) -> Tensor:
        return torch.from_numpy(table.numpy()[indices.numpy()])

    def put(self, table: Tensor, indices: Tensor, rows: Tensor) -> None:
        table.numpy()[indices.numpy()] = rows.numpy()

    def free_memory(self) -> int:
        return resources.free_memory(processes=self._processes)

    def cache_budget(self, worst_step: Callable[[], object], utilization: float) -> int:
        return self.free_memory()

    def settle(self) -> None:
        """Keep torch's operations on this thread serial: its OpenMP pool would fight the workers for the cores."""
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        # That also set the default for threads that start later, which only another thread can put back.
        restore = threading.Thread(target=torch.set_num_threads, args=(threads,))
        restore.start()
        restore.join()

    def _geometry(self, layer: Linear) -> panels.Geometry:
        return panels.geometry(layer.in_features, self._integers, layer.form)

    def _buffer(self, floats: int) -> Tensor:
        """Memory that hands values from one kernel of an operation to the next."""
        if floats > len(self._buffers[-1]):
            self._buffers.append(self.empty(2 * floats))
        return self._buffers[-1]

    def _or_nothing(self, tensor: Tensor | None) -> Tensor:
        return self._nothing if tensor is None else tensor


def _row_tasks(rows: int) -> int:
    return ceildiv(rows, dense.ROWS_PER_TASK)


def _row_by_row(x: Tensor, out: Tensor, accumulate: bool) -> dict[str, Any]:
    """Some columns of a tensor are passed as their first row, and the distance to the next."""
    strides = {"x_stride": x.stride(0), "out_stride": out.stride(0)}
    return {"x": x[0], "out": out[0], "rows": len(x), "width": x.shape[1], "accumulate": accumulate, **strides}


def _output(dtype: type[np.generic], *shape: int) -> Tensor:
    """torch.empty would release the GIL, which is slow to win back from a busy event loop."""
    return torch.from_numpy(np.empty(shape, dtype))
