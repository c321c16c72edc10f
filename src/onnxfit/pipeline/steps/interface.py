"""Makes the model take the frames that the device gives, and give the layout that it wants."""

from __future__ import annotations

from dataclasses import dataclass

from onnxfit.layout import interface
from onnxfit.layout.interface import Interface
from onnxfit.pipeline.request import Request
from onnxfit.pipeline.steps.base import State, Step
from onnxfit.relations import Relation, composed


@dataclass(frozen=True)
class AdaptInterface(Step):
    is_checked_alone = False
    may_change_inputs = True

    wanted: Interface

    @staticmethod
    def of(request: Request) -> AdaptInterface | None:
        wanted = Interface.of(request.options)
        return None if wanted == Interface() else AdaptInterface(wanted)

    def apply(self, state: State) -> Relation | None:
        if not (adapters := interface.plan(state.model, self.wanted)):
            return None
        interface.apply(state.driver.editor, adapters)
        return composed(adapters)
