"""Ops that compute each element from the elements at the same position."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

import onnx_ir as ir

from onnxfit.graph import nodes, values
from onnxfit.ops import families, parameters
from onnxfit.ops.index_map import IndexMap, axis_attribute, entire, numbered
from onnxfit.ops.maps.reading import Describe, input_dims, input_type, microsoft


def _elementwise(node: ir.Node, data: Sequence[int] = (0,), type_from: int = 0) -> IndexMap | None:
    """The inputs at `data` broadcast against each other."""
    operands = [input_dims(node, index) for index in data]
    ranks = [len(known) for known in operands if known is not None]
    if len(ranks) < len(operands):
        return None
    labels = numbered(max(ranks))
    return IndexMap(dict.fromkeys(data, labels), [labels] * len(node.outputs), types={0: input_type(node, type_from)})


def _broadcasting(node: ir.Node) -> IndexMap | None:
    return _elementwise(node, range(len(node.inputs)))


def _quantization(node: ir.Node) -> IndexMap | None:
    x = input_dims(node)
    scale = values.static_shape(nodes.operand(node, 1))
    if x is None or scale is None:
        return None
    labels = numbered(len(x))
    is_blocked = bool(nodes.attribute(node, "block_size", 0))
    if math.prod(scale) == 1 and not is_blocked:
        return IndexMap({0: labels}, [labels], respell=lambda _: {"axis": None})
    if (axis := parameters.axis_of(node, 1)) is None:
        return None
    if is_blocked:
        inputs = dict.fromkeys(range(len(nodes.present(node))), labels)
        return IndexMap(inputs, [labels], entire(*labels), lengths=dict(enumerate(x)), respell=axis_attribute(axis))
    return IndexMap({0: labels}, [labels], entire(axis), respell=axis_attribute(axis))


MAPS: dict[str, Describe] = {
    **dict.fromkeys(families.UNARY, _elementwise),
    **dict.fromkeys(families.BROADCASTING, _broadcasting),
    **dict.fromkeys(families.QDQ, _quantization),
    **dict.fromkeys(microsoft("QLinearSigmoid QLinearLeakyRelu"), _elementwise),
    **dict.fromkeys(microsoft("QLinearAdd QLinearMul"), partial(_elementwise, data=(0, 3))),
    "com.microsoft:QLinearWhere": partial(_elementwise, data=(0, 1, 4), type_from=1),
}
