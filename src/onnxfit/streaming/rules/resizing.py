"""A Resize by a whole factor along the streamed axis, up or down."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from fractions import Fraction

import onnx_ir as ir

from onnxfit.graph import nodes
from onnxfit.ops import parameters
from onnxfit.ops.reach import Direction, Reach
from onnxfit.ops.windows import Window
from onnxfit.rewrite import build
from onnxfit.streaming.analysis import Facts, Inputs, NodePlan, first
from onnxfit.streaming.rules.windowing import through_window
from onnxfit.streaming.signals import CannotStreamError, Repeat
from onnxfit.streaming.writing import Writer

_HALF = Fraction(1, 2)
_LOCAL_COORDINATES = ("half_pixel", "pytorch_half_pixel", "asymmetric")
_ROUNDINGS: dict[str, Callable[[Fraction], int]] = {
    "floor": math.floor,
    "ceil": math.ceil,
    "round_prefer_floor": lambda at: math.ceil(at - _HALF),
    "round_prefer_ceil": lambda at: math.floor(at + _HALF),
}
_NO_WHOLE_FACTOR = "does not resize time by a whole factor, so its frames depend on the length of the whole signal"


def resize(facts: Facts, node: ir.Node) -> NodePlan | None:
    x = nodes.required(node)
    signal = facts.signals[x]
    scales = parameters.resize_scales(node)
    if facts.along(node) is not None and (scales is None or scales[signal.axis] == 1):
        return None
    coordinates = nodes.attribute(node, "coordinate_transformation_mode", "half_pixel")
    if coordinates not in _LOCAL_COORDINATES:
        raise CannotStreamError(
            node, f"has '{coordinates}' coordinates, which depend on the length of the whole signal"
        )
    if nodes.attribute(node, "antialias") or nodes.attribute(node, "exclude_outside"):
        raise CannotStreamError(node, "weighs frames differently at the ends of the signal")
    if scales is None or (parameters.resizes_by_size(node) and not parameters.has_simple_scales(node)):
        raise CannotStreamError(node, _NO_WHOLE_FACTOR)
    scale = scales[signal.axis]
    is_sharp = nodes.attribute(node, "mode", "nearest") != "cubic" and coordinates != "pytorch_half_pixel"
    if scale.is_integer():
        factor = int(scale)
        taps = [
            _taps(
                node,
                Fraction(phase + _HALF * (coordinates != "asymmetric"), factor) - _HALF * (coordinates != "asymmetric"),
            )
            for phase in range(factor)
        ]
        halo = max(max(-min(each), max(each)) for each in taps)
        ahead = max(max(each) * factor - phase for phase, each in enumerate(taps))
        reach = Reach(Window((2 * halo + 1) * factor, factor, halo * factor, halo * factor), Direction.UP)
        length = signal.length.mapped(lambda frames: frames * factor)
        read, result, _ = through_window(
            facts, x, node.outputs[0], reach, length, Repeat.EDGE, lambda late: late * factor + max(ahead, 0)
        )
        skipped = -result.delay - read.start * factor
    elif scale < 1 and math.log2(scale).is_integer() and is_sharp:
        step = round(1 / scale)
        length = signal.length.mapped(lambda frames: frames // step, step)
        read, result, _ = through_window(facts, x, node.outputs[0], Reach(Window(step, step, 0, 0)), length, 0)
        skipped = 0
    else:
        raise CannotStreamError(node, _NO_WHOLE_FACTOR)

    def write(writer: Writer, inputs: Inputs) -> Sequence[ir.Value]:
        resized = build.resize(writer.editor, node, first(inputs), scales)
        return [writer.part(resized, signal.axis, range(skipped, skipped + writer.clock.frames(length)))]

    return NodePlan([result], {0: read}, write, restated=[3])


def _taps(node: ir.Node, at: Fraction) -> list[int]:
    """The first and the last frame that have a weight at this coordinate."""
    mode = nodes.attribute(node, "mode", "nearest")
    if mode == "nearest":
        return [_ROUNDINGS[nodes.attribute(node, "nearest_mode", "round_prefer_floor")](at)]
    wider = mode == "cubic" and at.denominator > 1
    return [math.floor(at) - wider, math.ceil(at) + wider]
