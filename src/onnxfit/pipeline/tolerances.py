"""How closely each output of a model can be expected to agree."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnxfit.graph import nodes, values
from onnxfit.ops import families
from onnxfit.qdq import quantization
from onnxfit.runtime.compare import Tolerance

_DISCRETE = (
    families.COMPARISON
    | families.ARG_REDUCE
    | {"TopK", "NonMaxSuppression", "Hardmax", "Round", "Floor", "Ceil", "Sign"}
)
_QUANTIZING = families.QUANTIZE | {"DynamicQuantizeLinear", "QLinearConv", "QLinearMatMul"}


def tolerances_for(model: ir.Model) -> dict[str, Tolerance]:
    """Each output is held to the precision of what it was computed from."""
    half: set[ir.Value] = set()
    quantized: set[ir.Value] = set()
    discrete: set[ir.Value] = set()
    for node in model.graph:
        members, read = (
            [node, *(n for body in nodes.bodies(node) for n in nodes.walk(body))],
            nodes.reads(node),
        )
        kinds = {values.dtype(value) for member in members for value in member.outputs}
        ops = {nodes.op(member) for member in members}
        if kinds & {ir.DataType.FLOAT16, ir.DataType.BFLOAT16} or not half.isdisjoint(read):
            half.update(node.outputs)
        rounds = ops & _QUANTIZING or any(op.startswith("com.microsoft:Q") for op in ops)
        if (rounds and not all(map(values.is_constant, read))) or not quantized.isdisjoint(read):
            quantized.update(node.outputs)
        if ops & _DISCRETE or "Cast" in ops or not discrete.isdisjoint(read):
            discrete.update(node.outputs)
    result = {}
    for value in model.graph.outputs:
        kind, step = values.dtype(value), _step(value)
        is_whole = kind is not None and not kind.is_floating_point()
        result[values.name(value)] = Tolerance(
            half_precision=value in half,
            quantized=value in quantized,
            step=step,
            discrete=is_whole and not step and value in discrete,
        )
    return result


def _step(value: ir.Value) -> float:
    """One quantization step of an output, in its own units."""
    while (mover := nodes.source(value, *families.RESHAPING, "Transpose", "Identity")) is not None:
        value = nodes.required(mover)
    if (dq := quantization.dq_of(value)) is not None:
        scale = values.array(dq.inputs[1])
        return 0.0 if scale is None else float(np.abs(scale.astype(np.float64)).max(initial=0))
    return 1.0 if values.dtype(value) in quantization.NARROW and nodes.source(value, *_QUANTIZING) else 0.0
