"""Finds the inputs to stream, and leaves them with one dynamic length each and all others with none."""

from __future__ import annotations

from collections.abc import Mapping

import onnx_ir as ir

from onnxfit.changes import sizes
from onnxfit.errors import UsageError, unknown_name
from onnxfit.graph import nodes, values
from onnxfit.graph.dims import Axis
from onnxfit.options.parsing import UNNAMED
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.optimizer import Context
from onnxfit.streaming import protocol


def chosen(model: ir.Model, asked: Mapping[str, int]) -> dict[ir.Value, int]:
    """An axis without a name is for each input in which it is dynamic, or else for the only input that has it."""
    inputs = {values.name(value): value for value in nodes.fed_inputs(model.graph)}
    if protocol.METADATA_KEY in model.metadata_props:
        raise UsageError("the model is streamed already; start from the one that it was made from")
    for name in (*inputs, *map(values.name, model.graph.outputs)):
        if name.startswith((protocol.STATE, protocol.NEXT + protocol.STATE)) or name == protocol.CHUNK_FRAMES:
            raise UsageError(f"a streamed model needs the name '{name}' for itself; change it with --rename")
    found: dict[ir.Value, int] = {}
    for name, axis in asked.items():
        if name != UNNAMED and name not in inputs:
            raise unknown_name("input", name, inputs)
        named = inputs.values() if name == UNNAMED else [inputs[name]]
        having = [value for value in named if -(values.rank(value) or 0) <= axis < (values.rank(value) or 0)]
        dynamic = [value for value in having if not isinstance(values.known_dims(value)[axis], int)]
        if not having:
            shapes = ", ".join(f"'{value.name}' has shape {value.shape}" for value in named)
            raise UsageError(f"there is no axis {axis} to stream: {shapes}")
        if not dynamic and len(having) > 1:
            raise UsageError(f"say which input to stream, as in --stream NAME={axis} (inputs: {', '.join(inputs)})")
        found |= {value: axis % len(values.known_dims(value)) for value in dynamic or having}
    return found


def pin_batch(editor: Editor, streamed: Mapping[ir.Value, int]) -> list[ir.Value]:
    """A dynamic first axis is taken for the batch, and becomes 1. Returns the inputs that had one."""
    pinned = []
    for value in nodes.fed_inputs(editor.model.graph):
        known = values.dims(value)
        dynamic = [
            axis for axis, dim in enumerate(known or ()) if not isinstance(dim, int) and axis != streamed.get(value)
        ]
        if known is None or value.shape is None or any(dynamic):
            raise UsageError(
                f"input '{value.name}' has shape {value.shape}, and a streamed model has fixed shapes; "
                "pin its other lengths with --input-shape, or name it in --stream too"
            )
        if dynamic:
            editor.declare(value, value.type, ir.Shape([1, *list(value.shape)[1:]]))
            pinned.append(value)
    editor.restart()
    return pinned


def make_dynamic(context: Context, streamed: Mapping[ir.Value, int]) -> list[str]:
    """For a model that was exported for one length. Returns what had to be assumed."""
    lengths = {Axis(values.name(value), axis): values.known_dims(value)[axis] for value, axis in streamed.items()}
    fixed = {axis: f"frames_{length}" for axis, length in lengths.items() if isinstance(length, int)}
    return sizes.change(context, fixed).assumptions if fixed else []
