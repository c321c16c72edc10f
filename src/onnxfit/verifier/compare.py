"""Decides whether two arrays are the same but for rounding.

Each element is judged against its own size and that of its row and channel, never the largest of the array.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from onnxfit.graph.tensors import Array
from onnxfit.verifier.outputs import Output
from onnxfit.verifier.precision import Motion, Precision, UserTolerance

# How many times the largest noise that was seen a difference may be.
_MARGIN = 3
# Fewer elements than this say too little about a row or a channel.
_SMALLEST_SLICE = 8
_STEP_SLACK = 1.001
_MEAN_STEPS = 0.75
_NEAR_LARGEST = 0.99
_FLIPS_BY_CHANCE = 2

Axes = tuple[int, ...]


@dataclass(frozen=True)
class Difference:
    """`error` is the relative L2 error. `excess` is the worst gap as a multiple of what is allowed."""

    error: float = 0.0
    excess: float = 0.0
    detail: str = ""

    @property
    def agrees(self) -> bool:
        return self.excess <= 1


class Expectation:
    """One output of the original on one input, and how far rounding was seen to move it."""

    def __init__(self, want: Output, precision: Precision, *, only_finite: bool = False) -> None:
        """`only_finite` passes over the elements at which the original overflowed."""
        self.want = want
        self.precision = precision
        self._only_finite = only_finite
        self.samples = 0
        self.reshaped = 0  # samples that had another shape
        self._noise: Array | None = None
        self._slice_noise: dict[Axes, float] = {}

    @np.errstate(all="ignore")
    def observe(self, noisy: Output | None) -> None:
        """Takes in a result of the noisy twin; None if it failed."""
        self.samples += 1
        if noisy is None or noisy.form != self.want.form:
            self.reshaped += 1
            return
        gap = self._gap(noisy.elements)
        self._noise = gap if self._noise is None else np.maximum(self._noise, gap)
        for axes in _slicings(gap.shape, _SMALLEST_SLICE):
            worst = float(_finite(gap).mean(axes).max()) if gap.size else 0.0
            self._slice_noise[axes] = max(worst, self._slice_noise.get(axes, 0.0))

    @np.errstate(all="ignore")
    def difference(self, got: Output, bounds: UserTolerance | None = None) -> Difference:
        if got.form != self.want.form:
            return Difference(math.inf, math.inf, f"it is {got.form}, not {self.want.form}")
        if np.array_equal(self.want.elements, got.elements):
            return Difference()
        if bounds is not None and self.want.elements.dtype.kind in "biuf":
            gap = self._distance(got.elements)
            excess = _worst_ratio(gap, bounds.atol + bounds.rtol * self._magnitude())
        else:
            gap = self._gap(got.elements)
            excess = self._excess(gap)
        if self._is_label and bounds is None:
            return Difference(float(gap.mean()), excess, f"{int(gap.sum())} of its {gap.size} elements differ")
        if np.isinf(gap).any():
            return Difference(math.inf, excess, "it has NaN or infinity in other places")
        error = _norm(gap) / max(_norm(self._magnitude()), float(np.finfo(np.float32).tiny))
        return Difference(error, excess, f"it differs by up to {gap.max():.3g}, a relative error of {error:.2g}")

    @np.errstate(all="ignore")
    def is_drowned(self) -> bool:
        """Whether the noise is so large that a plainly wrong result would pass: one with half the contrast."""
        if self.is_shapeless:
            return True
        if self._noise is None or not self._noise.any():
            return False
        if self._is_label:
            return self._excess(np.ones_like(self._noise)) <= 1
        real = _finite(self._real(self.want.elements))
        contrast = np.abs(real - real.mean()) if real.min() < real.max() else np.abs(real)
        return self._excess(contrast / 2) <= 1

    @property
    def is_shapeless(self) -> bool:
        """Whether rounding mostly changes even the shape."""
        return 2 * self.reshaped > self.samples

    @property
    def _is_label(self) -> bool:
        """Indices, flags and text are right or wrong. Quantized integers are near or far."""
        kind = self.want.elements.dtype.kind
        is_amount = kind in "iu" and (self.precision.step > 0 or self.precision.motion is Motion.STEPS)
        return kind != "f" and not is_amount

    def _real(self, array: Array) -> Array:
        return np.atleast_1d(array).astype(np.promote_types(array.dtype, np.float32), copy=False)

    def _magnitude(self) -> Array:
        return _finite(np.abs(self._real(self.want.elements)))

    def _gap(self, got: Array) -> Array:
        return np.atleast_1d(got != self.want.elements).astype(np.float32) if self._is_label else self._distance(got)

    def _distance(self, got: Array) -> Array:
        """Infinite where only one of the two is finite."""
        want = self._real(self.want.elements)
        got = self._real(got)
        gap: Array = np.abs(got - want)
        if not np.isfinite(gap).all():
            gap[np.isnan(gap)] = np.inf
            gap[(got == want) | (np.isnan(got) & np.isnan(want))] = 0
            if self._only_finite:
                gap[~np.isfinite(want)] = 0
        return gap

    def _excess(self, gap: Array) -> float:
        own = np.zeros_like(gap)
        allowed = own + _STEP_SLACK * self.precision.step
        if self.want.elements.dtype.kind == "f":
            magnitude = self._magnitude()
            own = self.precision.share * magnitude
            underflow = np.finfo(self.want.elements.dtype).tiny
            allowed += own + self.precision.share * _typical(magnitude) + underflow
        shift = self._excess_of_shift(gap)
        if self._noise is None:
            return max(shift, _worst_ratio(gap, allowed))
        gap = np.where(np.isinf(self._noise), 0, gap)
        noise = _finite(self._noise)
        # Noise that an element's own size explains says nothing about its smaller neighbours.
        nearby = self._pooled(np.maximum(noise - own, 0))
        excess = _worst_ratio(gap, allowed + _MARGIN * np.maximum(noise, nearby))
        if self.precision.motion is Motion.SMOOTH:
            return excess
        return max(excess, shift, self._excess_of_slices(np.maximum(gap - allowed, 0), float(noise.max())))

    def _excess_of_shift(self, gap: Array) -> float:
        """Rounding moves some elements by a step. A wrong zero point moves them all."""
        if not self.precision.step or gap.size < _SMALLEST_SLICE:
            return 0.0
        noise = self._slice_noise.get(tuple(range(gap.ndim)), 0.0)
        return float(_finite(gap).mean()) / (_MEAN_STEPS * self.precision.step + _MARGIN * noise)

    def _pooled(self, noise: Array) -> Array:
        """A few samples show the noise of a row or a channel, not that of one element."""
        if self._is_label:
            smallest = noise.size
        elif self.precision.motion is Motion.SMOOTH:
            smallest = _SMALLEST_SLICE
        else:  # jumps are rare, so it takes more elements to meet one
            smallest = max(_SMALLEST_SLICE, math.isqrt(noise.size) + 1)
        worst = (noise.max(axes, keepdims=True) for axes in _slicings(noise.shape, smallest))
        return np.asarray(functools.reduce(np.minimum, worst))

    def _excess_of_slices(self, gap: Array, largest_noise: float) -> float:
        """Rounding moves some elements far. A seam moves a whole row."""
        ratios = []
        for axes, noise in self._slice_noise.items():
            count = math.prod(gap.shape[axis] for axis in axes)
            allowed = _MARGIN * noise + _FLIPS_BY_CHANCE * largest_noise / count
            ratios.append(_worst_ratio(gap.mean(axes, keepdims=True), np.asarray(allowed)))
        return max(ratios)


def _slicings(shape: tuple[int, ...], smallest: int) -> Iterator[Axes]:
    """The axes to reduce over: for the whole array, and for the slices along each axis if they are large enough."""
    every = tuple(range(len(shape)))
    yield every
    for axis, length in enumerate(shape):
        if length > 1 and math.prod(shape) >= smallest * length:
            yield every[:axis] + every[axis + 1 :]


def _typical(magnitude: Array) -> Array:
    """For each element, the least geometric mean of the slices that it lies in. Zeros and fills do not count."""
    counts = (magnitude != np.floor(magnitude)) & (magnitude < _NEAR_LARGEST * magnitude.max())
    logarithms = np.log(np.where(counts, magnitude, 1))
    means = (
        np.exp(logarithms.sum(axes, keepdims=True) / counts.sum(axes, keepdims=True, dtype=magnitude.dtype))
        for axes in _slicings(magnitude.shape, _SMALLEST_SLICE)
    )
    least: Array = functools.reduce(np.fmin, means)
    return _finite(least)


def _worst_ratio(gap: Array, allowed: Array) -> float:
    return float(np.where(gap > 0, gap / allowed, 0).max(initial=0))


def _finite(array: Array) -> Array:
    return np.where(np.isfinite(array), array, 0)


def _norm(array: Array) -> float:
    return math.sqrt(np.square(array, dtype=np.float64).sum())
