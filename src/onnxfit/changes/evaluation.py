"""Computes tensors that depend on no input."""

from __future__ import annotations

import onnx_ir as ir

from onnxfit.cleanup import evaluation
from onnxfit.graph import nodes, values
from onnxfit.graph.tensors import Array
from onnxfit.ops import families
from onnxfit.rewrite.optimizer import Context

_MOST_BYTES = 1 << 24


def computed(context: Context, wanted: ir.Value) -> Array | None:
    """The contents of a tensor that depends on no input, also where folding it would have made the model larger."""
    known: dict[ir.Value, Array] = {}
    pending = [wanted]
    while pending:
        value = pending[-1]
        node = value.producer()
        if value in known:
            pending.pop()
        elif (held := values.array(value)) is not None:
            known[value] = held
        elif node is None or nodes.bodies(node) or families.is_random(node) or _is_too_large(value):
            return None
        elif missing := [operand for operand in nodes.present(node) if operand not in known]:
            pending += missing
        elif (results := context.evaluate(evaluation.on_constants(node, known))) is not None:
            known.update(zip(nodes.results(node), results, strict=True))
        else:
            return None
    return known[wanted]


def _is_too_large(value: ir.Value) -> bool:
    return values.nominal_bytes(value) > _MOST_BYTES
