"""Finds the input lengths that a model already fails on, so that a rewrite need not work for them."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

import onnx_ir as ir

from onnxfit.graph import dims as symbolic
from onnxfit.graph import nodes, values
from onnxfit.graph.dims import Axis, Dim

_LONGEST_SEARCH = 256


class _Positive(NamedTuple):
    length: Dim

    def fails(self, given: dict[Axis, int]) -> bool:
        length = symbolic.substitute(self.length, given)
        return isinstance(length, int) and length <= 0


class _Matching(NamedTuple):
    """Two lengths that a Concat needs to be equal. A runtime may pass over an empty operand."""

    first: Dim
    second: Dim

    def fails(self, given: dict[Axis, int]) -> bool:
        first, second = (symbolic.substitute(length, given) for length in self)
        return isinstance(first, int) and isinstance(second, int) and first != second and min(first, second) > 0


_Demand: TypeAlias = _Positive | _Matching


def least_lengths(graph: ir.Graph) -> dict[Axis, int]:
    """For some axes of the inputs, a length below which every run fails. Shapes must be inferred."""
    found: list[_Demand] = []
    for node in _always_run(graph):
        found += map(_Positive, _must_be_positive(node))
        found += _joined(node)
    demands: dict[Axis, list[_Demand]] = defaultdict(list)
    for demand in dict.fromkeys(found):
        for axis in dict.fromkeys(axis for length in demand for axis in _input_axes(length)):
            demands[axis].append(demand)
    least = {axis: _first_to_meet(own, axis) for axis, own in demands.items()}
    return {axis: length for axis, length in least.items() if length}


def _first_to_meet(demands: list[_Demand], axis: Axis) -> int:
    possible = (n for n in range(_LONGEST_SEARCH) if not any(demand.fails({axis: n}) for demand in demands))
    return next(possible, _LONGEST_SEARCH)


def _joined(node: ir.Node) -> Iterator[_Matching]:
    """The skips of a U-Net match only where every pool has a whole window."""
    if nodes.op(node) != "Concat" or not (after := values.dims(node.outputs[0])):
        return
    joined = nodes.attribute(node, "axis", 0) % len(after)
    shapes = (known for value in node.inputs if (known := values.dims(value)) is not None)
    for one, other in itertools.pairwise(shapes):
        pairs = (pair for axis, pair in enumerate(zip(one, other)) if axis != joined)
        yield from (_Matching(first, second) for first, second in pairs if first != second)


def _always_run(graph: ir.Graph) -> Iterator[ir.Node]:
    """A runtime may skip a node that no output needs, and a subgraph may never run."""
    needed = set(graph.outputs)
    for node in reversed(graph):
        if not needed.isdisjoint(node.outputs):
            needed.update(nodes.reads(node))
            yield node


def _must_be_positive(node: ir.Node) -> list[Dim]:
    if nodes.op(node) not in ("Conv", "Reshape") or (after := values.dims(node.outputs[0])) is None:
        return []
    if nodes.op(node) == "Conv":
        return list(after[2:])
    if nodes.attribute(node, "allowzero"):  # ONNX Runtime then solves -1 from the lengths that are not 0
        return []
    before = values.dims(node.inputs[0])
    operand = values.contents(node.inputs[1])
    if before is None or operand is None or -1 not in (asked := operand.reshape(-1).tolist()):
        return []
    # -1 cannot be solved beside a length of 0. But a 0 in the operand copies a length, which may be another.
    return [length for axis, length in enumerate(after) if asked[axis] != -1 and zero_is_copied(length, before, axis)]


def zero_is_copied(length: Dim, before: symbolic.Dims, axis: int) -> bool:
    """Whether a Reshape that is asked for this length gets 0 when it is 0. It then copies the input's length."""
    if axis >= len(before):
        return False
    is_factor = symbolic.quotient(before[axis], length) is not None
    return is_factor or isinstance(symbolic.quotient(length, before[axis]), int)


def _input_axes(length: Dim) -> list[Axis]:
    atoms = symbolic.atoms_in(length)
    return [atom.axis for atom in atoms if atom.kind is symbolic.Kind.INPUT and atom.axis is not None]
