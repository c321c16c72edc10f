"""Measures how far a model's outputs are from the float model's, part by part."""

from __future__ import annotations

import pickle
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxfit import observing
from onnxfit.errors import UsageError
from onnxfit.graph.tensors import Array
from onnxfit.observing import Deviation
from onnxfit.quantization.running import Running
from onnxfit.runtime.base import Outputs
from onnxfit.samples import Samples

# Along an axis of an output, fields this many times smaller than the others are judged apart from them.
_GAP = 20
# Fewer than this share of a long axis are not fields of another kind, but channels that happen to be silent.
_FEWEST_FIELDS = 0.1
_SHORT_AXIS = 16
# A root mean square says little about a field with fewer elements, over all samples.
_FEWEST_ELEMENTS = 64


@dataclass(frozen=True)
class Part:
    """An output, or some positions along one of its axes, such as a detector's scores beside its boxes."""

    output: str
    axis: int | None = None
    positions: tuple[int, ...] = ()

    def __str__(self) -> str:
        if self.axis is None:
            return self.output
        first, last = self.positions[0], self.positions[-1]
        is_run = last - first + 1 == len(self.positions)
        listed = f"{first}:{last + 1}" if is_run else f"{len(self.positions)} of {first}:{last + 1}"
        return f"{self.output}[{':, ' * self.axis}{listed}]"

    def deviation(self, want: Outputs, got: Outputs) -> Deviation:
        both = want[self.output], got[self.output]
        if self.axis is not None and both[0].shape == both[1].shape:
            return observing.deviation(*(array.take(self.positions, self.axis) for array in both))
        return observing.deviation(*both)


class Gauge:
    """Keeps the float model's outputs on disk. With `fused`, models run on a session's integer kernels.

    `seen` and `held_back` are the indices of those samples.
    """

    def __init__(self, running: Running, seen: Samples, held_back: Samples, *, fused: bool) -> None:
        self.seen = range(len(seen))
        self.held_back = range(len(seen), len(seen) + len(held_back))
        samples = Samples(self.held_back.stop, lambda i: seen[i] if i < len(seen) else held_back[i - len(seen)])
        self._samples = samples
        self._running = running
        self._folder = running.folder
        self._fused = fused
        self.parts = _parts(self._kept(running.outputs(samples, fused=True)))

    def _kept(self, results: Iterable[Outputs]) -> Iterator[Outputs]:
        for index, outputs in enumerate(results):
            if name := next((name for name, value in outputs.items() if _has_nan(value)), None):
                raise UsageError(
                    f"the float model's output '{name}' is NaN on a sample of --data; supply inputs that it is made for"
                )
            (self._folder / str(index)).write_bytes(pickle.dumps(outputs))
            yield outputs

    def errors(self, indices: Sequence[int]) -> Array:
        """The relative error of each part of the model as it now is, over these samples together."""
        totals = [Deviation()] * len(self.parts)
        feeds = (self._samples[index] for index in indices)
        for got, index in zip(self._running.outputs(feeds, fused=self._fused), indices):
            want = pickle.loads((self._folder / str(index)).read_bytes())
            totals = [total + part.deviation(want, got) for total, part in zip(totals, self.parts)]
        return np.array([total.error for total in totals])


def _has_nan(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind == "f" and bool(np.isnan(value).any())


def _parts(results: Iterable[Outputs]) -> list[Part]:
    """The mean squares of each position are summed for every axis whose length never changes."""
    powers: dict[str, dict[int, Array]] = {}
    counts: dict[str, int] = {}
    for outputs in results:
        for name, value in outputs.items():
            found = _powers(value)
            so_far = powers.get(name, {axis: np.zeros_like(power) for axis, power in found.items()})
            powers[name] = {a: so_far[a] + found[a] for a in so_far if a in found and len(found[a]) == len(so_far[a])}
            counts[name] = counts.get(name, 0) + (value.size if found else 0)
    parts = []
    for name, by_axis in powers.items():
        telling = ((axis, power) for axis, power in by_axis.items() if _is_telling(len(power), counts[name]))
        axis, fields = max(
            ((axis, _fields(power)) for axis, power in telling), key=lambda f: len(f[1]), default=(0, [])
        )
        parts += [Part(name, axis, field) for field in fields] if len(fields) > 1 else [Part(name)]
    return parts


def _is_telling(length: int, elements: int) -> bool:
    return length <= _SHORT_AXIS or elements >= _FEWEST_ELEMENTS * length


def _powers(value: Any) -> dict[int, Array]:
    if not isinstance(value, np.ndarray) or value.dtype.kind != "f":
        return {}
    squares = np.square(np.where(np.isfinite(value), value, 0), dtype=np.float64)
    axes = range(value.ndim)
    return {
        axis: squares.sum(tuple(other for other in axes if other != axis)) for axis in axes if value.shape[axis] > 1
    }


def _fields(power: Array) -> list[tuple[int, ...]]:
    """Sorts the positions by size, and parts them at each wide gap."""
    order = np.argsort(-power, kind="stable")
    sizes = np.sqrt(power[order])
    sizes = sizes[sizes > 0]
    fewest = 1 if len(power) <= _SHORT_AXIS else _FEWEST_FIELDS * len(power)
    cuts = [cut for cut in np.flatnonzero(sizes[:-1] >= _GAP * sizes[1:]) + 1 if len(sizes) - cut >= fewest]
    return [tuple(sorted(field.tolist())) for field in np.split(order, cuts)]
