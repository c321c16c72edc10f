"""Makes the changes that the user asked for, and verifies them against the original.

All but float16 come first, and the passes then take the changed model for their original. float16 comes last, so
that everything else is verified at full precision.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir

from onnxfit.analysis import cost, memory
from onnxfit.changes import batch, cutting, ends, opsets, sizes
from onnxfit.changes.batch import one_by_one
from onnxfit.changes.precision import running, widening
from onnxfit.changes.refusals import explained
from onnxfit.changes.request import Changes, OpenShape
from onnxfit.changes.sizes import reading
from onnxfit.errors import UnmetError, UsageError
from onnxfit.graph import nodes, normalize, values
from onnxfit.ops import families
from onnxfit.pipeline import float16, optimization, preparation, tuning, verification
from onnxfit.pipeline.rewriting import Attempt, Job
from onnxfit.report import Change, Memory, OptimizeReport, Summary, Verification
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.optimizer import Context
from onnxfit.runtime.base import Feeds, RunError
from onnxfit.shapes import declare
from onnxfit.targets.loading import load_target
from onnxfit.verifier import checking, draws, given, verdicts
from onnxfit.verifier.reference import Options, UnverifiableError, reference
from onnxfit.verifier.verdicts import DIFFERS, UNVERIFIED

# What rounding may do to an output, also to bytes or to float16.
_ROUNDING_ERROR = 0.01


@dataclass
class Changed:
    """What the report has to gain from the changes. `unchecked` is what had no evidence."""

    before: Summary
    memory_before: Memory
    records: list[Change] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    # Set if the changed model cannot be run here, so that the passes cannot be verified either.
    verdict: Verification | None = None


def run(job: Job, request: Changes, timing: tuning.Request | None = None) -> tuple[Attempt, OptimizeReport]:
    job, changed = _changed(job, request)
    result, report = optimization.run(job, timing)
    report = replace(report, notes=[*job.interface.warnings(), *report.notes])
    if changed is not None:
        found = report.verification if changed.verdict is None else changed.verdict
        report = replace(
            report,
            before=changed.before,
            memory_before=changed.memory_before,
            changes=changed.records,
            notes=list(dict.fromkeys([*changed.notes, *report.notes])),
            verification=verification.with_gaps(found, changed.unchecked),
        )
    if request.precision is ir.DataType.FLOAT16:
        report = float16.convert(job, result.model, report, request.max_error)
    return result, report


def _changed(job: Job, request: Changes) -> tuple[Job, Changed | None]:
    """The job for the passes."""
    if request == Changes() and not job.target.max_opset:
        return job, None
    job.progress("changing")
    notes: list[str] = []
    own_shapes = {name: shape for name, shape in job.signature.shapes.items() if name not in request.inputs}
    model = preparation.prepare(job.source, replace(job.signature, shapes=own_shapes), notes)
    changed = Changed(cost.summarize(model), memory.analyze(model.graph, job.target.groups), notes=notes)
    declared = declare.declared_bytes(model)
    changer = _Changer(job, request, model, changed)
    changer.run()
    if not changed.records:
        return job, None
    declare.declare(model, allowance=declared, refine_outputs=changer.has_pins)
    shapes = {values.name(v): (None,) * len(v.shape) for v in nodes.fed_inputs(model.graph) if v.shape is not None}
    # With shapes that pin nothing more, the passes still declare the lengths that they find for the outputs.
    signature = replace(job.signature, shapes=shapes if changer.has_pins else {}, outputs=())
    verifies = job.verify and changed.verdict is None
    return replace(job, source=model, signature=signature, data=changer.data, verify=verifies), changed


class _Changer:
    def __init__(self, job: Job, request: Changes, model: ir.Model, changed: Changed) -> None:
        self.data = job.data
        self.has_pins = bool(job.signature.shapes)
        self._request = request
        self._job = job
        self._model = model
        self._changed = changed
        self._original: ir.Model | None = None
        self._axes: batch.Axes | None = None

    def run(self) -> None:
        request = self._request
        version = self._opset_wanted()
        if request.dims:
            self._pin_names()
        if request.inputs:
            self._cut()
        if request.sizes:
            with explained("--resize-input"):
                self._resize()
        if request.batch:
            with explained(f"--batch {request.batch}"):
                self._batch(request.batch)
        if request.precision is ir.DataType.FLOAT:
            with explained("--precision float32"):
                self._widen()
        if version:
            with explained(f"opset {version}"):
                self._opset(version)
        if self._original is not None and self._job.verify:
            self._verify(self._original)
        if request.ends:
            self._convert_ends()

    def _record(self, name: str, summary: str) -> None:
        self._changed.records.append(Change(name, summary))

    def _context(self) -> Context:
        """The target has its say afterwards, when the passes can repair what it refuses."""
        return preparation.context_for(self._model, replace(load_target("generic"), loops=self._job.target.loops))

    def _keep_original(self) -> None:
        if self._original is None:
            self._original = running.copy_of(self._model).model

    def _pin(self, shapes: Mapping[str, OpenShape]) -> None:
        preparation.pin(Editor(self._model), shapes)
        self.has_pins = self.has_pins or bool(shapes)

    def _pin_names(self) -> None:
        self._pin(preparation.shapes_for_names(self._model, self._request.dims))
        self._record("size", ", ".join(f"{name} is {length}" for name, length in self._request.dims.items()))

    def _cut(self) -> None:
        whole = running.copy_of(self._model)
        cutting.start_at(Editor(self._model), self._request.inputs, self._changed.notes)
        if self._job.verify and (gap := _check_cut(whole, self._model)) is not None:
            self._changed.unchecked.append(f"the cut ({gap})")
        self._record("inputs", ", ".join(f"'{name}'" for name in self._request.inputs))
        self._pin({name: shape for name, shape in self._job.signature.shapes.items() if name in self._request.inputs})

    def _resize(self) -> None:
        asked = reading.read(self._model, self._request.sizes, self._request.batch)
        self._pin(asked.pins)
        inputs = [value for value in self._model.graph.inputs if value.name in asked.pins]
        before = [value.shape for value in inputs]
        runs = self._job.verify and _failure(self._model) is None
        resized = sizes.change(self._context(), asked.lengths) if asked.lengths else sizes.Resized()
        if runs and (failure := _failure(self._model)) is not None:
            raise UnmetError(f"--resize-input is not possible: the model fails at that size: {failure}")
        moves = ", ".join(f"'{value.name}' from {shape} to {value.shape}" for value, shape in zip(inputs, before))
        self._record("size", f"{moves}; the constants of {verdicts.counted(resized.updated, 'node')} changed with it")
        self._changed.unchecked += [f"that {assumption}" for assumption in resized.assumptions]
        if resized.updated:
            self._changed.unchecked.append("the original's results at the new size, which it does not take")

    def _batch(self, size: int | str) -> None:
        declared = batch.first_length(self._model)
        earlier = self._original
        self._keep_original()
        self._axes = batch.change(self._context(), size, self._changed.notes)
        self.has_pins = self.has_pins or not isinstance(declared, int)
        if self._axes is not None:
            self._record("batch", f"from {self._axes.exported} to {size}")
            self._spread_data(self._axes, size)
            return
        self._original = earlier
        if declared != size:
            self._record("batch", f"the dynamic batch is now {size}")

    def _spread_data(self, axes: batch.Axes, size: int | str) -> None:
        """Data for the original is repeated, or cut, to fill the new batch."""
        if self.data is None or self._original is None or isinstance(size, str):
            return
        with suppress(UsageError):
            feeds = dict(given.fitted(self.data, self._original))
            for name, axis in axes.inputs.items():
                feeds[name] = np.take(feeds[name], range(size), axis, mode="wrap")
            self.data = feeds

    def _widen(self) -> None:
        if any(v.dtype is widening.HALF for node in nodes.walk(self._model.graph) for v in nodes.present(node)):
            self._keep_original()
            count = len(widening.widen(Editor(self._model)))
            self._record("precision", f"{verdicts.counted(count, 'tensor')} went from float16 to float32")

    def _opset_wanted(self) -> int | None:
        target = self._job.target
        asked = self._request.opset
        if asked is not None and 0 < target.max_opset < asked:
            raise UsageError(f"target {target.name} takes opset {target.max_opset} at most, not {asked}")
        present = normalize.default_opset(self._model)
        wanted = target.max_opset if asked is None and 0 < target.max_opset < present else asked
        return wanted if wanted and opsets.is_needed(self._model, wanted) else None

    def _opset(self, version: int) -> None:
        opsets.check(version)
        self._keep_original()
        present = normalize.default_opset(self._model)
        opsets.convert(self._context(), version)
        why = "" if self._request.opset else f", the highest that {self._job.target.name} takes"
        self._record("opset", f"from {present} to {version}{why}")

    def _own_data(self) -> Feeds | None:
        """Data in the layout that the passes will give the inputs is of no use yet."""
        with suppress(UsageError):
            return None if self.data is None else given.fitted(self.data, self._model)
        return None

    def _verify(self, original: ir.Model) -> None:
        self._job.progress("verifying the changes")
        version = normalize.default_opset(self._model)
        if not running.knows_opset(version):
            reason = f"the result is unverified: this ONNX Runtime does not run opset {version}"
            self._changed.verdict = Verification(UNVERIFIED, reason, unchecked=["the whole model"])
            return
        declare.declare(self._model, allowance=0, refine_outputs=self.has_pins)
        data = self._own_data()
        shapes: list[draws.Shapes] = []
        if self._axes is not None:
            one_by_one.wrap(original, self._axes, self._model)
            shapes = [] if data is None else [{}]  # copies of one sample would hide a mix-up
        with ExitStack() as stack:
            try:
                subject = stack.enter_context(verification.as_saved(original))
                expected = stack.enter_context(reference(subject, self._model, Options(data, shapes, self._job.bounds)))
            except UnverifiableError as reason:
                self._changed.unchecked.append(f"the changes ({reason})")
                return
            candidate = stack.enter_context(verification.as_saved(self._model))
            found = checking.check(expected, candidate)
        if found.status == DIFFERS:
            asked = " and ".join(record.name for record in self._changed.records)
            raise UnmetError(f"the change of {asked} would be wrong, so nothing was written: {found.message}")
        self._changed.unchecked += found.unchecked

    def _convert_ends(self) -> None:
        conversions = ends.plan(self._model, self._request.ends)
        if not conversions:
            return
        original = running.copy_of(self._model).model
        ends.apply(Editor(self._model), conversions)
        self._record("types", "; ".join(map(str, conversions)))
        if self._job.verify:
            try:
                _check_ends(original, self._model, conversions, self._own_data() or draws.feeds_for(self._model))
            except (RunError, draws.UndrawableError) as error:
                self._changed.unchecked.append(f"the new types ({error})")


def _check_cut(whole: Editor, tail: ir.Model) -> str | None:
    """Feeds the tail what the whole model has at the cut. Returns why that was not possible."""
    if any(map(families.is_random, nodes.walk(tail.graph))):
        return "the model is random"
    starts = [values.name(value) for value in nodes.fed_inputs(tail.graph)]
    inner = [name for name in starts if name not in map(values.name, whole.model.graph.inputs)]
    cutting.end_at(whole, [*inner, *map(values.name, tail.graph.outputs)])
    try:
        feeds = draws.feeds_for(whole.model)
        (expected,) = running.run(whole.model, [feeds])
    except (RunError, draws.UndrawableError) as error:
        return str(error)
    try:
        (results,) = running.run(tail, [{name: expected[name] if name in inner else feeds[name] for name in starts}])
    except RunError as error:
        raise UnmetError(f"the part after the cut would not run, so nothing was written: {error}") from error
    for name, got in results.items():
        if running.error(expected[name], got) > _ROUNDING_ERROR:
            raise UnmetError(f"the cut would change output '{name}', so nothing was written")
    return None


def _check_ends(original: ir.Model, model: ir.Model, conversions: list[ends.Conversion], feeds: Feeds) -> None:
    old_feeds = {**feeds, **{c.name: feeds[c.name].astype(c.old.numpy()) for c in conversions if not c.is_output}}
    (expected,) = running.run(original, [old_feeds])
    (results,) = running.run(model, [feeds])
    for conversion in (conversion for conversion in conversions if conversion.is_output):
        want = conversion.of_output(expected[conversion.name])
        overflows = np.isinf(want).sum() > np.isinf(expected[conversion.name]).sum()
        if overflows or running.error(want, results[conversion.name]) > _ROUNDING_ERROR:
            raise UnmetError(f"output '{conversion.name}' does not fit {conversion.new.numpy().name}")


def _failure(model: ir.Model) -> RunError | None:
    """None also if no input can be made for it."""
    try:
        declare.declare(model, allowance=0, refine_outputs=False)
        running.run(model, [draws.feeds_for(model)])
    except RunError as error:
        return error
    except draws.UndrawableError:
        pass
    return None
