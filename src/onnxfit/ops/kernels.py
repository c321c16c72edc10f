"""NumPy forms of the ops whose result is the same, bit for bit, on every runtime."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from onnxfit.graph import nodes, values
from onnxfit.graph.tensors import Array
from onnxfit.ops import families, parameters, permutations

Kernel: TypeAlias = Callable[..., Array]

_T = ir.DataType
_PLAIN_TYPES = frozenset({_T.FLOAT, _T.DOUBLE, _T.INT32, _T.INT64, _T.BOOL})
_WIDENED_EXACTLY = frozenset({_T.FLOAT16, _T.INT8, _T.UINT8, _T.INT16, _T.UINT16})
_ELEMENTWISE: dict[str, Kernel] = {
    "Abs": np.abs,
    "Add": np.add,
    "And": np.logical_and,
    "Equal": np.equal,
    "Greater": np.greater,
    "Less": np.less,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Sub": np.subtract,
    "Where": np.where,
}


def kernel(node: ir.Node) -> Kernel | None:
    """A function of the node's present inputs. It holds no reference to the graph."""
    op = nodes.op(node)
    shape = values.static_shape(node.outputs[0])
    source = values.dtype(nodes.operand(node, 0))
    result = values.dtype(node.outputs[0])
    if shape is None or result is None or result is _T.STRING:
        return None
    if op in families.RESHAPING or op == "Identity":
        return lambda x, *_: x.reshape(shape)
    if op == "Expand":
        return lambda x, _: np.broadcast_to(x, shape)
    if op == "ConstantOfShape":
        element = parameters.fill_element(node)
        return lambda _: np.broadcast_to(element, shape)
    if op == "Transpose":
        perm = permutations.perm_of(node)
        return lambda x: x.transpose(perm)
    axis = nodes.attribute(node, "axis", 0)
    if op == "Concat":
        return lambda *parts: np.concatenate(parts, axis)
    if op == "Gather":
        return lambda x, indices: np.take(x, indices.astype(np.int64), axis)
    if op == "Slice":
        return _slicer(node)
    if op == "Cast" and result in _PLAIN_TYPES and source in _PLAIN_TYPES | _WIDENED_EXACTLY:
        may_overflow = source in families.FLOATS and result in (_T.INT32, _T.INT64)
        return None if may_overflow else lambda x: x.astype(result.numpy())
    if all(values.dtype(value) in _PLAIN_TYPES for value in node.inputs):
        return np.divide if op == "Div" and source in families.FLOATS else _ELEMENTWISE.get(op)
    return None


def _slicer(node: ir.Node) -> Kernel | None:
    spans = parameters.slice_spans(node)
    shape = values.static_shape(node.inputs[0])
    if spans is None or shape is None:
        return None
    index = [slice(None)] * len(shape)
    for axis, span in spans.items():
        taken = span.indices(shape[axis])
        index[axis] = slice(taken.start, taken.stop if taken.stop >= 0 else None, taken.step) if taken else slice(0)
    return lambda x, *_: x[tuple(index)]
