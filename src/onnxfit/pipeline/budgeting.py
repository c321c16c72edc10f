"""Holds a plan to its budget by measuring it, since an arena's fragmentation cannot be foreseen."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from onnxfit.analysis import memory
from onnxfit.errors import UnmetError
from onnxfit.pipeline.stages import Stage
from onnxfit.pipeline.steps.base import State
from onnxfit.pipeline.steps.rewrite import Rewrite
from onnxfit.pipeline.steps.split import SplitToBudget
from onnxfit.runtime import process, system
from onnxfit.runtime.staging import runnable
from onnxfit.verifier import draws

if TYPE_CHECKING:
    from onnxfit.splitting.budget import Budget

# Corrections move in steps this coarse so that the noise of a measurement does not change the plan.
_STEP = 1.2
# An estimated gain of this factor is beyond the estimate's error.
_SURE_GAIN = 2
# What is added to a measured figure before it is offered as a budget that would be met.
_NOISE_SHARE = 0.05
_NOISE_BYTES = 1 << 18
# Running a plan that recomputes more than this, only to word an error, would take minutes.
_MOST_WASTED_MULTIPLY_ADDS = 10**11


class Fitted(NamedTuple):
    """`stage` has the correction that the estimate needed. `measured` is None if the result was not measured."""

    stage: Stage
    result: State
    measured: int | None


def attempt_within_budget(stage: Stage) -> Fitted:
    if (step := stage.step(SplitToBudget)) is None:
        return Fitted(stage, stage.attempt(), None)
    budget = step.budget
    can_measure = budget.costs.is_measurable and stage.request.options.verify
    if budget.limit is None:
        return _least_measured(stage, budget) if can_measure else Fitted(stage, stage.attempt(), None)
    return (
        _measured_within(stage, budget, budget.limit)
        if can_measure
        else _estimated_within(stage, budget, stage.attempt())
    )


def _estimated_within(stage: Stage, budget: Budget, result: State) -> Fitted:
    if (shortfall := result.found.split.shortfall) is not None:
        raise shortfall.error(budget, shortfall.lowest)
    if budget.costs.is_measurable:
        result.found.notes.append(
            "The result's memory was estimated, not measured; 'inspect --measure-memory' measures it."
        )
    return Fitted(stage, result, None)


def _measured_within(stage: Stage, budget: Budget, limit: int) -> Fitted:
    """Tightens the plan until a measurement fits, or no tighter plan is left."""
    lowest = None
    while True:
        stage = _with_budget(stage, budget)
        result = stage.attempt()
        shortfall = result.found.split.shortfall
        wasted = sum(region.extra_multiply_adds for region in result.found.split.regions)
        is_hopeless = shortfall is not None and wasted > _MOST_WASTED_MULTIPLY_ADDS
        measured = None if is_hopeless else measure(result)
        if measured is None:
            return _estimated_within(stage, budget, result)
        if measured <= limit:
            return Fitted(stage, result, measured)
        lowest = measured if lowest is None else min(measured, lowest)
        if shortfall is not None:
            raise shortfall.error(budget, round(lowest * (1 + _NOISE_SHARE)) + _NOISE_BYTES)
        correction = budget.correction * _STEP
        while correction * result.found.split.estimate < limit:  # up to here the plan would stay the same
            correction *= _STEP
        budget = replace(budget, correction=correction)


def _least_measured(stage: Stage, budget: Budget) -> Fitted:
    """A gain over a simpler plan that is within the estimate's error has to be seen to be kept."""
    best = Fitted(stage, stage.attempt(), None)
    split = best.result.found.split
    if split.regions and split.is_enclosed and _SURE_GAIN * split.estimate >= split.estimate_without_bands:
        enclosed = _with_budget(stage, replace(budget, makes_bands=False))
        best = _unless_no_better(best, enclosed, "Bands did not lower this model's measured memory, so it has none.")
    split = best.result.found.split
    assert best.result.found.before is not None
    if split.changes_model and _SURE_GAIN * split.estimate >= best.result.found.before.memory.session_estimate:
        plain = stage.changed(SplitToBudget, lambda _: None).changed(
            Rewrite, lambda step: None if step.is_before_split else step
        )
        best = _unless_no_better(best, plain, "No split lowered this model's measured memory, so none was made.")
    return best


def _unless_no_better(fitted: Fitted, simpler_stage: Stage, note: str) -> Fitted:
    measured = fitted.measured or measure(fitted.result)
    if measured is None:
        return fitted
    simpler = simpler_stage.attempt()
    to_beat = measure(simpler)
    if to_beat is None or measured * _STEP <= to_beat:
        return fitted._replace(measured=measured)
    simpler.found.notes.append(note)
    return Fitted(simpler_stage, simpler, to_beat)


def _with_budget(stage: Stage, budget: Budget) -> Stage:
    return stage.changed(SplitToBudget, lambda _: SplitToBudget(budget))


def measure(result: State) -> int | None:
    """At the size that was planned for. None where the model cannot be run here."""
    size = result.found.size
    free = system.available_memory()
    if size is None or (free is not None and 2 * memory.session_estimate(result.model.graph) > free):
        return None
    result.progress("measuring memory")
    try:
        with runnable(result.model) as model:
            return process.measure(model, size.feeds(result.model))
    except (draws.UndrawableError, UnmetError):
        return None
