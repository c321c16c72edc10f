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
        return _no_worse_than_unsplit(job) if can_measure else Fitted(job, attempt(job), None)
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


def _no_worse_than_unsplit(job: Job) -> Fitted:
    """A gain that is within the estimate's error has to be seen to be kept."""
    result = attempt(job)
    if not result.split.changes_model or _SURE_GAIN * result.split.estimate < result.memory_before.session_estimate:
        return Fitted(job, result, None)
    plain_job = replace(job, split=None)
    plain = attempt(plain_job)
    split = _measure(job, result, result.split.size)
    unsplit = _measure(job, plain, result.split.size)
    if split is None or unsplit is None or split * _STEP <= unsplit:
        return Fitted(job, result, split)
    plain.notes.append("No split lowered this model's measured memory, so none was made.")
    return Fitted(plain_job, plain, unsplit)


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
