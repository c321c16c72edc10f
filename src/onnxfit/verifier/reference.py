"""The original, run once on a few inputs. Any number of candidates are then checked against it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property

import onnx_ir as ir

from onnxfit import limits
from onnxfit.layout import adapters
from onnxfit.runtime.base import Allowance, Feeds, RunError, Runnable
from onnxfit.runtime.isolated import IsolatedSession
from onnxfit.verifier import coverage, draws, exploration, given, stand_ins
from onnxfit.verifier.baseline import Baseline, Trial
from onnxfit.verifier.coverage import Branch
from onnxfit.verifier.draws import Draw, Shapes, TooLargeError, UndrawableError
from onnxfit.verifier.footprint import Estimator
from onnxfit.verifier.precision import Bounds
from onnxfit.verifier.verdicts import HOW, counted

_ELSEWHERE = "Run 'onnxfit verify' on a larger machine, or try the same command on a smaller --input-shape."


class UnverifiableError(Exception):
    """The original cannot be run. Says why, and how the user can verify instead."""


@dataclass(frozen=True)
class Subject:
    """A model with inferred shapes, and the same as the runtime is to read it."""

    model: ir.Model
    runnable: Runnable


@dataclass(frozen=True)
class Options:
    """`data` replaces the drawn inputs. `shapes` are tried beside either, in the candidate's layout."""

    data: Feeds | None = None
    shapes: Sequence[Shapes] = ()
    bounds: Bounds | None = None


@contextmanager
def reference(original: Subject, front: ir.Model, options: Options) -> Iterator[Reference]:
    """`front` has the candidates' interface, for which inputs are made. Raises UnverifiableError."""
    with ExitStack() as stack:
        yield Reference(original, front, options, stack)


class Reference:
    """`missed` names what it could not give evidence for, whatever the candidate."""

    def __init__(self, original: Subject, front: ir.Model, options: Options, stack: ExitStack) -> None:
        self.original = original.model
        self.options = options
        self.changes = adapters.recorded(front)[len(adapters.recorded(original.model)) :]
        self.missed: list[str] = []
        self.trials: list[Trial] = []
        data = None if options.data is None else given.in_new_form(options.data, original.model, front, self.changes)
        try:  # before the weights are loaded
            draws.check_memory(Estimator(front).footprint({} if data is None else _shapes(data)))
        except TooLargeError as error:
            raise UnverifiableError(f"{error}. {_ELSEWHERE}") from error
        self.baseline = self._loaded(original, stack)
        self._run_original(front, data)

    @property
    def has_stand_ins(self) -> bool:
        return self.baseline.model is not self.original

    @property
    def origin(self) -> str:
        """Where the inputs came from."""
        if self.options.data is None:
            return counted(len(self.trials), "drawn input")
        drawn = len(self.trials) - 1
        return f"the given data and {counted(drawn, 'drawn input')}" if drawn else "the given data"

    @cached_property
    def untaken(self) -> list[Branch]:
        return coverage.never_run(self.baseline.model, [(trial.feeds, trial.allowance) for trial in self.trials])

    def _loaded(self, original: Subject, stack: ExitStack) -> Baseline:
        session = stack.enter_context(IsolatedSession(original.runnable))
        try:
            session.load()
        except RunError as error:
            if (baseline := self._with_stand_ins(stack)) is None:
                raise UnverifiableError(
                    f"ONNX Runtime cannot load the original ({error}). Compare both models on a runtime that can."
                ) from error
            return baseline
        return Baseline(original.model, stack, session)

    def _with_stand_ins(self, stack: ExitStack) -> Baseline | None:
        ops = dict.fromkeys(node.op_type for node in stand_ins.foreign(self.original))
        if not ops or (model := stand_ins.substituted(self.original, self.original)) is None:
            return None
        baseline = Baseline(model, stack)
        try:
            baseline.session.load()
        except RunError:
            return None
        self.missed.append(f"the real results of {', '.join(ops)} (ONNX Runtime cannot load it, so a stand-in ran)")
        return baseline

    def _run_original(self, front: ir.Model, data: Feeds | None) -> None:
        if data is not None:
            try:
                self.trials.append(self._run(Draw(data, Allowance(limits.GIVEN_DATA_SECONDS))))
            except RunError as error:
                raise UnverifiableError(f"the original fails on the given data ({error})") from error
        if data is not None and not self.options.shapes:
            return
        try:
            found = exploration.explore(front, self._run, self.options.shapes, vary=data is None)
        except TooLargeError as error:
            raise UnverifiableError(f"{error}. {_ELSEWHERE}") from error
        except UndrawableError as error:
            if data is None:
                raise UnverifiableError(f"no inputs can be drawn, since {error}. {HOW}") from error
            found = exploration.Exploration(missed=[f"other input shapes ({error})"])
        self.trials += found.trials
        self.missed += found.missed
        if not self.trials:
            raise UnverifiableError(f"the original fails on drawn inputs ({found.problem}). {HOW}")

    def _run(self, draw: Draw) -> Trial:
        return self.baseline.run(draw, adapters.to_old_forms(draw.feeds, self.changes, outputs=False))


def _shapes(feeds: Feeds) -> Shapes:
    return {name: array.shape for name, array in feeds.items()}
