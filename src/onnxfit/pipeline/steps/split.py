"""Splits layers into bands: to fit a memory budget, or to share them between devices."""

from __future__ import annotations

from dataclasses import dataclass, replace
from fractions import Fraction
from typing import TYPE_CHECKING

from onnxfit.analysis.cost_model import CostModel
from onnxfit.analysis.cost_models.onnxruntime_cpu import OnnxRuntimeCpu
from onnxfit.errors import UsageError
from onnxfit.pipeline.request import Request
from onnxfit.pipeline.steps.base import State, Step
from onnxfit.qdq.unsigned import Uint8Activations
from onnxfit.relations import SAME, Relation

if TYPE_CHECKING:
    from onnxfit.splitting.budget import Budget
    from onnxfit.splitting.ratio import Ratio


@dataclass(frozen=True)
class SplitToBudget(Step):
    is_checked_alone = False

    budget: Budget

    @staticmethod
    def of(request: Request) -> SplitToBudget | None:
        asked = request.options
        target = request.target
        if asked.memory_budget is None:
            return None
        from onnxfit.splitting.budget import Budget
        from onnxfit.splitting.loops import Join

        limit = asked.memory_budget if isinstance(asked.memory_budget, int) else None
        if asked.no_loops or not target.loops:
            return SplitToBudget(Budget(limit, asked.max_extra_work, CostModel(target.groups), None, asked.max_shape))
        join = Join.SEQUENCE if target.lists("SequenceInsert") else Join.STACK
        is_skipped = Uint8Activations.name in map(request.registry.resolve, asked.skip)
        makes_unsigned = target.costs.is_measurable and not is_skipped
        return SplitToBudget(Budget(limit, asked.max_extra_work, target.costs, join, asked.max_shape, makes_unsigned))

    def apply(self, state: State) -> Relation:
        from onnxfit.pipeline import splitters

        state.progress("splitting")
        found = state.found
        assert found.size is not None
        budget = replace(self.budget, known_tensors=found.source_writers)
        found.split = splitters.to_budget(state.driver, budget, found.size, found.notes)
        found.shapes_to_try = found.split.shapes_to_try
        return SAME


@dataclass(frozen=True)
class SplitByRatio(Step):
    is_checked_alone = False

    ratio: Ratio

    @staticmethod
    def of(request: Request) -> SplitByRatio | None:
        asked = request.options
        if asked.devices and len(asked.devices) != len(asked.ratio):
            raise UsageError(f"the ratio has {len(asked.ratio)} shares, but there are {len(asked.devices)} devices")
        if not asked.ratio:
            return None
        from onnxfit.splitting.ratio import Ratio

        shares = [Fraction(str(share)) for share in asked.ratio]
        everywhere = asked.everywhere or not asked.devices  # with no devices there is no run to shorten
        return SplitByRatio(Ratio(shares, asked.axis, asked.devices, everywhere))

    def apply(self, state: State) -> Relation:
        from onnxfit.pipeline import splitters

        state.progress("splitting")
        costs = OnnxRuntimeCpu(state.driver.context.target.groups)
        state.found.split = splitters.by_ratio(state.driver, self.ratio, costs, state.found.notes)
        return SAME
