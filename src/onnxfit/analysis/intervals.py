"""Interval analysis: the least and the greatest number that a tensor can hold, whatever the model's inputs are."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from onnxfit.graph import nodes, values
from onnxfit.ops import families, parameters
from onnxfit.rewrite import normalizations

# A mask or a projection is this close to its start. The limit keeps a proof from walking the whole model.
_MAX_DEPTH = 32


@dataclass(frozen=True)
class Interval:
    """Each element lies between `low` and `high`, which may be infinite. A truth value is 0 or 1.

    The one exception is a NaN that comes from a tensor in `nan_from`. Those are results of normalizations,
    which are bounded unless their input is not finite.
    """

    low: float
    high: float
    nan_from: frozenset[ir.Value] = frozenset()

    @staticmethod
    def of_type(kind: ir.DataType) -> Interval:
        """All that an integer type holds."""
        return Interval(int(kind.min), int(kind.max))

    def fits(self, kind: ir.DataType) -> bool:
        return not self.nan_from and int(kind.min) <= self.low and self.high <= int(kind.max)

    @property
    def magnitude(self) -> float:
        return max(-self.low, self.high)

    @property
    def only(self) -> float | None:
        """The number, if every element is the same one."""
        return self.low if self.low == self.high and not self.nan_from else None


_Find: TypeAlias = Callable[[ir.Value | None], Interval | None]
_Rule: TypeAlias = Callable[[ir.Node, _Find], Interval | None]

# No axis is taken to be 2^31 long.
_LENGTH = Interval(0, 2**31 - 1)


class Intervals:
    """Finds intervals on demand, and remembers them. `assumed` states those of some tensors, such as inputs."""

    def __init__(self, assumed: Mapping[ir.Value, Interval] | None = None) -> None:
        self._known: dict[ir.Value, Interval | None] = dict(assumed or {})

    def of(self, value: ir.Value | None, depth: int = 0) -> Interval | None:
        """None if nothing is known, so that it may hold NaN too."""
        if value is None or (depth > _MAX_DEPTH and value not in self._known):
            return None
        if value not in self._known:
            self._known[value] = _in_type(_computed(value, lambda x: self.of(x, depth + 1)), values.dtype(value))
        return self._known[value]

    def fits(self, value: ir.Value, kind: ir.DataType) -> bool:
        found = self.of(value)
        return found is not None and found.fits(kind)


def of_integers(graph: ir.Graph, assumed: Mapping[ir.Value, Interval] | None = None) -> Intervals:
    """Visits the integer tensors in order, so that no proof about one is cut short for its depth."""
    found = Intervals(assumed)
    for node in nodes.walk(graph):
        for value in filter(_is_integer, nodes.results(node)):
            found.of(value)
    return found


def of(value: ir.Value) -> Interval | None:
    return Intervals().of(value)


def only(value: ir.Value) -> float | None:
    """The number, if every element is provably the same one."""
    found = of(value)
    return None if found is None else found.only


def _is_integer(value: ir.Value) -> bool:
    return (kind := values.dtype(value)) is not None and kind.is_integer()


def _in_type(found: Interval | None, kind: ir.DataType | None) -> Interval | None:
    """Floats round, and overflow to infinity. Integers wrap around, after which they can be anything."""
    if kind is ir.DataType.BOOL:
        return Interval(0, 1) if found is None else found
    if kind is not None and kind.is_integer():
        return found if found is not None and found.fits(kind) else Interval.of_type(kind)
    if found is None or kind is None or kind not in families.FLOATS:
        return None
    with np.errstate(over="ignore"):
        low, high = np.array([found.low, found.high], np.float64).astype(kind.numpy()).tolist()
    return Interval(low, high, found.nan_from)


def _computed(value: ir.Value, find: _Find) -> Interval | None:
    if values.is_constant(value):
        held = values.array(value)
        if held is None or not held.size or held.dtype.kind not in "biuf":
            return None
        return _spanning([held.min().item(), held.max().item()], [])
    if (node := value.producer()) is None:
        return None
    if (length := normalizations.normalized_length(node)) is not None:
        return Interval(-math.sqrt(length), math.sqrt(length), frozenset({value}))
    if nodes.op(node) == "TopK" and value.index() == 1:
        return _position(node, default_axis=-1)
    rule = (_INTEGER_RULES if _is_integer(value) else _RULES).get(nodes.op(node))
    return None if rule is None else rule(node, find)


def _spanning(numbers: Sequence[float], sources: Sequence[Interval]) -> Interval | None:
    if any(map(math.isnan, numbers)):
        return None
    return Interval(min(numbers), max(numbers), frozenset().union(*(source.nan_from for source in sources)))


def _all_known(tensors: Sequence[ir.Value | None], find: _Find) -> list[Interval] | None:
    found = []
    for tensor in tensors:
        if (known := find(tensor)) is None:
            return None
        found.append(known)
    return found


def _either(tensors: Sequence[ir.Value | None], find: _Find) -> Interval | None:
    found = _all_known(tensors, find)
    return None if found is None else _spanning([end for part in found for end in (part.low, part.high)], found)


def _combined(function: Callable[[float, float], float], a: Interval | None, b: Interval | None) -> Interval | None:
    """For a function that rises or falls with each operand, so that its extremes are at the corners."""
    if a is None or b is None:
        return None
    return _spanning([function(x, y) for x in (a.low, a.high) for y in (b.low, b.high)], [a, b])


def _binary(function: Callable[[float, float], float]) -> _Rule:
    return lambda node, find: _combined(function, find(node.inputs[0]), find(node.inputs[1]))


def _times(a: Interval | None, b: Interval | None) -> Interval | None:
    is_finite = a is not None and b is not None and math.isfinite(a.magnitude + b.magnitude)
    return _combined(operator.mul, a, b) if is_finite else None


def _quotient(node: ir.Node, find: _Find) -> Interval | None:
    divisor = find(node.inputs[1])
    if divisor is None or divisor.low <= 0 <= divisor.high:
        return None
    return _combined(operator.truediv, find(node.inputs[0]), divisor)


def _comparison(test: Callable[[float, float], bool]) -> _Rule:
    def rule(node: ir.Node, find: _Find) -> Interval | None:
        found = _binary(test)(node, find)
        return None if found is None or found.nan_from else found

    return rule


def _equal(node: ir.Node, find: _Find) -> Interval | None:
    gap = _binary(operator.sub)(node, find)
    if gap is None or gap.nan_from:
        return None
    return Interval(gap.only == 0, gap.low <= 0 <= gap.high)


def _where(node: ir.Node, find: _Find) -> Interval | None:
    condition = find(node.inputs[0])
    if condition is not None and condition.only is not None:
        return find(node.inputs[1 if condition.only else 2])
    return _either(node.inputs[1:], find)


def _cast(node: ir.Node, find: _Find) -> Interval | None:
    if (x := find(node.inputs[0])) is None:
        return None
    kind = values.dtype(node.outputs[0])
    if kind is ir.DataType.BOOL:
        return Interval(not x.low <= 0 <= x.high, x.only != 0)
    return x if kind in families.FLOATS or values.dtype(node.inputs[0]) not in families.FLOATS else None


def _counting(node: ir.Node, find: _Find) -> Interval | None:
    step = find(node.inputs[2])
    ends = _either(node.inputs[:2], find)
    start = find(node.inputs[0])
    if step is None or step.low <= 0 or ends is None or start is None:
        return ends
    return Interval(start.low, ends.high, ends.nan_from)


def _wave(node: ir.Node, find: _Find) -> Interval | None:
    angle = find(node.inputs[0])
    return None if angle is None or math.isinf(angle.magnitude) else Interval(-1, 1, angle.nan_from)


def _with_bias(found: Interval | None, bias: ir.Value | None, find: _Find) -> Interval | None:
    return found if bias is None else _combined(operator.add, found, find(bias))


def _product(node: ir.Node, find: _Find) -> Interval | None:
    known = values.dims(node.inputs[0])
    is_plain = nodes.attribute(node, "alpha", 1) == nodes.attribute(node, "beta", 1) == 1
    if not known or not is_plain or not isinstance(terms := known[0 if nodes.attribute(node, "transA") else -1], int):
        return None
    if (x := find(node.inputs[0])) is None:  # before the weights are read
        return None
    total = _times(_times(x, find(node.inputs[1])), Interval(-terms, terms))
    return _with_bias(total, nodes.operand(node, 2), find)


def _normalization(node: ir.Node, find: _Find) -> Interval | None:
    """No element of a row is further from 0 than the root of the row's sum of squares."""
    known = values.dims(node.inputs[0])
    if known is None or len(nodes.results(node)) > 1 or nodes.attribute(node, "epsilon", 1) <= 0:
        return None
    row = known[nodes.attribute(node, "axis", -1) :]
    lengths = [length for length in row if isinstance(length, int)]
    if len(lengths) < len(row):
        return None
    reach = math.sqrt(math.prod(lengths))
    scaled = _times(Interval(-reach, reach, frozenset({node.outputs[0]})), find(node.inputs[1]))
    return _with_bias(scaled, nodes.operand(node, 2), find)


def _position(node: ir.Node, default_axis: int) -> Interval:
    known = values.dims(node.inputs[0])
    length = known[nodes.attribute(node, "axis", default_axis)] if known else None
    return Interval(0, length - 1) if isinstance(length, int) and length else _LENGTH


def _no_larger_than(index: int) -> _Rule:
    return lambda node, find: (x := find(node.inputs[index])) and Interval(-x.magnitude, x.magnitude)


def _folded(function: Callable[[float, float], float]) -> _Rule:
    return lambda node, find: functools.reduce(functools.partial(_combined, function), map(find, node.inputs))


def _clip(node: ir.Node, find: _Find) -> Interval | None:
    found = find(node.inputs[0])
    for function, limit in zip((max, min), node.inputs[1:]):
        found = found if limit is None else _combined(function, found, find(limit))
    return found


def _sum(node: ir.Node, find: _Find) -> Interval | None:
    x = nodes.required(node)
    if (shape := values.static_shape(x)) is None and nodes.op(node) == "ReduceSum" and values.rank(x) != 1:
        return None
    return _times(find(x), _LENGTH if shape is None else Interval(0, math.prod(shape)))


_RULES: dict[str, _Rule] = {
    **dict.fromkeys(families.MOVING, lambda node, find: find(node.inputs[0])),
    **dict.fromkeys(("Cos", "Sin"), _wave),
    **dict.fromkeys(("Gemm", "MatMul"), _product),
    **dict.fromkeys(("LayerNormalization", "RMSNormalization"), _normalization),
    "Add": _binary(operator.add),
    "And": _binary(min),
    "Cast": _cast,
    "Concat": lambda node, find: _either(node.inputs, find),
    "ConstantOfShape": lambda node, _: _spanning([parameters.fill_element(node).item()], []),
    "Div": _quotient,
    "Equal": _equal,
    "Greater": _comparison(operator.gt),
    "GreaterOrEqual": _comparison(operator.ge),
    "Less": _comparison(operator.lt),
    "LessOrEqual": _comparison(operator.le),
    "Mul": lambda node, find: _times(find(node.inputs[0]), find(node.inputs[1])),
    "Neg": lambda node, find: _combined(operator.sub, Interval(0, 0), find(node.inputs[0])),
    "Not": lambda node, find: _combined(operator.sub, Interval(1, 1), find(node.inputs[0])),
    "Or": _binary(max),
    "Range": _counting,
    "Sub": _binary(operator.sub),
    "Where": _where,
}
# Where there is no NaN to lose on the way, more ops are simple.
_INTEGER_RULES: dict[str, _Rule] = {
    **_RULES,
    **dict.fromkeys(("ReduceMax", "ReduceMin"), _RULES["Identity"]),
    **dict.fromkeys(("NonMaxSuppression", "NonZero", "Shape"), lambda *_: _LENGTH),
    **dict.fromkeys(families.ARG_REDUCE, lambda node, _: _position(node, default_axis=0)),
    **dict.fromkeys(("Abs", "Div"), _no_larger_than(0)),
    **dict.fromkeys(("CumSum", "ReduceSum"), _sum),
    "Clip": _clip,
    "Max": _folded(max),
    "Min": _folded(min),
    "Mod": _no_larger_than(1),
}
