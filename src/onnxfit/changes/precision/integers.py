"""From int64 to int32, for the many devices that have no 64-bit arithmetic."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxfit.changes import schemas
from onnxfit.changes.precision import casts
from onnxfit.changes.precision.casts import Form, Types
from onnxfit.graph import nodes, normalize, values
from onnxfit.ops import families
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.optimizer import Context, Declined, Optimizer, Selection, Stage

_TYPES = Types(ir.DataType.INT64, ir.DataType.INT32)
_MOVES = families.RESHAPING | {"Expand", "Identity", "Slice", "Split", "Tile", "Transpose", "ReduceMax", "ReduceMin"}
_LOOKS_UP = frozenset({"Gather", "GatherElements"})
_INDEXES = _LOOKS_UP | {"ScatterElements"}
_CHOOSES = frozenset({"Concat", "Max", "Min", "Where"})
_ARITHMETIC: dict[str, Callable[[int, int], int]] = {"Add": operator.add, "Sub": operator.sub, "Mul": operator.mul}
# Runtimes have these for int32.
_OPS = _MOVES | _INDEXES | _CHOOSES | families.COMPARISON | _ARITHMETIC.keys()
_OPS |= {"Abs", "Cast", "Clip", "ConstantOfShape", "CumSum", "Div", "Mod", "Neg", "Range", "ReduceSum"}


class Range(NamedTuple):
    low: int
    high: int

    @staticmethod
    def of_type(kind: ir.DataType) -> Range:
        if kind is ir.DataType.BOOL:
            return Range(0, 1)
        limits = np.iinfo(kind.numpy())
        return Range(int(limits.min), int(limits.max))

    def within(self, other: Range) -> bool:
        return other.low <= self.low and self.high <= other.high


_INT32 = Range.of_type(ir.DataType.INT32)
_INT64 = Range.of_type(ir.DataType.INT64)
_LENGTH = Range(0, _INT32.high)


class NarrowIntegers(Optimizer):
    """Computes in int32 where an int64 tensor provably fits, given that no axis is 2^31 long."""

    name = "int32"
    stage = Stage.LOWERING
    default = False

    def select(self, graph: ir.Graph, context: Context) -> Iterator[Selection | Declined]:
        known = ranges(graph)
        forms = {}
        for node in nodes.walk(graph):
            if (form := _form(node, known)) is not None:
                forms[node] = form
            elif nodes.op(node) in _OPS - {"Cast"} and _is_on_data(node):
                yield Declined(node, "its range is not proven; --input-type int32 states that of the inputs")
        chosen = casts.choose(graph, _TYPES, forms)

        def apply(editor: Editor) -> None:
            casts.apply(editor, _TYPES, chosen, lambda constant: constant)

        if any(nodes.op(node) != "Cast" for node in chosen):
            yield Selection(tuple(chosen), apply)


def _is_on_data(node: ir.Node) -> bool:
    """Arithmetic on shapes ends in int64 whatever is done, and a runtime does it on the host."""
    wide = [value for value in (*node.inputs[:1], *node.outputs) if values.dtype(value) is _TYPES.wide]
    return any(values.contents(value) is None for value in wide) and values.contents(node.outputs[0]) is None


def _form(node: ir.Node, known: Mapping[ir.Value, Range]) -> Form | None:
    op = nodes.op(node)
    if op not in _OPS or (schema := normalize.schema(op, nodes.opset(node))) is None:
        return None
    ports = [p for p in schemas.ports(node, schema) if values.dtype(p.value) is _TYPES.wide and p.takes(_TYPES.narrow)]
    if op == "Cast":
        ports = [port for port in ports if port.is_output]
    # The original fails on an index that is out of range, so any that it takes fits.
    unproven = {
        port.parameter
        for port in ports
        if not known.get(port.value, _INT64).within(_INT32) and not (op in _INDEXES and port.parameter == "Tind")
    }
    is_index = op in _INDEXES and values.contents(node.outputs[0]) is None
    ports = [port for port in ports if port.parameter not in unproven and (port.parameter != "Tind" or is_index)]
    if not ports:
        return None
    inputs = [port.position for port in ports if not port.is_output]
    outputs = [port.position for port in ports if port.is_output]
    is_wanted = op != "Cast" and (is_index or _is_on_data(node))
    return Form(inputs, outputs, None if is_wanted else 0)


def ranges(graph: ir.Graph, narrow_inputs: Iterable[ir.Value] = ()) -> dict[ir.Value, Range]:
    """What each integer tensor can hold, if these inputs fit int32."""
    known = dict.fromkeys(narrow_inputs, _INT32)
    for node in nodes.walk(graph):
        for value in nodes.present(node):
            if value not in known and (kind := _integer_type(value)) is not None:
                held = values.array(value)
                if held is None or not held.size:
                    known[value] = Range.of_type(kind)
                else:
                    known[value] = Range(int(held.min()), int(held.max()))
        for value in nodes.results(node):
            if (kind := _integer_type(value)) is not None:
                found = _of_result(node, value, [known.get(operand) if operand else None for operand in node.inputs])
                known[value] = found if found is not None and found.within(Range.of_type(kind)) else Range.of_type(kind)
    return known


def _integer_type(value: ir.Value) -> ir.DataType | None:
    kind = values.dtype(value)
    return kind if kind is ir.DataType.BOOL or (kind and kind.is_integer() and kind.bitwidth >= 8) else None


def _hull(parts: list[Range | None]) -> Range | None:
    every = [part for part in parts if part is not None]
    return Range(min(part.low for part in every), max(part.high for part in every)) if every else None


def _clipped(x: Range, floor: Range | None = None, ceiling: Range | None = None) -> Range:
    if floor is not None:
        x = Range(max(x.low, floor.low), max(x.high, floor.high))
    return x if ceiling is None else Range(min(x.low, ceiling.low), min(x.high, ceiling.high))


def _of_result(node: ir.Node, result: ir.Value, given: list[Range | None]) -> Range | None:
    op = nodes.op(node)
    first = given[0] if given else None
    if op in families.ARG_REDUCE or (op == "TopK" and result.index() == 1):
        shape = values.static_shape(node.inputs[0])
        axis = nodes.attribute(node, "axis", -1 if op == "TopK" else 0)
        return _LENGTH if shape is None else Range(0, shape[axis] - 1)
    if op in ("Shape", "NonZero", "NonMaxSuppression"):
        return _LENGTH
    if op == "ConstantOfShape":
        fill = int(nodes.attribute(node, "value").numpy().item())
        return Range(fill, fill)
    if op == "Clip" and first is not None:
        return _clipped(first, *given[1:])
    if op in _MOVES | _LOOKS_UP | {"Cast"}:
        return first
    if op == "Range":
        return _hull(given[:2])
    if op in _CHOOSES:
        return _hull(given[1:] if op == "Where" else given)
    if first is None:
        return None
    largest = max(-first.low, first.high)
    if op in ("Abs", "Neg", "Div"):
        return Range(-largest, largest)
    if op in ("CumSum", "ReduceSum"):
        shape = values.static_shape(node.inputs[0])
        count = _LENGTH.high if shape is None else math.prod(shape)
        if shape is None and values.rank(node.inputs[0]) != 1 and op == "ReduceSum":
            return None
        return Range(min(first.low * count, 0), max(first.high * count, 0))
    if len(given) != 2 or (second := given[1]) is None:
        return None
    if op == "Mod":
        return _hull([second, Range(-second.high, -second.low)])
    if op in _ARITHMETIC:
        corners = list(itertools.starmap(_ARITHMETIC[op], itertools.product(first, second)))
        return Range(min(corners), max(corners))
    return None
