"""What both kinds of Loop over bands are made from: picking rows, carrying state, and joining the bands.

Every step has the same shapes, and the graph is the same size for any number of bands. Lengths and positions
are symbolic, so that they are constants for a fixed size and int64 arithmetic for a dynamic one.
"""

from __future__ import annotations

import enum
from collections.abc import Container, Iterable, Mapping
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxfit.graph import dims as symbolic
from onnxfit.graph import tags, values
from onnxfit.graph.dims import Dim, Dims
from onnxfit.ops.parameters import Span
from onnxfit.rewrite import bodies, build, lengths
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.lengths import Lengths
from onnxfit.shapes import sequences
from onnxfit.splitting import bands
from onnxfit.splitting.bands import BandWriter
from onnxfit.splitting.regions import Region

# The opsets that brought Range, and Loops that carry sequences.
DYNAMIC_OPSET = 11
SEQUENCE_OPSET = 13
# More positions than this are counted at run time, so that they take no room in the file.
_MOST_STORED_POSITIONS = 256


class Join(enum.Enum):
    """How the bands of an output are put together."""

    # ConcatFromSequence. Bands may differ in height, and the output is held twice.
    SEQUENCE = enum.auto()
    # A scan output, a Transpose and a Slice, for where there are no sequences. It is held about four times.
    STACK = enum.auto()


class Piece(NamedTuple):
    """Rows `start` to `stop` of `band` are the next rows of an output. Rows that it does not have are left out."""

    band: ir.Value
    start: Dim
    stop: Dim


class BandLoop:
    """A Loop under construction, before the node `anchor`. `invariants` are lengths to work out once, outside it."""

    def __init__(
        self, editor: Editor, region: Region, anchor: ir.Node, invariants: Iterable[Dim], shared: Container[ir.Value]
    ) -> None:
        self.editor = editor
        self.region = region
        self._anchor = anchor
        self._initial: list[ir.Value] = []
        sources = bands.length_sources(region, editor.model, editor.opset)
        self._outer = Lengths(self.outside(), sources)
        for length in invariants:
            if not isinstance(length, int):
                self._outer.write(length)
        self.body = bodies.new_loop_body(editor, "bands")
        self.lengths = Lengths(self.inside(), sources, self._outer)
        self.step = symbolic.unknown_dim(values.name(self.body.inputs[0]), 0, about=0)
        self.lengths.define(self.step, build.unsqueeze(editor, self.body.inputs[0], [0]))
        self.writer = BandWriter(editor, region, self.lengths, shared)

    def inside(self) -> Editor:
        return self.editor.at_end(self.body)

    def outside(self) -> Editor:
        return self.editor.before(self._anchor)

    def positions(self, start: Dim, count: Dim) -> ir.Value:
        editor = self.editor
        if isinstance(count, int) and (count <= _MOST_STORED_POSITIONS or editor.opset < DYNAMIC_OPSET):
            return editor.op("Add", self.lengths.write(start), editor.integers(range(count)))
        scalar = self.lengths.scalar
        return editor.op("Add", self.lengths.write(start), editor.op("Range", scalar(0), scalar(count), scalar(1)))

    def clamped(self, positions: ir.Value, count: Dim) -> ir.Value:
        """Positions past either end of `count` rows take the nearest row."""
        not_below = lengths.maximum(self.editor, positions, self.lengths.write(0))
        return lengths.minimum(self.editor, not_below, self.lengths.write(count - 1))

    def distance_outside(self, positions: ir.Value, count: Dim) -> ir.Value:
        """0 within `count` rows. A pool can leave none, and then there is no nearest row to measure from."""
        editor = self.editor
        zero = self.lengths.write(0)
        above = editor.op("Sub", zero, positions)
        below = editor.op("Sub", positions, self.lengths.write(count - 1))
        return lengths.maximum(editor, lengths.maximum(editor, above, below), zero)

    def pick(self, source: ir.Value, like: ir.Value, positions: ir.Value) -> ir.Value:
        """By Gather, which works at every opset and leaves the band's height known."""
        return self.editor.op("Gather", source, positions, axis=self.region.rows[like].axis)

    def filled(self, like: ir.Value, shape: Dims, fill: float) -> ir.Value:
        """Tiled before the Loop, at run time, so that it takes no room in the file."""
        editor = self.outside()
        single = editor.constant_like(like, np.full([1] * len(shape), fill))
        tiled = editor.op("Tile", single, self._outer.vector(shape))
        self.inside()
        return tiled

    def carry_filled(self, like: ir.Value, shape: Dims, fill: float) -> ir.Value:
        """State that starts as one number. The caller adds its next value to the body's outputs."""
        self._initial.append(self.filled(like, shape, fill))
        return self.editor.add_input(self.body, "carried", like.type, shape)

    def close_with_sequences(self, steps: Dim, pieces: Mapping[ir.Value, Piece]) -> list[ir.Value]:
        """`pieces` are by the region's output."""
        for value, piece in pieces.items():
            kind = values.dtype(value)
            assert kind is not None
            self._initial.append(self.outside().op("SequenceEmpty", dtype=int(kind)))
            editor = self.inside()
            so_far = editor.add_input(self.body, "bands", ir.SequenceType(ir.TensorType(kind)), None)
            bounds = map(self.lengths.write, (piece.start, piece.stop, self.region.rows[value].axis))
            editor.add_output(self.body, editor.op("SequenceInsert", so_far, editor.op("Slice", piece.band, *bounds)))
        joined = []
        for value, sequence in zip(pieces, self._finish(steps).carried[-len(pieces) :]):
            joined.append(self.editor.op("ConcatFromSequence", sequence, axis=self.region.rows[value].axis))
            sequences.promise(joined[-1], values.known_dims(value))
        return joined

    def close_with_stacks(self, steps: Dim, pieces: Mapping[ir.Value, Piece]) -> list[ir.Value]:
        """Here every band is taken whole, and a piece's rows are those that the output has of all the bands."""
        for piece in pieces.values():
            self.inside().add_output(self.body, piece.band)
        stacks = self._finish(steps).stacked
        return [self._unstacked(value, stack, steps, piece) for (value, piece), stack in zip(pieces.items(), stacks)]

    def _finish(self, steps: Dim) -> bodies.LoopResults:
        editor = self.outside()
        return bodies.loop(editor, self.body, self._outer.scalar(steps), self._initial, tags.BANDS)

    def _unstacked(self, like: ir.Value, stack: ir.Value, steps: Dim, piece: Piece) -> ir.Value:
        editor = self.editor
        axis = self.region.rows[like].axis
        shape = list(values.known_dims(like))
        shape[axis] = steps * values.known_dims(piece.band)[axis]
        if any(length != 1 for length in shape[:axis]):
            stack = build.transpose(editor, stack, [*range(1, axis + 1), 0, *range(axis + 1, len(shape) + 1)])
        if all(isinstance(length, int) for length in shape[1:]):
            shape[0] = -1  # see `declare.after_bands` on why the batch is left for the runtime to work out
        whole = editor.op("Reshape", stack, self._outer.vector(shape))
        if isinstance(piece.start, int) and isinstance(piece.stop, int):
            is_all = piece.stop - piece.start == steps * values.known_dims(piece.band)[axis]
            return whole if is_all else build.slice_(editor, whole, {axis: Span(piece.start, piece.stop)})
        return editor.op("Slice", whole, *map(self._outer.write, (piece.start, piece.stop, axis)))
