"""Changes the float type that the model computes in."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from onnxfit.changes.refusals import explained
from onnxfit.errors import UnmetError, UnverifiableError, UsageError
from onnxfit.pipeline import verification
from onnxfit.pipeline.request import Request
from onnxfit.pipeline.steps.base import State, Step
from onnxfit.relations import SAME, ErrorBudget, Relation, Tolerance
from onnxfit.rewrite.editor import Editor
from onnxfit.runtime.base import Feeds
from onnxfit.verifier import verdicts
from onnxfit.verifier.reference import Inputs, reference

_DEFAULT_MAX_ERROR = 0.05


@dataclass(frozen=True)
class Narrowed(Relation):
    kind = "float32"

    max_error: float

    @property
    def tolerance(self) -> Tolerance:
        return ErrorBudget(self.max_error)


@dataclass(frozen=True)
class ToFloat32(Step):
    """From float16, which is exact, and from float64, which is held to `max_error`."""

    max_error: float

    @staticmethod
    def of(request: Request) -> ToFloat32 | None:
        asked = request.options
        return ToFloat32(asked.max_error or _DEFAULT_MAX_ERROR) if asked.precision == "float32" else None

    def apply(self, state: State) -> Relation | None:
        from onnxfit.changes.precision import widening

        relation = None
        ways = ((widening.HALF, widening.widen, SAME), (widening.DOUBLE, widening.narrow, Narrowed(self.max_error)))
        for old, convert, result in ways:
            if widening.has(state.model.graph, old):
                with explained("--precision float32"):
                    count = len(convert(Editor(state.model)))
                state.record(
                    "precision", f"{verdicts.counted(count, 'tensor')} went from {old.numpy().name} to float32"
                )
                relation = result
        return relation


@dataclass(frozen=True)
class Halved(Relation):
    kind = "float16"

    max_error: float

    @property
    def tolerance(self) -> Tolerance:
        return ErrorBudget(self.max_error)

    def as_on_device(self, new: ir.Model) -> ir.Model:
        from onnxfit.changes.precision import running

        return running.with_roundings(new)


@dataclass(frozen=True)
class Halve(Step):
    """To float16, as far as the outputs bear it."""

    max_error: float

    @staticmethod
    def of(request: Request) -> Halve | None:
        asked = request.options
        if asked.max_error is not None and asked.precision is None:
            raise UsageError(
                "--max-error is the bound for a lossy --precision; --rtol and --atol are for other changes"
            )
        return Halve(asked.max_error or _DEFAULT_MAX_ERROR) if asked.precision == "float16" else None

    def apply(self, state: State) -> Relation | None:
        from onnxfit.changes.precision import halving
        from onnxfit.verifier import ranges

        state.progress("converting to float16")
        samples = state.found.samples or _drawn(state.model)
        extremes = ranges.extremes(state.model.graph, samples) if isinstance(samples, list) else []
        with explained("--precision float16"):
            halved = halving.halve(Editor(state.model), samples, self.max_error, extremes)
        kept = ", ".join(f"{count} for {hazard}" for hazard, count in halved.kept.items())
        origin = "drawn inputs" if state.found.samples is None else "the given data"
        summary = (
            f"{verdicts.counted(halved.narrowed, 'node')} went to float16, which changes output "
            f"'{halved.loss.output}' by {halved.loss.error:.2%} on {origin}"
        )
        state.record("precision", summary + (f"; kept in float32: {kept}" if kept else ""), halved.loss.error)
        return Halved(self.max_error) if halved.narrowed else None


def _drawn(model: ir.Model) -> list[Feeds]:
    try:
        with verification.as_saved(model) as subject, reference(subject, model, Inputs()) as drawn:
            return [trial.draw.feeds for trial in drawn.trials if trial.draw.magnitude == 1]
    except UnverifiableError as reason:
        raise UnmetError(f"float16 is chosen by running the model, and {reason}") from reason
