"""Puts the written bands of planned regions into the graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import onnx_ir as ir

from onnxfit.graph import nodes
from onnxfit.ops import families
from onnxfit.qdq.units import Unit
from onnxfit.rewrite.editor import Editor
from onnxfit.splitting.regions import Region


def reorder(editor: Editor, order: Sequence[Unit]) -> None:
    """Each region's nodes become neighbours, so that its bands can go in one place."""
    for node in dict.fromkeys(node for unit in order for node in unit.nodes):
        assert node.graph is not None
        editor.at_end(node.graph).move(node)


def replace_region(editor: Editor, region: Region, write: Callable[[ir.Node], Sequence[ir.Value]]) -> None:
    """`write` gets the node to write before, and returns the region's outputs.

    Regions are replaced from the last to the first, so the tensors that each was planned on are still there.
    """
    anchor = region.layers[-1].unit.node
    editor.before(anchor)
    shared = _shared_with_later_units(region)
    for old, new in zip(region.outputs, write(anchor), strict=True):
        editor.replace(old, new)
    for dq in shared:
        if dq is not anchor:
            editor.before(anchor).move(dq)
    for layer in region.layers:
        for value in layer.unit.writes:
            editor.release(value)  # also those that nothing read before


def _shared_with_later_units(region: Region) -> list[ir.Node]:
    """The DQs of the region's outputs that groups outside it have too. They stay, and have to follow the bands."""
    members = dict.fromkeys(node for layer in region.layers for node in layer.unit.nodes)
    return [
        node
        for node in members
        if nodes.op(node) in families.DEQUANTIZE
        and node.inputs[0] in region.outputs
        and any(reader not in members for reader in node.outputs[0].consumers())
    ]
