"""Lets the parts of a split trade only the rows at their borders, in place of joining a tensor and cutting it again."""

from __future__ import annotations

from collections.abc import Iterable

import onnx_ir as ir

from onnxfit.graph import nodes, tags, values
from onnxfit.ops import parameters
from onnxfit.ops.parameters import Span
from onnxfit.rewrite import build
from onnxfit.rewrite.editor import Editor


def exchange(editor: Editor, joins: Iterable[ir.Node]) -> None:
    """Each part that cuts its rows out of one of these Concats takes them from the parts that wrote them.

    The writer cuts the halo out, so that no more than the halo leaves its device.
    """
    for join in joins:
        axis = parameters.axis_of(join)
        assert axis is not None
        for reader in list(join.outputs[0].consumers()):
            spans = parameters.slice_spans(reader) if nodes.op(reader) == "Slice" and tags.part(reader) else None
            if spans is not None and spans.keys() == {axis} and spans[axis].step == 1:
                pieces = _pieces(editor, join, axis, spans[axis].indices(_length(join.outputs[0], axis)))
                editor.replace_node(reader, build.concat(editor.before(reader), pieces, axis))


def _pieces(editor: Editor, join: ir.Node, axis: int, wanted: range) -> list[ir.Value]:
    pieces = []
    start = 0
    for band in nodes.present(join):
        length = _length(band, axis)
        first, stop = max(wanted.start - start, 0), min(wanted.stop - start, length)
        start += length
        if stop - first == length:
            pieces.append(band)
        elif first < stop:
            writer = band.producer()
            editor.before(join).tagging({} if writer is None else tags.part(writer))
            pieces.append(build.slice_(editor, band, {axis: Span(first, stop)}))
    return pieces


def _length(value: ir.Value, axis: int) -> int:
    length = values.known_dims(value)[axis]
    assert isinstance(length, int)
    return length
