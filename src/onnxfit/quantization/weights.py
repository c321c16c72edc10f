"""Prepares the integers of every layer, in each form that the search may try."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from onnxfit.graph import nodes, values
from onnxfit.graph.tensors import Array
from onnxfit.linear import LinearLayer
from onnxfit.quantization import calibration, forms, rounding, units
from onnxfit.quantization.forms import Form
from onnxfit.quantization.grids import Grids
from onnxfit.quantization.rounding import Rounded
from onnxfit.quantization.running import Running
from onnxfit.quantization.units import Unit
from onnxfit.runtime.base import Feeds

# Half of int32's range is left for the products.
_LARGEST_BIAS = 2**30
# Past this depth the moments would take too much memory and time, so weights are rounded to the nearest.
_DEEPEST_COMPENSATED = 16384
_SPILLED_BYTES = 4 << 20
_BLOCKS = {4: 32, 8: 64}


def block_size(form: Form) -> int:
    return _BLOCKS[forms.weight_bits(form)]


@dataclass
class Weights:
    """Beside 8-bit activations, no two neighbouring weights are large enough to saturate an x86 kernel."""

    grids: Grids
    _rounded: dict[tuple[Unit, Form], Rounded] = field(default_factory=dict)

    def prepare(
        self,
        running: Running,
        ladders: Mapping[Unit, Sequence[Form]],
        samples: Iterable[Feeds],
        progress: Callable[[str], None],
    ) -> None:
        """Rounds the weights that gain from seeing the layer's inputs. The others wait until they are asked for."""
        wanted = {
            unit.node: (unit, compensated)
            for unit, ladder in ladders.items()
            if (compensated := [form for form in ladder if _is_compensated(unit, form)])
        }
        layers = [unit.layer for unit, _ in wanted.values() if unit.layer is not None]
        for done, (layer, moments) in enumerate(calibration.moments(running, layers, samples)):
            progress(f"rounding weights ({done + 1} of {len(layers)})")
            unit, compensated = wanted[layer.node]
            for form in compensated:
                if (key := (unit, _rounded_as(form))) not in self._rounded:
                    self._rounded[key] = _spilled(self._round(unit, form, moments))

    def rounded(self, unit: Unit, form: Form) -> Rounded:
        """The depth goes tap by tap, as the integer kernels read it."""
        if (key := (unit, _rounded_as(form))) not in self._rounded:
            self._rounded[key] = _spilled(self._round(unit, form, None))
        return self._rounded[key]

    def forget(self) -> None:
        self._rounded.clear()

    def bias(self, unit: Unit) -> Array:
        assert unit.layer is not None
        return np.asarray(unit.layer.bias_array().reshape(-1) / self.grids.channel_scales.get(unit.outputs[0], 1))

    def equalized(self, unit: Unit, grouped: Array) -> Array:
        """A weight as `LinearLayer.grouped` gives it, with the scales of its input's and its output's channels."""
        groups = len(grouped)
        if (before := self.grids.channel_scales.get(unit.inputs[0])) is not None:
            grouped = grouped * before.reshape(groups, 1, -1, 1)
        if (after := self.grids.channel_scales.get(unit.outputs[0])) is not None:
            grouped = grouped / after.reshape(groups, -1, 1, 1)
        return grouped

    def _round(self, unit: Unit, form: Form, moments: Array | None) -> Rounded:
        if (layer := unit.layer) is None:
            table = np.moveaxis(values.known_array(unit.inputs[0]), nodes.attribute(unit.node, "axis", 0), 0)
            return rounding.per_block(table[None], None, 8, block_size(form))
        if form in forms.BLOCK_BITS:
            return rounding.per_block(_grouped(layer)[..., 0], moments, forms.weight_bits(form), block_size(form))
        if form in forms.DYNAMIC:
            before = self.grids.smoothing(unit.inputs[0])
            grouped = _grouped(layer) * before[:, None]
            least: Array | float = 0
        else:
            before = self.grids.channel_scales.get(unit.inputs[0], np.ones(layer.inputs, np.float32))
            grouped = self.equalized(unit, _grouped(layer))
            step = self.grids.of(unit.inputs[0], forms.of_activations(form)).scale
            least = np.abs(self.bias(unit)).reshape(layer.group, -1, 1) / step / _LARGEST_BIAS
        if moments is not None:
            spread = np.tile(before.reshape(layer.group, -1), layer.taps)
            moments = moments / spread[:, :, None] / spread[:, None, :]
        in_pairs = form is not Form.UINT16 and not layer.is_depthwise
        weight = grouped.swapaxes(2, 3).reshape(*grouped.shape[:2], -1)
        if form is Form.WIDE:
            return rounding.to_16_bits(weight, least)
        return rounding.per_channel(weight, moments, in_pairs=in_pairs, least_scales=least)


def _spilled(rounded: Rounded) -> Rounded:
    """Large integers wait in a mapped file, so that memory does not grow with the number of layers."""
    if rounded.integers.nbytes < _SPILLED_BYTES:
        return rounded
    with tempfile.TemporaryFile() as file:
        mapped = np.memmap(file, rounded.integers.dtype, "w+", shape=rounded.integers.shape)
    mapped[:] = rounded.integers
    return replace(rounded, integers=np.asarray(mapped))


def _rounded_as(form: Form) -> Form:
    return Form.DYNAMIC if form in forms.DYNAMIC else form


def _is_compensated(unit: Unit, form: Form) -> bool:
    is_fine = form is Form.WIDE or forms.BLOCK_BITS.get(form) == 8
    if (layer := unit.layer) is None or layer.op == "ConvTranspose" or is_fine:
        return False
    return layer.inputs // layer.group * layer.taps <= _DEEPEST_COMPENSATED


def _grouped(layer: LinearLayer) -> Array:
    if (stored := units.stored_weight(layer)) is layer.weight:
        return layer.grouped()
    return values.known_array(stored)[None, :, :, None]
