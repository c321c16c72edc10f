"""Writes 1-D Convs as 2-D ones, which have blocked kernels and so need no unfolded copy of their input."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import onnx_ir as ir

from onnxfit.analysis.blocked import NODE, PASS, REORDER, Machine
from onnxfit.graph import nodes, values
from onnxfit.rewrite import build
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.optimizer import Context, Declined, Optimizer, Selection, Stage
from onnxfit.rewrite.tunable import Tunable
from onnxfit.speed import pricing, stretches
from onnxfit.speed.convolution import Convolution
from onnxfit.speed.stretches import ROWS, Stretch

_SIGNAL_RANK = 3
_HEIGHT = 2
# These have a blocked kernel or a blocked spelling.
_BLOCKED_OPS = ("Conv", "Add", "Sub", "Mul", "Div", "Relu", "LeakyRelu", "PRelu", "Clip", "Sigmoid", "Tanh", "Gelu")


class LiftConvolutions(Tunable, Optimizer):
    """Writes runs of narrow 1-D Convs as 2-D Convs of height 1."""

    name = "lift-1d"
    stage = Stage.LOWERING
    default = False

    def select(self, graph: ir.Graph, context: Context) -> Iterator[Selection | Declined]:
        for member in nodes.graphs(graph) if pricing.machines(context) else ():
            for stretch in stretches.stretches(member, _SIGNAL_RANK):
                before = functools.partial(_plain_time, stretch)
                after = functools.partial(_lifted_time, stretch)
                if pricing.pays(context, before, after):
                    yield Selection(tuple(stretch.members), functools.partial(_lift, stretch))


def _plain_time(stretch: Stretch, _: Machine) -> float:
    return stretch.length * sum(pricing.kernel_of(conv).plain_time() for conv in stretch.convs)


def _lifted_time(stretch: Stretch, machine: Machine) -> float:
    """With the cost of `fold-rows`, without which one thread would do all the work."""
    convolving = sum(machine.time_among_blocks(pricing.kernel_of(conv)) for conv in stretch.convs)
    unblocked = (node for node in stretch.members if nodes.op(node) not in _BLOCKED_OPS)
    reordering = REORDER * (stretch.crossing() + 2 * sum(stretches.channels(node.outputs[0]) for node in unblocked))
    folding = convolving * stretch.overlap(ROWS) + 2 * PASS * stretch.crossing()
    return stretch.length * (convolving + reordering + folding) + 4 * ROWS * NODE


def _lift(stretch: Stretch, editor: Editor) -> None:
    exits = set(stretch.exits())
    lifted: dict[ir.Value, ir.Value] = {}

    def with_height(value: ir.Value | None) -> ir.Value | None:
        rank = values.rank(value)
        if value is None or rank is None or rank < 2:
            return value
        if value not in lifted:
            lifted[value] = build.unsqueeze(editor, value, [rank - 1])
        return lifted[value]

    restored = {}
    for node in stretch.members:
        editor.before(node)
        operands = list(map(with_height, node.inputs))
        conv = Convolution.of(node)
        result = editor.copy(node, operands, **({} if conv is None else _flat_window(conv))).outputs[0]
        lifted[node.outputs[0]] = result
        if node.outputs[0] in exits:
            restored[node.outputs[0]] = build.squeeze(editor, result, [_HEIGHT])
    for old, new in restored.items():
        editor.replace(old, new)


def _flat_window(conv: Convolution) -> dict[str, list[int] | None]:
    assert conv.pads is not None
    before, after = conv.pads
    return {
        "kernel_shape": [1, *conv.kernel],
        "dilations": [1, *conv.dilations],
        "strides": None,
        "pads": [0, before, 0, after],
        "auto_pad": None,
    }
