"""Estimates the time of a plan, as a share of the float model's. Nothing is timed, so the choice is repeatable.

Times are in the unit of `analysis.times`: float multiply-adds at the machine's peak. docs/quantization.md says where
the figures come from.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import onnx_ir as ir

from onnxfit.analysis import blocked, times
from onnxfit.analysis.blocked import Kernel
from onnxfit.graph import nodes, values
from onnxfit.linear import LinearLayer
from onnxfit.ops import families
from onnxfit.quantization import forms
from onnxfit.quantization.calibration import Shapes
from onnxfit.quantization.forms import Form, Plan
from onnxfit.quantization.units import Unit


class Device(Protocol):
    def layer(self, layer: LinearLayer, form: Form | None, rows: int) -> float:
        """The time of a layer that writes this many positions. A form of None is float."""

    def element(self, unit: Unit, form: Form | None) -> float:
        """The time of another op, for each element."""

    @property
    def crossing(self) -> float:
        """For each element that enters or leaves integers."""


_FLOAT_OPS = {**times.SLOW_KERNELS, "Concat": 18, "Resize": 20, "Sigmoid": 23, "Erf": 40, "Softmax": 60, "Add": 4}
_INTEGER_OPS = {"Mul": 24, "Sigmoid": 27, "LeakyRelu": 27, "Concat": 25, "Resize": 90}
_OTHER_OPS = 12
# For each output of an integer layer: scaling and rounding it.
_REQUANTIZING = 9
# The integer kernel writes this many channels at once, and takes no less time to finish fewer than these.
_CHANNELS_AT_ONCE, _FEWEST_CHANNELS = 16, 64
# For each tap at each position, to find its input.
_FINDING = 70
# It reads a window in place if the channels are multiples of these. Otherwise it first copies the windows, for these
# times at each position and for each row of the kernel.
_DIRECT_INPUTS, _DIRECT_OUTPUTS = 4, 8
_COPYING, _COPYING_ROW = 700, 400
# For each element that a float convolution reads or writes: it takes four times the room in the caches.
_FLOAT_TRAFFIC = 3
_FLOAT_DEPTHWISE_TAP = 2.7
_INTEGER_DEPTHWISE_TAP = 3.5
# For each input of a matrix product, to scale and quantize it.
_PREPARING = {Form.DYNAMIC: 45, Form.DYNAMIC_ROWS: 90}
# For each byte of a weight, which a product of few rows waits for.
_READING = 2.2


@dataclass(frozen=True)
class Cpu:
    """An x86 CPU under ONNX Runtime. `integer` and `blocks` are multiply-adds of the int8 and MatMulNBits kernels."""

    machine: blocked.Machine
    integer: float
    blocks: dict[int, float]
    # How much longer than on AVX2 the work on floats and on integers takes, beside this machine's multiply-adds.
    slowness: float
    integer_slowness: float

    @property
    def crossing(self) -> float:
        return 45 * self.slowness  # a Q or DQ, and the two changes of layout around it

    def element(self, unit: Unit, form: Form | None) -> float:
        if unit.op in families.RESHAPING:
            return 0
        if form is None:
            return self.slowness * _FLOAT_OPS.get(unit.op, _OTHER_OPS)
        return self.integer_slowness * _INTEGER_OPS.get(unit.op, _OTHER_OPS)

    def layer(self, layer: LinearLayer, form: Form | None, rows: int) -> float:
        if not layer.kernel:
            return self._product(layer, form, rows)
        return rows * (self._float_position(layer) if form is None else self._integer_position(layer))

    def _float_position(self, layer: LinearLayer) -> float:
        traffic = _FLOAT_TRAFFIC * self.slowness * (layer.inputs * math.prod(layer.strides) + layer.outputs)
        if layer.is_depthwise:
            return traffic + _FLOAT_DEPTHWISE_TAP * self.slowness * layer.outputs * layer.taps
        kernel = Kernel.of(layer)
        return traffic + (self.machine.time(kernel) if len(layer.kernel) == 2 else kernel.plain_time())

    def _integer_position(self, layer: LinearLayer) -> float:
        groups = 1 if layer.is_depthwise else layer.group
        inputs, outputs = layer.inputs // groups, layer.outputs // groups
        around = _FINDING * layer.taps + _REQUANTIZING * max(outputs, _FEWEST_CHANNELS)
        if layer.is_depthwise:
            tap = _INTEGER_DEPTHWISE_TAP * (2 if outputs % _CHANNELS_AT_ONCE else 1)
            return self.integer_slowness * (around + tap * outputs * layer.taps)
        if layer.taps > 1 and (groups > 1 or inputs % _DIRECT_INPUTS or outputs % _DIRECT_OUTPUTS):
            around += _COPYING + _COPYING_ROW * layer.kernel[0]
        products = inputs * layer.taps * (outputs + -outputs % _CHANNELS_AT_ONCE)
        return groups * (self.integer_slowness * around + self.integer * products)

    def _product(self, layer: LinearLayer, form: Form | None, rows: int) -> float:
        weights = layer.inputs * layer.outputs
        if form is None:
            return weights * max(rows, 4 * _READING * self.slowness)
        bits = forms.weight_bits(form)
        each = self.blocks[bits] if form in forms.BLOCK_BITS else self.integer
        around = rows * (_PREPARING.get(form, 0) * layer.inputs + _REQUANTIZING * layer.outputs) * self.slowness
        extra_nodes = {Form.DYNAMIC: 1, Form.DYNAMIC_ROWS: 6}.get(form, 0)
        return weights * max(rows * each, bits / 8 * _READING * self.slowness) + around + extra_nodes * times.NODE


# A file may run on any of these, so a plan must lose on none.
X86 = {
    "x86 with AVX2": Cpu(blocked.AVX2, 0.5, {4: 1.0, 8: 1.45}, 1.0, 1.0),
    "x86 with AVX-512 and no VNNI": Cpu(blocked.AVX512, 0.68, {4: 0.8, 8: 0.9}, 1.4, 1.4),
    "x86 with VNNI": Cpu(blocked.AVX512, 0.27, {4: 0.8, 8: 0.9}, 1.4, 0.8),
}


class Accelerator:
    """Nothing is known of it but that its time goes with the bits of what it multiplies and moves."""

    crossing = 2 * times.BYTE

    def layer(self, layer: LinearLayer, form: Form | None, rows: int) -> float:
        weights = math.prod(layer.shape)
        return self._share(form) * rows * weights + times.BYTE * weights * (forms.weight_bits(form) / 8 if form else 2)

    def element(self, unit: Unit, form: Form | None) -> float:
        return 8 * times.BYTE * self._share(form)

    def _share(self, form: Form | None) -> float:
        """Of the time in float16."""
        return forms.ACTIVATION_TYPES[form].bitwidth * forms.weight_bits(form) / 16**2 if form in forms.STATIC else 1


class Pricing:
    """With `one_row`, matrix products are priced as a language model runs them for each new token."""

    def __init__(self, units: Sequence[Unit], shapes: Shapes, device: Device, *, one_row: bool) -> None:
        self._device = device
        self._units = {unit.node: unit for unit in units}
        self._sizes = {value: math.prod(shape) for value, shape in shapes.items()}
        self._one_row = one_row
        self._times: dict[tuple[ir.Node, Form | None], float] = {}
        self._readers = {value: {n for n in value.consumers() if nodes.op(n) != "Shape"} for value in shapes}
        self._whole = sum(self._time(node, None) for node in self._units)

    def share(self, plan: Plan) -> float:
        """`plan` includes the ops between the layers."""
        gain = sum(self._time(node, None) - self._time(node, form) for node, form in plan.items())
        static = {node: forms.of_activations(form) for node, form in plan.items() if form in forms.STATIC}
        written = {value: form for node, form in static.items() for value in self._units[node].outputs}
        read = {(value, form) for node, form in static.items() for value in self._units[node].inputs.values()}
        entering = [value for value, form in read if written.get(value) is not form and not values.is_constant(value)]
        leaving = [value for value in written if value.is_graph_output() or not self._readers[value] <= static.keys()]
        elements = sum(self._sizes[value] for value in (*entering, *leaving))
        crossing = elements * self._device.crossing + (len(entering) + len(leaving)) * 2 * times.NODE
        return 1 + (crossing - gain) / self._whole

    def share_of(self, node: ir.Node, form: Form | None) -> float:
        return self._time(node, form) / self._whole

    def _time(self, node: ir.Node, form: Form | None) -> float:
        if (node, form) not in self._times:
            self._times[node, form] = self._estimate(self._units[node], form)
        return self._times[node, form]

    def _estimate(self, unit: Unit, form: Form | None) -> float:
        if unit.layer is not None and unit.outputs:
            return times.NODE + self._device.layer(unit.layer, form, self._rows(unit, unit.layer))
        if self._one_row or unit.is_table:
            return 0
        tensors = [value for value in (*unit.inputs.values(), *unit.outputs) if not values.is_constant(value)]
        return times.NODE + self._device.element(unit, form) * max((self._sizes[value] for value in tensors), default=0)

    def _rows(self, unit: Unit, layer: LinearLayer) -> int:
        if self._one_row and not layer.kernel:
            return 1
        if unit.op == "ConvTranspose":
            return self._sizes[unit.inputs[0]] // max(layer.inputs, 1)
        return self._sizes[unit.outputs[0]] // max(layer.outputs, 1)
