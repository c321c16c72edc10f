"""Verifies any two models against each other, following the changes that onnxfit recorded in one of them."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from onnxfit import relations, samples
from onnxfit.errors import OnnxfitError, UnverifiableError
from onnxfit.graph import nodes, values
from onnxfit.graph.load import ModelSource
from onnxfit.pipeline import plan, preparation, verification
from onnxfit.pipeline.request import Request
from onnxfit.relations import SAME, Relation, Within
from onnxfit.report import Verification
from onnxfit.rewrite.editor import Editor
from onnxfit.runtime import child
from onnxfit.verifier import checking, verdicts
from onnxfit.verifier.reference import Inputs, reference
from onnxfit.verifier.verdicts import DIFFERS

__all__ = ["compare", "plan"]  # importing the plan defines every kind of relation that a record may name


@dataclass(frozen=True)
class _Side:
    source: ModelSource
    model: ir.Model
    changes: list[Relation]

    @staticmethod
    def of(source: ModelSource) -> _Side:
        model = preparation.prepare(source)
        return _Side(source, model, verification.recorded_changes(model.metadata_props))

    @property
    def inputs(self) -> dict[str, ir.Value]:
        return {values.name(value): value for value in nodes.fed_inputs(self.model.graph)}


def compare(first: ModelSource, second: ModelSource, request: Request) -> Verification:
    """The second has to take whatever the first does, unless a recorded change says otherwise."""
    child.shared().start()
    old, new = _Side.of(first), _Side.of(second)
    if len(old.changes) > len(new.changes) and old.changes[: len(new.changes)] == new.changes:
        old, new = new, old
    try:
        return verdicts.about("the models are", _compare(old, new, request))
    except UnverifiableError as reason:
        return verdicts.about("the models are", verdicts.unverifiable(reason))


def _compare(old: _Side, new: _Side, request: Request) -> Verification:
    recorded = _between(old, new)
    try:
        relation = recorded.prepare_original(Editor(old.model))
    except OnnxfitError:  # so the record is of another original
        old = _Side.of(old.source)
        recorded = relation = SAME
    if (mismatch := _mismatch(old, new, relation)) is not None:
        return Verification(DIFFERS, mismatch)
    front = verification.front(relation, old.model, new.model)
    preparation.pin(Editor(front), request.options.input_shape)
    if front is old.model and not relation.changes_inputs and request.data is None and (lost := _lost_length(old, new)):
        return Verification(DIFFERS, f"{lost}; to compare them at one size, pass --input-shape")
    given = None if request.data is None else samples.for_changed_model(request.data, old.model, front, relation)
    with (
        verification.as_original(old.source, old.model, recorded, new.model) as original,
        reference(original, front, Inputs(given), relation) as held,
        verification.as_given(new.source, new.model) as candidate,
    ):
        return checking.check(held, candidate, user_tolerance=request.user_tolerance)


def _between(old: _Side, new: _Side) -> Relation:
    """Two results that each had changes of their own are compared directly, within the errors of both."""
    if new.changes[: len(old.changes)] == old.changes:
        return relations.composed(new.changes[len(old.changes) :])
    shared = next(index for index, (a, b) in enumerate(zip(old.changes, new.changes)) if a != b)
    return Within(relations.composed([*old.changes[shared:], *new.changes[shared:]]).tolerance)


def _mismatch(old: _Side, new: _Side, relation: Relation) -> str | None:
    if not relation.draws_for_old and {relation.old_name(name) for name in new.inputs} != old.inputs.keys():
        return f"the inputs are {sorted(new.inputs)}, not {sorted(old.inputs)}"
    return None


def _lost_length(old: _Side, new: _Side) -> str | None:
    for name, value in old.inputs.items():
        before = values.dims(value)
        after = values.dims(new.inputs[name])
        if before is not None and after is not None:
            for axis, (was, now) in enumerate(zip(before, after)):
                if isinstance(now, int) and not isinstance(was, int):
                    return f"axis {axis} of input '{name}' is dynamic in the first model, and {now} in the second"
    return None
