"""The facts that the rule for a node is given, and the plan that it returns."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Collection, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from onnxfit.graph import nodes, values
from onnxfit.graph.dims import Dim
from onnxfit.graph.tensors import Array
from onnxfit.ops import families
from onnxfit.ops.index_map import AxisMap
from onnxfit.rewrite.optimizer import Context
from onnxfit.shapes import axes, rules
from onnxfit.streaming import lengths
from onnxfit.streaming.lengths import Length
from onnxfit.streaming.signals import CannotStreamError, Read, Reads, Signal
from onnxfit.streaming.writing import Writer

Inputs: TypeAlias = list[ir.Value | None]
Write: TypeAlias = Callable[[Writer, Inputs], Sequence[ir.Value]]

# Of finite inputs, these give finite results.
_KEEP_FINITE = families.MOVING | families.CONVOLUTION | families.RESIZE | families.QDQ | {
    *("Abs", "Add", "BatchNormalization", "Clip", "Concat", "ConvTranspose", "Cos", "Elu", "Erf", "Gelu", "Gemm"),
    *("HardSigmoid", "HardSwish", "LeakyRelu", "MatMul", "Max", "Min", "Mul", "Neg", "PRelu", "Pad", "Relu"),
    *("Sigmoid", "Sin", "Sub", "Sum", "Tanh", "Cast"),
}  # fmt: skip


@dataclass(frozen=True)
class NodePlan:
    """How one node is streamed. `write` gets its inputs, with what `reads` asks for in place of the streamed ones.

    `signals` are those of its outputs, as far as it gives them. `restated` are the positions of inputs that hold
    lengths of the whole signal, and that `write` does without.
    """

    signals: Sequence[Signal]
    reads: Reads
    write: Write
    restated: Collection[int] = ()


class UnalignedError(CannotStreamError):
    """Two inputs of a node have to be equally long, and are not."""

    def __init__(self, node: ir.Node, first: Signal, second: Signal) -> None:
        super().__init__(node, "joins signals of different lengths")
        self.signals = (first, second)


@dataclass
class Facts:
    """What the nodes so far have shown. `unsettled` are the streamed inputs whose length is still a guess.

    With `may_lead`, a tensor may get a negative delay.
    """

    context: Context
    unsettled: frozenset[str] = frozenset()
    may_lead: bool = False
    signals: MutableMapping[ir.Value, Signal] = field(default_factory=dict)
    # The inputs that are not streamed, and what is computed from them.
    given: set[ir.Value] = field(default_factory=set)
    # The tensors that are computed from the length of the whole signal.
    sized: set[ir.Value] = field(default_factory=set)
    # Those that are computed from a shape, but hold only its fixed lengths.
    settled: dict[ir.Value, Array] = field(default_factory=dict)
    # Pairs of lengths that are equal in any run of the original.
    demands: set[tuple[Length, Length]] = field(default_factory=set)
    # The fewest frames that the original takes in a tensor of each length, where that is more than one.
    needs: set[tuple[Length, int]] = field(default_factory=set)
    _lengths: dict[Dim, Length] = field(default_factory=dict)
    _dims: dict[Length, Dim] = field(default_factory=dict)

    def add(self, value: ir.Value, signal: Signal) -> None:
        """Signals of one length get one symbol for it, so that inference sees through the Reshapes after them."""
        known = list(values.known_dims(value))
        self._lengths.setdefault(known[signal.axis], signal.length)
        known[signal.axis] = self._dims.setdefault(signal.length, known[signal.axis])
        values.record(value, tuple(known))
        self.signals[value] = signal

    def without_lead(self, node: ir.Node) -> Facts:
        """For a node that has to be given every frame of its inputs, and to give every frame of its results."""
        held = {value: self.signals[value] for value in nodes.present(node) if value in self.signals}
        waiting = {value: replace(signal, delay=max(signal.delay, 0)) for value, signal in held.items()}
        return replace(self, may_lead=False, signals=ChainMap(waiting, self.signals))

    def streamed(self, node: ir.Node) -> dict[int, Signal]:
        return {index: self.signals[v] for index, v in enumerate(node.inputs) if v is not None and v in self.signals}

    def length(self, node: ir.Node, dim: Dim | None) -> Length:
        if dim is None or (found := lengths.evaluated(dim, self._lengths)) is None:
            raise CannotStreamError(node, "has a length that does not follow from the signal's in a simple way")
        return found

    def listed(self, node: ir.Node, index: int) -> list[Length]:
        """The elements of an operand that lists lengths."""
        return [self.length(node, dim) for dim in rules.shape_operand(nodes.operand(node, index)) or [None]]

    def along(self, node: ir.Node) -> AxisMap | None:
        """The axis of the node on which all its streamed inputs have their frames."""
        held = {i: s.axis - len(values.known_dims(node.inputs[i])) for i, s in self.streamed(node).items()}
        return next((along for along in axes.axis_maps(node).values() if held.items() <= along.inputs.items()), None)

    def joined(self, node: ir.Node) -> Signal:
        """What the streamed inputs have in common, once they are all as late as the latest."""
        first, *others = self.streamed(node).values()
        for other in others:
            length = first.length
            if other.length != length:
                gap = length.combined(other.length, np.subtract)
                is_guess = any(s.origins and s.origins <= self.unsettled for s in (first, other))
                if gap.growth or 0 not in gap.offsets or is_guess:
                    raise UnalignedError(node, first, other)
                self.demands.add((length, other.length))
                length = length.combined(other.length, np.minimum)
            first = Signal(
                first.axis,
                length,
                max(first.delay, other.delay),
                first.origins | other.origins,
                is_steady=first.is_steady and other.is_steady,
            )
        return replace(first, padding=None)

    def stays_finite(self, node: ir.Node, reads: Reads) -> bool:
        """Whether the garbage in the node's results is finite."""
        divides_safely = nodes.op(node) == "Div" and values.is_constant(node.inputs[1])
        return (nodes.op(node) in _KEEP_FINITE or divides_safely) and all(map(self._is_finite, reads.values()))

    def _is_finite(self, read: Read) -> bool:
        signal = self.signals[read.value]
        if read.border != 0:
            return signal.is_finite and not (isinstance(read.border, float) and np.isinf(read.border))
        return signal.is_finite or (read.after > 0 and (read.before > 0 or signal.delay <= 0))


def dynamic_axes(value: ir.Value) -> list[int]:
    return [axis for axis, dim in enumerate(values.dims(value) or ()) if not isinstance(dim, int)]


def copied(node: ir.Node) -> Write:
    return lambda writer, inputs: writer.editor.copy(node, inputs).outputs


def first(inputs: Inputs) -> ir.Value:
    assert inputs[0] is not None
    return inputs[0]
