"""Gives a node its spelling in an older opset. onnx's converter has few answers in this direction."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxfit.changes import schemas
from onnxfit.changes.opsets.expansions import indexing, sampling
from onnxfit.changes.refusals import RefusedError
from onnxfit.graph import nodes, values
from onnxfit.graph.tensors import Array
from onnxfit.ops import families, parameters, since
from onnxfit.rewrite import patterns
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.terms import Term


class _Moved(NamedTuple):
    """An attribute that became an input."""

    first_opset: int
    attribute: str
    position: int
    convert: Callable[[Array], object] = lambda held: held.reshape(-1).tolist()


class _NewValues(NamedTuple):
    """Values that an attribute can have only from some opset on."""

    first_opset: int
    attribute: str
    values: tuple[object, ...]


def _integer(held: Array) -> int:
    return int(held.item())


def _real(held: Array) -> float:
    return float(held.item())


_MOVED = {
    **{op: [_Moved(since.REDUCE_AXES_INPUT, "axes", 1)] for op in families.REDUCE},
    **{op: [_Moved(since.AXES_INPUT, "axes", 1)] for op in ("ReduceSum", "Squeeze", "Unsqueeze")},
    "Clip": [_Moved(since.CLIP_INPUTS, "min", 1, _real), _Moved(since.CLIP_INPUTS, "max", 2, _real)],
    "DFT": [_Moved(since.DFT_AXIS_INPUT, "axis", 2, _integer)],
    "Pad": [_Moved(since.PAD_INPUTS, "pads", 1), _Moved(since.PAD_INPUTS, "value", 2, _real)],
    "Slice": [_Moved(since.SLICE_INPUTS, name, index) for index, name in enumerate(("starts", "ends", "axes"), 1)],
    "Split": [_Moved(since.SPLIT_INPUT, "split", 1)],
    "TopK": [_Moved(since.TOP_K_INPUT, "k", 1, _integer)],
}
_NEW_VALUES = {
    "Pad": _NewValues(since.WRAPPING_PAD, "mode", ("wrap",)),
    "Resize": _NewValues(since.RESIZE_SYMMETRIC, "coordinate_transformation_mode", ("half_pixel_symmetric",)),
    **dict.fromkeys(("ScatterND", "ScatterElements"), _NewValues(since.SCATTER_MIN_MAX, "reduction", ("max", "min"))),
}


def respell(editor: Editor, node: ir.Node) -> None:
    """In place. What is left that does not fit is for `schemas.misfit` to name."""
    version = editor.opset
    new = _NEW_VALUES.get(node.op_type)
    if new is not None and version < new.first_opset and (value := nodes.attribute(node, new.attribute)) in new.values:
        raise RefusedError(node, f"has {new.attribute}={value}, which came with opset {new.first_opset}")
    if (own := _OWN.get(node.op_type)) is not None:
        own(editor, node)
    for moved in _MOVED.get(node.op_type, ()):
        if schemas.crosses(node, version, moved.first_opset):
            _to_attribute(editor, node, moved)
    if version < since.NEGATIVE_AXES:
        _count_from_front(editor, node)
    if (older := schemas.schema_at(node, version)) is not None:
        gone = [name for name in node.attributes if name not in older.attributes]
        idle = [name for name in gone if nodes.attribute(node, name) == patterns.default_attribute(node, name)]
        editor.set_attributes(node, **dict.fromkeys(idle))
    editor.restate(node)


def _count_from_front(editor: Editor, node: ir.Node) -> None:
    """Old opsets have no negative axes."""
    for name in ("axis", "axes"):
        stated = nodes.attribute(node, name)
        if stated is None or np.min(stated) >= 0:
            continue
        counts_new_axes = node.op_type in ("Unsqueeze", "OneHot")
        if (rank := values.rank(node.outputs[0] if counts_new_axes else node.inputs[0])) is None:
            raise RefusedError(node, "counts axes from the end of a tensor of unknown rank, which needs opset 11")
        editor.set_attributes(node, **{name: np.where(np.less(stated, 0), np.add(stated, rank), stated).tolist()})


def _to_attribute(editor: Editor, node: ir.Node, moved: _Moved) -> None:
    if (operand := nodes.operand(node, moved.position)) is None:
        return
    if (held := values.array(operand)) is None:
        raise RefusedError(node, f"computes its {moved.attribute} at run time, which needs opset {moved.first_opset}")
    editor.set_input(node, moved.position, None)
    if held.size:  # an empty list means what an absent one does
        editor.set_attributes(node, **{moved.attribute: moved.convert(held)})


def _reduce(editor: Editor, node: ir.Node) -> None:
    (moved,) = _MOVED[node.op_type]
    if schemas.crosses(node, editor.opset, moved.first_opset) and parameters.listed(node, "axes", 1):
        editor.set_attributes(node, noop_with_empty_axes=None)


def _gather(editor: Editor, node: ir.Node) -> None:
    """Old opsets have no negative indices."""
    known = values.array(node.inputs[1])
    if schemas.crosses(node, editor.opset, since.NEGATIVE_AXES) and (known is None or (known < 0).any()):
        data, indices = (Term(editor, nodes.required(node, index)) for index in (0, 1))
        _count_from_front(editor, node)
        length = data.shape().gather(nodes.attribute(node, "axis", 0))
        editor.set_input(node, 1, indexing.from_front(indices, length).value)


def _scatter(editor: Editor, node: ir.Node) -> None:
    if editor.opset < since.GATHER_AND_SCATTER_ELEMENTS and nodes.attribute(node, "reduction", "none") == "none":
        _gather(editor, node)
        _count_from_front(editor, node)
        editor.replace_node(node, editor.op("Scatter", *node.inputs, axis=nodes.attribute(node, "axis")))


def _gemm(editor: Editor, node: ir.Node) -> None:
    if editor.opset < since.GEMM_WITHOUT_BIAS and nodes.operand(node, 2) is None:
        editor.set_input(node, 2, editor.constant_like(node.outputs[0], [0]))


def _slice(editor: Editor, node: ir.Node) -> None:
    if editor.opset < since.NEGATIVE_AXES and (axes := parameters.slice_axes(node)) and nodes.operand(node, 3):
        editor.set_input(node, 3, editor.constant_like(nodes.required(node, 3), axes))
    if editor.opset < since.SLICE_INPUTS and set(parameters.listed(node, "steps", 4) or ()) == {1}:
        editor.set_input(node, 4, None)


def _top_k(editor: Editor, node: ir.Node) -> None:
    if editor.opset < since.TOP_K_OF_SMALLEST:  # the old op always sorts, which is one of the orders allowed
        editor.set_attributes(node, sorted=None)


def _softmax(editor: Editor, node: ir.Node) -> None:
    """`lowering` has made its axis the last long one."""
    if schemas.crosses(node, editor.opset, since.SOFTMAX_ON_ONE_AXIS):
        editor.set_attributes(node, axis=nodes.attribute(node, "axis", -1))


def _resize(editor: Editor, node: ir.Node) -> None:
    if editor.opset < since.RESIZE_MODES:
        mode = parameters.resize_mode(node)
        if not sampling.is_upsample(node):
            raise RefusedError(
                node, f"is a {mode.interpolation} Resize of a kind that needs opset {since.RESIZE_MODES}"
            )
        op = "Upsample" if editor.opset < since.RESIZE else "Resize"
        scales = editor.constant(parameters.resize_scales(node) or (), np.float32)
        editor.replace_node(node, editor.op(op, node.inputs[0], scales, mode=mode.interpolation))
        return
    for position in (1, 2) if editor.opset < since.RESIZE_WITHOUT_REGION else ():
        if nodes.operand(node, position) is None:
            editor.set_input(node, position, editor.constant([], np.float32))


def _cast(editor: Editor, node: ir.Node) -> None:
    """These attributes matter only for types that came with them."""
    if editor.opset < since.SATURATE:
        editor.set_attributes(node, saturate=None)
    if editor.opset < since.CAST_ROUND_MODE:
        editor.set_attributes(node, round_mode=None)


def _quantization(editor: Editor, node: ir.Node) -> None:
    _cast(editor, node)
    is_per_tensor = values.static_shape(node.inputs[1]) in ((), (1,)) and not nodes.attribute(node, "block_size")
    if editor.opset < since.PER_AXIS_QUANTIZATION:
        if not is_per_tensor:
            raise RefusedError(node, "has a scale for each channel, which needs opset 13")
        editor.set_attributes(node, axis=None)
    result = values.dtype(node.outputs[0])
    if node.op_type == "DequantizeLinear":
        if editor.opset < since.DEQUANTIZE_OUTPUT_TYPE and result is values.dtype(node.inputs[1]):
            editor.set_attributes(node, output_dtype=None)
    elif editor.opset < since.QUANTIZE_OUTPUT_TYPE and nodes.attribute(node, "output_dtype"):
        shape = values.static_shape(node.inputs[1])
        if nodes.operand(node, 2) is None and shape is not None:
            editor.set_input(node, 2, editor.constant_like(node.outputs[0], np.zeros(shape)))
        if nodes.operand(node, 2) is not None:
            editor.set_attributes(node, output_dtype=None)


def _pool(editor: Editor, node: ir.Node) -> None:
    if set(nodes.attribute(node, "dilations", ())) == {1}:
        editor.set_attributes(node, dilations=None)


def _grid_sample(editor: Editor, node: ir.Node) -> None:
    if schemas.crosses(node, editor.opset, since.GRID_SAMPLE_OF_ANY_RANK):
        if values.rank(node.inputs[0]) != 4:
            raise RefusedError(node, "samples what may not be an image of rank 4, which needs opset 20")
        mode = nodes.attribute(node, "mode", "linear")
        editor.set_attributes(node, mode={"linear": "bilinear", "cubic": "bicubic"}.get(mode, mode))


def _roi_align(editor: Editor, node: ir.Node) -> None:
    if schemas.crosses(node, editor.opset, since.ROI_ALIGN_MODES):
        if nodes.attribute(node, "coordinate_transformation_mode") != "output_half_pixel":
            raise RefusedError(node, "shifts its regions by half a pixel, which needs opset 16")
        editor.set_attributes(node, coordinate_transformation_mode=None)


def _fourier(editor: Editor, node: ir.Node) -> None:
    if schemas.crosses(node, editor.opset, since.DFT_AXIS_INPUT) and nodes.operand(node, 2) is None:
        editor.set_attributes(node, axis=-2)


def _dropout(editor: Editor, node: ir.Node) -> None:
    if schemas.crosses(node, editor.opset, since.DROPOUT_INPUTS) and not families.is_random(node):
        if any(map(values.use_count, node.outputs[1:])):
            raise RefusedError(node, "has a mask that is read, and runtimes fill it differently before opset 12")
        editor.set_attributes(node, seed=None)
        for position in range(1, len(node.inputs)):
            editor.set_input(node, position, None)


def _split(editor: Editor, node: ir.Node) -> None:
    """`lowering` has given sizes to one that may be uneven."""
    if editor.opset < since.SPLIT_COUNT:
        editor.set_attributes(node, num_outputs=None)


_OWN: dict[str, Callable[[Editor, ir.Node], None]] = {
    **dict.fromkeys(families.REDUCE, _reduce),
    **dict.fromkeys(families.SOFTMAX, _softmax),
    **dict.fromkeys(families.POOL, _pool),
    **dict.fromkeys(("QuantizeLinear", "DequantizeLinear"), _quantization),
    **dict.fromkeys(("Cast", "CastLike"), _cast),
    "DFT": _fourier,
    "Dropout": _dropout,
    "Gather": _gather,
    "Gemm": _gemm,
    "GridSample": _grid_sample,
    "Resize": _resize,
    "RoiAlign": _roi_align,
    "ScatterElements": _scatter,
    "Slice": _slice,
    "Split": _split,
    "TopK": _top_k,
}
