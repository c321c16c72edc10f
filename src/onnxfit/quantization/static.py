"""Writes the statically quantized part of a plan as QDQ groups."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np
import onnx_ir as ir

from onnxfit.graph import nodes, values
from onnxfit.graph.tensors import Array
from onnxfit.qdq import quantization
from onnxfit.qdq.quantization import Grid
from onnxfit.quantization import forms, units
from onnxfit.quantization.forms import Form, Plan
from onnxfit.quantization.units import Unit
from onnxfit.quantization.weights import Weights
from onnxfit.rewrite.editor import Editor


def write(editor: Editor, members: Sequence[Unit], plan: Plan, weights: Weights) -> None:
    """`plan` includes the ops between the layers."""
    writer = _Writer(editor, weights)
    static = {unit.node: unit for unit in members if plan.get(unit.node) in forms.STATIC}
    for unit in members if static else ():
        if unit.node in static:
            writer.group(unit, plan[unit.node])
            for value in unit.outputs:
                writer.serve_float_readers(value, forms.of_activations(plan[unit.node]), static)
        elif unit.layer is not None:
            writer.equalize(unit)


class _Writer:
    def __init__(self, editor: Editor, weights: Weights) -> None:
        self._editor = editor
        self._weights = weights
        self._grids = weights.grids
        # Each tensor's integers, in the forms that it has been wanted in. The first is its writer's.
        self._integers: dict[ir.Value, dict[Form, tuple[ir.Value, Grid]]] = {}
        self._written: set[ir.Value] = set()

    def group(self, unit: Unit, planned: Form) -> None:
        editor, form = self._editor, forms.of_activations(planned)
        editor.before(unit.node)
        for index, value in unit.inputs.items():
            editor.set_input(unit.node, index, quantization.dequantize(editor, *self._in_form(value, form)))
        _, first = self._in_form(next(iter(unit.inputs.values())), form)
        if unit.layer is not None:
            self._operands(unit, planned, first.scale)
        for value in unit.outputs:
            on = first if unit.op in units.COPYING else self._grids.of(value, form)
            editor.after(value, editor.model.graph)
            self._integers[value] = {form: (quantization.quantize(editor, value, on), on)}
            self._written.add(value)

    def serve_float_readers(self, value: ir.Value, form: Form, static: dict[ir.Node, Unit]) -> None:
        editor = self._editor
        integers, on = self._integers[value][form]
        real = quantization.dequantize(editor.after(integers, editor.model.graph), integers, on)
        for reader, index in value.uses():
            if reader is not integers.producer() and not (reader in static and index in static[reader].inputs):
                editor.set_input(reader, index, integers if nodes.op(reader) == "Shape" else real)
        if value.is_graph_output():
            editor.succeed(value, real)

    def equalize(self, unit: Unit) -> None:
        """A layer that stays float takes its part in the scales of the channels."""
        layer, editor, scaled = unit.layer, self._editor.before(unit.node), self._grids.channel_scales
        assert layer is not None
        if any(value in scaled for value in (*unit.inputs.values(), *unit.outputs)):
            editor.set_input(unit.node, 1, layer.mapped(editor, partial(self._weights.equalized, unit)))
            if layer.bias is not None:
                editor.set_input(unit.node, 2, editor.constant(self._weights.bias(unit), np.float32))

    def _in_form(self, value: ir.Value, form: Form) -> tuple[ir.Value, Grid]:
        editor = self._editor
        known = self._integers.setdefault(value, {})
        if form not in known:
            on = self._grids.of(value, form)
            if (held := values.array(value)) is not None:
                steps = np.clip(np.rint(held / on.scale) + on.zero, *on.limits)
                known[form] = editor.constant(steps, on.integer_type.numpy()), on
            else:
                real = quantization.dequantize(editor, *next(iter(known.values()))) if value in self._written else value
                known[form] = quantization.quantize(editor, real, on), on
        return known[form]

    def _operands(self, unit: Unit, form: Form, input_scale: float) -> None:
        layer = unit.layer
        assert layer is not None
        rounded = self._weights.rounded(unit, form)
        grouped = rounded.integers.reshape(layer.group, layer.outputs // layer.group, layer.taps, -1).swapaxes(2, 3)
        stored = np.ascontiguousarray(grouped.swapaxes(1, 2) if layer.output_axis else grouped).reshape(layer.shape)
        scales = rounded.scales.reshape(-1)
        self._editor.set_input(unit.node, 1, self._per_channel(stored, scales, layer.output_axis))
        if layer.bias is None:
            return
        steps = np.float32(input_scale) * scales
        if form is Form.SYMMETRIC:
            bias = self._editor.constant(self._weights.bias(unit), np.float32)
        else:
            bias = self._per_channel(np.rint(self._weights.bias(unit) / steps).astype(np.int32), steps, 0)
        self._editor.set_input(unit.node, 2, bias)

    def _per_channel(self, integers: Array, scales: Array, axis: int) -> ir.Value:
        operands = (integers, scales, np.zeros(len(scales), integers.dtype))
        return self._editor.op("DequantizeLinear", *map(self._editor.constant, operands), axis=axis)
