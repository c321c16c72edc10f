"""Writes 1-D Convs as 2-D ones, which have blocked kernels and so need no unfolded copy of their input."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import onnx_ir as ir

from onnxfit import linear
from onnxfit.analysis import residency
from onnxfit.analysis.blocked import Kernel, Machine
from onnxfit.analysis.measures import HEIGHT_AXIS
from onnxfit.analysis.times import NODE, PASS, REORDER
from onnxfit.graph import nodes, values
from onnxfit.graph.dims import Dims
from onnxfit.linear import LinearLayer
from onnxfit.rewrite import build
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.optimizer import Context, Declined, Optimizer, Selection, Stage
from onnxfit.rewrite.tunable import Tunable
from onnxfit.speed import pricing, signal_regions
from onnxfit.speed.signal_regions import ROWS, SignalRegion

_SIGNAL_RANK = 3
# These have a blocked kernel or a blocked spelling.
_BLOCKED_OPS = ("Conv", "Add", "Sub", "Mul", "Div", "LeakyRelu", "PRelu", "Clip", "Erf", *residency.ACTIVATIONS)


class LiftConvolutions(Tunable, Optimizer):
    """Writes runs of narrow 1-D Convs as 2-D Convs of height 1, or of the image that their input was flattened from."""

    name = "lift-1d"
    stage = Stage.LOWERING
    default = False

    def select(self, graph: ir.Graph, context: Context) -> Iterator[Selection | Declined]:
        for member in nodes.graphs(graph) if pricing.machines(context) else ():
            for region in signal_regions.find(member, _SIGNAL_RANK):
                image = _image_to_restore(region, context)
                before = functools.partial(_plain_time, region)
                after = functools.partial(_lifted_time, region)
                if image is not None or pricing.pays(context, before, after):
                    yield Selection(tuple(region.members), functools.partial(_lift, region, image))


def _image_to_restore(region: SignalRegion, context: Context) -> Dims | None:
    """The height and width, if pointwise layers work on a flattened image and gain from joining its blocked ops."""
    borders = {value: image for value in (*region.entries(), *region.exits()) if (image := _as_image(value))}
    if region.reach or not borders:
        return None
    plane = values.known_dims(next(iter(borders.values())))[HEIGHT_AXIS:]
    for value in (*region.entries(), *region.exits()):
        flat = values.known_dims(value)
        unflattened = flat[:HEIGHT_AXIS] + plane
        if not build.can_reshape(flat, unflattened) or not build.can_reshape(unflattened, flat):
            return None

    def saved(machine: Machine) -> int:
        blocked = [value for value, image in borders.items() if residency.meets_blocks(image, machine)]
        return REORDER * sum(map(signal_regions.channels, blocked))

    def before(machine: Machine) -> float:
        return _plain_time(region, machine) / region.length + saved(machine)

    def after(machine: Machine) -> float:
        return _convolving(region, machine) + _reordering(region) - saved(machine)

    return plane if pricing.never_loses(context, before, after) else None


def _as_image(signal: ir.Value) -> ir.Value | None:
    """The image that the signal is a Reshape of, or is reshaped to."""
    source = nodes.source(signal, "Reshape")
    others = [reader.outputs[0] for reader in signal.consumers() if nodes.op(reader) == "Reshape"]
    for other in others if source is None else [nodes.required(source), *others]:
        if (
            residency.is_image(other)
            and values.known_dims(other)[:HEIGHT_AXIS] == values.known_dims(signal)[:HEIGHT_AXIS]
        ):
            return None if values.known_dims(other)[HEIGHT_AXIS] == 1 else other
    return None


def _convolving(region: SignalRegion, machine: Machine) -> float:
    return sum(machine.time_among_blocks(Kernel.of(conv)) for conv in region.convs)


def _reordering(region: SignalRegion) -> int:
    unblocked = (node for node in region.members if nodes.op(node) not in _BLOCKED_OPS)
    return REORDER * (region.crossing() + 2 * sum(signal_regions.channels(node.outputs[0]) for node in unblocked))


def _plain_time(region: SignalRegion, _: Machine) -> float:
    return region.length * sum(Kernel.of(conv).plain_time() for conv in region.convs)


def _lifted_time(region: SignalRegion, machine: Machine) -> float:
    """With the cost of `fold-rows`, without which one thread would do all the work."""
    convolving = _convolving(region, machine)
    folding = convolving * region.overlap(ROWS) + 2 * PASS * region.crossing()
    return region.length * (convolving + _reordering(region) + folding) + 4 * ROWS * NODE


def _lift(region: SignalRegion, plane: Dims | None, editor: Editor) -> None:
    """To the given height and width, or else to a height of 1."""
    entries = set(region.entries())
    exits = set(region.exits())
    lifted: dict[ir.Value, ir.Value] = {}

    def with_height(value: ir.Value | None) -> ir.Value | None:
        rank = values.rank(value)
        if value is None or rank is None or rank < 2:
            return value
        if value not in lifted and plane is not None and value in entries:
            lifted[value] = build.reshape(editor, value, values.known_dims(value)[:HEIGHT_AXIS] + plane)
        elif value not in lifted:
            lifted[value] = build.unsqueeze(editor, value, [rank - 1])
        return lifted[value]

    restored = {}
    for node in region.members:
        editor.before(node)
        operands = list(map(with_height, node.inputs))
        conv = linear.plain_conv(node)
        result = editor.copy(node, operands, **({} if conv is None else _flat_window(conv))).outputs[0]
        lifted[node.outputs[0]] = result
        if node.outputs[0] in exits and plane is not None:
            restored[node.outputs[0]] = build.reshape(editor, result, values.known_dims(node.outputs[0]))
        elif node.outputs[0] in exits:
            restored[node.outputs[0]] = build.squeeze(editor, result, [HEIGHT_AXIS])
    for old, new in restored.items():
        editor.replace(old, new)


def _flat_window(conv: LinearLayer) -> dict[str, list[int] | None]:
    assert conv.pads is not None
    before, after = conv.pads
    return {
        "kernel_shape": [1, *conv.kernel],
        "dilations": [1, *conv.dilations],
        "strides": None,
        "pads": [0, before, 0, after],
        "auto_pad": None,
    }
