"""Computes one node on constants, with the runtime's own kernel."""

from __future__ import annotations

import numpy as np
import onnx
import onnx_ir as ir

from onnxfit.graph import nodes, values
from onnxfit.graph.tensors import Array
from onnxfit.ops import parameters
from onnxfit.runtime import isolated
from onnxfit.runtime.base import RunError

_IR_VERSION = 10


def evaluate(node: ir.Node) -> list[Array] | None:
    """The outputs that are present, or None if the runtime cannot give them as plain arrays."""
    if _traps(node) or _crops_a_whole_axis(node):
        return None
    graph = onnx.GraphProto(name="fold", node=[ir.serde.serialize_node(node)])
    for value in dict.fromkeys(nodes.present(node)):
        stored = onnx.numpy_helper.from_array(np.asarray(values.array(value)), values.name(value))
        graph.initializer.append(stored)
    written = nodes.results(node)
    graph.output.extend(onnx.ValueInfoProto(name=values.name(value)) for value in written)
    opsets = [onnx.helper.make_opsetid(node.domain, node.version or 1)]
    model = onnx.ModelProto(ir_version=_IR_VERSION, graph=graph, opset_import=opsets)
    try:
        outputs = list(isolated.run_once(model.SerializeToString()).values())
    except RunError:
        return None
    for value, output in zip(written, outputs):
        expected = values.dtype(value)
        if not isinstance(output, np.ndarray) or expected is None or output.dtype != expected.numpy():
            return None
    return outputs


def _traps(node: ir.Node) -> bool:
    """An integer division by 0, or of the least number by -1, ends the whole process."""
    if nodes.op(node) not in ("Div", "Mod"):
        return False
    dividend, divisor = (np.asarray(values.array(value)) for value in node.inputs)
    if divisor.dtype.kind not in "iu":
        return False
    overflows = divisor.dtype.kind == "i" and (divisor == -1).any() and (dividend == np.iinfo(divisor.dtype).min).any()
    return bool(overflows or not divisor.all())


def _crops_a_whole_axis(node: ir.Node) -> bool:
    """ONNX Runtime 1.22 leaves the result of such a Pad unwritten, so it would hold whatever was in that memory."""
    if nodes.op(node) != "Pad":
        return False
    if (widths := parameters.pad_widths(node)) is None:
        return True
    shape = values.known_array(nodes.required(node)).shape
    return any(0 < length <= -min(before, 0) - min(after, 0) for length, (before, after) in zip(shape, widths))
