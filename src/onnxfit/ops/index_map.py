"""The one description of an op: which axes of its inputs and outputs correspond, and how.

Each axis has a label, and axes with one label run in step, as in Einsum. From that follow the op's output
shapes, its multiply-adds, the axes that it can be split along, and its form in another layout.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import onnx_ir as ir

from onnxfit.graph import dims as symbolic
from onnxfit.graph import nodes, values
from onnxfit.graph.dims import Dim
from onnxfit.ops.misfit import MisfitError
from onnxfit.ops.reach import POINTWISE, Reach

Label: TypeAlias = int | str
Labels: TypeAlias = tuple[Label, ...]


class Combiner(enum.Enum):
    """How results for parts of an axis give the result for all of it."""

    NONE = enum.auto()  # they do not
    SUM = enum.auto()
    MEAN = enum.auto()
    MAX = enum.auto()
    MIN = enum.auto()
    NORM = enum.auto()  # the root of the sum of their squares


class Port(NamedTuple):
    """One axis of one of a node's inputs."""

    input: int
    axis: int


@dataclass(frozen=True)
class AxisMap:
    """One axis of a node's result, followed through the node.

    `inputs` says where each input has it, counted from the end, so that it also holds for one that is broadcast.
    `cut` has the inputs that are not broadcast along it, with the axis counted from the front.
    """

    inputs: Mapping[int, int]
    cut: dict[int, int]
    outputs: Sequence[int]
    reach: Reach


@dataclass(frozen=True)
class IndexMap:
    """`inputs` are by position; one that is left out is a parameter, needed entire.

    An input may have fewer axes than labels. It then has the last ones, and is broadcast along the others, as it
    is along an axis of length 1. A label that only outputs have is one that the op makes.
    """

    inputs: Mapping[int, Labels]
    outputs: Sequence[Labels]
    # Labels that are needed entire for any part of the result.
    whole: Mapping[Label, Combiner] = field(default_factory=dict)
    # Labels that are read through a window.
    reach: Mapping[Label, Reach] = field(default_factory=dict)
    # Labels whose position the op fixes.
    pinned: Collection[Label] = ()
    # An input's label, and the output's label that takes its place.
    becomes: Mapping[Label, Label] = field(default_factory=dict)
    # The lengths that outputs do not take from an input. None is one that is not known.
    lengths: Mapping[Label, Dim | None] = field(default_factory=dict)
    # False where the map tells only which axes correspond, and the outputs' lengths have to come from elsewhere.
    gives_lengths: bool = True
    # Each entry takes as many multiply-adds as the product of its labels' lengths.
    products: Sequence[Labels] = ()
    # The label of the input's channels, for an op that is channels-first by definition.
    channels: Label | None = None
    # The element type of each output. One that is left out is the first input's.
    types: Mapping[int, ir.DataType | None] = field(default_factory=dict)
    # Given the map with its axes moved, the attributes that change, or None if the op cannot be written so.
    respell: Callable[[IndexMap], Mapping[str, object] | None] = lambda _: {}

    def ports(self, node: ir.Node, label: Label) -> list[Port]:
        """The input axes that have the label. Those of length 1 are included."""
        found = []
        for index, labels in self.inputs.items():
            if label in labels and index < len(node.inputs) and node.inputs[index] is not None:
                rank = values.rank(node.inputs[index])
                axis = labels.index(label) - (0 if rank is None else len(labels) - rank)
                if axis >= 0:
                    found.append(Port(index, axis))
        return found

    def along(self, node: ir.Node, axis: int) -> AxisMap | None:
        """Follows an axis of the first output, for a node whose inputs have known dims.

        None if any part of the result needs all of that axis, or another output lacks it.
        """
        label = self.outputs[0][axis]
        if label in self.whole or any(label not in labels for labels in self.outputs):
            return None
        reach = self.reach.get(label, POINTWISE)
        having = {i: labels for i, labels in self.inputs.items() if label in labels and nodes.operand(node, i)}
        ports = self.ports(node, label)
        return AxisMap(
            inputs={index: labels.index(label) - len(labels) for index, labels in having.items()},
            cut={i: own for i, own in ports if values.known_dims(node.inputs[i])[own] != 1 or reach != POINTWISE},
            outputs=[labels.index(label) for labels in self.outputs],
            reach=reach,
        )

    def length(self, node: ir.Node, label: Label) -> Dim | None:
        """On the outputs, or on the inputs if no output has the label."""
        if label in self.lengths:
            return self.lengths[label]
        found = []
        for port in self.ports(node, label):
            known = values.dims(node.inputs[port.input])
            found.append(None if known is None else known[port.axis])
        return common_length(found)


def common_length(lengths: Sequence[Dim | None]) -> Dim | None:
    """What the lengths broadcast to."""
    distinct = {length for length in lengths if length != 1}
    fixed = [length for length in distinct if isinstance(length, int)]
    if len(fixed) > 1:
        raise MisfitError("the shapes do not broadcast")
    if fixed or len(distinct) < 2:
        return next(iter(fixed or distinct), 1)
    known = [length for length in distinct if length is not None]
    return symbolic.broadcast(known) if len(known) == len(distinct) else None


def numbered(rank: int) -> Labels:
    return tuple(range(rank))


def entire(*labels: Label) -> dict[Label, Combiner]:
    return dict.fromkeys(labels, Combiner.NONE)


def axis_attribute(label: Label, name: str = "axis") -> Callable[[IndexMap], Mapping[str, object]]:
    """For an op whose attribute says where the label is in input 0."""
    return lambda moved: {name: moved.inputs[0].index(label)}
