"""Every use of onnx-ir's private fields. Each answers in constant time what its public API answers in linear time."""

from __future__ import annotations

from collections.abc import Collection

import onnx_ir as ir


def uses(value: ir.Value) -> Collection[tuple[ir.Node, int]]:
    """Each reader with its input index, as a live view.

    `Value.uses()` copies, which is quadratic for a constant that thousands of nodes share.
    """
    return value._uses.keys()


def next_node(node: ir.Node) -> ir.Node | None:
    """None for the last node of its graph."""
    assert node.graph is not None
    return node.graph._nodes._value_ids_to_boxes[id(node)].next.value
