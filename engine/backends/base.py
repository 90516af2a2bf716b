"""The seam between the engine and a device.

Every back end keeps the same-bits rule: an output row depends only on its own input row (and, in attention,
on the cached rows at earlier positions), never on the row count, its place in the batch, tiling or slot numbers.

Nothing saturates. A value that overflows its type becomes infinite or NaN, and so does all that is computed from it,
up to the head, where its request fails.

Tensors are 2-D and contiguous unless a shape is given, and indices are int32. `accumulate` adds to a float32 `out`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor

from logitd.engine.backends.layers import (
    NO_ACTIVATION,
    SILU,
    Attention,
    Batch,
    Delta,
    Groups,
    History,
    Linear,
    Norm,
    Router,
    States,
    Walk,
)
from logitd.engine.backends.low_rank import AdapterRows, LowRank
from logitd.engine.backends.quantization import Form, Rows, as_floats, in_form
from logitd.engine.sizes import ceildiv, round_up
from logitd.engine.step import Controls, Penalties

# Raise this with any change that alters a result's bits, and record the golden digests again.
ARITHMETIC_VERSION = 7


class Summary(NamedTuple):
    """Per row of logits. A logprob is `(logit - peak) - log_sum`, in float32 and in that order."""

    peak: Tensor  # [rows] The largest logit.
    log_sum: Tensor  # [rows] log(sum(exp(logit - peak)))
    entropy: Tensor  # [rows] In nats; unspecified unless asked for.
    logit: Tensor  # [rows] The target's.
    rank: Tensor  # [rows] The target's, from 1. Ties go to the lower id, here and in `top_ids`.
    top_ids: Tensor  # [rows, k]
    top_logits: Tensor  # [rows, k]


class Backend(ABC):
    device: torch.device
    dtype: torch.dtype  # Of the weights.
    activation_dtype: torch.dtype  # Of every matmul input. Sums, the residual and logits are float32.
    factor_dtype = torch.float32  # Of adapters.

    quantization: Form | None = None  # The form of matrices that are made from then on, unless they name their own.

    overlap = False  # Launch the next step before reading this one.
    slow_capture = False  # Capture every bucket at start-up, not on first use.
    captures_head = False  # `capture` records the head's operations too, and torch's own.
    replaying = (
        True  # Otherwise captured steps issue their operations again, on a back end that can record them wrongly.
    )
    lazy_memory = False  # The system provides each page at its first use, unless `populate` has asked for it.
    default_cache_share = 1.0  # Of `cache_budget`.
    default_batched_tokens = 1024
    default_sequences = 256
    free_rows = 8  # About as many take as long to compute as the weights take to read.
    adapter_tile_rows = 16
    head_chunk_bytes = 32 << 20  # Of logits that exist at once.

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = self.activation_dtype = dtype
        self.forms: set[Form | None] = set()  # Of the matrices so far.
        self.cache_dtype = torch.float32 if dtype == torch.float32 else torch.float16

    @property
    def arithmetic(self) -> tuple[object, ...]:
        """All that decides this back end's bits, besides ARITHMETIC_VERSION. Equal values promise equal results."""
        return type(self).__name__, self.dtype, self.quantization

    # Storage. Addresses change only in sleep, so captured steps survive a weight update.

    def new_linear(
        self,
        out_features: int,
        in_features: int,
        *,
        bias: bool = False,
        gated: bool = False,
        count: int = 1,
        form: Form | None = None,
    ) -> Linear:
        """A gated one starts with SiLU. A stack is filled one `member` at a time."""
        self.forms.add(form := form or self.quantization)
        weight, scales = self._new_matrices(out_features, in_features, gated, count, form)
        offsets = self.empty(count * out_features * (2 if gated else 1)) if bias else None
        activation = SILU if gated else NO_ACTIVATION
        return Linear(out_features, in_features, gated, weight, offsets, form, scales, count, activation)

    def _new_matrices(
        self, out_features: int, in_features: int, gated: bool, count: int, form: Form | None
    ) -> tuple[Tensor, Tensor | None]:
        rows = count * out_features * (2 if gated else 1)
        if form is None:
            return self.empty(rows, in_features, dtype=self.dtype), None
        groups = ceildiv(in_features, form.group)
        return self.empty(rows, groups * form.group * form.bits // 8, dtype=torch.uint8), self.empty(rows, groups)

    def load_linear(self, layer: Linear, weight: Rows, bias: Tensor | None = None, *, first: int = 0) -> None:
        """Fill `layer` from row `first` on, from [rows, in_features] and [rows] of any float type, on any device."""
        self.load_rows(layer, first, weight)
        if layer.bias is not None and bias is not None:
            layer.bias[first : first + len(bias)] = bias

    def load_rows(self, layer: Linear, first: int, matrix: Rows) -> None:
        rows, matrix = slice(first, first + len(matrix)), matrix.to(self.device)
        if layer.form is None or layer.scales is None:
            layer.weight[rows] = as_floats(matrix)
        else:
            layer.weight[rows], layer.scales[rows] = in_form(matrix, layer.form).packed()

    def as_served(self, matrix: Tensor) -> Tensor:
        """What is left of a matrix once it is stored, as float32 in host memory."""
        table, out = self.new_linear(*matrix.shape), self.empty(*matrix.shape)
        self.load_linear(table, matrix)
        self.embed(table, torch.arange(len(matrix), dtype=torch.int32, device=self.device), out)
        return out.cpu()

    def new_cache(self, slots: int, layer: Attention) -> Tensor:
        """One layer's keys and values, in a layout that only this back end reads. It starts uninitialised."""
        return self.empty(layer.kv_heads, slots, 1 if layer.latent else 2, layer.head_dim, dtype=self.cache_dtype)

    def new_caches(self, slots: int, layers: list[Attention], *, windowed: int = 0) -> list[Tensor]:
        """One for each layer. A layer that reads another's keys gets that one's. Windowed ones may differ in size."""
        caches: list[Tensor] = []
        for layer in layers:
            size = (windowed or slots) if layer.window else slots
            caches.append(self.new_cache(size, layer) if layer.keys_from is None else caches[layer.keys_from])
        return caches

    def new_states(self, count: int, layer: Delta) -> States:
        """With state 0 besides. The others start uninitialised."""
        channels = 2 * layer.key_heads * layer.key_dim + layer.heads * layer.value_dim
        size = layer.key_dim * round_up(layer.value_dim, 16)
        states = States(self.empty(count + 1, 3, channels), self.empty(count + 1, layer.heads, size))
        states.tails[0], states.matrices[0] = 0, 0
        return states

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def populate(self, caches: list[Tensor], slots: slice) -> None:  # noqa: B027
        """Take the memory of those slots now. No value changes."""

    def release(self, tensors: list[Tensor]) -> Callable[[], object]:
        """Give their memory back, and return a call that takes it again. Values and captured steps are lost."""
        storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage() for tensor in tensors}
        sizes = [(storage, storage.nbytes()) for storage in storages.values()]
        for storage, _ in sizes:
            storage.resize_(0)
        return lambda: [storage.resize_(size) for storage, size in sizes]

    # The model's operations. They write into `out`, and are all that `capture` may record.

    @abstractmethod
    def embed(self, table: Linear, token_ids: Tensor, out: Tensor) -> None:
        """Copy rows of the table's matrix into float32 `out`."""

    @abstractmethod
    def norm(self, x: Tensor, layer: Norm, out: Tensor, *, accumulate: bool = False) -> None:
        """`x` is float32. It and `out` may be some columns of a tensor, and may be the same."""

    @abstractmethod
    def multiply(self, x: Tensor, by: Tensor | float, out: Tensor, *, accumulate: bool = False) -> None:
        """Value by value, with one row or one column of `by` standing for all. Columns and overlap are as in `norm`."""

    @abstractmethod
    def linear(
        self, x: Tensor, layer: Linear, out: Tensor, *, accumulate: bool = False, groups: Groups | None = None
    ) -> None:
        """`x` is `activation_dtype`, and `out` that or float32.

        A stack needs `groups`. `out` then has a row for each product, and each row of `x` serves an equal run of them.
        """

    @abstractmethod
    def low_rank(self, x: Tensor, layer: LowRank, bias: Tensor | None, rows: AdapterRows, out: Tensor) -> None:
        """Write each row's own float32 bias for `linear`: the matrix's, plus what the row's adapter adds.

        Where that is nothing, it is the bias itself or else minus zero, so that `linear` gives the base model's bits.
        """

    @abstractmethod
    def route(self, logits: Tensor, router: Router, chosen: Tensor, shares: Tensor) -> None:
        """From float32 [rows, experts] to each row's experts, best first, and their float32 shares: [rows, picks].

        The indices are those of experts whatever the logits hold.
        """

    @abstractmethod
    def group(self, chosen: Tensor, groups: Groups) -> None:
        """Sort products stably by their matrices, which `chosen` lists in any shape."""

    @abstractmethod
    def mix(self, results: Tensor, shares: Tensor, out: Tensor, *, accumulate: bool = False) -> None:
        """Sum each row's float32 `results` [rows * picks, width], times their shares, from first to last."""

    @abstractmethod
    def attend(self, qkv: Tensor, layer: Attention, cache: Tensor, batch: Batch, out: Tensor) -> None:
        """Normalise and rotate, write every row's key and value, and only then attend causally.

        The order matters: a row may read slots that another sequence's rows fill in this same call.
        `qkv` is float32 [rows, sum(qkv_heads) * head_dim] and may be overwritten.
        `out` is `activation_dtype` [rows, heads * value_dim].
        """

    @abstractmethod
    def convolve(self, x: Tensor, weight: Tensor, tails: Tensor, walk: Walk) -> None:
        """Replace float32 `x` by the SiLU of a weighted sum of its last four rows. `weight` is [4 * channels]."""

    @abstractmethod
    def recur(self, qkv: Tensor, gates: Tensor, layer: Delta, states: Tensor, walk: Walk, out: Tensor) -> None:
        """All are float32. A row of `gates` has every head's b, and then every head's a."""

    # The head's operations, on float32 logits [rows, V] that may hold -inf. Only the last two change the logits.
    # They return ids within the vocabulary whatever the logits hold.

    @abstractmethod
    def summarize(self, logits: Tensor, targets: Tensor, k: int, *, entropy: bool = False) -> Summary:
        """`k` is 0 to V. A target of -1 stands for the best token."""

    @abstractmethod
    def sample(self, logits: Tensor, controls: Controls[Tensor]) -> tuple[Tensor, Tensor]:
        """Return each row's drawn id, and its cutoff: the kept tokens are those with `logit >= cutoff`.

        Weights are exp((logit - peak) / temperature). min_p, top_k and top_p truncate in that order, each
        on what the last one kept, and a tie with a kept token is kept. The draw is the first id at which the
        running sum of kept weights, in id order, exceeds `uniform` times their total. A row that holds NaN or +inf
        gets the cutoff NaN.
        """

    @abstractmethod
    def penalize(self, logits: Tensor, seats: Tensor, penalties: Penalties[Tensor], history: History) -> None:
        """Each token's logit changes once. An edit stops at the largest finite values, and leaves NaN and +inf."""

    def ban(self, logits: Tensor, bits: Tensor) -> None:
        """Set logits to -inf where uint8 `bits` [rows, ceil(V / 8)] has a 1. An id's bit is `id % 8`."""
        flags = bits[:, :, None] >> torch.arange(8, dtype=torch.uint8, device=bits.device) & 1
        logits.masked_fill_(flags.flatten(1)[:, : logits.shape[1]].bool(), -torch.inf)

    # Running steps.

    def verify(self, step: Callable[[], object]) -> None:  # noqa: B027
        """Raise StartupError if a kernel that `step` uses is wrong on this device. It may or may not run."""

    def share_machine(self, processes: int) -> None:  # noqa: B027
        """Called before any operation. So many processes, this one included, each run a back end on this machine."""

    def settle(self) -> None:  # noqa: B027
        """Called once on the thread that will run the steps, after the weights are loaded."""

    def tile_rows(self, layer: Attention) -> int:
        """The most rows in one attention tile."""
        return 64

    def bucket(self, rows: int) -> int | None:
        """The padded row count whose captured step serves `rows`, or None to run it uncaptured."""
        return None

    def capture(self, step: Callable[[], object]) -> Callable[[], object]:
        """Return a cheap replay of the operations that `step` issues. Capturing does not run them."""
        return step

    def interject(self, work: Callable[[], object]) -> None:
        """Do torch's work on this device between two operations, in a captured step too. It may not wait for it."""
        work()

    def take(self, table: Tensor, indices: Tensor) -> Tensor:
        """A copy of those rows."""
        return table.index_select(0, indices)

    def put(self, table: Tensor, indices: Tensor, rows: Tensor) -> None:
        table[indices] = rows

    def upload(self, array: NDArray[Any]) -> Tensor:
        """Start copying to the device. The caller leaves `array` unchanged afterwards."""
        return torch.from_numpy(array)

    def download(self, tensor: Tensor) -> NDArray[Any]:
        """Start copying to the host. The caller leaves `tensor` unchanged; the array is valid after a fence."""
        return tensor.numpy()

    def fence(self) -> Callable[[], object]:
        """Return a call that blocks until all work issued so far has finished."""
        return lambda: None

    @abstractmethod
    def free_memory(self) -> int:
        """The bytes that the device has left."""

    @abstractmethod
    def cache_budget(self, worst_step: Callable[[], object], utilization: float) -> int:
        """The bytes that the cache may take. `worst_step` runs the largest step, for those that measure it."""
