"""Gives a model that was exported for a fixed size another one."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from onnxfit import observing
from onnxfit.changes.refusals import explained
from onnxfit.errors import UnmetError
from onnxfit.options.parsing import OpenShape
from onnxfit.pipeline import preparation
from onnxfit.pipeline.request import Request
from onnxfit.pipeline.steps.base import State, Step
from onnxfit.pipeline.steps.pin import pin
from onnxfit.relations import Assuming, Relation
from onnxfit.rewrite.editor import Editor
from onnxfit.runtime.base import RunError
from onnxfit.shapes import declare
from onnxfit.targets.loading import load_target
from onnxfit.verifier import draws, verdicts


@dataclass(frozen=True)
class Resized(Relation):
    """The old model does not take the new size, so it is resized too, and what that assumes stays unchecked."""

    kind = "resize"

    shapes: Mapping[str, OpenShape]
    batch: int | str | None

    @property
    def changes_inputs(self) -> bool:
        return True

    @property
    def edits_original(self) -> bool:
        return True

    def prepare_original(self, editor: Editor) -> Relation:
        from onnxfit.changes import sizes
        from onnxfit.changes.sizes import reading

        model = editor.model
        asked = reading.read(model, self.shapes, self.batch)
        preparation.pin(editor, asked.pins)
        if not asked.lengths:
            return Assuming(())
        stays_fixed = all(isinstance(length, str) for length in asked.lengths.values())
        changed = observing.copy_of(model).model if stays_fixed else model
        resized = sizes.change(preparation.context_for(changed, load_target("generic")), asked.lengths)
        gaps = [f"that {assumption}" for assumption in resized.assumptions]
        gaps += ["the original's results at a new size, which it does not take"] * bool(resized.updated)
        return (_AtTheOldSize if stays_fixed else Assuming)(tuple(gaps))


@dataclass(frozen=True)
class _AtTheOldSize(Assuming):
    """A model that was made dynamic still takes the size that the original can vouch for."""

    @property
    def draws_for_old(self) -> bool:
        return True


@dataclass(frozen=True)
class Resize(Step):
    """`batch` is the one that a later step makes, which the shapes may state already."""

    may_change_inputs = True

    shapes: Mapping[str, OpenShape]
    batch: int | str | None

    @staticmethod
    def of(request: Request) -> Resize | None:
        asked = request.options
        return Resize(asked.resize_input, asked.batch) if asked.resize_input else None

    def apply(self, state: State) -> Relation | None:
        from onnxfit.changes import sizes
        from onnxfit.changes.sizes import reading

        model = state.model
        asked = reading.read(model, self.shapes, self.batch)
        pinned = pin(state, asked.pins)
        if not asked.lengths:
            return pinned
        inputs = [value for value in model.graph.inputs if value.name in asked.pins]
        before = [value.shape for value in inputs]
        runs = state.request.options.verify and _failure(model) is None
        with explained("--resize-input"):
            resized = sizes.change(state.plain_context(), asked.lengths)
        if runs and (failure := _failure(model)) is not None:
            raise UnmetError(f"--resize-input is not possible: the model fails at that size: {failure}")
        moves = ", ".join(f"'{value.name}' from {shape} to {value.shape}" for value, shape in zip(inputs, before))
        state.record("size", f"{moves}; the constants of {verdicts.counted(resized.updated, 'node')} changed with it")
        return Resized(self.shapes, self.batch)


def _failure(model: ir.Model) -> RunError | None:
    """None also if no input can be made for it."""
    try:
        declare.declare(model, allowance=0, refine_outputs=False)
        list(observing.outputs(model, [draws.feeds_for(model)]))
    except RunError as error:
        return error
    except draws.UndrawableError:
        pass
    return None
