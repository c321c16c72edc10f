"""Gives the model another batch size, or a dynamic one."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from onnxfit.changes.refusals import explained
from onnxfit.graph import values
from onnxfit.pipeline.request import Request
from onnxfit.pipeline.steps.base import State, Step
from onnxfit.pipeline.steps.pin import Pinned, declared_shapes
from onnxfit.relations import Relation, Run
from onnxfit.rewrite.editor import Editor
from onnxfit.runtime.base import Feeds, Outputs, RunError


@dataclass(frozen=True)
class Batched(Relation):
    """Each sample gets what it got alone. The old model takes `exported` samples, and is fed copies of one.

    `inputs` and `outputs` give the batch's axis, for those that have it. The new batch is `size`, or dynamic if None.
    """

    kind = "batch"

    exported: int
    inputs: Mapping[str, int]
    outputs: Mapping[str, int]
    size: int | None

    @property
    def changes_inputs(self) -> bool:
        return True

    @property
    def is_one_to_one(self) -> bool:
        return False

    def prepare_original(self, editor: Editor) -> Relation:
        """The user may compare with another export than the one that was changed."""
        for value in editor.model.graph.inputs:
            axis = self.inputs.get(values.name(value))
            if axis is not None and axis < (values.rank(value) or 0):
                length = values.known_dims(value)[axis]
                return replace(self, exported=length) if isinstance(length, int) and length else self
        return self

    def expected(self, run_old: Run, feeds: Feeds) -> Outputs:
        counts = {feeds[name].shape[axis] for name, axis in self.inputs.items()}
        if len(counts) != 1 or 0 in counts:
            raise RunError("the original takes no empty batch, and no inputs with different ones")
        results = [run_old(self._with_samples(feeds, [index] * self.exported)) for index in range(counts.pop())]
        return {name: self._joined(name, [result[name] for result in results]) for name in results[0]}

    def new_feeds(self, sample: Feeds) -> Feeds | None:
        return sample if self.size is None else self._with_samples(sample, list(range(self.size)))

    def _with_samples(self, feeds: Feeds, indices: list[int]) -> Feeds:
        return {**feeds, **{name: feeds[name].take(indices, axis, mode="wrap") for name, axis in self.inputs.items()}}

    def _joined(self, name: str, parts: list[Any]) -> Any:
        if (axis := self.outputs.get(name)) is None:
            return parts[0]
        if not parts[0].ndim:
            return np.stack(parts)
        try:
            return np.concatenate([np.split(part, self.exported, axis)[0] for part in parts], axis)
        except ValueError as error:
            raise RunError(f"the original's output '{name}' has another shape for each sample") from error


@dataclass(frozen=True)
class Batch(Step):
    may_change_inputs = True

    size: int | str

    @staticmethod
    def of(request: Request) -> Batch | None:
        return None if request.options.batch is None else Batch(request.options.batch)

    def apply(self, state: State) -> Relation | None:
        from onnxfit.changes import batch

        before = declared_shapes(state.model)
        state.found.has_pins |= not isinstance(batch.first_length(state.model), int)
        with explained(f"--batch {self.size}"):
            axes = batch.change(state.plain_context(), self.size, state.found.notes)
        if axes is not None:
            state.record("batch", f"from {axes.exported} to {self.size}")
            return Batched(axes.exported, axes.inputs, axes.outputs, self.size if isinstance(self.size, int) else None)
        if (pinned := Pinned.since(before, state.model)) is not None:
            state.record("batch", f"the dynamic batch is now {self.size}")
        return pinned
