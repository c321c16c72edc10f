"""Moves a pointwise layer up to where the tensor is smaller, or into the layer that wrote it."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxfit import linear
from onnxfit.analysis import measures
from onnxfit.analysis.times import PASS, REORDER
from onnxfit.graph import nodes, values
from onnxfit.linear import AffineMap, LinearLayer
from onnxfit.ops import parameters
from onnxfit.rewrite import build, patterns
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.optimizer import Context, Decision, Declined, NodeOptimizer, Rule, Selection
from onnxfit.speed.carriers import Carrier

# For resizing, transposing or adding one element, which may also take it out of the blocked layout.
_PER_ELEMENT = PASS + REORDER
# A smaller share of a layer's work is not worth changing the model for.
_LEAST_SAVING = 0.1


class MergeLinear(NodeOptimizer):
    """Merges a 1x1 Conv or a MatMul into the layer before it, or moves it above a Resize, where that is less work.

    A layer that reads a Concat is split by its input channels for that.
    """

    name = "merge-linear"

    def rules(self) -> Mapping[str, Rule]:
        return dict.fromkeys(linear.OPS, _hoisted)


@dataclass(frozen=True)
class Route:
    """Where a layer could be applied in place of where it is: above the carriers, and merged with `first` if any."""

    start: ir.Value
    carriers: tuple[Carrier, ...] = ()
    first: LinearLayer | None = None
    saving: int = 0

    def write(self, editor: Editor, layer: LinearLayer, function: AffineMap) -> ir.Value:
        if self.first is None:
            value = layer.computing(editor, self.start, function)
        else:
            value = self.first.computing(editor, self.first.x, function.after(self.first.affine_map()))
        for carrier in reversed(self.carriers):
            value = carrier.write(editor, value)
        return value


@dataclass(frozen=True)
class InputPart:
    """Some of a layer's input channels."""

    value: ir.Value
    channels: range
    route: Route


def _hoisted(node: ir.Node, context: Context) -> Decision:
    layer = linear.dense(node)
    if layer is None or not layer.is_pointwise or (parts := _parts(layer)) is None:
        return None
    moved = [part for part in parts if part.route.saving > 0]
    staying = [part for part in parts if part.route.saving <= 0]
    if not moved:
        return None
    written = measures.elements(node.outputs[0])
    additions = len(moved) - (0 if staying else 1)
    unjoined = sum(measures.elements(part.value) for part in moved) if len(parts) > 1 else 0
    saving = sum(part.route.saving for part in moved) + _PER_ELEMENT * (unjoined - additions * written)
    if saving < _LEAST_SAVING * layer.inputs * written:
        return Declined(node, "moving it would save too little")
    if not context.can_write("Add"):
        return Declined(node, "the target does not take Add")
    return Selection.replacing(node, lambda editor: _write(editor, layer, moved, staying))


def _parts(layer: LinearLayer) -> list[InputPart] | None:
    source = patterns.sole_source(layer.x)
    is_joined = source is not None and nodes.op(source) == "Concat" and parameters.axis_of(source) == layer.axis
    parts: list[InputPart] = []
    for value in nodes.present(source) if source is not None and is_joined else [layer.x]:
        if (count := measures.length(value, layer.axis)) is None:
            return None
        start = parts[-1].channels.stop if parts else 0
        parts.append(InputPart(value, range(start, start + count), _best_route(layer, value, count)))
    return parts


def _best_route(layer: LinearLayer, value: ir.Value, channels: int) -> Route:
    per_position = layer.outputs * channels
    added_channels = layer.outputs - channels
    axis = layer.axis
    # What is saved if the layer costs nothing where it ends up.
    saving = per_position * measures.positions(value, axis)
    routes = [Route(value)]
    carriers: tuple[Carrier, ...] = ()
    while (source := patterns.sole_source(value)) is not None:
        positions = measures.positions(value, axis)
        first = linear.dense(source)
        if first is not None and first.axis == axis and added_channels * first.inputs * first.taps <= per_position:
            routes.append(
                Route(value, carriers, first, saving - added_channels * first.inputs * first.taps * positions)
            )
        if (carrier := Carrier.of(source, axis)) is None:
            break
        if carrier.copies:
            saving -= _PER_ELEMENT * added_channels * positions
        carriers += (carrier,)
        value = carrier.x
        axis = carrier.axis_before
        fits = axis == layer.axis and values.rank(value) == values.rank(layer.x)
        if fits and (fewer := measures.positions(value, axis)) < positions:
            routes.append(Route(value, carriers, None, saving - per_position * fewer))
    return max(routes, key=lambda route: route.saving)


def _write(editor: Editor, layer: LinearLayer, moved: Sequence[InputPart], staying: Sequence[InputPart]) -> ir.Value:
    whole = layer.affine_map()
    bias = whole.bias
    terms = []
    for part in moved:
        terms.append(part.route.write(editor, layer, AffineMap(whole.matrix[:, part.channels], bias)))
        bias = np.zeros_like(bias)
    if staying:
        rest = build.concat(editor, [part.value for part in staying], layer.axis)
        columns = [channel for part in staying for channel in part.channels]
        terms.append(layer.computing(editor, rest, AffineMap(whole.matrix[:, columns], bias)))
    return functools.reduce(functools.partial(editor.op, "Add"), terms)
