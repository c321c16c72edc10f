"""One node at the new size, beside the same node at the old."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from onnxfit.changes.refusals import RefusedError
from onnxfit.changes.sizes import parts
from onnxfit.changes.sizes.parts import Parts, Precedents
from onnxfit.graph import nodes, values
from onnxfit.graph.dims import Dim, Dims
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.lengths import Lengths
from onnxfit.rewrite.terms import Term
from onnxfit.shapes import rules


class Resizing(NamedTuple):
    """The lengths of one axis at the two sizes."""

    old: int
    new: Dim


@dataclass
class Step:
    """`twin` is the node at the old size. `varying` has the values there that depend on an input's contents.

    `axes` are those of the first input. `assume` records what had to be guessed.
    """

    editor: Editor
    node: ir.Node
    twin: ir.Node
    axes: Sequence[Parts]
    varying: Container[ir.Value]
    precedents: Precedents
    writer: Lengths
    assume: Callable[[str], None]

    def dims(self, value: ir.Value | None) -> Dims:
        if (known := values.dims(value)) is None:
            raise RefusedError(self.node, "has a shape that is not known")
        return known

    def lengths(self, axis: int) -> Resizing | None:
        """The old and the new length of the first input, if the old one is fixed and they differ."""
        old = self.dims(self.twin.inputs[0])[axis]
        new = self.dims(self.node.inputs[0])[axis]
        return Resizing(old, new) if isinstance(old, int) and old != new else None

    def precedent(self, axis: int, old: Dim) -> Dim | None:
        return self.precedents.new_length(old, parts.origin_of(self.axes[axis]))

    def is_computed(self, index: int) -> bool:
        """Whether the model works the operand out from a shape that has changed."""
        return listed(self.node, index) != listed(self.twin, index)

    def vector(self, lengths: Sequence[Dim]) -> ir.Value:
        if not all(map(self.writer.sources.give, lengths)):
            raise RefusedError(self.node, "needs a length that cannot be computed from the inputs' shapes")
        return self.writer.vector(lengths)

    def set_list(self, name: str, index: int | None, numbers: Sequence[Dim]) -> None:
        """Sets a parameter that is the attribute `name` or the input `index`."""
        fixed = [number for number in numbers if isinstance(number, int)]
        if index is None or name in self.node.attributes:
            if len(fixed) < len(numbers):
                raise RefusedError(self.node, f"holds the size in its attribute '{name}', which cannot be dynamic")
            self.editor.set_attributes(self.node, **{name: fixed})
            return
        old = nodes.required(self.node, index)
        if len(fixed) == len(numbers):
            self.editor.set_input(self.node, index, self.editor.constant_like(old, fixed))
        else:
            computed = Term(self.editor, self.vector(numbers)).cast(values.dtype(old) or ir.DataType.INT64)
            self.editor.set_input(self.node, index, computed.value)


def listed(node: ir.Node, index: int) -> list[Dim | None] | None:
    """The elements of an operand that lists lengths."""
    return rules.shape_operand(nodes.operand(node, index))
