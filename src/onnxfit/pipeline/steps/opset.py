"""Moves the model to the opset that was asked for, or down to the highest that the target takes."""

from __future__ import annotations

from dataclasses import dataclass

from onnxfit.changes.refusals import explained
from onnxfit.errors import UsageError
from onnxfit.graph import normalize
from onnxfit.pipeline import preparation
from onnxfit.pipeline.request import Request
from onnxfit.pipeline.steps.base import State, Step
from onnxfit.relations import SAME, Relation
from onnxfit.runtime import isolated


@dataclass(frozen=True)
class Opset(Step):
    """With `is_a_limit`, an older model stays as it is."""

    version: int
    is_a_limit: bool = False

    @staticmethod
    def of(request: Request) -> Opset | None:
        target = request.target
        if (asked := request.options.opset) is None:
            return Opset(target.max_opset, is_a_limit=True) if target.max_opset else None
        from onnxfit.changes import opsets

        opsets.check(asked)
        if 0 < target.max_opset < asked:
            raise UsageError(f"target {target.name} takes opset {target.max_opset} at most, not {asked}")
        return Opset(asked)

    def apply(self, state: State) -> Relation | None:
        from onnxfit.changes import opsets

        present = normalize.default_opset(state.model)
        if (self.is_a_limit and present <= self.version) or not opsets.is_needed(state.model, self.version):
            return None
        with explained(f"opset {self.version}"):
            opsets.convert(state.plain_context(), self.version)
        state.found.notes[:] = [note for note in state.found.notes if note != preparation.unknown_opset_note(present)]
        why = f", the highest that {state.request.target.name} takes" if self.is_a_limit else ""
        state.record("opset", f"from {present} to {self.version}{why}")
        if state.request.options.verify and not isolated.knows_opset(self.version):
            state.found.cannot_run = f"this ONNX Runtime does not run opset {self.version}"
        return SAME
