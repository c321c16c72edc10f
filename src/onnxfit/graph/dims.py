"""Axis lengths that are known only at run time, as polynomials, so that equal ones can be proven equal.

The unknowns of a polynomial are atoms. An atom is the length of one axis, or a function of other lengths that
it remembers, so that a length can be evaluated for given inputs and written back into a graph as nodes.
"""

from __future__ import annotations

import enum
import hashlib
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeAlias

# The length that a dynamic axis counts as in costs. A first axis is taken for a batch of one.
STAND_IN_LENGTH = 64

# Past these sizes a length is kept only by its digest, so that arithmetic on it stays cheap.
_MAX_TERMS = 12
_MAX_DEPTH = 24
_LARGEST_STAND_IN = 2**62
_DIGEST_BYTES = 12
# How many atoms a proof may replace by their bounds.
_PROOF_STEPS = 3
# No proof is sought for a claim that fails where every axis has one of these lengths.
_TRIAL_LENGTHS = (0, 1 << 16)


class Axis(NamedTuple):
    """One axis of the tensor with this name."""

    tensor: str
    position: int


class Kind(enum.Enum):
    INPUT = enum.auto()  # an axis of one of the model's inputs
    DATA = enum.auto()  # an axis whose length may depend on the data
    FLOOR = enum.auto()  # the first argument over the second, rounded down
    MINIMUM = enum.auto()
    MAXIMUM = enum.auto()
    BROADCAST = enum.auto()  # the argument that is not 1
    OPAQUE = enum.auto()  # too large to keep


@dataclass(frozen=True, slots=True, order=True)
class Atom:
    """Atoms with one key are equal. `axis` is set for INPUT and DATA, and `arguments` for the functions.

    `stand_in` and `least` belong to one run, and equality ignores them, so no cache may be keyed by a length
    for longer than that. `least` is a bound from below, or None if there is none.
    `trials` is the atom's value at each of `_TRIAL_LENGTHS`.
    """

    key: str
    kind: Kind = field(compare=False, repr=False)
    stand_in: int = field(compare=False, repr=False)
    axis: Axis | None = field(default=None, compare=False, repr=False)
    arguments: tuple[Dim, ...] = field(default=(), compare=False, repr=False)
    from_data: bool = field(default=False, compare=False, repr=False)
    may_be_negative: bool = field(default=False, compare=False, repr=False)
    depth: int = field(default=0, compare=False, repr=False)
    least: int | None = field(default=0, compare=False, repr=False)
    trials: tuple[int, ...] = field(default=_TRIAL_LENGTHS, compare=False, repr=False)


class Term(NamedTuple):
    atoms: tuple[Atom, ...]
    factor: int


@dataclass(frozen=True, slots=True)
class Symbol:
    """A sum of integer multiples of products of atoms. Never a constant: that is an int."""

    terms: tuple[Term, ...]

    def __add__(self, other: Dim) -> Dim:
        return self if isinstance(other, int) and other == 0 else _sum([*self.terms, *terms_of(other)])

    def __mul__(self, other: Dim) -> Dim:
        if isinstance(other, int):  # the terms stay apart and in order
            return Symbol(tuple(Term(atoms, factor * other) for atoms, factor in self.terms)) if other else 0
        return _sum(Term(tuple(sorted(a + b)), m * n) for a, m in self.terms for b, n in terms_of(other))

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + other * -1

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, divisor: Dim) -> Dim:
        return floor_quotient(self, divisor)

    def __rfloordiv__(self, dividend: int) -> Dim:
        return floor_quotient(dividend, self)

    __radd__ = __add__
    __rmul__ = __mul__


Dim: TypeAlias = int | Symbol
Dims: TypeAlias = tuple[Dim, ...]


# Making lengths and taking them apart


def input_dim(name: str, axis: int, about: int | None = None, *, least: int = 0) -> Symbol:
    """Each input axis is its own unknown: exporters give one name to axes that differ in length.

    The model fails wherever the axis is shorter than `least`.
    """
    return symbol_of(replace(_axis_atom(Kind.INPUT, Axis(name, axis), about), least=least))


def unknown_dim(name: str, axis: int, about: int | None = None) -> Symbol:
    """A length that may depend on the data, and so may be 0."""
    return symbol_of(_axis_atom(Kind.DATA, Axis(name, axis), about))


def symbol_of(atom: Atom) -> Symbol:
    return Symbol((Term((atom,), 1),))


def atom_of(dim: Dim) -> Atom | None:
    """The atom, if the length is just that."""
    if isinstance(dim, int) or len(dim.terms) != 1:
        return None
    atoms, factor = dim.terms[0]
    return atoms[0] if factor == 1 and len(atoms) == 1 else None


def terms_of(dim: Dim) -> tuple[Term, ...]:
    return dim.terms if isinstance(dim, Symbol) else (Term((), dim),)


def atoms_in(dim: Dim) -> list[Atom]:
    """Each once, with those that the others are functions of."""
    lengths = [dim]
    found: dict[Atom, None] = {}
    for length in lengths:
        for atom in (atom for term in terms_of(length) for atom in term.atoms if atom not in found):
            found[atom] = None
            lengths += atom.arguments
    return list(found)


def _axis_atom(kind: Kind, axis: Axis, about: int | None) -> Atom:
    if about is None:
        about = STAND_IN_LENGTH if axis.position else 1
    from_data = kind is Kind.DATA
    return Atom(f"{'?' if from_data else '@'}{axis.tensor}:{axis.position}", kind, about, axis, from_data=from_data)


# Arithmetic


def floor_quotient(dividend: Dim, divisor: Dim) -> Dim:
    """Rounds down. Equal quotients get one spelling, such as `H // 4` for two poolings by 2."""
    if isinstance(dividend, int) and isinstance(divisor, int):
        return dividend // divisor
    if (exact := quotient(dividend, divisor)) is not None:
        return exact
    if not isinstance(divisor, int):
        shared = _shared_factor([*terms_of(dividend), *divisor.terms])
        return _function(Kind.FLOOR, _divided(dividend, shared), _divided(divisor, shared))
    if divisor < 0:
        return floor_quotient(-dividend, -divisor)
    comes_out = [term for term in terms_of(dividend) if not term.atoms or term.factor % divisor == 0]
    outside = _sum(Term(atoms, factor // divisor) for atoms, factor in comes_out)
    inside = dividend - outside * divisor
    if isinstance(inside, int):
        return outside
    if (common := math.gcd(divisor, *(term.factor for term in inside.terms if term.atoms))) > 1:
        return outside + inside // common // (divisor // common)
    inner = atom_of(inside - _constant_term(inside))
    if inner is not None and inner.kind is Kind.FLOOR and isinstance(first_divisor := inner.arguments[1], int):
        return outside + (inner.arguments[0] + _constant_term(inside) * first_divisor) // (first_divisor * divisor)
    return outside + _function(Kind.FLOOR, inside, divisor)


def ceiling_quotient(dividend: Dim, divisor: Dim) -> Dim:
    """For a positive divisor."""
    return (dividend + divisor - 1) // divisor


def minimum(a: Dim, b: Dim) -> Dim:
    if never_negative(b - a):
        return a
    return b if never_negative(a - b) else _function(Kind.MINIMUM, *sorted((a, b), key=_simplest_first))


def maximum(a: Dim, b: Dim) -> Dim:
    if never_negative(a - b):
        return a
    return b if never_negative(b - a) else _function(Kind.MAXIMUM, *sorted((a, b), key=_simplest_first))


def broadcast(lengths: Iterable[Dim]) -> Dim:
    """The length that these broadcast to, given that they do."""
    members: set[Dim] = set()
    for length in lengths:
        atom = atom_of(length)
        members.update(atom.arguments if atom is not None and atom.kind is Kind.BROADCAST else [length])
    kept: list[Dim] = []
    for length in sorted(members - {1}, key=_simplest_first):
        if _is_never_one(length):
            return length
        if not any(_is_one_whenever(length, other) for other in kept):
            kept.append(length)
    if len(kept) < 2:
        return kept[0] if kept else 1
    return _function(Kind.BROADCAST, *kept)


def is_broadcast_from(length: Dim, part: Dim) -> bool:
    """If so, the two are equal wherever `part` is not 1."""
    atom = atom_of(length)
    return atom is not None and atom.kind is Kind.BROADCAST and part in atom.arguments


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
    if isinstance(divisor, int):
        if any(term.factor % divisor for term in dividend.terms):
            return None
        return Symbol(tuple(Term(atoms, factor // divisor) for atoms, factor in dividend.terms))
    # Long division. It ends, since each step removes the leading term and adds only lower ones.
    leading = max(terms_of(divisor), key=_degree_order)
    result: Dim = 0
    rest: Dim = dividend
    while rest != 0:
        first = max(terms_of(rest), key=_degree_order)
        if first.factor % leading.factor or Counter(leading.atoms) - Counter(first.atoms):
            return None
        step = _divided(_sum([first]), leading)
        result = result + step
        rest = rest - step * divisor
    return result


_FUNCTIONS: dict[Kind, Callable[..., Dim]] = {
    Kind.FLOOR: lambda dividend, divisor: 0 if divisor == 0 else floor_quotient(dividend, divisor),
    Kind.MINIMUM: minimum,
    Kind.MAXIMUM: maximum,
    Kind.BROADCAST: lambda *lengths: broadcast(lengths),
}


def _function(kind: Kind, *arguments: Dim) -> Symbol:
    about = _FUNCTIONS[kind](*map(stand_in, arguments))
    assert isinstance(about, int)
    signs = [never_negative(argument) for argument in arguments]
    is_natural = kind is Kind.BROADCAST or (any(signs) if kind is Kind.MAXIMUM else all(signs))
    atom = Atom(
        _digest(kind.name, arguments),
        kind,
        about,
        arguments=arguments,
        from_data=any(map(depends_on_data, arguments)),
        may_be_negative=not is_natural,
        depth=1 + max(map(_depth, arguments)),
        least=_least_of_function(kind, arguments, is_natural),
        trials=tuple(_trial_of_function(kind, numbers) for numbers in zip(*map(_trials, arguments))),
    )
    if atom.depth > _MAX_DEPTH:
        atom = replace(atom, kind=Kind.OPAQUE, arguments=(), depth=0, trials=_TRIAL_LENGTHS)
    return symbol_of(atom)


def _is_one_whenever(length: Dim, other: Dim) -> bool:
    atom = atom_of(other)
    return atom is not None and atom.axis is not None and substitute(length, {atom.axis: 1}) == 1


# Evaluating


def nominal(dim: Dim) -> int:
    """The length with stand-ins for what is not known."""
    if isinstance(dim, int):
        return dim
    if (length := stand_in(dim)) > 0:
        return length
    # `N - 1` counts as 1, and so `7 * (N - 1)` as 7. Else a Reshape would seem to change the size of a tensor.
    shared = _shared_factor(dim.terms)
    return abs(shared.factor) * math.prod(max(1, atom.stand_in) for atom in shared.atoms)


def stand_in(dim: Dim) -> int:
    """As `nominal`, for a number that may be 0 or negative."""
    return sum(factor * math.prod(atom.stand_in for atom in atoms) for atoms, factor in terms_of(dim))


def depends_on_data(dim: Dim) -> bool:
    return any(atom.from_data for term in terms_of(dim) for atom in term.atoms)


def substitute(dim: Dim, lengths: Mapping[Axis, Dim]) -> Dim:
    """The length where these axes have these lengths. It is an int if they are all that it depends on."""
    done: dict[Atom, Dim] = {}

    def of_atom(atom: Atom) -> Dim:
        if atom not in done:
            if atom.arguments:
                done[atom] = _FUNCTIONS[atom.kind](*map(of_dim, atom.arguments))
            else:
                done[atom] = symbol_of(atom) if atom.axis is None else lengths.get(atom.axis, symbol_of(atom))
        return done[atom]

    def of_dim(length: Dim) -> Dim:
        return sum((product(map(of_atom, atoms)) * factor for atoms, factor in terms_of(length)), 0)

    return of_dim(dim)


# Proofs of bounds. They do arithmetic, and arithmetic asks them before it makes a new atom


def never_negative(dim: Dim, steps: int = _PROOF_STEPS) -> bool:
    """True only if that is proven."""
    if isinstance(dim, int):
        return dim >= 0
    if all(factor >= 0 and not any(atom.may_be_negative for atom in atoms) for atoms, factor in dim.terms):
        return True
    if steps == 0 or min(_trials(dim)) < 0:
        return False
    return any(never_negative(bound, steps - 1) for bound in _lower_bounds(dim))


def never_zero(dim: Dim) -> bool:
    """True only if that is proven."""
    if isinstance(dim, int):
        return dim != 0
    return _least(dim) > 0 or never_negative(dim - 1)


def may_divide_by_zero(dim: Dim) -> bool:
    return any(atom.kind is Kind.FLOOR and not never_zero(atom.arguments[1]) for atom in atoms_in(dim))


def _is_never_one(length: Dim) -> bool:
    return isinstance(length, int) or _shared_factor(length.terms).factor > 1 or never_negative(length - 2)


def _trials(dim: Dim) -> list[int]:
    """Its values at `_TRIAL_LENGTHS`. An opaque atom counts as an axis, since a proof knows no more of it."""
    return [
        sum(factor * math.prod(atom.trials[index] for atom in atoms) for atoms, factor in terms_of(dim))
        for index in range(len(_TRIAL_LENGTHS))
    ]


def _trial_of_function(kind: Kind, numbers: tuple[int, ...]) -> int:
    if kind is Kind.BROADCAST:  # a proof knows only that it is not negative
        return max(0, *numbers)
    number = _FUNCTIONS[kind](*numbers)
    assert isinstance(number, int)
    return number


def _lower_bounds(dim: Symbol) -> Iterable[Dim]:
    """Lengths with one atom fewer that are negative wherever this one is."""
    for index, (atoms, factor) in enumerate(dim.terms):
        if len(atoms) != 1:
            continue
        atom = atoms[0]
        if atom.kind is (Kind.MAXIMUM if factor > 0 else Kind.MINIMUM):
            rest = _without_term(dim, index)
            yield from (rest + argument * factor for argument in atom.arguments)
        elif atom.kind is Kind.FLOOR and isinstance(divisor := atom.arguments[1], int):
            rest = _without_term(dim, index)
            remainder = divisor - 1 if factor > 0 else 0
            # Both sides are whole numbers, so one that is above -1 is not negative.
            yield rest * divisor + (atom.arguments[0] - remainder) * factor + (divisor - 1)


def _least(dim: Dim) -> float:
    """A bound from below, from those of the atoms."""
    total = 0.0
    for atoms, factor in terms_of(dim):
        bounds = [_least_of_atom(atom) for atom in atoms]
        if atoms and (factor < 0 or (len(atoms) > 1 and min(bounds) < 0)):
            return -math.inf
        total += factor * math.prod(bounds)
    return total


def _least_of_atom(atom: Atom) -> float:
    if atom.least is None or (atom.kind is Kind.OPAQUE and atom.may_be_negative):
        return -math.inf
    return atom.least


def _least_of_function(kind: Kind, arguments: Dims, is_natural: bool) -> int | None:
    bounds = [_least(argument) for argument in arguments]
    if kind is not Kind.FLOOR:
        bound = max(bounds) if kind is Kind.MAXIMUM else min(bounds)
    elif isinstance(divisor := arguments[1], int) and math.isfinite(bounds[0]):
        bound = bounds[0] // divisor
    else:
        bound = -math.inf
    if is_natural:
        bound = max(bound, 0)
    return int(bound) if math.isfinite(bound) else None


# The one spelling of a polynomial


def _sum(terms: Iterable[Term]) -> Dim:
    totals: dict[tuple[Atom, ...], int] = {}
    for atoms, factor in terms:
        totals[atoms] = totals.get(atoms, 0) + factor
    kept = tuple(sorted(Term(atoms, factor) for atoms, factor in totals.items() if factor))
    if not any(term.atoms for term in kept):
        return totals.get((), 0)
    whole = Symbol(kept)
    if len(kept) <= _MAX_TERMS and all(len(term.atoms) <= _MAX_TERMS for term in kept):
        return whole
    about = min(stand_in(whole), _LARGEST_STAND_IN)
    return symbol_of(Atom(_digest(kept), Kind.OPAQUE, about, from_data=depends_on_data(whole), may_be_negative=True))


def _depth(dim: Dim) -> int:
    return max((atom.depth for term in terms_of(dim) for atom in term.atoms), default=0)


def _simplest_first(dim: Dim) -> tuple[bool, bool, int, tuple[Term, ...]]:
    return isinstance(dim, Symbol), depends_on_data(dim), _depth(dim), terms_of(dim)


def _degree_order(term: Term) -> tuple[int, tuple[Atom, ...]]:
    return len(term.atoms), term.atoms[::-1]


def _without_term(dim: Symbol, index: int) -> Dim:
    others = dim.terms[:index] + dim.terms[index + 1 :]
    return Symbol(others) if any(term.atoms for term in others) else sum(term.factor for term in others)


def _constant_term(dim: Dim) -> int:
    return sum(factor for atoms, factor in terms_of(dim) if not atoms)


def _shared_factor(terms: Iterable[Term]) -> Term:
    first, *others = terms
    atoms = Counter(first.atoms)
    for term in others:
        atoms &= Counter(term.atoms)
    return Term(tuple(atoms.elements()), math.gcd(first.factor, *(term.factor for term in others)))


def _divided(dim: Dim, by: Term) -> Dim:
    """`by` divides each of the terms."""
    removed = Counter(by.atoms)
    return _sum(Term(tuple((Counter(a) - removed).elements()), factor // by.factor) for a, factor in terms_of(dim))


def _digest(*parts: object) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=_DIGEST_BYTES).hexdigest()
