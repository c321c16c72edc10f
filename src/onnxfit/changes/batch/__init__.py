"""Gives a model that was exported for a fixed batch another size, or a dynamic one."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from onnxfit.changes import folding
from onnxfit.changes.batch.following import Follower
from onnxfit.changes.batch.places import Place, UnknownLengthError
from onnxfit.changes.request import OpenShape
from onnxfit.errors import UnmetError
from onnxfit.graph import dims as symbolic
from onnxfit.graph import nodes, values
from onnxfit.ops import parameters
from onnxfit.quantities import some
from onnxfit.rewrite import build
from onnxfit.rewrite.driver import Driver
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.optimizer import Context


@dataclass(frozen=True)
class Axes:
    """The batch that the model was exported with, and its axis on each input and output that has it, by name."""

    exported: int
    inputs: Mapping[str, int]
    outputs: Mapping[str, int]


def first_length(model: ir.Model) -> symbolic.Dim:
    """What the first input with more than one axis has on its first."""
    shapes = [known for value in nodes.fed_inputs(model.graph) if (known := values.dims(value))]
    if not shapes:
        raise UnmetError("no input has an axis that could be the batch")
    return next((known for known in shapes if len(known) > 1), shapes[0])[0]


def dynamic_axes(model: ir.Model, size: int | str) -> dict[str, OpenShape]:
    """For a model whose batch is dynamic already: the shapes that pin or rename it, and leave the other axes."""
    stated = {values.name(v): v.shape for v in nodes.fed_inputs(model.graph) if v.shape}
    first = next((shape for shape in stated.values() if len(shape) > 1), next(iter(stated.values())))[0]
    name = first.value if isinstance(first, ir.SymbolicDim) else None
    shapes = {}
    for input_name, shape in stated.items():
        same = [
            axis for axis, dim in enumerate(shape) if name and isinstance(dim, ir.SymbolicDim) and dim.value == name
        ]
        is_open = not isinstance(shape[0], int) or shape[0] < 0
        axes = same or ([0] if is_open else [])
        shapes[input_name] = tuple(size if axis in axes else None for axis in range(len(shape)))
    return shapes


def change(context: Context, size: int | str, notes: list[str]) -> Axes:
    """For a model whose `first_length` is fixed. Each sample gets what it got alone."""
    model = context.model
    driver = Driver(context)
    driver.run(folding.CONSTANTS)
    editor = driver.editor
    editor.restart()
    _drop_whole_spans(editor)
    exported = first_length(model)
    assert isinstance(exported, int)
    if not exported:
        raise UnmetError("the model's batch is empty, so it has no sample to repeat")
    inputs = _input_axes(model, exported, notes)
    first = next(iter(inputs))
    count = size if isinstance(size, int) else symbolic.input_dim(values.name(first), inputs[first])
    for value in dict.fromkeys(model.graph.outputs):  # so that any other node can move or be replaced
        if (writer := value.producer()) is not None:
            editor.rename(writer, nodes.label(writer))
        if not value.is_graph_input():
            editor.succeed(value, editor.at_end(model.graph).op("Identity", value))
    follower = Follower(context, editor, exported, count)
    follower.run(inputs)
    outputs = _return_samples(follower, size)
    for value, axis in inputs.items():
        editor.declare(value, value.type, _with_batch(value.shape, axis, size))
    _forget_declared_shapes(editor, follower)
    editor.finish()
    editor.restart()
    if follower.looped:
        notes.append(
            f"{some(list(map(nodes.named, follower.looped)))} can take one sample only, and now run in a Loop."
        )
    return Axes(exported, {values.name(value): axis for value, axis in inputs.items()}, outputs)


def _drop_whole_spans(editor: Editor) -> None:
    """Converters list axes in a Slice that it takes whole, the batch among them."""
    for node in [node for node in editor.model.graph if nodes.op(node) == "Slice"]:
        spans = parameters.slice_spans(node)
        before = values.dims(node.inputs[0])
        after = values.dims(node.outputs[0])
        if spans is not None and before is not None and after is not None:
            cut = {axis: span for axis, span in spans.items() if span.step != 1 or before[axis] != after[axis]}
            if cut != spans:
                editor.replace_node(node, build.slice_(editor.before(node), nodes.required(node), cut))
    editor.finish()


def _input_axes(model: ir.Model, exported: int, notes: list[str]) -> dict[ir.Value, int]:
    found = {}
    for value in nodes.fed_inputs(model.graph):
        known = values.dims(value)
        if known is None or exported not in known[:2]:
            notes.append(f"Input '{value.name}' has no batch axis, so all samples share it.")
            continue
        found[value] = known.index(exported)
        if found[value]:
            notes.append(f"Input '{value.name}' has its batch on axis {found[value]}.")
    return found


def _with_batch(shape: ir.Shape | None, axis: int, length: int | str | None) -> ir.Shape | None:
    if shape is None:
        return None
    if len(shape) == 0:  # a scalar for each sample
        return ir.Shape([length])
    return ir.Shape([length if index == axis else dim for index, dim in enumerate(shape)])


def _return_samples(follower: Follower, size: int | str) -> dict[str, int]:
    """An output has the samples one after the other: on its first axis, or on an axis that is theirs alone."""
    editor = follower.editor
    graph = editor.model.graph
    axes = {}
    for value in dict.fromkeys(graph.outputs):
        if (tensor := follower.held.get(value)) is None:
            continue
        name = values.name(value)
        is_own = tensor.sample[tensor.place.axis] == 1 and tensor.sample[0] != 1
        place = Place(tensor.place.axis if is_own or follower.exported > 1 or value.is_graph_input() else 0)
        axes[name] = place.axis
        editor.at_end(graph)
        try:
            result = follower.mover.moved(tensor, tensor.sample, place)
        except UnknownLengthError:
            raise UnmetError(f"output '{name}' has lengths that cannot be computed from the inputs' shapes") from None
        if result is not value:
            editor.succeed(value, result)
        length = _times(size, tensor.sample[place.axis])
        editor.declare(result, value.type, _with_batch(value.shape, place.axis, length))
    return axes


def _times(size: int | str, each: symbolic.Dim) -> int | str | None:
    if each == 1:
        return size
    return size * each if isinstance(size, int) and isinstance(each, int) else None


def _forget_declared_shapes(editor: Editor, follower: Follower) -> None:
    """Nothing but its declaration says what an unknown op writes, and those are in a Loop now."""
    for old, tensor in follower.held.items():
        for value in (old, tensor.value):
            if not value.is_graph_input() and not value.is_graph_output():
                editor.declare(value, value.type, None)
        editor.release(old)
