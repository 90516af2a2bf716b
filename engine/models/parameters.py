"""A spec's weights on the device. Every matrix is made in `_new_linear`, and filled in `_load_matrix`."""

import math
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from logitd.engine.backends.base import Backend
from logitd.engine.backends.layers import Linear, Norm, Router
from logitd.engine.backends.quantization import Form, Rows, as_floats
from logitd.engine.models.checkpoint import read_rows
from logitd.engine.models.spec import Matrix, NormSpec, Order, Routing, Spec, Vector


class Parameters:
    def __init__(self, spec: Spec, backend: Backend) -> None:
        """Allocate them, to be filled by `load`."""
        self._backend = backend
        self.shapes: dict[str, tuple[int, ...]] = {}  # Of the tensors that `load` reads, in that order.
        self.vectors = {
            vector: backend.empty(math.prod(vector.shape) if vector.order is None else len(vector.order))
            for vector in spec.all(Vector)
        }
        self.linears: dict[Matrix, Linear] = {}
        # The largest tensors are read first, while the rest of the model takes no memory yet.
        for matrix in sorted(spec.all(Matrix), key=lambda matrix: (bool(matrix.tied_to), -matrix.rows * matrix.inputs)):
            self.linears[matrix] = self._new_linear(matrix, spec.form(matrix))
            for part in () if matrix.tied_to else matrix.parts:
                self.shapes[f"{part.name}.weight"] = (part.outputs, part.inputs)[:: -1 if part.transposed else 1]
            for part in matrix.parts if matrix.bias else ():
                self.shapes[f"{part.name}.bias"] = (part.outputs,)
        self.shapes |= {vector.name: vector.shape for vector in self.vectors if vector.name}
        self.norms = {
            norm: Norm(norm.width, norm.eps, self.vectors[norm.weight], self.optional(norm.bias), norm.centered)
            for norm in spec.all(NormSpec)
        }
        self.routers = {routing: self._router(routing) for routing in spec.all(Routing)}

    def optional(self, vector: Vector | None) -> Tensor | None:
        return None if vector is None else self.vectors[vector]

    def load(self, weights: Mapping[str, Rows]) -> None:
        """Replace weights in place, from a mapping that holds all of `shapes` or some."""
        for matrix, linear in self.linears.items():
            if not matrix.tied_to:
                self._load_matrix(matrix, linear, weights)
            if linear.bias is not None:
                for part, bias in zip(matrix.parts, linear.bias.split([p.rows for p in matrix.parts]), strict=True):
                    if (name := f"{part.name}.bias") in weights:
                        bias.copy_(_in_order(as_floats(weights[name]), part.order))
        for vector, values in self.vectors.items():
            if vector.name and vector.name not in weights:
                continue
            if vector.name:
                values.copy_(_in_order(as_floats(weights[vector.name]).flatten(), vector.order))
            else:
                values.zero_()
            if vector.plus:
                values += vector.plus

    def _new_linear(self, matrix: Matrix, form: Form | None) -> Linear:
        if matrix.tied_to:
            bias = self._backend.empty(matrix.outputs) if matrix.bias else None
            linear = replace(self.linears[matrix.tied_to], bias=bias)
        else:
            kind = {"bias": matrix.bias, "gated": matrix.gated}
            linear = self._backend.new_linear(matrix.outputs, matrix.inputs, count=matrix.count, form=form, **kind)
        whole_outputs = 0 if matrix.is_stack else matrix.split_from or matrix.outputs
        return replace(linear, activation=matrix.activation, scale=matrix.scale, whole_outputs=whole_outputs)

    def _load_matrix(self, matrix: Matrix, linear: Linear, weights: Mapping[str, Rows]) -> None:
        """A part is some rows of one member of the stack, or all rows of several."""
        first, height = 0, matrix.rows // matrix.count
        for part in matrix.parts:
            name = f"{part.name}.weight"
            if name not in weights:
                first += part.rows
                continue
            if part.transposed:
                rows: Rows = _in_order(as_floats(weights[name]).t(), part.order)
            elif part.rows:
                rows = read_rows(weights, name, part.order)
            else:
                continue  # All of it belongs to other processes.
            if matrix.recast:
                rows = torch.cat([matrix.recast.function(member) for member in as_floats(rows).chunk(matrix.count)])
            for start in range(0, len(rows), height):
                piece = rows[start : start + height]
                self._backend.load_rows(linear.member(first // height), first % height, piece)
                first += len(piece)

    def _router(self, routing: Routing) -> Router:
        return Router(
            sigmoid=routing.sigmoid,
            bias=self.optional(routing.bias),
            groups=routing.groups,
            kept_groups=routing.kept_groups,
            least_total=routing.least_total,
            scale=routing.scale,
            expert_scales=self.optional(routing.expert_scales),
        )


def _in_order(tensor: Tensor, order: Order) -> Tensor:
    return tensor if order is None else tensor[list(order)]
