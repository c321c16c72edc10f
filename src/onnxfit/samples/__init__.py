"""The user's data, as a set of samples that is read one at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from onnxfit.camera.adapters import Adapter, recorded
from onnxfit.errors import UsageError
from onnxfit.relations import Relation
from onnxfit.runtime.base import Feeds
from onnxfit.samples import fitting
from onnxfit.samples.photos import Frames
from onnxfit.samples.reading import Data


@dataclass(frozen=True)
class Samples:
    """Feeds for one model. Each is read when it is asked for, so it can be iterated any number of times.

    `batched` are the inputs along whose dynamic first axis the samples were cut apart.
    """

    count: int
    read: Callable[[int], Feeds]
    batched: frozenset[str] = frozenset()

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Feeds:
        return self.read(range(self.count)[index])

    def __iter__(self) -> Iterator[Feeds]:
        return map(self.read, range(self.count))

    def subset(self, indices: Sequence[int]) -> Samples:
        return replace(self, count=len(indices), read=lambda index: self.read(indices[index]))

    def only(self, names: Iterable[str]) -> Samples:
        kept = frozenset(names)
        return replace(self, read=lambda index: {name: x for name, x in self.read(index).items() if name in kept})

    def largest(self) -> Feeds:
        return max(self, key=lambda feeds: sum(array.nbytes for array in feeds.values()))

    def batch_of_two(self) -> Feeds | None:
        """For a model with a dynamic batch, where one sample at a time would hide a mix-up."""
        if not self.batched or self.count < 2:
            return None
        first, second = self[0], self[1]
        return {name: np.concatenate([x, second[name]]) if name in self.batched else x for name, x in first.items()}

    def carried(self, relation: Relation) -> Samples | None:
        """The samples for a changed model. None if they cannot be converted."""
        if relation.new_feeds(self[0]) is None:
            return None
        return Samples(self.count, lambda index: relation.new_feeds(self[index]) or {})


def for_model(data: Data, model: ir.Model) -> Samples:
    """Raises UsageError if the first sample does not fit the model. A later one does so when it is read."""
    adapters = () if data.entries else recorded(model.metadata_props)  # only photos need them
    return for_inputs(data, fitting.inputs_of(model), adapters)


def for_inputs(data: Data, inputs: Mapping[str, fitting.Input], adapters: Sequence[Adapter] = ()) -> Samples:
    if not data.entries:
        frames = Frames.of(inputs, adapters)
        samples = Samples(len(data.files), lambda index: frames.read(data.files[index]))
    elif len(data.entries) > 1:
        samples = Samples(len(data.entries), lambda index: fitting.fitted(data.entries[index], inputs))
    else:
        (first,) = data.entries
        stack = fitting.stack_of(first, inputs)
        samples = Samples(stack.count, lambda index: fitting.fitted(first, inputs, stack.rows(index)), stack.batched)
    samples.read(0)
    return samples


def for_changed_model(data: Data, old: ir.Model, new: ir.Model, relation: Relation) -> Samples:
    """The data may have the form of either model."""
    try:
        return for_model(data, new)
    except UsageError:
        if not relation.changes_inputs or (found := if_fitting(data, old)) is None:
            raise
        if (carried := found.carried(relation)) is None:
            raise
        return carried


def if_fitting(data: Data, model: ir.Model) -> Samples | None:
    try:
        return for_model(data, model)
    except UsageError:
        return None
