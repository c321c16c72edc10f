"""Runs a job, checks the result, and leaves out a pass that got it wrong."""

from __future__ import annotations

from collections import Counter
from contextlib import ExitStack
from dataclasses import replace

import onnx_ir as ir

from onnxfit.analysis import cost, memory, quantized
from onnxfit.errors import UnmetError
from onnxfit.graph import nodes
from onnxfit.layout import pins
from onnxfit.pipeline import advice, budgeting, placement, tuning
from onnxfit.pipeline.guard import Guard
from onnxfit.pipeline.rewriting import Attempt, Job
from onnxfit.report import Finding, OptimizeReport, PassRecord, RolledBack, Trial, Verification
from onnxfit.rewrite.driver import PassError
from onnxfit.rewrite.optimizer import Exactness
from onnxfit.splitting.budget import Budget
from onnxfit.verifier.verdicts import DIFFERS


def run(job: Job, timing: tuning.Request | None = None) -> tuple[Attempt, OptimizeReport]:
    rolled_back: list[RolledBack] = []
    trials: list[Trial] | None = None
    with ExitStack() as stack:
        guard = Guard(job, stack)
        while True:
            try:
                if timing is not None and timing.seconds is not None and trials is None:
                    tuner = tuning.Tuner(job, timing)
                    job = tuner.job
                    trials = tuner.trials
                job, result, measured = budgeting.attempt_within_budget(job)
                verdict = guard.verdict(job, result)
                break
            except PassError as error:
                if error.name not in (optimizer.name for optimizer in job.optimizers):
                    raise UnmetError(f"the result would be wrong, so it was not written. {error}") from error
                rolled_back.append(RolledBack(error.name, error.reason))
                job = replace(job, optimizers=[o for o in job.optimizers if o.name != error.name])
        if verdict.status != DIFFERS and (note := guard.stock_session_note(job, result)) is not None:
            result.notes.append(note)
    report = _report(job, result, verdict, rolled_back, measured)
    if timing is not None:
        report = replace(report, timing=tuning.measure(job, result, timing, [] if trials is None else trials))
    return result, report


def _report(
    job: Job, result: Attempt, verdict: Verification, rolled_back: list[RolledBack], measured: int | None
) -> OptimizeReport:
    model = result.model
    driver = result.driver
    applied = Counter(driver.history)
    exactness = {optimizer.name: optimizer.exactness for optimizer in job.optimizers}
    passes = [
        PassRecord(
            name,
            exactness.get(name, Exactness.EXACT).value,
            applied[name],
            [
                Finding(nodes.label(n), n.op_type, why)
                for n, why in driver.declined[name].items()
                if n.graph is not None
            ],
        )
        for name in dict.fromkeys((*exactness, *applied))
    ]
    past = advice.Past(exactness.keys(), result.source_writers)
    return OptimizeReport(
        target=job.target.name,
        before=result.before,
        after=cost.summarize(model),
        passes=[record for record in passes if record.applied or record.declined],
        rolled_back=rolled_back,
        verification=verdict,
        transposes=pins.remaining_transposes(driver.context),
        memory_before=result.memory_before,
        memory_after=replace(memory.analyze(model.graph, job.target.groups), measured=measured),
        memory_budget=job.split.limit if isinstance(job.split, Budget) else None,
        regions=result.split.regions,
        malformed=quantized.malformed(model.graph, job.target.groups),
        placement=None if job.target.takes_everything else placement.predict(model, job.target, past)[1],
        notes=[*result.notes, *_runtime_only_ops(model.graph)],
    )


def _runtime_only_ops(graph: ir.Graph) -> list[str]:
    ops = sorted({node.op_type for node in nodes.walk(graph) if node.domain == "com.microsoft"})
    return [f"The result has com.microsoft ops, which only ONNX Runtime runs: {', '.join(ops)}."] if ops else []
