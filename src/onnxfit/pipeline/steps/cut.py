"""Cuts the model at inner tensors, which become its outputs or its inputs."""

from __future__ import annotations

from dataclasses import dataclass

from onnxfit.changes import cutting
from onnxfit.graph import nodes, values
from onnxfit.pipeline.request import Request
from onnxfit.pipeline.steps.base import State, Step
from onnxfit.relations import Relation, Run
from onnxfit.rewrite.editor import Editor
from onnxfit.runtime.base import Feeds, Outputs


@dataclass(frozen=True)
class EndsAt(Relation):
    kind = "outputs"

    names: tuple[str, ...]

    @property
    def keeps_every_node(self) -> bool:
        return True

    @property
    def edits_original(self) -> bool:
        return True

    def prepare_original(self, editor: Editor) -> Relation:
        cutting.end_at(editor, self.names)
        return self


@dataclass(frozen=True)
class EndAt(Step):
    is_checked_alone = False
    may_change_inputs = True

    names: tuple[str, ...]

    @staticmethod
    def of(request: Request) -> EndAt | None:
        return EndAt(request.options.outputs) if request.options.outputs else None

    def apply(self, state: State) -> Relation | None:
        graph = state.model.graph
        before = (list(graph.inputs), list(graph.outputs))
        cutting.end_at(Editor(state.model), self.names)
        if state.found.samples is not None:
            state.found.samples = state.found.samples.only(map(values.name, graph.inputs))
        return None if before == (list(graph.inputs), list(graph.outputs)) else EndsAt(self.names)


@dataclass(frozen=True)
class StartsAt(Relation):
    """As it is stored: the old model is cut again, so that later changes to the new inputs can be followed."""

    kind = "inputs"

    names: tuple[str, ...]

    @property
    def edits_original(self) -> bool:
        return True

    def prepare_original(self, editor: Editor) -> Relation:
        cutting.start_at(editor, self.names, [])
        return self


@dataclass(frozen=True)
class FedAtTheCut(Relation):
    """The part after the cut is fed what the whole model has there. `kept` are the old inputs that it still takes."""

    names: tuple[str, ...]
    inner: tuple[str, ...]
    kept: tuple[str, ...]

    @property
    def changes_inputs(self) -> bool:
        return True

    @property
    def is_one_to_one(self) -> bool:
        return False

    @property
    def edits_original(self) -> bool:
        return True

    @property
    def draws_for_old(self) -> bool:
        return True

    def prepare_original(self, editor: Editor) -> Relation:
        cutting.end_at(editor, [*map(values.name, editor.model.graph.outputs), *self.inner])
        return self

    def observed(self, run_new: Run, feeds: Feeds, expected: Outputs) -> Outputs:
        at_the_cut = {name: expected[name] for name in self.inner}
        return at_the_cut | run_new(at_the_cut | {name: feeds[name] for name in self.kept})

    def stored(self) -> list[Relation]:
        return [StartsAt(self.names)]


@dataclass(frozen=True)
class StartAt(Step):
    may_change_inputs = True

    names: tuple[str, ...]

    @staticmethod
    def of(request: Request) -> StartAt | None:
        return StartAt(request.options.inputs) if request.options.inputs else None

    def apply(self, state: State) -> Relation | None:
        graph = state.model.graph
        before = [values.name(value) for value in nodes.fed_inputs(graph)]
        cutting.start_at(Editor(state.model), self.names, state.found.notes)
        after = [values.name(value) for value in nodes.fed_inputs(graph)]
        state.record("inputs", ", ".join(f"'{name}'" for name in self.names))
        inner = tuple(name for name in after if name not in before)
        kept = tuple(name for name in after if name in before)
        return None if after == before else FedAtTheCut(self.names, inner, kept)
