"""Puts the written bands of planned regions into the graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import onnx_ir as ir

from onnxfit.analysis import cost
from onnxfit.graph import nodes
from onnxfit.qdq.units import Unit
from onnxfit.report import SplitRegion
from onnxfit.rewrite.editor import Editor
from onnxfit.splitting.regions import Region


def reorder(graph: ir.Graph, order: Sequence[Unit]) -> None:
    """Each region's nodes become neighbours, so that its bands can go in one place."""
    for node in dict.fromkeys(node for unit in order for node in unit.nodes):
        graph.remove(node)
        graph.append(node)


def replace_region(
    editor: Editor,
    region: Region,
    write: Callable[[ir.Node], Sequence[ir.Value]],
    form: str,
    bands: int,
    span: tuple[float, float],
) -> SplitRegion:
    """Regions are replaced from the last to the first, so the tensors that each was planned on are still there."""
    units = [layer.unit for layer in region.layers]
    before, known = sum(cost.multiply_adds(unit.node) for unit in units), len(editor.added)
    first, last, anchor = nodes.label(units[0].node), nodes.label(units[-1].node), units[-1].node
    editor.before(anchor)
    for old, new in zip(region.outputs, write(anchor)):
        editor.replace(old, new)
    for value in (value for unit in units for value in unit.writes):
        editor.release(value)  # also those that nothing read before
    after = sum(cost.multiply_adds(node) for node in editor.added[known:] if node.graph is anchor.graph)
    axis = str(region.rows[region.outputs[0]].axis)
    return SplitRegion(first, last, len(units), form, axis, bands, after - before, span)
