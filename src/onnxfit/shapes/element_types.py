"""Output element types of the ops that have a shape rule."""

from __future__ import annotations

import onnx_ir as ir

from onnxfit.graph import nodes, values
from onnxfit.ops import families

_TYPE_OF_INPUT = {"Where": 1, "CastLike": 1}
_FIXED_TYPE = {
    **dict.fromkeys(families.COMPARISON | {"IsInf", "IsNaN"}, ir.DataType.BOOL),
    **dict.fromkeys(families.ARG_REDUCE | {"Shape", "Size"}, ir.DataType.INT64),
}


def element_type(node: ir.Node) -> ir.DataType | None:
    """The first output's type, for Split and the ops in `rules.RULES`."""
    op = nodes.op(node)
    if op in _FIXED_TYPE:
        return _FIXED_TYPE[op]
    if op == "Cast":
        return ir.DataType(nodes.attribute(node, "to"))
    if op == "ConstantOfShape":
        fill = nodes.attribute(node, "value")
        return ir.DataType.FLOAT if fill is None else ir.DataType(fill.dtype)
    if op in families.QDQ:
        if stated := nodes.attribute(node, "output_dtype"):
            return ir.DataType(stated)
        if op in families.DEQUANTIZE:
            return values.dtype(node.inputs[1])
        return ir.DataType.UINT8 if (zero := nodes.operand(node, 2)) is None else values.dtype(zero)
    return values.dtype(nodes.operand(node, _TYPE_OF_INPUT.get(op, 0)))
