"""Splits regions of layers into parts of given sizes, along the batch, an axis of an image, or the tokens."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from typing import NamedTuple

import onnx_ir as ir

from onnxfit.analysis import cost
from onnxfit.analysis.cost_model import CostModel
from onnxfit.errors import UnmetError, UsageError
from onnxfit.graph import nodes, tags, values
from onnxfit.ops import families
from onnxfit.qdq import quantization
from onnxfit.qdq.units import UnitGraph
from onnxfit.report import SplitRegion
from onnxfit.rewrite.editor import Editor
from onnxfit.shapes import axes
from onnxfit.splitting import bands, halos, locality, ordering, placing, sharing, unrolled
from onnxfit.splitting.pricing import Work
from onnxfit.splitting.regions import Region
from onnxfit.splitting.rows import Layer, RowMap, Seed


@dataclass(frozen=True)
class Ratio:
    """With `everywhere`, layers are split also where that does not shorten a run on the devices."""

    shares: Sequence[Fraction]
    axis: str
    devices: Sequence[str] = ()
    everywhere: bool = False


class Shared(NamedTuple):
    """`time` is the estimate for the devices, as a share of the unsplit model's on the fastest of them."""

    regions: list[SplitRegion]
    time: float


def _is_convolution(node: ir.Node) -> bool:
    described = axes.described(node)
    return described is not None and described.channels is not None and bool(described.products)


def _axis(name: str, node: ir.Node) -> int | None:
    """Of a layer's result. Data with one spatial axis has it as both h and w, and so has a product its rows."""
    rank = values.rank(node.outputs[0])
    if rank is None or rank < 2:
        return None
    if _is_convolution(node) or nodes.op(node) in families.POOL:
        return {"n": 0, "h": max(rank - 2, 2), "w": rank - 1}[name]
    if not cost.multiply_adds(node) or nodes.bodies(node) or quantization.is_weight(node.inputs[0]):
        return None
    return 0 if name == "n" else rank - 2


def _seeds(name: str, graph: UnitGraph) -> Iterator[Seed]:
    """Convolutions come first, since their axis is the one that was asked for."""
    found = [Seed(unit, axis) for unit in graph.units if (axis := _axis(name, unit.node)) is not None]
    return iter(sorted(found, key=lambda seed: not _is_convolution(seed.unit.node)))


def _local_axes(node: ir.Node) -> dict[int, locality.Local]:
    """Attention's scores are cut by their queries. By their keys, the Softmax would have to join them again."""
    found = locality.local_axes(node)
    if nodes.op(node) == "MatMul" and not any(map(quantization.is_weight, node.inputs)):
        return {axis: local for axis, local in found.items() if 0 in local.inputs}
    return found


def split(editor: Editor, ratio: Ratio, costs: CostModel) -> Shared:
    row_map = RowMap(editor.model.graph, costs.groups, partial(_seeds, ratio.axis), _local_axes)
    order = ordering.ordered(row_map)
    alone = {unit: Region(row_map, [layer]) for unit, layer in row_map.layers.items()}
    splittable = {unit: region for unit, region in alone.items() if _is_writable(editor, region, ratio)}
    if not any(cost.multiply_adds(unit.node) for unit in splittable):
        raise _nothing_to_split(editor.model.graph, ratio)
    prices = sharing.Prices(row_map, splittable, Work(order, costs), ratio.shares)
    plan = sharing.plan(order, prices, everywhere=ratio.everywhere)
    planned = {span: Region(row_map, [row_map.layers[order[at]] for at in span]) for span in plan.regions}
    chosen = {span: region for span, region in planned.items() if _is_writable(editor, region, ratio)}
    if chosen:
        placing.reorder(editor, order)
    elif _is_mostly_dynamic(editor.model.graph, ratio):
        raise _nothing_to_split(editor.model.graph, ratio)
    marks = cost.milestones(unit.node for unit in order)
    added = len(editor.added)
    done = [
        _write(editor, region, ratio, number, (marks[span.start], marks[span.stop]), prices.uncropped(order, span))
        for number, (span, region) in reversed(list(enumerate(chosen.items())))
    ]
    joins = [node for node in editor.added[added:] if nodes.op(node) == "Concat" and not tags.part(node)]
    halos.exchange(editor, joins)
    return Shared(done[::-1], plan.time)


def _is_writable(editor: Editor, region: Region, ratio: Ratio) -> bool:
    if not region.is_valid or not unrolled.can_write(region) or region.parts(ratio.shares) is None:
        return False
    return bands.is_writable(region, bands.length_sources(region, editor.model, editor.opset), editor.opset)


def _write(
    editor: Editor, region: Region, ratio: Ratio, number: int, span: tuple[float, float], uncropped: set[Layer]
) -> SplitRegion:
    members = [layer.unit.node for layer in region.layers]
    before = sum(map(cost.multiply_adds, members))
    first, last = nodes.label(members[0]), nodes.label(members[-1])
    known = len(editor.added)
    labels = [part_tags(index, ratio) | {tags.REGION: str(number)} for index in range(len(ratio.shares))]
    placing.replace_region(editor, region, lambda _: unrolled.write(editor, region, ratio.shares, labels, uncropped))
    extra = sum(map(cost.multiply_adds, editor.added[known:])) - before
    return SplitRegion(first, last, len(members), "ratio", ratio.axis, len(ratio.shares), extra, span)


def part_tags(index: int, ratio: Ratio) -> dict[str, str]:
    return {tags.BAND: str(index), **({tags.DEVICE: ratio.devices[index]} if ratio.devices else {})}


def _nothing_to_split(graph: ir.Graph, ratio: Ratio) -> Exception:
    if not (layers := _layers(graph, ratio)):
        return UnmetError("the model has no convolution or matrix product to split")
    if _is_mostly_dynamic(graph, ratio):
        return UsageError(f"the layers have dynamic shapes, so {ratio.axis} cannot be cut; pin them with --input-shape")
    return too_many_parts(ratio, max(_fixed_length(node, ratio.axis) or 0 for node in layers))


def _layers(graph: ir.Graph, ratio: Ratio) -> list[ir.Node]:
    return [node for node in graph if cost.multiply_adds(node) and _axis(ratio.axis, node) is not None]


def _is_mostly_dynamic(graph: ir.Graph, ratio: Ratio) -> bool:
    """By their work. The layers after a global pool have fixed lengths in any model."""
    layers = _layers(graph, ratio)
    dynamic = (node for node in layers if _fixed_length(node, ratio.axis) is None)
    return 2 * sum(map(cost.multiply_adds, dynamic)) > sum(map(cost.multiply_adds, layers))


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
    return UsageError(f"{problem} {kind}: no layer has more than {longest}, so a part would be empty")
