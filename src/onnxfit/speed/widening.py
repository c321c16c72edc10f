"""Adds channels of zeros, so that a layer with an odd number of them gets the blocked kernels."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from onnxfit import linear
from onnxfit.analysis import measures, residency
from onnxfit.analysis.blocked import ALIGNMENT, Kernel, Machine
from onnxfit.analysis.measures import CHANNEL_AXIS
from onnxfit.analysis.times import PASS, REORDER, SLOW_KERNELS
from onnxfit.graph import nodes, values
from onnxfit.graph.tensors import Array
from onnxfit.ops import families, ranks
from onnxfit.rewrite import build
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.optimizer import Context, Declined, Optimizer, Selection, Stage
from onnxfit.rewrite.tunable import Tunable
from onnxfit.shapes import infer
from onnxfit.speed import infinities, pricing, spellings
from onnxfit.speed.carriers import Carrier

# The estimate includes the Convs at both ends, most of whose time stays the same.
_CLEAR_GAIN = 0.98
_KEEP_ZEROS = ("Relu", "LeakyRelu", "PRelu", "Tanh", "HardSwish", "Gelu", "Add", "Sub", "Mul", *residency.POOLS)
# These give the added channels other values, but finite ones, which weights of zero then ignore.
_KEEP_FINITE = ("Sigmoid", "HardSigmoid", "Clip")


class WidenChannels(Tunable, Optimizer):
    """Adds unused channels between Convs, where an odd number keeps a layer or a pool out of the blocked layout."""

    name = "widen-channels"
    stage = Stage.LOWERING
    default = False

    def select(self, graph: ir.Graph, context: Context) -> Iterator[Selection | Declined]:
        seen: set[ir.Value] = set()
        # Backwards, so that the tensor after a Pad has its width when the one before it is looked at.
        for node in reversed(list(nodes.walk(graph))):
            value = node.outputs[0] if node.outputs else None
            if node.graph is None or value is None or value in seen or not residency.is_image(value):
                continue
            channels = values.nominal_shape(value)[CHANNEL_AXIS]
            widths = sorted({machine.padded(channels) for machine in pricing.machines(context)} - {channels})
            if not widths:
                continue
            group = _ChannelGroup.around(value, channels)
            seen.update(group.tensors)
            if not group.is_closed:
                continue
            now = functools.partial(group.time, channels)
            times = {width: functools.partial(group.time, width) for width in widths if group.can_take(width)}
            paying = [width for width in times if pricing.pays(context, now, times[width], _CLEAR_GAIN)]
            if paying and not infinities.tensors(context.model).isdisjoint(group.tensors):
                yield Declined(node, infinities.REASON)
            elif paying:
                best = min(paying, key=lambda width: pricing.total(context, times[width]))
                yield Selection((node,), functools.partial(group.widen, best))


@dataclass
class _ChannelGroup:
    """Tensors whose channels run in step. It is closed if dense Convs and Pads write and read them all."""

    channels: int
    tensors: dict[ir.Value, None] = field(default_factory=dict)
    members: dict[ir.Node, None] = field(default_factory=dict)
    is_closed: bool = True

    @staticmethod
    def around(start: ir.Value, channels: int) -> _ChannelGroup:
        group = _ChannelGroup(channels)
        pending = [start]
        while pending:
            if (value := pending.pop()) in group.tensors:
                continue
            group.tensors[value] = None
            if value.is_graph_output() or measures.length(value) != channels:
                group.is_closed = False
            for node in (value.producer(), *value.consumers()):
                if node is None or node.graph is not start.graph or not (_is_end(node) or _is_channelwise(node)):
                    group.is_closed = False
                elif node not in group.members:
                    group.members[node] = None
                    pending += [] if _is_end(node) else [*residency.images(node), node.outputs[0]]
        return group

    def can_take(self, width: int) -> bool:
        """A Pad that reads the added channels gives them out as its zeros."""
        pads = [node for node in self.members if nodes.op(node) == "Pad" and node.inputs[0] in self.tensors]
        has_room = all(self._pad_after(pad, width) >= 0 for pad in pads)
        return not pads or (has_room and all(map(_keeps_zeros, self.members)))

    def time(self, width: int, machine: Machine) -> float:
        return sum(self._time(node, width, machine) for node in self.members)

    def _time(self, node: ir.Node, width: int, machine: Machine) -> float:
        x = residency.images(node)[0]
        result = node.outputs[0]
        inputs = self._width_of(x, width)
        outputs = self._width_of(result, width)
        op = nodes.op(node)
        if (conv := linear.plain_conv(node)) is not None:
            kernel = Kernel(inputs, outputs, conv.taps, width if conv.is_depthwise else 1)
            return machine.time_among_blocks(kernel) * measures.positions(result)
        if op == "Pad":
            per_position = 0 if inputs == outputs else 2 * (REORDER + PASS) * outputs
        elif (op in residency.POOLS and not machine.fills_blocks(width)) or (op == "PRelu" and width % ALIGNMENT):
            per_position = (2 * REORDER + SLOW_KERNELS.get(op, PASS)) * width
        else:
            per_position = PASS * machine.padded(width)
        return per_position * measures.positions(x)

    def _width_of(self, value: ir.Value, width: int) -> int:
        return width if value in self.tensors else values.nominal_shape(value)[CHANNEL_AXIS]

    def _pad_after(self, pad: ir.Node, width: int) -> int:
        added = spellings.added_channels(pad)
        assert added is not None
        return self._width_of(pad.outputs[0], width) - self._width_of(nodes.required(pad), width) - added.before

    def widen(self, width: int, editor: Editor) -> None:
        graph = next(iter(self.members)).graph
        assert graph is not None
        wide: dict[ir.Value | None, ir.Value] = {}
        for node in [node for node in graph if node in self.members]:
            operands = [wide.get(value, value) for value in node.inputs]
            wide[node.outputs[0]] = self._widened(editor.before(node), node, operands, width)
        for node in self.members:
            if node.outputs[0] not in self.tensors:
                editor.replace(node.outputs[0], wide[node.outputs[0]])

    def _widened(self, editor: Editor, node: ir.Node, operands: list[ir.Value | None], width: int) -> ir.Value:
        x = operands[0]
        assert x is not None
        if (conv := linear.plain_conv(node)) is not None:
            outputs = self._width_of(conv.result, width)
            inputs = 1 if conv.is_depthwise else self._width_of(conv.x, width)
            weight = _extended(_extended(conv.weight_array(), 0, outputs), 1, inputs)
            group = width if conv.is_depthwise else 1
            return conv.rewritten(editor, x, weight, _extended(conv.bias_array(), 0, outputs), group=group)
        if nodes.op(node) == "Pad" and (added := spellings.added_channels(node)) is not None:
            return build.pad(editor, x, [(0, 0), (added.before, self._pad_after(node, width)), (0, 0), (0, 0)])
        if (carrier := _resize(node)) is not None:
            return carrier.write(editor, x)
        for index, value in enumerate(node.inputs):
            if value is not None and values.is_constant(value) and measures.elements(value) > 1:
                numbers = values.known_array(value).reshape(-1, 1, 1)
                operands[index] = editor.constant(_extended(numbers, 0, width))
        return editor.copy(node, operands).outputs[0]


def _extended(array: Array, axis: int, length: int) -> Array:
    return np.pad(array, [(0, length - size if at == axis else 0) for at, size in enumerate(array.shape)])


def _is_end(node: ir.Node) -> bool:
    if not infer.is_sound(node) or values.rank(nodes.operand(node, 0)) != ranks.PICTURE or not residency.images(node):
        return False
    if (conv := linear.plain_conv(node)) is not None:
        return conv.group == 1 and not conv.is_shared
    return nodes.op(node) == "Pad" and spellings.added_channels(node) is not None


def _is_channelwise(node: ir.Node) -> bool:
    op = nodes.op(node)
    if not infer.is_sound(node) or len(nodes.results(node)) != 1 or not (images := residency.images(node)):
        return False
    if (conv := linear.plain_conv(node)) is not None:
        return conv.is_depthwise
    if op in families.RESIZE:
        return _resize(node) is not None
    others = [value for value in nodes.present(node) if value not in images]
    return op in _KEEP_ZEROS + _KEEP_FINITE and all(
        spellings.per_channel(value, images[0]) is not None for value in others
    )


def _resize(node: ir.Node) -> Carrier | None:
    return Carrier.of(node, CHANNEL_AXIS) if nodes.op(node) in families.RESIZE else None


def _keeps_zeros(node: ir.Node) -> bool:
    adds_a_number = nodes.op(node) in ("Add", "Sub") and any(map(values.is_constant, node.inputs))
    return nodes.op(node) not in _KEEP_FINITE and not adds_a_number
