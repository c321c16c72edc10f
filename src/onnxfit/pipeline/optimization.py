"""Runs a job, checks the result, and leaves out a pass that got it wrong."""

from __future__ import annotations

import bisect
from collections import Counter
from dataclasses import replace

from onnxfit.analysis import cost, memory, quantized
from onnxfit.errors import UnmetError
from onnxfit.graph import nodes
from onnxfit.layout import interface, pins
from onnxfit.pipeline import budgeting, placement, preparation, verification
from onnxfit.pipeline.rewriting import Attempt, Job, attempt
from onnxfit.pipeline.verification import DIFFERS, SKIPPED, UNVERIFIED, Reference, UnverifiableError
from onnxfit.report import Finding, OptimizeReport, PassRecord, RolledBack, Verification
from onnxfit.rewrite.driver import PassError
from onnxfit.rewrite.optimizer import Exactness
from onnxfit.runtime.staging import runnable
from onnxfit.splitting.budget import Budget


def run(job: Job) -> tuple[Attempt, OptimizeReport]:
    rolled_back: list[RolledBack] = []
    checker = _Checker(job)
    while True:
        try:
            job, result, measured = budgeting.attempt_within_budget(job)
            verdict = checker.verdict(job, result)
            break
        except PassError as error:
            if error.name not in (optimizer.name for optimizer in job.optimizers):
                raise UnmetError(f"the result would be wrong, so it was not written. {error}") from error
            rolled_back.append(RolledBack(error.name, error.reason))
            job = replace(job, optimizers=[o for o in job.optimizers if o.name != error.name])
    return result, _report(job, result, verdict, rolled_back, measured)


class _Checker:
    def __init__(self, job: Job) -> None:
        self._reference: Reference | None = None
        self._stable_only = False
        self._unchecked = None if job.verify else Verification(SKIPPED, "the result is unverified, as was asked")

    def verdict(self, job: Job, result: Attempt) -> Verification:
        """Raises PassError for the pass whose edit first makes the outputs differ."""
        if self._unchecked is None and self._reference is None:
            self._run_original(job, result)
        if self._unchecked is not None:
            return self._unchecked
        job.progress("verifying")
        found = self._check(result)
        if found.status != DIFFERS:
            return found
        if found.outputs and not self._stable_only:  # before a pass is blamed, rule out the inputs
            self._stable_only = True
            self._run_original(job, result)
            return self.verdict(job, result)
        lossy = [o.name for o in job.optimizers if o.exactness is Exactness.LOSSY and o.name in result.driver.history]
        if lossy and found.outputs:  # a difference was asked for, so only the other passes have to be right
            exact = replace(job, optimizers=[o for o in job.optimizers if o.name not in lossy])
            self.verdict(exact, attempt(exact))
            return replace(found, message=f"the lossy {', '.join(lossy)} changed {found.message}")
        job.progress("finding the pass at fault")
        history = result.driver.history
        first_wrong = bisect.bisect_left(
            range(len(history)), True, key=lambda edits: self._check(attempt(job, edits)).status == DIFFERS
        )
        raise PassError(history[first_wrong - 1] if first_wrong else "preparation", found.message)

    def _check(self, result: Attempt) -> Verification:
        assert self._reference is not None
        with runnable(result.model) as candidate:
            return self._reference.check(candidate)

    def _run_original(self, job: Job, result: Attempt) -> None:
        job.progress("running the original")
        original = preparation.prepare(job.source, job.signature)
        front = original if job.interface == interface.Request() else result.model
        try:
            with runnable(original) if job.signature.outputs else verification.as_given(job.source, original) as model:
                self._reference = verification.reference(
                    model, original, front, job.data, stable_only=self._stable_only
                )
        except UnverifiableError as reason:
            self._unchecked = Verification(UNVERIFIED, f"the result is unverified: {reason}")


def _report(
    job: Job, result: Attempt, verdict: Verification, rolled_back: list[RolledBack], measured: int | None
) -> OptimizeReport:
    model, driver = result.model, result.driver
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
    return OptimizeReport(
        target=job.target.name,
        before=result.before,
        after=cost.summarize(model),
        passes=[record for record in passes if record.applied or record.declined],
        rolled_back=rolled_back,
        verification=verdict,
        transposes=pins.remaining_transposes(driver.context),
        memory_before=result.memory_before,
        memory_after=replace(memory.analyze(model.graph), measured=measured),
        memory_budget=job.split.limit if isinstance(job.split, Budget) else None,
        regions=result.split.regions,
        malformed=quantized.malformed(model.graph),
        placement=None if job.target.takes_everything else placement.predict(model, job.target)[1],
        notes=result.notes,
    )
