"""A run of local layers, and the arithmetic of cutting it into bands. Nothing here edits a graph."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property

import onnx_ir as ir

from onnxfit.graph import nodes
from onnxfit.ops.reach import Border
from onnxfit.splitting.rows import Layer, RowMap


def borders(length: int, shares: Sequence[Fraction]) -> list[range]:
    total, ends = sum(shares), [0]
    for index in range(len(shares)):
        ends.append(math.ceil(length * sum(shares[: index + 1]) / total))
    return list(map(range, ends, ends[1:]))


def _hull(a: range | None, b: range) -> range:
    return b if a is None else range(min(a.start, b.start), max(a.stop, b.stop))


@dataclass(frozen=True)
class Sliding:
    """Every step runs the region, unchanged, on the image less `removed` strides.

    The window starts `halo` strides above the band, clamped inside the image. Since it differs from
    the image by whole strides, every layer pads the true edges exactly as it does unsplit.
    """

    band: int
    steps: int
    halo: int
    removed: int


@dataclass(frozen=True)
class Streaming:
    """Every step computes `band` new strides of each tensor, `lag` rows late, and keeps `history` rows of it."""

    band: int
    steps: int
    lag: Mapping[ir.Value, int]
    history: Mapping[ir.Value, int]


class Region:
    """A *stride* is the fewest rows that shift every tensor of the region by whole rows."""

    def __init__(self, row_map: RowMap, layers: Sequence[Layer]) -> None:
        self.layers, self.rows = layers, row_map.rows
        written = dict.fromkeys(value for layer in layers for value in layer.unit.writes)
        self.inputs = list(dict.fromkeys(v for layer in layers for v in layer.cut.values() if v not in written))
        inside = {layer.unit for layer in layers}
        self.outputs = [
            value
            for layer in layers
            for value in layer.unit.writes
            if value.is_graph_output()
            or any(unit not in inside and value in unit.reads for unit in row_map.graph.consumers[layer.unit])
        ]
        densities = [self.rows[value].density for value in (*self.inputs, *written)]
        stride = Fraction(math.lcm(*(d.denominator for d in densities)), math.gcd(*(d.numerator for d in densities)))
        self.per_stride = {
            value: density.numerator * stride.numerator // (density.denominator * stride.denominator)
            for value, density in zip((*self.inputs, *written), densities)
        }
        self.is_valid = bool(self.outputs) and not any(
            value in written and value not in layer.cut.values() for layer in layers for value in layer.unit.reads
        )

    @property
    def strides(self) -> int:
        return max(-(-self.rows[value].count // self.per_stride[value]) for value in self.outputs)

    def needs(self, wanted: Mapping[ir.Value, range], clip: bool) -> dict[ir.Value, range] | None:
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
                read = self.clipped_read(layer, value, written) if clip else layer.reach.rows_read(written)
                if read is None:
                    return None
                needed[value] = _hull(needed.get(value), read)
        return needed

    def clipped_read(self, layer: Layer, value: ir.Value, written: range) -> range | None:
        read, count = layer.reach.rows_read(written), self.rows[value].count
        clipped = range(max(read.start, 0), min(read.stop, count))
        overhang = max(-read.start, read.stop - count)
        mirrors = nodes.op(layer.unit.node) == "Pad" and nodes.attribute(layer.unit.node, "mode") == "reflect"
        return clipped if len(clipped) > (max(overhang, 0) if mirrors else 0) else None

    def parts(self, shares: Sequence[Fraction]) -> list[dict[ir.Value, range]] | None:
        """For each share, the rows of every tensor. None if a part would be empty."""
        cuts = {value: borders(self.rows[value].count, shares) for value in self.outputs}
        if not all(all(ranges) for ranges in cuts.values()):
            return None
        found = [self.needs({value: cuts[value][index] for value in cuts}, clip=True) for index in range(len(shares))]
        return None if None in found else [part for part in found if part is not None]

    @cached_property
    def margins(self) -> dict[ir.Value, tuple[int, int]]:
        """The rows above and below a band, of any height, that each tensor has to have."""
        needed = self.needs({value: range(self.per_stride[value]) for value in self.outputs}, clip=False) or {}
        return {value: (-rows.start, rows.stop - self.per_stride[value]) for value, rows in needed.items()}

    @cached_property
    def _slack(self) -> tuple[int, int, int]:
        """The halo above, the strides that are free of the halo below, and the most that can be removed."""
        per, margins = self.per_stride, self.margins
        halo = max(0, *(-(-above // per[value]) for value, (above, _) in margins.items()))
        free = min((self.rows[value].count - below) // per[value] for value, (_, below) in margins.items())
        shortest = dict.fromkeys(per, 1)
        for layer in self.layers:
            window = layer.reach.window
            for value in layer.cut.values():
                shortest[value] = max(shortest[value], window.pad_before + 1, window.pad_after + 1)
        return (
            halo,
            free,
            min((self.rows[value].count - rows) // per[value] for value, rows in shortest.items()),
        )

    def sliding(self, band: int) -> Sliding | None:
        halo, free, most = self._slack
        removed = min(free - band - halo, most)
        return Sliding(band, -(-self.strides // band), halo, removed) if removed > 0 else None

    @cached_property
    def _delays(self) -> tuple[dict[ir.Value, int], dict[ir.Value, int]] | None:
        lag = dict.fromkeys(self.inputs, 0)
        history: dict[ir.Value, int] = {}
        for layer in self.layers:
            reach = layer.reach
            if reach.border in (Border.NOTHING, Border.MIRROR):
                return None
            own = reach.lag(max(lag[value] for value in layer.cut.values()))
            lag.update(dict.fromkeys(layer.unit.writes, own))
            for value in layer.cut.values():
                behind = -lag[value] - reach.rows_read(range(-own, 1 - own)).start
                if reach.border is Border.ZERO or (
                    value not in self.inputs and (behind > 0 or reach.border is Border.EDGE)
                ):
                    history[value] = max(history.get(value, 0), behind)
        return lag, history

    def streaming(self, band: int) -> Streaming | None:
        if self._delays is None:
            return None
        lag, history = self._delays
        steps = max(-(-(self.rows[v].count + lag[v]) // (band * self.per_stride[v])) for v in self.outputs)
        return Streaming(band, steps, lag, history)
