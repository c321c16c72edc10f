"""A model that others are held to: it runs, keeps its outputs, and measures its noise when that matters."""

from __future__ import annotations

import enum
import time
from collections.abc import Callable, Container
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TypeAlias

import onnx_ir as ir

from onnxfit import limits
from onnxfit.graph import save, values
from onnxfit.quantities import some
from onnxfit.relations import SAME, Relation, Run
from onnxfit.runtime.base import Allowance, Feeds, Outputs, RunError
from onnxfit.runtime.isolated import IsolatedSession
from onnxfit.runtime.staging import runnable
from onnxfit.verifier import noise_model, outputs, precision
from onnxfit.verifier.compare import Difference, Expectation
from onnxfit.verifier.draws import Draw
from onnxfit.verifier.outputs import Output
from onnxfit.verifier.precision import Motion, Precision, UserTolerance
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


# Asks a session of the old model what the new one has to give. It may take several runs.
Question: TypeAlias = Callable[[Run], Outputs]


@dataclass(frozen=True)
class Trial:
    """`runs` are what the baseline was fed for the draw. `allowance` is for other models on the same draw."""

    draw: Draw
    question: Question
    runs: list[Feeds]
    outputs: Outputs
    expected: dict[str, Expectation]
    allowance: Allowance

    @property
    def described(self) -> str:
        shapes = [f"{name}={','.join(map(str, x.shape))}" for name, x in self.draw.feeds.items() if x.ndim]
        return f"the input {some(shapes)}" if shapes else "its input"


def session_for(model: ir.Model, stack: ExitStack) -> IsolatedSession:
    """Lives until the stack closes."""
    return stack.enter_context(IsolatedSession(stack.enter_context(runnable(model))))


class Baseline:
    """Its outputs are kept in the form of `front`, which is the model that inputs are drawn for."""

    def __init__(
        self,
        model: ir.Model,
        stack: ExitStack,
        relation: Relation = SAME,
        front: ir.Model | None = None,
        session: IsolatedSession | None = None,
    ) -> None:
        self.model = model
        self.relation = relation
        self.traits = Traits(model)
        self._stack = stack
        self._given_session = session
        self._outputs = {values.name(value): value for value in model.graph.outputs}
        self._new_types = {} if front is None else {v.name: values.dtype(v) for v in front.graph.outputs}

    def traits_of(self, output: str) -> Trait:
        return self.traits[self.relation.old_name(output)]

    def _precision(self, output: str) -> Precision:
        old = self._outputs[self.relation.old_name(output)]
        return precision.of_output(old, self.traits_of(output), self._new_types.get(output))

    @cached_property
    def session(self) -> IsolatedSession:
        return self._given_session or session_for(self.model, self._stack)

    def make_room(self) -> None:
        """Unloads a large model, so that another can take its place. It is loaded again if it has to run."""
        if save.weight_bytes(self.model) > limits.MAX_BYTES_IN_MEMORY:
            self.session.close()

    @cached_property
    def _twin(self) -> IsolatedSession:
        return session_for(noise_model.with_noise(self.model, self.traits), self._stack)

    def run(self, draw: Draw, question: Question | None = None) -> Trial:
        """Without a question, it is the one that the relation puts."""
        question = question or partial(self.relation.expected, feeds=draw.feeds)
        runs = []

        def run_once(feeds: Feeds) -> Outputs:
            runs.append(feeds)
            return self.session.run(feeds, draw.allowance)

        self.session.load()
        start = time.monotonic()
        results = question(run_once)
        seconds = draw.allowance.seconds + _SLOWDOWN * (time.monotonic() - start)
        return Trial(draw, question, runs, results, self.expectations(results, draw), Allowance(seconds))

    def expectations(self, results: Outputs, draw: Draw) -> dict[str, Expectation]:
        return {
            name: Expectation(Output.of(result), self._precision(name), only_finite=draw.magnitude > 1)
            for name, result in results.items()
        }

    def judge(
        self, trial: Trial, results: Outputs, bounds: UserTolerance | None = None, chaotic: Container[str] = ()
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
        if Trait.DATA not in self.traits_of(name):
            return None
        seen = [trial.expected[name].want.elements for trial in agreeing]
        return outputs.silence(seen, self._precision(name).step)

    def _sample(self, trial: Trial) -> None:
        self.make_room()
        try:
            results = trial.question(lambda feeds: self._twin.run(feeds, trial.allowance))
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
