"""Runs the steps of a job, stage by stage, and verifies each stage before the next begins."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack

import onnx_ir as ir

from onnxfit import relations
from onnxfit.errors import UnmetError
from onnxfit.graph.load import ModelSource
from onnxfit.pipeline import budgeting, reporting, stages, tuning
from onnxfit.pipeline.guard import Guard
from onnxfit.pipeline.reporting import Settled
from onnxfit.pipeline.request import Request
from onnxfit.pipeline.stages import Stage
from onnxfit.pipeline.steps.base import Findings, Step
from onnxfit.pipeline.steps.rewrite import Rewrite
from onnxfit.pipeline.steps.stream import Stream, before_streaming
from onnxfit.report import OptimizeReport, RolledBack, Trial
from onnxfit.rewrite.driver import PassError
from onnxfit.rewrite.editor import Editor
from onnxfit.runtime import child


def run(source: ModelSource, request: Request, steps: Sequence[Step]) -> tuple[ir.Model, OptimizeReport]:
    tuning.check(request)
    if request.options.verify:
        child.shared().start()  # it gets ready while the passes run
    groups = stages.divided(steps)
    found = Findings()
    done: list[Settled] = []
    for index, group in enumerate(groups):
        later = tuple(step for rest in groups[index + 1 :] for step in rest)
        left_out = [entry.name for settled in done for entry in settled.rolled_back]
        asked = before_streaming(request) if any(isinstance(step, Stream) for step in later) else request
        settled = _settle(Stage(source, asked, found, group, later).without_passes(left_out))
        done.append(settled)
        found = settled.state.found
        if settled.state.relations:  # until then, the user's own file is what the next stage is held to
            source = settled.state.model
    model = done[-1].state.model
    _store_relation(model, done)
    report = reporting.report(done)
    if request.options.strict and not report.verification:
        raise UnmetError(f"--strict demands a verified result, so nothing was written: {report.verification.message}")
    return model, report


def _settle(stage: Stage) -> Settled:
    """Tunes the stage, holds it to its budget, and leaves out any pass that makes it wrong."""
    rolled_back: list[RolledBack] = []
    trials: list[Trial] = []
    is_last_rewrite = bool(stage.step(Rewrite)) and not any(isinstance(step, Rewrite) for step in stage.later)
    is_to_be_tuned = stage.request.options.tune and is_last_rewrite
    with ExitStack() as stack:
        guard = Guard(stack)
        while True:
            try:
                if is_to_be_tuned:
                    stage, trials = tuning.tune(stage)
                    is_to_be_tuned = False
                stage, state, measured = budgeting.attempt_within_budget(stage)
                return Settled(stage, state, guard.verdict(stage, state), rolled_back, trials, measured)
            except PassError as error:
                if error.name not in (optimizer.name for optimizer in stage.optimizers):
                    raise UnmetError(f"the result would be wrong, so it was not written. {error}") from error
                rolled_back.append(RolledBack(error.name, error.reason))
                stage = stage.without_passes([error.name])


def _store_relation(model: ir.Model, done: Sequence[Settled]) -> None:
    """After those of earlier jobs, so that the result can be verified against any model that it came from."""
    if added := relations.composed(settled.state.relation for settled in done).stored():
        Editor(model).tag(model, relations.record([*done[0].state.earlier_changes(), *added]))
