"""About how much memory and work a run takes, for given input shapes, before it is tried."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

import onnx_ir as ir

from onnxfit import limits
from onnxfit.analysis import cost
from onnxfit.graph import dims as symbolic
from onnxfit.graph import nodes, save, values
from onnxfit.graph.dims import Axis, Dim
from onnxfit.runtime.base import Allowance, Shapes

# Beside the operands of its largest node, a run holds skip connections and the kernel's scratch memory.
_HELD_PER_OPERAND_BYTE = 2
_ROOM_FOR_ERROR = 4
# Writing a byte takes about as long as this many multiply-adds.
_WORK_PER_BYTE = 4


@dataclass(frozen=True)
class Footprint:
    """`work` is in multiply-adds."""

    bytes: int
    work: int

    @property
    def allowance(self) -> Allowance:
        seconds = limits.RUN_SECONDS + self.work / limits.SLOWEST_MULTIPLY_ADDS_PER_SECOND
        return Allowance(seconds, limits.RUN_BYTES + _ROOM_FOR_ERROR * self.bytes)


class Estimator:
    def __init__(self, model: ir.Model) -> None:
        members = list(nodes.walk(model.graph))
        self._operands = [{*nodes.present(node), *nodes.results(node)} for node in members]
        self._weights = save.weight_bytes(model)
        self._written = [value for node in members for value in nodes.results(node)]
        self._nominal_bytes = sum(map(values.nominal_bytes, self._written))
        self._element_bytes = {
            value: values.nominal_bytes(value) / max(1, math.prod(values.nominal_shape(value)))
            for value in set().union(*self._operands)
            if values.dims(value) is not None
        }
        self._nominal_work = sum(map(cost.multiply_adds, model.graph))

    def footprint(self, shapes: Shapes) -> Footprint:
        lengths = {Axis(name, axis): length for name, shape in shapes.items() for axis, length in enumerate(shape)}

        @functools.cache
        def length_of(dim: Dim) -> int:
            return dim if isinstance(dim, int) else max(0, symbolic.stand_in(symbolic.substitute(dim, lengths)))

        @functools.cache
        def size_of(value: ir.Value) -> int:
            if (known := values.dims(value)) is None:
                return 0
            return int(self._element_bytes[value] * math.prod(map(length_of, known)))

        operands = (sum(map(size_of, read)) for read in self._operands)
        written = sum(map(size_of, self._written))
        return Footprint(
            bytes=_HELD_PER_OPERAND_BYTE * max(operands, default=0) + self._weights,
            work=self._nominal_work * written // max(1, self._nominal_bytes) + _WORK_PER_BYTE * written,
        )
