"""Gives a model whose sizes are folded into it another input size.

The model is walked beside a copy that keeps the old size, so each node knows its lengths at both.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial

import onnx_ir as ir

from onnxfit.changes import folding
from onnxfit.changes.refusals import RefusedError
from onnxfit.changes.sizes import constants, numbers, operands, parts
from onnxfit.changes.sizes.parts import Part, Parts, Precedents
from onnxfit.changes.sizes.step import Step
from onnxfit.cleanup.folding import FoldConstants
from onnxfit.graph import dims as symbolic
from onnxfit.graph import load, nodes, tags, values
from onnxfit.graph.dims import Axis, Dim, Dims
from onnxfit.ops import families, maps
from onnxfit.rewrite.driver import Driver
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.lengths import Lengths, Sources
from onnxfit.rewrite.optimizer import ANY_OP, Context, Selection
from onnxfit.shapes import infer

# Results up to this size are taken for arithmetic on shapes.
_SHAPE_BYTES = 512


@dataclass
class Resized:
    """`updated` counts the nodes whose constants changed. `assumptions` name a node each."""

    updated: int = 0
    assumptions: list[str] = field(default_factory=list)


def change(context: Context, lengths: Mapping[Axis, int | str]) -> Resized:
    """`lengths` are the new ones, for axes that are fixed now. A name makes an axis dynamic."""
    model = context.model
    driver = Driver(context)
    driver.run(folding.STRUCTURE)
    for node in model.graph:
        if tags.LOOP in node.metadata_props or tags.BAND in node.metadata_props:
            raise RefusedError(node, "is part of a split for one size; start from the model before the split")
    walk = _Walk(context, driver.editor)
    walk.run(lengths)
    driver.editor.restart()
    return walk.resized


def _fold_if_small(context: Context, editor: Editor, node: ir.Node) -> bool:
    result = node.outputs[0]
    if len(node.outputs) > 1 or values.static_shape(result) is None or values.nominal_bytes(result) > _SHAPE_BYTES:
        return False
    if result.is_graph_output():
        return False
    elements = values.contents(result)
    if elements is not None and all(isinstance(item, int) for item in elements.flat):
        editor.replace(result, editor.before(node).constant_like(result, elements))
    elif isinstance(fold := FoldConstants().rules()[ANY_OP](node, context), Selection):
        fold.apply(editor)
    else:
        return False
    return True


class _Walk:
    """Nothing is removed before the end, so the nodes of the two models stay in step."""

    def __init__(self, context: Context, editor: Editor) -> None:
        self.resized = Resized()
        self._context = context
        self._editor = editor
        self._precedents = Precedents()
        self._axes: dict[ir.Value, list[Parts]] = {}
        self._varying: set[ir.Value] = set()
        self._named: dict[str, Dim] = {}

    def run(self, lengths: Mapping[Axis, int | str]) -> None:
        graph = self._editor.model.graph
        twin_model = load.load(self._editor.model)
        infer.infer_model(twin_model)
        pairs = list(zip(graph, twin_model.graph, strict=True))
        twin_editor = Editor(twin_model)
        twin_context = replace(self._context, model=twin_model)
        self._varying.update(twin_model.graph.inputs)
        for value, old in zip(graph.inputs, twin_model.graph.inputs):
            self._resize_input(value, old, lengths)
        self._writer = Lengths(self._editor, Sources(graph.inputs, self._editor.opset))
        self._numbers = numbers.Numbers(self._precedents.old_lengths())
        for node, twin in pairs:
            infer.infer_node(twin)
            was_sound = _is_sound(twin)
            if was_sound:
                _fold_if_small(twin_context, twin_editor, twin)
            self._editor.before(node)
            self._visit(node, twin, was_sound=was_sound)
        for value in graph.outputs:
            known = values.dims(value)
            if value.shape is not None and not value.is_graph_input():
                self._editor.declare(value, value.type, _declared(value.shape, known))
        self._editor.finish()

    def _resize_input(self, value: ir.Value, twin: ir.Value, lengths: Mapping[Axis, int | str]) -> None:
        if (old := values.dims(value)) is None or value.shape is None:
            return
        axes = [Axis(values.name(value), position) for position in range(len(old))]
        new = tuple(self._length(axis, lengths.get(axis), length) for axis, length in zip(axes, old))
        stated = [lengths.get(axis, dim) for axis, dim in zip(axes, value.shape)]
        self._editor.declare(value, value.type, ir.Shape(stated))
        values.record(value, new)
        origins = [axis if axis in lengths else None for axis in axes]
        self._note(twin, [(Part(*part),) for part in zip(old, new, origins)])

    def _length(self, axis: Axis, asked: int | str | None, old: Dim) -> Dim:
        if isinstance(asked, str):
            return self._named.setdefault(asked, symbolic.input_dim(*axis, symbolic.nominal(old), least=1))
        return old if asked is None else asked

    def _note(self, twin: ir.Value, axes: list[Parts]) -> None:
        self._axes[twin] = axes
        for axis in axes:
            self._precedents.add(axis)

    def _axes_of(self, value: ir.Value | None, twin: ir.Value | None) -> list[Parts]:
        if twin in self._axes:
            return self._axes[twin]
        old = values.dims(twin)
        new = values.dims(value)
        return [] if old is None or new is None else [(Part(*pair),) for pair in zip(old, new)]

    def _visit(self, node: ir.Node, twin: ir.Node, *, was_sound: bool) -> None:
        infer.infer_node(node)
        if not was_sound or (infer.is_sound(node) and _fold_if_small(self._context, self._editor, node)):
            return
        if not self._varying.isdisjoint(nodes.reads(twin)):
            self._varying.update(twin.outputs)
        first = self._axes_of(nodes.operand(node, 0), nodes.operand(twin, 0))
        pairs = zip((*node.inputs, *nodes.captured(node)), (*twin.inputs, *nodes.captured(twin)))
        is_reached = any(not part.is_fixed for pair in pairs for axis in self._axes_of(*pair) for part in axis)
        step = Step(
            self._editor, node, twin, first, self._varying, self._precedents, self._writer, partial(self._assume, node)
        )
        before = _spelling(node)
        dealt = self._update(step) if is_reached else []
        self._numbers.update(step)
        self.resized.updated += before != _spelling(node)
        if not _is_sound(node):
            at_fault = next((inner for inner in _members(node)[::-1] if not infer.is_sound(inner)), node)
            shapes = (values.static_shape(value) for value in at_fault.inputs[:2])
            raise RefusedError(at_fault, f"cannot take {' and '.join(str(list(s)) for s in shapes if s is not None)}")
        if not node.version and is_reached and maps.index_map(twin) is None:
            raise RefusedError(node, "is an op that onnxfit does not know, so its new size is not known")
        for index, (value, old) in enumerate(zip(node.outputs, twin.outputs)):
            if _became_empty(value, old):
                raise RefusedError(node, "would give an empty tensor; the size is too small")
            self._note(old, dealt or self._followed(node, twin, index))
            if not all(map(self._writer.sources.give, values.dims(value) or ())):
                self._writer.sources.add(value)

    def _assume(self, node: ir.Node, what: str) -> None:
        if (sentence := f"{nodes.named(node)} {what}") not in self.resized.assumptions:
            self.resized.assumptions.append(sentence)

    def _update(self, step: Step) -> list[Parts]:
        node = step.node
        dealt = []
        if nodes.bodies(node):
            step.assume("holds no size, in its body or its count of steps")
        if step.axes and nodes.op(node) in families.RESHAPING:
            dealt = constants.reshape(step)
        elif step.axes and (update := constants.UPDATES.get(nodes.op(node))) is not None:
            update(step)
        operands.refit(self._context, step)
        infer.infer_node(node)
        return dealt

    def _followed(self, node: ir.Node, twin: ir.Node, index: int) -> list[Parts]:
        """An output's axis is made of what the input's axis with its label is."""
        axes = self._axes_of(node.outputs[index], twin.outputs[index])
        described = maps.index_map(twin)
        if described is None or index >= len(described.outputs) or not axes:
            return axes
        for position, label in enumerate(described.outputs[index]):
            (whole,) = axes[position]
            sources = [
                given[port.axis]
                for port in described.ports(twin, label)
                if (given := self._axes_of(node.inputs[port.input], twin.inputs[port.input]))
                and not all(part.is_fixed for part in given[port.axis])
            ]
            same = (s for s in sources if (parts.old_length(s), parts.new_length(s)) == (whole.old, whole.new))
            is_joined = nodes.op(node) == "Concat" and label in described.whole
            origin = parts.origin_of(sources[0]) if sources and not is_joined else None
            axes[position] = next(same, self._precedents.parts(whole._replace(origin=origin)))
        return axes


def _became_empty(value: ir.Value, old: ir.Value) -> bool:
    before = values.static_shape(old)
    after = values.dims(value)
    return before is not None and after is not None and 0 not in before and 0 in after


def _spelling(node: ir.Node) -> object:
    return tuple(node.inputs), {name: attribute.value for name, attribute in node.attributes.items()}


def _members(node: ir.Node) -> list[ir.Node]:
    return [node, *(inner for body in nodes.bodies(node) for inner in nodes.walk(body))]


def _is_sound(node: ir.Node) -> bool:
    return all(map(infer.is_sound, _members(node)))


def _declared(stated: ir.Shape, known: Dims | None) -> ir.Shape:
    """Names stay. A fixed length that is no longer known goes."""
    if known is None or len(known) != len(stated):
        return ir.Shape([None] * len(stated))
    names = [None if isinstance(dim, int) else dim for dim in stated]
    return ir.Shape([dim if isinstance(dim, int) else name for dim, name in zip(known, names)])
