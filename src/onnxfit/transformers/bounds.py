"""The least and the greatest number that a tensor can hold, whatever the model's inputs are."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from onnxfit.graph import nodes, values
from onnxfit.ops import families
from onnxfit.transformers import norms

# A mask or a projection is this close to its start. The limit keeps a proof from walking the whole model.
_MAX_DEPTH = 32


@dataclass(frozen=True)
class Bounds:
    """Each element lies between `low` and `high`, which may be infinite. A truth value is 0 or 1.

    The one exception is a NaN that comes from a tensor in `nan_from`. Those are results of normalizations,
    which are bounded unless their input is not finite.
    """

    low: float
    high: float
    nan_from: frozenset[ir.Value] = frozenset()

    @property
    def magnitude(self) -> float:
        return max(-self.low, self.high)

    @property
    def only(self) -> float | None:
        """The number, if every element is the same one."""
        return self.low if self.low == self.high and not self.nan_from else None


_Find: TypeAlias = Callable[[ir.Value | None], Bounds | None]


def of(value: ir.Value) -> Bounds | None:
    """None if nothing is known, so that it may hold NaN too."""
    known: dict[ir.Value, Bounds | None] = {}

    def find(tensor: ir.Value | None, depth: int) -> Bounds | None:
        if tensor is None or depth > _MAX_DEPTH:
            return None
        if tensor not in known:
            known[tensor] = _in_type(_computed(tensor, lambda operand: find(operand, depth + 1)), values.dtype(tensor))
        return known[tensor]

    return find(value, 0)


def only(value: ir.Value) -> float | None:
    """The number, if every element is provably the same one."""
    found = of(value)
    return None if found is None else found.only


def _in_type(found: Bounds | None, kind: ir.DataType | None) -> Bounds | None:
    """Floats round, and overflow to infinity. Integers wrap around, after which they can be anything."""
    if kind is ir.DataType.BOOL:
        return Bounds(0, 1) if found is None else found
    if kind is not None and kind.is_integer():
        fits = found is not None and not found.nan_from and kind.min <= found.low and found.high <= kind.max
        return found if fits else Bounds(int(kind.min), int(kind.max))
    if found is None or kind is None or kind not in families.FLOATS:
        return None
    with np.errstate(over="ignore"):
        low, high = np.array([found.low, found.high], np.float64).astype(kind.numpy()).tolist()
    return Bounds(low, high, found.nan_from)


def _computed(value: ir.Value, find: _Find) -> Bounds | None:
    if values.is_constant(value):
        held = values.array(value)
        if held is None or not held.size or held.dtype.kind not in "biuf":
            return None
        return _spanning([held.min().item(), held.max().item()], [])
    if (node := value.producer()) is None:
        return None
    if (length := norms.normalized_length(node)) is not None:
        return Bounds(-math.sqrt(length), math.sqrt(length), frozenset({value}))
    rule = _RULES.get(nodes.op(node))
    return None if rule is None else rule(node, find)


def _spanning(numbers: Sequence[float], sources: Sequence[Bounds]) -> Bounds | None:
    if any(map(math.isnan, numbers)):
        return None
    return Bounds(min(numbers), max(numbers), frozenset().union(*(source.nan_from for source in sources)))


def _all_known(tensors: Sequence[ir.Value | None], find: _Find) -> list[Bounds] | None:
    found = []
    for tensor in tensors:
        if (known := find(tensor)) is None:
            return None
        found.append(known)
    return found


def _either(tensors: Sequence[ir.Value | None], find: _Find) -> Bounds | None:
    found = _all_known(tensors, find)
    return None if found is None else _spanning([end for part in found for end in (part.low, part.high)], found)


def _combined(function: Callable[[float, float], float], a: Bounds | None, b: Bounds | None) -> Bounds | None:
    """For a function that rises or falls with each operand, so that its extremes are at the corners."""
    if a is None or b is None:
        return None
    return _spanning([function(x, y) for x in (a.low, a.high) for y in (b.low, b.high)], [a, b])


def _binary(function: Callable[[float, float], float]) -> Callable[[ir.Node, _Find], Bounds | None]:
    return lambda node, find: _combined(function, find(node.inputs[0]), find(node.inputs[1]))


def _times(a: Bounds | None, b: Bounds | None) -> Bounds | None:
    is_finite = a is not None and b is not None and math.isfinite(a.magnitude + b.magnitude)
    return _combined(operator.mul, a, b) if is_finite else None


def _quotient(node: ir.Node, find: _Find) -> Bounds | None:
    divisor = find(node.inputs[1])
    if divisor is None or divisor.low <= 0 <= divisor.high or values.dtype(node.outputs[0]) not in families.FLOATS:
        return None
    return _combined(operator.truediv, find(node.inputs[0]), divisor)


def _comparison(test: Callable[[float, float], bool]) -> Callable[[ir.Node, _Find], Bounds | None]:
    def rule(node: ir.Node, find: _Find) -> Bounds | None:
        found = _binary(test)(node, find)
        return None if found is None or found.nan_from else found

    return rule


def _equal(node: ir.Node, find: _Find) -> Bounds | None:
    gap = _binary(operator.sub)(node, find)
    if gap is None or gap.nan_from:
        return None
    return Bounds(gap.only == 0, gap.low <= 0 <= gap.high)


def _where(node: ir.Node, find: _Find) -> Bounds | None:
    condition = find(node.inputs[0])
    if condition is not None and condition.only is not None:
        return find(node.inputs[1 if condition.only else 2])
    return _either(node.inputs[1:], find)


def _cast(node: ir.Node, find: _Find) -> Bounds | None:
    if (x := find(node.inputs[0])) is None:
        return None
    kind = values.dtype(node.outputs[0])
    if kind is ir.DataType.BOOL:
        return Bounds(not x.low <= 0 <= x.high, x.only != 0)
    return x if kind in families.FLOATS or values.dtype(node.inputs[0]) not in families.FLOATS else None


def _counting(node: ir.Node, find: _Find) -> Bounds | None:
    step = find(node.inputs[2])
    ends = _either(node.inputs[:2], find)
    start = find(node.inputs[0])
    if step is None or step.low <= 0 or ends is None or start is None:
        return None
    return Bounds(start.low, ends.high, ends.nan_from)


def _fill(node: ir.Node, _: _Find) -> Bounds | None:
    given = nodes.attribute(node, "value")
    return _spanning([0 if given is None else given.numpy().item()], [])


def _wave(node: ir.Node, find: _Find) -> Bounds | None:
    angle = find(node.inputs[0])
    return None if angle is None or math.isinf(angle.magnitude) else Bounds(-1, 1, angle.nan_from)


def _with_bias(found: Bounds | None, bias: ir.Value | None, find: _Find) -> Bounds | None:
    return found if bias is None else _combined(operator.add, found, find(bias))


def _product(node: ir.Node, find: _Find) -> Bounds | None:
    known = values.dims(node.inputs[0])
    is_plain = nodes.attribute(node, "alpha", 1) == nodes.attribute(node, "beta", 1) == 1
    if not known or not is_plain or not isinstance(terms := known[0 if nodes.attribute(node, "transA") else -1], int):
        return None
    if (x := find(node.inputs[0])) is None:  # before the weights are read
        return None
    total = _times(_times(x, find(node.inputs[1])), Bounds(-terms, terms))
    return _with_bias(total, nodes.operand(node, 2), find)


def _normalization(node: ir.Node, find: _Find) -> Bounds | None:
    """No element of a row is further from 0 than the root of the row's sum of squares."""
    known = values.dims(node.inputs[0])
    if known is None or len(nodes.results(node)) > 1 or nodes.attribute(node, "epsilon", 1) <= 0:
        return None
    row = known[nodes.attribute(node, "axis", -1) :]
    lengths = [length for length in row if isinstance(length, int)]
    if len(lengths) < len(row):
        return None
    reach = math.sqrt(math.prod(lengths))
    scaled = _times(Bounds(-reach, reach, frozenset({node.outputs[0]})), find(node.inputs[1]))
    return _with_bias(scaled, nodes.operand(node, 2), find)


_MOVES = families.RESHAPING | {"Expand", "Gather", "GatherND", "Identity", "Slice", "Split", "Tile", "Transpose"}
_RULES: dict[str, Callable[[ir.Node, _Find], Bounds | None]] = {
    **dict.fromkeys(_MOVES, lambda node, find: find(node.inputs[0])),
    **dict.fromkeys(("Cos", "Sin"), _wave),
    **dict.fromkeys(("Gemm", "MatMul"), _product),
    **dict.fromkeys(("LayerNormalization", "RMSNormalization"), _normalization),
    "Add": _binary(operator.add),
    "And": _binary(min),
    "Cast": _cast,
    "Concat": lambda node, find: _either(node.inputs, find),
    "ConstantOfShape": _fill,
    "Div": _quotient,
    "Equal": _equal,
    "Greater": _comparison(operator.gt),
    "GreaterOrEqual": _comparison(operator.ge),
    "Less": _comparison(operator.lt),
    "LessOrEqual": _comparison(operator.le),
    "Mul": lambda node, find: _times(find(node.inputs[0]), find(node.inputs[1])),
    "Neg": lambda node, find: _combined(operator.sub, Bounds(0, 0), find(node.inputs[0])),
    "Not": lambda node, find: _combined(operator.sub, Bounds(1, 1), find(node.inputs[0])),
    "Or": _binary(max),
    "Range": _counting,
    "Sub": _binary(operator.sub),
    "Where": _where,
}
