"""Verifies the attempts at one stage through their relation, and finds the pass that made one wrong."""

from __future__ import annotations

import bisect
from contextlib import ExitStack
from dataclasses import replace

from onnxfit.errors import UnmetError, UnverifiableError
from onnxfit.graph import nodes
from onnxfit.pipeline import preparation, verification
from onnxfit.pipeline.stages import Stage
from onnxfit.pipeline.steps.base import State
from onnxfit.qdq import quantization
from onnxfit.relations import Closeness
from onnxfit.report import Verification
from onnxfit.rewrite.driver import PassError
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.optimizer import Exactness
from onnxfit.verifier import checking, stock, verdicts
from onnxfit.verifier.checking import Kinship
from onnxfit.verifier.reference import Inputs, Reference, Subject, reference
from onnxfit.verifier.verdicts import DIFFERS, SKIPPED


class Guard:
    """The original runs once. Its sessions and outputs stay until `stack` closes."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack
        self._held: tuple[Subject, Reference] | None = None

    def verdict(self, stage: Stage, state: State) -> Verification | None:
        """None if there is nothing to verify. Raises PassError for the pass whose edit first makes outputs differ."""
        if all(relation.keeps_every_node for relation in state.relations):
            return None
        if not stage.request.options.verify:
            return Verification(SKIPPED, "the result is unverified, as was asked")
        if state.found.cannot_run is not None:
            return verdicts.unverifiable(state.found.cannot_run)
        try:
            found = self._check(stage, state)
        except UnverifiableError as reason:
            return verdicts.with_gaps(verdicts.unverifiable(reason), state.relation.unchecked)
        if found.status == DIFFERS:
            return self._explained(stage, state, found)
        return found

    def _explained(self, stage: Stage, state: State, found: Verification) -> Verification:
        history = state.driver.history if state.has_run_passes else []
        if not history:
            asked = " and ".join(change.name for change in state.found.changes[len(stage.found.changes) :])
            raise UnmetError(f"the change of {asked or 'form'} would be wrong, so nothing was written: {found.message}")
        lossy = [o.name for o in stage.optimizers if o.exactness is Exactness.LOSSY and o.name in history]
        if lossy and found.outputs:  # a difference was asked for, so only the other passes have to be right
            exact = stage.without_passes(lossy)
            self.verdict(exact, exact.attempt())
            return replace(found, message=f"the lossy {', '.join(lossy)} changed {found.message}")
        state.progress("finding the pass at fault")
        first_wrong = bisect.bisect_left(
            range(len(history)), True, key=lambda edits: self._check(stage, stage.attempt(edits)).status == DIFFERS
        )
        raise PassError(history[first_wrong - 1] if first_wrong else "preparation", found.message)

    def _check(self, stage: Stage, state: State) -> Verification:
        self._held = self._held or self._run_original(stage, state)
        state.progress("verifying")
        kinship = Kinship.EXACT if state.relation.tolerance is Closeness.EXACT else Kinship.INEXACT
        with verification.as_saved(state.model) as candidate:
            found = checking.check(self._held[1], candidate, kinship, stage.request.user_tolerance)
            moved = None if found.status == DIFFERS else self._stock_movement(state, candidate)
        if moved is not None and moved.is_our_fault and stage.request.target.takes_everything:
            return Verification(DIFFERS, moved.message)  # for such a target, that session is the device
        state.found.notes += [] if moved is None else [moved.message]
        return found

    def _run_original(self, stage: Stage, state: State) -> tuple[Subject, Reference]:
        state.progress("running the original")
        model = preparation.prepare(stage.source, {}, stage.request.options.keep_initializer_inputs)
        relation = state.relation.prepare_original(Editor(model))
        staged = verification.as_original(stage.source, model, state.relation, state.model)
        original = self._stack.enter_context(staged)
        front = verification.front(relation, model, state.model)
        samples = stage.found.samples if relation.draws_for_old else state.found.samples
        inputs = Inputs(samples, state.found.shapes_to_try)
        return original, self._stack.enter_context(reference(original, front, inputs, relation))

    def _stock_movement(self, state: State, candidate: Subject) -> stock.Movement | None:
        """A stock session fuses QDQ groups into integer kernels, and which it finds depends on the rewrites."""
        assert self._held is not None
        original, held = self._held
        if not state.has_run_passes or not state.driver.history:
            return None
        if not any(map(quantization.is_q, nodes.walk(original.model.graph))):
            return None
        state.progress("comparing stock sessions")
        return stock.movement(held, original.runnable, candidate.runnable)
