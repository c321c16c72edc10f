"""Reading nodes and walking graphs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import onnx_ir as ir

from onnxfit.graph import search, values

_GRAPH = ir.AttributeType.GRAPH
_GRAPHS = ir.AttributeType.GRAPHS


def op(node: ir.Node) -> str:
    """The key into op tables: `Relu`, `com.microsoft:Gelu`, or `:Warp` for a plugin with no domain.

    The loader gives `node.version` only to standard ops whose meaning at that opset is known.
    """
    return node.op_type if node.version else f"{node.domain}:{node.op_type}"


def opset(node: ir.Node) -> int:
    """0 for an op that is not standard, since no opset's changes apply to it."""
    return 0 if node.version is None else node.version


def label(node: ir.Node) -> str:
    """What reports call the node; many exporters leave nodes unnamed."""
    return node.name or next((output.name for output in node.outputs if output.name), node.op_type)


def named(node: ir.Node) -> str:
    """For a message, such as Conv 'stem'."""
    return f"{node.op_type} '{label(node)}'"


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    found = node.attributes.data.get(name)
    return default if found is None else found.value


def operand(node: ir.Node, index: int) -> ir.Value | None:
    """An optional input."""
    inputs = node.inputs
    return inputs[index] if index < len(inputs) else None


def required(node: ir.Node, index: int = 0) -> ir.Value:
    if (value := operand(node, index)) is None:
        raise ValueError(f"{named(node)} lacks input {index}")
    return value


def present(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None]


def results(node: ir.Node) -> list[ir.Value]:
    """The outputs that are not left out."""
    return [value for value in node.outputs if value.name]


def source(value: ir.Value | None, *ops: str) -> ir.Node | None:
    """The value's producer, if it is one of these ops."""
    producer = None if value is None else value.producer()
    return producer if producer is not None and op(producer) in ops else None


def private_source(value: ir.Value | None, *ops: str) -> ir.Node | None:
    """As `source`, where nothing else reads the value, so the producer goes when its reader does."""
    producer = source(value, *ops)
    return producer if producer is not None and value is not None and values.sole_reader(value) else None


def before_copies(value: ir.Value) -> ir.Value:
    """What a run of Identity nodes starts from."""
    while (copy := source(value, "Identity")) is not None:
        value = required(copy)
    return value


def downstream(start: Iterable[ir.Value]) -> Iterator[ir.Value]:
    """These values and all that depend on them, the nearest first."""
    return search.reachable(start, lambda value: (x for reader in value.consumers() for x in results(reader)))


def upstream(start: Iterable[ir.Value], through: Callable[[ir.Node], bool] = lambda _: True) -> Iterator[ir.Value]:
    """These values and all that they are computed from, as far back as the nodes pass the test `through`."""

    def operands(value: ir.Value) -> list[ir.Value]:
        writer = value.producer()
        return reads(writer) if writer is not None and through(writer) else []

    return search.reachable(start, operands)


def bodies(node: ir.Node) -> list[ir.Graph]:
    found = []
    for attr in node.attributes.data.values():
        kind = attr.type
        if kind is _GRAPH and attr.value is not None:
            found.append(attr.value)
        elif kind is _GRAPHS and attr.value is not None:
            found.extend(attr.value)
    return found


def graphs(graph: ir.Graph) -> list[ir.Graph]:
    """The graph and all the graphs nested in it, outermost first."""
    found = [graph]
    for current in found:
        for node in current:
            found += bodies(node)
    return found


def walk(graph: ir.Graph) -> Iterator[ir.Node]:
    """Every node in order, each followed by the nodes of its bodies."""
    for node in graph:
        yield node
        for body in bodies(node):
            yield from walk(body)


def captured(node: ir.Node) -> list[ir.Value]:
    """Values from outside that the node's bodies read."""
    inner = dict.fromkeys(graph for body in bodies(node) for graph in graphs(body))
    read = (value for graph in inner for member in graph for value in present(member))
    return list(dict.fromkeys(value for value in read if value.graph not in inner))


def reads(node: ir.Node) -> list[ir.Value]:
    """Everything that has to exist before the node runs."""
    return present(node) + captured(node) if bodies(node) else present(node)


def fed_inputs(graph: ir.Graph) -> list[ir.Value]:
    """The inputs that a caller has to supply."""
    return [value for value in graph.inputs if value.const_value is None]
