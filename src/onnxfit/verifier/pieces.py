"""Checks each rewritten piece against what it replaced, on the tensors that the original gives it.

No error passes from one piece to the next, so this works where rounding, a random op or a closed gate
keeps the model's outputs from showing anything.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir

from onnxfit.graph import nodes, values
from onnxfit.runtime.base import Allowance, Feeds, Outputs, RunError
from onnxfit.verifier.baseline import Baseline, Judgement, Question, Trial, Verdict, session_for
from onnxfit.verifier.pairing import Pairing
from onnxfit.verifier.surgery import Copy
from onnxfit.verifier.traits import Trait, Traits

# Holding every joint at once takes more than a plain run does.
_MEMORY_FACTOR = 2
_GATES = frozenset({"NonMaxSuppression", "NonZero", "Compress"})
# The last input of NonMaxSuppression.
_SCORE_THRESHOLD = 4


class _Gates(enum.Enum):
    AS_WRITTEN = enum.auto()
    OPENED = enum.auto()  # so that what follows them gets something to do


@dataclass
class PieceResults:
    """`wrong` and `unchecked` give the reason, by the tensor that the piece computes."""

    count: int = 0
    wrong: dict[str, str] = field(default_factory=dict)
    unchecked: dict[str, str] = field(default_factory=dict)
    failed: bool = False  # the pieces could not be run


@dataclass(frozen=True)
class _Cut:
    """Some pieces of a model, side by side. `joints` gives the joint that each added input stands for."""

    model: ir.Model
    joints: dict[str, str]

    def feeds(self, inputs: Feeds, recorded: Outputs) -> Feeds:
        held = {**inputs, **{fed: recorded[joint] for fed, joint in self.joints.items()}}
        return {name: held[name] for value in self.model.graph.inputs if (name := values.name(value)) in held}


def check(
    pairing: Pairing, names: Sequence[str], found: Traits, required: Sequence[Trial], spare: Sequence[Trial] = ()
) -> PieceResults:
    """Runs these pieces on the `required` trials, and on `spare` ones until each has shown something."""
    if not names:
        return PieceResults()
    try:
        with ExitStack() as stack:
            results = _Bench(pairing, names, found, stack, _Gates.AS_WRITTEN).run(required, spare)
    except RunError as error:
        unchecked = dict.fromkeys(names, f"it cannot run by itself: {error}")
        return PieceResults(len(names), unchecked=unchecked, failed=True)
    if results.unchecked and not results.wrong:
        with ExitStack() as stack, suppress(RunError):
            _wake(_Bench(pairing, list(results.unchecked), found, stack, _Gates.OPENED), [*required, *spare], results)
    return results


def _wake(bench: _Bench, trials: Sequence[Trial], results: PieceResults) -> None:
    """Gives the pieces that showed nothing other tensors than the original would."""
    opened = bench.run((), trials)
    if opened.wrong:
        # A piece that holds a gate of its own sees it closed, while its counterpart may read an opened one.
        if not bench.holds_gate:
            results.wrong.update(opened.wrong)
        return
    results.unchecked = opened.unchecked
    for name in bench.right_when_stirred(trials) if opened.unchecked else ():
        results.unchecked.pop(name, None)


class _Bench:
    def __init__(self, pairing: Pairing, names: Sequence[str], found: Traits, stack: ExitStack, gates: _Gates) -> None:
        self._relation = pairing.relation
        self._found = found
        self._names = names
        self._old = _cut(pairing.original, names, pairing.joints)
        self._new = _cut(pairing.candidate, names, pairing.joints)
        wanted = dict.fromkeys([*names, *self._old.joints.values(), *self._new.joints.values()])
        self._recorder = _Cut(_recording(pairing, list(wanted), gates), {})
        self._recording = session_for(self._recorder.model, stack)
        self._candidate = session_for(self._new.model, stack)
        self._baseline = Baseline(self._old.model, stack, self._relation, self._new.model)
        self._results = PieceResults(len(names), unchecked=dict.fromkeys(names, "no input reached it"))

    @property
    def holds_gate(self) -> bool:
        return any(nodes.op(node) in _GATES for cut in (self._old, self._new) for node in nodes.walk(cut.model.graph))

    def run(self, required: Sequence[Trial], spare: Sequence[Trial]) -> PieceResults:
        for index, trial in enumerate([*required, *spare]):
            if self._results.wrong or (index >= len(required) and not self._results.unchecked):
                break
            self._compare(trial)
        return self._results

    def right_when_stirred(self, trials: Sequence[Trial]) -> list[str]:
        """Shuffled elements keep their range, and wake a piece such as an ArgMax whose first class always wins.

        A rewrite may rest on their order, so a difference here proves nothing.
        """
        if not trials:
            return []
        whole = trials[0]
        rng = np.random.default_rng(0)
        stirred = {
            name: rng.permutation(array.reshape(-1)).reshape(array.shape) if Trait.DATA in self._found[name] else array
            for name, array in self._record(whole).items()
            if isinstance(array, np.ndarray)
        }
        draw = replace(whole.draw, feeds=self._new.feeds(whole.draw.feeds, stirred))
        trial = self._baseline.run(draw, self._question(whole, stirred))
        return [
            name
            for name, judgement in self._judge(trial).items()
            if judgement.verdict is Verdict.AGREES and not self._baseline.silence(name, [trial])
        ]

    def _question(self, whole: Trial, recorded: Outputs) -> Question:
        feeds = self._old.feeds(whole.runs[0], recorded)
        return lambda run: self._relation.new_outputs(run(feeds))

    def _record(self, whole: Trial) -> Outputs:
        most = whole.draw.allowance.bytes
        allowance = Allowance(whole.allowance.seconds, None if most is None else _MEMORY_FACTOR * most)
        return self._recording.run(self._recorder.feeds(whole.runs[0], {}), allowance)

    def _judge(self, trial: Trial) -> dict[str, Judgement]:
        got = self._candidate.run(trial.draw.feeds, trial.allowance)
        return self._baseline.judge(trial, got)

    def _compare(self, whole: Trial) -> None:
        recorded = self._record(whole)
        draw = replace(whole.draw, feeds=self._new.feeds(whole.draw.feeds, recorded))
        known = self._relation.new_outputs({name: recorded[name] for name in self._names})
        expected = self._baseline.expectations(known, draw)
        trial = replace(whole, draw=draw, question=self._question(whole, recorded), outputs=known, expected=expected)
        unchecked = self._results.unchecked
        for name, judgement in self._judge(trial).items():
            if judgement.verdict is Verdict.DIFFERS:
                self._results.wrong[name] = judgement.difference.detail
            elif name not in unchecked:
                continue
            elif judgement.verdict is Verdict.DROWNED:
                unchecked[name] = "rounding or chance alone changes it"
            elif Trait.DATA in self._found[name] and (silence := self._baseline.silence(name, [trial])):
                unchecked[name] = f"it was {silence}"
            else:
                del unchecked[name]


def _cut(model: ir.Model, names: Sequence[str], joints: set[str]) -> _Cut:
    copy = Copy(model)
    fed = {copy.feed(value, value.type): name for name, value in copy.named.items() if name in joints}
    copy.keep_only(copy.named[name] for name in names)
    kept = {values.name(value) for value in copy.model.graph.inputs}
    return _Cut(copy.model, {name: joint for name, joint in fed.items() if name in kept})


def _recording(pairing: Pairing, names: Sequence[str], gates: _Gates) -> ir.Model:
    """The original, giving these tensors."""
    copy = Copy(pairing.original)
    alike = pairing.joints.difference(pairing.rewritten_before(pairing.candidate.graph.outputs))
    for node in list(copy.model.graph):
        if gates is _Gates.OPENED and nodes.op(node) in _GATES and node.outputs[0].name in alike:
            _open(node, copy)
    copy.keep_only(copy.named[name] for name in names)
    return copy.model


def _open(gate: ir.Node, copy: Copy) -> None:
    def all_true(condition: ir.Value) -> ir.Value:
        flags = copy.op("Cast", condition, to=ir.DataType.BOOL)
        return copy.op("Or", flags, copy.op("Not", flags))

    if nodes.op(gate) == "NonMaxSuppression":
        gate.resize_inputs(min(len(gate.inputs), _SCORE_THRESHOLD))
    else:
        copy.alter_input(gate, len(gate.inputs) - 1, all_true)
