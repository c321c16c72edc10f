"""Replaces the nodes of a model with those that its plan writes, and gives it the interface of a stream."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

import onnx_ir as ir

from onnxfit import limits
from onnxfit.changes import folding
from onnxfit.cleanup.duplicates import MergeDuplicates
from onnxfit.errors import UnmetError, UsageError
from onnxfit.graph import nodes, values
from onnxfit.graph.tensors import Array
from onnxfit.ops import since
from onnxfit.quantities import some
from onnxfit.rewrite.driver import Driver
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.optimizer import Context
from onnxfit.runtime.base import RunError
from onnxfit.streaming import cuts, inputs, planning, preludes, protocol
from onnxfit.streaming.planning import Plan
from onnxfit.streaming.protocol import Port, Protocol
from onnxfit.streaming.signals import CannotStreamError
from onnxfit.streaming.writing import Writer

# A signal to verify on lasts this many calls longer than the frames that are kept.
_FURTHER_CALLS = 2


@dataclass(frozen=True)
class Converted:
    """`telling_shapes` are input shapes of the original that take several calls. `assumptions` are not proven."""

    protocol: Protocol
    inputs: dict[str, tuple[int, ...]]
    states: list[ir.Value]
    telling_shapes: list[dict[str, tuple[int, ...]]]
    assumptions: list[str]


def convert(context: Context, asked: Mapping[str, int], chunk: int | None, notes: list[str]) -> Converted:
    """`asked` has the streamed axes by input name. Without a `chunk`, it is the smallest that fits the strides."""
    model = context.model
    driver = Driver(context)
    editor = driver.editor
    if editor.opset < since.PAD_INPUTS:
        raise UnmetError(f"--stream needs opset {since.PAD_INPUTS} or later; add --opset {since.PAD_INPUTS}")
    streamed = inputs.chosen(model, asked)
    is_fixed = any(isinstance(values.known_dims(value)[axis], int) for value, axis in streamed.items())
    if pinned := inputs.pin_batch(editor, streamed):
        notes.append(f"The batch of {some([repr(v.name) for v in pinned])} is now 1; --batch sets another.")
    assumptions = inputs.make_dynamic(context, streamed)
    editor.restart()
    driver.run([*folding.CONSTANTS, MergeDuplicates()])
    editor.restart()
    plan, known = _planned(context, streamed)
    chunk = _checked(chunk or plan.period, plan)
    given = nodes.fed_inputs(model.graph)
    shapes = [] if is_fixed else _telling_shapes(plan, chunk)
    described, states = _write(editor, plan, known, streamed, chunk)
    editor.tag(model, {protocol.METADATA_KEY: described.dumped()})
    editor.finish()
    editor.restart()
    return Converted(described, {values.name(v): values.known_shape(v) for v in given}, states, shapes, assumptions)


def _planned(context: Context, streamed: Mapping[ir.Value, int]) -> tuple[Plan, dict[ir.Value, Array]]:
    """With its preludes. They cost a node for each state, so they are used only where they shorten the delay."""
    graph = context.model.graph
    try:
        plan = planning.plan(context, streamed, list(graph))
    except CannotStreamError as error:
        raise UnmetError(f"--stream is not possible: {error}{cuts.advice(context, streamed, error)}") from error
    if plan.facts.signals.keys().isdisjoint(graph.outputs):
        raise UnmetError("--stream is not possible: no output follows the streamed axis")
    if plan.delay and (leading := planning.plan(context, streamed, list(graph), may_lead=True)).delay < plan.delay:
        with suppress(RunError):  # the other plan is exact too
            return leading, preludes.computed(context.model, leading)
    return plan, {}


def _checked(chunk: int, plan: Plan) -> int:
    period = plan.period
    if chunk % period:
        nearest = [size for size in (chunk // period * period, (chunk // period + 1) * period) if size]
        raise UsageError(
            f"a chunk of {chunk} frames does not fit the model's strides, which need a multiple of {period}; "
            f"use --chunk {' or '.join(map(str, nearest))}"
        )
    if (most := int(max(s.length.rate for s in plan.facts.signals.values()) * chunk)) > limits.MAX_CHUNK_FRAMES:
        raise UsageError(
            f"that chunk gives a tensor {most} frames in each call, past the limit of {limits.MAX_CHUNK_FRAMES}"
        )
    return chunk


def _telling_shapes(plan: Plan, chunk: int) -> list[dict[str, tuple[int, ...]]]:
    """The shortest signal, one that ends with a chunk, and one that ends inside a chunk."""
    signals = plan.facts.signals
    kept = max((-read.start / signals[read.value].length.rate for read in plan.reads), default=0)
    long = (int(kept) // chunk + _FURTHER_CALLS) * chunk
    totals = {total for least in (1, long, long + chunk // 2 + 1) if (total := next(plan.lengths_taken(least), 0))}
    return [plan.input_shapes(total) for total in sorted(totals)]


def _write(
    editor: Editor, plan: Plan, known: Mapping[ir.Value, Array], streamed: Mapping[ir.Value, int], chunk: int
) -> tuple[Protocol, list[ir.Value]]:
    graph = editor.model.graph
    signals = plan.facts.signals
    for value, held in plan.facts.settled.items():
        editor.replace(value, editor.at_end(graph).constant_like(value, held))
    writer = Writer(editor.at_end(graph), signals, plan.reads, known, chunk)

    def port(value: ir.Value) -> Port:
        signal = signals[value]
        return Port(signal.axis, writer.clock.frames(signal.length), signal.delay, signal.length)

    outputs = [value for value in dict.fromkeys(graph.outputs) if value in signals]
    ports = ({values.name(value): port(value) for value in side} for side in (streamed, outputs))
    described = Protocol(next(ports), next(ports), plan.shortest)
    for value in streamed:
        shape = writer.shape(value)
        editor.declare(value, value.type, ir.Shape(shape))
        values.record(value, tuple(shape))
        writer.chunks[value] = value
    for node, planned in plan.nodes.items():
        operands = [writer.read(planned.reads[i]) if i in planned.reads else v for i, v in enumerate(node.inputs)]
        for old, new in zip(node.outputs, planned.write(writer, operands)):
            if old in signals:
                values.record(new, tuple(writer.shape(old)))
                writer.chunks[old] = new
    for old in (value for value in outputs if not value.is_graph_input()):
        new = editor.op("Identity", writer.chunks[old])
        editor.succeed(old, new)
        editor.declare(new, new.type, ir.Shape(writer.shape(old)))
        editor.release(old)
    _expose_states(editor, writer)
    return described, list(writer.states.carried)


def _expose_states(editor: Editor, writer: Writer) -> None:
    """Names them as the protocol says. An inner tensor that has such a name gives it up."""
    graph = editor.model.graph
    inner = {
        value.name: value for value in (*graph.initializers.values(), *(v for n in graph for v in nodes.results(n)))
    }
    names = {writer.clock.real_frames: protocol.CHUNK_FRAMES}
    for index, (state, following) in enumerate(writer.states.carried.items()):
        result = editor.op("Identity", following)
        editor.declare(result, state.type, state.shape)
        editor.add_output(graph, result)
        names[state] = f"{protocol.STATE}{index}"
        names[result] = protocol.NEXT + names[state]
    for value, name in names.items():
        if name in inner:
            editor.rename(inner[name], editor.names.fresh("renamed"))
        editor.rename(value, name)
    others = [value for value in graph.inputs if value not in writer.states.carried]
    editor.set_inputs(graph, [*others, *writer.states.carried])
