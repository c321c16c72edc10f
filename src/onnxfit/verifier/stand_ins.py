"""Lets a model with ops that ONNX Runtime lacks run, so that the rest of it can be checked."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnxfit.graph import nodes, normalize, values
from onnxfit.ops import families
from onnxfit.verifier import fingerprints
from onnxfit.verifier.surgery import Copy

_RUNTIME_DOMAINS = ("com.microsoft", "ai.onnx.ml")


def foreign(model: ir.Model) -> list[ir.Node]:
    """The nodes whose op is neither the standard's, the runtime's own, nor a function of the model."""
    opset = normalize.default_opset(model)
    return [
        node
        for node in nodes.walk(model.graph)
        if node.op_identifier() not in model.functions
        and (not node.domain.startswith(_RUNTIME_DOMAINS) if node.domain else not normalize.schema(node.op_type, opset))
    ]


def substituted(model: ir.Model, original: ir.Model) -> ir.Model | None:
    """Each foreign node gives way to a made-up function, and what it read becomes an output.

    None if the model does not have the original's foreign nodes, or if their results cannot be made up.
    """
    copy = Copy(model)
    own = foreign(copy.model)
    patterns = foreign(original)
    if list(map(fingerprints.of_operator, own)) != list(map(fingerprints.of_operator, patterns)):
        return None
    for number, (node, pattern) in enumerate(zip(own, patterns)):
        graph = node.graph
        assert graph is not None
        if not nodes.present(node):
            return None
        for index, value in enumerate(nodes.present(node) if graph is copy.model.graph else ()):
            seen = copy.op("Identity", value)
            seen.name = f"input {index} of {node.op_type} number {number + 1}"
            seen.type = value.type
            graph.outputs.append(seen)
        for old, described in zip(nodes.results(node), nodes.results(pattern)):
            if (new := _made_up(copy, nodes.present(node)[0], nodes.present(pattern)[0], described)) is None:
                return None
            new.name = old.name
            new.type = old.type
            old.replace_all_uses_with(new, replace_graph_outputs=True)
        copy.place(graph, before=node)
        graph.remove(node, safe=True)
    return copy.model


def _made_up(copy: Copy, x: ir.Value, source: ir.Value, result: ir.Value) -> ir.Value | None:
    """`source` and `result` are the original's, so that both models get the same function."""
    kind = values.dtype(result) or values.dtype(source)
    if kind is None or kind.numpy().kind not in "biuf":
        return None
    if (shape := values.static_shape(result)) is not None and shape != values.static_shape(source):
        rng = np.random.default_rng(0)
        return copy.constant(
            rng.uniform(-1, 1, shape) if kind in families.FLOATS else rng.random(shape) < 0.5, kind.numpy()
        )
    if values.rank(result) not in (None, values.rank(source)):
        return None
    return copy.op("Cast", copy.op("Sin", copy.op("Cast", x, to=ir.DataType.FLOAT)), to=kind)
