"""Gives a node its spelling in a newer opset: by onnx's converter, except where that changes the results."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import onnx
import onnx.version_converter
import onnx_ir as ir

from onnxfit.changes import schemas
from onnxfit.changes.opsets import splicing
from onnxfit.changes.refusals import RefusedError
from onnxfit.graph import nodes, values
from onnxfit.graph.dims import Symbol
from onnxfit.ops import families, parameters, since
from onnxfit.rewrite import build, patterns
from onnxfit.rewrite.editor import Editor
from onnxfit.shapes import fallback

# The opsets at which an op's meaning changes although its old spelling stays valid.
_SILENT_STEPS = {
    "DFT": since.DFT_AXIS_INPUT,
    "GridSample": since.GRID_SAMPLE_OF_ANY_RANK,
    "RoiAlign": since.ROI_ALIGN_MODES,
    "Split": since.SPLIT_COUNT,
}


def respell(editor: Editor, node: ir.Node) -> None:
    """Before the node, at `editor.opset`."""
    version = editor.opset
    own = _OWN.get(nodes.op(node))
    if own is not None and own(editor, node):
        return
    step = _SILENT_STEPS.get(node.op_type)
    if schemas.misfit(node, version) is None and (step is None or not schemas.crosses(node, version, step)):
        editor.restate(node)
    else:
        _by_onnx(editor, node)


def _by_onnx(editor: Editor, node: ir.Node) -> None:
    """One node at a time, so that weights stay on disk, and names and metadata stay."""
    scope = {values.name(value): value for value in nodes.present(node)}
    symbols: dict[Symbol, str] = {}
    inputs, outputs = (
        [onnx.helper.make_value_info(values.name(value), fallback.type_proto(value, symbols)) for value in ends]
        for ends in (scope.values(), nodes.results(node))
    )
    graph = onnx.helper.make_graph([ir.serde.serialize_node(node)], "one", inputs, outputs)
    alone = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", nodes.opset(node))])
    try:
        converted = onnx.version_converter.convert_version(alone, editor.opset).graph
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        raise RefusedError(node, f"cannot be converted: {str(error).rpartition('failed: ')[2]}") from error
    scope.update({held.name: editor.constant(onnx.numpy_helper.to_array(held)) for held in converted.initializer})
    results = [output.name for output in converted.output]
    splicing.replace(editor, node, splicing.splice(editor, converted.node, scope, results, {}))


def _softmax(editor: Editor, node: ir.Node) -> bool:
    """Before opset 13 it works on the input as a matrix."""
    if not schemas.crosses(node, editor.opset, since.SOFTMAX_ON_ONE_AXIS):
        return False
    x = nodes.required(node)
    known = values.dims(x)
    axes = parameters.softmax_axes(node)
    if known is not None and axes is not None and len(long := [axis for axis in axes if known[axis] != 1]) <= 1:
        result = editor.copy(node, [x], axis=(long or axes)[-1]).outputs[0]
    else:
        rows = editor.op("Flatten", x, axis=nodes.attribute(node, "axis", 1))
        result = editor.op("Reshape", editor.copy(node, [rows], axis=1).outputs[0], editor.op("Shape", x))
    editor.replace_node(node, result)
    return True


def _resize(editor: Editor, node: ir.Node) -> bool:
    """The converter leaves the coordinates to the new default, which shifts the image by part of a pixel."""
    if nodes.opset(node) >= since.RESIZE_MODES:
        return False
    scales = nodes.operand(node, 1)
    if scales is None:
        scales = editor.constant(nodes.attribute(node, "scales"), np.float32)
    mode = parameters.resize_mode(node).interpolation
    if editor.opset < since.RESIZE_MODES:  # the Resize of opset 10 enlarges as Upsample did
        op = "Upsample" if editor.opset < since.RESIZE else "Resize"
        editor.replace_node(node, editor.op(op, node.inputs[0], scales, mode=mode))
        return True
    rounding = "floor"
    if mode == "nearest" and node.op_type == "Resize":  # it rounded up along an axis that it shrank
        factors = values.array(scales)
        if factors is None or factors.min() < 1 < factors.max():
            raise RefusedError(node, "rounds by its scales, which are not constant or go both ways")
        rounding = "ceil" if factors.min() < 1 else "floor"
    region = editor.constant([], np.float32) if editor.opset < since.RESIZE_WITHOUT_REGION else None
    modes = {"mode": mode, "coordinate_transformation_mode": "asymmetric", "nearest_mode": rounding}
    editor.replace_node(node, editor.op("Resize", node.inputs[0], region, scales, **modes))
    return True


def _clip(editor: Editor, node: ir.Node) -> bool:
    """The converter writes the bounds as float32, whatever the input is. So it does for Pad."""
    if not schemas.crosses(node, editor.opset, since.CLIP_INPUTS) or (bounds := parameters.clip_bounds(node)) is None:
        return False
    editor.replace_node(node, build.clip(editor, nodes.required(node), *bounds))
    return True


def _pad(editor: Editor, node: ir.Node) -> bool:
    if not schemas.crosses(node, editor.opset, since.PAD_INPUTS):
        return False
    x = nodes.required(node)
    fill = nodes.attribute(node, "value")
    inputs = [x, editor.integers(nodes.attribute(node, "pads")), editor.constant_like(x, fill) if fill else None]
    editor.replace_node(node, editor.copy(node, inputs, pads=None, value=None).outputs)
    return True


def _split(editor: Editor, node: ir.Node) -> bool:
    """The converter does not count the outputs of an even Split."""
    if not schemas.crosses(node, editor.opset, since.SPLIT_COUNT) or parameters.listed(node, "split", 1) != []:
        return False
    editor.replace_node(node, editor.copy(node, node.inputs[:1], num_outputs=len(node.outputs)).outputs)
    return True


def _group_norm(editor: Editor, node: ir.Node) -> bool:
    """Its scale and bias are for each group before opset 21, and for each channel from then on."""
    if not schemas.crosses(node, editor.opset, since.GROUP_NORM_BY_CHANNEL):
        return False
    known = values.dims(node.inputs[0])
    if known is None or not isinstance(channels := known[1], int):
        raise RefusedError(node, "has a number of channels that is not known")
    group_of = editor.integers(channel * nodes.attribute(node, "num_groups") // channels for channel in range(channels))
    spread = [editor.op("Gather", value, group_of) for value in node.inputs[1:]]
    editor.replace_node(node, editor.copy(node, [node.inputs[0], *spread]).outputs)
    return True


def _state_axes(editor: Editor, node: ir.Node) -> bool:
    """From opset 13 on, onnx's checker fails on a MeanVarianceNormalization that leaves them to the default."""
    editor.set_attributes(node, axes=patterns.attribute_or_default(node, "axes"))
    return False


def _scan(_: Editor, node: ir.Node) -> bool:
    if nodes.opset(node) < since.SCAN_WITHOUT_BATCH:
        raise RefusedError(node, "has the batch axis of opset 8, which the converter would drop")
    return False


# Each says whether it replaced the node.
_OWN: dict[str, Callable[[Editor, ir.Node], bool]] = {
    **dict.fromkeys(families.SOFTMAX, _softmax),
    **dict.fromkeys(families.RESIZE, _resize),
    "Clip": _clip,
    "GroupNormalization": _group_norm,
    "MeanVarianceNormalization": _state_axes,
    "Pad": _pad,
    "Scan": _scan,
    "Split": _split,
}
