"""Splits convolution regions into parts of given sizes, along the batch or a spatial axis."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import partial

import onnx_ir as ir

from onnxfit.analysis import cost
from onnxfit.errors import UnmetError, UsageError
from onnxfit.graph import nodes, values
from onnxfit.ops import families, maps
from onnxfit.qdq import SelectorManager
from onnxfit.qdq.units import UnitGraph
from onnxfit.report import SplitRegion
from onnxfit.rewrite.editor import Editor
from onnxfit.shapes import infer
from onnxfit.splitting import bands, ordering, placing, unrolled
from onnxfit.splitting.regions import Region
from onnxfit.splitting.rows import Layer, RowMap, Seed

# A region ends where the overlap between its parts would add more than this to its multiply-adds.
_MOST_OVERLAP = 0.25
_LONGEST_REGION = 200
# How many layers ahead a region may look for a place where its overlap is low again.
_PATIENCE = 8


@dataclass(frozen=True)
class Ratio:
    shares: Sequence[Fraction]
    axis: str
    devices: Sequence[str] = ()


def _axis(name: str, node: ir.Node) -> int | None:
    """Data with one spatial axis has it as both h and w."""
    rank = values.rank(node.outputs[0])
    return None if rank is None else {"n": 0, "h": max(rank - 2, 2), "w": rank - 1}[name]


def _is_convolution(node: ir.Node) -> bool:
    described = maps.index_map(node) if infer.is_sound(node) else None
    return described is not None and described.channels is not None and bool(described.products)


def _seeds(name: str, graph: UnitGraph) -> Iterator[Seed]:
    for unit in graph.units:
        is_layer = _is_convolution(unit.node) or nodes.op(unit.node) in families.POOL
        if is_layer and (axis := _axis(name, unit.node)) is not None:
            yield Seed(unit, axis)


def split(editor: Editor, ratio: Ratio, groups: SelectorManager) -> list[SplitRegion]:
    graph = editor.model.graph
    row_map = RowMap(graph, groups, partial(_seeds, ratio.axis))
    order = ordering.ordered(row_map)
    chosen = list(_regions(editor, row_map, [row_map.layers.get(unit) for unit in order], ratio.shares))
    if not chosen:
        raise _nothing_to_split(graph, ratio)
    placing.reorder(editor, order)
    marks = cost.milestones(unit.node for unit in order)

    def apply(start: int, region: Region) -> SplitRegion:
        units = [layer.unit for layer in region.layers]
        before = sum(cost.multiply_adds(unit.node) for unit in units)
        first = nodes.label(units[0].node)
        last = nodes.label(units[-1].node)
        known = len(editor.added)
        placing.replace_region(editor, region, lambda _: unrolled.write(editor, region, ratio.shares, ratio.devices))
        extra = sum(map(cost.multiply_adds, editor.added[known:])) - before
        span = marks[start], marks[start + len(units)]
        return SplitRegion(first, last, len(units), "ratio", ratio.axis, len(ratio.shares), extra, span)

    return [apply(start, region) for start, region in reversed(chosen)][::-1]


def _regions(
    editor: Editor, row_map: RowMap, layers: list[Layer | None], shares: Sequence[Fraction]
) -> Iterator[tuple[int, Region]]:
    """Each is as long as its overlap allows."""
    start = 0
    while start < len(layers):
        best = None
        members: list[Layer] = []
        for layer in layers[start : start + _LONGEST_REGION]:
            if layer is None or len(members) > len(best.layers if best else ()) + _PATIENCE:
                break
            members.append(layer)
            if len({row_map.rows[member.unit.writes[0]].family for member in (members[0], layer)}) > 1:
                break
            if _is_acceptable(editor, region := Region(row_map, list(members)), shares):
                best = region
        if best is not None and any(_is_convolution(layer.unit.node) for layer in best.layers):
            yield start, best
        start += len(best.layers) if best else 1


def _is_acceptable(editor: Editor, region: Region, shares: Sequence[Fraction]) -> bool:
    if not region.is_valid or not unrolled.can_write(region) or (parts := region.parts(shares)) is None:
        return False
    if not bands.is_writable(region, bands.length_sources(region, editor.model, editor.opset), editor.opset):
        return False
    whole = 0.0
    computed = 0.0
    for layer in region.layers:
        value = layer.unit.writes[0]
        work = cost.multiply_adds(layer.unit.node)
        whole += work
        computed += work * sum(len(part.get(value, ())) for part in parts) / region.rows[value].count
    return computed <= (1 + _MOST_OVERLAP) * whole


def _nothing_to_split(graph: ir.Graph, ratio: Ratio) -> Exception:
    convolutions = [node for node in graph if _is_convolution(node)]
    if not convolutions:
        return UnmetError("the model has no convolution to split")
    lengths = [length for node in convolutions if (length := _fixed_length(node, ratio.axis)) is not None]
    if not lengths:
        return UsageError(
            f"the convolutions have dynamic shapes, so {ratio.axis} cannot be cut; pin them with --input-shape"
        )
    return too_many_parts(ratio, max(lengths))


def _fixed_length(node: ir.Node, name: str) -> int | None:
    """Along the named axis. None unless all but the batch is fixed."""
    known = values.dims(node.outputs[0])
    axis = _axis(name, node)
    if known is None or axis is None or not all(isinstance(dim, int) for dim in known[1:]):
        return None
    length = known[axis]
    return length if isinstance(length, int) else None


def too_many_parts(ratio: Ratio, longest: int) -> UsageError:
    kind = {"n": "images in the batch", "h": "rows", "w": "columns"}.get(ratio.axis, "channels or groups")
    problem = (
        f"there are more parts ({len(ratio.shares)}) than"
        if len(ratio.shares) > longest
        else "a share is too small for the"
    )
    return UsageError(f"{problem} {kind}: no convolution has more than {longest}, so a part would be empty")
