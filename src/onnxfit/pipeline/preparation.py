"""Opens a model, and pins the shapes of its inputs."""

from __future__ import annotations

from collections.abc import Mapping

import onnx_ir as ir

from onnxfit.errors import UsageError, unknown_name
from onnxfit.graph import load, nodes, normalize, save, values
from onnxfit.graph.load import ModelSource
from onnxfit.ops import families
from onnxfit.options.parsing import UNNAMED, OpenShape
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.optimizer import Context
from onnxfit.runtime.evaluate import evaluate
from onnxfit.runtime.kernels import missing_kernel
from onnxfit.shapes import infer, rules
from onnxfit.targets.target import Target

_IR_WITH_CONSTANTS = 4  # before it, every weight is an input too
_LAYERS = families.CONVOLUTION | {
    *("ConvTranspose", "DeformConv", "Gemm", "MatMul", "LSTM", "GRU", "RNN"),
    *("BatchNormalization", "InstanceNormalization", "GroupNormalization", "LayerNormalization"),
}


def prepare(
    source: ModelSource,
    shapes: Mapping[str, OpenShape] | None = None,
    keep_initializer_inputs: bool | None = False,
    notes: list[str] | None = None,
) -> ir.Model:
    """A private copy of the model, pinned to these shapes, with the others inferred. `notes` gains what was changed.

    `keep_initializer_inputs` None does as a runtime does: it keeps them from IR version 4 on.
    """
    notes = [] if notes is None else notes
    model = load.load(source)
    if not normalize.understands(opset := normalize.default_opset(model)) and opset:
        notes.append(unknown_opset_note(opset))
    keep = model.ir_version >= _IR_WITH_CONSTANTS if keep_initializer_inputs is None else keep_initializer_inputs
    editor = Editor(model)
    if not keep and (count := _freeze_listed_weights(editor)):
        notes.append(
            f"The model lists all {count} of its weights as inputs, as old exporters do. They were taken as "
            "constants; --keep-initializer-inputs keeps them as inputs."
        )
    if model.ir_version < _IR_WITH_CONSTANTS:
        model.ir_version = _IR_WITH_CONSTANTS
        notes.append("The IR version went from 3 to 4, the first in which a weight need not be an input.")
    pin(editor, shapes or {})
    return model


def unknown_opset_note(opset: int) -> str:
    return f"Opset {opset} is outside the range that onnxfit knows, so its ops were left as they are."


def context_for(model: ir.Model, target: Target) -> Context:
    return Context(model, target, evaluate, save.weight_bytes(model), missing_kernel=missing_kernel)


def _freeze_listed_weights(editor: Editor) -> int:
    model = editor.model
    graph = model.graph
    listed = [value for value in graph.initializers.values() if value.is_graph_input()]
    if model.ir_version >= _IR_WITH_CONSTANTS:
        has_layer_weight = any(nodes.op(n) in _LAYERS and i > 0 for value in listed for n, i in value.uses())
        if not has_layer_weight or graph.meta[normalize.STORED_WEIGHTS] > len(listed):
            return 0
    for current in nodes.graphs(graph) if model.ir_version < _IR_WITH_CONSTANTS else [graph]:
        editor.set_inputs(current, nodes.fed_inputs(current))
    return len(listed)


def pin(editor: Editor, shapes: Mapping[str, OpenShape]) -> None:
    """Gives dynamic axes of the inputs a length or a name, and infers the model's shapes."""
    inputs = {values.name(value): value for value in nodes.fed_inputs(editor.model.graph)}
    for name, shape in shapes.items():
        if name != UNNAMED and name not in inputs:
            raise unknown_name("input", name, inputs)
        value = inputs[name] if name != UNNAMED else _only_dynamic([v for n, v in inputs.items() if n not in shapes])
        declared = [None] * len(shape) if value.shape is None else list(value.shape)
        if len(declared) != len(shape):
            spelled = ",".join("?" if length is None else str(length) for length in shape)
            raise UsageError(
                f"input '{value.name}' has shape {value.shape}, which {spelled} does not fit: the ranks differ"
            )
        for axis, (stated, wanted) in enumerate(zip(declared, shape)):
            if isinstance(stated, int) and stated >= 0 and wanted not in (stated, None):
                raise UsageError(
                    f"input '{value.name}' has the fixed length {stated} on axis {axis}, not {wanted}; "
                    f"{'--resize-input' if axis else '--batch'} changes a fixed one"
                )
        lengths = [stated if wanted is None else wanted for stated, wanted in zip(declared, shape)]
        editor.declare(value, value.type, ir.Shape(lengths))
    infer.infer_model(editor.model)
    if shapes:
        _check_pins(editor.model)


def shapes_for_names(model: ir.Model, lengths: Mapping[str, int]) -> dict[str, OpenShape]:
    """The shapes that pin the dynamic lengths with these names, in every input that has one."""
    stated = {values.name(value): value.shape for value in nodes.fed_inputs(model.graph) if value.shape is not None}
    names = {name: [None if isinstance(dim, int) else dim.value for dim in shape] for name, shape in stated.items()}
    known = dict.fromkeys(name for axes in names.values() for name in axes if name)
    for name in lengths:
        if name not in known:
            raise unknown_name("dynamic length", name, known)
    return {name: tuple(lengths.get(axis) if axis else None for axis in axes) for name, axes in names.items()}


def _only_dynamic(inputs: list[ir.Value]) -> ir.Value:
    dynamic = [v for v in inputs if v.shape is None or any(not isinstance(d, int) or d < 0 for d in v.shape)]
    if len(candidates := dynamic or inputs) != 1:
        names = ", ".join(map(values.name, candidates)) or "none"
        raise UsageError(f"say which input the shape is for, as in --input-shape NAME=1,3,224,224 (inputs: {names})")
    return candidates[0]


def _check_pins(model: ir.Model) -> None:
    """onnx's inference, which covers the ops without a rule, refuses some nodes that do run."""
    ruled = (node for node in model.graph if nodes.op(node) in rules.RULES)
    if (node := next((node for node in ruled if not infer.is_sound(node)), None)) is not None:
        shapes = " and ".join(
            str(list(s)) for value in node.inputs[:2] if (s := values.static_shape(value)) is not None
        )
        raise UsageError(f"the model cannot run on these input shapes: {nodes.named(node)} gets {shapes}")
