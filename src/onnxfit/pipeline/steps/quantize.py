"""Quantizes the model as far as its error budget allows."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from onnxfit.errors import UnmetError, UsageError, unknown_name
from onnxfit.graph import nodes, normalize, values
from onnxfit.pipeline.advice import SourceNode
from onnxfit.pipeline.request import Request
from onnxfit.pipeline.steps.base import State, Step
from onnxfit.pipeline.steps.opset import Opset
from onnxfit.quantization import forms
from onnxfit.quantization.forms import Form
from onnxfit.relations import ErrorBudget, Relation, Tolerance
from onnxfit.report import Quantized
from onnxfit.rewrite.editor import Editor
from onnxfit.runtime.base import RunError

_BITS = {"int8": 8, "int4": 4}
# A language model's caches are outputs too, and at 4 bits they move about twice as far as its logits do.
_DEFAULT_MAX_ERROR = {8: 0.05, 4: 0.12}


@dataclass(frozen=True)
class WithinBudget(Relation):
    kind = "quantized"

    max_error: float

    @property
    def tolerance(self) -> Tolerance:
        return ErrorBudget(self.max_error, needs_data=True)


@dataclass(frozen=True)
class PrepareToQuantize(Step):
    """Refuses a model that is quantized already, and raises the opset to one that has the target's forms."""

    opset: int

    @staticmethod
    def of(request: Request) -> PrepareToQuantize | None:
        if (step := Quantize.of(request)) is None:
            return None
        needed = list(map(forms.first_opset, step.forms))
        limit = request.options.opset or request.target.max_opset or max(needed)
        if limit < needed[0]:
            raise UsageError(f"int{step.bits} for {request.target.name} needs opset {needed[0]} or later, not {limit}")
        return PrepareToQuantize(max(opset for opset in needed if opset <= limit))

    def apply(self, state: State) -> Relation | None:
        from onnxfit.quantization import candidates

        if (node := next(filter(candidates.is_quantized, nodes.walk(state.model.graph)), None)) is not None:
            raise UsageError(
                f"the model is quantized already: it has {nodes.named(node)}. "
                "Leave out --precision, or start from the float model"
            )
        return Opset(self.opset).apply(state) if normalize.default_opset(state.model) < self.opset else None


@dataclass(frozen=True)
class Quantize(Step):
    """`kept` are names or patterns of nodes in the user's model."""

    bits: int
    forms: tuple[Form, ...]
    max_error: float
    kept: tuple[str, ...]

    @staticmethod
    def of(request: Request) -> Quantize | None:
        asked = request.options
        if (bits := _BITS.get(asked.precision or "")) is None:
            if asked.keep_float:
                raise UsageError("--keep-float needs --precision int8 or int4")
            return None
        if not (offered := forms.of_precision(request.target.quantized_forms, bits)):
            raise UsageError(
                f"target {request.target.name} has no {asked.precision} form; choose another target or precision"
            )
        if request.data is None:
            raise UsageError(
                f"--precision {asked.precision} needs real inputs, to calibrate on and to measure the error; "
                "pass --data with 32 or more samples"
            )
        if asked.stream:  # a grid that each call finds anew would differ from that of the whole signal
            offered = [form for form in offered if form not in forms.DYNAMIC]
        return Quantize(bits, tuple(offered), asked.max_error or _DEFAULT_MAX_ERROR[bits], asked.keep_float)

    def apply(self, state: State) -> Relation | None:
        from onnxfit.quantization import quantizer

        assert state.found.samples is not None
        kept = [node for name in self.kept for node in _named(name, state.model.graph, state.found.source_writers)]
        goal = quantizer.Goal(self.bits, self.forms, self.max_error, frozenset(kept))
        try:
            done = quantizer.quantize(
                Editor(state.model), state.request.target, goal, state.found.samples, state.progress
            )
        except RunError as error:
            raise UnmetError(f"quantizing has to run the model on --data, and that failed: {error}") from error
        state.found.quantized = done
        state.record("precision", _summary(done), done.error)
        return WithinBudget(self.max_error) if done.quantized_layers else None


def _named(pattern: str, graph: ir.Graph, writers: Mapping[str, SourceNode]) -> list[ir.Node]:
    """A node that a pass rewrote has a number after its old name, or still writes a tensor of its old node."""

    def matches(name: str) -> bool:
        return name == pattern or fnmatch.fnmatchcase(name, pattern)

    labels = {source.label for source in writers.values()}

    def names_of(node: ir.Node) -> list[str]:
        label = nodes.label(node)
        written = (writers.get(values.name(value)) for value in node.outputs)
        return [label, label if label in labels else re.sub(r"_\d+$", "", label), *(s.label for s in written if s)]

    if found := [node for node in graph if any(map(matches, names_of(node)))]:
        return found
    if any(map(matches, labels)):
        raise UsageError(f"node '{pattern}' was merged into another; name a layer that the report lists")
    raise unknown_name("node", pattern, sorted(labels))


def _summary(done: Quantized) -> str:
    layers = sum(len(group.layers) for group in done.groups)
    if not done.quantized_layers:
        budget = f"{100 * done.max_error:g}%"
        return f"all layers stay float, since {done.precision} would not be faster within an error of {budget}"
    worst = max(done.parts, key=lambda part: part.error)
    return (
        f"{done.quantized_layers} of {layers} layers went to {done.precision}, which changes output '{worst.name}' "
        f"by {worst.error:.2%} on the {done.held_back} samples that were held back"
    )
