"""How many frames a tensor has, as a function of how many the first streamed input has."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from onnxfit.graph import dims as symbolic
from onnxfit.graph.dims import Atom, Dim, Kind
from onnxfit.graph.tensors import Array

# Formulas are sampled this far out, where the clamps that only a short signal meets have no effect.
_FAR = 1 << 22
_LONGEST_PERIOD = 1 << 20

_FUNCTIONS: dict[Kind, Callable[[Array, Array], Array]] = {
    Kind.FLOOR: np.floor_divide,
    Kind.MINIMUM: np.minimum,
    Kind.MAXIMUM: np.maximum,
    Kind.BROADCAST: np.maximum,
}


@dataclass(frozen=True)
class Length:
    """`growth * (n // period) + offsets[n % period]`, for `n` frames of input. The period is the number of offsets."""

    growth: int
    offsets: tuple[int, ...] = (0,)

    @staticmethod
    def of(formula: Callable[[Array], Array], period: int) -> Length:
        """For a formula that grows by the same amount in each such period. The result has the shortest period."""
        first = -(-_FAR // period) * period
        sampled = formula(np.arange(first, first + 2 * period))
        divisors = (step for step in range(1, period + 1) if period % step == 0)
        step = next((step for step in divisors if not np.ptp(sampled[step:] - sampled[:-step])), period)
        growth = int(sampled[step] - sampled[0])
        return Length(growth, tuple((sampled[:step] - growth * (first // step)).tolist()))

    @property
    def period(self) -> int:
        return len(self.offsets)

    @property
    def rate(self) -> Fraction:
        return Fraction(self.growth, self.period)

    @property
    def fixed(self) -> int | None:
        """The number, if it does not depend on the input's length."""
        return self.offsets[0] if self.growth == 0 and self.period == 1 else None

    @property
    def end_delay(self) -> int:
        """How long it takes to know that a frame exists. After `x[:-2]`, two more frames have to arrive."""
        return -self.offsets[0]

    def first_with(self, frames: int) -> int:
        """The shortest input for which it is at least this."""
        periods = max(0, (frames - max(self.offsets)) // self.growth)
        return next(n for n in itertools.count(max(1, periods * self.period)) if self.at(n) >= frames)

    def at(self, frames: Any) -> Any:
        """For a number, or an array of them."""
        return self.growth * (frames // self.period) + np.take(self.offsets, frames % self.period)

    def mapped(self, formula: Callable[[Array], Array], stride: int = 1) -> Length:
        """`stride` is what the formula divides by."""
        return Length.of(lambda n: formula(self.at(n)), self.period * stride // math.gcd(self.growth, stride))

    def combined(self, other: Length, formula: Callable[[Array, Array], Array]) -> Length:
        return Length.of(lambda n: formula(self.at(n), other.at(n)), math.lcm(self.period, other.period))


def evaluated(dim: Dim, known: Mapping[Dim, Length]) -> Length | None:
    """A symbolic length in terms of those that are `known`. None if it needs others, or does not grow evenly."""
    if dim in known:
        return known[dim]
    atoms = symbolic.atoms_in(dim)
    given = {atom: known[symbol] for atom in atoms if (symbol := symbolic.symbol_of(atom)) in known}
    divisors = {atom.arguments[1] for atom in atoms if atom.kind is Kind.FLOOR and atom not in given}
    period = math.lcm(*(length.period for length in given.values())) * math.prod(map(symbolic.nominal, divisors))

    def value(length: Dim, frames: Array) -> Any:
        products = (
            math.prod(of_atom(a, frames) for a in term.atoms) * term.factor for term in symbolic.terms_of(length)
        )
        return sum(products) + np.zeros_like(frames)

    def of_atom(atom: Atom, frames: Array) -> Any:
        if atom in given:
            return given[atom].at(frames)
        return functools.reduce(_FUNCTIONS[atom.kind], (value(argument, frames) for argument in atom.arguments))

    if period > _LONGEST_PERIOD:
        return None
    try:
        found = Length.of(functools.partial(value, dim), period)
    except KeyError:
        return None
    further = np.arange(2 * _FAR, 2 * _FAR + period)
    return found if np.array_equal(found.at(further), value(dim, further)) else None
