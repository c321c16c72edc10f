"""Finds the ops between statically quantized layers that run on integers too."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

import onnx_ir as ir

from onnxfit.graph import values
from onnxfit.ops import families
from onnxfit.quantization import forms
from onnxfit.quantization.calibration import Shapes
from onnxfit.quantization.forms import Form, Plan
from onnxfit.quantization.units import Unit


class Regions:
    """An op joins a region if its inputs are in integers already, and its result is wanted in them.

    So what follows the last layer, such as a detector's decoding, stays float. `followers` are the ops that may join.
    """

    def __init__(self, units: Sequence[Unit], followers: Collection[ir.Node], shapes: Shapes) -> None:
        self._units = [unit for unit in units if unit.node in followers or unit.layer is not None]
        self._needed = {unit: _full_sized(unit, shapes) for unit in self._units if unit.layer is None}

    def extended(self, layers: Plan) -> dict[ir.Node, Form]:
        """The plan with these ops added. Where forms meet, the wider one wins."""
        plan = dict(layers)
        held: dict[ir.Value, Form] = {}
        for unit in self._units:
            if (form := plan.get(unit.node)) in forms.STATIC:
                held.update(dict.fromkeys(unit.inputs.values(), forms.of_activations(form)))
        joined = []
        for unit in self._units:
            if (needed := self._needed.get(unit)) and all(value in held for value in needed):
                plan[unit.node] = max((held[value] for value in needed), key=forms.STATIC.index)
            if (form := plan.get(unit.node)) in forms.STATIC:
                held.update(dict.fromkeys(unit.outputs, forms.of_activations(form)))
                joined.append(unit)
        wanted: set[ir.Value] = set()
        for unit in reversed(joined):
            shrinks = unit.op in families.GLOBAL_POOL
            if unit.layer is not None or shrinks or not wanted.isdisjoint(unit.outputs):
                wanted.update(unit.inputs.values())
            else:
                del plan[unit.node]
        return plan


def _full_sized(unit: Unit, shapes: Shapes) -> list[ir.Value]:
    """The inputs that decide. A constant, or a gate that is broadcast, costs little to quantize."""
    sizes = {value: math.prod(shapes[value]) for value in unit.inputs.values() if not values.is_constant(value)}
    return [value for value, size in sizes.items() if 2 * size >= max(sizes.values())]
