"""The Loop that carries the overlap of its bands.

Every step computes only new rows. Each tensor trails the input by a fixed lag and keeps its last rows as loop
state. Rows outside the image are computed too, and replaced by zeros or by the edge where a layer reads them.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass

import onnx_ir as ir

from onnxfit.graph import dims as symbolic
from onnxfit.graph import nodes, values
from onnxfit.graph.dims import Dim
from onnxfit.ops.reach import POINTWISE, Border
from onnxfit.qdq import quantization
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.lengths import Sources
from onnxfit.splitting import bands
from onnxfit.splitting.bands import Exactly
from onnxfit.splitting.loops import BandLoop, Join, Piece
from onnxfit.splitting.regions import Delays, Region
from onnxfit.splitting.rows import Layer


@dataclass(frozen=True)
class Streaming:
    """Each step computes `band` new strides of every tensor."""

    band: int
    join: Join


def can_write(region: Region, sources: Sources) -> bool:
    if region.delays is None or not region.delays.history or not bands.can_repad(region):
        return False
    if any(layer.reach.border is Border.ZERO and _stored_zero(layer) is None for layer in region.layers):
        return False
    shapes = {values.known_dims(value) for value in (*region.delays.history, *region.inputs, *region.outputs)}
    if not all(sources.give(length) for shape in shapes for length in shape):
        return False
    return region.has_fixed_rows or (
        _inputs_have_rows(region) and not any(_may_repeat_a_row(region, layer) for layer in region.layers)
    )


def _inputs_have_rows(region: Region) -> bool:
    """No row can be picked from an empty input. A convolution fails on one in any case."""
    convolved = {
        region.rows[layer.cut[0]].length
        for layer in region.layers
        if nodes.op(layer.unit.node) == "Conv" and layer.reach != POINTWISE
    }
    lengths = (region.rows[value].length for value in region.inputs)
    return all(length in convolved or symbolic.never_zero(length) for length in lengths)


def _may_repeat_a_row(region: Region, layer: Layer) -> bool:
    """An inner tensor that turned out to have one row would have to be repeated. An input's nearest row is picked."""
    if len(layer.cut) < 2 or nodes.op(layer.unit.node) == "Concat":
        return False
    written = region.rows[layer.unit.writes[0]].length
    return any(value not in region.inputs and region.rows[value].length != written for value in layer.cut.values())


def _stored_zero(layer: Layer) -> float | None:
    """The one stored number that means 0 to the layer, if there is one."""
    node = layer.unit.node
    group = layer.unit.group
    if group is not None:
        grid = quantization.grid(group.dq_at(0))
        return None if grid is None else grid.zero
    is_integer = values.dtype(node.inputs[0]) in quantization.NARROW and nodes.op(node) != "Pad"
    zero_point = nodes.operand(node, 2) if is_integer else None
    return 0 if zero_point is None else values.scalar(zero_point)


def _steps(region: Region, plan: Streaming, lengths: dict[ir.Value, Dim]) -> Dim:
    assert region.delays is not None
    each = (
        symbolic.ceiling_quotient(length + region.delays.lag[value], plan.band * region.per_stride[value])
        for value, length in lengths.items()
    )
    return symbolic.maximum(functools.reduce(symbolic.maximum, each), 1)


def write(editor: Editor, region: Region, plan: Streaming, anchor: ir.Node) -> list[ir.Value]:
    delays = region.delays
    assert delays is not None
    lengths = {value: region.rows[value].length for value in region.outputs}
    steps = _steps(region, plan, lengths)
    counted = (region.rows[value].length for value in (*region.inputs, *delays.history, *region.outputs))
    loop = BandLoop(editor, region, anchor, [steps, *(length - 1 for length in counted)])
    stream = _Stream(loop, plan, delays)
    for layer in region.layers:
        wanted = stream.fresh_rows(layer.unit.writes[0])
        given = layer.reach.rows_read(wanted)
        cut = {index: stream.read(value, given, layer) for index, value in layer.cut.items()}
        stream.fresh.update(zip(layer.unit.writes, loop.writer.write_exactly(layer, cut, Exactly(given, wanted))))

    pieces = {}
    for value, length in lengths.items():
        lag = delays.lag[value]
        if plan.join is Join.STACK:
            pieces[value] = Piece(stream.fresh[value], lag, lag + length)
        else:
            first = stream.top(value) - lag  # the band's first row, in the image
            pieces[value] = Piece(stream.fresh[value], symbolic.maximum(-first, 0), symbolic.maximum(length - first, 0))
    return (
        loop.close_with_stacks(steps, pieces) if plan.join is Join.STACK else loop.close_with_sequences(steps, pieces)
    )


class _Stream:
    """Row numbers here count from the band's first stride."""

    def __init__(self, loop: BandLoop, plan: Streaming, delays: Delays) -> None:
        self._loop = loop
        self._plan = plan
        self._delays = delays
        self._region = loop.region
        self.fresh: dict[ir.Value, ir.Value] = {}
        self._extended: dict[tuple[ir.Value, float], ir.Value] = {}
        self._read: dict[tuple[ir.Value, range, Border, float], ir.Value] = {}

    def top(self, value: ir.Value) -> Dim:
        """The row of the image that row 0 is in this step."""
        return self._loop.step * (self._plan.band * self._region.per_stride[value])

    def fresh_rows(self, value: ir.Value) -> range:
        lag = self._delays.lag[value]
        return range(-lag, self._plan.band * self._region.per_stride[value] - lag)

    def read(self, value: ir.Value, rows: range, layer: Layer) -> ir.Value:
        border = layer.reach.border
        zero = _stored_zero(layer) if border is Border.ZERO else 0
        assert zero is not None
        key = value, rows, border, zero
        if key not in self._read:
            self._read[key] = self._fetch(*key)
        return self._read[key]

    def _fetch(self, value: ir.Value, rows: range, border: Border, zero: float) -> ir.Value:
        loop = self._loop
        editor = loop.editor
        length = self._region.rows[value].length
        fresh = self.fresh_rows(value)
        if value in self._region.inputs and border is not Border.ZERO:
            in_image = loop.positions(self.top(value) + rows.start, len(rows))
            return loop.pick(value, value, loop.clamped(in_image, length))
        if border is Border.UNREAD and rows.start >= fresh.start:
            return loop.writer.crop(value, self.fresh[value], fresh, rows)
        extended = self._with_history(value, zero)
        held = range(fresh.start - self._delays.history[value] - 1, fresh.stop)
        if border is Border.UNREAD:
            return loop.writer.crop(value, extended, held, rows)
        in_image = loop.positions(self.top(value) + rows.start, len(rows))
        shift = editor.op("Sub", loop.clamped(in_image, length), in_image)
        if border is Border.ZERO:  # a row outside the image is sent to row 0
            shift = editor.op("Mul", editor.op("Abs", shift), loop.lengths.write(-len(held)))
        positions = editor.op("Add", shift, loop.positions(rows.start - held.start, len(rows)))
        return loop.pick(extended, value, loop.clamped(positions, len(held)))

    def _with_history(self, value: ir.Value, zero: float) -> ir.Value:
        """One row of zeros, the rows kept from earlier steps, and the fresh rows."""
        if (value, zero) in self._extended:
            return self._extended[value, zero]
        loop = self._loop
        editor = loop.editor
        axis = self._region.rows[value].axis
        kept = self._delays.history[value]
        fresh = self.fresh_rows(value)
        if value not in self.fresh:
            self.fresh[value] = self._fetch(value, fresh, Border.UNREAD, 0)
        shape = values.known_dims(value)
        state = loop.carry_filled(value, (*shape[:axis], 1 + kept, *shape[axis + 1 :]), zero)
        extended = editor.op("Concat", state, self.fresh[value], axis=axis)
        following = editor.integers([0, *range(1 + len(fresh), 1 + len(fresh) + kept)])
        editor.add_output(loop.body, editor.op("Gather", extended, following, axis=axis))
        self._extended[value, zero] = extended
        return extended
