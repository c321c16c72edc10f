"""Writes a region as one Loop over bands, in which every step has the same shapes.

Rows are picked by Gather, at positions computed in float32, since that works at every opset and
on integer tensors alike. The graph is the same size for any number of bands.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxfit.graph import nodes, tags, values
from onnxfit.ops.parameters import Span
from onnxfit.ops.reach import Border
from onnxfit.qdq import quantization
from onnxfit.rewrite import bodies, build
from onnxfit.rewrite.editor import Editor
from onnxfit.splitting.bands import BandWriter
from onnxfit.splitting.regions import Region, Sliding, Streaming
from onnxfit.splitting.rows import Layer


class _Body:
    """The Loop under construction. `top` is the first stride of the present band."""

    def __init__(self, editor: Editor, region: Region, anchor: ir.Node, plan: Sliding | Streaming) -> None:
        self.editor, self.region, self.plan, self._anchor = editor, region, plan, anchor
        self.graph = bodies.new_loop_body(editor, "bands")
        self.writer = BandWriter(editor, region, own_weights=True)
        self._initial: list[ir.Value] = []
        step = self.inside().op("Cast", self.graph.inputs[0], to=int(ir.DataType.FLOAT))
        self.top = editor.op("Mul", step, self.number(plan.band))

    def inside(self) -> Editor:
        return self.editor.at_end(self.graph)

    def outside(self) -> Editor:
        return self.editor.before(self._anchor)

    def carried(self, initial: ir.Value) -> ir.Value:
        """The caller appends the next value to the body's outputs."""
        self._initial.append(initial)
        known = values.dims(initial) or ()
        shape = ir.Shape([dim if isinstance(dim, int) else None for dim in known])
        value = ir.Value(name=self.editor.names.fresh("carried"), type=initial.type, shape=shape)
        values.record(value, known)
        self.graph.inputs.append(value)
        return value

    def number(self, data: float | Sequence[float]) -> ir.Value:
        return self.editor.constant(data, np.float32)

    def positions(self, strides: ir.Value, per_stride: int, rows: range) -> ir.Value:
        scaled = strides if per_stride == 1 else self.editor.op("Mul", strides, self.number(per_stride))
        return self.editor.op("Add", scaled, self.number(rows))

    def pick(self, source: ir.Value, like: ir.Value, positions: ir.Value, count: int) -> ir.Value:
        """Positions past either end of the `count` rows take the nearest row."""
        indices = self.editor.op("Cast", build.clip(self.editor, positions, 0, count - 1), to=int(ir.DataType.INT64))
        return self.editor.op("Gather", source, indices, axis=self.region.rows[like].axis)

    def close(self, bands: Sequence[ir.Value], skipped: Sequence[int]) -> list[ir.Value]:
        """Stacks the bands of each output, and drops the rows before and after the image."""
        for band in bands:
            self.graph.outputs.append(self.inside().op("Identity", band) if band.is_graph_output() else band)
        editor, steps = self.outside(), self.plan.steps
        stacks = bodies.new_loop(editor, self.graph, steps, self._initial, tags.BANDS)
        joined = []
        for value, stack, skip in zip(self.region.outputs, stacks, skipped):
            rows, shape = self.region.rows[value], list(values.dims(value) or ())
            shape[rows.axis] = total = steps * self.plan.band * self.region.per_stride[value]
            if any(dim != 1 for dim in shape[: rows.axis]):
                stack = build.transpose(
                    editor, stack, [*range(1, rows.axis + 1), 0, *range(rows.axis + 1, len(shape) + 1)]
                )
            # The batch is left for the runtime to work out: see `declare.after_bands` on why that saves memory.
            whole = editor.op("Reshape", stack, editor.integers([-1, *(d for d in shape[1:] if isinstance(d, int))]))
            joined.append(
                build.slice_(editor, whole, {rows.axis: Span(skip, skip + rows.count)} if total > rows.count else {})
            )
        return joined


def write_sliding(editor: Editor, region: Region, plan: Sliding, anchor: ir.Node) -> list[ir.Value]:
    """Recomputes the overlap."""
    body = _Body(editor, region, anchor, plan)
    start = build.clip(editor, editor.op("Sub", body.top, body.number(plan.halo)), 0, plan.removed)

    def height(value: ir.Value) -> int:
        return region.rows[value].count - plan.removed * region.per_stride[value]

    held = {}
    for value in region.inputs:
        positions = body.positions(start, region.per_stride[value], range(height(value)))
        held[value] = body.pick(value, value, positions, region.rows[value].count)
    for layer in region.layers:
        held.update(zip(layer.unit.writes, body.writer.write(layer, {i: held[v] for i, v in layer.cut.items()})))
    offset, bands = editor.op("Sub", body.top, start), []
    for value in region.outputs:
        per_stride = region.per_stride[value]
        positions = body.positions(offset, per_stride, range(plan.band * per_stride))
        bands.append(body.pick(held[value], value, positions, height(value)))
    return body.close(bands, [0] * len(bands))


def write_streaming(editor: Editor, region: Region, plan: Streaming, anchor: ir.Node) -> list[ir.Value]:
    """Carries the overlap as loop state."""
    stream = _Stream(_Body(editor, region, anchor, plan), plan)
    for layer in region.layers:
        wanted = stream.fresh_rows(layer.unit.writes[0])
        given = layer.reach.rows_read(wanted)
        cut = {index: stream.read(value, given, layer) for index, value in layer.cut.items()}
        stream.fresh.update(zip(layer.unit.writes, stream.body.writer.write(layer, cut, (given, wanted))))
    return stream.body.close([stream.fresh[v] for v in region.outputs], [plan.lag[v] for v in region.outputs])


class _Stream:
    """Row numbers here count from the band's first stride."""

    def __init__(self, body: _Body, plan: Streaming) -> None:
        self.body, self._plan, self._region = body, plan, body.region
        self.fresh: dict[ir.Value, ir.Value] = {}
        self._extended: dict[tuple[ir.Value, float], ir.Value] = {}
        self._read: dict[tuple[ir.Value, range, Border, float], ir.Value] = {}

    def fresh_rows(self, value: ir.Value) -> range:
        lag = self._plan.lag[value]
        return range(-lag, self._plan.band * self._region.per_stride[value] - lag)

    def read(self, value: ir.Value, rows: range, layer: Layer) -> ir.Value:
        border = layer.reach.border
        key = value, rows, border, _zero(layer) if border is Border.ZERO else 0
        if key not in self._read:
            self._read[key] = self._fetch(*key)
        return self._read[key]

    def _fetch(self, value: ir.Value, rows: range, border: Border, zero: float) -> ir.Value:
        body, editor, count = self.body, self.body.editor, self._region.rows[value].count
        fresh, per_stride = self.fresh_rows(value), self._region.per_stride[value]
        if value in self._region.inputs and border is not Border.ZERO:
            return body.pick(value, value, body.positions(body.top, per_stride, rows), count)
        if border is Border.UNREAD and rows.start >= fresh.start:
            return body.writer.crop(value, self.fresh[value], fresh, rows)
        extended, held = (
            self._with_history(value, zero),
            range(fresh.start - self._plan.history[value] - 1, fresh.stop),
        )
        if border is Border.UNREAD:
            return body.writer.crop(value, extended, held, rows)
        absolute = body.positions(body.top, per_stride, rows)
        outside = editor.op("Sub", build.clip(editor, absolute, 0, count - 1), absolute)
        if border is Border.ZERO:  # a row outside the image is sent to row 0
            outside = editor.op("Mul", editor.op("Abs", outside), body.number(-len(held)))
        positions = editor.op("Add", outside, body.number(range(rows.start - held.start, rows.stop - held.start)))
        return body.pick(extended, value, positions, len(held))

    def _with_history(self, value: ir.Value, zero: float) -> ir.Value:
        """One row of zeros, the rows kept from earlier steps, and the fresh rows."""
        if (value, zero) in self._extended:
            return self._extended[value, zero]
        body, axis, kept = self.body, self._region.rows[value].axis, self._plan.history[value]
        fresh = self.fresh_rows(value)
        if value not in self.fresh:
            self.fresh[value] = self._fetch(value, fresh, Border.UNREAD, 0)
        state = body.carried(self._zeros(value, 1 + kept, zero))
        editor = body.inside()
        extended = self._extended[value, zero] = editor.op("Concat", state, self.fresh[value], axis=axis)
        following = editor.integers([0, *range(1 + len(fresh), 1 + len(fresh) + kept)])
        body.graph.outputs.append(editor.op("Gather", extended, following, axis=axis))
        return extended

    def _zeros(self, like: ir.Value, rows: int, zero: float) -> ir.Value:
        """Tiled at run time, so that it takes no room in the file."""
        editor, shape = self.body.outside(), list(values.dims(like) or ())
        shape[self._region.rows[like].axis] = rows
        repeats = editor.integers(dim for dim in shape if isinstance(dim, int))
        if not isinstance(shape[0], int):
            batched = next(v for v in self._region.inputs if values.static_shape(v) is None)
            repeats = editor.op(
                "Concat",
                editor.op("Gather", editor.op("Shape", batched), editor.integers([0])),
                repeats,
                axis=0,
            )
        return editor.op("Tile", editor.constant_like(like, np.full([1] * len(shape), zero)), repeats)


def _zero(layer: Layer) -> float:
    """The stored number that means 0 to the layer."""
    node, group = layer.unit.node, layer.unit.group
    if nodes.op(node) == "QLinearConv":
        return values.scalar(node.inputs[2]) or 0
    on = quantization.grid(group.dq_at(0)) if group else None
    return 0 if on is None else on.zero


def can_stream(region: Region) -> bool:
    """Zeros have to be one stored number, and a dynamic batch has to be one length throughout."""
    for layer in (layer for layer in region.layers if layer.reach.border is Border.ZERO):
        node, group = layer.unit.node, layer.unit.group
        if (group and quantization.grid(group.dq_at(0)) is None) or (
            nodes.op(node) == "QLinearConv" and values.scalar(node.inputs[2]) is None
        ):
            return False
    batches = {(values.dims(value) or (0,))[0] for value in region.per_stride if values.static_shape(value) is None}
    return not batches or (len(batches) == 1 and any(values.static_shape(value) is None for value in region.inputs))
