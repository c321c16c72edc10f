"""Finds plain numbers that were computed from the size, such as the count of pixels that a sum is divided by."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

import onnx_ir as ir

from onnxfit.changes.refusals import RefusedError
from onnxfit.changes.sizes.step import Step
from onnxfit.graph import nodes, values
from onnxfit.graph.dims import Dim
from onnxfit.ops import families, maps
from onnxfit.ops.index_map import Combiner
from onnxfit.rewrite.terms import Term

_ARITHMETIC = families.COMPARISON | {"Add", "Clip", "Div", "Max", "Min", "Mod", "Mul", "Sub"}
_KEEP_A_SUM = families.ELEMENTWISE | families.RESHAPING | families.REDUCE | families.QDQ | {"Transpose"}
_MOST_ELEMENTS = 8  # a factor for each coordinate of a box
_TOLERANCE = 1e-6
# Formulas are full of small numbers, and of those that scale bytes, whatever the size.
_LEAST_TELLING_COUNT = 8
_LEAST_TELLING_LENGTH = 16
_BYTE_LEVELS = (127, 127.5, 128, 255)


class _Count(NamedTuple):
    """How many terms went into each element of a tensor, at the two sizes."""

    old: int
    new: Dim
    is_mean: bool


class Numbers:
    """Sees each node once, in order. `lengths` are the old ones of the input axes that change."""

    def __init__(self, lengths: Iterable[int]) -> None:
        self._lengths = set(lengths)
        self._counts: dict[ir.Value, _Count] = {}

    def update(self, step: Step) -> None:
        """Computes a number that normalizes a sum again, and refuses any other that looks like a size."""
        twin = step.twin
        data = [value for value in nodes.present(twin) if value in step.varying]
        is_kept = nodes.op(twin) in _KEEP_A_SUM and bool(data) and all(value in self._counts for value in data)
        count = self._counts[data[0]] if is_kept else None
        for index, value in enumerate(twin.inputs if data and nodes.op(twin) in _ARITHMETIC else ()):
            if value is None or not values.is_constant(value) or _is_computed(step, index):
                continue
            if count is None or not _normalize_again(step, index, count):
                self._refuse_a_size(step, value, data[0])
        if (count := _own_count(step, count) or count) is not None:
            self._counts.update(dict.fromkeys(twin.outputs, count))

    def _refuse_a_size(self, step: Step, constant: ir.Value, operand: ir.Value) -> None:
        kind = values.dtype(constant)
        position = step.twin.inputs.index(operand)
        changing = zip(values.dims(operand) or (), values.dims(step.node.inputs[position]) or ())
        pixels = math.prod(old for old, new in changing if old != new and isinstance(old, int))
        sizes = {size for length in self._lengths for size in (length, length - 1, (length - 1) / 2)} | {pixels}
        sizes = {size for size in sizes if size >= _LEAST_TELLING_LENGTH and size not in _BYTE_LEVELS}
        if operand.is_graph_input():  # its values are being scaled, and they are no positions
            sizes -= self._lengths
        if kind is not None and kind.is_integer() and nodes.op(step.twin) in ("Div", "Mod"):
            sizes |= step.precedents.old_lengths() - {1, 2}  # as when an ArgMax is taken apart into row and column
        for number in _elements(constant):
            if (size := next((size for size in sorted(sizes) if _power(number, size)), None)) is not None:
                raise RefusedError(
                    step.node, f"holds {number:g}, which may come from the old size ({size:g}); export the model again"
                )


def _elements(constant: ir.Value | None) -> list[float]:
    """Of a short constant, and none of any other tensor."""
    stored = values.tensor(constant)
    held = None if stored is None or stored.size > _MOST_ELEMENTS else values.array(constant)
    return [] if held is None or held.dtype.kind not in "fiu" else held.reshape(-1).tolist()


def _is_computed(step: Step, index: int) -> bool:
    """Whether the model works the number out from a shape that has changed."""
    return _elements(step.node.inputs[index]) != _elements(step.twin.inputs[index])


def _power(number: float, size: float) -> int:
    """1 if the number is the size, -1 if it is its reciprocal, and else 0."""
    return next((power for power in (1, -1) if math.isclose(number, size**power, rel_tol=_TOLERANCE)), 0)


def _own_count(step: Step, earlier: _Count | None) -> _Count | None:
    """For a node that sums along an axis whose length changes."""
    if (described := maps.index_map(step.twin)) is None:
        return None
    old = 1 if earlier is None else earlier.old
    new = 1 if earlier is None else earlier.new
    combiners = []
    for label, combiner in described.whole.items():
        if combiner not in (Combiner.SUM, Combiner.MEAN, Combiner.NORM):
            continue
        for port in described.ports(step.twin, label)[:1]:
            before, now = (step.dims(node.inputs[port.input])[port.axis] for node in (step.twin, step.node))
            if isinstance(before, int) and (before != now or not described.products):
                old, new = old * before, new * now
                combiners += [combiner] * (before != now)
    return _Count(old, new, Combiner.MEAN in combiners) if combiners and old != new else None


def _formulas(count: _Count, channels: Iterable[Dim]) -> Iterator[tuple[float, Callable[[Term], Term]]]:
    """What a sum is normalized by: the number at the old size, and how to compute it from the new count."""
    n = count.old
    if not count.is_mean or n >= _LEAST_TELLING_COUNT:
        yield n, lambda new: new
    if n >= _LEAST_TELLING_COUNT:
        yield n - 1, lambda new: new - 1
        yield n / (n - 1), lambda new: new / (new - 1)
    if n >= _LEAST_TELLING_COUNT and not count.is_mean:
        yield math.sqrt(n), lambda new: new.op("Sqrt")
        for length in (length for length in channels if isinstance(length, int)):  # as for a Gram matrix
            yield n * length, partial(operator.mul, length)


def _normalize_again(step: Step, index: int, count: _Count) -> bool:
    constant = nodes.required(step.twin, index)
    numbers = _elements(constant)
    kind = values.dtype(constant)
    if nodes.op(step.twin) not in ("Div", "Mul") or len(numbers) != 1 or numbers == [1] or kind not in families.FLOATS:
        return False
    for size, formula in _formulas(count, values.dims(step.twin.outputs[0]) or ()):
        if power := _power(numbers[0], size):
            new = formula(Term(step.editor, step.vector([count.new])).cast(ir.DataType.FLOAT))
            new = (new if power == 1 else 1 / new).cast(kind)
            shaped = new.op("Reshape", step.editor.integers(values.known_shape(constant)))
            step.editor.set_input(step.node, index, shaped.value)
            step.assume("normalizes a sum by the count of its terms")
            return True
    return False
