"""Checks one candidate against the reference: its outputs first, then whatever they did not show."""

from __future__ import annotations

import enum
from collections import defaultdict
from contextlib import ExitStack
from functools import cached_property

import onnx_ir as ir

from onnxfit.graph import dims as symbolic
from onnxfit.graph import nodes, values
from onnxfit.quantities import some
from onnxfit.relations import ErrorBudget
from onnxfit.report import OutputCheck, Verification
from onnxfit.runtime.base import OutOfMemoryError, RunError
from onnxfit.runtime.isolated import IsolatedSession
from onnxfit.verifier import coverage, lossy, pieces, stand_ins, traits, untaken, verdicts
from onnxfit.verifier.baseline import Judgement, Trial, Verdict, session_for
from onnxfit.verifier.pairing import Pairing
from onnxfit.verifier.precision import Motion, UserTolerance
from onnxfit.verifier.reference import Reference, Subject
from onnxfit.verifier.traits import Trait
from onnxfit.verifier.verdicts import DIFFERS, UNVERIFIED, VERIFIED

_MOST_SPARE_TRIALS = 8
# An output that agrees may still show such an error, as a Sigmoid does where it gives next to nothing.
_SURPRISING_ERROR = 0.01


class Kinship(enum.Enum):
    """How the candidate came from the original, which says what a difference inside it proves."""

    UNKNOWN = enum.auto()  # nothing: a name may mean another tensor in each
    INEXACT = enum.auto()  # nothing: a rewrite was allowed to round
    EXACT = enum.auto()  # that a rewrite is wrong


def check(
    reference: Reference,
    candidate: Subject,
    kinship: Kinship = Kinship.UNKNOWN,
    user_tolerance: UserTolerance | None = None,
) -> Verification:
    """The message says what was found. For `unverified`, the caller puts the subject before it."""
    tolerance = reference.relation.tolerance
    with ExitStack() as stack:
        model = reference.relation.as_on_device(candidate.model)
        if reference.has_stand_ins:
            if (substitute := stand_ins.substituted(model, reference.original)) is None:
                reason = "ONNX Runtime cannot load them, and they do not have the same unknown ops"
                return Verification(UNVERIFIED, reason, unchecked=[f"the whole model ({reason})"])
            model = substitute
        is_as_given = model is candidate.model
        session = stack.enter_context(IsolatedSession(candidate.runnable)) if is_as_given else session_for(model, stack)
        if isinstance(tolerance, ErrorBudget) and user_tolerance is None:
            return lossy.check(reference, session, tolerance)
        checker = _Checker(reference, model, kinship, user_tolerance)
        found = checker.compare_outputs(session)
    return checker.close_gaps() if found is None else found


class _Checker:
    """`_trials` are kept for a closer look, each with its entry in `_judged`. `_findings` has those of all runs."""

    def __init__(self, reference: Reference, model: ir.Model, kinship: Kinship, bounds: UserTolerance | None) -> None:
        self._reference = reference
        self._baseline = reference.baseline
        self._model = model
        self._bounds = bounds
        self._kinship = kinship if bounds is None else Kinship.INEXACT
        self._outputs = {values.name(value): value for value in model.graph.outputs}
        self._names = list(reference.trials[0].expected)
        self._findings: defaultdict[str, list[Judgement]] = defaultdict(list)
        self._judged: defaultdict[str, list[Judgement]] = defaultdict(list)
        self._trials: list[Trial] = []
        self._runs = 0
        self._unchecked = list(reference.missed)

    @cached_property
    def _pairing(self) -> Pairing:
        return Pairing(self._baseline.model, self._model, self._baseline.traits, self._reference.relation)

    def compare_outputs(self, session: IsolatedSession) -> Verification | None:
        """The verdict, if the outputs settle it."""
        if not self._reference.relation.draws_for_old and list(self._outputs) != self._names:
            return Verification(DIFFERS, f"the outputs are {list(self._outputs)}, not {self._names}")
        for trial in self._reference.every_trial():
            try:
                results = self._reference.observed(session, trial)
            except OutOfMemoryError as error:
                self._unchecked.append(f"{trial.described} ({error})")
                continue
            except RunError as error:
                return Verification(DIFFERS, f"ONNX Runtime cannot run it on {trial.described}: {error}")
            judged = self._baseline.judge(trial, results, self._bounds, self._chaotic(trial))
            wrong = [name for name, judgement in judged.items() if judgement.verdict is Verdict.DIFFERS]
            if wrong and self._is_rounding(wrong, trial):
                judged.update((name, Judgement(Verdict.DROWNED, judged[name].difference)) for name in wrong)
                wrong = []
            self._note(trial, judged)
            if wrong:
                return self._verdict(DIFFERS, f"output '{wrong[0]}': {judged[wrong[0]].difference.detail}")
        return None

    def _note(self, trial: Trial, judged: dict[str, Judgement]) -> None:
        """Of the further samples, a few are kept if they may be the evidence for an output, or cast doubt on it."""
        spare = len(self._trials) - len(self._reference.trials)
        is_drowned = any(judgement.verdict is Verdict.DROWNED for judgement in judged.values())
        is_kept = spare < 0 or (spare < _MOST_SPARE_TRIALS and (is_drowned or any(map(self._doubt, self._names))))
        self._runs += 1
        self._trials += [trial] * is_kept
        for name, judgement in judged.items():
            self._findings[name].append(judgement)
            self._judged[name] += [judgement] * is_kept

    def close_gaps(self) -> Verification:
        doubts = {name: doubt for name in self._names if (doubt := self._doubt(name))}
        if not self._reference.relation.is_one_to_one:  # so no part of one model has a counterpart in the other
            self._unchecked += verdicts.with_reasons("output", doubts)
            self._unchecked += [f"{branch.label} (no input ran it)" for branch in self._reference.untaken]
            return self._conclusion(doubts, 0)
        branches = untaken.BranchResults()
        if self._reference.untaken or any(coverage.branches(self._model.graph)):
            branches = untaken.check(self._pairing, self._reference.untaken, self._trials, self._folded())
        checked = self._check_pieces([*(self._outputs[name] for name in doubts), *branches.rests_on], doubts)
        wrong = [*verdicts.with_reasons("tensor", checked.wrong), *verdicts.with_reasons("", branches.wrong)]
        if wrong and self._kinship is Kinship.EXACT:
            return self._verdict(DIFFERS, f"by itself, {wrong[0]}")
        open_pieces = checked.unchecked | checked.wrong
        for name, doubt in doubts.items():
            if open_pieces and not open_pieces.keys().isdisjoint(self._pairing.rewritten_before([self._outputs[name]])):
                self._unchecked.append(f"output '{name}' ({doubt})")
        self._unchecked += verdicts.with_reasons("", branches.unchecked | branches.wrong)
        self._unchecked += verdicts.with_reasons("tensor", open_pieces)
        return self._conclusion(doubts, checked.count - len(open_pieces))

    def _conclusion(self, doubts: dict[str, str], right_pieces: int) -> Verification:
        agreement = self._agreement(doubts, right_pieces)
        if not self._unchecked:
            return self._verdict(VERIFIED, agreement)
        return self._verdict(UNVERIFIED, f"{agreement}. Not checked: {some(self._unchecked)}")

    def _chaotic(self, trial: Trial) -> set[str]:
        """The outputs that were drowned on every input so far, if measuring that again would take long."""
        if trial.draw.is_cheap or not self._trials:
            return set()
        return {name for name in self._names if len(self._with(name, Verdict.DROWNED)) == len(self._trials)}

    def _is_rounding(self, wrong: list[str], trial: Trial) -> bool:
        """A few samples of noise can miss a rare jump. If every piece is right, the difference is one."""
        is_smooth = any(trial.expected[name].precision.motion is Motion.SMOOTH for name in wrong)
        if self._bounds or is_smooth or not self._reference.relation.is_one_to_one:
            return False
        names = self._pairing.rewritten_before(self._outputs[name] for name in wrong)
        checked = pieces.check(self._pairing, names, self._baseline.traits, [trial])
        return not checked.wrong and not checked.failed

    def _doubt(self, name: str) -> str | None:
        """Why the runs of the whole model are not enough for this output."""
        if self._drowned(name) or not self._with(name, Verdict.AGREES):
            is_random = Trait.RANDOM in self._baseline.traits_of(name)
            return "it is random" if is_random else "rounding alone changes it"
        silence = self._baseline.silence(name, self._with(name, Verdict.AGREES))
        return None if silence is None else f"it was {silence} on every input"

    def _with(self, name: str, verdict: Verdict) -> list[Trial]:
        return [trial for trial, judgement in zip(self._trials, self._judged[name]) if judgement.verdict is verdict]

    def _drowned(self, name: str) -> list[Trial]:
        """Inputs far outside the usual range may upset a model without casting doubt on it."""
        return [trial for trial in self._with(name, Verdict.DROWNED) if trial.draw.magnitude == 1]

    def _check_pieces(self, ends: list[ir.Value], doubts: dict[str, str]) -> pieces.PieceResults:
        if not ends:
            return pieces.PieceResults()
        drowned = {id(trial) for name in doubts for trial in self._drowned(name)}
        required = [trial for trial in self._trials if id(trial) in drowned]
        spare = [trial for trial in self._trials if all(trial is not other for other in required)]
        return pieces.check(self._pairing, self._pairing.rewritten_before(ends), self._baseline.traits, required, spare)

    def _folded(self) -> set[ir.Node]:
        """A rewrite drops an If only once it has computed the condition. Of another model, that has to be seen."""
        members = {branch.node for branch in self._reference.untaken}
        if self._kinship is Kinship.UNKNOWN:
            return {node for node in members if all(map(_is_fixed, _conditions(node)))}
        found = self._baseline.traits
        return {node for node in members if all(Trait.DATA not in found[value.name] for value in _conditions(node))}

    def _agreement(self, doubts: dict[str, str], right_pieces: int) -> str:
        origin = self._reference.origin
        if not doubts:
            worst = max(self._checks(), key=lambda check: check.error, default=None)
            if worst is None or worst.error < _SURPRISING_ERROR or self._bounds is not None:
                return f"the outputs agree on {origin}"
            return (
                f"the outputs agree on {origin}. Rounding explains the worst error, of '{worst.name}': {worst.detail}"
            )
        which = some([f"'{name}' ({doubt})" for name, doubt in doubts.items()])
        findings = [f"on {origin}, there is no direct evidence for {which}"]
        if len(doubts) < len(self._names):
            findings.append("the other outputs agree")
        if right_pieces:
            findings.append(f"checked one by one, {verdicts.counted(right_pieces, 'rewritten piece')} gave the same")
        elif not self._unchecked:
            findings.append("both models compute it with the same nodes")
        return "; ".join(findings)

    def _verdict(self, status: str, message: str) -> Verification:
        return verdicts.verification(status, message, self._runs, self._checks(), self._unchecked)

    def _checks(self) -> list[OutputCheck]:
        return [verdicts.output_check(name, found) for name, found in self._findings.items()]


def _conditions(node: ir.Node) -> list[ir.Value]:
    return [value for value in coverage.conditions(node) if value is not None]


def _is_fixed(value: ir.Value) -> bool:
    """Whether it follows from constants and fixed lengths alone."""
    seen: set[ir.Value] = set()
    pending = [value]
    while pending:
        current = pending.pop()
        elements = values.contents(current)
        is_known = elements is not None and not any(isinstance(item, symbolic.Symbol) for item in elements.flat)
        if current in seen or is_known or values.is_constant(current):
            continue
        seen.add(current)
        if (writer := current.producer()) is None or nodes.op(writer) in traits.READS_ONLY_SHAPE:
            return False
        pending += nodes.reads(writer)
    return True
