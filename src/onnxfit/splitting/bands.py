"""Writes one layer for one band of rows."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import onnx_ir as ir

from onnxfit.graph import dims as symbolic
from onnxfit.graph import nodes, values
from onnxfit.graph.dims import Dim
from onnxfit.ops import families, parameters, since, windows
from onnxfit.ops.parameters import Span
from onnxfit.ops.reach import POINTWISE
from onnxfit.qdq import quantization
from onnxfit.rewrite import build
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.lengths import Lengths, Sources
from onnxfit.splitting.locality import FILLS
from onnxfit.splitting.regions import Region
from onnxfit.splitting.rows import Layer


class Exactly(NamedTuple):
    """The rows that a layer is given and those that are wanted of it. Its padding is changed to match."""

    given: range
    wanted: range


def length_sources(region: Region, model: ir.Model, opset: int) -> Sources:
    """Those that are alive before the region in any case."""
    computed = (value for value in region.whole_reads if not values.is_constant(value))
    return Sources([*model.graph.inputs, *region.inputs, *computed], opset)


def is_writable(region: Region, sources: Sources, opset: int) -> bool:
    """Whether each op that is told its output's shape can be told a band's."""
    for node in (layer.unit.node for layer in region.layers):
        if not _states_its_shape(node):
            continue
        after = values.known_dims(node.outputs[0])
        if not all(map(sources.give, after)):
            return False
        if nodes.op(node) in families.RESHAPING and opset < since.ALLOW_ZERO:
            before = values.known_dims(nodes.required(node))
            # There, a 0 in the shape copies the input's length at the same position.
            if not all(symbolic.never_zero(d) or before[axis : axis + 1] == (d,) for axis, d in enumerate(after)):
                return False
    return True


def can_repad(region: Region) -> bool:
    """Whether the padding of every window is known, so that it can be changed along one axis."""
    windowed = (layer.unit.node for layer in region.layers if _has_window(layer))
    return all(windows.windows(node) is not None for node in windowed)


def _has_window(layer: Layer) -> bool:
    ops_that_only_scale = families.RESIZE | {"DepthToSpace", "SpaceToDepth", "Pad"}
    return layer.reach != POINTWISE and nodes.op(layer.unit.node) not in ops_that_only_scale


def _states_its_shape(node: ir.Node) -> bool:
    op = nodes.op(node)
    if op in families.RESIZE:
        return parameters.resizes_by_size(node) and not parameters.has_simple_scales(node)
    return op in FILLS or op == "Reshape" or (op == "Squeeze" and not parameters.listed(node, "axes", 1))


def _stated_shape(node: ir.Node) -> list[Dim]:
    """A -1 that stands for a ratio of lengths stays. If both are 0, only the runtime knows what it comes to."""
    shape = list(values.known_dims(node.outputs[0]))
    asked = values.contents(node.inputs[1]) if nodes.attribute(node, "allowzero") else None
    for axis, length in enumerate([] if asked is None else asked.tolist()):
        if length == -1 and symbolic.may_divide_by_zero(shape[axis]):
            shape[axis] = -1
    return shape


class BandWriter:
    """Writes at the editor's cursor. A Loop's body gets a copy of each weight, except the `shared` ones."""

    def __init__(self, editor: Editor, region: Region, lengths: Lengths, shared: Container[ir.Value] = ()) -> None:
        self.editor = editor
        self.region = region
        self._shared = shared
        self._lengths = lengths
        self._weights: dict[ir.Value, ir.Value] = {}

    def crop(self, like: ir.Value, band: ir.Value, held: range, wanted: range) -> ir.Value:
        """`band` holds rows `held` of the tensor `like`."""
        if held == wanted:
            return band
        span = Span(wanted.start - held.start, wanted.stop - held.start)
        return build.slice_(self.editor, band, {self.region.rows[like].axis: span})

    def write_unchanged(self, layer: Layer, cut: Mapping[int, ir.Value], height: Dim) -> list[ir.Value]:
        """The unit's outputs, which have `height` rows, with the op's own padding."""
        return self._grouped(layer, self._copied(layer, self._inputs(layer, cut), height))

    def write_exactly(self, layer: Layer, cut: Mapping[int, ir.Value], rows: Exactly) -> list[ir.Value]:
        """The wanted rows of the unit's outputs."""
        inputs = self._inputs(layer, cut)
        if layer.reach != POINTWISE and nodes.op(layer.unit.node) == "Pad":
            return self._grouped(layer, [self._padded(layer, inputs, rows)])
        if _has_window(layer):
            return self._grouped(layer, self._repadded(layer, inputs, rows))
        results = self._grouped(layer, self._copied(layer, inputs, len(rows.wanted)))
        if not layer.reach.upward:
            return results
        stride = layer.reach.window.stride
        held = range(rows.given.start * stride, rows.given.stop * stride)
        return [self.crop(value, band, held, rows.wanted) for value, band in zip(layer.unit.writes, results)]

    def _inputs(self, layer: Layer, cut: Mapping[int, ir.Value]) -> list[ir.Value | None]:
        group = layer.unit.group
        inputs: list[ir.Value | None] = []
        for index, value in enumerate(layer.unit.node.inputs):
            dq = None if group is None else group.dq_at(index)
            stored = cut[index] if index in cut else self._whole(value if dq is None else dq.inputs[0])
            inputs.append(stored if dq is None else self._copy(dq, stored))
        return inputs

    def _grouped(self, layer: Layer, written: Sequence[ir.Value]) -> list[ir.Value]:
        """Adds what follows the op in its QDQ group."""
        unit = layer.unit
        results = dict(zip(unit.node.outputs, written))
        for member in () if unit.group is None else (unit.group.activation, *unit.group.qs):
            if member is not None:
                results[member.outputs[0]] = self._copy(member, results[nodes.required(member)])
        return [results[value] for value in unit.writes]

    def _copy(self, node: ir.Node, x: ir.Value | None) -> ir.Value:
        return self.editor.copy(node, [x, *map(self._whole, node.inputs[1:])]).outputs[0]

    def _whole(self, value: ir.Value | None) -> ir.Value | None:
        is_in_body = self.editor.graph is not self.region.layers[0].unit.node.graph
        if value is None or not is_in_body or value in self._shared or not quantization.is_weight(value):
            return value
        if (dq := quantization.dq_of(value)) is not None:
            return self._copy(dq, self._whole(dq.inputs[0]))
        if value not in self._weights:
            assert value.const_value is not None
            self._weights[value] = self.editor.weight(value.const_value)
        return self._weights[value]

    def _axis(self, layer: Layer) -> int:
        return self.region.rows[layer.unit.writes[0]].axis

    def _copied(self, layer: Layer, inputs: list[ir.Value | None], height: Dim) -> Sequence[ir.Value]:
        editor = self.editor
        node = layer.unit.node
        op = nodes.op(node)
        if op in families.RESIZE and parameters.has_simple_scales(node):
            scales = parameters.resize_scales(node)
            assert inputs[0] is not None and scales is not None
            return [build.resize(editor, node, inputs[0], scales)]
        if not _states_its_shape(node):
            return editor.copy(node, inputs).outputs
        shape = _stated_shape(node)
        shape[self._axis(layer)] = height
        stated = self._lengths.vector(shape)
        if op in families.RESHAPING:
            may_be_empty = editor.opset >= since.ALLOW_ZERO and not all(map(symbolic.never_zero, shape))
            return [editor.op("Reshape", inputs[0], stated, allowzero=1 if may_be_empty else None)]
        changed = {"axes": None} if op in families.RESIZE else {}
        return editor.copy(node, [*inputs[:-1], stated], **changed).outputs

    def _padded(self, layer: Layer, inputs: list[ir.Value | None], rows: Exactly) -> ir.Value:
        node = layer.unit.node
        read = layer.reach.rows_read(rows.wanted)
        widths = parameters.pad_widths(node)
        assert inputs[0] is not None and widths is not None
        widths[self._axis(layer)] = parameters.Widths(rows.given.start - read.start, read.stop - rows.given.stop)
        attributes = {name: attr for name, attr in node.attributes.items() if name != "pads"}
        return build.pad(self.editor, inputs[0], widths, inputs[2] if len(inputs) > 2 else None, **attributes)

    def _repadded(self, layer: Layer, inputs: list[ir.Value | None], rows: Exactly) -> Sequence[ir.Value]:
        node = layer.unit.node
        window = layer.reach.window
        spatial_axis = self._axis(layer) - 2
        resolved = windows.windows(node)
        assert resolved is not None
        changed = {}
        if layer.reach.upward:
            first = rows.given.start * window.stride - window.pad_before
            before = rows.wanted.start - first
            after = first + (len(rows.given) - 1) * window.stride + window.size - rows.wanted.stop
            extras = [windows.per_axis(node, "output_padding", index, 0) for index in range(len(resolved))]
            extras[spatial_axis] = max(-after, 0)
            after = max(after, 0)
            changed["output_padding"] = extras
        else:
            read = layer.reach.rows_read(rows.wanted)
            before = rows.given.start - read.start
            after = read.stop - rows.given.stop
            if windows.is_pool(node):
                after = min(after, window.pad_after)  # the rest is what ceil_mode lets a window overhang
        resolved[spatial_axis] = replace(window, pad_before=before, pad_after=after)
        return self.editor.copy(node, inputs, pads=windows.pads_attribute(resolved), auto_pad=None, **changed).outputs
