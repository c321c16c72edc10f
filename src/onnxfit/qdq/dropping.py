"""Runs ops on the integers themselves, where that gives the same integers."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from onnxfit.graph import dims as symbolic
from onnxfit.graph import nodes, values
from onnxfit.ops import families, parameters
from onnxfit.qdq import integers, quantization
from onnxfit.rewrite import build
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.optimizer import Context, Decision, Declined, NodeOptimizer, Rule, Selection, Stage

# Ops whose integer kernels are 8-bit only, and the opset that brought them.
_EIGHT_BIT_SINCE = {
    **dict.fromkeys(("MaxPool", "ReduceMax", "ReduceMin", "Relu", "Clip"), 12),
    **dict.fromkeys(("ArgMax", "ArgMin", "DepthToSpace"), 13),
    "Resize": 10,
}
_DROPPED = (integers.MOVERS - {"SpaceToDepth", "GatherND"}) | families.ARG_REDUCE | {"Relu", "Clip"}


class DropQdq(NodeOptimizer):
    """Drops the DQ and Q around data movement, MaxPool, Relu, Clip and ArgMax, which then run on integers."""

    name = "drop-qdq"
    stage = Stage.LOWERING
    default = False

    def rules(self) -> Mapping[str, Rule]:
        return dict.fromkeys(_DROPPED, _drop)


def _drop(node: ir.Node, context: Context) -> Decision:
    if (group := context.target.groups.group(node)) is None or group.activation is not None:
        return None
    op = nodes.op(node)
    on = quantization.sound_grid(group.dqs[0])
    if on is None or any(quantization.grid(other) != on for other in (*group.dqs, *group.qs)):
        return Declined(node, quantization.fault(group.dqs[0]) or "its DQ and Q do not have the same parameters")
    wide_enough = (
        quantization.EIGHT_BIT if op in _EIGHT_BIT_SINCE else quantization.EIGHT_BIT | quantization.SIXTEEN_BIT
    )
    if on.integer_type not in wide_enough or context.opset < _EIGHT_BIT_SINCE.get(op, 0):
        return Declined(node, f"it has no {on.integer_type.name.lower()} form at this opset")
    if op == "DepthToSpace" and on.integer_type is not ir.DataType.UINT8:
        return Declined(node, "runtimes have its integer kernel for uint8 only")
    if op in integers.MOVERS and (reason := integers.why_not_a_move(node)):
        return Declined(node, reason)
    bounds = parameters.clip_bounds(node) if op in ("Relu", "Clip") else None
    if op in ("Relu", "Clip") and bounds is None:
        return Declined(node, "its bounds are not constant")
    if op in families.REDUCE and _may_reduce_nothing(node):
        return Declined(node, "an axis that it reduces may be empty")

    def apply(editor: Editor) -> None:
        editor.before(node)
        raw = [nodes.required(dq) for dq in group.dqs]
        if bounds is not None:
            low, high = (float(np.clip(on.quantized(bound), *on.limits)) for bound in bounds)
            results = [build.clip(editor, raw[0], low, high)]
        else:
            results = list(editor.copy(node, [*raw, *node.inputs[len(raw) :]]).outputs)
        for old, new in zip(group.qs or [node], results):
            editor.replace_node(old, new)

    return Selection((node, *group.nodes), apply)


def _may_reduce_nothing(node: ir.Node) -> bool:
    if (axes := parameters.reduced_axes(node)) is None:
        return True
    return not all(symbolic.never_zero(values.known_dims(node.inputs[0])[axis]) for axis in axes)
