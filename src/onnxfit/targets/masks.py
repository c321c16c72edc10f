"""Finds the huge negative numbers that hide positions, whose exact size does not matter."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from onnxfit.graph import nodes, search, values
from onnxfit.graph.tensors import Array
from onnxfit.ops import families, parameters

_PASSES_ON = families.MOVING | {"Add", "Cast", "Concat", "Max", "Min", "Mul", "Neg", "Pad", "Sub", "Trilu", "Where"}
# These give the same for any number that is far below the others.
_HIDES = frozenset({"ArgMax", "Attention", "Softmax", "com.microsoft:MultiHeadAttention"})
_TAKES = _HIDES | families.COMPARISON | {"Shape"}


def held(value: ir.Value) -> Array | None:
    """The elements of a constant, or the one element of a ConstantOfShape."""
    fill = nodes.source(value, "ConstantOfShape")
    return values.array(value) if fill is None else parameters.fill_element(fill)


def filled(graph: ir.Graph, above: float) -> set[ir.Value]:
    """The constants of more than this size that only hide positions, and the tensors on their way."""
    fills = [value for value in _only_hiding(graph) if _is_fill(value, above)]
    reached = onward(fills)
    compared = {value: [n for n in value.consumers() if nodes.op(n) in families.COMPARISON] for value in fills}
    return onward(value for value in fills if all(reached.issuperset(node.inputs) for node in compared[value]))


def given(graph: ir.Graph) -> set[ir.Value]:
    """The inputs that are added to scores, in which callers put fills of their own, and the tensors on their way."""
    hiding = _only_hiding(graph)
    added = {x for x in graph.inputs if x in hiding and _is_added(x)}
    return onward(added - switches(graph))


def switches(graph: ir.Graph) -> set[ir.Value]:
    """The float inputs that are multiplied by a fill, and so hold 0 or 1."""
    fills = [value for value in _only_hiding(graph) if _is_fill(value, float(ir.DataType.FLOAT16.max))]
    factors = (x for fill in fills for node in fill.consumers() if nodes.op(node) == "Mul" for x in nodes.present(node))
    return {x for factor in factors for x in _origins(factor) if x.is_graph_input()}


def _is_added(value: ir.Value) -> bool:
    return any(
        nodes.op(node) == "Add" or (nodes.op(node) in families.MOVING and _is_added(node.outputs[0]))
        for node in value.consumers()
    )


def _only_hiding(graph: ir.Graph) -> dict[ir.Value, None]:
    """The float tensors whose elements go nowhere but into a Softmax or the like."""
    found: dict[ir.Value, None] = {}

    def hides(reader: ir.Node) -> bool:
        is_test = nodes.op(reader) == "Cast" and values.dtype(reader.outputs[0]) is ir.DataType.BOOL
        passes_on = nodes.op(reader) in _PASSES_ON and all(value in found for value in reader.outputs)
        return is_test or passes_on or nodes.op(reader) in _TAKES

    members = list(nodes.walk(graph))
    written = [value for node in reversed(members) for value in node.outputs]
    for value in dict.fromkeys([*written, *(value for node in members for value in nodes.present(node))]):
        if (
            values.dtype(value) in families.FLOATS
            and not value.is_graph_output()
            and all(map(hides, value.consumers()))
        ):
            found[value] = None
    return found


def _is_fill(value: ir.Value, above: float) -> bool:
    """A factor is a fill only beside zeros and ones. Beside what a layer computed, it is a scale."""
    if (numbers := held(value)) is None or not np.abs(numbers).max(initial=0) > above:
        return False
    factors = (x for node in value.consumers() if nodes.op(node) == "Mul" for x in nodes.present(node))
    origins = (origin for factor in factors for origin in _origins(factor))
    return all(x.producer() is None or held(x) is not None for x in origins)


def _origins(value: ir.Value) -> list[ir.Value]:
    """The floats that a tensor is put together from, by the ops that masks are made with."""
    reached = [value]
    for current in reached:
        if (node := nodes.source(current, *_PASSES_ON)) is not None:
            reached += [x for x in nodes.present(node) if values.dtype(x) in families.FLOATS and x not in reached]
    return [x for x in reached if nodes.source(x, *_PASSES_ON) is None]


def onward(start: Iterable[ir.Value]) -> set[ir.Value]:
    """These parts of a mask, and the tensors that they go into."""

    def results(value: ir.Value) -> list[ir.Value]:
        readers = value.consumers() if values.dtype(value) in families.FLOATS else ()
        return [result for reader in readers if nodes.op(reader) in _PASSES_ON for result in reader.outputs]

    return set(search.reachable(start, results))
