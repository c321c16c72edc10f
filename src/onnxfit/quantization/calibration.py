"""What the float model's tensors hold on the samples: their shapes, their ranges, and the moments of layers' inputs."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from onnxfit.graph import values
from onnxfit.graph.tensors import Array
from onnxfit.linear import LinearLayer
from onnxfit.ops import windows
from onnxfit.quantization.running import Running
from onnxfit.rewrite import build
from onnxfit.rewrite.editor import Editor
from onnxfit.runtime.base import Feeds

Shapes: TypeAlias = Mapping[ir.Value, tuple[int, ...]]

# The moments that are gathered in one run over the samples take no more than this.
_MOMENT_BYTES = 1 << 30
# How many of a convolution's windows are taken from one sample.
_WINDOWS = 256
_LEAST_DAMPING = 0.01
_DAMPING = 0.25


@dataclass(frozen=True)
class Range:
    """The extremes of each channel. A tensor without channels has one."""

    low: Array
    high: Array

    @property
    def reach(self) -> Array:
        return np.maximum(self.high, -self.low)

    def over(self, scales: Array) -> Range:
        return Range(self.low / scales, self.high / scales)


def shapes(running: Running, tensors: Iterable[ir.Value], feeds: Feeds) -> Shapes:
    """Dynamic ones are those of one run."""
    known = {value: values.static_shape(value) for value in tensors}
    dynamic = {values.name(value): value for value, shape in known.items() if shape is None}
    if dynamic:
        (found,) = running.tensors(list(dynamic), [feeds], lambda editor, x: editor.op("Shape", x))
        known.update({value: tuple(found[name].tolist()) for name, value in dynamic.items()})
    return {value: shape or () for value, shape in known.items()}


def ranges(running: Running, axes: Mapping[ir.Value, int | None], samples: Iterable[Feeds]) -> dict[ir.Value, Range]:
    """`axes` says where each tensor has its channels. Every range includes 0."""
    by_name = {values.name(value): value for value in axes}

    def extremes(editor: Editor, x: ir.Value) -> ir.Value:
        if (axis := axes[by_name[values.name(x)]]) is None:
            x, others = editor.op("Reshape", x, editor.integers([-1, 1])), [0]
        else:
            others = [other for other in range(len(values.known_dims(x))) if other != axis]
        return build.concat(editor, [build.reduce(editor, op, x, others, 0) for op in ("ReduceMin", "ReduceMax")], 0)

    found: dict[ir.Value, Range] = {}
    for seen in running.tensors(list(by_name), samples, extremes) if axes else ():
        for name, value in by_name.items():
            low, high = seen[name].reshape(2, -1)
            so_far = found.get(value, Range(np.zeros(1, np.float32), np.zeros(1, np.float32)))
            found[value] = Range(np.minimum(so_far.low, low), np.maximum(so_far.high, high))
    return found


def moments(
    running: Running, layers: Sequence[LinearLayer], samples: Iterable[Feeds]
) -> Iterator[tuple[LinearLayer, Array]]:
    """For each layer, the mean of x xT over its inputs, as [groups, depth, depth]. The depth is tap by tap.

    A model whose moments do not fit in memory together is run again for each batch of layers.
    """
    for batch in _batches(layers):
        readers = {_reading(layer): layer for layer in batch}
        sums = {key: np.zeros(_moment_shape(layer), np.float32) for key, layer in readers.items()}
        counts = dict.fromkeys(readers, 0)
        rng = np.random.default_rng(0)
        for seen in running.tensors(list(dict.fromkeys(values.name(layer.x) for layer in batch)), samples):
            for key, layer in readers.items():
                rows = _rows(layer, seen[values.name(layer.x)], rng)
                sums[key] += rows.swapaxes(1, 2) @ rows
                counts[key] += rows.shape[1]
        for layer in batch:
            yield layer, _shrunk(sums[_reading(layer)], counts[_reading(layer)])


def _shrunk(sums: Array, count: int) -> Array:
    """Correlations that few rows show are mostly chance, so the diagonal gains weight against them."""
    depth = sums.shape[-1]
    means = sums / np.float32(max(count, 1))
    power = np.diagonal(means, axis1=1, axis2=2)
    means[:, range(depth), range(depth)] += (_LEAST_DAMPING + _DAMPING * depth / max(count, 1)) * power
    return means


def _reading(layer: LinearLayer) -> object:
    """Products of one tensor have the same moments."""
    return layer.node if layer.kernel else layer.x


def _moment_shape(layer: LinearLayer) -> tuple[int, int, int]:
    depth = layer.inputs // layer.group * layer.taps
    return layer.group, depth, depth


def _batches(layers: Sequence[LinearLayer]) -> Iterator[list[LinearLayer]]:
    batch: list[LinearLayer] = []
    sizes: dict[object, int] = {}
    for layer in layers:
        sizes[_reading(layer)] = size = 4 * math.prod(_moment_shape(layer))
        if batch and sum(sizes.values()) > _MOMENT_BYTES:
            yield batch
            batch, sizes = [], {_reading(layer): size}
        batch.append(layer)
    if batch:
        yield batch


def _rows(layer: LinearLayer, x: Array, rng: np.random.Generator) -> Array:
    """What the layer multiplies by its weight, as [groups, rows, depth]. Of a convolution, windows picked at random."""
    if not layer.kernel:
        return x.reshape(1, -1, layer.inputs)
    spatial = x.shape[2:]
    count = min(_WINDOWS, len(x) * math.prod(spatial))
    batch, *centres = np.unravel_index(rng.permutation(len(x) * math.prod(spatial))[:count], (len(x), *spatial))
    places = []
    inside = np.ones((count, layer.taps), bool)
    for axis, taps in enumerate(np.unravel_index(range(layer.taps), layer.kernel)):
        offsets = (taps - (layer.kernel[axis] - 1) // 2) * windows.per_axis(layer.node, "dilations", axis, 1)
        place = centres[axis][:, None] + offsets
        inside &= (place >= 0) & (place < spatial[axis])
        places.append(place.clip(0, spatial[axis] - 1))
    picked = np.moveaxis(x, 1, -1)[(batch[:, None], *places)] * inside[..., None]  # [rows, taps, channels]
    by_group = picked.reshape(count, layer.taps, layer.group, layer.inputs // layer.group).transpose(2, 0, 1, 3)
    return np.ascontiguousarray(by_group).reshape(_moment_shape(layer)[0], count, _moment_shape(layer)[1])
