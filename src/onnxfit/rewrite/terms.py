"""Writes formulas into a graph with Python's operators: `x * (x / 2**0.5).op("Erf")`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import onnx_ir as ir

from onnxfit.graph import values
from onnxfit.graph.dims import Dim
from onnxfit.graph.tensors import Array
from onnxfit.ops.parameters import Span
from onnxfit.rewrite import build
from onnxfit.rewrite.editor import Editor

Operand: TypeAlias = "Term | ir.Value | float | Sequence[float] | Array"


class _Operator(Protocol):
    def __get__(self, term: Term, owner: type, /) -> _Operator: ...

    def __call__(self, other: Operand, /) -> Term: ...


def _operator(op: str, *, reflected: bool = False) -> _Operator:
    def apply(self: Term, other: Operand) -> Term:
        return self.like(other).op(op, self) if reflected else self.op(op, other)

    return apply  # type: ignore[return-value]


@dataclass(frozen=True, eq=False)
class Term:
    """A value whose operators add nodes at the editor's cursor. A number beside it becomes a constant of its type."""

    editor: Editor
    value: ir.Value

    __array_ufunc__ = None  # so that `array * term` is left to the term

    @property
    def dtype(self) -> ir.DataType:
        """float32 where the type is not known, as for constants."""
        return values.dtype(self.value) or ir.DataType.FLOAT

    def like(self, operand: Operand) -> Term:
        """The operand as a term. Numbers take this term's element type."""
        if isinstance(operand, Term):
            return operand
        is_value = isinstance(operand, ir.Value)
        return Term(self.editor, operand if is_value else self.editor.constant_like(self.value, operand))  # type: ignore[arg-type]

    def op(self, op_type: str, *others: Operand | None, **attributes: Any) -> Term:
        """A node with this term as its first input."""
        inputs = (None if other is None else self.like(other).value for other in others)
        return self.like(self.editor.op(op_type, self.value, *inputs, **attributes))

    __add__ = _operator("Add")
    __radd__ = _operator("Add", reflected=True)
    __sub__ = _operator("Sub")
    __rsub__ = _operator("Sub", reflected=True)
    __mul__ = _operator("Mul")
    __rmul__ = _operator("Mul", reflected=True)
    __truediv__ = _operator("Div")  # of integers, it rounds towards zero
    __rtruediv__ = _operator("Div", reflected=True)
    __matmul__ = _operator("MatMul")
    __lt__ = _operator("Less")
    __gt__ = _operator("Greater")
    __and__ = _operator("And")
    __or__ = _operator("Or")

    def __neg__(self) -> Term:
        return self.op("Neg")

    def __invert__(self) -> Term:
        return self.op("Not")

    def where(self, condition: Term, otherwise: Operand) -> Term:
        """This term where the condition holds."""
        return condition.op("Where", self, self.like(otherwise))

    def cast(self, kind: ir.DataType) -> Term:
        return self.like(build.cast(self.editor, self.value, kind))

    def clip(self, low: float, high: float) -> Term:
        return self.like(build.clip(self.editor, self.value, low, high))

    def reduce(self, op: str, axes: Sequence[int], keepdims: int = 1) -> Term:
        return self.like(build.reduce(self.editor, op, self.value, axes, keepdims))

    def transpose(self, perm: Sequence[int]) -> Term:
        return self.like(build.transpose(self.editor, self.value, perm))

    def reshape(self, after: Sequence[Dim]) -> Term:
        """The caller has checked `build.can_reshape`."""
        return self.like(build.reshape(self.editor, self.value, after))

    def slice(self, spans: Mapping[int, Span]) -> Term:
        return self.like(build.slice_(self.editor, self.value, spans))

    def unsqueeze(self, axes: Sequence[int]) -> Term:
        return self.like(build.unsqueeze(self.editor, self.value, axes))

    def squeeze(self, axes: Sequence[int]) -> Term:
        return self.like(build.squeeze(self.editor, self.value, axes))

    def gather(self, indices: int | Sequence[int], axis: int | None = None) -> Term:
        return self.op("Gather", self.editor.constant(indices, "int64"), axis=axis)

    def concat(self, *others: Operand, axis: int = 0) -> Term:
        return self.op("Concat", *others, axis=axis) if others else self

    def shape(self) -> Term:
        return self.op("Shape")
