"""Makes up the elements of one input, from its type and from what the graph does with it."""

from __future__ import annotations

import enum
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxfit.graph import nodes, search, values
from onnxfit.graph.tensors import Array
from onnxfit.ops import families
from onnxfit.verifier import traits
from onnxfit.verifier.sizes import UndrawableError

_SAMPLE_RATE_NAMES = ("sr", "sample_rate", "sampling_rate")
_SAMPLE_RATES = (16000, 8000)
_PASSES_ON = families.MOVING | {"Cast", "Concat"}
# The operands that say how large a result is.
_SIZE_OPERANDS = {
    "Range": slice(None),
    "ConstantOfShape": slice(None),
    "Loop": slice(1),
    **dict.fromkeys(("Expand", "Tile", "Pad", "OneHot"), slice(1, 2)),
    **dict.fromkeys(families.RESIZE, slice(1, None)),
}
_FEW = 4
_FAINT_BYTES = 32
_BYTE_VALUES = 256
_NEAR_ONE = (0.8, 1.2)
# What stands in for a default of 0, and what any default is multiplied by.
_INSTEAD_OF_ZERO = (0.1, 0.5)
_OVERRIDING_FACTORS = (1.1, 1.5)


class Spread(enum.Enum):
    """The range of float inputs."""

    SIGNED = (-1.0, 1.0)
    UNIT = (0.0, 1.0)
    WIDE = (-20.0, 20.0)  # past the knees of Relu6, HardSwish, Tanh and the like
    HIGH = (0.0, 255.0)
    LOW = (-255.0, 0.0)
    TINY = (-1e-3, 1e-3)  # where an epsilon counts

    @property
    def magnitude(self) -> float:
        return max(map(abs, self.value))


@dataclass(frozen=True)
class Role:
    """What the graph does with an input."""

    name: str
    kind: np.dtype[np.generic]
    steers: bool  # its elements decide how large tensors get
    table_rows: int | None  # of the smallest table that it indexes
    settings: tuple[int, ...]  # values that it is compared with, and one that it is not
    scales_a_fill: bool  # so it is a mask of zeros and ones, although of floats

    @staticmethod
    def of(value: ir.Value, steering: set[ir.Value], masks: set[ir.Value]) -> Role:
        kind = values.dtype(value)
        if kind is None or kind is ir.DataType.UNDEFINED or kind.numpy().kind not in "biuf":
            raise UndrawableError(f"input '{value.name}' is not a tensor of plain numbers")
        name = values.name(value).lower()
        settings = _SAMPLE_RATES if name in _SAMPLE_RATE_NAMES else _settings(value)
        return Role(name, kind.numpy(), value in steering, _table_rows(value), settings, value in masks)

    @property
    def is_switch(self) -> bool:
        return self.kind.kind == "b" or bool(self.settings)


@dataclass(frozen=True)
class Style:
    """`setting` chooses among the values of each switch. `length` is that of the sequence."""

    rng: np.random.Generator
    spread: Spread
    setting: int
    length: int


def fill(role: Role, shape: tuple[int, ...], style: Style) -> Array:
    if role.kind.kind == "f" and not role.scales_a_fill:
        return np.asarray(_floats(role, shape, style), role.kind)
    if role.scales_a_fill or ("mask" in role.name and math.prod(shape) > 1):
        mask = np.ones(shape, role.kind)
        if shape and style.spread is not Spread.UNIT:
            mask[..., shape[-1] - shape[-1] // 4 :] = 0
        return mask
    if role.kind.kind == "b":
        return np.asarray(style.rng.random(shape) < 0.5 if math.prod(shape) > 1 else np.full(shape, _flag(style)))
    return np.asarray(_integers(role, shape, style)).astype(role.kind)


def overridden(default: Array, rng: np.random.Generator) -> Array:
    """Another value for an input that has one already, near enough to stay valid."""
    if default.dtype.kind == "f":
        moved = np.where(default == 0, rng.uniform(*_INSTEAD_OF_ZERO, default.shape), default)
        return np.asarray(moved * rng.uniform(*_OVERRIDING_FACTORS, default.shape), default.dtype)
    return np.asarray(~default if default.dtype.kind == "b" else default + 1, default.dtype)


def steering(graph: ir.Graph) -> set[ir.Value]:
    """The values whose elements reach an operand that says how large a result is."""
    sizes = (x for node in nodes.walk(graph) for x in node.inputs[_SIZE_OPERANDS.get(nodes.op(node), slice(0))])
    return set(nodes.upstream(filter(None, sizes), lambda node: nodes.op(node) not in traits.READS_ONLY_SHAPE))


def _flag(style: Style) -> bool:
    """All on, all off, and then mixed."""
    return style.setting == 0 if style.setting < 2 else bool(style.rng.random() < 0.5)


def _floats(role: Role, shape: tuple[int, ...], style: Style) -> Array:
    low, high = style.spread.value
    if role.steers and math.prod(shape) <= _FEW:  # a speed or a scale
        low, high = _NEAR_ONE
    elif role.steers:
        low, high = Spread.SIGNED.value
    elif role.kind == np.float16 and style.spread.magnitude > Spread.WIDE.magnitude:  # its squares would overflow
        low, high = Spread.WIDE.value
    return np.asarray(low + (high - low) * style.rng.random(shape, np.float32))


def _integers(role: Role, shape: tuple[int, ...], style: Style) -> Array:
    rng = style.rng
    if role.settings and math.prod(shape) == 1:
        return np.full(shape, role.settings[style.setting % len(role.settings)])
    if role.table_rows is not None:
        return rng.integers(0, role.table_rows, shape)
    if role.kind.itemsize == 1:
        if style.spread is not Spread.UNIT:
            return rng.integers(0, _BYTE_VALUES, shape, np.uint8)
        darkest = rng.integers(0, _BYTE_VALUES - _FAINT_BYTES)
        return darkest + rng.integers(0, _FAINT_BYTES, shape)  # white noise saturates
    if "len" in role.name:
        return np.full(shape, style.length)
    if style.spread in (Spread.HIGH, Spread.LOW) and not role.steers:
        low, high = style.spread.value
        return rng.integers(int(low), int(high), shape)
    return rng.integers(1, 2 if style.spread is Spread.UNIT else 4, shape)  # valid as counts and as divisors


def _uses(value: ir.Value) -> Iterator[tuple[ir.Node, int]]:
    """Also those behind ops that only move the elements."""

    def moved(x: ir.Value) -> list[ir.Value]:
        return [reader.outputs[0] for reader, index in x.uses() if nodes.op(reader) in _PASSES_ON and index == 0]

    return (use for x in search.reachable([value], moved) for use in x.uses())


def _table_rows(value: ir.Value) -> int | None:
    rows = []
    for reader, index in _uses(value):
        if reader.op_type in ("Gather", "GatherElements", "GatherBlockQuantized") and index == 1:
            table = values.static_shape(reader.inputs[0])
            axis = nodes.attribute(reader, "axis", 0)
            if table is not None and -len(table) <= axis < len(table) and table[axis]:
                rows.append(table[axis])
    return min(rows, default=None)


def _settings(value: ir.Value) -> tuple[int, ...]:
    whole: list[int] = []
    for reader, index in _uses(value):
        number = values.scalar(reader.inputs[1 - index]) if nodes.op(reader) in families.COMPARISON else None
        if isinstance(number, int) and abs(number) < np.iinfo(np.int32).max:
            whole.append(int(number))
    return tuple(dict.fromkeys([*whole, max(whole) + 1, min(whole) - 1])) if whole else ()
