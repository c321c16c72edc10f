"""Finds the nodes that have to stay in float32, and says why."""

from __future__ import annotations

import enum
import math
from collections.abc import Iterator, Mapping

import numpy as np
import onnx_ir as ir

from onnxfit.changes.precision import casts
from onnxfit.graph import nodes, values
from onnxfit.ops import families, parameters, ranks
from onnxfit.targets.half_precision import LARGEST

# Real inputs may give larger numbers than those that were tried.
_HEADROOM = 8
# Many devices flush what is below this to zero.
_SMALLEST = float(np.finfo(np.float16).smallest_normal)
# From here on, adding 1 to a float16 changes nothing.
_LONGEST_SUM = 2048

_SUMS = frozenset({"CumSum", "ReduceSum", "ReduceL1", "ReduceL2", "ReduceSumSquare", "ReduceLogSum", "ReduceLogSumExp"})
_MEANS = frozenset({"ReduceMean", "GlobalAveragePool"})
_PASSES_MASKS = families.MOVING | {"Add", "Cast", "Concat", "Max", "Min", "Mul", "Pad", "Sub", "Trilu", "Where"}
_TAKES_MASKS = frozenset({"Softmax", "Attention", "com.microsoft:MultiHeadAttention", "Shape"})
_BOUNDED = frozenset({"Cos", "Sin", "Sigmoid", "Softmax", "Tanh"})


class Hazard(enum.StrEnum):
    OVERFLOW = "large values"
    UNDERFLOW = "tiny values"
    MASK = "a mask fill"
    EPSILON = "a small epsilon"
    LONG_SUM = "a long sum"
    COUNTING = "positions or lengths"
    SENSITIVE = "a large share of the error"


class Masks(enum.Enum):
    """What becomes of the huge negative numbers that hide positions from a Softmax."""

    CLAMPED = enum.auto()
    KEPT = enum.auto()


def find(graph: ir.Graph, magnitudes: Mapping[str, float], masks: Masks) -> dict[ir.Node, Hazard]:
    """`magnitudes` are the largest that were seen, by the tensor's name."""
    members = list(nodes.walk(graph))
    sizes = _sizes(members, magnitudes)
    masking = _masking(members, sizes)
    unfit: dict[ir.Value, Hazard] = {}
    for value, size in sizes.items():
        if value in masking:
            if masks is Masks.KEPT:
                unfit[value] = Hazard.MASK
        elif not size * (1 if values.is_constant(value) else _HEADROOM) <= LARGEST and not _is_only_a_bound(value):
            unfit[value] = Hazard.OVERFLOW
        elif 0 < size < _SMALLEST:
            unfit[value] = Hazard.UNDERFLOW
    found = dict.fromkeys(_counting(members, sizes), Hazard.COUNTING)
    for node in members:
        if _adds_epsilon(node):
            found[node] = Hazard.EPSILON
            unfit[node.outputs[0]] = Hazard.EPSILON
        elif _is_long_sum(node, sizes):
            found[node] = Hazard.LONG_SUM
    for value, hazard in unfit.items():
        readers = [reader for reader in value.consumers() if nodes.op(reader) not in casts.INDIFFERENT]
        for node in filter(None, (value.producer(), *readers)):
            found.setdefault(node, hazard)
    return found


def _is_single(value: ir.Value) -> bool:
    return values.dtype(value) is ir.DataType.FLOAT


def _sizes(members: list[ir.Node], magnitudes: Mapping[str, float]) -> dict[ir.Value, float]:
    sizes = {}
    for value in dict.fromkeys(value for node in members for value in (*nodes.present(node), *nodes.results(node))):
        if _is_single(value) and (held := values.array(value)) is not None:
            sizes[value] = float(max(held.max(initial=0), -held.min(initial=0)))
        elif values.name(value) in magnitudes:
            sizes[value] = magnitudes[values.name(value)]
    return sizes


def _is_only_a_bound(value: ir.Value) -> bool:
    """A limit that float16 never reaches can be its largest number."""
    return values.is_constant(value) and all(nodes.op(node) == "Clip" and index for node, index in value.uses())


def _masking(members: list[ir.Node], sizes: Mapping[ir.Value, float]) -> set[ir.Value]:
    """Huge constants that go nowhere but into a Softmax, and the tensors on their way there."""
    ends_in_softmax: dict[ir.Value, bool] = {}

    def is_mask(value: ir.Value) -> bool:
        return not value.is_graph_output() and all(
            nodes.op(reader) in _TAKES_MASKS
            or (nodes.op(reader) in _PASSES_MASKS and ends_in_softmax[reader.outputs[0]])
            for reader in value.consumers()
        )

    for node in reversed(members):
        ends_in_softmax.update({value: _is_single(value) and is_mask(value) for value in node.outputs})
    fills = (v for v in sizes if values.is_constant(v) or nodes.source(v, "ConstantOfShape"))
    pending = [value for value in fills if sizes[value] * _HEADROOM > LARGEST and is_mask(value)]
    found = set(pending)
    while pending:
        for reader in pending.pop().consumers():
            if nodes.op(reader) in _PASSES_MASKS and reader.outputs[0] not in found:
                found.add(reader.outputs[0])
                pending.append(reader.outputs[0])
    return found


def _adds_epsilon(node: ir.Node) -> bool:
    """It guards against inputs that no trial may have had."""
    if nodes.op(node) not in ("Add", "Max", "Clip") or not _is_single(node.outputs[0]):
        return False
    return any(0 < number < _SMALLEST for value in nodes.present(node) if (number := values.scalar(value)) is not None)


def _is_long_sum(node: ir.Node, sizes: Mapping[ir.Value, float]) -> bool:
    """Some devices keep the running total in float16."""
    op = nodes.op(node)
    if op not in _SUMS | _MEANS or not _is_single(x := nodes.required(node)):
        return False
    known = values.dims(x)
    axes = values.integers(node.inputs[1]) if op == "CumSum" else parameters.reduced_axes(node)
    if known is None or axes is None or not all(isinstance(known[axis], int) for axis in axes):
        return op in _SUMS
    count = math.prod(values.nominal_shape(x)[axis] for axis in axes)
    return count > _LONGEST_SUM if op in _SUMS else count * sizes.get(node.outputs[0], 0) > LARGEST


def _counting(members: list[ir.Node], sizes: Mapping[ir.Value, float]) -> Iterator[ir.Node]:
    """Arithmetic on whole numbers alone, such as the angles of positions. float16 has no odd number above 2048."""
    counts: set[ir.Value] = set()
    for node in members:
        op = nodes.op(node)
        floats = [value for value in nodes.present(node) if _is_single(value) and not values.is_constant(value)]
        kind = values.dtype(nodes.operand(node, 0))
        is_wide_integer = kind is not None and kind.is_integer() and kind.bitwidth > 8
        is_flag = (
            bool(node.outputs) and sizes.get(node.outputs[0]) == 1 and values.contents(nodes.operand(node, 0)) is None
        )
        starts = op == "Range" or (op == "Cast" and is_wide_integer and not is_flag and not _is_accumulator(node))
        is_layer = op in families.CONVOLUTION | families.POOL
        if starts or (floats and counts.issuperset(floats) and not is_layer):
            yield node
            counts.update(node.outputs if op not in _BOUNDED else ())


def _is_accumulator(cast: ir.Node) -> bool:
    """Pixels that arrive as int32, and the sums of integer layers, are measurements and not counts."""
    x = cast.inputs[0]
    return values.rank(x) == ranks.PICTURE or nodes.source(x, "MatMulInteger", "ConvInteger") is not None
