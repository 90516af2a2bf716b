"""What a model's operations are given: a step's rows, and each layer's weights and settings on the device."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from torch import Tensor

from logitd.engine.backends.quantization import Form, Quantized


@dataclass(frozen=True)
class Batch:
    """One step's tokens, packed. A tile is a run of rows at consecutive positions of one sequence.

    Padding rows belong to no tile, write to slot 0, which nothing reads, and may hold any value, NaN included.
    Each pass gets a new `positions` object, if only a new view, so a back end may keep what it works out from one.
    """

    token_ids: Tensor  # [rows]
    positions: Tensor  # [rows]
    slots: Tensor  # [rows] Where each row's key and value go.
    seats: Tensor  # [rows] Each row's sequence, as a row of `slot_table`.
    tile_starts: Tensor  # [tiles]
    tile_sizes: Tensor  # [tiles] At most `Backend.tile_rows`; 0 for padding.
    slot_table: Tensor  # [seats, max_model_len] The slot of each position.


class History(NamedTuple):
    """Every running sequence's tokens."""

    tokens: Tensor  # [slots]
    slot_table: Tensor  # As in `Batch`.


ActivationKind = Literal["none", "silu", "gelu", "gelu_tanh", "relu", "sigmoid", "clip", "softcap", "clipped_swiglu"]


class Activation(NamedTuple):
    """What ends a matrix product. `activate` in reference.py defines each kind."""

    kind: ActivationKind = "none"
    limit: float = 0.0  # Of the last three kinds.
    slope: float = 1.0  # Of the last.


NO_ACTIVATION, SILU = Activation(), Activation("silu")


@dataclass(frozen=True)
class Linear:
    """A weight matrix, or a stack of like ones, in the layout of the back end that made it.

    Its result is activation((x @ matrix.T + bias) * scale).
    """

    out_features: int
    in_features: int
    gated: bool  # The matrix is `out_features` gate rows, then as many up rows; the result is activation(gate) * up.
    weight: Tensor
    bias: Tensor | None  # float32. With adapters, it has a row for each row of x.
    form: Form | None = None  # Where `weight` holds low-bit codes.
    scales: Tensor | None = None  # Of those, unless the layout keeps them among the codes.
    count: int = 1  # Matrices in the stack. They share the first dimension of each tensor equally.
    activation: Activation = NO_ACTIVATION
    scale: float = 1.0
    whole_outputs: int = 0  # If given, those before any split among processes. They may decide the order of sums.

    def member(self, index: int) -> "Linear":
        """One matrix of the stack, in the same memory."""
        tensors = {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
        parts = {name: value.view(self.count, -1, *value.shape[1:])[index] for name, value in tensors.items()}
        return replace(self, count=1, **parts)  # type: ignore[arg-type]

    def rows(self, indices: Tensor | slice = slice(None)) -> Tensor:
        """The values of a matrix in the default layout."""
        if self.form is None or self.scales is None:
            return self.weight[indices]
        return Quantized.unpack(self.form, self.in_features, self.weight[indices], self.scales[indices]).values()


@dataclass(frozen=True)
class Norm:
    """Scales each run of `width` values in a row to a mean square of 1."""

    width: int
    eps: float
    weight: Tensor  # float32 [width], or one for each value of the row.
    bias: Tensor | None = None  # Like the weight.
    centered: bool = False  # The run's mean is taken off first.


@dataclass(frozen=True)
class Attention:
    """One layer's attention settings."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    window: int = 0  # A row sees this many positions, its own included; 0 is all.
    softcap: float = 0.0  # Scaled scores become softcap * tanh(score / softcap); 0 is off.
    # float32 [positions, turned]: cosines, then sines. It turns that many values from `latent` on, i with i + half.
    rotary: Tensor | None = None
    query_norm: Tensor | None = None  # float32 [head_dim] RMS weights, applied per head before the rotation.
    key_norm: Tensor | None = None  # Only with `query_norm`.
    norm_eps: float = 0.0
    key_offset: Tensor | None = None  # float32 [kv_heads, head_dim], taken off each key after the rotation.
    query_scales: Tensor | None = None  # float32 [positions]
    sinks: Tensor | None = None  # float32 [heads] One more score in each softmax, whose value is zero.
    latent: int = 0  # If not 0, a key's first so many numbers are also its value, and the cache holds only keys.
    keys_from: int | None = None  # An earlier layer, whose cache this one only reads.

    @property
    def value_dim(self) -> int:
        return self.latent or self.head_dim

    @property
    def qkv_heads(self) -> tuple[int, int, int]:
        """How many queries, keys and values a row brings, in that order."""
        keys = self.kv_heads if self.keys_from is None else 0
        return self.heads, keys, 0 if self.latent else keys


@dataclass(frozen=True)
class Router:
    """Picks a row's experts by their scores, and gives each a share of the result. Ties go to the lower index."""

    sigmoid: bool = False  # A score is the sigmoid of its logit, and not the softmax.
    bias: Tensor | None = None  # float32 [experts] Added to the scores for the choice, but not for the shares.
    groups: int = 1  # The experts form this many equal groups, each worth the sum of its best two,
    kept_groups: int = 1  # and only the best groups' experts can be picked.
    least_total: float | None = None  # Shares are divided by their sum, or by this if it is larger. None leaves them.
    scale: float = 1.0
    expert_scales: Tensor | None = None  # float32 [experts]


class Groups(NamedTuple):
    """Products with a stack of matrices, sorted by the matrix that each one needs."""

    order: Tensor  # [products]
    starts: Tensor  # [matrices + 1] Matrix m has the products order[starts[m] : starts[m + 1]].


@dataclass(frozen=True)
class Delta:
    """One layer's gated delta rule. Each head has a state S [key_dim, value_dim], and a row brings it q, k, v, b and a:

    S *= exp(-exp(rate_log) * softplus(a + rate_bias));  S += outer(k, (v - k @ S) * sigmoid(b));  the result is q @ S.
    """

    key_heads: int  # Each has a query too, and serves an equal run of the heads.
    heads: int
    key_dim: int  # A multiple of 4.
    value_dim: int
    rate_logs: Tensor  # float32 [heads]
    rate_biases: Tensor


class States(NamedTuple):
    """One recurrent layer's, in float32. State 0 is zeros, and is never written."""

    tails: Tensor  # [states, 3, channels] The convolution's last inputs, oldest first.
    matrices: Tensor  # [states, heads, size] Each in a layout that only the back end reads.


class Walk(NamedTuple):
    """How states pass through a step's rows. A chain's rows take effect in order; two chains share no written state."""

    sources: Tensor  # [rows] The state that a row starts from; -1 is what the row before it left.
    targets: Tensor  # [rows] Where its state is saved; 0 is nowhere.
    chain_starts: Tensor  # [chains]
    chain_sizes: Tensor  # [chains] 0 for padding. Padding rows have source 0 and target 0.
