"""Writes symbolic lengths into a graph, as the nodes that compute them at run time."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnxfit.graph import dims as symbolic
from onnxfit.graph import values
from onnxfit.graph.dims import Atom, Dim, Kind, Symbol
from onnxfit.ops import since
from onnxfit.rewrite import build
from onnxfit.rewrite.editor import Editor


class _Source(NamedTuple):
    tensor: ir.Value
    axis: int


class Sources:
    """Tensors whose lengths can be read, and so the lengths that can be written."""

    def __init__(self, tensors: Iterable[ir.Value], opset: int) -> None:
        self._opset = opset
        self.axes: dict[Dim, _Source] = {}
        # An atom, and a length that is a multiple of it plus a constant.
        self.multiples: dict[Atom, Symbol] = {}
        for tensor in tensors:
            self.add(tensor)

    def add(self, tensor: ir.Value) -> None:
        if (known := values.dims(tensor)) is None:
            return
        for axis, length in enumerate(known):
            if isinstance(length, Symbol):
                self.axes.setdefault(length, _Source(tensor, axis))
                variable = [term for term in length.terms if term.atoms]
                if len(variable) == 1 and len(variable[0].atoms) == 1:
                    self.multiples.setdefault(variable[0].atoms[0], length)

    def give(self, length: Dim) -> bool:
        """Whether the length can be computed from these tensors' shapes."""
        if length in self.axes:
            return True
        return all(self._gives_atom(atom) for term in symbolic.terms_of(length) for atom in term.atoms)

    def _gives_atom(self, atom: Atom) -> bool:
        if atom in self.multiples:
            return True
        if atom.kind is Kind.FLOOR and atom.may_be_negative and self._opset < since.MOD:
            return False
        return bool(atom.arguments) and all(map(self.give, atom.arguments))


class Lengths:
    """Each length becomes an int64 vector of one element, at the editor's cursor, and is written once.

    So one of these serves one graph, and a cursor that only moves forward. A body's `outer` serves the graph around it.
    """

    def __init__(self, editor: Editor, sources: Sources, outer: Lengths | None = None) -> None:
        self._editor = editor
        self.sources = sources
        self._written: dict[Dim, ir.Value] = {} if outer is None else dict(outer._written)
        self._shapes: dict[ir.Value, ir.Value] = {}

    def define(self, length: Dim, value: ir.Value) -> None:
        """For a number that no shape holds, such as a Loop's step."""
        self._written[length] = value

    def vector(self, lengths: Sequence[Dim]) -> ir.Value:
        if all(isinstance(length, int) for length in lengths):
            return self._editor.integers(map(symbolic.stand_in, lengths))
        return build.concat(self._editor, list(map(self.write, lengths)), 0)

    def scalar(self, length: Dim) -> ir.Value:
        if isinstance(length, int):
            return self._editor.constant(length, "int64")
        return build.squeeze(self._editor, self.write(length), [0])

    def write(self, length: Dim) -> ir.Value:
        """The caller has checked `Sources.give`."""
        if isinstance(length, int):
            return self._editor.integers([length])
        if length not in self._written:
            self._written[length] = self._computed(length)
        return self._written[length]

    def _computed(self, length: Symbol) -> ir.Value:
        editor = self._editor
        if length in self.sources.axes:
            tensor, axis = self.sources.axes[length]
            if tensor not in self._shapes:
                self._shapes[tensor] = editor.op("Shape", tensor)
            return editor.op("Gather", self._shapes[tensor], editor.integers([axis]))
        if (atom := symbolic.atom_of(length)) is not None:
            return self._atom(atom)
        *others, last = sorted(length.terms, key=lambda term: (term.factor < 0, not term.atoms))
        unknowns = [symbolic.symbol_of(atom) for atom in last.atoms]
        if others:
            size = symbolic.product(unknowns) * abs(last.factor)
            if last.factor < 0:
                return editor.op("Sub", self.write(length + size), self.write(size))
            return editor.op("Add", self.write(length - size), self.write(size))
        if last.factor != 1:
            return editor.op("Mul", self.write(symbolic.product(unknowns)), self.write(last.factor))
        return editor.op("Mul", self.write(symbolic.product(unknowns[1:])), self.write(unknowns[0]))

    def _atom(self, atom: Atom) -> ir.Value:
        editor = self._editor
        if (multiple := self.sources.multiples.get(atom)) is not None:
            factor = multiple.terms[-1].factor
            constant = multiple - symbolic.symbol_of(atom) * factor
            scaled = editor.op("Sub", self.write(multiple), self.write(constant)) if constant else self.write(multiple)
            return scaled if factor == 1 else editor.op("Div", scaled, self.write(factor))
        arguments = list(map(self.write, atom.arguments))
        if atom.kind is Kind.FLOOR:
            return self._floor(atom, *arguments)
        if atom.kind is Kind.BROADCAST:  # the largest, or 0 if one is 0
            smallest = functools.reduce(functools.partial(minimum, editor), [*arguments, self.write(1)])
            return editor.op("Mul", functools.reduce(functools.partial(maximum, editor), arguments), smallest)
        return (minimum if atom.kind is Kind.MINIMUM else maximum)(editor, *arguments)

    def _floor(self, atom: Atom, dividend: ir.Value, divisor: ir.Value) -> ir.Value:
        editor = self._editor
        if not symbolic.never_zero(atom.arguments[1]):  # an integer division by zero can end the process
            divisor = maximum(editor, divisor, self.write(1))
        if atom.may_be_negative:  # Div rounds towards zero
            dividend = editor.op("Sub", dividend, editor.op("Mod", dividend, divisor))
        return editor.op("Div", dividend, divisor)


def minimum(editor: Editor, a: ir.Value, b: ir.Value) -> ir.Value:
    """Of int64 tensors, at any opset."""
    return editor.op("Min", a, b) if editor.opset >= since.INTEGER_MIN_MAX else _by_distance(editor, "Sub", a, b)


def maximum(editor: Editor, a: ir.Value, b: ir.Value) -> ir.Value:
    """Of int64 tensors, at any opset."""
    return editor.op("Max", a, b) if editor.opset >= since.INTEGER_MIN_MAX else _by_distance(editor, "Add", a, b)


def _by_distance(editor: Editor, op: str, a: ir.Value, b: ir.Value) -> ir.Value:
    distance = editor.op("Abs", editor.op("Sub", a, b))
    return editor.op("Div", editor.op(op, editor.op("Add", a, b), distance), editor.constant(2, "int64"))
