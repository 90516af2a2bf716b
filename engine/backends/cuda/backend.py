"""The back-end interface on a GPU. Only a fence, or a check of kernels, waits for the device."""

import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch
import triton
from numpy.typing import NDArray
from torch import Tensor

from logitd.engine.backends.base import Backend, Summary
from logitd.engine.backends.cuda import attention, delta, experts, low_rank, rotary, rowwise, sampling, summary
from logitd.engine.backends.cuda.card import describe
from logitd.engine.backends.cuda.check import check_kernels, check_operation
from logitd.engine.backends.cuda.graphs import Graphs
from logitd.engine.backends.cuda.matmul import matmul
from logitd.engine.backends.cuda.penalties import penalize
from logitd.engine.backends.cuda.tiles import Product
from logitd.engine.backends.cuda.tuning import TileChooser
from logitd.engine.backends.layers import Attention, Batch, Delta, Groups, History, Linear, Norm, Router, Walk
from logitd.engine.backends.low_rank import AdapterRows, LowRank, bias_stride
from logitd.engine.sizes import round_up
from logitd.engine.step import Controls, Penalties

_MOST_CAPTURED_ROWS = 1024  # A larger step keeps the card busy for longer than its launches take.
_UNMEASURED_BYTES = 768 << 20  # The CUDA context, the captured graphs and their shared pool.


class CudaBackend(Backend):
    """On the device "cpu" it runs the same kernels under TRITON_INTERPRET=1, for tests."""

    overlap = captures_head = True
    adapter_tile_rows = low_rank.TILE_ROWS
    free_rows = 64  # No matmul tile has fewer.

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self.card = describe(device)
        self.tiles = TileChooser(self.card)
        self._verified: set[object] = set()
        self._plans = attention.Plans()
        self._head_scratch: Tensor | None = None
        if not self.card.interpreted:
            large = self.card.memory_bytes > 32 << 30
            self.default_batched_tokens, self.default_sequences = (8192, 1024) if large else (2048, 256)
            self.head_chunk_bytes = 256 << 20 if large else 64 << 20
            self.slow_capture = True
            _find_kernel_cache()
            self._graphs = Graphs()
            torch.cuda.empty_cache()
            self._others_bytes = torch.cuda.memory_reserved()  # A trainer's, or another engine's, in this process.

    @property
    def arithmetic(self) -> tuple[object, ...]:
        return *super().arithmetic, self.card.name, triton.__version__, torch.__version__

    def release(self, tensors: list[Tensor]) -> Callable[[], object]:
        regain, self._head_scratch = super().release(tensors), None
        if not self.card.interpreted:
            self._graphs = Graphs()  # Any old one may point to what was freed. Steps that live on are recorded anew.
            torch.cuda.empty_cache()
        return regain

    def embed(self, table: Linear, token_ids: Tensor, out: Tensor) -> None:
        out.copy_(table.rows(token_ids))

    def norm(self, x: Tensor, layer: Norm, out: Tensor, *, accumulate: bool = False) -> None:
        rowwise.norm(x, layer, out, accumulate)

    def multiply(self, x: Tensor, by: Tensor | float, out: Tensor, *, accumulate: bool = False) -> None:
        rowwise.multiply(x, by, out, accumulate)

    def linear(
        self, x: Tensor, layer: Linear, out: Tensor, *, accumulate: bool = False, groups: Groups | None = None
    ) -> None:
        product = Product(x, layer, out, accumulate, groups)
        if bias_stride(layer.bias):
            self._verify_once(product.kind, "linear", x, layer, out, accumulate=accumulate)
        matmul(product, self.tiles.choose(product), self.card)

    def low_rank(self, x: Tensor, layer: LowRank, bias: Tensor | None, rows: AdapterRows, out: Tensor) -> None:
        self._verify_once((x.shape[1], layer.edges, bias is None), "low_rank", x, layer, bias, rows, out)
        low_rank.low_rank(x, layer, bias, rows, out)

    def _verify_once(self, kind: object, operation: str, *arguments: Any, **options: Any) -> None:
        """Adapters come after start-up, so their kernels are checked at first use, which no graph records."""
        if kind not in self._verified:
            self._verified.add(kind)  # The check itself comes through here.
            try:
                check_operation(self, self.card, self.tiles, operation, *arguments, **options)
            except Exception:
                self._verified.remove(kind)
                raise

    def route(self, logits: Tensor, router: Router, chosen: Tensor, shares: Tensor) -> None:
        experts.route(logits, router, chosen, shares)

    def group(self, chosen: Tensor, groups: Groups) -> None:
        experts.group(chosen, groups)

    def mix(self, results: Tensor, shares: Tensor, out: Tensor, *, accumulate: bool = False) -> None:
        experts.mix(results, shares, out, accumulate)

    def attend(self, qkv: Tensor, layer: Attention, cache: Tensor, batch: Batch, out: Tensor) -> None:
        queries = rotary.rotate_and_store(qkv, layer, cache, batch)
        attention.attend(queries, layer, cache, batch, out, self.card, self._plans)

    def convolve(self, x: Tensor, weight: Tensor, tails: Tensor, walk: Walk) -> None:
        delta.convolve(x, weight, tails, walk)

    def recur(self, qkv: Tensor, gates: Tensor, layer: Delta, states: Tensor, walk: Walk, out: Tensor) -> None:
        delta.recur(qkv, gates, layer, states, walk, out)

    def summarize(self, logits: Tensor, targets: Tensor, k: int, *, entropy: bool = False) -> Summary:
        return summary.summarize(logits, targets, k)

    def sample(self, logits: Tensor, controls: Controls[Tensor]) -> tuple[Tensor, Tensor]:
        return sampling.sample(logits, controls, self._scratch(logits))

    def penalize(self, logits: Tensor, seats: Tensor, penalties: Penalties[Tensor], history: History) -> None:
        penalize(logits, seats, penalties, history, self._scratch(logits))

    def _scratch(self, logits: Tensor) -> Tensor:
        """One for all of the head's graphs, whose pool could otherwise hold a copy for each size."""
        if logits.nbytes > self.head_chunk_bytes:
            return torch.empty_like(logits)
        if self._head_scratch is None:
            self._head_scratch = self.empty(self.head_chunk_bytes // 4)
        return self._head_scratch

    def verify(self, step: Callable[[], object]) -> None:
        check_kernels(self, self.card, self.tiles, step)

    def tile_rows(self, layer: Attention) -> int:
        queries, heads = attention.tile_shape(layer, self.cache_dtype, self.card)
        return queries // heads

    def bucket(self, rows: int) -> int | None:
        """Matmul tiles have at least 64 rows, so this padding is nearly free."""
        if rows <= 64:
            return 1 << (rows - 1).bit_length()
        return round_up(rows, 64) if rows <= _MOST_CAPTURED_ROWS else None

    def capture(self, step: Callable[[], object]) -> Callable[[], object]:
        if self.card.interpreted:
            return step
        return lambda: self._graphs.run(step) if self.replaying else step()

    # torch's pinned allocator reuses a buffer only once the copy that uses it has finished.

    def upload(self, array: NDArray[Any]) -> Tensor:
        if self.card.interpreted:
            return super().upload(array)
        source = torch.from_numpy(array)
        return self._pinned(source).copy_(source).to(self.device, non_blocking=True)

    def download(self, tensor: Tensor) -> NDArray[Any]:
        return self._pinned(tensor).copy_(tensor, non_blocking=True).numpy()

    def _pinned(self, like: Tensor) -> Tensor:
        return torch.empty(like.shape, dtype=like.dtype, device="cpu", pin_memory=not self.card.interpreted)

    def fence(self) -> Callable[[], object]:
        if self.card.interpreted:
            return super().fence()
        event: torch.cuda.Event = torch.cuda.current_stream().record_event()
        return event.synchronize

    def free_memory(self) -> int:
        return 1 << 34 if self.card.interpreted else torch.cuda.mem_get_info()[0]

    def cache_budget(self, worst_step: Callable[[], object], utilization: float) -> int:
        if self.card.interpreted:
            return self.card.memory_bytes
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        worst_step()
        torch.cuda.empty_cache()
        peak, held = torch.cuda.max_memory_reserved(), torch.cuda.memory_reserved()
        free, total = torch.cuda.mem_get_info()
        return min(int(utilization * total) + self._others_bytes, held + free) - peak - _UNMEASURED_BYTES


@cache
def _find_kernel_cache() -> object:
    """Triton cannot compile without a folder to write in. A temporary one lasts while this result is kept."""
    try:
        Path(triton.knobs.cache.dir).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=triton.knobs.cache.dir).close()
    except OSError:
        folder = tempfile.TemporaryDirectory()
        triton.knobs.cache.dir = folder.name
        return folder
    return None
