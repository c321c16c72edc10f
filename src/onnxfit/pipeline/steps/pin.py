"""Gives dynamic axes of the inputs a length or a name."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from onnxfit.graph import nodes, values
from onnxfit.options.parsing import OpenShape
from onnxfit.pipeline import preparation
from onnxfit.pipeline.request import Request
from onnxfit.pipeline.steps.base import State, Step
from onnxfit.relations import Relation
from onnxfit.rewrite.editor import Editor
from onnxfit.runtime.base import Feeds


@dataclass(frozen=True)
class Pinned(Relation):
    """The new model takes only those inputs of the old one that have these shapes."""

    kind = "pin"

    shapes: Mapping[str, OpenShape]

    @staticmethod
    def since(before: Mapping[str, OpenShape], model: ir.Model) -> Pinned | None:
        changed = {name: shape for name, shape in declared_shapes(model).items() if shape != before.get(name)}
        return Pinned(changed) if changed else None

    @property
    def keeps_every_node(self) -> bool:
        return True

    def prepare_original(self, editor: Editor) -> Relation:
        preparation.pin(editor, self.shapes)
        return self

    def new_feeds(self, sample: Feeds) -> Feeds | None:
        lengths = (pair for name, shape in self.shapes.items() for pair in zip(shape, sample[name].shape))
        return sample if all(pinned == length for pinned, length in lengths if isinstance(pinned, int)) else None


def declared_shapes(model: ir.Model) -> dict[str, OpenShape]:
    def length(dim: int | ir.SymbolicDim) -> int | str | None:
        return dim.value if isinstance(dim, ir.SymbolicDim) else dim if dim >= 0 else None

    inputs = nodes.fed_inputs(model.graph)
    return {values.name(value): tuple(map(length, value.shape)) for value in inputs if value.shape is not None}


def pin(state: State, shapes: Mapping[str, OpenShape]) -> Pinned | None:
    before = declared_shapes(state.model)
    preparation.pin(Editor(state.model), shapes)
    state.found.has_pins |= bool(shapes)
    return Pinned.since(before, state.model)


@dataclass(frozen=True)
class Pin(Step):
    """`shapes` are by input name."""

    is_checked_alone = False
    may_change_inputs = True

    shapes: Mapping[str, OpenShape]

    @staticmethod
    def of(request: Request, *, after_cut: bool = False) -> Pin | None:
        """A shape for a tensor that `--inputs` names has to wait until it is an input."""
        asked = request.options
        shapes = {name: shape for name, shape in asked.input_shape.items() if (name in asked.inputs) == after_cut}
        return Pin(shapes) if shapes else None

    def apply(self, state: State) -> Relation | None:
        return pin(state, self.shapes)


@dataclass(frozen=True)
class PinByName(Step):
    """`lengths` are by the name of a dynamic length."""

    is_checked_alone = False
    may_change_inputs = True

    lengths: Mapping[str, int]

    @staticmethod
    def of(request: Request) -> PinByName | None:
        return PinByName(request.options.dim) if request.options.dim else None

    def apply(self, state: State) -> Relation | None:
        state.record("size", ", ".join(f"{name} is {length}" for name, length in self.lengths.items()))
        return pin(state, preparation.shapes_for_names(state.model, self.lengths))
