"""The Loop that recomputes the overlap of its bands.

Every step runs the region, unchanged, on a window that is shorter than the image by whole strides and lies
inside it. So every layer pads the true edges as it does unsplit, and an image that is no taller than one
window is computed whole. The rows that false padding reached are dropped.
"""

from __future__ import annotations

import functools
from collections.abc import Container
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxfit.graph import dims as symbolic
from onnxfit.graph import nodes, values
from onnxfit.graph.dims import Dim
from onnxfit.graph.tensors import Array
from onnxfit.ops import families
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.lengths import Sources
from onnxfit.splitting.loops import BandLoop, Join, Piece
from onnxfit.splitting.regions import Region

# Slice clamps a bound past the end.
_PAST_THE_END = 1 << 30


@dataclass(frozen=True)
class Sliding:
    """Each step adds at most `band` strides to the outputs."""

    band: int
    join: Join


@dataclass(frozen=True)
class Schedule:
    """In strides. A window is the image less `removed`, and starts `band` further down with each step."""

    steps: Dim
    band: Dim
    removed: Dim


def can_write(region: Region, sources: Sources, join: Join) -> bool:
    if not all(sources.give(region.rows[value].length) for value in region.origins):
        return False
    if join is Join.SEQUENCE:
        return True
    # A stack is put back into shape by its lengths, and a band of no rows cannot be picked from.
    shapes = [values.known_dims(value) for value in region.outputs]
    lengths = [length for shape in shapes for length in shape]
    return all(map(sources.give, lengths)) and all(symbolic.never_zero(d) for shape in shapes for d in shape[1:])


def planned_schedules(region: Region, bands: Array, join: Join) -> tuple[Array, Array]:
    """The steps and the removed strides that `write` arrives at for the planned size, for several heights at once."""
    spanned = max(region.whole_strides - region.overlap.total, 1)
    steps = -(-(region.strides if join is Join.STACK else spanned) // bands)
    return steps, np.maximum(spanned - (bands if join is Join.STACK else -(-spanned // steps)), 0)


def _schedule(region: Region, plan: Sliding, whole_strides: Dim, covering_strides: Dim) -> Schedule:
    # The first and the last band of a sequence take the overlap that the image's edges spare them.
    spanned = symbolic.maximum(whole_strides - region.overlap.total, 1)
    if plan.join is Join.STACK:
        steps = symbolic.maximum(symbolic.ceiling_quotient(covering_strides, plan.band), 1)
        return Schedule(steps, plan.band, symbolic.maximum(spanned - plan.band, 0))
    steps = symbolic.ceiling_quotient(spanned, plan.band)
    band = symbolic.ceiling_quotient(spanned, steps)
    return Schedule(steps, band, symbolic.maximum(spanned - band, 0))


def write(
    editor: Editor, region: Region, plan: Sliding, anchor: ir.Node, shared: Container[ir.Value] = ()
) -> list[ir.Value]:
    rows = region.rows
    per_stride = region.per_stride
    whole = (rows[value].length // per_stride[value] for value in region.origins)
    covering = (symbolic.ceiling_quotient(rows[value].length, per_stride[value]) for value in region.outputs)
    schedule = _schedule(
        region, plan, functools.reduce(symbolic.minimum, whole), functools.reduce(symbolic.maximum, covering)
    )

    def height(value: ir.Value) -> Dim:
        return rows[value].length - schedule.removed * per_stride[value]

    invariants = [schedule.steps, schedule.band, schedule.removed, *map(height, region.origins)]
    loop = BandLoop(editor, region, anchor, invariants, shared)
    top = loop.step * schedule.band
    above = region.overlap.above
    start = symbolic.minimum(top if plan.join is Join.SEQUENCE else symbolic.maximum(top - above, 0), schedule.removed)
    resizes = any(nodes.op(layer.unit.node) in families.RESIZE for layer in region.layers)
    held = {}
    for value in region.inputs:
        # A Resize gets its blocked kernel only on an image that is known to have rows, so that is spelled out.
        has_rows = resizes and symbolic.never_zero(rows[value].length)
        count = symbolic.maximum(height(value), 1) if has_rows else height(value)
        held[value] = loop.pick(value, value, loop.positions(start * per_stride[value], count))
    for layer in region.layers:
        cut = {index: held[value] for index, value in layer.cut.items()}
        held.update(zip(layer.unit.writes, loop.writer.write_unchanged(layer, cut, height(layer.unit.writes[0]))))

    pieces = {}
    if plan.join is Join.STACK:
        for value in region.outputs:
            positions = loop.positions((top - start) * per_stride[value], plan.band * per_stride[value])
            band = loop.pick(held[value], value, loop.clamped(positions, height(value)))
            pieces[value] = Piece(band, 0, rows[value].length)
        return loop.close_with_stacks(schedule.steps, pieces)
    first = top - start + symbolic.minimum(loop.step, 1) * above
    is_last = symbolic.maximum(loop.step + 2 - schedule.steps, 0)
    stop = top - start + above + schedule.band + is_last * _PAST_THE_END
    for value in region.outputs:
        pieces[value] = Piece(held[value], first * per_stride[value], stop * per_stride[value])
    return loop.close_with_sequences(schedule.steps, pieces)
