"""Renames inputs and outputs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TypeVar

from onnxfit.camera import adapters
from onnxfit.errors import UsageError, unknown_name
from onnxfit.graph import nodes, values
from onnxfit.pipeline.request import Request
from onnxfit.pipeline.steps.base import State, Step
from onnxfit.relations import Relation
from onnxfit.rewrite.editor import Editor
from onnxfit.runtime.base import Feeds, Outputs, Shapes

_T = TypeVar("_T")


@dataclass(frozen=True)
class Renamed(Relation):
    """`names` gives the new name for each old one."""

    kind = "rename"

    names: Mapping[str, str]

    @property
    def changes_inputs(self) -> bool:
        return True

    @property
    def is_one_to_one(self) -> bool:
        return False

    @property
    def keeps_every_node(self) -> bool:
        return True

    def old_name(self, name: str) -> str:
        return next((old for old, new in self.names.items() if new == name), name)

    def old_feeds(self, feeds: Feeds) -> Feeds:
        return {self.old_name(name): array for name, array in feeds.items()}

    def new_outputs(self, old: Outputs) -> Outputs:
        return self._renamed(old)

    def new_feeds(self, sample: Feeds) -> Feeds:
        return self._renamed(sample)

    def new_shapes(self, shapes: Shapes) -> Shapes:
        return self._renamed(shapes)

    def _renamed(self, by_name: Mapping[str, _T]) -> dict[str, _T]:
        return {self.names.get(name, name): item for name, item in by_name.items()}


@dataclass(frozen=True)
class Rename(Step):
    may_change_inputs = True

    names: Mapping[str, str]

    @staticmethod
    def of(request: Request) -> Rename | None:
        return Rename(request.options.rename) if request.options.rename else None

    def apply(self, state: State) -> Relation | None:
        model = state.model
        ends = {values.name(value): value for value in (*model.graph.inputs, *model.graph.outputs)}
        for name in self.names:
            if name not in ends:
                raise unknown_name("input or output", name, ends)
        after = [self.names.get(name, name) for name in ends]
        if (twice := next((name for name in after if after.count(name) > 1), None)) is not None:
            raise UsageError(f"after --rename, two inputs or outputs would be named '{twice}'")
        if not (names := {old: new for old, new in self.names.items() if old != new}):
            return None
        editor = Editor(model)
        for graph in nodes.graphs(model.graph):  # an inner tensor gives way, and two names may be swapped
            for value in (*graph.inputs, *graph.initializers.values(), *(v for n in graph for v in n.outputs)):
                if value.name in names.values():
                    editor.rename(value, editor.names.fresh(f"{value.name}_before"))
        for old, new in names.items():
            editor.rename(ends[old], new)
        if adapted := adapters.recorded(model.metadata_props):
            editor.tag(model, adapters.metadata([replace(a, name=names.get(a.name, a.name)) for a in adapted]))
        editor.finish()
        state.record("names", ", ".join(f"'{old}' is now '{new}'" for old, new in names.items()))
        return Renamed(names)
