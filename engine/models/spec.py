"""What a model computes, and from which tensors of its checkpoint. A family makes it once; the decoder runs it.

Its parts compare by identity, so each can be the key of what the device holds for it.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields, is_dataclass
from functools import cached_property
from typing import NamedTuple, TypeVar

from torch import Tensor

from logitd.engine.backends.layers import NO_ACTIVATION, Activation
from logitd.engine.backends.quantization import Form

Kind = TypeVar("Kind")
Order = tuple[int, ...] | None  # Which of a tensor's rows or values to take, in turn. None is all, as they are.


# Weights


@dataclass(frozen=True, eq=False)
class Vector:
    """A small tensor, which is held flat and in float32."""

    name: str | None  # None stands for zeros.
    shape: tuple[int, ...]
    order: Order = None
    plus: float = 0.0


@dataclass(frozen=True, eq=False)
class Part:
    """Rows of a matrix, from the checkpoint's `name.weight`."""

    name: str
    outputs: int
    inputs: int
    order: Order = None
    transposed: bool = False  # It is stored as [inputs, outputs].

    @property
    def rows(self) -> int:
        return self.outputs if self.order is None else len(self.order)


class Recast(NamedTuple):
    """Makes another stack from the float values of a part, member by member."""

    function: Callable[[Tensor], Tensor]
    rows: int  # Of one member.
    inputs: int


@dataclass(frozen=True, eq=False)
class Matrix:
    """Its parts, one below the other. The settings are those of `Linear`."""

    parts: tuple[Part, ...]
    bias: bool = False  # From each part's `name.bias`.
    gated: bool = False
    count: int = 1
    activation: Activation = NO_ACTIVATION
    scale: float = 1.0
    recast: Recast | None = None  # Of its one part.
    tied_to: "Matrix | None" = None  # It reads that one's weights, and not its parts'.
    split_from: int = 0  # The whole matrix's outputs, if this is one process's share of it.
    split_count: int = 0  # Likewise its count. A share of a stack may have a single member.

    @property
    def is_stack(self) -> bool:
        return (self.split_count or self.count) > 1

    @property
    def rows(self) -> int:
        return self.count * self.recast.rows if self.recast else sum(part.rows for part in self.parts)

    @property
    def inputs(self) -> int:
        return self.recast.inputs if self.recast else self.parts[0].inputs

    @property
    def outputs(self) -> int:
        return self.rows // self.count // (2 if self.gated else 1)


@dataclass(frozen=True, eq=False)
class NormSpec:
    """As `Norm`."""

    width: int
    eps: float
    weight: Vector
    bias: Vector | None = None
    centered: bool = False


# Attention


class Rope(NamedTuple):
    frequencies: tuple[float, ...]  # One for each pair that turns.
    scale: float = 1.0


class QueryGrowth(NamedTuple):
    """A query is multiplied by 1 + rate * log(1 + position // period)."""

    rate: float
    period: int


@dataclass(frozen=True, eq=False)
class Heads:
    """What attends, and has a cache. The settings are those of `Attention`."""

    count: int
    kv_count: int
    dim: int
    scale: float
    window: int = 0
    softcap: float = 0.0
    rope: Rope | None = None
    query_norm: NormSpec | None = None
    key_norm: NormSpec | None = None
    value_norm: NormSpec | None = None
    query_growth: QueryGrowth | None = None
    sinks: Vector | None = None
    latent: int = 0
    keys_from: int | None = None  # Counts the model's `Heads`.


# Blocks. Each maps rows of the hidden size to rows of the hidden size.


@dataclass(frozen=True, eq=False)
class AcrossHeads:
    """Where heads are split and norms span them, each process norms all queries and keys, and then takes its own."""

    norms: tuple[NormSpec, ...]  # Of one run of columns after the other.
    own: tuple[range, ...]


@dataclass(frozen=True, eq=False)
class SelfAttention:
    qkv: Matrix
    heads: Heads
    output: Matrix
    gate: Matrix | None = None  # It multiplies the heads' results.
    across: AcrossHeads | None = None


@dataclass(frozen=True, eq=False)
class GatedDelta:
    """A recurrent layer, as `Delta`."""

    qkv: Matrix
    convolution: Vector
    query_norm: NormSpec
    key_norm: NormSpec
    gates: Matrix
    rate_logs: Vector
    rate_biases: Vector
    shape: tuple[int, int, int, int]  # The first four fields of `Delta`.
    norm: NormSpec  # Of each head's result,
    gate: Matrix  # which this then multiplies.
    output: Matrix


@dataclass(frozen=True, eq=False)
class LatentAttention:
    """All heads attend to one short vector per token. Each head's own keys and values are never made.

    Instead its query is taken into that vector's space, and its result is taken back out.
    """

    query_down: Matrix | None
    query_norm: NormSpec | None
    queries: Matrix
    into_latent: Matrix  # A stack, with a matrix for each head.
    key: Matrix
    latent_norm: NormSpec
    heads: Heads
    from_latent: Matrix  # Also a stack.
    output: Matrix


@dataclass(frozen=True, eq=False)
class Mlp:
    up: Matrix
    down: Matrix
    gate: Matrix | None = None  # Its one output multiplies the result.


@dataclass(frozen=True, eq=False)
class Routing:
    """As `Router`."""

    logits: Matrix
    picks: int
    sigmoid: bool = False
    bias: Vector | None = None
    groups: int = 1
    kept_groups: int = 1
    least_total: float | None = None
    scale: float = 1.0
    expert_scales: Vector | None = None
    norm: NormSpec | None = None  # Of the router's input.


@dataclass(frozen=True, eq=False)
class Experts:
    routing: Routing
    up: Matrix  # Both are stacks.
    down: Matrix
    norm: NormSpec | None = None  # Of the experts' input.


@dataclass(frozen=True, eq=False)
class LayerEmbedding:
    """An MLP whose inner values are multiplied by this layer's columns of `LayerEmbeddings`."""

    index: int
    up: Matrix
    down: Matrix


@dataclass(frozen=True, eq=False)
class Normed:
    before: NormSpec | None
    block: "Block"
    after: NormSpec | None = None


@dataclass(frozen=True, eq=False)
class Sum:
    blocks: "tuple[Block, ...]"


Block = SelfAttention | LatentAttention | GatedDelta | Mlp | Experts | LayerEmbedding | Normed | Sum


# The model


@dataclass(frozen=True, eq=False)
class Layer:
    blocks: tuple[Block, ...]  # Each in turn reads the residual stream, and adds to it.
    scale: Vector | None = None  # One number, which then multiplies the stream.


@dataclass(frozen=True, eq=False)
class LayerEmbeddings:
    """Columns for every layer: a token's row of the table, plus a normed projection of its embedding."""

    table: Matrix
    table_scale: float
    projection: Matrix
    norm: NormSpec


class Naming(NamedTuple):
    """How files and trainers' state dicts may differ from the spec's names. All patterns are regular expressions."""

    renamed: tuple[tuple[str, str], ...] = ()
    ignored: tuple[str, ...] = ()  # After renaming.
    interleaved_experts: bool = False  # Stacked experts are [inputs, outputs], with gates and ups in turn.


@dataclass(frozen=True, eq=False)
class Spec:
    embedding: Matrix
    layers: tuple[Layer, ...]
    final_norm: NormSpec
    head: Matrix
    max_positions: int
    naming: Naming
    embedding_scale: float = 1.0
    positions: Matrix | None = None  # Learned, and added to the embedding.
    layer_embeddings: LayerEmbeddings | None = None
    forms: dict[str, Form] = field(default_factory=dict)  # By name, of the tensors that stay in low-bit form.

    def all(self, kind: type[Kind]) -> list[Kind]:
        """Every part of this kind, once, in the order of the layers."""
        return [part for part in self._parts if isinstance(part, kind)]

    @cached_property
    def _parts(self) -> dict[object, None]:
        return dict.fromkeys(_walk(self))

    def form(self, matrix: Matrix) -> Form | None:
        """The low-bit form that a matrix keeps from the checkpoint."""
        forms = {self.forms.get(f"{part.name}.weight") for part in matrix.parts}
        return forms.pop() if len(forms) == 1 and not matrix.recast else None

    @property
    def weight_count(self) -> int:
        return sum(matrix.rows * matrix.inputs for matrix in self.all(Matrix) if not matrix.tied_to)


def _walk(part: object) -> Iterator[object]:
    if is_dataclass(part):
        yield part
        for each in fields(part):
            if each.name not in ("order", "parts"):  # They are long, and hold nothing to find.
                yield from _walk(getattr(part, each.name))
    elif type(part) is tuple:
        for item in part:
            yield from _walk(item)
