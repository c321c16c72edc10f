"""Holds a plan to its budget by measuring it, since an arena's fragmentation cannot be foreseen."""

from __future__ import annotations

from dataclasses import replace

from onnxfit.analysis import memory
from onnxfit.errors import UnmetError
from onnxfit.graph import nodes, values
from onnxfit.pipeline.rewriting import Attempt, Job, attempt
from onnxfit.runtime import process, system
from onnxfit.runtime.staging import runnable
from onnxfit.splitting.budget import Budget
from onnxfit.verifier import draws

# Corrections move in steps this coarse so that the noise of a measurement does not change the plan.
_STEP = 1.2
_SURE_GAIN = 2
_NOISE_BYTES = 1 << 18


def attempt_within_budget(job: Job) -> tuple[Job, Attempt, int | None]:
    """Also returns the job with the correction that it needed, and the bytes measured, if any were."""
    lowest = None
    while True:
        result, budget = attempt(job), job.split
        if not isinstance(budget, Budget):
            return job, result, None
        if budget.limit is None:
            return _no_worse_than_unsplit(job, result) if budget.use_loops and job.verify else (job, result, None)
        shortfall, estimate = result.split.shortfall, memory.session_estimate(result.model.graph)
        worth_running = shortfall is None or not _is_slow(result)
        measured = _measure(job, result, estimate) if budget.use_loops and job.verify and worth_running else None
        if measured is None:
            if shortfall is not None:
                raise shortfall.error(budget, shortfall.lowest)
            if budget.use_loops:
                result.notes.append(
                    "The result's memory was estimated, not measured; 'inspect --measure-memory' measures it."
                )
            return job, result, None
        if measured <= budget.limit:
            return job, result, measured
        lowest = min(measured, lowest or measured)
        if shortfall is not None:
            raise shortfall.error(budget, round(lowest * 1.05) + _NOISE_BYTES)
        correction = budget.correction * _STEP
        while correction * estimate < budget.limit:  # up to here the plan would stay the same
            correction *= _STEP
        job = replace(job, split=replace(budget, correction=correction))


def _is_slow(result: Attempt) -> bool:
    """The lowest plan may recompute so much that running it, only to word an error, would take minutes."""
    return sum(region.extra_multiply_adds for region in result.split.regions) > 10**11


def _no_worse_than_unsplit(job: Job, result: Attempt) -> tuple[Job, Attempt, int | None]:
    """A gain that is within the estimate's error has to be seen to be kept."""
    estimate = memory.session_estimate(result.model.graph)
    if not result.split.regions or _SURE_GAIN * estimate < result.memory_before.session_estimate:
        return job, result, None
    plain_job = replace(job, split=None)
    plain = attempt(plain_job)
    split, unsplit = _measure(job, result, estimate), _measure(job, plain, result.memory_before.session_estimate)
    if split is None or unsplit is None or split * _STEP <= unsplit:
        return job, result, split
    plain.notes.append("No split lowered this model's measured memory, so none was made.")
    return plain_job, plain, unsplit


def _measure(job: Job, result: Attempt, estimate: int) -> int | None:
    """On a batch of 1, as was planned. None where the model cannot be run here."""
    if (free := system.available_memory()) is not None and 2 * estimate > free:
        return None
    job.progress("measuring memory")
    shapes = {values.name(value): values.nominal_shape(value) for value in nodes.fed_inputs(result.model.graph)}
    try:
        feeds = draws.feeds_for(result.model, shapes)
        with runnable(result.model) as model:
            return process.measure(model, feeds)
    except (draws.UndrawableError, UnmetError):
        return None
