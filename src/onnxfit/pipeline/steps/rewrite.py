"""Runs the passes until none has anything left to do."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from onnxfit.pipeline.steps.base import State, Step
from onnxfit.relations import SAME, Closeness, Relation, Within
from onnxfit.rewrite.optimizer import Exactness, Optimizer, Stage
from onnxfit.speed.blocking import BlockedCut
from onnxfit.transformers.multi_head import FuseAttention


@dataclass(frozen=True)
class Rewrite(Step):
    is_checked_alone = False

    optimizers: tuple[Optimizer, ...]
    is_before_split: bool = False

    def apply(self, state: State) -> Relation | None:
        history = state.driver.history
        start = len(history)
        state.driver.run(before_split(self.optimizers) if self.is_before_split else self.optimizers)
        applied = set(history[start:])
        rounds = any(o.name in applied and o.exactness is not Exactness.EXACT for o in self.optimizers)
        return Within(Closeness.ROUNDING) if rounds else SAME


def before_split(optimizers: Sequence[Optimizer]) -> list[Optimizer]:
    """Fusions hide structure from the planner, so they wait. Attention that holds no scores needs no split.

    Bands leave the blocked layout wherever they are cut or joined, so the Convs that only enter it wait too.
    """
    early = [replace(o, enters=False) if isinstance(o, BlockedCut) else o for o in optimizers if o.stage < Stage.FUSION]
    return early + [replace(o, quadratic=False) for o in optimizers if isinstance(o, FuseAttention)]
