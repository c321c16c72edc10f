"""What work other than multiply-adds costs. Every time is counted in multiply-adds at the machine's peak.

The figures are those of ONNX Runtime on x86-64, and docs/speed.md says how they were measured.
"""

from __future__ import annotations

import math

import onnx_ir as ir

from onnxfit.analysis import measures
from onnxfit.graph import nodes, values

# For starting a node.
NODE = 60_000
# For each byte that a node reads or writes.
BYTE = 1.5
# For each run of neighbouring elements that a Gather copies.
PICK = 300
# For each element: one pass of a cheap elementwise op, and one change into or out of the blocked layout.
PASS = 8
REORDER = 12
# For each element of the larger of its input and its output, where a plain kernel takes much more than one pass.
SLOW_KERNELS = {
    **{"Pow": 20, "ReduceSum": 30, "Where": 40, "Sign": 70, "GatherElements": 80},
    **{"DepthToSpace": 100, "PRelu": 100, "ReduceMean": 100, "Resize": 200},
    **{"Sin": 140, "Cos": 140, "Log": 160, "Elu": 170, "Softplus": 1200, "Mish": 1200},
}


def plain_kernel(node: ir.Node) -> int:
    """The time of a node without multiply-adds that runs outside the blocked layout."""
    return _per_element(node) * _elements(node)


def beyond_bytes(node: ir.Node) -> int:
    """The time that a slow plain kernel takes on top of moving its bytes."""
    return 0 if _per_element(node) <= PASS else plain_kernel(node)


def picks(gather: ir.Node) -> float:
    from_axis = values.nominal_shape(nodes.required(gather))[nodes.attribute(gather, "axis", 0) :]
    return PICK * measures.elements(gather.outputs[0]) / max(math.prod(from_axis[1:]), 1)


def _per_element(node: ir.Node) -> int:
    op = nodes.op(node)
    if op == "Resize" and nodes.attribute(node, "mode", "nearest") == "nearest":
        return 2 * PASS
    if op.startswith("Reduce") and measures.length(node.outputs[0]) != 1:  # only a reduction over channels is slow
        return PASS
    return SLOW_KERNELS.get(op, PASS)


def _elements(node: ir.Node) -> int:
    whole = () if nodes.op(node) == "GatherElements" else node.inputs[:1]
    return max((measures.elements(value) for value in (*whole, *node.outputs) if value is not None), default=0)
