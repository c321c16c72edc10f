"""The main graph as the quantizer sees it: nodes, each with the Relu that its grid makes unnecessary."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from onnxfit.graph import nodes, values
from onnxfit.linear import LinearLayer
from onnxfit.ops import families, parameters

# Of these ops every input is data. Of the others only the first is.
_MANY_INPUTS = families.BROADCASTING | {"Concat", "MatMul"}
# Every element of the result is one of the input's, so both can have one grid.
COPYING = families.MOVING | families.RESIZE | {"MaxPool", "Pad"}


@dataclass(frozen=True, eq=False)
class Unit:
    """`inputs` are the float32 tensors that it reads as data, by position. `outputs` follow the `activation`."""

    node: ir.Node
    op: str
    inputs: dict[int, ir.Value]
    outputs: tuple[ir.Value, ...]
    activation: ir.Node | None
    layer: LinearLayer | None

    @property
    def is_table(self) -> bool:
        """Whether it looks up rows, or columns, of a float32 matrix."""
        table = self.inputs.get(0)
        return self.op == "Gather" and values.is_constant(table) and values.rank(table) == 2


def of(graph: ir.Graph) -> list[Unit]:
    units = []
    absorbed = set()
    for node in graph:
        if node not in absorbed:
            units.append(_unit(node))
            absorbed.add(units[-1].activation)
    return units


def is_float(value: ir.Value | None) -> bool:
    return values.dtype(value) is ir.DataType.FLOAT


def _unit(node: ir.Node) -> Unit:
    op = nodes.op(node)
    layer = LinearLayer.of(node)
    if layer is not None and stored_weight(layer) is None:
        layer = None
    data = node.inputs if op in _MANY_INPUTS and layer is None else node.inputs[:1]
    inputs = {index: value for index, value in enumerate(data) if value is not None and is_float(value)}
    activation = _activation_after(node) if layer is not None or op in ("Add", "Mul") else None
    outputs = tuple(filter(is_float, nodes.results(activation or node)))
    return Unit(node, op, inputs, outputs, activation, layer)


def _activation_after(node: ir.Node) -> ir.Node | None:
    reader = values.sole_reader(node.outputs[0])
    if reader is None or nodes.op(reader) not in ("Relu", "Clip") or reader.inputs[0] is not node.outputs[0]:
        return None
    bounds = parameters.clip_bounds(reader)
    return reader if bounds is not None and bounds[0] == 0 < bounds[1] else None


def stored_weight(layer: LinearLayer) -> ir.Value | None:
    """The constant that is the layer's weight. That of a MatMul may be transposed, as a tied embedding is."""
    weight = layer.weight
    if layer.op == "MatMul" and (flip := nodes.source(weight, "Transpose")) is not None:
        weight = nodes.required(flip) if list(nodes.attribute(flip, "perm", (1, 0))) == [1, 0] else weight
    return weight if values.is_constant(weight) else None
