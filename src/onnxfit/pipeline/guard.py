"""Verifies the attempts at one job, and finds the pass that made one wrong."""

from __future__ import annotations

import bisect
from contextlib import ExitStack
from dataclasses import replace

from onnxfit.graph import nodes
from onnxfit.layout import adapters
from onnxfit.pipeline import preparation, verification
from onnxfit.pipeline.rewriting import Attempt, Job, attempt
from onnxfit.qdq import quantization
from onnxfit.report import Verification
from onnxfit.rewrite.driver import PassError
from onnxfit.rewrite.optimizer import Exactness
from onnxfit.runtime import child
from onnxfit.verifier import checking, stock
from onnxfit.verifier.checking import Kinship
from onnxfit.verifier.reference import Options, Reference, Subject, UnverifiableError, reference
from onnxfit.verifier.verdicts import DIFFERS, SKIPPED


class Guard:
    """The original runs once. Its sessions and outputs stay until `stack` closes."""

    def __init__(self, job: Job, stack: ExitStack) -> None:
        self._stack = stack
        self._original: Subject | None = None
        self._reference: Reference | None = None
        self._unchecked: Verification | None = None
        if job.verify:
            child.shared().start()  # it gets ready while the passes run
        else:
            self._unchecked = Verification(SKIPPED, "the result is unverified, as was asked")

    def verdict(self, job: Job, result: Attempt) -> Verification:
        """Raises PassError for the pass whose edit first makes the outputs differ."""
        if self._unchecked is None and self._reference is None:
            self._run_original(job, result)
        if self._unchecked is not None:
            return self._unchecked
        job.progress("verifying")
        found = self._check(job, result)
        if found.status != DIFFERS:
            return verification.about("the result is", found)
        lossy = _applied(job, result, Exactness.LOSSY)
        if lossy and found.outputs:  # a difference was asked for, so only the other passes have to be right
            exact = replace(job, optimizers=[o for o in job.optimizers if o.name not in lossy])
            self.verdict(exact, attempt(exact))
            return replace(found, message=f"the lossy {', '.join(lossy)} changed {found.message}")
        job.progress("finding the pass at fault")
        history = result.driver.history
        first_wrong = bisect.bisect_left(
            range(len(history)), True, key=lambda edits: self._check(job, attempt(job, edits)).status == DIFFERS
        )
        raise PassError(history[first_wrong - 1] if first_wrong else "preparation", found.message)

    def stock_session_note(self, job: Job, result: Attempt) -> str | None:
        """A stock session fuses QDQ groups into integer kernels, and which it finds depends on the rewrites."""
        if self._reference is None or self._original is None or not result.driver.history:
            return None
        if not any(map(quantization.is_q, nodes.walk(self._original.model.graph))):
            return None
        job.progress("comparing stock sessions")
        with verification.as_saved(result.model) as candidate:
            return stock.movement(self._reference, self._original.runnable, candidate.runnable)

    def _check(self, job: Job, result: Attempt) -> Verification:
        assert self._reference is not None
        rounds = _applied(job, result, Exactness.ROUNDING) or _applied(job, result, Exactness.LOSSY)
        with verification.as_saved(result.model) as candidate:
            return checking.check(self._reference, candidate, Kinship.INEXACT if rounds else Kinship.EXACT)

    def _run_original(self, job: Job, result: Attempt) -> None:
        job.progress("running the original")
        model = preparation.prepare(job.source, job.signature)
        front = model if adapters.recorded(result.model) == adapters.recorded(model) else result.model
        staged = verification.as_reference(model if job.signature.outputs else job.source, model, result.model)
        self._original = self._stack.enter_context(staged)
        options = Options(job.data, [*job.shapes_to_try, *result.shapes_to_try], job.bounds)
        try:
            self._reference = self._stack.enter_context(reference(self._original, front, options))
        except UnverifiableError as reason:
            self._unchecked = verification.about("the result is", verification.unverifiable(reason))


def _applied(job: Job, result: Attempt, exactness: Exactness) -> list[str]:
    return [o.name for o in job.optimizers if o.exactness is exactness and o.name in result.driver.history]
