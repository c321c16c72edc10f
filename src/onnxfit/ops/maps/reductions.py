"""Ops that work along some axes entire, and treat the others alike."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import onnx_ir as ir

from onnxfit.graph import nodes, values
from onnxfit.ops import families, parameters, since
from onnxfit.ops.index_map import Combiner, IndexMap, axis_attribute, entire, numbered
from onnxfit.ops.maps.reading import Describe, input_dims

_COMBINERS = {
    **dict.fromkeys(("ReduceSum", "ReduceL1", "ReduceSumSquare"), Combiner.SUM),
    **dict.fromkeys(("ReduceMean", "GlobalAveragePool"), Combiner.MEAN),
    **dict.fromkeys(("ReduceMax", "GlobalMaxPool"), Combiner.MAX),
    "ReduceMin": Combiner.MIN,
    "ReduceL2": Combiner.NORM,
}


def _reduction(node: ir.Node) -> IndexMap | None:
    x = input_dims(node)
    reduced = parameters.reduced_axes(node)
    if x is None or reduced is None:
        return None
    labels = numbered(len(x))
    keeps = nodes.attribute(node, "keepdims", 1)
    return IndexMap(
        inputs={0: labels},
        outputs=[tuple(label for label in labels if keeps or label not in reduced)],
        whole=dict.fromkeys(reduced, _COMBINERS.get(nodes.op(node), Combiner.NONE)),
        lengths=dict.fromkeys(reduced, 1),
    )


def _arg_reduction(node: ir.Node) -> IndexMap | None:
    if (plain := _reduction(node)) is None:
        return None
    (axis,) = plain.whole
    return replace(plain, respell=axis_attribute(axis))


def _global_pool(node: ir.Node) -> IndexMap | None:
    if (x := input_dims(node)) is None or nodes.attribute(node, "channels_last"):
        return None
    labels = numbered(len(x))
    whole = dict.fromkeys(labels[2:], _COMBINERS.get(nodes.op(node), Combiner.NONE))
    return IndexMap({0: labels}, [labels], whole, pinned=labels[:2], lengths=dict.fromkeys(whole, 1), channels=1)


def _softmax(node: ir.Node) -> IndexMap | None:
    x = input_dims(node)
    axes = parameters.softmax_axes(node)
    if x is None or axes is None:
        return None

    def respell(moved: IndexMap) -> Mapping[str, object] | None:
        now = [moved.inputs[0].index(axis) for axis in axes]
        # Before opset 13 no axis may cross the point where the input is flattened. Hardmax's ties go by order.
        flattens = nodes.opset(node) < since.SOFTMAX_ON_ONE_AXIS
        if flattens and (now if node.op_type == "Hardmax" else sorted(now)) != axes:
            return None
        return {"axis": min(now)}

    return IndexMap({0: numbered(len(x))}, [numbered(len(x))], entire(*axes), respell=respell)


def _quantized_softmax(node: ir.Node) -> IndexMap | None:
    x = input_dims(node)
    axis = parameters.axis_of(node, -1)
    if x is None or axis is None:
        return None
    labels = numbered(len(x))
    has_one_axis = nodes.attribute(node, "opset", 0) >= since.SOFTMAX_ON_ONE_AXIS
    along = labels[axis : axis + 1] if has_one_axis else labels[axis:]
    return IndexMap({0: labels}, [labels], entire(*along), pinned=labels)


def _along_axis(node: ir.Node, axis: int | None) -> IndexMap | None:
    x = input_dims(node)
    if x is None or axis is None:
        return None
    labels = numbered(len(x))
    return IndexMap({0: labels}, [labels] * len(node.outputs), entire(axis), respell=axis_attribute(axis))


def _top_k(node: ir.Node) -> IndexMap | None:
    if (plain := _along_axis(node, parameters.axis_of(node, -1))) is None:
        return None
    count = nodes.attribute(node, "k")
    if (given := values.contents(nodes.operand(node, 1))) is not None and given.size == 1:
        count = given.item()
    return replace(plain, lengths=dict.fromkeys(plain.whole, count), types={1: ir.DataType.INT64})


def _cumulative(node: ir.Node) -> IndexMap | None:
    x = input_dims(node)
    axis = values.scalar(nodes.operand(node, 1))
    if x is None or axis is None:
        return None
    labels = numbered(len(x))
    return IndexMap({0: labels}, [labels], entire(*parameters.positive([int(axis)], len(x))))


MAPS: dict[str, Describe] = {
    **dict.fromkeys(families.REDUCE, _reduction),
    **dict.fromkeys(families.ARG_REDUCE, _arg_reduction),
    **dict.fromkeys(families.GLOBAL_POOL | {"com.microsoft:QLinearGlobalAveragePool"}, _global_pool),
    **dict.fromkeys(families.SOFTMAX, _softmax),
    "CumSum": _cumulative,
    "LpNormalization": lambda node: _along_axis(node, parameters.axis_of(node, -1)),
    "TopK": _top_k,
    "com.microsoft:QLinearSoftmax": _quantized_softmax,
}
