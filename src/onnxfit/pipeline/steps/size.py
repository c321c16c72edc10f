"""Settles the input size that all figures are for, and takes those of the model before it is changed."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from onnxfit.analysis import cost, memory
from onnxfit.pipeline import advice, planned_size
from onnxfit.pipeline.request import Request
from onnxfit.pipeline.steps.base import Figures, State, Step


@dataclass(frozen=True)
class SettleSize(Step):
    """Under a memory budget, dynamic lengths count as the largest that it has to hold for. `largest` may state them."""

    is_checked_alone = False

    has_budget: bool
    largest: Mapping[str, tuple[int, ...]]

    @staticmethod
    def of(request: Request) -> SettleSize:
        return SettleSize(request.options.memory_budget is not None, request.options.max_shape)

    def apply(self, state: State) -> None:
        found = state.found
        if self.has_budget:
            sample = None if found.samples is None else found.samples.largest()
            found.size = planned_size.choose(state.model, self.largest, sample, found.notes)
            planned_size.assume(state.model, found.size)
        take_figures_before(state)


def take_figures_before(state: State) -> None:
    """The report's first column. A later step that changes the size of the inputs takes them again."""
    usage = memory.analyze(state.model.graph, state.request.target.groups)
    state.found.before = Figures(cost.summarize(state.model), usage)
    state.found.source_writers = advice.writers(state.model.graph)
