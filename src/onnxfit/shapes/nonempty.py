"""Finds the input lengths that a model already fails on, so that a rewrite need not work for them."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from onnxfit.graph import dims as symbolic
from onnxfit.graph import nodes, values
from onnxfit.graph.dims import Axis, Dim

_LONGEST_SEARCH = 256


def least_lengths(graph: ir.Graph) -> dict[Axis, int]:
    """For some axes of the inputs, a length below which every run fails. Shapes must be inferred."""
    least: dict[Axis, int] = {}
    required = (length for node in _always_run(graph) for length in _must_be_positive(node))
    for length in dict.fromkeys(required):
        for axis in _input_axes(length):
            while least.get(axis, 0) < _LONGEST_SEARCH and _is_empty(length, axis, least.get(axis, 0)):
                least[axis] = least.get(axis, 0) + 1
    return least


def _is_empty(length: Dim, axis: Axis, axis_length: int) -> bool:
    result = symbolic.substitute(length, {axis: axis_length})
    return isinstance(result, int) and result <= 0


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
    found = []
    atoms = [atom for term in symbolic.terms_of(length) for atom in term.atoms]
    seen = set(atoms)
    for atom in atoms:
        if atom.kind is symbolic.Kind.INPUT and atom.axis is not None:
            found.append(atom.axis)
        inner = [member for argument in atom.arguments for term in symbolic.terms_of(argument) for member in term.atoms]
        atoms += [member for member in dict.fromkeys(inner) if member not in seen]
        seen.update(inner)
    return found
