"""The original, run once on a few inputs. Any number of candidates are then checked against it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property

import onnx_ir as ir

from onnxfit import limits
from onnxfit.errors import UnverifiableError
from onnxfit.relations import SAME, ErrorBudget, Relation, Tolerance
from onnxfit.runtime.base import Allowance, Feeds, Outputs, RunError, Runnable
from onnxfit.runtime.isolated import IsolatedSession
from onnxfit.samples import Samples
from onnxfit.verifier import coverage, draws, exploration, stand_ins
from onnxfit.verifier.baseline import Baseline, Trial
from onnxfit.verifier.coverage import Branch
from onnxfit.verifier.draws import Draw, Shapes, TooLargeError, UndrawableError
from onnxfit.verifier.footprint import Estimator
from onnxfit.verifier.verdicts import HOW, counted

# The outputs of this many samples are kept. The others are compared and dropped, so that memory does not grow.
_KEPT_SAMPLES = 3
_ELSEWHERE = "Run 'onnxfit verify' on a larger machine, or try the same command on a smaller --input-shape."


@dataclass(frozen=True)
class Subject:
    """A model with inferred shapes, and the same as the runtime is to read it."""

    model: ir.Model
    runnable: Runnable


@dataclass(frozen=True)
class Inputs:
    """`samples` replace the drawn inputs, and `shapes` are tried beside either. Both are for the front model."""

    samples: Samples | None = None
    shapes: Sequence[Shapes] = ()


@contextmanager
def reference(original: Subject, front: ir.Model, inputs: Inputs, relation: Relation = SAME) -> Iterator[Reference]:
    """`front` is the model that inputs are made for: the original or a candidate. Raises UnverifiableError."""
    with ExitStack() as stack:
        yield Reference(original, front, inputs, relation, stack)


class Reference:
    """`missed` names what it could not give evidence for, whatever the candidate."""

    def __init__(
        self, original: Subject, front: ir.Model, inputs: Inputs, relation: Relation, stack: ExitStack
    ) -> None:
        self.original = original.model
        self.relation = relation
        self.samples = inputs.samples
        self.missed = list(relation.unchecked)
        self.trials: list[Trial] = []
        self._drawn = 0
        try:  # before the weights are loaded
            draws.check_memory(Estimator(front).footprint({} if self.samples is None else _shapes(self.samples[0])))
        except TooLargeError as error:
            raise UnverifiableError(f"{error}. {_ELSEWHERE}") from error
        self.baseline = self._loaded(original, front, stack)
        if self.samples is not None:
            self._run_samples(self.samples)
        # Copies of one sample in a batch would hide a mix-up, and one length says little about a stream.
        vary = self.samples is None or not relation.is_one_to_one
        has_all_that_counts = self.samples is not None and _holds_on_data_alone(relation.tolerance)
        if (vary or inputs.shapes) and not has_all_that_counts:
            self._run_drawn(front, [*inputs.shapes, *relation.telling_shapes], vary=vary)
        self.baseline.make_room()

    @property
    def has_stand_ins(self) -> bool:
        return self.baseline.model is not self.original

    @property
    def origin(self) -> str:
        """Where the inputs came from."""
        drawn = counted(self._drawn, "drawn input")
        if self.samples is None:
            return drawn
        given = "the given data" if len(self.samples) == 1 else f"the {len(self.samples)} given samples"
        return f"{given} and {drawn}" if self._drawn else given

    @cached_property
    def untaken(self) -> list[Branch]:
        runs = [(feeds, trial.allowance) for trial in self.trials for feeds in trial.runs]
        return coverage.never_run(self.baseline.model, runs)

    def every_trial(self) -> Iterator[Trial]:
        """The kept trials, and then one for each further sample."""
        yield from self.trials
        if self.samples is not None:
            yield from (self._run_sample(self.samples, index) for index in range(_KEPT_SAMPLES, len(self.samples)))

    def observed(self, candidate: IsolatedSession, trial: Trial) -> Outputs:
        """What a candidate gives for the trial, in the form that is expected. Raises RunError."""
        return self.relation.observed(lambda x: candidate.run(x, trial.allowance), trial.draw.feeds, trial.outputs)

    def _loaded(self, original: Subject, front: ir.Model, stack: ExitStack) -> Baseline:
        session = stack.enter_context(IsolatedSession(original.runnable))
        try:
            session.load()
        except RunError as error:
            if (baseline := self._with_stand_ins(front, stack)) is None:
                raise UnverifiableError(
                    f"ONNX Runtime cannot load the original ({error}). Compare both models on a runtime that can."
                ) from error
            return baseline
        return Baseline(original.model, stack, self.relation, front, session)

    def _with_stand_ins(self, front: ir.Model, stack: ExitStack) -> Baseline | None:
        ops = dict.fromkeys(node.op_type for node in stand_ins.foreign(self.original))
        if not ops or (model := stand_ins.substituted(self.original, self.original)) is None:
            return None
        baseline = Baseline(model, stack, self.relation, front)
        try:
            baseline.session.load()
        except RunError:
            return None
        self.missed.append(f"the real results of {', '.join(ops)} (ONNX Runtime cannot load it, so a stand-in ran)")
        return baseline

    def _run_samples(self, samples: Samples) -> None:
        self.trials += [self._run_sample(samples, index) for index in range(min(len(samples), _KEPT_SAMPLES))]
        if (both := samples.batch_of_two()) is not None:
            with suppress(RunError):  # a model may declare a batch that it does not take
                self.trials.append(self.baseline.run(Draw(both, Allowance(limits.GIVEN_DATA_SECONDS))))

    def _run_sample(self, samples: Samples, index: int) -> Trial:
        try:
            return self.baseline.run(Draw(samples[index], Allowance(limits.GIVEN_DATA_SECONDS)))
        except RunError as error:
            which = "the given data" if len(samples) == 1 else f"sample {index} of the given data"
            raise UnverifiableError(f"the original fails on {which} ({error})") from error

    def _run_drawn(self, front: ir.Model, shapes: Sequence[Shapes], *, vary: bool) -> None:
        try:
            found = exploration.explore(front, self.baseline.run, shapes, vary=vary)
        except TooLargeError as error:
            raise UnverifiableError(f"{error}. {_ELSEWHERE}") from error
        except UndrawableError as error:
            if self.samples is None:
                raise UnverifiableError(f"no inputs can be drawn, since {error}. {HOW}") from error
            found = exploration.Exploration(missed=[f"other input shapes ({error})"] if shapes else [])
        self.trials += found.trials
        self.missed += found.missed
        self._drawn = len(found.trials)
        if not self.trials:
            raise UnverifiableError(f"the original fails on drawn inputs ({found.problem}). {HOW}")


def _holds_on_data_alone(tolerance: Tolerance) -> bool:
    """A drawn input lies outside the ranges that a quantized model was fitted to."""
    return isinstance(tolerance, ErrorBudget) and tolerance.needs_data


def _shapes(feeds: Feeds) -> Shapes:
    return {name: array.shape for name, array in feeds.items()}
