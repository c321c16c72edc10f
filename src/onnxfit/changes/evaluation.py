"""Computes tensors that depend on no input."""

from __future__ import annotations

import onnx_ir as ir

from onnxfit.graph import nodes, values
from onnxfit.graph.tensors import Array
from onnxfit.rewrite.optimizer import Context

_MOST_BYTES = 1 << 24


def computed(context: Context, value: ir.Value, known: dict[ir.Value, Array | None]) -> Array | None:
    """The contents of a tensor that depends on no input, also where folding it would have made the model larger."""
    if value in known:
        return known[value]
    node = value.producer()
    if node is None or nodes.bodies(node) or values.nominal_bytes(value) > _MOST_BYTES:
        return values.array(value)
    operands = {operand: computed(context, operand, known) for operand in nodes.present(node)}
    results = None
    if all(held is not None for held in operands.values()):
        stand_ins = {
            operand: ir.Value(name=operand.name, const_value=ir.tensor(held), type=operand.type)
            for operand, held in operands.items()
            if held is not None
        }
        outputs = [ir.Value(name=output.name, type=output.type) for output in node.outputs]
        inputs = [None if operand is None else stand_ins[operand] for operand in node.inputs]
        alone = ir.Node(
            node.domain, node.op_type, inputs, node.attributes.values(), outputs=outputs, version=node.version
        )
        results = context.evaluate(alone)
    known.update(dict.fromkeys(node.outputs) if results is None else zip(nodes.results(node), results))
    return known[value]
