"""Writes one layer for one band of rows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import onnx_ir as ir

from onnxfit.graph import nodes, values
from onnxfit.ops import families, parameters, windows
from onnxfit.ops.parameters import Span
from onnxfit.ops.reach import POINTWISE
from onnxfit.qdq import quantization
from onnxfit.rewrite import build
from onnxfit.rewrite.editor import Editor
from onnxfit.splitting.regions import Region
from onnxfit.splitting.rows import SEEDS, Layer


class BandWriter:
    """With `own_weights`, the cursor's graph gets its own constants: a Loop's body runs much faster on those."""

    def __init__(self, editor: Editor, region: Region, own_weights: bool) -> None:
        self.editor, self.region, self._own_weights = editor, region, own_weights
        self._weights: dict[ir.Value, ir.Value] = {}

    def crop(self, like: ir.Value, band: ir.Value, held: range, wanted: range) -> ir.Value:
        """`band` holds rows `held` of the tensor `like`."""
        if held == wanted:
            return band
        span = Span(wanted.start - held.start, wanted.stop - held.start)
        return build.slice_(self.editor, band, {self.region.rows[like].axis: span})

    def write(
        self, layer: Layer, cut: Mapping[int, ir.Value], rows: tuple[range, range] | None = None
    ) -> list[ir.Value]:
        """The unit's outputs. `rows` are those given and those wanted; without it the op keeps its own padding."""
        unit, group = layer.unit, layer.unit.group
        inputs: list[ir.Value | None] = []
        for index, value in enumerate(unit.node.inputs):
            dq = group.dq_at(index) if group else None
            if dq is not None:
                inputs.append(self._copy(dq, cut.get(index) or self._whole(dq.inputs[0])))
            else:
                inputs.append(cut.get(index) or self._whole(value))
        written, held = self._op(layer, inputs, rows)
        results = dict(zip(unit.node.outputs, written))
        for member in (group.activation, *group.qs) if group else ():
            if member is not None:
                results[member.outputs[0]] = self._copy(member, results[nodes.required(member)])
        if rows is None or held is None:
            return [results[value] for value in unit.writes]
        return [self.crop(value, results[value], held, rows[1]) for value in unit.writes]

    def _copy(self, node: ir.Node, x: ir.Value | None) -> ir.Value:
        return self.editor.copy(node, [x, *map(self._whole, node.inputs[1:])]).outputs[0]

    def _whole(self, value: ir.Value | None) -> ir.Value | None:
        if value is None or not self._own_weights or not quantization.is_weight(value):
            return value
        if (dq := quantization.dq_of(value)) is not None:
            return self._copy(dq, self._whole(dq.inputs[0]))
        if value not in self._weights:
            assert value.const_value is not None
            self._weights[value] = self.editor.weight(value.const_value)
        return self._weights[value]

    def _op(
        self, layer: Layer, inputs: list[ir.Value | None], rows: tuple[range, range] | None
    ) -> tuple[Sequence[ir.Value], range | None]:
        """Also returns the rows that the outputs hold, where those may be more than are wanted."""
        editor, node, reach, x = self.editor, layer.unit.node, layer.reach, inputs[0]
        op, axis = nodes.op(node), self.region.rows[layer.unit.writes[0]].axis
        assert x is not None
        if op in families.RESHAPING:
            shape = list(values.dims(node.outputs[0]) or ())
            shape[axis] = (values.dims(x) or ())[self.region.rows[layer.cut[0]].axis]
            return [build.reshape(editor, x, shape)], None
        stride = reach.window.stride
        spread = range(rows[0].start * stride, rows[0].stop * stride) if rows and reach.upward else None
        if op in families.RESIZE:
            return [build.resize(editor, node, x, parameters.resize_scales(node) or [])], spread
        if rows is None or reach == POINTWISE or op not in (*SEEDS, "Pad"):
            return editor.copy(node, inputs).outputs, spread
        given, wanted = rows
        read = reach.rows_read(wanted)
        before, after = given.start - read.start, read.stop - given.stop
        if op == "Pad":
            widths = parameters.pad_widths(node) or []
            widths[axis] = before, after
            attributes = {name: attr for name, attr in node.attributes.items() if name != "pads"}
            return [build.pad(editor, x, widths, inputs[2] if len(inputs) > 2 else None, **attributes)], None
        resolved, changed = windows.windows(node) or [], {}
        if op == "ConvTranspose":
            first = given.start * stride - reach.window.pad_before
            before, after = (
                wanted.start - first,
                first + (len(given) - 1) * stride + reach.window.size - wanted.stop,
            )
            extras = list(nodes.attribute(node, "output_padding") or [0] * len(resolved))
            extras[axis - 2], after = max(-after, 0), max(after, 0)
            changed["output_padding"] = extras
        elif op in families.POOL:
            after = min(after, reach.window.pad_after)  # the rest is what ceil_mode lets a window overhang
        resolved[axis - 2] = replace(reach.window, pad_before=before, pad_after=after)
        return editor.copy(node, inputs, pads=windows.pads_attribute(resolved), auto_pad=None, **changed).outputs, None
