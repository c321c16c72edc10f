"""Runs the passes until none has anything left to do."""

from __future__ import annotations

from dataclasses import dataclass

from onnxfit.pipeline import splitters
from onnxfit.pipeline.steps.base import State, Step
from onnxfit.relations import SAME, Closeness, Relation, Within
from onnxfit.rewrite.optimizer import Exactness, Optimizer


@dataclass(frozen=True)
class Rewrite(Step):
    is_checked_alone = False

    optimizers: tuple[Optimizer, ...]
    is_before_split: bool = False

    def apply(self, state: State) -> Relation | None:
        history = state.driver.history
        start = len(history)
        state.driver.run(splitters.before_split(self.optimizers) if self.is_before_split else self.optimizers)
        applied = set(history[start:])
        rounds = any(o.name in applied and o.exactness is not Exactness.EXACT for o in self.optimizers)
        return Within(Closeness.ROUNDING) if rounds else SAME
