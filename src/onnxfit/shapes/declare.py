"""Writes inferred shapes into the model, for viewers and for compilers that do no inference."""

from __future__ import annotations

import onnx_ir as ir

from onnxfit.graph import nodes, save, tags, values
from onnxfit.ops import residuals
from onnxfit.shapes.labels import Labels

_BYTES_PER_DECLARATION = 32
_ALWAYS_AFFORDABLE = 6 << 10
_AFFORDABLE_SHARE_OF_WEIGHTS = 0.02


def declared_bytes(model: ir.Model) -> int:
    """About how much of the file the shapes of inner values take."""
    return sum(_cost(value) for value in _inner_values(model) if value.shape is not None)


def declare(model: ir.Model, *, allowance: int, refine_outputs: bool) -> None:
    """`allowance` is what the original declared, in bytes.

    Inner shapes are left out where they would cost noticeable size, time or memory, and `after_bands`.
    """
    inner = _inner_values(model)
    labels = Labels(model.graph.inputs, inner)
    room = allowance + _ALWAYS_AFFORDABLE + _AFFORDABLE_SHARE_OF_WEIGHTS * save.weight_bytes(model)
    does_harm = allowance == 0 and (_invites_slow_fusion(model.graph) or _has_growing_scores(model.graph))
    is_wanted = sum(map(_cost, inner)) <= room and not does_harm
    hidden = after_bands(model.graph)
    for value in inner:
        producer = value.producer()
        if producer is not None and producer.version:  # nothing else says what an unknown op writes
            value.shape = labels.shape(value) if is_wanted and value.type is not None and value not in hidden else None
    # An unknown op may read what its bodies declare.
    for body in (body for node in nodes.walk(model.graph) if node.version for body in nodes.bodies(node)):
        for value in (*body.inputs, *body.outputs):
            if value.shape is not None and (rank := values.rank(value)) is not None:
                value.shape = ir.Shape([None] * rank) if value in hidden else labels.shape(value)
    for value in model.graph.outputs:
        if (inferred := labels.shape(value)) is not None and not value.is_graph_input():
            _declare_output(value, inferred, refine=refine_outputs)


def _invites_slow_fusion(graph: ir.Graph) -> bool:
    """ONNX Runtime loses dynamic lengths at a Reshape. Declaring them would give it a fusion that it did not have."""
    sums = (node for node in nodes.walk(graph) if residuals.is_normalized_sum(node))
    return any(values.static_shape(node.outputs[0]) is None for node in sums)


def _has_growing_scores(graph: ir.Graph) -> bool:
    """With declared lengths, ONNX Runtime keeps one layer's buffers for the next, beside the scores of attention.

    That took 1.4 times the memory for a decoder's prompt.
    """
    shapes = (values.dims(node.outputs[0]) or () for node in nodes.walk(graph) if nodes.op(node) == "Softmax")
    return any(len(shape) > 2 and not any(isinstance(length, int) for length in shape[-2:]) for shape in shapes)


def _declare_output(value: ir.Value, inferred: ir.Shape, *, refine: bool) -> None:
    """Unless it is to be refined, only a shape that is declared wrongly is put right."""
    stated = value.shape
    if stated is None:
        value.shape = inferred if refine else None
    elif len(stated) != len(inferred):
        value.shape = inferred
    elif refine or any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in zip(stated, inferred)):
        value.shape = ir.Shape([new if isinstance(new, int) else old for old, new in zip(stated, inferred)])


def after_bands(graph: ir.Graph) -> set[ir.Value]:
    """The tensors whose batch a runtime cannot infer, since they follow a Loop over bands or a shape barrier.

    ONNX Runtime keeps a freed buffer for any later tensor that it knows to have the same shape, which
    can double a model's memory. So these shapes are not declared either.
    """
    found: set[ir.Value] = set()
    for node in nodes.walk(graph):
        hides = tags.LOOP in node.metadata_props or tags.SHAPE_BARRIER in node.metadata_props
        if hides or not found.isdisjoint(node.inputs):
            found.update(node.outputs)
    return found


def _inner_values(model: ir.Model) -> list[ir.Value]:
    return [v for node in nodes.walk(model.graph) for v in nodes.results(node) if not v.is_graph_output()]


def _cost(value: ir.Value) -> int:
    return len(values.name(value)) + _BYTES_PER_DECLARATION
