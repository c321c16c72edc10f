"""Patterns of nodes, written as data.

    SILU = Op("Mul", "x", Op("Sigmoid", "x"))

    if (found := SILU.match(node)) is not None:
        x = found["x"]

A string stands for any value, and for the same one wherever it is repeated. A number stands for a
constant that is exactly that number. Operands of commutative ops match in either order. Nothing outside
a match may read what is inside it, so all of its nodes go when the last one is replaced.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import EllipsisType
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import onnx_ir as ir

from onnxfit.graph import internals, nodes, values
from onnxfit.rewrite import patterns


@dataclass(frozen=True)
class Match:
    """The values that a pattern named. `private` are the nodes that nothing outside the match reads."""

    captures: Mapping[str, ir.Value] = field(default_factory=dict)
    private: tuple[ir.Node, ...] = ()
    shared: tuple[ir.Node, ...] = ()

    def __getitem__(self, name: str) -> ir.Value:
        return self.captures[name]

    def get(self, name: str) -> ir.Value | None:
        """None for a name from an alternative that was not taken."""
        return self.captures.get(name)

    def node(self, name: str) -> ir.Node:
        """The node of a named `Op`."""
        producer = self[name].producer()
        assert producer is not None
        return producer

    def number(self, name: str) -> float:
        """The number of a named `Scalar`."""
        number = values.scalar(self[name])
        assert number is not None
        return number


class Pattern:
    """Describes a value by how it is computed."""

    def match(self, node: ir.Node) -> Match | None:
        """The first way in which the node's first output fits."""
        fits = self.search(node.outputs[0], None, Match())
        return next((found for found in fits if _is_closed(found, node)), None)

    def named(self, name: str) -> Pattern:
        return _Named(name, self)

    def search(self, value: ir.Value, reader: ir.Node | None, found: Match) -> Iterator[Match]:
        """Every way to extend `found` so that the value, an input of `reader`, fits."""
        raise NotImplementedError


Operand: TypeAlias = Pattern | str | float


@dataclass(frozen=True)
class Where(Pattern):
    """Any value that passes a test."""

    test: Callable[[ir.Value], bool]

    def search(self, value: ir.Value, reader: ir.Node | None, found: Match) -> Iterator[Match]:
        if self.test(value):
            yield found


@dataclass(frozen=True)
class Constant(Pattern):
    """Any constant."""

    def search(self, value: ir.Value, reader: ir.Node | None, found: Match) -> Iterator[Match]:
        if values.is_constant(value):
            yield found


@dataclass(frozen=True)
class Scalar(Pattern):
    """A constant of one element that does not raise its reader's rank: any, or this number as its type rounds it."""

    number: float | None = None

    def search(self, value: ir.Value, reader: ir.Node | None, found: Match) -> Iterator[Match]:
        held = _scalar(value, reader)
        if held is not None and (self.number is None or patterns.is_number(held, self.number, value)):
            yield found


class OneOf(Pattern):
    """Alternatives, tried in order. `OneOf(Op("Cast", x), x)` makes a step optional."""

    def __init__(self, *alternatives: Operand) -> None:
        self.alternatives = tuple(map(_pattern, alternatives))

    def search(self, value: ir.Value, reader: ir.Node | None, found: Match) -> Iterator[Match]:
        for alternative in self.alternatives:
            yield from alternative.search(value, reader, found)


class Op(Pattern):
    """The first output of a node. A last operand `...` allows further inputs.

    Keywords are attributes that have to have these values, whether stated or by default. `where` tests the
    node. A `shared` node may have readers outside the match, and then stays.
    """

    def __init__(
        self,
        op: str,
        *operands: Operand | EllipsisType,
        where: Callable[[ir.Node], bool] = lambda _: True,
        shared: bool = False,
        **attributes: Any,
    ) -> None:
        self.op = op
        self.operands = tuple(_pattern(operand) for operand in operands if not isinstance(operand, EllipsisType))
        self.takes_more = ... in operands
        self.where = where
        self.shared = shared
        self.attributes = attributes

    def search(self, value: ir.Value, reader: ir.Node | None, found: Match) -> Iterator[Match]:
        node = nodes.source(value, self.op)
        if node is None or node.outputs[0] is not value:
            return
        count = len(self.operands)
        inputs = [operand for operand in node.inputs[:count] if operand is not None]
        has_more = any(operand is not None for operand in node.inputs[count:])
        if len(inputs) < count or (has_more and not self.takes_more):
            return
        if not all(_has_attribute(node, name, wanted) for name, wanted in self.attributes.items()):
            return
        if self.shared:
            found = replace(found, shared=(*found.shared, node))
        else:
            found = replace(found, private=(*found.private, node))
        swaps = patterns.commutes(node) and count == 2 and inputs[0] is not inputs[1]
        for order in (inputs, inputs[::-1]) if swaps else (inputs,):
            for whole in _search_each(self.operands, [_Read(operand, node) for operand in order], found):
                if self.where(node):
                    yield whole


class Product(Pattern):
    """The factors, and the number `times`, multiplied in any order and grouping.

    The number may also be written as a division by its reciprocal.
    """

    def __init__(self, *factors: Operand, times: float | None = None) -> None:
        self.factors = tuple(map(_pattern, factors))
        self.times = times

    def search(self, value: ir.Value, reader: ir.Node | None, found: Match) -> Iterator[Match]:
        for tree in _trees(_Read(value, reader), len(self.factors), self.times):
            extended = replace(found, private=(*found.private, *tree.nodes))
            for order in dict.fromkeys(itertools.permutations(tree.factors)):
                yield from _search_each(self.factors, order, extended)


@dataclass(frozen=True)
class _Named(Pattern):
    name: str
    inner: Pattern | None = None

    def search(self, value: ir.Value, reader: ir.Node | None, found: Match) -> Iterator[Match]:
        if found.captures.get(self.name, value) is not value:
            return
        found = replace(found, captures={**found.captures, self.name: value})
        yield from [found] if self.inner is None else self.inner.search(value, reader, found)


class _Read(NamedTuple):
    value: ir.Value
    reader: ir.Node | None


class _Tree(NamedTuple):
    factors: tuple[_Read, ...]
    nodes: tuple[ir.Node, ...]


def _pattern(operand: Operand) -> Pattern:
    if isinstance(operand, Pattern):
        return operand
    return _Named(operand) if isinstance(operand, str) else Scalar(operand)


def _search_each(wanted: Sequence[Pattern], reads: Sequence[_Read], found: Match) -> Iterator[Match]:
    if not wanted:
        yield found
        return
    for extended in wanted[0].search(reads[0].value, reads[0].reader, found):
        yield from _search_each(wanted[1:], reads[1:], extended)


def _trees(top: _Read, count: int, times: float | None) -> Iterator[_Tree]:
    """Every way to read a value as `count` factors and the number."""
    if count == 1 and times is None:
        yield _Tree((top,), ())
        return
    if (node := nodes.source(top.value, "Mul", "Div")) is None:
        return
    if times is not None and (rest := _scaled_operand(node, times)) is not None:
        for tree in _trees(_Read(rest, node), count, None):
            yield _Tree(tree.factors, (node, *tree.nodes))
    if nodes.op(node) == "Div":
        return
    left = _Read(nodes.required(node, 0), node)
    right = _Read(nodes.required(node, 1), node)
    for on_left in range(1, count):
        for left_times, right_times in dict.fromkeys([(times, None), (None, times)]):
            for first in _trees(left, on_left, left_times):
                for second in _trees(right, count - on_left, right_times):
                    yield _Tree(first.factors + second.factors, (node, *first.nodes, *second.nodes))


def _scaled_operand(node: ir.Node, times: float) -> ir.Value | None:
    """x, if the node is `x * times` or `x / (1 / times)`."""
    if (pair := patterns.with_scalar(node)) is None:
        return None
    x, number = pair
    kind = values.dtype(x)
    if kind is None or not kind.is_floating_point():  # an integer division rounds
        return None
    return x if patterns.is_number(number, times if nodes.op(node) == "Mul" else 1 / times, x) else None


def _scalar(value: ir.Value, reader: ir.Node | None) -> float | None:
    if (number := values.scalar(value)) is None:
        return None
    others = [] if reader is None else [other for other in nodes.present(reader) if other is not value]
    return number if not others or any(patterns.keeps_shape(other, value) for other in others) else None


def _has_attribute(node: ir.Node, name: str, wanted: Any) -> bool:
    found = patterns.attribute_or_default(node, name)
    if isinstance(wanted, float):  # attributes are stored in single precision
        return isinstance(found, int | float) and bool(np.float32(found) == np.float32(wanted))
    if isinstance(wanted, list | tuple):
        return isinstance(found, list | tuple) and list(found) == list(wanted)
    return bool(found == wanted)


def _is_closed(found: Match, root: ir.Node) -> bool:
    inside = {*found.private, *found.shared}
    for node in found.private:
        if node is root:
            continue
        if node.graph is not root.graph:
            return False
        for value in node.outputs:
            if value.is_graph_output() or any(reader not in inside for reader, _ in internals.uses(value)):
                return False
    return True
