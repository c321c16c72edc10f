"""The names that a model gives its dynamic lengths. Runtimes fuse ops only where these show equal shapes."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import onnx_ir as ir

from onnxfit.graph import dims as symbolic
from onnxfit.graph import values
from onnxfit.graph.dims import Axis, Dim

# Two lengths of one name are compared where the inputs' named lengths are different multiples of this.
_PROBE = 32


class _Claim(NamedTuple):
    length: Dim
    name: str


class Labels:
    """Names lengths as the inputs do, and as the exporter named inner values unless inference contradicts it."""

    def __init__(self, inputs: Iterable[ir.Value], inner: Iterable[ir.Value]) -> None:
        self._alike: dict[Axis, Dim] = {}  # for each input axis, the first one that has its name
        self._probes: dict[Axis, Dim] = {}
        self._first: dict[str, Dim] = {}
        self._merged: dict[Dim, Dim] = {}
        for value in inputs:
            for length, name in named_lengths(value):
                if (atom := symbolic.atom_of(length)) is not None and atom.axis is not None:
                    self._alike[atom.axis] = self._first.setdefault(name, length)
                    self._probes[atom.axis] = _PROBE * (2 + list(self._first).index(name))
        self._names = {length: name for name, length in self._first.items()}
        claims = dict.fromkeys(claim for value in inner for claim in named_lengths(value))
        self._accepted = {claim for claim in claims if self._is_plausible(*claim)}
        for claim in claims:
            if claim in self._accepted:
                self._names.setdefault(self._canonical(claim.length), claim.name)

    def shape(self, value: ir.Value) -> ir.Shape | None:
        if (known := values.dims(value)) is None:
            return None
        own = dict(claim for claim in named_lengths(value) if claim in self._accepted)
        return ir.Shape([d if isinstance(d, int) else own.get(d, self._names.get(self._canonical(d))) for d in known])

    def _canonical(self, length: Dim) -> Dim:
        if length not in self._merged:
            self._merged[length] = symbolic.substitute(length, self._alike)
        return self._merged[length]

    def _is_plausible(self, length: Dim, name: str) -> bool:
        first = self._first.setdefault(name, length)
        gap = symbolic.substitute(length - first, self._probes)
        return not isinstance(gap, int) or gap == 0


def named_lengths(value: ir.Value) -> list[_Claim]:
    """The value's dynamic lengths that the model names."""
    known = values.dims(value)
    if known is None or value.shape is None or len(known) != len(value.shape):
        return []
    return [
        _Claim(length, stated.value)
        for length, stated in zip(known, value.shape)
        if not isinstance(length, int) and isinstance(stated, ir.SymbolicDim) and stated.value
    ]
