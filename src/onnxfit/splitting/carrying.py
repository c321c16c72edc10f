"""The Loop that carries the overlap of its bands.

Every step computes only new rows. Each tensor trails the input by a fixed lag and keeps its last rows as loop
state. Rows outside the image are computed too, and replaced by zeros or by the edge where a layer reads them.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from onnxfit.graph import dims as symbolic
from onnxfit.graph import nodes, values
from onnxfit.graph.dims import Dim
from onnxfit.ops.parameters import Span
from onnxfit.ops.reach import POINTWISE, Border
from onnxfit.qdq import quantization
from onnxfit.rewrite import build
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.lengths import Sources
from onnxfit.splitting import bands
from onnxfit.splitting.bands import Exactly
from onnxfit.splitting.loops import BandLoop, Join, Piece
from onnxfit.splitting.regions import Delays, Region
from onnxfit.splitting.rows import Layer


@dataclass(frozen=True)
class Carrying:
    """Each step computes `band` new strides of every tensor."""

    band: int
    join: Join


def can_write(region: Region, sources: Sources) -> bool:
    if region.delays is None or not region.delays.history or not bands.can_repad(region):
        return False
    if any(layer.needs_several_rows for layer in region.layers):  # only a sliding window takes a short image whole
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


def _steps(region: Region, plan: Carrying, lengths: dict[ir.Value, Dim]) -> Dim:
    assert region.delays is not None
    each = (
        symbolic.ceiling_quotient(length + region.delays.lag[value], plan.band * region.per_stride[value])
        for value, length in lengths.items()
    )
    return symbolic.maximum(functools.reduce(symbolic.maximum, each), 1)


def write(
    editor: Editor, region: Region, plan: Carrying, anchor: ir.Node, shared: Container[ir.Value] = ()
) -> list[ir.Value]:
    delays = region.delays
    assert delays is not None
    lengths = {value: region.rows[value].length for value in region.outputs}
    steps = _steps(region, plan, lengths)
    counted = (region.rows[value].length for value in (*region.inputs, *delays.history, *region.outputs))
    loop = BandLoop(editor, region, anchor, [steps, *(length - 1 for length in counted)], shared)
    carried = _CarriedRows(loop, plan, delays)
    for layer in region.layers:
        wanted = carried.fresh_rows(layer.unit.writes[0])
        given = layer.reach.rows_read(wanted)
        cut = {index: carried.read(value, given, layer) for index, value in layer.cut.items()}
        carried.fresh.update(zip(layer.unit.writes, loop.writer.write_exactly(layer, cut, Exactly(given, wanted))))

    pieces = {}
    for value, length in lengths.items():
        lag = delays.lag[value]
        if plan.join is Join.STACK:
            pieces[value] = Piece(carried.fresh[value], lag, lag + length)
        else:
            first = carried.top(value) - lag  # the band's first row, in the image
            pieces[value] = Piece(
                carried.fresh[value], symbolic.maximum(-first, 0), symbolic.maximum(length - first, 0)
            )
    return (
        loop.close_with_stacks(steps, pieces) if plan.join is Join.STACK else loop.close_with_sequences(steps, pieces)
    )


class _Outside(NamedTuple):
    """What the rows outside the image hold. `zero` is the stored number for Border.ZERO."""

    border: Border
    zero: float


class _CarriedRows:
    """Row numbers here count from the band's first stride."""

    def __init__(self, loop: BandLoop, plan: Carrying, delays: Delays) -> None:
        self._loop = loop
        self._plan = plan
        self._delays = delays
        self._region = loop.region
        self.fresh: dict[ir.Value, ir.Value] = {}
        self._extended: dict[ir.Value, dict[_Outside, ir.Value]] = defaultdict(dict)

    def top(self, value: ir.Value) -> Dim:
        """The row of the image that row 0 is in this step."""
        return self._loop.step * (self._plan.band * self._region.per_stride[value])

    def fresh_rows(self, value: ir.Value) -> range:
        lag = self._delays.lag[value]
        return range(-lag, self._plan.band * self._region.per_stride[value] - lag)

    def read(self, value: ir.Value, rows: range, layer: Layer) -> ir.Value:
        loop = self._loop
        border = layer.reach.border
        fresh = self.fresh_rows(value)
        if value in self._region.inputs and border is not Border.ZERO:
            return self._from_input(value, rows)
        if border is Border.UNREAD and rows.start >= fresh.start:
            return loop.writer.crop(value, self.fresh[value], fresh, rows)
        zero = _stored_zero(layer) if border is Border.ZERO else 0
        assert zero is not None
        extended = self._extended[value]
        outside = next(iter(extended)) if border is Border.UNREAD and extended else _Outside(border, zero)
        if outside not in extended:
            extended[outside] = self._with_history(value, outside)
        return loop.writer.crop(value, extended[outside], self._held_rows(value), rows)

    def _held_rows(self, value: ir.Value) -> range:
        fresh = self.fresh_rows(value)
        return range(fresh.start - self._delays.history[value], fresh.stop)

    def _from_input(self, value: ir.Value, rows: range) -> ir.Value:
        loop = self._loop
        in_image = loop.positions(self.top(value) + rows.start, len(rows))
        return loop.pick(value, value, loop.clamped(in_image, self._region.rows[value].length))

    def _with_history(self, value: ir.Value, outside: _Outside) -> ir.Value:
        """The rows kept from earlier steps, and the fresh rows."""
        loop = self._loop
        editor = loop.editor
        axis = self._region.rows[value].axis
        kept = self._delays.history[value]
        held = self._held_rows(value)
        if value not in self.fresh:
            self.fresh[value] = self._from_input(value, self.fresh_rows(value))
        shape = list(values.known_dims(value))
        parts = [self.fresh[value]]
        if kept:
            shape[axis] = kept
            parts.insert(0, loop.carry_filled(value, tuple(shape), outside.zero))
        if outside.border is Border.UNREAD:
            extended = build.concat(editor, parts, axis)
        else:
            shape[axis] = 1
            spare = [loop.filled(value, tuple(shape), outside.zero)] if outside.border is Border.ZERO else []
            extended = self._with_outside_replaced(value, parts, spare)
        if kept:
            editor.add_output(loop.body, build.slice_(editor, extended, {axis: Span(len(held) - kept, len(held))}))
        return extended

    def _with_outside_replaced(self, value: ir.Value, parts: list[ir.Value], spare: list[ir.Value]) -> ir.Value:
        loop = self._loop
        editor = loop.editor
        if self._plan.join is Join.STACK:
            return self._picked_from_inside(value, parts, spare)
        # Only the steps at the image's two ends need the second copy, and the positions for it.
        held = self._held_rows(value)
        top = loop.lengths.write(self.top(value))
        starts_above = editor.op("Less", top, loop.lengths.write(-held.start))
        ends_below = editor.op("Greater", top, loop.lengths.write(self._region.rows[value].length - held.stop))
        at_an_end = editor.op("Or", starts_above, ends_below)
        then_branch = editor.new_graph("at_an_end")
        editor.add_output(then_branch, self._picked_from_inside(value, parts, spare))
        else_branch = editor.new_graph("inside")
        editor.add_output(else_branch, build.concat(editor, parts, self._region.rows[value].axis))
        return loop.inside().op("If", at_an_end, then_branch=then_branch, else_branch=else_branch)

    def _picked_from_inside(self, value: ir.Value, parts: list[ir.Value], spare: list[ir.Value]) -> ir.Value:
        """Rows outside the image take the spare row if there is one, and else the nearest inside.

        This may write into a branch, so it asks only for lengths that the Loop already has.
        """
        loop = self._loop
        editor = loop.editor
        length = self._region.rows[value].length
        held = self._held_rows(value)
        in_image = editor.op("Add", loop.positions(self.top(value), len(held)), loop.lengths.write(held.start))
        if spare:
            shift = editor.op("Mul", loop.distance_outside(in_image, length), loop.lengths.write(len(held)))
        else:
            shift = editor.op("Sub", loop.clamped(in_image, length), in_image)
        positions = loop.clamped(editor.op("Add", shift, loop.positions(0, len(held))), len(held) + len(spare))
        return loop.pick(build.concat(editor, parts + spare, self._region.rows[value].axis), value, positions)
