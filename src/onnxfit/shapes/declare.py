"""Writes inferred shapes into the model, for viewers and for compilers that do no inference."""

from __future__ import annotations

import onnx_ir as ir

from onnxfit.graph import nodes, save, tags, values
from onnxfit.graph.dims import Dim

_BYTES_PER_DECLARATION = 32
_ALWAYS_AFFORDABLE = 6 << 10


def declared_bytes(model: ir.Model) -> int:
    """About how much of the file the shapes of inner values take."""
    return sum(_cost(value) for value in _inner_values(model) if value.shape is not None)


def declare(model: ir.Model, *, allowance: int, refine_outputs: bool) -> None:
    """Inner shapes are left out where they would make a small model noticeably larger, and `after_bands`."""
    names: dict[Dim, str | None] = {}
    for value in model.graph.inputs:
        for dim, stated in zip(values.dims(value) or (), value.shape or ()):
            if isinstance(stated, ir.SymbolicDim):
                names[dim] = stated.value

    def spelled(value: ir.Value) -> ir.Shape | None:
        known = values.dims(value)
        return None if known is None else ir.Shape([d if isinstance(d, int) else names.get(d) for d in known])

    inner = _inner_values(model)
    affordable = sum(map(_cost, inner)) <= allowance + _ALWAYS_AFFORDABLE + save.weight_bytes(model) // 50
    hidden = after_bands(model.graph)
    for value in inner:
        producer = value.producer()
        if producer is not None and producer.version:  # nothing else says what an unknown op writes
            value.shape = spelled(value) if affordable and value not in hidden else None
    for graph in nodes.graphs(model.graph)[1:]:
        for value in (*graph.inputs, *graph.outputs):
            if value.shape is not None and values.dims(value) is not None:
                rank = len(values.dims(value) or ())
                value.shape = ir.Shape([None] * rank) if value in hidden else spelled(value)
    for value in model.graph.outputs:
        if (inferred := spelled(value)) is None or value.is_graph_input():
            continue
        pairs = zip(value.shape or (), inferred)
        if not refine_outputs and not any(isinstance(a, int) and isinstance(b, int) and 0 <= a != b for a, b in pairs):
            continue  # only a length that is declared wrongly is put right
        if value.shape is not None and len(value.shape) == len(inferred):
            inferred = ir.Shape([new if isinstance(new, int) else old for old, new in zip(value.shape, inferred)])
        value.shape = inferred


def after_bands(graph: ir.Graph) -> set[ir.Value]:
    """The tensors whose batch a runtime cannot infer, since they follow a Loop over bands or a veil.

    ONNX Runtime keeps a freed buffer for any later tensor that it knows to have the same shape, which
    can double a model's memory. So these shapes are not declared either.
    """
    found: set[ir.Value] = set()
    for node in nodes.walk(graph):
        hides = node.metadata_props.get(tags.LOOP) == tags.BANDS or tags.VEIL in node.metadata_props
        if hides or not found.isdisjoint(node.inputs):
            found.update(node.outputs)
    return found


def _inner_values(model: ir.Model) -> list[ir.Value]:
    return [v for node in nodes.walk(model.graph) for v in nodes.results(node) if not v.is_graph_output()]


def _cost(value: ir.Value) -> int:
    return len(values.name(value)) + _BYTES_PER_DECLARATION
