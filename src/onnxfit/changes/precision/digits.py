"""Finds the arithmetic that needs more than float16's three digits, however small its numbers were in a trial."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

import onnx_ir as ir

from onnxfit.changes.precision import growth
from onnxfit.changes.precision.growth import BOUNDED, PRODUCTS, Growth
from onnxfit.graph import nodes, values
from onnxfit.ops import families, ranks

# Below this, float16 holds an angle to within 0.004.
_LARGEST_ANGLE = 16
# A product over so few terms scales coordinates or times. It is no trained layer.
_FEW_TERMS = 4

_WAVES = frozenset({"Cos", "Sin", "Tan"})
_LAYERS = families.CONVOLUTION | families.POOL | {"Attention", "ConvTranspose", "GRU", "LSTM", "RNN"}
# The operands that say where, or which.
_ADDRESSES = {
    **dict.fromkeys(("Ceil", "Floor", "Mod", "OneHot", "Range", "Round"), slice(None)),
    **dict.fromkeys(("GridSample", "com.microsoft:GridSample", "MaxRoiPool", "RoiAlign"), slice(1, 2)),
}


def angles(members: list[ir.Node], sizes: Mapping[ir.Value, float], grown: Growth) -> Iterator[ir.Node]:
    """The waves whose angle may be large, and what computes it.

    An angle that is summed along a signal also sums the errors of all the layers before it.
    """
    given = _as_given(members)
    waves = [node for node in members if nodes.op(node) in _WAVES]
    for wave in waves:
        angle = nodes.required(wave)
        if angle in given or grown.degree(angle) > 0 or sizes.get(angle, 0) > _LARGEST_ANGLE:
            near = _writers([angle], through_layers=False)
            sums = [nodes.required(node) for node in near if nodes.op(node) == "CumSum" or node in grown.growing_sums]
            yield from (wave, *near, *_writers(sums, through_layers=True))


def addresses(members: list[ir.Node]) -> Iterator[ir.Node]:
    """The nodes that read floats as coordinates or as whole numbers, and what computes those since the last layer."""
    given = _as_given(members)
    wanted: list[ir.Value] = []
    for node in members:
        op = nodes.op(node)
        operands = [x for x in node.inputs[_ADDRESSES.get(op, slice(0))] if x is not None]
        if op == "Cast" and _is_wide_integer(node.outputs[0]):
            operands = nodes.present(node)
        elif op in families.COMPARISON:
            operands = [x for x in nodes.present(node) if x in given]
        if any(map(_is_single, operands)):
            yield node
        wanted += nodes.present(node)[1:] if op in families.RESIZE else operands
    yield from _writers(wanted, through_layers=False)


def counts(members: list[ir.Node], sizes: Mapping[ir.Value, float]) -> Iterator[ir.Node]:
    """Arithmetic on whole numbers alone, such as positions. float16 has no odd number above 2048."""
    whole: set[ir.Value] = set()
    for node in members:
        op = nodes.op(node)
        floats = [value for value in nodes.present(node) if _is_single(value) and not values.is_constant(value)]
        starts = op == "Range" or (op == "Cast" and _casts_a_count(node, sizes))
        if starts or (floats and whole.issuperset(floats) and op not in _LAYERS):
            yield node
            whole.update(node.outputs if op not in BOUNDED else ())


def _casts_a_count(cast: ir.Node, sizes: Mapping[ir.Value, float]) -> bool:
    """Flags, pixels that arrive as int32, and the sums of integer layers are no counts."""
    x = nodes.required(cast)
    is_flag = sizes.get(cast.outputs[0]) == 1 and values.contents(x) is None
    is_measured = values.rank(x) == ranks.PICTURE or nodes.source(x, "MatMulInteger", "ConvInteger") is not None
    return _is_wide_integer(x) and not is_flag and not is_measured


def _is_single(value: ir.Value) -> bool:
    return values.dtype(value) is ir.DataType.FLOAT


def _is_wide_integer(value: ir.Value) -> bool:
    return (kind := values.dtype(value)) is not None and kind.is_integer() and kind.bitwidth > 8


def _is_layer(node: ir.Node) -> bool:
    if nodes.op(node) in PRODUCTS:
        return not all(isinstance(length, int) and length <= _FEW_TERMS for length in growth.whole_lengths(node))
    return nodes.op(node) in _LAYERS


def _as_given(members: list[ir.Node]) -> set[ir.Value]:
    """The tensors that are as large as the caller's inputs make them, with no trained layer in between."""
    found = {x for node in members for x in nodes.present(node) if x.is_graph_input() and _is_single(x)}
    for node in members:
        is_cast = nodes.op(node) == "Cast" and _is_wide_integer(nodes.required(node))
        if is_cast or (not found.isdisjoint(node.inputs) and nodes.op(node) not in BOUNDED and not _is_layer(node)):
            found.update(filter(_is_single, node.outputs))
    return found


def _writers(tensors: Iterable[ir.Value], *, through_layers: bool) -> list[ir.Node]:
    """The nodes that the float tensors come from."""
    found: dict[ir.Node, None] = {}
    pending = list(tensors)
    while pending:
        value = pending.pop()
        node = value.producer()
        if node is not None and node not in found and _is_single(value) and (through_layers or not _is_layer(node)):
            found[node] = None
            pending += [*nodes.present(node), *(output for body in nodes.bodies(node) for output in body.outputs)]
    return list(found)
