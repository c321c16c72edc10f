"""Writes the nodes that adapt an input or an output, as `Adapter` describes them."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from onnxfit.camera import frames
from onnxfit.camera.adapters import Adapter, metadata, recorded
from onnxfit.errors import UsageError
from onnxfit.graph import values
from onnxfit.ops import permutations, ranks, since
from onnxfit.ops.parameters import Span
from onnxfit.ops.permutations import Perm
from onnxfit.qdq import quantization
from onnxfit.qdq.quantization import Grid
from onnxfit.rewrite import build
from onnxfit.rewrite.editor import Editor


def apply(editor: Editor, adapters: Sequence[Adapter]) -> None:
    graph = editor.model.graph
    for adapter in adapters:
        value = next(v for v in (graph.outputs if adapter.is_output else graph.inputs) if v.name == adapter.name)
        if value.is_graph_input() and value.is_graph_output():  # one name, so one layout and type for both
            raise UsageError(f"'{value.name}' is an output as well as an input, so one cannot change without the other")
        (_adapt_output if adapter.is_output else _adapt_input)(editor, value, adapter)
    editor.tag(editor.model, metadata([*recorded(editor.model.metadata_props), *adapters]))
    editor.finish()
    editor.restart()


def _permuted_shape(shape: ir.Shape | None, perm: Perm | None) -> ir.Shape | None:
    if shape is None or perm is None:
        return shape
    return ir.Shape(permutations.permuted(shape.dims, perm), [shape.get_denotation(axis) for axis in perm])


def _adapt_input(editor: Editor, value: ir.Value, adapter: Adapter) -> None:
    """The reordering of channels goes last, where the first Conv can take it whatever the padding."""
    uses = value.uses()
    real = values.dtype(value)
    rank = len(values.known_dims(value))
    kind = ir.TensorType(ir.DataType.UINT8) if adapter.uint8 else value.type
    shape = value.shape
    if adapter.framing is not None and shape is not None:
        if editor.opset < since.RESIZE_MODES:
            raise UsageError(f"--frame-size needs opset {since.RESIZE_MODES} or later; add --opset 13")
        rows = adapter.row_axis
        shape = ir.Shape([*shape[:rows], *adapter.framing.frame_size[::-1], *shape[rows + 2 :]])
    if adapter.frame != frames.RGB and shape is not None:
        shape = frames.shape_of(adapter.frame, shape, adapter.channel_axis)
    editor.declare(value, kind, _permuted_shape(shape, adapter.perm))
    editor.restart()
    assert real is not None
    editor.after(value, editor.model.graph)
    if real is ir.DataType.UINT8 and adapter.framing is not None and adapter.framing.as_floats:
        levels = Grid.of_whole_numbers(real)  # an NPU runs a Resize between a DQ and a Q on the bytes themselves
        x = _picture(editor, quantization.dequantize(editor, value, levels), adapter, ir.DataType.FLOAT)
        x = quantization.quantize(editor, x, levels)
    else:
        x = _picture(editor, value, adapter, real)
    for op, numbers in (("Sub", adapter.mean), ("Div", adapter.std)):
        if numbers:
            as_they_arrive = numbers[::-1] if adapter.bgr else numbers
            x = editor.op(op, x, editor.constant_like(x, adapter.along_channels(as_they_arrive, rank)))
    if adapter.bgr:
        x = editor.op("Gather", x, editor.integers([2, 1, 0]), axis=adapter.channel_axis)
    for reader, index in uses:
        editor.set_input(reader, index, x)


def _picture(editor: Editor, x: ir.Value, adapter: Adapter, real: ir.DataType) -> ir.Value:
    """The frame in the model's size, type and layout."""
    framing = adapter.framing
    if adapter.yuv is not None:
        x = adapter.yuv.write(editor, x, real)
        x = x if adapter.channel_axis == 1 else build.transpose(editor, x, permutations.to_channels_last(ranks.PICTURE))
    else:
        if framing is not None:
            x = build.cast(editor, x, real) if framing.as_floats else x
            x = framing.write_resize(editor, x, adapter.new_row_axis)
        # Before the rest, since TensorRT and others take uint8 only straight into a Cast.
        x = build.cast(editor, x, real)
        if adapter.perm is not None:
            x = build.transpose(editor, x, permutations.inverse(adapter.perm))
        if adapter.frame == frames.RGBA:
            x = build.slice_(editor, x, {adapter.channel_axis: Span(0, frames.COLOURS)})
    if framing is not None and framing.target[2:] != framing.model_size:
        x = build.pad(editor, x, framing.bars(adapter.row_axis), editor.constant_like(x, framing.fill))
    return x


def _adapt_output(editor: Editor, value: ir.Value, adapter: Adapter) -> None:
    assert adapter.perm is not None
    turned = build.transpose(editor.at_end(editor.model.graph), value, adapter.perm)
    editor.succeed(value, turned)
    editor.declare(turned, value.type, _permuted_shape(value.shape, adapter.perm))
