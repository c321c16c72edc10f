"""Ops that return an input unchanged."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial

import onnx_ir as ir

from onnxfit.graph import nodes, values
from onnxfit.ops import families, parameters, permutations, windows
from onnxfit.rewrite import patterns
from onnxfit.rewrite.matching import OneOf, Op, Where
from onnxfit.rewrite.optimizer import Context, Decision, NodeOptimizer, Rule, Selection

# Runtimes fuse a spelled-out normalization only with its weights, even if they are neutral.
_ROW = Where(lambda value: values.rank(value) == 1 and values.scalar(value) is None)
_SCALED = Op("Mul", Op("Div", "x", Op("Sqrt", "variance")), _ROW)
_ENDS_NORMALIZATION = OneOf(_SCALED, Op("Add", _SCALED, _ROW))


class RemoveNoOps(NodeOptimizer):
    """Removes ops that return an input unchanged, such as Identity, Dropout, a Pad by 0 or a Mul by exactly 1."""

    name = "no-ops"

    def rules(self) -> Mapping[str, Rule]:
        return {op: partial(_bypass, find) for op, find in _UNCHANGED_INPUT.items()}


def _bypass(find: Callable[[ir.Node], ir.Value | None], node: ir.Node, _: Context) -> Decision:
    if any(map(values.use_count, node.outputs[1:])) or (x := find(node)) is None:
        return None
    result = node.outputs[0]
    needs_a_node = x.producer() is None or x.graph is not node.graph or x.is_graph_output()
    if nodes.op(node) == "Identity" and result.is_graph_output() and needs_a_node:
        return None
    return Selection.bypassing(node, x)


def _first_if(holds: Callable[[ir.Node], bool]) -> Callable[[ir.Node], ir.Value | None]:
    return lambda node: node.inputs[0] if holds(node) else None


def _same_dims(node: ir.Node) -> bool:
    before = values.dims(node.inputs[0])
    return before is not None and before == values.dims(node.outputs[0])


def _same_type(node: ir.Node) -> bool:
    before = values.dtype(node.inputs[0])
    return before is not None and before is values.dtype(node.outputs[0])


def _whole_slice(node: ir.Node) -> bool:
    if spans := parameters.slice_spans(node):
        forwards = all(span.step > 0 for span in spans.values())
    else:
        forwards = parameters.listed(node, "steps", 4) in ([], [1])
    return forwards and _same_dims(node)


def _unscaled(node: ir.Node) -> bool:
    mode = nodes.attribute(node, "coordinate_transformation_mode", "half_pixel")
    scales = parameters.resize_scales(node)
    return not mode.startswith("tf_") and scales is not None and set(scales) == {1}


def _pads_nothing(node: ir.Node) -> bool:
    widths = parameters.pad_widths(node)
    return widths is not None and set(widths) == {parameters.UNPADDED}


def _keeps_order(node: ir.Node) -> bool:
    perm = permutations.perm_of(node)
    return perm is not None and permutations.is_identity(perm)


def _neutral(number: float, node: ir.Node) -> ir.Value | None:
    pair = patterns.with_constant(node)
    if (
        pair is None
        or not patterns.keeps_shape(pair.variable, pair.constant)
        or not patterns.is_filled_with(pair.constant, number)
    ):
        return None
    return None if _ENDS_NORMALIZATION.match(node) else pair.variable


def _decided_where(node: ir.Node) -> ir.Value | None:
    for index, flag in ((1, True), (2, False)):
        chosen = nodes.required(node, index)
        if patterns.is_filled_with(node.inputs[0], flag):
            return chosen if all(patterns.keeps_shape(chosen, v) for v in nodes.present(node)) else None
    return None


def _undone(node: ir.Node) -> ir.Value | None:
    inner = nodes.source(node.inputs[0], nodes.op(node))
    return None if inner is None else inner.inputs[0]


def _rejoined(node: ir.Node) -> ir.Value | None:
    """One input, or all the outputs of a Split in order."""
    if len(node.inputs) == 1:
        return node.inputs[0]
    split = nodes.source(node.inputs[0], "Split")
    if split is None or tuple(split.outputs) != tuple(node.inputs) or (axis := parameters.axis_of(node)) is None:
        return None
    return split.inputs[0] if axis == parameters.axis_of(split) else None


def _reduces_nothing(node: ir.Node) -> bool:
    return parameters.reduced_axes(node) is not None and _same_dims(node)


_UNCHANGED_INPUT: dict[str, Callable[[ir.Node], ir.Value | None]] = {
    **dict.fromkeys(families.RESHAPING | {"Expand", "Tile"}, _first_if(_same_dims)),
    **dict.fromkeys(("Cast", "CastLike"), _first_if(_same_type)),
    **dict.fromkeys(("Sum", "Mean", "Max", "Min"), _first_if(lambda node: len(node.inputs) == 1)),
    **dict.fromkeys(("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd"), _first_if(_reduces_nothing)),
    **dict.fromkeys(("MaxPool", "AveragePool"), _first_if(windows.is_pointwise)),
    **dict.fromkeys(families.RESIZE, _first_if(_unscaled)),
    **dict.fromkeys(("Add", "Sub", "Or"), partial(_neutral, 0)),
    **dict.fromkeys(("Mul", "Div", "Pow", "And"), partial(_neutral, 1)),
    **dict.fromkeys(("Neg", "Not"), _undone),
    "Concat": _rejoined,
    "Dropout": _first_if(lambda node: not families.is_random(node)),
    "Identity": lambda node: node.inputs[0],
    "Pad": _first_if(_pads_nothing),
    "Slice": _first_if(_whole_slice),
    "Split": _first_if(lambda node: len(node.outputs) == 1),
    "Transpose": _first_if(_keeps_order),
    "Where": _decided_where,
}
