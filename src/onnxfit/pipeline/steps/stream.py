"""Turns a model for whole signals into one that runs chunk by chunk."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from onnxfit.changes.refusals import explained
from onnxfit.errors import UsageError
from onnxfit.graph import values
from onnxfit.pipeline.request import Request
from onnxfit.pipeline.steps import size
from onnxfit.pipeline.steps.base import State, Step
from onnxfit.quantities import format_bytes
from onnxfit.relations import Relation, Run
from onnxfit.report import Streaming
from onnxfit.rewrite.editor import Editor
from onnxfit.runtime.base import Feeds, Outputs, RunError, Shapes
from onnxfit.streaming import player
from onnxfit.streaming.protocol import Protocol
from onnxfit.targets.conditions import Conditions
from onnxfit.verifier.verdicts import counted

# Stands in the frames past the signal's end, so that one that reaches a result is seen.
_GARBAGE = 7


@dataclass(frozen=True)
class Streamed(Relation):
    """The outputs of all calls, joined and without their delay, are those of the old model on the whole signal.

    `protocol` is the text in the metadata. `inputs` has the shape of each input in one call, and `states` has the type
    and the shape of each state.
    """

    kind = "stream"

    protocol: str
    inputs: Shapes
    states: Mapping[str, tuple[str, tuple[int, ...]]]
    shapes: tuple[Shapes, ...]
    assumptions: tuple[str, ...]

    @property
    def changes_inputs(self) -> bool:
        return True

    @property
    def is_one_to_one(self) -> bool:
        return False

    @property
    def draws_for_old(self) -> bool:
        return True

    @property
    def unchecked(self) -> tuple[str, ...]:
        return self.assumptions

    @property
    def telling_shapes(self) -> tuple[Shapes, ...]:
        return self.shapes

    def prepare_original(self, editor: Editor) -> Relation:
        from onnxfit.streaming import inputs

        ports = Protocol.loaded(self.protocol).inputs
        inputs.pin_batch(editor, {v: ports[values.name(v)].axis for v in editor.model.graph.inputs if v.name in ports})
        return self

    def expected(self, run_old: Run, feeds: Feeds) -> Outputs:
        protocol = Protocol.loaded(self.protocol)
        for name, shape in self.inputs.items():
            streamed = [protocol.inputs[name].axis] if name in protocol.inputs else []
            if np.delete(feeds[name].shape, streamed).tolist() != np.delete(shape, streamed).tolist():
                raise RunError(f"the streamed model takes no other batch in '{name}'")
        if problem := player.misfit(protocol, {name: feeds[name].shape[p.axis] for name, p in protocol.inputs.items()}):
            raise RunError(problem)
        return run_old(feeds)

    def observed(self, run_new: Run, feeds: Feeds, expected: Outputs) -> Outputs:
        protocol = Protocol.loaded(self.protocol)
        zeros = {name: np.zeros(shape, kind) for name, (kind, shape) in self.states.items()}
        playing = player.Player(protocol, run_new, zeros, _GARBAGE)
        parts = [playing.push(feeds), playing.finish()]
        ports = protocol.outputs.items()
        return parts[-1] | {
            name: np.concatenate([p[name] for p in parts if name in p], port.axis) for name, port in ports
        }


@dataclass(frozen=True)
class Stream(Step):
    """It shares a stage with the passes after it, so that they are verified on whole signals too."""

    is_checked_alone = False
    starts_a_stage = True

    axes: Mapping[str, int]
    chunk: int | None

    @staticmethod
    def of(request: Request, *, after_loss: bool = False) -> Stream | None:
        """A lossy precision is chosen first, on whole signals, since errors add up from call to call."""
        asked = request.options
        if asked.stream and asked.memory_budget is not None:
            raise UsageError("--memory-budget does not go with --stream, whose memory is set by --chunk")
        is_lossy = asked.precision not in (None, "float32")
        axes = {asked.rename.get(name, name): axis for name, axis in asked.stream.items()}
        return Stream(axes, asked.chunk) if axes and is_lossy == after_loss else None

    def apply(self, state: State) -> Relation:
        from onnxfit.streaming import conversion

        with explained("--stream"):
            converted = conversion.convert(state.plain_context(), self.axes, self.chunk, state.found.notes)
        protocol = converted.protocol
        state.found.streaming = Streaming(
            input_frames={name: port.frames for name, port in protocol.inputs.items()},
            output_frames={name: port.frames for name, port in protocol.outputs.items()},
            delays={name: port.delay for name, port in protocol.outputs.items()},
            states=len(converted.states),
            state_bytes=sum(map(values.nominal_bytes, converted.states)),
        )
        state.record("stream", _summary(state.found.streaming))
        state.found.samples = None  # they are whole signals
        state.found.has_pins = True
        size.take_figures_before(state)
        states = {values.name(v): (v.dtype.numpy().name, values.known_shape(v)) for v in converted.states if v.dtype}
        assumptions = tuple(f"that {assumption}" for assumption in converted.assumptions)
        return Streamed(protocol.dumped(), converted.inputs, states, tuple(converted.telling_shapes), assumptions)


def before_streaming(request: Request) -> Request:
    """The request as it holds for the model of whole signals, which a lossy precision is chosen on.

    The target's own passes wait, since they may mix time with other axes. Its need for fixed shapes is met later.
    """

    def at_any_shape(conditions: Conditions) -> Conditions:
        either = tuple(map(at_any_shape, conditions.any_of))
        return replace(conditions, static_shapes=False, static_after_batch=False, any_of=either)

    target = request.target
    ops = {op: at_any_shape(conditions) for op, conditions in target.ops.items()}
    return replace(request, target=replace(target, optimizers=(), every_op=at_any_shape(target.every_op), ops=ops))


def _summary(found: Streaming) -> str:
    taken = " and ".join(f"{counted(frames, 'frame')} of '{name}'" for name, frames in found.input_frames.items())
    given = " and ".join(
        f"{frames} of '{name}' with " + (f"a delay of {delay}" if (delay := found.delays[name]) else "no delay")
        for name, frames in found.output_frames.items()
    )
    kept = (
        f"{counted(found.states, 'state')} of {format_bytes(found.state_bytes)} in all" if found.states else "no state"
    )
    return f"a call takes {taken}, gives {given}, and keeps {kept}"
