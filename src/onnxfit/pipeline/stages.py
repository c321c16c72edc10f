"""A stage is a run of steps that are applied to one copy of the model, and verified together.

Budgets, tuning and rollback are searches over stages: each tries the stage with one of its steps changed.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import onnx_ir as ir

from onnxfit.cleanup.barriers import KeepLoading
from onnxfit.errors import UsageError
from onnxfit.graph import nodes
from onnxfit.graph.load import ModelSource
from onnxfit.pipeline.request import Request
from onnxfit.pipeline.steps.base import Findings, State, Step
from onnxfit.pipeline.steps.rewrite import Rewrite
from onnxfit.relations import SAME, Closeness, Relation, Within
from onnxfit.rewrite.driver import Driver, EditLimitError
from onnxfit.rewrite.optimizer import Exactness, Optimizer
from onnxfit.shapes import declare
from onnxfit.streaming import protocol

_StepT = TypeVar("_StepT", bound=Step)


def divided(steps: Sequence[Step]) -> list[tuple[Step, ...]]:
    groups: list[tuple[Step, ...]] = []
    for step in steps:
        if not groups or step.is_checked_alone or step.starts_a_stage or groups[-1][-1].is_checked_alone:
            groups.append(())
        groups[-1] += (step,)
    return groups


@dataclass(frozen=True)
class Stage:
    """`found` is what was known before it. `later` are the steps of the stages after it."""

    source: ModelSource
    request: Request
    found: Findings
    steps: tuple[Step, ...]
    later: tuple[Step, ...] = ()

    def attempt(self, edit_limit: int | None = None) -> State:
        """Applies the steps to a fresh copy. They always make the same edits, so `edit_limit` replays some of them."""
        self.request.options.progress("loading")
        state = State(self.source, self.request, self.found.copy(), edit_limit)
        declared = declare.declared_bytes(state.model)
        if state.found.samples is None:
            state.fit_samples(SAME, is_final=not self._changes_inputs_from(0))
        try:
            for index, step in enumerate(self.steps):
                self._apply(index, step, state)
            if self.later and state.relations and not self.step(Rewrite):
                _keep_loading(state)
        except EditLimitError:
            if any(o.name in state.driver.history and o.exactness is not Exactness.EXACT for o in self.optimizers):
                state.relations.append(Within(Closeness.ROUNDING))
        if state.has_run_passes:
            state.driver.refresh()
        if state.relations:
            declare.declare(state.model, allowance=declared, refine_outputs=state.found.has_pins)
        return state

    def _apply(self, index: int, step: Step, state: State) -> None:
        is_streamed = protocol.METADATA_KEY in state.model.metadata_props
        outputs = [value.name for value in state.model.graph.outputs]
        if (relation := step.apply(state)) is not None:
            if is_streamed:
                _require_same_interface(relation, outputs, state.model)
            state.relations.append(relation)
        if step.may_change_inputs and (relation is not None or state.found.samples is None):
            state.fit_samples(relation or SAME, is_final=not self._changes_inputs_from(index + 1))
        if relation is not None and relation.changes_inputs and state.found.size is not None:
            state.found.size = state.found.size.carried(relation, state.model)

    def _changes_inputs_from(self, index: int) -> bool:
        return any(step.may_change_inputs for step in (*self.steps[index:], *self.later))

    def step(self, kind: type[_StepT]) -> _StepT | None:
        return next((step for step in self.steps if isinstance(step, kind)), None)

    def changed(self, kind: type[_StepT], change: Callable[[_StepT], Step | None]) -> Stage:
        """The stage with each step of this kind changed, or left out."""
        steps = (change(step) if isinstance(step, kind) else step for step in self.steps)
        return replace(self, steps=tuple(step for step in steps if step is not None))

    @property
    def optimizers(self) -> tuple[Optimizer, ...]:
        return () if (rewrite := self.step(Rewrite)) is None else rewrite.optimizers

    def with_passes(self, optimizers: Sequence[Optimizer]) -> Stage:
        return self.changed(Rewrite, lambda step: replace(step, optimizers=tuple(optimizers)))

    def without_passes(self, names: Sequence[str]) -> Stage:
        return self.changed(
            Rewrite, lambda step: replace(step, optimizers=tuple(o for o in step.optimizers if o.name not in names))
        )


def _keep_loading(state: State) -> None:
    """The next stage is verified against this one's model, which no pass has seen yet."""
    if any(nodes.op(node) == "If" for node in nodes.walk(state.model.graph)):
        Driver(state.plain_context()).run([KeepLoading()])


def _require_same_interface(relation: Relation, outputs_before: list[str | None], streamed: ir.Model) -> None:
    keeps_outputs = outputs_before == [value.name for value in streamed.graph.outputs]
    if relation.changes_inputs or relation.converted or not keeps_outputs:
        raise UsageError(
            "the inputs and outputs of a streamed model have to stay as its record describes them; "
            "start from the model that it was made from, and give these flags along with --stream"
        )
