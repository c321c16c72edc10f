"""Follows the batch from the inputs through every node, and rewrites what holds its size."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxfit.changes import evaluation
from onnxfit.changes.batch import looping, places
from onnxfit.changes.batch.places import Batched, Mover, Place, UnknownLengthError
from onnxfit.changes.refusals import RefusedError
from onnxfit.graph import dims as symbolic
from onnxfit.graph import nodes, values
from onnxfit.graph.dims import Dim, Dims
from onnxfit.graph.tensors import Array
from onnxfit.ops import families, parameters
from onnxfit.ops.index_map import AxisMap
from onnxfit.ops.reach import POINTWISE
from onnxfit.rewrite import build
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.optimizer import Context
from onnxfit.shapes import axes

_VARIES = "gives a shape that may differ from sample to sample; cut the model before it with --outputs"
_MIXES = "mixes the samples, so its result for one depends on the others"
# An operand of length 1 serves every sample. Other ops need it repeated.
_BROADCASTS = families.BROADCASTING | {"MatMul", "Gemm", "Expand", "LayerNormalization", "RMSNormalization"}
_ATTENTION_MASK = 3


@dataclass(frozen=True)
class _Crossing:
    """The batch runs along this axis, `outer` times over. `moves` counts the operands that have it elsewhere."""

    along: AxisMap
    outer: Dim
    moves: int


def _runs_along(tensor: Batched, from_end: int) -> bool:
    return tensor.place.axis - len(tensor.sample) == from_end


class Follower:
    """Values keep the dims that the exporter gave them until `run` ends. `held` has those that hold samples."""

    def __init__(self, context: Context, editor: Editor, exported: int, count: Dim) -> None:
        self.context = context
        self.editor = editor
        self.exported = exported
        self.count = count
        self.held: dict[ir.Value, Batched] = {}
        self.looped: list[ir.Node] = []
        everything = list(editor.model.graph)
        self._free_axes = {
            node: [along for along in axes.axis_maps(node).values() if along.reach == POINTWISE] for node in everything
        }
        reads = (value for node in everything for value in (*nodes.reads(node), *node.outputs))
        self._old = {value: values.dims(value) for value in (*editor.model.graph.inputs, *reads)}

    def run(self, inputs: Mapping[ir.Value, int]) -> None:
        """`inputs` has the batch axis of each input that has one."""
        for value, axis in inputs.items():
            self._hold(value, value, Place(axis))
        self.mover = Mover(self.editor, self.count)
        for node in self._free_axes:
            if not any(value in self.held for value in nodes.reads(node)):
                self._offer_lengths(node)
                continue
            try:
                self.editor.before(node)
                self._follow(node)
            except UnknownLengthError:
                raise RefusedError(node, "has lengths that cannot be computed from the inputs' shapes") from None
            self._offer_lengths(node)

    def _offer_lengths(self, node: ir.Node) -> None:
        for value in nodes.results(node):
            self.mover.lengths.sources.add(self.held[value].value if value in self.held else value)

    def _sample(self, value: ir.Value, place: Place) -> Dims:
        old = self._held_dims(value)
        return tuple(dim // self.exported if axis == place.axis else dim for axis, dim in enumerate(old))

    def _dims(self, value: ir.Value) -> Dims:
        if (old := self._old.get(value, values.dims(value))) is None:
            raise UnknownLengthError
        return old

    def _held_dims(self, value: ir.Value) -> Dims:
        """A scalar is held as a vector."""
        old = self._dims(value)
        return (1,) if old == () else old

    def _hold(self, old: ir.Value, new: ir.Value, place: Place) -> None:
        tensor = Batched(new, self._sample(old, place), place)
        self.held[old] = tensor
        values.record(new, place.dims(tensor.sample, self.count))

    def _follow(self, node: ir.Node) -> None:
        op = nodes.op(node)
        if op in ("Shape", "Size"):
            self._measure(node)
        elif op in families.RESHAPING and not any(value in self.held for value in node.inputs[1:]):
            self._reshape(node)
        elif (crossing := self._crossing(node)) is not None:
            self._carry(node, crossing)
        elif op in families.ELEMENTWISE and self._old[node.outputs[0]] == ():
            self._read_held(node)
            self._hold(node.outputs[0], node.outputs[0], Place(0))
        elif not self._pick_points(node):
            self._loop(node)

    def _read_held(self, node: ir.Node) -> None:
        for index, value in enumerate(node.inputs):
            if value in self.held:
                self.editor.set_input(node, index, self.held[value].value)

    def _measure(self, node: ir.Node) -> None:
        """A sample sees the shapes that it saw before."""
        old = self._dims(nodes.required(node))
        if node.op_type == "Shape":
            answer = self.mover.vector(old[nodes.attribute(node, "start") : nodes.attribute(node, "end")])
        else:
            answer = build.squeeze(self.editor, self.mover.vector([symbolic.product(old)]), [0])
        self.editor.replace_node(node, answer)

    def _reshape(self, node: ir.Node) -> None:
        tensor = self.held[nodes.required(node)]
        result = node.outputs[0]
        old = self._held_dims(result)
        offset = tensor.place.offset(tensor.sample)
        if self.exported > 1:
            place = self._place_of_several(node, offset, old)
        else:
            same_label = (along.outputs[0] for along in self._free_axes[node] if _runs_along(tensor, along.inputs[0]))
            wanted = next(same_label, 0) if node.op_type != "Reshape" else 0
            place = places.place_at(offset, old, wanted) or Place(0)
        sample = self._sample(result, place)
        after = place.dims(sample, self.count)
        if place.offset(sample) != offset:
            self._hold(result, self.mover.moved(tensor, sample, place), place)
        elif node.op_type == "Reshape":
            self.editor.set_input(node, 0, tensor.value)
            self.editor.set_input(node, 1, self.mover.target(tensor.value, after))
            self.editor.set_attributes(node, allowzero=None)
            self._hold(result, result, place)
        else:
            same = self.editor.copy(node, [tensor.value, *node.inputs[1:]]).outputs[0]
            self._hold(result, same if values.dims(same) == after else self.mover.reshape(tensor.value, after), place)

    def _place_of_several(self, node: ir.Node, offset: Dim, old: Dims) -> Place:
        for axis, length in enumerate(old):
            outer = symbolic.quotient(offset, symbolic.product(old[:axis]))
            if outer is not None and symbolic.quotient(length, outer * self.exported) is not None:
                return Place(axis, outer)
        raise RefusedError(node, _MIXES)

    def _crossing(self, node: ir.Node) -> _Crossing | None:
        """With one sample, any free label will do. So even an op that works across the batch axis can be crossed."""
        batched = {index: self.held[value] for index, value in enumerate(node.inputs) if value in self.held}
        crossings = []
        for along in self._free_axes[node]:
            if not batched.keys() <= along.inputs.keys() or nodes.bodies(node):
                continue
            first = nodes.results(node)[0]
            length = self._dims(first)[along.outputs[node.outputs.index(first)]]
            there = (tensor for index, tensor in batched.items() if _runs_along(tensor, along.inputs[index]))
            long = [t.place.outer for t in there if t.sample[t.place.axis] * self.exported == length]
            outer = long[0] if long else 1
            moves = len(batched) - long.count(outer)
            if self.exported == 1 or not moves:
                crossings.append(_Crossing(along, outer, moves))
        return min(crossings, key=lambda crossing: crossing.moves, default=None)

    def _carry(self, node: ir.Node, crossing: _Crossing) -> None:
        along = crossing.along
        first = nodes.results(node)[0]
        first_place = Place(along.outputs[node.outputs.index(first)], crossing.outer)
        length = self._sample(first, first_place)[first_place.axis]
        for index, axis in along.inputs.items():
            operand = self._operand(node, index, axis, crossing.outer, length)
            self.editor.set_input(node, index, operand)
        for value, axis in zip(node.outputs, along.outputs):
            if value.name:
                self._hold(value, value, Place(axis, crossing.outer))
        self._respell(node, first_place)

    def _operand(self, node: ir.Node, index: int, from_end: int, outer: Dim, length: Dim) -> ir.Value:
        value = nodes.required(node, index)
        tensor = self.held.get(value)
        own = self._dims(value) if tensor is None else tensor.sample
        sample = (1,) * (-from_end - len(own)) + own
        place = Place(len(sample) + from_end, outer)
        if tensor is not None:
            if sample[place.axis] != 1 or length == 1:
                return self.mover.moved(tensor, sample, place)
            return self.mover.stretched(self.mover.moved(tensor, sample, Place(place.axis)), sample, place, length)
        if sample[place.axis] != 1 and self.exported > 1:
            sample = tuple(length if axis == place.axis else dim for axis, dim in enumerate(sample))
            if (shared := self._of_one_sample(value, sample, place)) is None:
                raise RefusedError(node, f"reads '{value.name}', which may differ among the {self.exported} samples")
            value = self.editor.constant(shared)
        op = nodes.op(node)
        if sample[place.axis] == 1 and (op in _BROADCASTS or (op, index) == ("Attention", _ATTENTION_MASK)):
            return value
        return self.mover.repeated(value, sample, place)

    def _of_one_sample(self, value: ir.Value, sample: Dims, place: Place) -> Array | None:
        """What each of the exported samples has of a constant, if that is the same for all."""
        if (whole := evaluation.computed(self.context, value)) is None:
            return None
        apart = whole.reshape(list(map(symbolic.stand_in, place.apart(sample, self.exported))))
        first, *others = np.moveaxis(apart, place.axis + 1, 0)
        is_same = all(np.array_equal(first, other) for other in others)
        return first.reshape(list(map(symbolic.stand_in, sample))) if is_same else None

    def _respell(self, node: ir.Node, place: Place) -> None:
        """Parameters that state the length of the batch's axis."""
        op = nodes.op(node)
        after = values.dims(node.outputs[0])
        if op == "Expand" and after is not None:
            target = [1 if axis == place.axis else dim for axis, dim in enumerate(after)]
            self.editor.set_input(node, 1, self.mover.vector(target))
        elif op == "Resize" and after is not None and values.static_shape(nodes.operand(node, 3)) not in (None, (0,)):
            listed = parameters.positive(nodes.attribute(node, "axes", range(len(after))), len(after))
            self.editor.set_input(node, 3, self.mover.vector([after[axis] for axis in listed]))

    def _pick_points(self, node: ir.Node) -> bool:
        """Constant indices into the batch, as PyTorch writes for an attention mask, may pick within each sample."""
        x = nodes.operand(node, 0)
        starts_at_batch = not nodes.attribute(node, "batch_dims") and not nodes.attribute(node, "axis")
        if nodes.op(node) not in ("Gather", "GatherND") or not starts_at_batch or x not in self.held:
            return False
        tensor = self.held[x]
        points = None if node.inputs[1] in self.held else evaluation.computed(self.context, nodes.required(node, 1))
        if points is not None and node.op_type == "Gather":
            points = points[..., None]
        if points is None or points.ndim < 2 or tensor.place != Place(0):
            return False
        depth = points.shape[-1]
        indexed = [dim for dim in self._dims(x)[:depth] if isinstance(dim, int)]
        if len(indexed) < depth or points.shape[0] % self.exported:
            return False
        flat = np.ravel_multi_index(tuple(np.moveaxis(points, -1, 0)), indexed, mode="wrap").reshape(self.exported, -1)
        per_sample = symbolic.product(tensor.sample[:depth])
        assert isinstance(per_sample, int)
        own = flat - per_sample * np.arange(self.exported)[:, None]
        if (own != own[0]).any() or own.min(initial=0) < 0 or own.max(initial=0) >= per_sample:
            return False
        rows = self.mover.reshape(tensor.value, (self.count, per_sample, *tensor.sample[depth:]))
        picked = self.editor.op("Gather", rows, self.editor.integers(own[0].tolist()), axis=1)
        after = Place(0).dims(self._sample(node.outputs[0], Place(0)), self.count)
        self._hold(node.outputs[0], self.mover.reshape(picked, after), Place(0))
        return True

    def _loop(self, node: ir.Node) -> None:
        """The last resort, which is right for any op."""
        if self.exported > 1:
            is_known = bool(self._free_axes[node])
            raise RefusedError(node, _MIXES if is_known else "may mix the samples; export the model with a batch of 1")
        results = nodes.results(node)
        for value in results:
            if (old := self._old[value]) is None or any(map(symbolic.depends_on_data, old)):
                raise RefusedError(node, _VARIES)
        if not self.context.can_write("Loop"):
            raise RefusedError(node, "can take one sample at a time only, and the target has no Loop")
        rows = {}
        for value in dict.fromkeys(nodes.reads(node)):
            if value in self.held:
                rows[value] = self.mover.moved(self.held[value], (1, *self._dims(value)), Place(0))
        trips = self.mover.lengths.scalar(self.count)
        marker = self.editor.op("Identity", trips).producer()  # keeps the cursor while the node moves
        assert marker is not None
        for value in results:
            self.editor.declare(value, value.type, None)
        stacked = looping.for_each(self.editor.before(marker), [node], trips, rows, results)
        for value, rows_of in zip(results, stacked):
            after = Place(0).dims(self._sample(value, Place(0)), self.count)
            self._hold(value, self.mover.reshape(rows_of, after), Place(0))
        self.looped.append(node)
