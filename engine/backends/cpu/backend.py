"""The CPU back end: lays weights out in panels, and turns each operation into kernel tasks."""

import math
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from logitd.engine.backends.base import Attention, Backend, Batch, Linear, Summary
from logitd.engine.backends.cpu import attention, dense, head, resources
from logitd.engine.backends.cpu.cache import rotate_and_store, slot_size
from logitd.engine.backends.cpu.lowering import FEATURES, HAS_FMA, IS_X86
from logitd.engine.backends.cpu.operations import Operation, operation
from logitd.engine.backends.cpu.tiles import HAS_BFLOAT16_DOT, HAS_WHOLE_DOT, PANEL, TILE_ROWS
from logitd.engine.backends.cpu.workers import Workers
from logitd.engine.sizes import ceildiv, round_up
from logitd.engine.step import Controls

_HUGE_PAGE = 2 << 20
_SLAB_BYTES = 64 << 20
_ROW_BLOCK_BYTES = 400 << 10  # Of a matmul's input: it stays in the second-level cache while the panels pass.
_QUERIES_PER_TILE = 192


class CpuBackend(Backend):
    default_cache_share = 0.25

    def __init__(self, device: torch.device, dtype: torch.dtype, *, portable: bool = False) -> None:
        """`portable` forgoes the two dot instructions, as on a processor that lacks them."""
        super().__init__(device, dtype)
        self._paired = dtype == torch.bfloat16 and HAS_BFLOAT16_DOT and not portable
        self.activation_dtype = torch.bfloat16 if self._paired else torch.float32
        if IS_X86 and "f16c" not in FEATURES:
            self.cache_dtype = torch.float32
            self.dtype = torch.float32 if dtype == torch.float16 else dtype
        self._paired_cache = dtype != torch.float32 and HAS_WHOLE_DOT and not portable
        self._workers = Workers(resources.cores())
        self._recording: list[Operation] | None = None
        self._slab = torch.empty(0, dtype=torch.uint8)
        self._nothing = torch.empty(0, dtype=torch.float32)

    @property
    def arithmetic(self) -> tuple[object, ...]:
        return *super().arithmetic, self._paired_cache, HAS_FMA

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Large tensors come from NumPy, which asks the system for huge pages. Either way, pages are touched on use."""
        size = math.prod(shape) * dtype.itemsize
        if size < _HUGE_PAGE:
            return torch.empty(shape, dtype=dtype)
        memory = np.empty(size + 2 * _HUGE_PAGE, np.uint8)
        return torch.from_numpy(memory[-memory.ctypes.data % _HUGE_PAGE :][:size]).view(dtype).view(shape)

    def new_linear(self, out_features: int, in_features: int, *, bias: bool = False, gated: bool = False) -> Linear:
        panels = ceildiv(out_features, PANEL // 2 if gated else PANEL)
        depth = in_features + (in_features % 2 if self._paired else 0)
        size = panels * depth * PANEL * self.dtype.itemsize
        # Matrices share slabs, so that small ones get huge pages too.
        if size > len(self._slab):
            self._slab = self.empty(max(size, _SLAB_BYTES), dtype=torch.uint8)
        weight, self._slab = self._slab[:size].view(self.dtype).view(panels, -1), self._slab[size:]
        return Linear(out_features, in_features, gated, weight, self.empty(panels, PANEL) if bias else None)

    def load_linear(self, layer: Linear, weight: Tensor, bias: Tensor | None = None) -> None:
        panels = _in_panels(layer, weight.to("cpu", self.dtype))
        if self._paired:
            panels = (pad(panels, (0, 1)) if layer.in_features % 2 else panels).contiguous().view(torch.int32)
        layer.weight.view(panels.dtype).view(len(panels), -1, PANEL).copy_(panels.transpose(1, 2))
        if layer.bias is not None and bias is not None:
            layer.bias.copy_(_in_panels(layer, bias[:, None])[..., 0])

    def new_cache(self, slots: int, kv_heads: int, head_dim: int) -> Tensor:
        shape = (kv_heads, slots, slot_size(head_dim, self._paired_cache))
        dtype = torch.int32 if self._paired_cache else self.cache_dtype
        # Small pages: every head of every layer grows at once, and huge ones would all be faulted in by one step.
        return torch.empty(math.prod(shape) + PANEL, dtype=dtype)[:-PANEL].view(shape)

    def embed(self, table: Linear, token_ids: Tensor, out: Tensor) -> None:
        layout = (table.in_features, table.weight.shape[1], self._paired)
        self._issue(dense.embed, len(out), 0, table.weight, token_ids, out, *layout)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, out: Tensor) -> None:
        self._issue(dense.rms_norm, ceildiv(len(x), dense.ROWS_PER_TASK), 0, x, weight, out, *x.shape, float(eps))

    def linear(self, x: Tensor, layer: Linear, out: Tensor, *, accumulate: bool = False) -> None:
        (rows, depth), (panels, panel_size) = x.shape, layer.weight.shape
        most_rows = max(8 * TILE_ROWS, _ROW_BLOCK_BYTES // (depth * x.itemsize))
        blocks = ceildiv(rows, most_rows)
        block_rows = round_up(ceildiv(rows, blocks), TILE_ROWS)
        self._issue(
            dense.linear,
            ceildiv(rows, block_rows) * panels,
            TILE_ROWS * PANEL,
            *(x, layer.weight, self._or_nothing(layer.bias), out),
            *(rows, depth, layer.out_features, panels, panel_size, block_rows),
            *(layer.bias is not None, layer.gated, accumulate),
        )

    def attend(self, qkv: Tensor, layer: Attention, cache: Tensor, batch: Batch, out: Tensor) -> None:
        rows, tiles, group = len(qkv), len(batch.tile_starts), layer.heads // layer.kv_heads
        sizes = (layer.heads, layer.kv_heads, layer.head_dim, math.prod(cache.shape[1:]), cache.shape[2])
        self._issue(
            rotate_and_store,
            ceildiv(rows, dense.ROWS_PER_TASK),
            0,
            *(qkv, cache, batch.positions, batch.slots),
            *map(self._or_nothing, (layer.rotary, layer.query_norm, layer.key_norm, layer.key_offset)),
            *(rows, *sizes, layer.rotary is not None, layer.query_norm is not None, layer.key_offset is not None),
            float(layer.norm_eps),
        )
        self._issue(
            attention.attend,
            tiles * layer.kv_heads,
            attention.scratch_floats(self.tile_rows(group) * group, layer.head_dim),
            *(qkv, cache, batch.positions, batch.seats, batch.tile_starts, batch.tile_sizes, batch.slot_table, out),
            *(tiles, batch.slot_table.shape[1], *sizes, layer.window, float(layer.scale), float(layer.softcap)),
        )

    def summarize(self, logits: Tensor, targets: Tensor, k: int, *, entropy: bool = False) -> Summary:
        rows, width = logits.shape
        statistics, ranks = _output(np.float32, 4, rows), _output(np.int32, rows)
        top = _output(np.int32, rows, k), _output(np.float32, rows, k)
        arguments = (logits, targets, statistics, ranks, *top, rows, width, k, entropy)
        self._issue(head.summarize, rows, head.scratch_floats(width), *arguments)
        peak, log_sum, entropies, logit = statistics.unbind()
        return Summary(peak, log_sum, entropies, logit, ranks, *top)

    def sample(self, logits: Tensor, controls: Controls[Tensor]) -> tuple[Tensor, Tensor]:
        rows, width = logits.shape
        token_ids, cutoffs = _output(np.int32, rows), _output(np.float32, rows)
        self._issue(head.sample, rows, head.scratch_floats(width), logits, *controls, token_ids, cutoffs, width)
        return token_ids, cutoffs

    def ban(self, logits: Tensor, bits: Tensor) -> None:
        self._issue(head.ban, len(logits), 0, logits, bits, logits.shape[1])

    def tile_rows(self, heads_per_kv_head: int) -> int:
        return min(64, max(1, _QUERIES_PER_TILE // heads_per_kv_head))

    def bucket(self, rows: int) -> int:
        return rows  # A recording is cheap, so each size gets its own and nothing is padded.

    def capture(self, step: Callable[[], object]) -> Callable[[], object]:
        self._recording = []
        try:
            step()
            return self._workers.program(self._recording)
        finally:
            self._recording = None

    def cache_budget(self, worst_step: Callable[[], object], utilization: float) -> int:
        return resources.free_memory()

    def settle(self) -> None:
        """Keep torch's operations on this thread serial: its OpenMP pool would fight the workers for the cores."""
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        # That also set the default for threads that start later, which only another thread can put back.
        restore = threading.Thread(target=torch.set_num_threads, args=(threads,))
        restore.start()
        restore.join()

    def _or_nothing(self, tensor: Tensor | None) -> Tensor:
        return self._nothing if tensor is None else tensor

    def _issue(self, kernel: Callable[..., None], tasks: int, scratch: int, *arguments: Any) -> None:
        issued = operation(kernel, tasks, scratch, *arguments)
        if self._recording is None:
            self._workers.program([issued])()
        else:
            self._recording.append(issued)


def _output(dtype: type[np.generic], *shape: int) -> Tensor:
    """torch.empty would release the GIL, which is slow to win back from a busy event loop."""
    return torch.from_numpy(np.empty(shape, dtype))


def _in_panels(layer: Linear, matrix: Tensor) -> Tensor:
    """[panels, PANEL, depth], padded with zero rows."""
    halves = matrix.unflatten(0, (2 if layer.gated else 1, -1))
    columns = PANEL // len(halves)
    if short := -layer.out_features % columns:
        halves = pad(halves, (0, 0, 0, short))
    return torch.unflatten(halves, 1, (-1, columns)).transpose(0, 1).flatten(1, 2)
