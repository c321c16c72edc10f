"""Follows quantized tensors through the ops that only move or pick their elements."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from onnxfit.graph import nodes, search
from onnxfit.ops import families
from onnxfit.qdq import quantization

MOVERS = families.MOVING - {"Identity"} | {"Concat", "Resize", "MaxPool", "ReduceMax", "ReduceMin"}


def data_inputs(node: ir.Node) -> range:
    return range(len(node.inputs) if nodes.op(node) == "Concat" else 1)


def why_not_a_move(node: ir.Node) -> str | None:
    """None if every output element is an input element, picked by position or by order."""
    op = nodes.op(node)
    if op not in MOVERS:
        return f"{node.op_type} computes new values"
    if op == "MaxPool" and len(nodes.results(node)) > 1:
        return "its indices are used"
    if op == "Resize":
        if nodes.attribute(node, "mode", "nearest") != "nearest":
            return "only a nearest Resize copies its elements"
        if nodes.attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize":
            return "crop and resize can write an extrapolation value"
    return None


def moved_by(node: ir.Node) -> list[ir.Value]:
    return [*(nodes.required(node, index) for index in data_inputs(node)), *nodes.results(node)]


def connected(start: ir.Value) -> Iterator[ir.Value]:
    """The tensors that hold the same integers, rearranged; nearest first."""

    def rearrangements(value: ir.Value) -> Iterator[ir.Value]:
        for node in (value.producer(), *value.consumers()):
            if node is not None and why_not_a_move(node) is None and value in (moved := moved_by(node)):
                yield from moved

    return search.reachable([start], rearrangements)


def witness(start: ir.Value) -> ir.Node | None:
    """The nearest Q or DQ that says on which grid these integers lie."""
    for value in connected(start):
        readers = (node for node, index in value.uses() if index == 0 and quantization.is_dq(node))
        for node in (quantization.q_of(value), *readers):
            if quantization.sound_grid(node) is not None:
                return node
    return None
