"""Compares sessions with default options, whose own rewrites can change a quantized model's outputs."""

from __future__ import annotations

from typing import NamedTuple

from onnxfit.report import Verification
from onnxfit.runtime.base import RunError, Runnable
from onnxfit.runtime.isolated import IsolatedSession
from onnxfit.verifier import verdicts
from onnxfit.verifier.baseline import Judgement, Verdict
from onnxfit.verifier.outputs import Output
from onnxfit.verifier.reference import Reference
from onnxfit.verifier.verdicts import DIFFERS, UNVERIFIED, VERIFIED

_RUNS = 2
# Two sessions that are both near the noise floor can fall on either side of it.
_CLEARLY_WORSE = 3


def against_graph(reference: Reference, original: Runnable) -> Verification:
    """A stock session of the original, against its graph as written."""
    trials = reference.trials[:_RUNS]
    try:
        with IsolatedSession(original, stock=True) as session:
            judged = [reference.baseline.judge(trial, reference.observed(session, trial)) for trial in trials]
    except RunError as error:
        return Verification(UNVERIFIED if reference.has_stand_ins else DIFFERS, f"it cannot run the model: {error}")
    checks = [verdicts.output_check(name, [each[name] for each in judged]) for name in trials[0].expected]
    if (wrong := next(filter(None, map(_first_difference, judged)), None)) is not None:
        return verdicts.verification(DIFFERS, wrong, len(trials), checks)
    return verdicts.verification(VERIFIED, "the outputs agree", len(trials), checks)


class Movement(NamedTuple):
    """`is_our_fault` if the original's session agrees with the graph, and the result's is far from it."""

    message: str
    is_our_fault: bool


def movement(reference: Reference, original: Runnable, candidate: Runnable) -> Movement | None:
    """How stock sessions of two models differ although their graphs agree. None if they do not."""
    trial = reference.trials[0]
    try:
        with IsolatedSession(original, stock=True) as session:
            before = trial.question(lambda feeds: session.run(feeds, trial.allowance))
        with IsolatedSession(candidate, stock=True) as session:
            after = reference.observed(session, trial)
    except RunError:
        return None  # how far the outputs move is not known, and the graphs were compared already
    baseline = reference.baseline
    between = baseline.expectations(before, trial.draw)
    gaps = {name: expected.difference(Output.of(after[name])) for name, expected in between.items()}
    if not (moved := [name for name, gap in gaps.items() if not gap.agrees]):
        return None
    name = max(moved, key=lambda each: gaps[each].error)
    old, new = baseline.judge(trial, before), baseline.judge(trial, after)
    was, now = _first_difference(old), _first_difference(new)
    if was is None and now is None:
        nearer = "Both sessions are within what rounding does to this model."
    elif now is None:
        nearer = "The result's session agrees with the graph, and the original's did not."
    elif was is None:
        nearer = "The original's session agrees with the graph, and the result's does not."
    else:
        nearer = "Neither session agrees with the graph."
    message = (
        f"On a stock ONNX Runtime session, output '{name}' moves although the graph's does not: {gaps[name].detail}."
    )
    is_far = any(new[each].difference.error > _CLEARLY_WORSE * old[each].difference.error for each in moved)
    return Movement(f"{message} {nearer}", is_our_fault=was is None and now is not None and is_far)


def _first_difference(judged: dict[str, Judgement]) -> str | None:
    wrong = (name for name, judgement in judged.items() if judgement.verdict is Verdict.DIFFERS)
    return next((f"output '{name}': {judged[name].difference.detail}" for name in wrong), None)
