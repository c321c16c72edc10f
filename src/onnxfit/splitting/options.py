"""The ways to split one region, each with the memory that it takes and the work that it adds."""

from __future__ import annotations

import itertools
import math
from collections.abc import Container, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple, TypeAlias

import numpy as np
import onnx_ir as ir

from onnxfit.analysis import times
from onnxfit.analysis.cost_model import CostModel
from onnxfit.graph import normalize
from onnxfit.graph.tensors import Array
from onnxfit.splitting import bands, carrying, sliding, unrolled
from onnxfit.splitting.carrying import Carrying
from onnxfit.splitting.loops import DYNAMIC_OPSET, Join
from onnxfit.splitting.pricing import Effort, Extra, Prices, Work
from onnxfit.splitting.regions import Region
from onnxfit.splitting.sliding import Sliding

# A carried tensor is read and written by a Concat, and by a change of layout on either side.
_PASSES_PER_CARRY = 6
# Its last rows are also sliced off, and handed to the next step.
_PASSES_PER_STATE = 4
# Those nodes, and the ones that ask whether it has rows outside the image.
_NODES_PER_CARRY = 10
# How often an output is there at once while its bands are joined.
_COPIES_HELD = {Join.SEQUENCE: 2, Join.STACK: 3}
# The copies of a carried tensor's state that are alive at once: given, returned, and kept by the Loop.
_STATES_HELD = 3
# The copies of a band with its history: joined, with the rows outside the image replaced, and in the layer's layout.
_EXTENDED_HELD = 3
_STEPS_AT_THE_ENDS = 2
_MOST_UNROLLED_NODES = 20_000
# Every height up to this one that wastes no rows is tried.
_TALLEST_DIVISOR = 64


@dataclass(frozen=True)
class Setting:
    """What a split is planned for. Without a `join` there are no Loops, and bands are unrolled."""

    model: ir.Model
    costs: CostModel
    join: Join | None
    known_tensors: Container[str]

    @property
    def opset(self) -> int:
        return normalize.default_opset(self.model)


@dataclass(frozen=True)
class Unrolled:
    bands: int

    @property
    def shares(self) -> list[Fraction]:
        return [Fraction(1)] * self.bands


Banding: TypeAlias = Sliding | Carrying | Unrolled


@dataclass(frozen=True)
class Option:
    """`peak` is what is alive while the region runs and its bands are joined, without its inputs.

    In a Loop, what the model's own outputs take is counted apart, as `returned`: a runtime hands them to its
    caller, and can seldom put them where anything else has been.
    """

    form: Banding
    steps: int
    peak: int
    returned: int
    extra: Effort


class _Priced(NamedTuple):
    """One entry for each form."""

    forms: Sequence[Banding]
    steps: Array
    working: Array
    extra: Extra


def options(region: Region, work: Work, setting: Setting, total: Effort, runs: int) -> list[Option]:
    """Only those that no other beats on both memory and work, from the least memory up."""
    sources = bands.length_sources(region, setting.model, setting.opset)
    if not bands.is_writable(region, sources, setting.opset):
        return []
    found: list[_Priced] = []
    if setting.join is None:
        if unrolled.can_write(region):
            found.append(_unrolled(region, Prices(region, work)))
    elif region.has_fixed_rows or setting.opset >= DYNAMIC_OPSET:
        prices = Prices(region, work)
        if sliding.can_write(region, sources, setting.join):
            found.append(_sliding(region, prices, setting.join))
        if carrying.can_write(region, sources):
            found.append(_carrying(region, prices, setting.join))
    each = (
        zip(p.working.tolist(), p.extra.time.tolist(), p.extra.multiply_adds.tolist(), p.steps.tolist(), p.forms)
        for p in found
    )
    kept: list[Option] = []
    least = math.inf
    for working, time, multiply_adds, steps, form in sorted(itertools.chain(*each), key=lambda entry: entry[:2]):
        extra = Effort(runs * time, runs * multiply_adds)
        if (share := extra.share_of(total)) < least:
            least = share
            kept.append(_with_outputs(form, steps, working, extra, region, work, setting))
    return kept


def _with_outputs(
    form: Banding, steps: int, working: float, extra: Effort, region: Region, work: Work, setting: Setting
) -> Option:
    if setting.join is None:
        outputs = sum(work.bytes[value] for value in region.outputs)
        return Option(form, steps, math.ceil(outputs + max(working, outputs)), 0, extra)
    is_returned = {value: value.graph is setting.model.graph and value.is_graph_output() for value in region.outputs}
    returned = sum(work.bytes[value] for value in region.outputs if is_returned[value])
    kept = [work.bytes[value] for value in region.outputs if not is_returned[value]]
    # The bands stay until they are joined, and what a step worked in is too small to join them in.
    joining = max(kept, default=0) if setting.join is Join.SEQUENCE else sum(kept)
    return Option(
        form,
        steps,
        math.ceil(working + sum(kept) + joining),
        _COPIES_HELD[setting.join] * returned,
        extra,
    )


def _band_heights(strides: int) -> list[int]:
    """Heights that waste few rows in the last band, about 1.4 times apart."""
    counts = {round(2 ** (power / 2)) for power in range(2, 2 * strides.bit_length() + 1)}
    heights = {-(-strides // count) for count in counts}
    return sorted(heights | {h for h in range(1, min(strides // 2, _TALLEST_DIVISOR) + 1) if strides % h == 0})


def _sliding(region: Region, prices: Prices, join: Join) -> _Priced:
    spanned = max(region.whole_strides - region.overlap.total, 0)
    forms = [Sliding(band, join) for band in _band_heights(spanned) if band < spanned]
    steps, removed = sliding.planned_schedules(region, np.array([form.band for form in forms], int), join)
    rows = prices.count - removed[:, None] * prices.per_stride
    return _Priced(forms, steps, prices.working_bytes(rows), prices.extra(steps, rows))


def _carrying(region: Region, prices: Prices, join: Join) -> _Priced:
    delays = region.delays
    assert delays is not None
    late = max(-(-delays.lag[value] // region.per_stride[value]) for value in region.outputs)
    heights = np.array([height for height in _band_heights(region.strides + late) if height < region.strides], int)
    rows = heights[:, None] * prices.per_stride
    ends = prices.mask(set(region.outputs)) * (prices.count + [delays.lag[value] for value in prices.tensors])
    steps = np.ceil(ends / rows).max(axis=1).astype(int)
    carried = prices.mask(set(delays.history))
    history = np.array([delays.history.get(value, 0) for value in prices.tensors])
    state = prices.row_bytes * carried * history
    extended = state + prices.row_bytes * carried * rows
    picking_share = np.minimum(_STEPS_AT_THE_ENDS / steps, 1) if join is Join.SEQUENCE else 1
    overhead = (
        _PASSES_PER_CARRY * times.BYTE * extended.sum(axis=1)
        + _PASSES_PER_STATE * times.BYTE * state.sum()
        + (rows + history) @ (prices.row_pick_time * carried) * picking_share
        + _NODES_PER_CARRY * times.NODE * carried.sum()
    )
    working = prices.working_bytes(rows) + _STATES_HELD * state.sum() + _EXTENDED_HELD * extended.max(axis=1)
    forms = [Carrying(band, join) for band in heights.tolist()]
    return _Priced(forms, steps, working, prices.extra(steps, rows, overhead))


def _unrolled(region: Region, prices: Prices) -> _Priced:
    margins = np.array([max(0, region.margins[v].total) if v in region.margins else 0 for v in prices.tensors])
    fewest_rows = min(region.rows[value].count for value in region.outputs)
    counts = {-(-fewest_rows // height) for height in _band_heights(fewest_rows)} - {1}
    steps = np.array([count for count in sorted(counts) if count * len(region.layers) <= _MOST_UNROLLED_NODES], int)
    parts = steps[:, None]
    tallest = np.minimum(np.ceil(prices.count / fewest_rows * -(-fewest_rows // parts)) + margins, prices.count)
    average = np.minimum((prices.count + (parts - 1) * margins) / parts, prices.count)
    forms = list(map(Unrolled, steps.tolist()))
    return _Priced(forms, steps, prices.working_bytes(tallest), prices.extra(steps, average))
