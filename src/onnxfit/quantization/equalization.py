"""Gives each channel of an activation a scale of its own, which the convolutions on either side absorb.

A quantized tensor has one grid, on which a weak channel gets only a few steps. Dividing each channel by its strength
where it is written, and multiplying it back where it is read, changes no result and lets all of them use the grid.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from onnxfit.graph import nodes, values
from onnxfit.graph.tensors import Array
from onnxfit.ops import families, parameters
from onnxfit.quantization.calibration import Range, Shapes
from onnxfit.quantization.units import Unit

# op(s * x) is s * op(x) for any positive s, and each channel stays by itself.
_HOMOGENEOUS = families.POOL | families.GLOBAL_POOL | {"Relu", "LeakyRelu", "PRelu", "Identity"}
# A channel is brought this far towards the tensor's range, on a log scale. The rest is room for unseen inputs.
_STRENGTH = 0.75
_WEAKEST = 1 / 64
# On a smaller map, the samples show too little of a channel's range.
_FEWEST_POSITIONS = 100


class _Channels:
    """Union-find over the channels of all tensors. Channels that are joined need the same scale."""

    def __init__(self, counts: Mapping[ir.Value, int]) -> None:
        starts = np.cumsum([1, *counts.values()]).tolist()
        self.ids = {value: range(start, start + count) for (value, count), start in zip(counts.items(), starts)}
        self._parents = list(range(starts[-1]))

    def root(self, channel: int) -> int:
        while (parent := self._parents[channel]) != channel:
            self._parents[channel] = channel = self._parents[parent]
        return channel

    def join(self, first: Iterable[int], second: Iterable[int]) -> None:
        for pair in zip(first, second):
            low, high = sorted(map(self.root, pair))
            self._parents[high] = low

    def fix(self, value: ir.Value) -> None:
        """Joins the tensor to channel 0, which stands for a scale of 1."""
        self.join(self.ids.get(value, ()), [0] * len(self.ids.get(value, ())))


def scales(units: Sequence[Unit], ranges: Mapping[ir.Value, Range], shapes: Shapes) -> dict[ir.Value, Array]:
    """What each channel is divided by, for the tensors where that is not 1. `ranges` are along axis 1."""
    channels = _Channels({value: len(found.low) for value, found in ranges.items() if len(found.low) > 1})
    written: set[ir.Value] = set()
    absorbing: set[tuple[ir.Node, ir.Value]] = set()
    for unit in units:
        is_unbounded = unit.activation is None or nodes.op(unit.activation) == "Relu"
        if _absorbs_scales(unit):
            absorbing.add((unit.node, unit.inputs[0]))
            written.update(unit.outputs if is_unbounded else ())
        elif is_unbounded and (passed := _passed_through(unit, channels)):
            for source, result in passed:
                channels.join(source, result)
            absorbing.update((unit.node, value) for value in unit.inputs.values())
            written.update(unit.outputs)
    for value in channels.ids:
        is_read_freely = all(
            (reader, value) in absorbing or nodes.op(reader) == "Shape" for reader in value.consumers()
        )
        is_small = math.prod(shapes[value][2:]) < _FEWEST_POSITIONS and not nodes.source(value, *families.GLOBAL_POOL)
        if value not in written or value.is_graph_output() or not is_read_freely or is_small:
            channels.fix(value)

    roots = {value: np.array([channels.root(channel) for channel in ids]) for value, ids in channels.ids.items()}
    shares = np.zeros(1 + sum(map(len, roots.values())), np.float32)
    for value, ids in roots.items():
        if 0 < (largest := ranges[value].reach.max()) < math.inf:
            np.maximum.at(shares, ids, ranges[value].reach / largest)
    shares = np.maximum(shares, _WEAKEST) ** np.float32(_STRENGTH)
    shares[0] = 1
    return {value: shares[ids] for value, ids in roots.items() if (shares[ids] != 1).any()}


def _absorbs_scales(unit: Unit) -> bool:
    return unit.layer is not None and bool(unit.layer.kernel) and unit.layer.is_plain


def _passed_through(unit: Unit, channels: _Channels) -> list[tuple[Sequence[int], Sequence[int]]]:
    """Pairs of input channels and the output channels that they scale. Empty if scales cannot pass the op."""
    node = unit.node
    data = [unit.inputs[0]] if unit.op == "PRelu" and 0 in unit.inputs else list(unit.inputs.values())
    if not data or not unit.outputs or any(value not in channels.ids for value in (*data, *unit.outputs)):
        return []
    if unit.op == "PRelu" and not values.is_constant(node.inputs[1]):
        return []
    sources = [channels.ids[value] for value in data]
    results = [channels.ids[value] for value in unit.outputs]
    if unit.op in ("Concat", "Split") and parameters.axis_of(node) == 1:
        return [([channel for ids in sources for channel in ids], [channel for ids in results for channel in ids])]
    if unit.op == "Pad":
        widths = parameters.pad_widths(node)
        is_zeros = nodes.attribute(node, "mode", "constant") == "constant" and parameters.pad_fill(node) == 0
        return [(sources[0], results[0][widths[1][0] :])] if widths and is_zeros and min(widths[1]) >= 0 else []
    if len({(values.rank(value), len(channels.ids[value])) for value in (*data, *unit.outputs)}) > 1:
        return []
    if unit.op in families.RESIZE:
        passes = nodes.attribute(node, "coordinate_transformation_mode") != "tf_crop_and_resize"
    elif unit.op == "ReduceMean":
        passes = 1 not in (parameters.reduced_axes(node) or [1])
    else:
        passes = unit.op in _HOMOGENEOUS or unit.op in ("Add", "Sub", "Sum", "Max")
    return [(source, results[0]) for source in sources] if passes else []
