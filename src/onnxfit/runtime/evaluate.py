"""Computes one node on constants, with the runtime's own kernel."""

from __future__ import annotations

import numpy as np
import onnx
import onnx_ir as ir

from onnxfit.graph import nodes, values
from onnxfit.graph.tensors import Array
from onnxfit.runtime import isolated
from onnxfit.runtime.base import RunError

_IR_VERSION = 10


def evaluate(node: ir.Node) -> list[Array] | None:
    """The outputs that are present, or None if the runtime cannot give them as plain arrays."""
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
