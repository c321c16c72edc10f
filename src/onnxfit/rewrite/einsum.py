"""Writes an Einsum as MatMuls, with the Transposes and Reshapes that bring its operands into place."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnxfit.graph import dims as symbolic
from onnxfit.graph import nodes, values
from onnxfit.graph.dims import Dim, Dims
from onnxfit.ops import maps
from onnxfit.ops.index_map import Label
from onnxfit.rewrite import build
from onnxfit.rewrite.terms import Term


class _Tensor(NamedTuple):
    term: Term
    labels: list[Label]

    def lengths(self, labels: Sequence[Label]) -> Dims:
        """1 for a label that the tensor does not have."""
        own = dict(zip(self.labels, values.known_dims(self.term.value)))
        return tuple(own.get(label, 1) for label in labels)

    def arranged(self, labels: Sequence[Label]) -> Term:
        """With its axes in this order, and one of length 1 for each label that it does not have."""
        turned = self.term.transpose([self.labels.index(label) for label in labels if label in self.labels])
        return turned.unsqueeze([axis for axis, label in enumerate(labels) if label not in self.labels])

    def summed_to(self, kept: Collection[Label]) -> _Tensor:
        axes = [axis for axis, label in enumerate(self.labels) if label not in kept]
        term = self.term.reduce("ReduceSum", axes, keepdims=0) if axes else self.term
        return _Tensor(term, [label for label in self.labels if label in kept])


def is_products(node: ir.Node) -> bool:
    """Whether the ranks are known, and no operand repeats a label, which would take a diagonal."""
    described = maps.index_map(node)
    return described is not None and all(len(set(labels)) == len(labels) for labels in described.inputs.values())


def as_matmuls(x: Term, node: ir.Node) -> Term:
    """The operands are multiplied from left to right. The caller has checked `is_products`."""
    described = maps.index_map(node)
    assert described is not None
    (wanted,) = described.outputs
    result, *rest = (_Tensor(x.like(v), list(described.inputs[i])) for i, v in enumerate(nodes.present(node)))
    while rest:
        other, *rest = rest
        result = _product(result, other, [*wanted, *(label for later in rest for label in later.labels)])
    return result.summed_to(wanted).arranged(wanted)


def _product(a: _Tensor, b: _Tensor, kept: Sequence[Label]) -> _Tensor:
    """The product of two tensors, summed over the labels that are not kept."""
    shared = [label for label in a.labels if label in b.labels]
    # A MatMul does not broadcast the axis that it sums over. Where one side has length 1, the other is summed alone.
    depth = [n for n, *two in zip(shared, a.lengths(shared), b.lengths(shared)) if n not in kept and 1 not in two]
    a, b = (tensor.summed_to([*kept, *depth]) for tensor in (a, b))
    batch = [label for label in shared if label in kept]
    rows = [label for label in a.labels if label not in shared]
    columns = [label for label in b.labels if label not in shared]
    if not depth:
        labels = sorted([*batch, *rows, *columns], key=kept.index)
        return _Tensor(a.arranged(labels) * b.arranged(labels), labels)
    if rows and columns and kept.index(columns[0]) < kept.index(rows[0]):  # spares a Transpose of the result
        return _product(b, a, kept)
    if not batch and len(depth) == 1 and len(columns) <= 1:
        return _Tensor(a.arranged([*rows, *depth]) @ b.arranged([*depth, *columns]), [*rows, *columns])
    return _merged(a, b, batch, rows, depth, columns) or _broadcast(a, b, batch, rows, depth, columns).summed_to(kept)


def _merged(
    a: _Tensor, b: _Tensor, batch: list[Label], rows: list[Label], depth: list[Label], columns: list[Label]
) -> _Tensor | None:
    """One matrix product for each batch, if Reshapes by constants can merge the other axes and part them again."""

    def matrices(tensor: _Tensor, *groups: list[Label]) -> tuple[Dim, ...]:
        return (*tensor.lengths(batch), *(symbolic.product(tensor.lengths(group)) for group in groups))

    left, right = [*batch, *rows, *depth], [*batch, *depth, *columns]
    left_shape, right_shape = matrices(a, rows, depth), matrices(b, depth, columns)
    if not (build.can_reshape(a.lengths(left), left_shape) and build.can_reshape(b.lengths(right), right_shape)):
        return None
    parted = (*a.lengths(rows), *b.lengths(columns))
    if not build.can_reshape((*a.lengths(batch), left_shape[-2], right_shape[-1]), (*a.lengths(batch), *parted)):
        return None

    def flattened(tensor: _Tensor, labels: list[Label], shape: Dims) -> Term:
        return tensor.term.transpose([tensor.labels.index(label) for label in labels]).reshape(shape)

    product = flattened(a, left, left_shape) @ flattened(b, right, right_shape)
    return _Tensor(product.reshape((*values.known_dims(product.value)[:-2], *parted)), [*batch, *rows, *columns])


def _broadcast(
    a: _Tensor, b: _Tensor, batch: list[Label], rows: list[Label], depth: list[Label], columns: list[Label]
) -> _Tensor:
    """One label of each kind makes the matrices, and the others broadcast. It needs no lengths at all."""
    row, column = (rows or ["no row"])[-1], (columns or ["no column"])[-1]
    outer = [*batch, *rows[:-1], *columns[:-1], *depth[:-1]]
    product = a.arranged([*outer, row, depth[-1]]) @ b.arranged([*outer, depth[-1], column])
    return _Tensor(product, [*outer, row, column])
