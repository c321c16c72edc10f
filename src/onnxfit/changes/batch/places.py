"""Where in a tensor the samples lie, and the nodes that move them elsewhere.

A tensor's `sample` dims are those that it has for one sample. With a batch, one axis is that many times longer. The
samples need not be outermost on it: after a merge of [heads, batch, tokens], the heads come first.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnxfit.graph import dims as symbolic
from onnxfit.graph import values
from onnxfit.graph.dims import Dim, Dims
from onnxfit.ops import since
from onnxfit.rewrite import build
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.lengths import Lengths, Sources


class UnknownLengthError(Exception):
    """A length that has to be written cannot be computed from the shapes at hand."""


@dataclass(frozen=True)
class Place:
    """Along `axis`, the whole batch comes `outer` times over."""

    axis: int
    outer: Dim = 1

    def dims(self, sample: Dims, count: Dim) -> Dims:
        return tuple(dim * count if axis == self.axis else dim for axis, dim in enumerate(sample))

    def offset(self, sample: Dims) -> Dim:
        """How many times the batch comes, in the order of all the elements. A Reshape keeps this."""
        return symbolic.product(sample[: self.axis]) * self.outer

    def apart(self, sample: Dims, count: Dim) -> Dims:
        """The dims with the axis in three: before the batch, the batch, and after it."""
        inner = sample[self.axis] // self.outer
        return (*sample[: self.axis], self.outer, count, inner, *sample[self.axis + 1 :])


@dataclass(frozen=True)
class Batched:
    """A tensor that differs from sample to sample. A scalar is held as a vector, with `sample` (1,)."""

    value: ir.Value
    sample: Dims
    place: Place


def place_at(offset: Dim, sample: Dims, first_unit: int = 0) -> Place | None:
    """The place with this offset: an axis of its own if there is one, which is best sought from `first_unit` on."""
    starts = [symbolic.product(sample[:axis]) for axis in range(len(sample))]
    units = [axis for axis, start in enumerate(starts) if start == offset and sample[axis] == 1]
    if units:
        return Place(first_unit if first_unit in units else units[0])
    for axis in reversed(range(len(sample))):
        outer = symbolic.quotient(offset, starts[axis])
        if outer is not None and symbolic.quotient(sample[axis], outer) is not None:
            return Place(axis, outer)
    return None


class Mover:
    """Writes at the editor's cursor, which has to move forward only."""

    def __init__(self, editor: Editor, count: Dim) -> None:
        self.editor = editor
        self.count = count
        self.lengths = Lengths(editor, Sources(editor.model.graph.inputs, editor.opset))

    def vector(self, lengths: Sequence[Dim]) -> ir.Value:
        if not all(map(self.lengths.sources.give, lengths)):
            raise UnknownLengthError
        return self.lengths.vector(lengths)

    def target(self, x: ir.Value, after: Dims) -> ir.Value:
        """The second input of a Reshape."""
        operand = build.reshape_operand(values.dims(x), after)
        return self.vector(after) if operand is None else self.editor.integers(operand)

    def reshape(self, x: ir.Value, after: Dims) -> ir.Value:
        if values.dims(x) == after:
            return x
        result = self.editor.op("Reshape", x, self.target(x, after))
        values.record(result, after)
        return result

    def moved(self, tensor: Batched, sample: Dims, place: Place) -> ir.Value:
        """With each sample reshaped to `sample`, and the batch at `place`."""
        now = tensor.place.offset(tensor.sample)
        wanted = place.offset(sample)
        x = tensor.value
        if now != wanted:
            total = symbolic.product(sample)
            x = self.reshape(x, (now, self.count, total // now))
            if now != 1:
                x = self.editor.op("Transpose", x, perm=(1, 0, 2))
            if wanted != 1:
                x = self.reshape(x, (self.count, wanted, total // wanted))
                x = self.editor.op("Transpose", x, perm=(1, 0, 2))
        return self.reshape(x, place.dims(sample, self.count))

    def repeated(self, x: ir.Value, sample: Dims, place: Place) -> ir.Value:
        """A tensor that all samples share, once for each."""
        if sample[place.axis] == 1:
            return self._expanded(x, place.dims(sample, self.count), [place.axis])
        apart = self.reshape(x, place.apart(sample, 1))
        every = self._expanded(apart, place.apart(sample, self.count), [place.axis + 1])
        return self.reshape(every, place.dims(sample, self.count))

    def stretched(self, x: ir.Value, sample: Dims, place: Place, length: Dim) -> ir.Value:
        """`x` has the batch alone on the place's axis. The result has each sample broadcast to `length` there."""
        long = tuple(length if axis == place.axis else dim for axis, dim in enumerate(sample))
        apart = self.reshape(x, Place(place.axis).apart(sample, self.count))
        every = self._expanded(apart, place.apart(long, self.count), [place.axis, place.axis + 2])
        return self.reshape(every, place.dims(long, self.count))

    def _expanded(self, x: ir.Value, after: Dims, axes: Sequence[int]) -> ir.Value:
        """`x` has length 1 on these axes."""
        op = "Expand" if self.editor.opset >= since.EXPAND else "Tile"
        if op == "Tile":  # it does not add axes
            x = self.reshape(x, tuple(1 if axis in axes else dim for axis, dim in enumerate(after)))
        result = self.editor.op(op, x, self.vector([dim if axis in axes else 1 for axis, dim in enumerate(after)]))
        values.record(result, after)
        return result
