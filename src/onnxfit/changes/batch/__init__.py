"""Gives a model that was exported for a fixed batch another size, or a dynamic one."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import onnx_ir as ir

from onnxfit.changes import folding
from onnxfit.changes.batch import finding
from onnxfit.changes.batch.following import Follower
from onnxfit.changes.batch.places import Place, UnknownLengthError
from onnxfit.errors import UnmetError
from onnxfit.graph import dims as symbolic
from onnxfit.graph import load, nodes, values
from onnxfit.ops import parameters
from onnxfit.quantities import some
from onnxfit.rewrite import build
from onnxfit.rewrite.driver import Driver
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.optimizer import Context
from onnxfit.shapes import infer


@dataclass(frozen=True)
class Axes:
    """The batch that the model was exported with, and its axis on each input and output that has it, by name."""

    exported: int
    inputs: Mapping[str, int]
    outputs: Mapping[str, int]


def first_length(model: ir.Model) -> symbolic.Dim:
    """The batch, as the first input with more than one axis declares it."""
    value, axis = finding.leading(model)
    return values.known_dims(value)[axis]


def change(context: Context, size: int | str, notes: list[str]) -> Axes | None:
    """Each sample gets what it got alone. None if the graph took that size already, and was at most pinned."""
    model = context.model
    driver = Driver(context)
    editor = driver.editor
    if isinstance(declared := first_length(model), int):
        inputs = finding.fixed_axes(model, declared)
        exported: int | None = declared
    else:
        inputs = finding.dynamic_axes(model)
        folded = replace(context, model=load.load(model))
        infer.infer_model(folded.model)
        Driver(folded).run(folding.CONSTANTS)
        exported = finding.held_size(folded.model.graph, inputs)
        for value, axis in inputs.items():
            editor.declare(value, value.type, _with_batch(value.shape, axis, exported or size))
        editor.finish()
        editor.restart()
    if exported == 0:
        raise UnmetError("the model's batch is empty, so it has no sample to repeat")
    if declared != size:
        notes += _describe_inputs(model, inputs)
    if exported is None or exported == size:
        return None
    if exported != declared:
        notes.append(f"The batch was declared dynamic, but the model's constants held a batch of {exported}.")
    driver.run(folding.CONSTANTS)
    editor.restart()
    _drop_whole_spans(editor)
    return _rebuild(context, editor, inputs, exported, size, notes)


def _rebuild(
    context: Context, editor: Editor, inputs: Mapping[ir.Value, int], exported: int, size: int | str, notes: list[str]
) -> Axes:
    model = context.model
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


def _describe_inputs(model: ir.Model, inputs: Mapping[ir.Value, int]) -> Iterator[str]:
    for value in nodes.fed_inputs(model.graph):
        if value not in inputs:
            yield f"Input '{value.name}' has no batch axis, so all samples share it."
        elif inputs[value]:
            yield f"Input '{value.name}' has its batch on axis {inputs[value]}."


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
