"""Axis lengths that are known only at run time, as polynomials, so that equal ones can be proven equal."""

from __future__ import annotations

import hashlib
import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeAlias

# The length that a dynamic axis counts as in costs. A first axis is taken for a batch of one.
STAND_IN_LENGTH = 64

# An atom's first character says what is known about it, and it ends in "=" and its stand-in length.
_INPUT, _DATA, _SIGNED = "@", "?", "-"
_MAX_TERMS = 12

Monomial: TypeAlias = tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Symbol:
    """A sum of integer multiples of products of atoms. Never a constant: that is an int."""

    terms: tuple[tuple[Monomial, int], ...]

    def __add__(self, other: Dim) -> Dim:
        return _sum([*self.terms, *_terms(other)])

    def __mul__(self, other: Dim) -> Dim:
        return _sum((tuple(sorted(a + b)), m * n) for a, m in self.terms for b, n in _terms(other))

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + other * -1

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, divisor: int) -> Dim:
        if all(factor % divisor == 0 for atoms, factor in self.terms if atoms):
            return _sum((atoms, factor // divisor) for atoms, factor in self.terms)
        return opaque("floor", self, divisor, about=nominal(self) // divisor)

    __radd__ = __add__
    __rmul__ = __mul__


Dim: TypeAlias = int | Symbol
Dims: TypeAlias = tuple[Dim, ...]


def input_dim(name: str, axis: int) -> Symbol:
    """Each input axis is its own unknown: exporters give one name to axes that differ in length."""
    return _atom(f"{_INPUT}{name}:{axis}", STAND_IN_LENGTH if axis else 1)


def unknown_dim(name: str, axis: int) -> Symbol:
    """A length that may depend on the data, and so may be 0."""
    return _atom(f"{_DATA}{name}:{axis}", STAND_IN_LENGTH if axis else 1)


def opaque(function: str, *arguments: Dim, about: int | None = None) -> Symbol:
    """A length that is some function of others: the same call gives the same symbol."""
    name = (_DATA if any(map(depends_on_data, arguments)) else _INPUT) + _digest(function, arguments)
    return _atom(name, nominal(arguments[0]) if about is None else about)


def nominal(dim: Dim) -> int:
    """The length with stand-ins for what is not known."""
    if isinstance(dim, int):
        return dim
    terms = (factor * math.prod(int(atom.rpartition("=")[2]) for atom in atoms) for atoms, factor in dim.terms)
    return max(1, sum(terms))


def depends_on_data(dim: Dim) -> bool:
    return any(atom[0] != _INPUT for atoms, _ in _terms(dim) for atom in atoms)


def never_negative(dim: Dim) -> bool:
    return all(factor >= 0 and all(a[0] != _SIGNED for a in atoms) for atoms, factor in _terms(dim))


def product(dims: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for dim in dims:
        result = result * dim
    return result


def quotient(dividend: Dim, divisor: Dim) -> Dim | None:
    """The quotient, if the division is provably exact."""
    if divisor == 0:
        return None
    if dividend == divisor:
        return 1
    if isinstance(dividend, int):
        return dividend // divisor if isinstance(divisor, int) and dividend % divisor == 0 else None
    if len(_terms(divisor)) != 1:
        ratio = dividend.terms[-1][1] // _terms(divisor)[-1][1]
        return ratio if divisor * ratio == dividend else None
    ((shared, scale),) = _terms(divisor)
    needed = Counter(shared)
    if any(factor % scale or needed - Counter(atoms) for atoms, factor in dividend.terms):
        return None
    return _sum((tuple((Counter(a) - needed).elements()), factor // scale) for a, factor in dividend.terms)


def _terms(dim: Dim) -> tuple[tuple[Monomial, int], ...]:
    return dim.terms if isinstance(dim, Symbol) else (((), dim),)


def _atom(name: str, stand_in: int) -> Symbol:
    return Symbol((((f"{name}={stand_in}",), 1),))


def _digest(*parts: object) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=12).hexdigest()


def _sum(terms: Iterable[tuple[Monomial, int]]) -> Dim:
    totals: dict[Monomial, int] = {}
    for atoms, factor in terms:
        totals[atoms] = totals.get(atoms, 0) + factor
    kept = tuple(sorted(term for term in totals.items() if term[1]))
    if not any(atoms for atoms, _ in kept):
        return totals.get((), 0)
    if len(kept) > _MAX_TERMS or any(len(atoms) > _MAX_TERMS for atoms, _ in kept):
        return _atom(_SIGNED + _digest(kept), STAND_IN_LENGTH)
    return Symbol(kept)
