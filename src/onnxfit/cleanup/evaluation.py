"""Computes a node on constants as the runtime would, and says beforehand how large the result can be."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from onnxfit.graph import nodes, tensors, values
from onnxfit.graph.tensors import Array
from onnxfit.ops import families
from onnxfit.rewrite.optimizer import Context
from onnxfit.shapes import fallback

_HALF = ir.DataType.FLOAT16
_INDEX_BYTES = 8
# No result of these has more elements than the largest input times its rank, whatever the data.
_SELECTING = families.RESHAPING | families.REDUCE | {"Compress", "NonZero", "Slice", "Split", "TopK", "Unique"}
_COMPUTING = (families.ELEMENTWISE | families.REDUCE | families.SOFTMAX | {"MatMul", "Gemm"}) - {
    "Cast",
    "CastLike",
    "Identity",
}


class RoundedResult(ir.Tensor):  # type: ignore[type-arg]
    """A float16 result that keeps its float32 form.

    ONNX Runtime computes a run of float16 ops in float32 and rounds once at the end, so folding does too.
    """

    def __init__(self, precise: Array) -> None:
        self.precise = precise
        with np.errstate(over="ignore"):
            super().__init__(precise.astype(np.float16))


def most_bytes(node: ir.Node) -> float:
    """A bound on the size of the results. It is infinite if only running the node would tell."""
    written = nodes.results(node)
    if all(values.static_shape(value) is not None for value in written):
        return sum(map(values.nominal_bytes, written))
    if nodes.op(node) == "Range":
        return _range_length(node) * values.nominal_bytes(nodes.required(node))
    if nodes.op(node) in _SELECTING:
        shape = values.nominal_shape(nodes.required(node))
        return math.prod(shape) * max(len(shape), len(written)) * _INDEX_BYTES
    return fallback.standard_bytes(node)


def _range_length(node: ir.Node) -> float:
    start, limit, step = map(values.scalar, node.inputs)
    if start is None or limit is None or not step or not math.isfinite(count := (limit - start) / step):
        return math.inf
    return max(0, math.ceil(count))


def needs_float32(node: ir.Node) -> bool:
    """Whether the node does float16 arithmetic, or reads the result of some."""
    if any(isinstance(values.tensor(value), RoundedResult) for value in node.inputs):
        return nodes.op(node) != "BitCast"
    return nodes.op(node) in _COMPUTING and values.dtype(node.outputs[0]) is _HALF


def results(node: ir.Node, context: Context) -> list[ir.TensorProtocol] | None:
    """None if the runtime cannot compute them."""
    if not needs_float32(node) or (nodes.op(node) == "Cast" and values.dtype(node.outputs[0]) is _HALF):
        computed = context.evaluate(node)
        return None if computed is None else list(map(tensors.as_tensor, computed))
    if (computed := context.evaluate(_in_float32(node))) is None:
        return None
    return [
        RoundedResult(array) if values.dtype(value) is _HALF else tensors.as_tensor(array)
        for value, array in zip(nodes.results(node), computed)
    ]


def on_constants(node: ir.Node, operands: Mapping[ir.Value, Array], *, widened: bool = False) -> ir.Node:
    """A copy that is in no graph, and reads constants with these contents. `widened` makes float16 results float32."""
    held = {value: tensors.as_tensor(operands[value]) for value in nodes.present(node)}
    constants = {v: ir.Value(name=v.name, const_value=t, type=ir.TensorType(t.dtype)) for v, t in held.items()}
    inputs = [None if value is None else constants[value] for value in node.inputs]
    wide = ir.TensorType(ir.DataType.FLOAT)
    outputs = [
        ir.Value(name=v.name, type=wide if widened and values.dtype(v) is _HALF else v.type) for v in node.outputs
    ]
    return ir.Node(node.domain, node.op_type, inputs, node.attributes.values(), outputs=outputs, version=node.version)


def _in_float32(node: ir.Node) -> ir.Node:
    return on_constants(node, {value: _widened(value) for value in nodes.present(node)}, widened=True)


def _widened(constant: ir.Value) -> Array:
    held = values.tensor(constant)
    array = held.precise if isinstance(held, RoundedResult) else values.known_array(constant)
    return array.astype(np.float32) if array.dtype == np.float16 else array
