"""How the numbers in each tensor grow with the dynamic lengths.

A tensor of degree d holds numbers of the order of n^d, for lengths of about n. A sum over a dynamic axis raises the
degree, and a division by that length or by another such sum lowers it again. No trial can vouch for a tensor whose
degree is not 0, since some larger input takes it out of float16's range.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import onnx_ir as ir

from onnxfit.graph import dims as symbolic
from onnxfit.graph import nodes, values
from onnxfit.graph.dims import Dim, Kind
from onnxfit.ops import families, maps
from onnxfit.ops.index_map import Combiner
from onnxfit.targets.half_precision import LARGEST

PRODUCTS = frozenset({"Einsum", "Gemm", "MatMul", "com.microsoft:FusedMatMul"})
BOUNDED = frozenset({"Atan", "Cos", "Erf", "HardSigmoid", "Sigmoid", "Sign", "Sin", "Softmax", "Softsign", "Tanh"})
_SUMS = frozenset({"CumSum", "ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceSum", "ReduceSumSquare"})
MEANS = frozenset({"GlobalAveragePool", "ReduceMean"})
# These leave the type of their running total to the device. The others state float32.
_NORMS = frozenset({"GroupNormalization", "InstanceNormalization", "LpNormalization", "MeanVarianceNormalization"})
_ADDS_UP = _SUMS | MEANS | _NORMS | PRODUCTS | {"DFT", "GlobalLpPool"}
_SQUARES = frozenset({"GlobalLpPool", "ReduceL2", "ReduceSumSquare"})
_FORGETS_SCALE = BOUNDED | {"GRU", "Hardmax", "Log", "LSTM", "ReduceLogSum", "RNN"}


@dataclass
class Growth:
    degrees: dict[ir.Value, float] = field(default_factory=dict)
    # The nodes whose running total grows, whether or not their result does.
    growing_sums: list[ir.Node] = field(default_factory=list)
    # Softmax's weights over a dynamic axis. Those that shrink out of range are the ones that count for little.
    _weights: set[ir.Value] = field(default_factory=set)

    def degree(self, value: ir.Value | None) -> float:
        return 0 if value is None else self.degrees.get(value, 0)

    def leaves_range(self, value: ir.Value) -> bool:
        return not (-1 if value in self._weights else 0) <= self.degree(value) <= 0

    def visit(self, graph: ir.Graph) -> None:
        for node in graph:
            for body in nodes.bodies(node):
                self.degrees.update(dict.fromkeys(_accumulators(node, body), 1))
                self.visit(body)
            degree = self._of_node(node)
            for value in nodes.results(node):
                if (held := values.contents(value)) is not None:
                    self.degrees[value] = max(map(_of_length, held.flat), default=0)
                elif values.dtype(value) is not ir.DataType.BOOL:
                    self.degrees[value] = self._of_bodies(node, value) if nodes.bodies(node) else degree
            if nodes.op(node) == "Softmax" or (degree < 0 and not self._weights.isdisjoint(node.inputs)):
                self._weights.update(node.outputs)

    def _of_bodies(self, node: ir.Node, result: ir.Value) -> float:
        from_end = node.outputs.index(result) - len(node.outputs)
        returned = [body.outputs[from_end] for body in nodes.bodies(node) if len(body.outputs) >= -from_end]
        return max(map(self.degree, (*returned, *node.inputs[1:])), default=0)

    def _of_node(self, node: ir.Node) -> float:
        op = nodes.op(node)
        first = self.degree(nodes.operand(node, 0))
        if op in _ADDS_UP:
            return self._of_sum(node)
        if op == "Softmax":
            return -_of_lengths(whole_lengths(node))
        if op in _FORGETS_SCALE or (op.endswith("Normalization") and op != "BatchNormalization"):
            return 0
        if op in families.MOVING or op in ("Cast", "CastLike", "Pad"):
            return first
        if op in ("Shape", "Size", "NonZero"):
            return 1
        if op == "Clip" and all(map(values.is_constant, (nodes.operand(node, 1), nodes.operand(node, 2)))):
            is_open = any(abs(values.scalar(limit) or 0) > LARGEST for limit in node.inputs[1:])
            return first if is_open else 0
        if op in ("Mul", "Div"):
            return first + self.degree(node.inputs[1]) * (1 if op == "Mul" else -1)
        if (power := _power(node)) is not None:
            return first * power
        kind = values.dtype(node.outputs[0]) if node.outputs else None
        operands = (x for x in nodes.present(node) if values.dtype(x) is kind and values.scalar(x) != 0)
        return max(map(self.degree, operands), default=0)

    def _of_sum(self, node: ir.Node) -> float:
        op = nodes.op(node)
        factors = (node.inputs if op == "Einsum" else node.inputs[:2]) if op in PRODUCTS else node.inputs[:1]
        term = sum(map(self.degree, factors))
        count = _of_lengths(whole_lengths(node))
        total = term * (2 if op in _SQUARES else 1) + count
        if count and total > 0:
            self.growing_sums.append(node)
        if op in _NORMS | _FORGETS_SCALE:
            return 0
        if op in MEANS or op == "ReduceLogSumExp":
            return term
        return total / 2 if op in ("GlobalLpPool", "ReduceL2") else total


def of(graph: ir.Graph) -> Growth:
    found = Growth()
    found.visit(graph)
    return found


def whole_lengths(node: ir.Node) -> list[Dim | None]:
    """The lengths of the axes that the node adds up or normalizes. None is one that is not known."""
    if (described := maps.index_map(node)) is None:
        return [] if nodes.op(node) in PRODUCTS and any(map(values.is_constant, node.inputs[:2])) else [None]
    found = []
    for label, combiner in described.whole.items():
        if combiner is Combiner.SUM or nodes.op(node) not in PRODUCTS:
            shapes = [(values.dims(node.inputs[port.input]), port.axis) for port in described.ports(node, label)]
            lengths = [None if known is None else known[axis] for known, axis in shapes]
            found.append(min(lengths, key=_of_length, default=1))
    return found


def fixed_terms(node: ir.Node) -> int:
    """How many numbers a sum, a mean or a norm adds up in its own type, as far as that is fixed."""
    if nodes.op(node) not in _ADDS_UP - PRODUCTS:
        return 0
    return math.prod(length for length in whole_lengths(node) if isinstance(length, int))


def _of_lengths(lengths: Iterable[Dim | None]) -> float:
    return sum(map(_of_length, lengths))


def _of_length(length: Dim | None) -> float:
    if length is None:
        return 1
    return max((sum(map(_of_atom, term.atoms)) for term in symbolic.terms_of(length)), default=0)


def _of_atom(atom: symbolic.Atom) -> float:
    parts = list(map(_of_length, atom.arguments))
    return max(parts[0] - parts[1], 1) if atom.kind is Kind.FLOOR else max(parts, default=1)


def _power(node: ir.Node) -> float | None:
    if nodes.op(node) == "Pow":
        return values.scalar(node.inputs[1])
    return {"Reciprocal": -1.0, "Sqrt": 0.5}.get(nodes.op(node))


def _accumulators(node: ir.Node, body: ir.Graph) -> list[ir.Value]:
    """The inputs of a loop's body that count its steps, or that each step adds to."""
    if nodes.op(node) not in ("Loop", "Scan"):
        return []
    counter = list(body.inputs[: nodes.op(node) == "Loop"])
    carried = zip(
        body.inputs[len(counter) : len(body.inputs) - nodes.attribute(node, "num_scan_inputs", 0)], body.outputs
    )
    return counter + [before for before, after in carried if before in _summands(after)]


def _summands(total: ir.Value) -> list[ir.Value]:
    """What goes into a sum, through any number of additions."""
    found = list(nodes.upstream([total], lambda node: nodes.op(node) in ("Add", "Identity", "Sub", "Sum")))
    return found if any(nodes.source(value, "Add", "Sub", "Sum") for value in found) else []
