"""Cuts a model at inner tensors, which become its inputs or outputs."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

import onnx_ir as ir

from onnxfit.cleanup import control_flow
from onnxfit.errors import UsageError, unknown_name
from onnxfit.graph import nodes, values
from onnxfit.graph.dims import Dim, Dims
from onnxfit.rewrite import inlining
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.lengths import Lengths, Sources
from onnxfit.shapes import infer, labels

_THEN = "then_branch"
_ELSE = "else_branch"


def end_at(editor: Editor, names: Sequence[str]) -> None:
    """Any value of the main graph can become an output. Inputs that are then unread go."""
    graph = editor.model.graph
    chosen = _named("output", names, editor, graph.outputs)
    for value in chosen:
        if not value.is_graph_output() and (known := values.dims(value)) is not None:
            editor.declare(value, value.type, _fixed_lengths(known))
    editor.set_outputs(graph, chosen)
    editor.remove_unread()
    editor.set_inputs(graph, _needed(graph.inputs))
    editor.finish()


def start_at(editor: Editor, names: Sequence[str], notes: list[str]) -> None:
    """The named tensors become the first inputs. Other inputs stay if something still reads them."""
    graph = editor.model.graph
    spelled = {length: name for value in graph.inputs for length, name in labels.named_lengths(value)}
    named = _named("input", names, editor, nodes.fed_inputs(graph))
    starts = [value if value.is_graph_input() else _fed_instead(editor, value, spelled) for value in named]
    _measure_from(editor, starts)
    editor.remove_unread()
    if unread := [value for value in starts if not values.use_count(value)]:
        raise UsageError(f"'{unread[0].name}' cannot be an input: no output depends on it, given the others")
    kept = _needed(value for value in graph.inputs if value not in starts)
    editor.set_inputs(graph, [*starts, *kept])
    editor.finish()
    editor.restart()
    if needed := [f"'{value.name}'" for value in kept if not value.is_initializer()]:
        notes.append(f"Some path goes around the new inputs, so the model still takes {', '.join(needed)}.")


def _needed(inputs: Iterable[ir.Value]) -> list[ir.Value]:
    return [value for value in inputs if values.use_count(value) or value.is_initializer()]


def _named(kind: str, names: Sequence[str], editor: Editor, present: Iterable[ir.Value]) -> list[ir.Value]:
    """The tensors of these names, each with a type and a rank to declare."""
    graph = editor.model.graph
    ends = {values.name(value): value for value in present}
    if editor.model.functions and not set(names) <= ends.keys():
        _see_through_functions(editor)
    available = {**{values.name(value): value for node in graph for value in nodes.results(node)}, **ends}
    chosen = []
    for name in dict.fromkeys(names):
        if (value := available.get(name)) is None:
            raise unknown_name(kind, name, available)
        chosen.append(value)
    if not all(map(_can_be_declared, chosen)):
        _assume_branches(editor, chosen)
    if (unknown := next((value for value in chosen if not _can_be_declared(value)), None)) is not None:
        raise UsageError(f"'{unknown.name}' cannot be an {kind}: its type or rank is not known")
    return chosen


def _can_be_declared(value: ir.Value) -> bool:
    has_rank = values.dims(value) is not None or value.shape is not None
    return value.is_graph_input() or value.is_graph_output() or (value.type is not None and has_rank)


def _see_through_functions(editor: Editor) -> None:
    """Nothing is inferred for the result of a call."""
    if control_flow.why_not_inlined(editor.model) is None:
        inlining.inline_functions(editor)


def _assume_branches(editor: Editor, chosen: Sequence[ir.Value]) -> None:
    """Declares a shape for tensors that follow an If whose branches differ in rank, as after PyTorch's `squeeze`.

    A model has to state a rank for each of its inputs and outputs. It is that of the branch which is known to run,
    or else of the one that the rest of the model is written for.
    """
    for guess in (_THEN, _ELSE):
        is_consistent = _infer_through_branches(editor.model.graph, guess)
        shapes = [values.dims(value) for value in chosen]
        infer.infer_model(editor.model)
        if is_consistent:
            for value, known in zip(chosen, shapes):
                if known is not None and not _can_be_declared(value):
                    editor.declare(value, value.type, _fixed_lengths(known))
            return


def _infer_through_branches(graph: ir.Graph, guess: str) -> bool:
    """Says whether every node can then run, and every output has the rank that it declares."""
    is_consistent = True
    for node in graph:
        was_sound = infer.is_sound(node)
        infer.infer_node(node)
        is_consistent &= infer.is_sound(node) or not was_sound
        if nodes.op(node) == "If":
            condition = values.contents(node.inputs[0])
            taken = guess if condition is None else _THEN if condition.item() else _ELSE
            for result, returned in zip(node.outputs, nodes.attribute(node, taken).outputs):
                if values.dims(result) is None:
                    values.record(result, values.dims(returned))
    stated = (value for value in graph.outputs if value.shape is not None)
    return is_consistent and all(values.rank(value) in (None, len(value.shape or ())) for value in stated)


def _fixed_lengths(known: Dims) -> ir.Shape:
    return ir.Shape([dim if isinstance(dim, int) else None for dim in known])


def _name_of_length(dim: Dim, spelled: dict[Dim, str]) -> str:
    """Equal lengths get one name, and others never do."""
    if dim not in spelled:
        names = (f"length_{number}" for number in itertools.count(len(spelled)))
        spelled[dim] = next(name for name in names if name not in spelled.values())
    return spelled[dim]


def _fed_instead(editor: Editor, value: ir.Value, spelled: dict[Dim, str]) -> ir.Value:
    if value.is_graph_output():
        raise UsageError(f"'{value.name}' is an output, so nothing would be left to compute")
    known = values.dims(value)
    fed = editor.add_input(editor.model.graph, "input", value.type, known)
    shape = value.shape
    if known is not None:
        shape = ir.Shape([dim if isinstance(dim, int) else _name_of_length(dim, spelled) for dim in known])
    editor.replace(value, fed)
    editor.take_name(fed, value)
    editor.declare(fed, value.type, shape)
    return fed


def _measure_from(editor: Editor, starts: list[ir.Value]) -> None:
    """What is cut away may still be asked for its shape, which the new inputs can often give."""
    graph = editor.model.graph
    sources = Sources(starts, editor.opset)
    follows = set(starts)
    for node in list(graph):
        if not follows.isdisjoint(nodes.reads(node)):
            follows.update(node.outputs)
    for node in list(graph):
        if not node.outputs or (result := node.outputs[0]) in follows:
            continue
        elements = values.contents(result)
        if elements is None or elements.ndim > 1 or values.dtype(result) is not ir.DataType.INT64:
            continue
        if all(map(sources.give, elements.flat)) and not result.is_graph_output():
            lengths = Lengths(editor.before(node), sources)
            editor.replace(result, lengths.vector(list(elements)) if elements.ndim else lengths.scalar(elements.item()))
