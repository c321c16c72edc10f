"""Chooses the grid of each activation from its calibrated range."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from onnxfit.graph import nodes, values
from onnxfit.graph.tensors import Array
from onnxfit.qdq.quantization import Grid
from onnxfit.quantization import forms
from onnxfit.quantization.calibration import Range
from onnxfit.quantization.forms import Form
from onnxfit.quantization.units import Unit

_NARROWEST = 1e-9
# Wider than this, a tensor holds the fill of a mask, beside which its other elements would be lost.
_WIDEST = 1e4
# With 16 bits there are steps to spare for inputs beyond the calibrated range.
_ROOM = {Form.UINT16: 2.0}
# Below these inputs, a SiLU and a HardSwish give next to nothing.
_SILU_FLOOR = -7.0
_HARD_SWISH_FLOOR = -3.0
# The share of a channel's strength, on a log scale, that a dynamic layer moves into its weight.
_SMOOTHING = 0.5
_WEAKEST = 1 / 1024


class Grids:
    """`channel_scales` are those of `equalization`, and `ranges` are from before it."""

    def __init__(
        self, members: Sequence[Unit], ranges: Mapping[ir.Value, Range], channel_scales: Mapping[ir.Value, Array]
    ) -> None:
        self.channel_scales = channel_scales
        self._ranges = ranges
        self._writers = {value: unit for unit in members for value in unit.outputs}

    def has_grids(self, unit: Unit) -> bool:
        return all(map(self._has_grid, (*unit.inputs.values(), *unit.outputs)))

    def _has_grid(self, value: ir.Value) -> bool:
        low, high = self._extent(value)
        return high - low < _WIDEST or (math.isfinite(high - low) and not _may_be_masked(value))

    def of(self, value: ir.Value, form: Form) -> Grid:
        kind = forms.ACTIVATION_TYPES[form]
        low, high = self._extent(value)
        writer = self._writers.get(value)
        is_bounded = writer is None or (writer.activation is not None and nodes.op(writer.activation) == "Clip")
        if not is_bounded:
            low, high = (_ROOM.get(form, 1) * end for end in (low, high))
        if form is Form.SYMMETRIC:
            return Grid(float(np.float32(max(high, -low, _NARROWEST) / kind.max)), 0, kind, ir.DataType.FLOAT)
        scale = float(np.float32(max(high - low, _NARROWEST) / (kind.max - kind.min)))
        return Grid(scale, int(kind.min) + round(-low / scale), kind, ir.DataType.FLOAT)

    def smoothing(self, value: ir.Value) -> Array:
        """What a dynamic layer divides each channel of its input by, which moves outliers into the weight."""
        reach = np.nan_to_num(self._ranges[value].reach)
        shares = reach / max(reach.max(), _NARROWEST)
        return np.asarray(np.maximum(shares, _WEAKEST) ** np.float32(_SMOOTHING))

    def _extent(self, value: ir.Value) -> tuple[float, float]:
        if (held := values.array(value)) is not None:
            return float(held.min(initial=0)), float(held.max(initial=0))
        if value not in self._ranges:
            return -math.inf, math.inf
        found = self._ranges[value].over(self.channel_scales.get(value, np.ones(1)))
        return max(float(found.low.min()), _floor(value)), float(found.high.max())


def before_relu(members: Sequence[Unit], ranges: Mapping[ir.Value, Range]) -> dict[ir.Value, Range]:
    """Narrower ranges for the operands of Relu(a + b). Below minus the other's largest, any value gives 0."""
    narrowed = {}
    for unit in members:
        operands = list(unit.inputs.values())
        if unit.op != "Add" or unit.activation is None or not all(value in ranges for value in operands):
            continue
        for value, other in itertools.permutations(operands, 2):
            own, beside = ranges[value], ranges[other]
            is_alike = own.low.shape == beside.low.shape and values.rank(value) == values.rank(other)
            if is_alike and value is not other and values.sole_reader(value) is unit.node:
                narrowed[value] = Range(np.maximum(own.low, -beside.high), own.high)
    return narrowed


def _may_be_masked(value: ir.Value) -> bool:
    return values.is_constant(value) or any(nodes.op(reader) in ("Softmax", "Add") for reader in value.consumers())


def _floor(value: ir.Value) -> float:
    """The input below which all that reads the tensor gives nothing."""
    readers = value.consumers()
    ops = sorted(map(nodes.op, readers))
    if value.is_graph_output():
        return -math.inf
    if ops == ["HardSwish"]:
        return _HARD_SWISH_FLOOR
    if ops in (["Mul", "Sigmoid"], ["HardSigmoid", "Mul"]):
        product, gate = sorted(readers, key=lambda reader: reader.op_type != "Mul")
        alpha = nodes.attribute(gate, "alpha", 0.2)
        if values.sole_reader(gate.outputs[0]) is product and alpha > 0:
            return _SILU_FLOOR if gate.op_type == "Sigmoid" else min(0, -nodes.attribute(gate, "beta", 0.5) / alpha)
    return -math.inf
