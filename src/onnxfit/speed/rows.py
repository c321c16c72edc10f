"""Folds a long signal into overlapping rows, because blocked convolutions share out their work by rows."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir

from onnxfit.analysis.blocked import Kernel, Machine
from onnxfit.analysis.measures import HEIGHT_AXIS, WIDTH_AXIS
from onnxfit.analysis.times import PASS
from onnxfit.graph import nodes
from onnxfit.ops import ranks, since
from onnxfit.rewrite import lengths
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.optimizer import Context, Declined, Optimizer, Selection, Stage
from onnxfit.rewrite.tunable import Tunable
from onnxfit.speed import pricing, signal_regions
from onnxfit.speed.signal_regions import ROWS, SignalRegion

# What one thread may lose, as a share of its time, so that several can gain.
_MOST_EXTRA = 0.25
_LEAST_WORK = 10_000_000


@dataclass(frozen=True)
class FoldRows(Tunable, Optimizer):
    """Runs Convs of height 1 on a few overlapping rows of their signal, so that several threads share the work.

    With `rows=1` it does nothing, which is a little faster on one thread.
    """

    name = "fold-rows"
    stage = Stage.FUSION
    default = False
    variants = ({"rows": 2}, {"rows": 8})

    rows: int = ROWS

    def select(self, graph: ir.Graph, context: Context) -> Iterator[Selection | Declined]:
        if self.rows < 2 or not pricing.machines(context):
            return
        for member in nodes.graphs(graph):
            for region in signal_regions.find(member, ranks.PICTURE):
                work = min(_work(region, machine) for machine in pricing.machines(context))
                if work * region.length < _LEAST_WORK:
                    continue
                if context.opset < since.SLICE_INPUTS:
                    yield Declined(region.members[0], "before opset 10 a Slice cannot take computed bounds")
                elif region.overlap(self.rows) + 2 * PASS * region.crossing() / work > _MOST_EXTRA:
                    yield Declined(region.members[0], "the overlap and the copies would cost too much")
                else:
                    yield Selection(tuple(region.members), functools.partial(_fold, region, self.rows))


def _work(region: SignalRegion, machine: Machine) -> float:
    """For each position."""
    return sum(machine.time(Kernel.of(conv)) for conv in region.convs)


class _Rows:
    """Rows of equal length. The first starts with the signal and the last ends with it, so the padding there is right.

    At the other ends `reach` positions come out wrong, and are taken from the neighbouring row.
    """

    def __init__(self, editor: Editor, signal: ir.Value, count: int, reach: int) -> None:
        self._editor = editor
        self._count = count
        self._reach = reach
        self._total = editor.op("Gather", editor.op("Shape", signal), editor.integers([WIDTH_AXIS]))
        without_ends = editor.op("Sub", self._total, editor.integers([2 * reach]))
        inner = lengths.maximum(editor, without_ends, editor.integers([0]))
        # From the start of one row to that of the next. At 0 every row is the whole signal.
        self._step = editor.op("Div", inner, editor.integers([count]))
        self._starts = [editor.op("Mul", self._step, editor.integers([row])) for row in range(count)]
        self._ends = [editor.op("Sub", self._total, start) for start in reversed(self._starts)]

    def fold(self, signal: ir.Value) -> ir.Value:
        editor = self._editor
        axes = editor.integers([WIDTH_AXIS])
        rows = [editor.op("Slice", signal, start, end, axes) for start, end in zip(self._starts, self._ends)]
        return editor.op("Concat", *rows, axis=HEIGHT_AXIS)

    def unfold(self, folded: ir.Value) -> ir.Value:
        editor = self._editor
        seam = editor.op("Add", self._step, editor.integers([self._reach]))
        axes = editor.integers([HEIGHT_AXIS, WIDTH_AXIS])
        pieces = []
        for row in range(self._count):
            first = editor.integers([row, self._reach if row else 0])
            width = seam if row + 1 < self._count else self._total
            end = editor.op("Concat", editor.integers([row + 1]), width, axis=0)
            pieces.append(editor.op("Slice", folded, first, end, axes))
        joined = editor.op("Concat", *pieces, axis=WIDTH_AXIS)
        # This changes nothing, but says that the length is the signal's again.
        return editor.op("Reshape", joined, editor.op("Concat", editor.integers([0, 0, 1]), self._total, axis=0))


def _fold(region: SignalRegion, count: int, editor: Editor) -> None:
    first = region.members[0]
    rows = _Rows(editor.before(first), signal_regions.signals(first)[0], count, region.reach)
    exits = set(region.exits())
    folded: dict[ir.Value | None, ir.Value] = {}
    restored = {}
    for node in region.members:
        editor.before(node)
        for value in signal_regions.signals(node):
            if value not in folded:
                folded[value] = rows.fold(value)
        result = editor.copy(node, [folded.get(value, value) for value in node.inputs]).outputs[0]
        folded[node.outputs[0]] = result
        if node.outputs[0] in exits:
            restored[node.outputs[0]] = rows.unfold(result)
    for old, new in restored.items():
        editor.replace(old, new)
