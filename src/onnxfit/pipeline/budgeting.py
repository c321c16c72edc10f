"""Holds a plan to its budget by measuring it, since an arena's fragmentation cannot be foreseen."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from onnxfit.analysis import memory
from onnxfit.errors import UnmetError
from onnxfit.pipeline.planned_size import PlannedSize
from onnxfit.pipeline.rewriting import Attempt, Job, attempt
from onnxfit.runtime import process, system
from onnxfit.runtime.staging import runnable
from onnxfit.splitting.budget import Budget
from onnxfit.verifier import draws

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
    """`job` has the correction that the estimate needed. `measured` is None if the result was not measured."""

    job: Job
    result: Attempt
    measured: int | None


def attempt_within_budget(job: Job) -> Fitted:
    budget = job.split
    if not isinstance(budget, Budget):
        return Fitted(job, attempt(job), None)
    can_measure = budget.costs.is_measurable and job.verify
    if budget.limit is None:
        return _least_measured(job, budget) if can_measure else Fitted(job, attempt(job), None)
    return _measured_within(job, budget, budget.limit) if can_measure else _estimated_within(job, budget, attempt(job))


def _estimated_within(job: Job, budget: Budget, result: Attempt) -> Fitted:
    if (shortfall := result.split.shortfall) is not None:
        raise shortfall.error(budget, shortfall.lowest)
    if budget.costs.is_measurable:
        result.notes.append("The result's memory was estimated, not measured; 'inspect --measure-memory' measures it.")
    return Fitted(job, result, None)


def _measured_within(job: Job, budget: Budget, limit: int) -> Fitted:
    """Tightens the plan until a measurement fits, or no tighter plan is left."""
    lowest = None
    while True:
        job = replace(job, split=budget)
        result = attempt(job)
        shortfall = result.split.shortfall
        wasted = sum(region.extra_multiply_adds for region in result.split.regions)
        is_hopeless = shortfall is not None and wasted > _MOST_WASTED_MULTIPLY_ADDS
        measured = None if is_hopeless else _measure(job, result, result.split.size)
        if measured is None:
            return _estimated_within(job, budget, result)
        if measured <= limit:
            return Fitted(job, result, measured)
        lowest = measured if lowest is None else min(measured, lowest)
        if shortfall is not None:
            raise shortfall.error(budget, round(lowest * (1 + _NOISE_SHARE)) + _NOISE_BYTES)
        correction = budget.correction * _STEP
        while correction * result.split.estimate < limit:  # up to here the plan would stay the same
            correction *= _STEP
        budget = replace(budget, correction=correction)


def _least_measured(job: Job, budget: Budget) -> Fitted:
    """A gain over a simpler plan that is within the estimate's error has to be seen to be kept."""
    best = Fitted(job, attempt(job), None)
    split = best.result.split
    if split.regions and split.is_enclosed and _SURE_GAIN * split.estimate >= split.estimate_without_bands:
        enclosed = replace(job, split=replace(budget, makes_bands=False))
        best = _unless_no_better(best, enclosed, "Bands did not lower this model's measured memory, so it has none.")
    split = best.result.split
    if split.changes_model and _SURE_GAIN * split.estimate >= best.result.memory_before.session_estimate:
        plain = replace(job, split=None)
        best = _unless_no_better(best, plain, "No split lowered this model's measured memory, so none was made.")
    return best


def _unless_no_better(fitted: Fitted, simpler_job: Job, note: str) -> Fitted:
    size = fitted.result.split.size
    measured = fitted.measured or _measure(fitted.job, fitted.result, size)
    if measured is None:
        return fitted
    simpler = attempt(simpler_job)
    to_beat = _measure(simpler_job, simpler, size)
    if to_beat is None or measured * _STEP <= to_beat:
        return fitted._replace(measured=measured)
    simpler.notes.append(note)
    return Fitted(simpler_job, simpler, to_beat)


def _measure(job: Job, result: Attempt, size: PlannedSize | None) -> int | None:
    """At the size that was planned for. None where the model cannot be run here."""
    free = system.available_memory()
    if size is None or (free is not None and 2 * memory.session_estimate(result.model.graph) > free):
        return None
    job.progress("measuring memory")
    try:
        with runnable(result.model) as model:
            return process.measure(model, size.feeds(result.model))
    except (draws.UndrawableError, UnmetError):
        return None
