"""Cuts a language model's logits to the last position. The pass `narrow-layers` then moves the cut up."""

from __future__ import annotations

import onnx_ir as ir

from onnxfit.errors import UsageError
from onnxfit.graph import nodes, values
from onnxfit.ops import families, parameters
from onnxfit.ops.parameters import Span
from onnxfit.quantities import some
from onnxfit.rewrite import build
from onnxfit.rewrite.editor import Editor

_RANK = 3
_TOKENS = 1


def keep_last(editor: Editor) -> str | None:
    """Returns the name of the logits, or None if they have one position already."""
    graph = editor.model.graph
    logits = _logits(graph)
    name, declared = values.name(logits), logits.shape
    if (values.dims(logits) or declared or ())[_TOKENS] == 1:
        return None
    if (last := _cut(editor, graph, logits)) is not logits:
        editor.succeed(logits, last)
    editor.declare(last, last.type, declared and ir.Shape([declared[0], 1, declared[2]]))
    editor.finish()
    editor.restart()
    return name


def _cut(editor: Editor, graph: ir.Graph, logits: ir.Value) -> ir.Value:
    """A merged decoder is an If with a branch for the prompt and one for a cache. Then each branch is cut."""
    choice = nodes.source(logits, "If")
    if choice is None or logits.uses() or list(graph.outputs).count(logits) > 1:
        return build.slice_(editor.at_end(graph), logits, {_TOKENS: Span(-1, parameters.TO_THE_END)})
    index = choice.outputs.index(logits)
    for branch in nodes.bodies(choice):
        last = _cut(editor, branch, branch.outputs[index])
        editor.declare(last, logits.type, None)
        if last is not branch.outputs[index]:
            editor.set_output(branch, index, last)
    return logits


def _logits(graph: ir.Graph) -> ir.Value:
    """The one output of [batch, tokens, vocabulary], or among several the one that is called so."""
    floats = [value for value in dict.fromkeys(graph.outputs) if values.dtype(value) in families.FLOATS]
    found = [value for value in floats if len(values.dims(value) or value.shape or ()) == _RANK]
    found = [value for value in found if "logits" in values.name(value).lower()] or found
    if not found:
        raise UsageError("--last-token needs an output of [batch, tokens, vocabulary], and the model has none")
    if len(found) > 1:
        names = some([f"'{value.name}'" for value in found])
        raise UsageError(f"--last-token cannot tell which of {names} holds the logits; keep one with --outputs")
    return found[0]
