"""A model that others are held to: it runs, keeps its outputs, and measures its noise when that matters."""

from __future__ import annotations

import enum
import time
from collections.abc import Container
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property

import onnx_ir as ir

from onnxfit.graph import values
from onnxfit.runtime.base import Allowance, Feeds, Outputs, RunError
from onnxfit.runtime.isolated import IsolatedSession
from onnxfit.runtime.staging import runnable
from onnxfit.verifier import outputs, precision, shaking
from onnxfit.verifier.compare import Difference, Expectation
from onnxfit.verifier.draws import Draw
from onnxfit.verifier.outputs import Output
from onnxfit.verifier.precision import Bounds, Motion
from onnxfit.verifier.traits import Trait, Traits

_FEWEST_SAMPLES = 2
_MOST_SAMPLES = 8
# More samples will not explain a smooth output that is off by this many times its noise.
_HOPELESS = 100
_LITTLE_PAST = 3
# A model that is held to this one may be slower, as one that recomputes to save memory is.
_SLOWDOWN = 20


class Verdict(enum.Enum):
    AGREES = enum.auto()
    DROWNED = enum.auto()  # it differs, but so does the original from itself
    DIFFERS = enum.auto()


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    difference: Difference


@dataclass(frozen=True)
class Trial:
    """`feeds` are the draw in the baseline's own form. `allowance` is for other models on the same draw."""

    draw: Draw
    feeds: Feeds
    expected: dict[str, Expectation]
    allowance: Allowance


def session_for(model: ir.Model, stack: ExitStack) -> IsolatedSession:
    """Lives until the stack closes."""
    return stack.enter_context(IsolatedSession(stack.enter_context(runnable(model))))


class Baseline:
    def __init__(self, model: ir.Model, stack: ExitStack, session: IsolatedSession | None = None) -> None:
        self.model = model
        self.traits = Traits(model)
        self._stack = stack
        self._given_session = session
        self.precisions = {
            values.name(value): precision.of_output(value, self.traits[value.name]) for value in model.graph.outputs
        }

    @cached_property
    def session(self) -> IsolatedSession:
        return self._given_session or session_for(self.model, self._stack)

    @cached_property
    def _twin(self) -> IsolatedSession:
        return session_for(shaking.shaken(self.model, self.traits), self._stack)

    def run(self, draw: Draw, feeds: Feeds) -> Trial:
        self.session.load()
        start = time.monotonic()
        results = self.session.run(feeds, draw.allowance)
        seconds = draw.allowance.seconds + _SLOWDOWN * (time.monotonic() - start)
        return self.expecting(results, draw, feeds, Allowance(seconds))

    def expecting(self, results: Outputs, draw: Draw, feeds: Feeds, allowance: Allowance) -> Trial:
        """For results that are known already."""
        expected = {
            name: Expectation(Output.of(results[name]), wanted, only_finite=draw.magnitude > 1)
            for name, wanted in self.precisions.items()
        }
        return Trial(draw, feeds, expected, allowance)

    def judge(
        self, trial: Trial, results: Outputs, bounds: Bounds | None = None, chaotic: Container[str] = ()
    ) -> dict[str, Judgement]:
        """The twin runs only while some output is in doubt, which for most models is never.

        A difference in a `chaotic` output counts as drowned without that.
        """
        if bounds is not None:
            bounds = replace(bounds, atol=bounds.atol * max(1, trial.draw.magnitude))
        judged = {}
        for name, expected in trial.expected.items():
            got = Output.of(results[name])
            found = expected.difference(got, bounds)
            if name in chaotic and not found.agrees:
                judged[name] = Judgement(Verdict.DROWNED, found)
                continue
            while bounds is None and _needs_sample(expected, found):
                self._sample(trial)
                found = expected.difference(got)
            judged[name] = Judgement(_verdict(expected, got, found), found)
        return judged

    def silence(self, name: str, agreeing: list[Trial]) -> str | None:
        """Why agreement on these trials is no evidence for the output; None if it is."""
        if Trait.DATA not in self.traits[name]:
            return None
        seen = [trial.expected[name].want.elements for trial in agreeing]
        return outputs.silence(seen, self.precisions[name].step)

    def _sample(self, trial: Trial) -> None:
        try:
            results = self._twin.run(trial.feeds, trial.allowance)
        except RunError:
            results = None
        for name, expected in trial.expected.items():
            expected.observe(None if results is None else Output.of(results[name]))


def _needs_sample(expected: Expectation, found: Difference) -> bool:
    if found.agrees or expected.samples >= _MOST_SAMPLES:
        return False
    if expected.samples < _FEWEST_SAMPLES:
        return True
    if expected.reshaped == expected.samples or _is_lost(expected, found):
        return False
    return expected.precision.motion is not Motion.SMOOTH or found.excess < _HOPELESS


def _verdict(expected: Expectation, got: Output, found: Difference) -> Verdict:
    if got.form != expected.want.form:
        same_type = got.elements.dtype == expected.want.elements.dtype
        return Verdict.DROWNED if expected.reshaped and same_type else Verdict.DIFFERS
    if found.agrees:
        return Verdict.DROWNED if found.excess and expected.is_drowned() else Verdict.AGREES
    return Verdict.DROWNED if expected.is_shapeless or _is_lost(expected, found) else Verdict.DIFFERS


def _is_lost(expected: Expectation, found: Difference) -> bool:
    """Noise as large as the output itself leaves no telling what is a little past it."""
    return found.excess < _LITTLE_PAST and expected.is_drowned()
