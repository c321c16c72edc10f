"""Writes a region as Slices, one copy of the layers for each band, and Concats."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from fractions import Fraction

import onnx_ir as ir

from onnxfit.graph import nodes, tags, values
from onnxfit.ops.reach import POINTWISE
from onnxfit.rewrite import build
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.lengths import Lengths
from onnxfit.splitting import bands
from onnxfit.splitting.bands import BandWriter, Exactly
from onnxfit.splitting.regions import Region, borders
from onnxfit.splitting.rows import Layer


def can_write(region: Region) -> bool:
    return region.has_fixed_rows and bands.can_repad(region)


def keeps_rows(layer: Layer) -> bool:
    """Whether it can run unchanged on any rows. Wrong integers could stop a run, as an index or a divisor."""
    window = layer.reach.window
    is_same_length = window.stride == 1 and window.pad_before + window.pad_after == window.size - 1
    kinds = map(values.dtype, layer.unit.node.outputs)
    is_float = all(kind is not None and kind.is_floating_point() for kind in kinds)
    pads_itself = layer.reach == POINTWISE or nodes.op(layer.unit.node) == "Conv"
    return bool(layer.cut) and is_same_length and is_float and pads_itself


def write(
    editor: Editor,
    region: Region,
    shares: Sequence[Fraction],
    labels: Sequence[Mapping[str, str]] = (),
    uncropped: Container[Layer] = (),
) -> list[ir.Value]:
    """The nodes go at the cursor, band after band. Returns the joined outputs.

    `labels` has the tags of each band's nodes, if they need more than its number. The layers in `uncropped` pass
    `keeps_rows`, and write as many rows as they are given. The rows that are not needed may be wrong, and go unread.
    """
    parts = region.parts(shares)
    assert parts is not None
    sources = bands.length_sources(region, editor.model, editor.opset)
    pieces: dict[ir.Value, list[ir.Value]] = {value: [] for value in region.outputs}
    cuts = {value: borders(region.rows[value].count, shares) for value in region.outputs}
    for index, needed in enumerate(parts):
        editor.tagging(labels[index] if labels else {tags.BAND: str(index)})
        band = _Band(BandWriter(editor, region, Lengths(editor, sources)), needed, uncropped)
        for value in region.outputs:
            pieces[value].append(band.rows(value, cuts[value][index]))
    editor.tagging({})
    return [build.concat(editor, pieces[value], region.rows[value].axis) for value in region.outputs]


class _Band:
    def __init__(self, writer: BandWriter, needed: Mapping[ir.Value, range], uncropped: Container[Layer]) -> None:
        self._writer = writer
        self._held = dict(needed)
        self._values: dict[tuple[ir.Value, range], ir.Value] = {}
        region = writer.region
        for value in region.inputs:
            if value in needed:
                whole = range(region.rows[value].count)
                self._values[value, needed[value]] = writer.crop(value, value, whole, needed[value])
        for layer in region.layers:
            if (wanted := needed.get(layer.unit.writes[0])) is None:
                continue
            given = region.clipped_read(layer, next(iter(layer.cut.values())), wanted) if layer.cut else wanted
            assert given is not None
            if layer in uncropped:
                held = [self._held[value] for value in layer.cut.values()]
                given = wanted = range(max(rows.start for rows in held), min(rows.stop for rows in held))
                self._held.update(dict.fromkeys(layer.unit.writes, wanted))
            cut = {index: self.rows(value, given) for index, value in layer.cut.items()}
            for value, band in zip(layer.unit.writes, writer.write_exactly(layer, cut, Exactly(given, wanted))):
                self._values[value, wanted] = band

    def rows(self, value: ir.Value, wanted: range) -> ir.Value:
        if (value, wanted) not in self._values:
            held = self._held[value]
            self._values[value, wanted] = self._writer.crop(value, self._values[value, held], held, wanted)
        return self._values[value, wanted]
