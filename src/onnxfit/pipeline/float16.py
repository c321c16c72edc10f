"""Converts a finished model to float16, and brings its report up to date."""

from __future__ import annotations

from dataclasses import replace

import onnx_ir as ir

from onnxfit.analysis import cost, memory
from onnxfit.changes.precision import halving
from onnxfit.changes.refusals import explained
from onnxfit.errors import UnmetError
from onnxfit.layout import adapters
from onnxfit.pipeline import preparation, verification
from onnxfit.pipeline.rewriting import Job
from onnxfit.report import Change, OptimizeReport
from onnxfit.rewrite.editor import Editor
from onnxfit.runtime.base import Feeds
from onnxfit.shapes import declare
from onnxfit.verifier import given, ranges, verdicts
from onnxfit.verifier.reference import Options, UnverifiableError, reference
from onnxfit.verifier.verdicts import UNVERIFIED, VERIFIED


def convert(job: Job, model: ir.Model, report: OptimizeReport, max_error: float) -> OptimizeReport:
    job.progress("converting to float16")
    declared = declare.declared_bytes(model)
    with explained("--precision float16"):
        samples = _trials(job, model)
        extremes = [] if job.data is not None else ranges.extremes(model.graph, samples)
        halved = halving.halve(Editor(model), samples, max_error, extremes)
    declare.declare(model, allowance=declared, refine_outputs=False)
    kept = ", ".join(f"{count} for {hazard}" for hazard, count in halved.kept.items())
    origin = "drawn inputs" if job.data is None else "the given data"
    loss = f"changes output '{halved.loss.output}' by {halved.loss.error:.2%} on {origin}"
    summary = f"{verdicts.counted(halved.narrowed, 'node')} went to float16, which {loss}"
    summary += f"; kept in float32: {kept}" if kept else ""
    notes = []
    if report.memory_after.measured is not None:
        notes.append("The memory budget was measured before the change to float16.")
    if report.timing is not None:
        notes.append("The times were measured before the change to float16.")
    found = report.verification
    if found.status in (VERIFIED, UNVERIFIED):
        message = f"{found.message.rstrip('.')} in float32, and float16 {loss}"
        errors = (error for error in (found.worst_error, halved.loss.error) if error is not None)
        found = replace(found, message=message, worst_error=max(errors))
    gaps = [f"float16 in output '{name}' (it held nothing)" for name in halved.silent]
    return replace(
        report,
        after=cost.summarize(model),
        memory_after=memory.analyze(model.graph, job.target.groups),
        changes=[*report.changes, Change("precision", summary, halved.loss.error)],
        verification=verification.with_gaps(found, gaps),
        notes=[*report.notes, *notes],
    )


def _trials(job: Job, model: ir.Model) -> list[Feeds]:
    if job.data is not None:
        original = preparation.prepare(job.source, job.signature)
        added = adapters.recorded(model)[len(adapters.recorded(original)) :]
        return [given.in_new_form(job.data, original, model, added)]
    try:
        with verification.as_saved(model) as subject, reference(subject, model, Options()) as drawn:
            return [trial.draw.feeds for trial in drawn.trials if trial.draw.magnitude == 1]
    except UnverifiableError as reason:
        raise UnmetError(f"float16 is chosen by running the model, and {reason}") from reason
