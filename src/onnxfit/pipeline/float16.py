"""Converts a finished model to float16, and brings its report up to date."""

from __future__ import annotations

from dataclasses import replace

import onnx_ir as ir

from onnxfit.analysis import cost, memory
from onnxfit.changes.precision import halving
from onnxfit.changes.precision.hazards import Masks
from onnxfit.changes.refusals import RefusedError
from onnxfit.errors import UnmetError
from onnxfit.layout import adapters
from onnxfit.pipeline import preparation
from onnxfit.pipeline.rewriting import Job
from onnxfit.report import Change, OptimizeReport
from onnxfit.rewrite.editor import Editor
from onnxfit.runtime.base import Feeds
from onnxfit.shapes import declare
from onnxfit.verifier import draws, given, verdicts
from onnxfit.verifier.contents import Spread
from onnxfit.verifier.verdicts import UNVERIFIED, VERIFIED


def convert(job: Job, model: ir.Model, report: OptimizeReport, max_error: float) -> OptimizeReport:
    job.progress("converting to float16")
    declared = declare.declared_bytes(model)
    try:
        halved = halving.halve(Editor(model), _trials(job, model), max_error)
    except RefusedError as error:
        raise UnmetError(f"--precision float16 is not possible: {error}") from error
    declare.declare(model, allowance=declared, refine_outputs=False)
    kept = ", ".join(f"{count} for {hazard}" for hazard, count in halved.kept.items())
    origin = "drawn inputs" if job.data is None else "the given data"
    loss = f"changes output '{halved.loss.output}' by {halved.loss.error:.2%} on {origin}"
    summary = f"{verdicts.counted(halved.narrowed, 'node')} went to float16, which {loss}"
    summary += f"; kept in float32: {kept}" if kept else ""
    summary += "; mask fills were kept too" if halved.masks is Masks.KEPT else ""
    notes = [] if job.data is not None else ["Real inputs may have other ranges; pass some with --data for float16."]
    if report.memory_after.measured is not None:
        notes.append("The memory budget was measured before the change to float16.")
    if report.timing is not None:
        notes.append("The times were measured before the change to float16.")
    found = report.verification
    if found.status in (VERIFIED, UNVERIFIED):
        message = f"{found.message.rstrip('.')} in float32, and float16 {loss}"
        found = replace(found, message=message, worst_error=max(found.worst_error or 0.0, halved.loss.error))
    return replace(
        report,
        after=cost.summarize(model),
        memory_after=memory.analyze(model.graph),
        changes=[*report.changes, Change("precision", summary, halved.loss.error)],
        verification=found,
        notes=[*report.notes, *notes],
    )


def _trials(job: Job, model: ir.Model) -> list[Feeds]:
    if job.data is not None:
        original = preparation.prepare(job.source, job.signature)
        added = adapters.recorded(model)[len(adapters.recorded(original)) :]
        return [given.in_new_form(job.data, original, model, added)]
    try:
        drawer = draws.Drawer(model)
        shapes = drawer.sizes.completed({})
        return [drawer.feeds(shapes, spread, seed) for seed, spread in enumerate((Spread.SIGNED, Spread.UNIT))]
    except draws.UndrawableError as error:
        raise UnmetError(f"float16 needs inputs to run the model on, and {error}. {verdicts.HOW}") from error
