"""A run of local layers, and the arithmetic of cutting it into bands. Nothing here edits a graph."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple

import onnx_ir as ir

from onnxfit.ops.reach import POINTWISE, Border
from onnxfit.splitting.rows import Layer, RowMap


def borders(length: int, shares: Sequence[Fraction]) -> list[range]:
    total = sum(shares)
    ends = [math.ceil(length * sum(shares[:count]) / total) for count in range(len(shares) + 1)]
    return list(map(range, ends, ends[1:]))


def _hull(a: range | None, b: range) -> range:
    return b if a is None else range(min(a.start, b.start), max(a.stop, b.stop))


class Margin(NamedTuple):
    """What has to be there above and below a band of any height."""

    above: int
    below: int

    @property
    def total(self) -> int:
        return self.above + self.below


@dataclass(frozen=True)
class Delays:
    """If rows arrive band by band, each tensor is `lag` rows late, and `history` rows of it have to be kept."""

    lag: Mapping[ir.Value, int]
    history: Mapping[ir.Value, int]


class Region:
    """A *stride* is the fewest rows that shift every tensor of the region by whole rows."""

    def __init__(self, row_map: RowMap, layers: Sequence[Layer]) -> None:
        self.layers = layers
        self.rows = row_map.rows
        written = dict.fromkeys(value for layer in layers for value in layer.unit.writes)
        self.inputs = list(dict.fromkeys(v for layer in layers for v in layer.cut.values() if v not in written))
        # The tensors whose lengths set all the others': the inputs, and those that are told theirs.
        told = (layer for layer in layers if not layer.cut or layer.needs_several_rows)
        self.origins = self.inputs + [value for layer in told for value in layer.unit.writes]
        inside = {layer.unit for layer in layers}
        self.outputs = [v for v in written if v.is_graph_output() or not inside.issuperset(row_map.readers(v))]
        densities = {value: self.rows[value].density for value in (*self.inputs, *written)}
        denominator = math.lcm(*(density.denominator for density in densities.values()))
        numerator = math.gcd(*(density.numerator for density in densities.values()))
        self.per_stride = {
            value: density.numerator * denominator // (density.denominator * numerator)
            for value, density in densities.items()
        }
        self.whole_reads = [value for layer in layers for value in layer.whole_reads]
        self.is_valid = bool(self.outputs) and written.keys().isdisjoint(self.whole_reads)

    @cached_property
    def strides(self) -> int:
        """As many as cover the outputs, at the size that is planned for."""
        return max(-(-self.rows[value].count // self.per_stride[value]) for value in self.outputs)

    @cached_property
    def whole_strides(self) -> int:
        """As many as lie within every origin, at the size that is planned for."""
        return min(self.rows[value].count // self.per_stride[value] for value in self.origins)

    @cached_property
    def has_fixed_rows(self) -> bool:
        return all(isinstance(self.rows[value].length, int) for value in self.per_stride)

    def needs(self, wanted: Mapping[ir.Value, range], *, clip: bool) -> dict[ir.Value, range] | None:
        """The rows of every tensor that go into these output rows. None if a layer would get too few to run."""
        needed = dict(wanted)
        for layer in reversed(self.layers):
            written = None
            for value in layer.unit.writes:
                written = _hull(written, needed[value]) if value in needed else written
            if written is None:
                continue
            needed.update(dict.fromkeys(layer.unit.writes, written))
            for value in layer.cut.values():
                read = self.clipped_read(layer, value, written) if clip else _read_anywhere(layer, written)
                if read is None:
                    return None
                needed[value] = _hull(needed.get(value), read)
        return needed

    def clipped_read(self, layer: Layer, value: ir.Value, written: range) -> range | None:
        read = layer.reach.rows_read(written)
        count = self.rows[value].count
        clipped = range(max(read.start, 0), min(read.stop, count))
        mirrored = max(-read.start, read.stop - count, 0) if layer.reach.border is Border.MIRROR else 0
        return clipped if len(clipped) > mirrored else None

    def parts(self, shares: Sequence[Fraction]) -> list[dict[ir.Value, range]] | None:
        """For each share, the rows of every tensor. None if a part would be empty."""
        cuts = {value: borders(self.rows[value].count, shares) for value in self.outputs}
        if not all(all(ranges) for ranges in cuts.values()):
            return None
        found = [self.needs({value: cuts[value][index] for value in cuts}, clip=True) for index in range(len(shares))]
        return None if None in found else [part for part in found if part is not None]

    @cached_property
    def margins(self) -> dict[ir.Value, Margin]:
        """In rows, for each tensor that an output depends on."""
        needed = self.needs({value: range(self.per_stride[value]) for value in self.outputs}, clip=False)
        assert needed is not None
        return {value: Margin(-rows.start, rows.stop - self.per_stride[value]) for value, rows in needed.items()}

    @cached_property
    def overlap(self) -> Margin:
        """In strides: what a window of the origins needs around a band, so that no false padding reaches the band."""
        # A tensor has at least this many rows more than the origins' whole strides give it.
        surplus = dict.fromkeys(self.origins, 0)
        for layer in self.layers:
            if layer.cut:
                fewest = layer.reach.fewest_written(min(surplus[value] for value in layer.cut.values()))
                surplus.update(dict.fromkeys(layer.unit.writes, fewest))
        above = 0
        below = 0
        for value, margin in self.margins.items():
            above = max(above, -(-margin.above // self.per_stride[value]))
            below = max(below, -((surplus[value] - margin.below) // self.per_stride[value]))
        return Margin(above, below)

    @cached_property
    def delays(self) -> Delays | None:
        """None if some layer's padding cannot be made from the rows at hand."""
        if any(layer.reach.border in (Border.NOTHING, Border.MIRROR) for layer in self.layers):
            return None
        lag = self._lags()
        history: dict[ir.Value, int] = {}
        for layer in self.layers:
            reach = layer.reach
            own = lag[layer.unit.writes[0]]
            for value in layer.cut.values():
                behind = -lag[value] - reach.rows_read(range(-own, 1 - own)).start
                is_kept = value not in self.inputs and (behind > 0 or reach.border is Border.EDGE)
                if is_kept or reach.border is Border.ZERO:
                    history[value] = max(history.get(value, 0), behind)
        return Delays(lag, history)

    def _lags(self) -> dict[ir.Value, int]:
        """Each layer runs as early as it can, unless it can wait for its readers at no cost.

        That is so for a side branch off an input, such as an upscaler's Resize: any rows of an input can be picked,
        so its result need not be kept while the main branch catches up.
        """
        lag = dict.fromkeys(self.inputs, 0)
        readers: dict[ir.Value, list[Layer]] = defaultdict(list)
        for layer in self.layers:
            own = layer.reach.lag(max((lag[value] for value in layer.cut.values()), default=0))
            lag.update(dict.fromkeys(layer.unit.writes, own))
            for value in layer.cut.values():
                readers[value].append(layer)
        for layer in self.layers:
            if layer.reach.border is Border.ZERO or not all(value in self.inputs for value in layer.cut.values()):
                continue
            following = [reader for value in layer.unit.writes for reader in readers[value]]
            if following and all(reader.reach == POINTWISE for reader in following):
                lag.update(dict.fromkeys(layer.unit.writes, min(lag[reader.unit.writes[0]] for reader in following)))
        return lag


def _read_anywhere(layer: Layer, written: range) -> range:
    """At an edge, a mirror reads as far into the image as it pads."""
    read = layer.reach.rows_read(written)
    depth = max(layer.reach.window.pad_before, layer.reach.window.pad_after)
    if layer.reach.border is Border.MIRROR and len(read) <= 2 * depth:
        return range(read.start - 2 * depth, read.stop + 2 * depth)
    return read
